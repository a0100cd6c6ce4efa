"""A quick run of the simulated plant. For a long one: `python -m tests.plant 2000`."""

import pytest

from tests.plant.oracle import run_scenario


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_bad_pieces_never_pass_and_good_pieces_do(tmp_path, seed):
    result = run_scenario(seed, tmp_path)
    assert result.violations == []
    assert result.piece_counts.total() >= 4
