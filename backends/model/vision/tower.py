"""The model's side of an image: its embeddings, and what else the language model is told of it."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_vlm.generate.common import _chunked_prefill_enabled

from mlx_driver.backends.model.vision.isolation import OwnAttributes
from mlx_driver.backends.model.vision.media import Inputs, Piece, Sealed
from mlx_driver.backends.model.vision.memo import Memos
from mlx_driver.backends.model.vision.processor import size_of

POSITIONS = ("_position_ids", "_rope_deltas")  # Where models keep one request's positions.
_LAYERS = "deepstack_visual_embeds"  # A row for each image token, rather than for each token.
_PER_TOKEN = ("inputs_embeds", "per_layer_inputs", "visual_pos_masks")
_CARRIED = ("cross_attention_states", "encoder_outputs")


def on_device(inputs: Inputs) -> dict[str, Any]:
    return dict(tree_map(lambda x: mx.array(x) if isinstance(x, np.ndarray) else x, inputs))


@dataclass
class _Embedded:
    ids: mx.array
    given: dict[str, Any]  # The processor's further outputs.
    made: dict[str, Any]  # The model's.
    own: OwnAttributes


@dataclass
class _Run:
    """What a sealed request takes from pass to pass."""

    own: OwnAttributes
    carried: dict[str, Any] = field(default_factory=dict)


class Tower:
    """Only the engine's thread uses it."""

    def __init__(self, model: nn.Module, memos: Memos) -> None:
        self._model, self._language = model, model.language_model
        self._memos = memos
        self._runs: WeakKeyDictionary[Sealed, _Run] = WeakKeyDictionary()

    def part(self, piece: Piece, start: int, count: int) -> dict[str, Any]:
        """The language model's arguments for `count` of a piece's tokens."""
        if (whole := self._memos.embeddings.get(piece.digest)) is None:
            whole = self._embed_piece(piece)
            self._memos.embeddings.put(piece.digest, whole, size_of(whole))
        part = {name: x[:, start : start + count] for name, x in whole.items() if name != _LAYERS}
        if _LAYERS in whole:
            seen = np.cumsum([0, *whole["visual_pos_masks"][0].tolist()]).tolist()
            part[_LAYERS] = [x[seen[start] : seen[start + count]] for x in whole[_LAYERS]]
        return part

    def run_sealed(self, media: Sealed, start: int, tokens: mx.array, cache: list[Any]) -> mx.array:
        """The logits of one pass, with the arguments that mlx-vlm's own generator would give."""
        arguments: dict[str, Any] = {"inputs_embeds": None}
        if not start:
            embedded = self._embed(media.piece.inputs())
            tokens, arguments = embedded.ids, embedded.given | embedded.made
            if arguments["inputs_embeds"].shape[1] != len(media.piece.ids):
                raise ValueError("the model makes other positions for these images than expected")
            self._runs[media] = _Run(embedded.own)
        run = self._runs[media]
        with run.own.applied([self._model, self._language]):
            output = self._language(tokens, cache=cache, **arguments | run.carried)
        carried = ((name, getattr(output, name, None)) for name in _CARRIED)
        run.carried = next(({name: x} for name, x in carried if x is not None), {})
        logits: mx.array = output.logits
        return logits

    def length(self, inputs: Inputs) -> int:
        """How many positions the language model reads for a whole prompt."""
        count: int = self._embed(inputs).made["inputs_embeds"].shape[1]
        return count

    def objection(self, inputs: Inputs, takes_positions: bool) -> str | None:
        """Why, on the face of it, the text after this prompt's images is no ordinary text."""
        embedded = self._embed(inputs)
        made, own = embedded.made, embedded.own
        if others := made.keys() - {*_PER_TOKEN, _LAYERS, "position_ids", "rope_deltas"}:
            return f"the model needs {min(others)}"
        kept = own.of(self._model) | own.of(self._language)
        for name, value in kept.items():
            if not (value is None or isinstance(value, bool) or name in POSITIONS):
                return f"the model keeps {name} for a request"
        shift = made.get("rope_deltas", kept.get("_rope_deltas"))
        if not takes_positions and shift is not None and np.any(np.array(shift)):
            return "an image moves the positions of the text after it"
        return None if self._chunks(embedded) else "the model reads images in one pass"

    def chunks_text(self) -> bool:
        """Whether mlx-vlm gives the last token of a prompt without images a pass of its own."""
        return self._chunks(self._embed({"input_ids": np.array([[11, 40]], np.int32)}))

    def _chunks(self, embedded: _Embedded) -> bool:
        with embedded.own.applied([]):
            return bool(
                _chunked_prefill_enabled(
                    self._model,
                    input_ids=embedded.ids,
                    inputs_embeds=embedded.made["inputs_embeds"],
                    prefill_kwargs=embedded.given | embedded.made,
                )
            )

    def _embed_piece(self, piece: Piece) -> dict[str, Any]:
        made = self._embed({"input_ids": np.array([piece.ids], np.int32)} | piece.inputs()).made
        own = slice(piece.offset, piece.offset + len(piece.ids))
        whole: dict[str, Any] = {
            name: mx.array(made[name])[:, own] for name in _PER_TOKEN if name in made
        }
        if whole["inputs_embeds"].shape[1] != len(piece.ids):
            raise ValueError("the model makes other positions for these images than expected")
        # A slice would hold the whole prompt's memory.
        whole = {name: mx.contiguous(x) for name, x in whole.items()}
        if _LAYERS in made:
            whole[_LAYERS] = tree_map(mx.array, made[_LAYERS])
        mx.eval(whole)
        return whole

    def _embed(self, inputs: Inputs) -> _Embedded:
        given, own = on_device(inputs), OwnAttributes()
        ids, pixels = given.pop("input_ids"), given.pop("pixel_values", None)
        mask = given.pop("attention_mask", None)
        with own.applied(self._model.modules()):
            made = self._model.get_input_embeddings(ids, pixels, mask=mask, **given).to_dict()
        return _Embedded(ids, given, {name: x for name, x in made.items() if x is not None}, own)
