"""Vision models, as mlx-vlm defines them: the engine's tokens, with embeddings and positions."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map, tree_reduce
from mlx_vlm import __version__
from mlx_vlm import utils as vlm
from mlx_vlm.models.cache import make_prompt_cache
from numpy.typing import NDArray

from mlx_driver.backends.device.libraries import with_globals
from mlx_driver.backends.model.base import Segment
from mlx_driver.backends.model.loading import check_model, finish_loading
from mlx_driver.backends.model.vision.media import Images, Inputs, Piece
from mlx_driver.backends.model.vision.memo import Memo
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, without_boms
from mlx_driver.utils.settings import Settings

EMBEDDING_BYTES = 128 << 20


def load_vision_model(checkpoint: Checkpoint, settings: Settings) -> nn.Module:
    check_model(checkpoint, settings)
    files = SimpleNamespace(glob=lambda pattern: list(map(str, checkpoint.weight_files)))
    with failing_as(f"cannot load {checkpoint.folder}"), without_boms(checkpoint.folder) as folder:
        model: nn.Module = with_globals(vlm.load_model, glob=files)(
            folder, lazy=True, trust_remote_code=settings.trust_remote_code
        )
    finish_loading(model, checkpoint, settings)
    return model


def on_device(inputs: Inputs) -> dict[str, Any]:
    return dict(tree_map(lambda x: mx.array(x) if isinstance(x, np.ndarray) else x, inputs))


class VisionBackend:
    name = f"mlx-vlm {__version__}"

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._language = language = model.language_model
        # Left to themselves, these keep one request's positions on the model, for all requests.
        self.takes_positions = hasattr(language, "_rope_deltas")
        self._is_told_of_images = hasattr(language, "bidirectional_image_token_id")
        self._embedded: Memo[dict[str, Any]] = Memo(EMBEDDING_BYTES)
        self._layouts: WeakKeyDictionary[Images, NDArray[np.int32]] = WeakKeyDictionary()

    def make_cache(self) -> list[Any]:
        return list(make_prompt_cache(self._language))

    def inputs(self, segments: list[Segment], shape: tuple[int, int]) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        media, start = segments[0].media, segments[0].start
        if isinstance(media, Images) and (found := media.piece_at(start)):
            inputs = self._embeddings(found[1], start - found[0], shape[1])
        if self._is_told_of_images:
            inputs["has_image_tokens"] = bool(inputs)
        if self.takes_positions:
            positions = np.concatenate([self._positions(each) for each in segments], axis=1)
            padding = (0, 0), (0, shape[0] * shape[1] - positions.shape[1])
            inputs["position_ids"] = mx.array(np.pad(positions, padding, "edge").reshape(3, *shape))
        return inputs

    def __call__(self, tokens: mx.array, cache: list[Any], inputs: dict[str, Any]) -> mx.array:
        logits: mx.array = self._language(tokens, cache=cache, **inputs).logits
        return logits

    def _embeddings(self, piece: Piece, start: int, count: int) -> dict[str, Any]:
        """The language model's arguments for `count` of a piece's tokens."""
        if (whole := self._embedded.get(piece.digest)) is None:
            whole = self._embed(piece)
            size = tree_reduce(lambda total, x: total + x.nbytes, whole, 0)
            self._embedded.put(piece.digest, whole, size)
        layers = "deepstack_visual_embeds"  # A row for each image token, rather than each token.
        part = {name: x[:, start : start + count] for name, x in whole.items() if name != layers}
        if layers in whole:
            seen = np.cumsum([0, *whole["visual_pos_masks"][0].tolist()]).tolist()
            part[layers] = [x[seen[start] : seen[start + count]] for x in whole[layers]]
        return part

    def _embed(self, piece: Piece) -> dict[str, Any]:
        ids = mx.array([piece.ids])
        made = self.model.get_input_embeddings(ids, **on_device(piece.inputs())).to_dict()
        whole = {
            name: tree_map(mx.array, value)
            for name, value in made.items()
            if value is not None and name not in ("position_ids", "rope_deltas")
        }
        mx.eval(whole)
        return whole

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
            assert piece.grid is not None
            own, _ = self._language.get_rope_index(mx.array([piece.ids]), mx.array(piece.grid))
            parts.append(np.tile(np.arange(following, following + start - done), (3, 1)))
            parts.append(np.array(own)[:, 0] + following + start - done)
            done, following = start + len(piece.ids), parts[-1].max() + 1
        return np.concatenate([*parts, np.full((3, 1), following)], axis=1).astype(np.int32)
