"""Runs an encoder for the engine: whole texts in, and a row for each of them out."""

from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.packed import Packed, TextPasses
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.model.base import Feed, Logits
from mlx_driver.backends.model.encoder.loading import Encoder
from mlx_driver.backends.model.encoder.recipe import Pooling
from mlx_driver.backends.model.encoder.state import TextsState
from mlx_driver.backends.model.encoder.texts import Vectors
from mlx_driver.backends.model.footprint import LAYERS_IN_FLIGHT, Footprint
from mlx_driver.backends.model.probe import Probe
from mlx_driver.backends.model.runner import Runner


def _pooled(mode: Pooling, states: Vectors, unpooled: int) -> Any:
    """One text's vector."""
    own = states[min(unpooled, len(states) - 1) :]
    if mode in ("cls", "lasttoken"):
        return own[0 if mode == "cls" else -1]
    if mode == "max":
        return own.max(axis=0)
    if mode == "weightedmean":
        weights = np.arange(len(states) - len(own), len(states), dtype=np.float32) + 1
        return (own * weights[:, None]).sum(axis=0) / weights.sum()
    return own.sum(axis=0) / (len(own) if mode == "mean" else len(own) ** 0.5)


class _Footprint(Footprint):
    """No text attends to what came before it."""

    def __init__(
        self, model: Encoder, ops: Ops, pool: StatePool, passes: TextPasses, heads: int
    ) -> None:
        super().__init__(model, ops, pool, None)
        self._heads, self._passes = heads, passes

    def temporaries(self, queries: int, keys: int) -> int:
        scores = LAYERS_IN_FLIGHT * self._heads * self._passes.score_bytes(queries)
        return super().temporaries(queries, 0) + scores


class _Untried(Probe):
    """An encoder has no cache, and so none of the shortcuts that a probe tries."""

    def __init__(self) -> None:
        self.verdicts = {}


class EncoderRunner(Runner):
    """It keeps no keys or values, so its pool stays empty."""

    def __init__(self, model: Encoder, pooling: list[Pooling], ops: Ops, config: Any) -> None:
        self.ops, self.probe = ops, _Untried()
        self.computed_tokens, self.resumes_anywhere = 0, True
        self.layers, self.vocab_size = config["num_hidden_layers"], config["vocab_size"]
        self.pool = StatePool([], ops.storage, None)
        self._model, self._pooling, self._passes = model, pooling, ops.text_passes()
        heads = config["num_attention_heads"]
        self.footprint = _Footprint(model, ops, self.pool, self._passes, heads)
        self._types = config.get("type_vocab_size", 1)
        self._passes.prepare(model)
        ops.prefill_chunk = self._passes.chunk

    def forward(self, feeds: list[Feed], draws: mx.array | None = None) -> Logits:
        bounds: list[int] = [0]
        firsts: list[int] = []
        unpooled: list[int] = []
        counts = []
        for feed in feeds:
            assert isinstance(feed.state, TextsState)
            texts = feed.state.texts
            start, shift = feed.state.length, bounds[-1] - feed.state.length
            feed.state.extend(len(feed.tokens))
            first, stop = texts.index(start), texts.index(feed.state.length)
            bounds += [end + shift for end in texts.bounds[first + 1 : stop + 1]]
            firsts += texts.firsts[first:stop]
            unpooled += [texts.unpooled] * (stop - first)
            counts.append(stop - first)
        self.computed_tokens += bounds[-1]
        vectors = self.encode([x for feed in feeds for x in feed.tokens], bounds, firsts, unpooled)
        return Logits(vectors, [range(*ends) for ends in pairwise(accumulate(counts, initial=0))])

    def encode(
        self, ids: list[int], bounds: list[int], firsts: list[int], unpooled: list[int]
    ) -> Vectors:
        lengths = np.diff(bounds)
        offsets = np.arange(len(ids)) - np.repeat(bounds[:-1], lengths)
        types = (offsets >= np.repeat(firsts, lengths)) & (self._types > 1)
        work = Packed(ids, offsets + self._model.family.first_position, types, bounds)
        states = self._passes.run(self._model.family, work)
        vectors = np.array(
            [
                np.concatenate([_pooled(mode, states[a:b], skip) for mode in self._pooling])
                for (a, b), skip in zip(pairwise(bounds), unpooled, strict=True)
            ]
        )
        if self._model.has_head:
            return np.array(self.ops.logits(self._model.head(mx.array(vectors))))
        return vectors
