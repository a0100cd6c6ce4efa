import numpy as np

from millscan.images.quickselect import select_by_rank, select_median


def test_rank_selection_and_median_match_numpy():
    rng = np.random.default_rng(0)
    for value_count in range(1, 60):
        values, rank = rng.integers(0, 9, value_count).astype(np.float32), rng.integers(value_count)
        assert select_by_rank(values.copy(), rank) == np.sort(values)[rank]
        assert select_median(values.copy()) == np.median(values)
