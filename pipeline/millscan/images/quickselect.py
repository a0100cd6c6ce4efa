"""Quickselect for compiled loops. Numba takes seconds to compile each use of `np.median`."""

from millscan.core.arrays import FloatArray, jit_compile


@jit_compile
def select_by_rank(values: FloatArray, rank: int) -> float:
    """Return `sorted(values)[rank]`. The 1-D array `values` is reordered in place."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, i, j = values[rank], low, high
        while i <= j:
            while i < high and values[i] < pivot:
                i += 1
            while j > low and pivot < values[j]:
                j -= 1
            if i <= j:
                values[i], values[j], i, j = values[j], values[i], i + 1, j - 1
        if j < rank:
            low = i
        if rank < i:
            high = j
    return values[rank] * 1.0


@jit_compile
def select_median(values: FloatArray) -> float:
    """Return the median of the non-empty 1-D array `values`, which is reordered in place."""
    return (
        select_by_rank(values, (len(values) - 1) // 2) + select_by_rank(values, len(values) // 2)
    ) / 2
