"""Runs a model's processor on images, once for each, and never on anyone's text."""

import hashlib
import threading
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_vlm import utils as vlm
from PIL.Image import Image

from mlx_driver.backends.model.vision import images
from mlx_driver.backends.model.vision.families import Family
from mlx_driver.backends.model.vision.media import Inputs, Piece
from mlx_driver.backends.model.vision.memo import Memo
from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, without_boms

PICTURE_BYTES = 128 << 20
INPUT_BYTES = 256 << 20
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Picture:
    """`before` and `after` are text that the processor sets around the pieces' tokens."""

    image: Image
    before: list[int]
    pieces: list[Piece]
    after: list[int]


class Processor:
    """The checkpoint's own processor. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        config, subject = (
            checkpoint.config,
            f"cannot load the image processor of {checkpoint.folder}",
        )
        with failing_as(subject), without_boms(checkpoint.folder) as folder:
            if "model_file" not in config:
                vlm.get_model_and_args(config)  # Importing a model registers its processor.
            self._processor = vlm.load_processor(folder, False, trust_remote_code=trust_remote_code)
            if own := vlm.load_image_processor(folder, trust_remote_code=trust_remote_code):
                self._processor.image_processor = own
        self.image_id: int | None = config.get("image_token_id", config.get("image_token_index"))
        self.adds_special_tokens: bool = vlm.should_add_special_tokens(
            config.get("model_type", ""), self._processor
        )
        self._lock = threading.Lock()

    def __call__(
        self, text: str, pictures: list[Image], subject: str, add_special_tokens: bool = False
    ) -> Inputs:
        try:
            with self._lock:
                made = vlm.prepare_inputs(
                    self._processor,
                    images=pictures,
                    prompts=text,
                    image_token_index=self.image_id,
                    add_special_tokens=add_special_tokens,
                )
        except Exception as error:  # Such as for an extreme aspect ratio.
            cause = " ".join(str(error).split())
            raise DriverError(f"{subject}: the model's processor refused: {cause:.300}") from error
        if not _pixels_only(made):  # A text model's processor is only its tokenizer.
            raise DriverError("images: this model takes text only", "unsupported")
        return {name: tree_map(_plain, x) for name, x in made.items() if x is not None}


def _plain(value: Any) -> Any:
    if not isinstance(value, mx.array):
        return value
    return np.asarray(value.astype(mx.float32) if value.dtype == mx.bfloat16 else value)


def _digest(ids: list[int], inputs: Inputs) -> bytes:
    digest = hashlib.sha256(repr(ids).encode())
    for name in sorted(inputs):
        array = np.ascontiguousarray(inputs[name])
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.data)
    return digest.digest()


def _pixels_only(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in _PER_TOKEN}


class Pictures:
    """Remembers images by their files' content, so a resent one costs a read and a hash.

    A tower's inputs are many times the size of their image. They wait in a memo of their own, and
    are made again in the rare case that they are needed after it has dropped them.
    """

    def __init__(
        self, processor: Processor, family: Family, prompter: Prompter, placeholder: str
    ) -> None:
        self._processor = processor
        self._family = family
        self._placeholder = placeholder
        self._controls = set(prompter.controls.values())
        self._bos = prompter.vocabulary.bos_id
        self._pictures: Memo[Picture] = Memo(PICTURE_BYTES)
        self._inputs: Memo[Inputs] = Memo(INPUT_BYTES)

    def get(self, source: str, max_size: int, subject: str) -> Picture:
        data = images.read(source, subject)
        key = hashlib.sha256(data).digest() + b"%d" % max_size
        if (picture := self._pictures.get(key)) is None:
            picture, _ = self._prepare(images.decode(data, max_size, subject), subject)
            tokens = sum(len(piece.ids) for piece in picture.pieces)
            size = 4 * picture.image.width * picture.image.height + 40 * tokens + 4096
            self._pictures.put(key, picture, size)
        return picture

    def together(self, pictures: list[Picture]) -> Inputs:
        text = self._placeholder * len(pictures)
        return _pixels_only(self._processor(text, [each.image for each in pictures], "images"))

    def _prepare(self, image: Image, subject: str) -> tuple[Picture, dict[bytes, Inputs]]:
        made = self._processor(self._placeholder, [image], subject)
        ids = made["input_ids"][0].tolist()
        ids = ids[ids[0] == self._bos :]
        marked = [at for at, token in enumerate(ids) if token in self._controls]
        first, stop = marked[0], marked[-1] + 1
        pieces, fresh = [], {}
        for own, inputs in self._split(ids[first:stop], _pixels_only(made)):
            digest = _digest(own, inputs)
            fresh[digest] = inputs
            self._inputs.put(digest, inputs, sum(np.asarray(x).nbytes for x in inputs.values()))
            take = partial(self._take, image, digest)
            pieces.append(Piece(own, digest, inputs.get("image_grid_thw"), take))
        return Picture(image, ids[:first], pieces, ids[stop:]), fresh

    def _take(self, image: Image, digest: bytes) -> Inputs:
        return self._inputs.pop(digest) or self._prepare(image, "images")[1][digest]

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
