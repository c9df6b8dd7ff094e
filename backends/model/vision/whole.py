"""Runs a model's processor on a whole prompt, for architectures that cannot do with less.

The prompt keeps its escapes, so the processor cannot find a control token in anyone's text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL.Image import Image

from mlx_driver.backends.model.vision.families import Family
from mlx_driver.backends.model.vision.images import Source
from mlx_driver.backends.model.vision.media import Images, Inputs, Piece, Sealed
from mlx_driver.backends.model.vision.memo import Memos
from mlx_driver.backends.model.vision.processor import Processor, digest_of, size_of


@dataclass
class Whole:
    """One prompt. `span` is the part of its ids that the images have a hand in."""

    inputs: Inputs
    span: range
    remake: Callable[[], Inputs]

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.inputs["input_ids"][0].tolist()
        return ids


class WholePrompts:
    def __init__(self, processor: Processor, memos: Memos) -> None:
        self._processor, self._memos = processor, memos

    def process(
        self, prompt: str, special: bool, sources: list[Source], pixels: list[Image] | None = None
    ) -> Inputs:
        pixels = pixels or [source.pixels() for source in sources]
        return self._processor(prompt, pixels, "images", special)

    def joint(
        self, whole: Whole, length: Callable[[Inputs], int] | None
    ) -> tuple[list[int], Images]:
        """The images as one piece, with ordinary text before and after it."""
        ids, span = whole.ids, whole.span
        piece = self._piece(whole, span, length)
        return ids[: span.start] + piece.ids + ids[span.stop :], Images(
            {span.start: piece}, Family()
        )

    def sealed(
        self, whole: Whole, length: Callable[[Inputs], int] | None
    ) -> tuple[list[int], Sealed]:
        piece = self._piece(whole, range(len(whole.ids)), length)
        return list(piece.ids), Sealed(piece)

    def _piece(self, whole: Whole, span: range, length: Callable[[Inputs], int] | None) -> Piece:
        """`length` counts the embeddings, for a model that makes more than there are ids."""
        inputs, ids, memos = whole.inputs, whole.ids, self._memos
        # What has an entry for each token must not let later text into the key.
        keyed = {
            name: x[:, : span.stop] if _is_per_token(x, len(ids)) else x
            for name, x in inputs.items()
        }
        digest = digest_of([span.start, span.stop], keyed)
        count = memos.layouts.get(digest) if length else len(span)
        if length and count is None:
            memos.layouts.put(digest, count := len(span) + length(inputs) - len(ids), 256)
        assert count
        memos.inputs.put(digest, inputs, size_of(inputs))
        # Some processors mark an image with negative ids. The model is given the originals.
        own = [max(token, 0) for token in ids[span.start : span.stop]]
        own = (own[:1] * (count - len(own)) + own)[-count:]
        return Piece(own, digest, None, partial(self._take, digest, whole.remake), span.start)

    def _take(self, digest: bytes, remake: Callable[[], Inputs]) -> Inputs:
        return self._memos.inputs.pop(digest) or remake()


def _is_per_token(x: object, count: int) -> bool:
    return isinstance(x, np.ndarray) and x.shape == (1, count) and x.dtype.kind in "biu"
