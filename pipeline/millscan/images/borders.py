"""Border handling for compiled filters."""

from millscan.core.arrays import jit_compile


@jit_compile
def reflect_index(index: int, size: int) -> int:
    """Reflect an out-of-range `index` into `range(size)`, as OpenCV's `BORDER_REFLECT_101` does."""
    if size == 1:
        return 0
    while index < 0 or index >= size:
        index = -index if index < 0 else 2 * size - 2 - index
    return index
