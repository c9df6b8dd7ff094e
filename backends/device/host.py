"""Arrays in the host's memory, which any thread may use. Nothing here needs MLX."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

ITEM_SIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint32": 4}
FLOATS = {"float32", "bfloat16", "float16"}


class HostArray(NamedTuple):
    """numpy has no bfloat16, so `data` holds each element's bits as an unsigned integer."""

    dtype: str
    data: NDArray[Any]
