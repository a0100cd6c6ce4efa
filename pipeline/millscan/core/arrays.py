"""Shared array type aliases, array serialization, and JIT compilation for pixel loops."""

import base64
import io
from collections.abc import Callable
from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

GrayImage = NDArray[np.uint8]
"""(H, W) gray levels. Rows run along the direction of travel."""

BoxArray = NDArray[np.int32]
"""(N, 4) boxes as x0, y0, x1, y1, where x1 and y1 are exclusive."""

FloatArray = NDArray[np.float32]


def _encode_array(array: NDArray[Any]) -> str:
    """Return `array` in the `.npy` format, as base64 text."""
    np.save(buffer := io.BytesIO(), array)
    return base64.b64encode(buffer.getvalue()).decode()


StoredArray = Annotated[
    NDArray[Any],
    PlainValidator(lambda text: np.load(io.BytesIO(base64.b64decode(text)))),
    PlainSerializer(_encode_array),
]
"""An array field of the resume state, serialized losslessly as a base64-encoded `.npy` file."""


def pack_array(array: NDArray[Any]) -> tuple[Any, ...]:
    """Convert a small `array` to `(content, dtype, shape)`, the arguments of `unpack_array`.

    Ray's serialization overhead for a small ndarray exceeds the cost of copying its contents into
    built-in types. An object array must be one-dimensional.
    """
    content = array.tolist() if array.dtype.hasobject else bytearray(array.tobytes())
    return content, array.dtype.str, array.shape


def unpack_array(content: Any, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Rebuild a writable array from the `content`, `dtype` and `shape` of `pack_array`."""
    if isinstance(content, list):
        return np.fromiter(content, object, len(content))
    return np.ndarray(shape, dtype, content)


def to_read_only[Array: NDArray[Any]](array: Array) -> Array:
    """Return a read-only, C-contiguous view of `array`, or of a copy if it is not contiguous.

    Arrays from Ray's object store are read-only, and numba compiles separate specializations for
    read-only and writable arguments. Passing only read-only arrays avoids the second compilation.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return cast(Array, view)


def jit_compile[Function: Callable[..., object]](function: Function) -> Function:
    """Wrap `function` so that numba compiles it on first use, and caches the result on disk."""
    import numba

    return cast(Function, numba.njit(cache=True, fastmath=True, error_model="numpy")(function))
