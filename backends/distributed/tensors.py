"""Spans and checkpoints as they travel between ranks."""

import mlx.core as mx
import numpy as np

from mlx_driver.backends.distributed.messages import Packed, Piece
from mlx_driver.backends.prefix_cache.blocks import from_bytes, to_bytes
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Span


def pack(arrays: dict[str, mx.array]) -> list[Packed]:
    mx.eval(arrays)
    pairs = (to_bytes(name, array) for name, array in arrays.items())
    return [(tensor, data.data) for tensor, data in pairs]


def unpack(packed: list[Packed]) -> Checkpoint:
    return {each.name: from_bytes(each, np.frombuffer(data, np.uint8)) for each, data in packed}


def pack_span(span: Span) -> Piece:
    return Piece(span.start, span.stop, pack({str(n): x for n, x in enumerate(span.arrays)}))


def unpack_span(piece: Piece) -> Span:
    return Span(piece.start, piece.stop, list(unpack(piece.arrays).values()))
