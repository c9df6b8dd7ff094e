"""Vision models, as mlx-vlm defines them: the engine's tokens, with embeddings and positions."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm import __version__
from mlx_vlm import utils as vlm
from mlx_vlm.models.cache import make_prompt_cache
from numpy.typing import NDArray

from mlx_driver.backends.device.libraries import with_globals
from mlx_driver.backends.model.base import Segment
from mlx_driver.backends.model.cache_view import CacheView
from mlx_driver.backends.model.loading import check_model, finish_loading
from mlx_driver.backends.model.probe import agree
from mlx_driver.backends.model.vision.media import Images, Sealed
from mlx_driver.backends.model.vision.memo import Memos
from mlx_driver.backends.model.vision.tower import POSITIONS, Tower
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, without_boms
from mlx_driver.utils.settings import Settings


def load_vision_model(checkpoint: Checkpoint, settings: Settings) -> nn.Module:
    check_model(checkpoint, settings)
    files = SimpleNamespace(glob=lambda pattern: list(map(str, checkpoint.weight_files)))
    with failing_as(f"cannot load {checkpoint.folder}"), without_boms(checkpoint.folder) as folder:
        model: nn.Module = with_globals(vlm.load_model, glob=files)(
            folder, lazy=True, trust_remote_code=settings.trust_remote_code
        )
    finish_loading(model, checkpoint, settings)
    return model


class _BothWays:
    """A layer's cache, whose masks let the image tokens of this pass attend to each other."""

    def __init__(self, cache: Any, is_image: mx.array) -> None:
        self._cache, self._is_image = cache, is_image

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def make_mask(self, length: int, return_array: bool = False, **options: Any) -> Any:
        mask = self._cache.make_mask(length, return_array=True, **options)
        keys = mx.pad(self._is_image, (mask.shape[-1] - length, 0))
        return mask | (self._is_image[:, None] & keys)


class VisionBackend:
    name = f"mlx-vlm {__version__}"

    def __init__(self, model: nn.Module, memos: Memos, is_listed: bool) -> None:
        self.model = model
        self.tower = Tower(model, memos)
        self.tap_options: dict[str, Any] = {}  # What makes the model return hidden states.
        self._hidden: list[mx.array] = []
        self._language = language = model.language_model
        self._is_told_of_images = hasattr(language, "bidirectional_image_token_id")
        self._layouts: WeakKeyDictionary[Images, NDArray[np.int32]] = WeakKeyDictionary()
        # Left to themselves, some keep one request's positions on the model, for all requests.
        self._resting = {name: None for name in POSITIONS if hasattr(language, name)}
        self.takes_positions = "_rope_deltas" in self._resting
        if self.takes_positions and not is_listed:
            self._check_positions()

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self._language))

    def text_positions(self, segment: Segment) -> range:
        start = int(self._positions(segment)[0, 0]) if self.takes_positions else segment.start
        return range(start, start + len(segment.tokens))

    def inputs(self, segments: list[Segment], shape: tuple[int, int]) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        media, start = segments[0].media, segments[0].start
        if isinstance(media, Sealed):
            return {"sealed": (media, start)}
        if isinstance(media, Images) and (found := media.piece_at(start)):
            inputs = self.tower.part(found[1], start - found[0], shape[1])
            if media.needs_mask and shape[1] > 1:
                inputs["both_ways"] = (
                    mx.array(segments[0].tokens) == self.model.config.image_token_id
                )
        if self._is_told_of_images:
            inputs["has_image_tokens"] = bool(inputs)
        if self.takes_positions:
            positions = np.concatenate([self._positions(each) for each in segments], axis=1)
            padding = (0, 0), (0, shape[0] * shape[1] - positions.shape[1])
            inputs["position_ids"] = mx.array(np.pad(positions, padding, "edge").reshape(3, *shape))
        return inputs

    def __call__(self, tokens: mx.array, cache: list[Any], inputs: dict[str, Any]) -> mx.array:
        if "sealed" in inputs:
            media, start = inputs["sealed"]
            return self.tower.run_sealed(media, start, tokens, cache)
        if (is_image := inputs.pop("both_ways", None)) is not None:
            cache = [_BothWays(each, is_image) for each in cache]
        for each in cache if self.takes_positions else ():
            if type(each) is CacheView:
                # mlx-vlm would evaluate the offsets to find this, which it has no use for then.
                vars(each)["_offset"] = 0
        try:
            output = self._language(tokens, cache=cache, **inputs, **self.tap_options)
        finally:
            for name, value in self._resting.items():
                setattr(self._language, name, value)
        hidden = (output.hidden_states or []) if self.tap_options else []
        self._hidden = hidden[-1:] if "return_hidden" in self.tap_options else hidden
        logits: mx.array = output.logits
        return logits

    def tapped(self) -> list[mx.array]:
        hidden, self._hidden = self._hidden, []
        return hidden

    def _check_positions(self) -> None:
        """A model that wants them in another form is left to count from its caches, as for text."""
        tokens = mx.array([[11, 40, 73, 97]])
        expected = self._language(tokens, cache=self.make_cache()).logits
        shift = self._language._rope_deltas
        positions = {"position_ids": mx.broadcast_to(mx.arange(4), (3, 1, 4))}
        try:
            found = self(tokens, self.make_cache(), positions)
            self.takes_positions = agree(*([x[0].astype(mx.float32)] for x in (found, expected)))
        except Exception:  # A model may object in any way.
            self.takes_positions = False
        if not self.takes_positions:
            self._language._rope_deltas = self._resting["_rope_deltas"] = shift

    def _positions(self, segment: Segment) -> NDArray[np.int32]:
        """[time, height, width] of each token. Text counts on from the image before it."""
        at = np.arange(segment.start, segment.start + len(segment.tokens), dtype=np.int32)
        if not isinstance(segment.media, Images):
            return np.tile(at, (3, 1))
        if (layout := self._layouts.get(segment.media)) is None:
            layout = self._layouts[segment.media] = self._layout(segment.media)
        known = np.minimum(at, layout.shape[1] - 1)
        positions: NDArray[np.int32] = layout[:, known] + (at - known)
        return positions

    def _layout(self, media: Images) -> NDArray[np.int32]:
        """The positions up to the first token after the last image. The tower is not needed."""
        parts, done, following = [], 0, 0
        for start, piece in media.pieces.items():
            own: Any = np.tile(np.arange(len(piece.ids)), (3, 1, 1))
            if piece.grid is not None:
                own, _ = self._language.get_rope_index(mx.array([piece.ids]), mx.array(piece.grid))
            parts.append(np.tile(np.arange(following, following + start - done), (3, 1)))
            parts.append(np.array(own)[:, 0] + following + start - done)
            done, following = start + len(piece.ids), parts[-1].max() + 1
        return np.concatenate([*parts, np.full((3, 1), following)], axis=1).astype(np.int32)
