"""Moves arrays between MLX and the host's memory. Call these on MLX's thread."""

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.device.layout import dtype_name


def _dtype(name: str) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if name == "bool" else name)
    return dtype


def to_host(arrays: list[mx.array]) -> list[HostArray]:
    """The results share the arrays' memory, which MLX therefore no longer writes in place."""
    dense = [mx.contiguous(x) for x in arrays]
    mx.eval(dense)
    views = (memoryview(x) for x in dense)  # type: ignore[arg-type]
    return [
        HostArray(
            dtype_name(x.dtype),
            np.frombuffer(view if view.c_contiguous else view.tobytes(), f"u{x.itemsize}").reshape(
                x.shape
            ),
        )
        for x, view in zip(dense, views, strict=True)
    ]


def to_device(array: HostArray, dtype: str | None = None) -> mx.array:
    if array.dtype == "bfloat16":
        x = mx.array(array.data).view(mx.bfloat16)
    else:
        x = mx.array(array.data.view(array.dtype), _dtype(array.dtype))
    return x.astype(_dtype(dtype)) if dtype else x
