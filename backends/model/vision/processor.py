"""A checkpoint's image processor, and the digests of what it makes."""

import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map, tree_reduce
from mlx_vlm import utils as vlm
from numpy.typing import NDArray
from PIL.Image import Image

from mlx_driver.backends.model.vision.media import Inputs
from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, without_boms

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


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
                stop_if_cancelled()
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
        if not pixels_only(made):  # A text model's processor is only its tokenizer.
            raise DriverError("images: this model takes text only", "unsupported")
        return {name: tree_map(_plain, x) for name, x in made.items() if x is not None}


def _plain(value: Any) -> Any:
    if not isinstance(value, mx.array):
        return value
    return np.asarray(value.astype(mx.float32) if value.dtype == mx.bfloat16 else value)


def pixels_only(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in _PER_TOKEN}


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    """`value` as one array, or if its parts differ in shape, as one for each part."""
    try:
        array = np.ascontiguousarray(value)
    except ValueError:
        array = np.empty(0, object)
    if array.dtype != object:
        yield array
    elif isinstance(value, list | tuple | dict):
        yield np.array([len(value)])
        for part in value.items() if isinstance(value, dict) else value:
            yield from _arrays(part)
    elif value is not None:
        raise DriverError(f"images: the processor makes a {type(value).__name__}", "unsupported")


def digest_of(ids: list[int], inputs: Inputs) -> bytes:
    """Cache files hold these, so the formula must stay."""
    digest = hashlib.sha256(repr(ids).encode())
    for name in sorted(inputs):
        for array in _arrays(inputs[name]):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.data)
    return digest.digest()


def size_of(arrays: Any) -> int:
    total: int = tree_reduce(lambda size, x: size + getattr(x, "nbytes", 32), arrays, 0)
    return total
