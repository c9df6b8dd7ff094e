"""Spans and checkpoints to and from the blocks of a cache file.

Writing only looks at evaluated arrays' memory, so any thread may do it. Reading makes arrays, and
belongs to the engine's thread.
"""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_driver.backends.prefix_cache.format import Block, Bytes, Content, Reader, Tensor
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Span


def to_bytes(name: str, array: mx.array, part: slice | None = None) -> tuple[Tensor, Bytes]:
    # numpy has no bfloat16, so the elements are handled as opaque bytes.
    view = memoryview(array)  # type: ignore[arg-type]
    data = np.frombuffer(view if view.c_contiguous else view.tobytes(), f"V{array.itemsize}")
    data = data.reshape(array.shape) if part is None else data.reshape(array.shape)[:, :, part]
    dtype = str(array.dtype).rpartition(".")[2]
    return Tensor(name, dtype, array.itemsize, data.shape), data.ravel().view(np.uint8)


def from_bytes(tensor: Tensor, data: Bytes, part: slice | None = None) -> mx.array:
    dtype = getattr(mx, "bool_" if tensor.dtype == "bool" else tensor.dtype)
    opaque = dtype == mx.bfloat16
    values = data.view("uint16" if opaque else tensor.dtype).reshape(tensor.shape)
    values = values if part is None else values[:, :, part]
    return mx.array(values).view(dtype) if opaque else mx.array(values, dtype)


def span_contents(spans: list[Span], start: int, stop: int) -> Iterator[Content]:
    """Positions [start, stop) of `spans`, one block for each span that they touch."""
    for span in spans:
        first, last = max(span.start, start), min(span.stop, stop)
        if first < last:
            part = slice(first - span.start, last - span.start)
            tensors = [to_bytes(str(index), array, part) for index, array in enumerate(span.arrays)]
            yield Content("span", first, last, tensors)


def checkpoint_content(position: int, checkpoint: Checkpoint) -> Content:
    tensors = [to_bytes(name, array) for name, array in checkpoint.items()]
    return Content("checkpoint", position, position, tensors)


def read_spans(reader: Reader, start: int, stop: int) -> list[Span]:
    """The file's share of positions [start, stop)."""
    spans = []
    for block in reader.blocks("span"):
        first, last = max(block.start, start), min(block.stop, stop)
        if first < last:
            part = slice(first - block.start, last - block.start)
            spans.append(Span(first, last, list(_read(reader, block, part).values())))
    return spans


def read_checkpoint(reader: Reader, block: Block) -> Checkpoint:
    return _read(reader, block, None)


def _read(reader: Reader, block: Block, part: slice | None) -> dict[str, mx.array]:
    arrays = reader.read(block, lambda tensor, data: from_bytes(tensor, data, part))
    mx.eval(arrays)
    return arrays
