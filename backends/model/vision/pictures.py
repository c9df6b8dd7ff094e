"""Runs a model's processor on images one at a time, and never on anyone's text."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from PIL.Image import Image

from mlx_driver.backends.model.vision.families import Family
from mlx_driver.backends.model.vision.images import Source
from mlx_driver.backends.model.vision.media import Inputs, Piece
from mlx_driver.backends.model.vision.memo import Memos
from mlx_driver.backends.model.vision.processor import Processor, digest_of, pixels_only, size_of
from mlx_driver.utils.chat.prompter import Prompter


@dataclass(frozen=True)
class Picture:
    """`before` and `after` are text that the processor sets around the pieces' tokens."""

    before: list[int]
    pieces: list[Piece]
    after: list[int]


class Pictures:
    """Remembers images by their files' content, so a resent one costs a read and a hash.

    No request holds pixels. A tower's inputs wait in a memo, and if it has dropped them by the time
    that they are needed, they are made again from the request's own source.
    """

    def __init__(
        self,
        processor: Processor,
        family: Family,
        prompter: Prompter,
        placeholder: str,
        memos: Memos,
    ) -> None:
        self._processor = processor
        self._family = family
        self._placeholder = placeholder
        self._controls = set(prompter.controls.values())
        self._bos = prompter.vocabulary.bos_id
        self._memos = memos

    def get(self, source: Source, data: bytes) -> Picture:
        picture: Picture | None = self._memos.layouts.get(source.key)
        if picture is None:
            picture, inputs = self._prepare(source.pixels(data), source.subject)
            self._hold(inputs, list(inputs))
            tokens = sum(len(piece.ids) for piece in picture.pieces)
            self._memos.layouts.put(source.key, picture, 40 * tokens + 4096)
        pieces = [replace(x, inputs=partial(self._take, source, x.digest)) for x in picture.pieces]
        return replace(picture, pieces=pieces)

    def _prepare(self, image: Image, subject: str) -> tuple[Picture, dict[bytes, Inputs]]:
        made = self._processor(self._placeholder, [image], subject)
        ids = made["input_ids"][0].tolist()
        ids = ids[ids[0] == self._bos :]
        marked = [at for at, token in enumerate(ids) if token in self._controls]
        first, stop = marked[0], marked[-1] + 1
        pieces, fresh = [], {}
        for own, inputs in self._split(ids[first:stop], pixels_only(made)):
            fresh[digest := digest_of(own, inputs)] = inputs
            pieces.append(Piece(own, digest, inputs.get("image_grid_thw"), dict))
        return Picture(ids[:first], pieces, ids[stop:]), fresh

    def _take(self, source: Source, digest: bytes) -> Inputs:
        if held := self._memos.inputs.pop(digest):
            return held
        inputs = self._prepare(source.pixels(), source.subject)[1]
        digests = list(inputs)
        self._hold(inputs, digests[digests.index(digest) + 1 :])
        return inputs[digest]

    def _hold(self, inputs: dict[bytes, Inputs], digests: list[bytes]) -> None:
        for digest in reversed(digests):  # If not all fit, those that are needed first stay.
            self._memos.inputs.put(digest, inputs[digest], size_of(inputs[digest]))

    def _split(self, ids: list[int], inputs: Inputs) -> list[tuple[list[int], Inputs]]:
        if not self._family.tiled:
            return [(ids, inputs)]
        soft = self._processor.image_id
        ends = [at + 1 for at, (a, b) in enumerate(pairwise([*ids, None])) if a == soft != b]
        tiles = {name: x for name, x in inputs.items() if name.startswith("pixel_")}
        if len(ends) != tiles["pixel_values"].shape[1]:
            return [(ids, inputs)]
        return [
            (ids[start:stop], {name: x[:, n : n + 1].copy() for name, x in tiles.items()})
            for n, (start, stop) in enumerate(pairwise([0, *ends[:-1], len(ids)]))
        ]
