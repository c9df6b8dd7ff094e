"""Arrays as they travel between ranks."""

import mlx.core as mx
import numpy as np

from mlx_driver.backends.cache.prefix import Checkpoint, Span
from mlx_driver.backends.sharding.messages import Piece, Tensor


def _pack(array: mx.array) -> Tensor:
    data = bytes(array.reshape(-1).view(mx.uint8)) if array.size else b""
    return Tensor(str(array.dtype).rpartition(".")[2], list(array.shape), data)


def _unpack(tensor: Tensor) -> mx.array:
    data = mx.array(np.frombuffer(tensor.data, np.uint8))
    return data.view(getattr(mx, tensor.dtype)).reshape(tensor.shape)


def pack_span(span: Span) -> Piece:
    return Piece(span.start, span.stop, [_pack(array) for array in span.arrays])


def unpack_span(piece: Piece) -> Span:
    return Span(piece.start, piece.stop, [_unpack(tensor) for tensor in piece.arrays])


def pack_checkpoint(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {name: _pack(array) for name, array in checkpoint.items()}


def unpack_checkpoint(tensors: dict[str, Tensor]) -> Checkpoint:
    return {name: _unpack(tensor) for name, tensor in tensors.items()}
