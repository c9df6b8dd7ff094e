"""From a step's logits to its tokens, for the whole batch at once and on the device.

A draw depends only on the logits, the seed, the sample's index and the position. `xp` is MLX or
numpy, whichever is faster on the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.engine.job import Sampling
from mlx_driver.utils.errors import DriverError

RACERS = 256  # The tokens in one heat of the race.
GREEDY_BELOW = 1e-5


class Draw(NamedTuple):
    """One token to choose from one row of the logits."""

    row: int
    sampling: Sampling
    sample: int = 0
    position: int = 0  # Within the reply.
    recent: Sequence[int] = ()  # The tokens that the repetition penalty acts on.
    counts: Mapping[int, int] = {}  # Of the reply's tokens, for the other penalties.
    allowed: NDArray[np.bool_] | None = None


@dataclass
class Drawn:
    """In the order of the draws, and perhaps unevaluated."""

    tokens: Any
    logits: Any  # After bias, penalties and masks.

    @cached_property
    def _read(self) -> list[int]:
        tokens: list[int] = self.tokens.tolist()
        return tokens

    def token(self, index: int) -> int:
        if (token := self._read[index]) < 0:
            raise not_finite()
        return token


def not_finite() -> DriverError:
    cause = "its weights or its config may be damaged, or overflow this dtype"
    return DriverError(f"the model's scores are not finite: {cause}", "internal")


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_k == 1


def log_softmax(xp: Any, logits: Any) -> Any:
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def best(xp: Any, scores: Any, count: int) -> list[tuple[int, float]]:
    """The indices and values of the `count` highest finite scores, best first."""
    count = min(count, len(scores))
    if not count:
        return []
    indices = xp.argpartition(-scores, count - 1)[:count]
    pairs = zip(indices.tolist(), scores[indices].tolist(), strict=True)
    return sorted((pair for pair in pairs if pair[1] > -np.inf), key=lambda p: (-p[1], p[0]))


def _edits(draw: Draw) -> dict[int, tuple[float, float, float]]:
    """Each affected token's bias, its repetition penalty, and what the other penalties take."""
    sampling, recent = draw.sampling, set(draw.recent)
    return {
        token: (
            sampling.logit_bias.get(token, 0.0),
            sampling.repetition_penalty if token in recent else 1.0,
            sampling.presence_penalty + sampling.frequency_penalty * count
            if (count := draw.counts.get(token))
            else 0.0,
        )
        for token in {*sampling.logit_bias, *recent, *draw.counts}
    }


class Sampler:
    def __init__(self, ops: Ops) -> None:
        self._ops, self._xp = ops, ops.xp
        self._bits = np.random.Philox(key=0)
        self._random, self._fresh = np.random.Generator(self._bits), self._bits.state
        self._greedy, self._race = ops.fused(self._argmax), ops.fused(self._raced)

    def __call__(self, logits: Any, draws: list[Draw]) -> Drawn:
        xp, rows = self._xp, [draw.row for draw in draws]
        if rows != list(range(len(rows))) or not self._ops.lazy:
            logits = logits[xp.array(rows)]  # Also a copy, which may be changed in place.
        # Rows of padding stay, so that the shapes recur.
        draws = draws + [Draw(0, Sampling())] * (len(logits) - len(draws))
        logits = self._adjusted(logits, draws)
        with np.errstate(invalid="ignore"):
            if all(is_greedy(draw.sampling) for draw in draws):
                return Drawn(self._greedy(logits), logits)
            return Drawn(self._sampled(logits, draws), logits)

    def _adjusted(self, logits: Any, draws: list[Draw]) -> Any:
        xp, vocab_size = self._xp, logits.shape[-1]
        edits = {
            index * vocab_size + token: edit
            for index, draw in enumerate(draws)
            if draw.sampling.logit_bias or draw.recent or draw.counts
            for token, edit in _edits(draw).items()
            if token < vocab_size
        }
        logits = logits.reshape(-1)
        if edits:
            at = xp.array(np.fromiter(edits, np.int32))
            bias, penalty, loss = map(xp.array, np.array(list(edits.values()), np.float32).T)
            seen = logits[at] + bias
            logits[at] = xp.where(seen < 0, seen * penalty, seen / penalty) - loss
        logits = logits.reshape(-1, vocab_size)
        masks = {
            index: draw.allowed for index, draw in enumerate(draws) if draw.allowed is not None
        }
        if xp is np:  # In place: the pages of large temporaries cost more than the masking.
            for index, mask in masks.items():
                np.copyto(logits[index], -np.inf, where=~mask)
        elif masks:
            at, allowed = xp.array(list(masks)), xp.array(np.stack(list(masks.values())))
            logits[at] = xp.where(allowed, logits[at], -np.inf)
        return logits

    def _argmax(self, logits: Any) -> Any:
        xp = self._xp
        return self._checked(xp.max(logits, axis=-1), xp.argmax(logits, axis=-1))

    def _checked(self, highest: Any, tokens: Any) -> Any:
        """A row with a NaN, or with no finite highest score, draws -1."""
        return self._xp.where(abs(highest) < np.inf, tokens.astype(self._xp.int32), -1)

    def _sampled(self, logits: Any, draws: list[Draw]) -> Any:
        xp, vocab_size = self._xp, logits.shape[-1]
        each = [draw.sampling for draw in draws]

        def column(values: list[Any], kind: type = np.float32) -> Any:
            return xp.array(np.array(values, kind)[:, None])

        top_k = [x.top_k if 1 < x.top_k < vocab_size else vocab_size for x in each]
        top_p = [1 if is_greedy(x) else x.top_p or 1 for x in each]
        clocks = np.ones((len(draws), RACERS + -(-vocab_size // RACERS)), np.float32)
        for own, draw in zip(clocks, draws, strict=True):
            if not is_greedy(draw.sampling):
                self._wind(own, draw)
        return self._race(
            logits,
            column([0 if is_greedy(x) else x.temperature for x in each]),
            column([np.log(x.min_p) if x.min_p else -np.inf for x in each]),
            column(top_k, np.int32) if min(top_k) < vocab_size else None,
            column(top_p) if min(top_p) < 1 else None,
            xp.array(np.maximum(clocks, 1e-30)),
        )

    def _wind(self, clocks: NDArray[np.float32], draw: Draw) -> None:
        high, low = divmod(draw.sampling.seed % 2**128, 2**64)
        state = {"counter": [0, draw.position, draw.sample, 0], "key": [low, high]}
        self._bits.state = self._fresh | {"state": state}  # type: ignore[assignment]
        self._random.standard_exponential(dtype=np.float32, out=clocks)

    def _raced(
        self, logits: Any, temperature: Any, floor: Any, top_k: Any, top_p: Any, clocks: Any
    ) -> Any:
        """Each heat of the vocabulary, then each token of the winning heat, races a random clock.

        That is exact, takes a few hundred random numbers rather than one for every token, and
        unlike a cumulative sum is not thrown by rounding in the tail.
        """
        xp, (rows, vocab_size) = self._xp, logits.shape
        highest = xp.max(logits, axis=-1, keepdims=True)
        shifted = logits - highest
        # As in mlx-lm, the filters act before temperature.
        if top_k is not None:
            floor = xp.maximum(floor, self._ops.top_k_floor(shifted, top_k))
        if top_p is not None:
            floor = xp.maximum(floor, self._ops.top_p_floor(shifted, top_p))
        weights = xp.exp(shifted / xp.maximum(temperature, GREEDY_BELOW)) * (shifted >= floor)
        if vocab_size % RACERS:
            weights = xp.pad(weights, [(0, 0), (0, -vocab_size % RACERS)])
        heats = weights.reshape(rows, -1, RACERS)
        heat = xp.argmax(xp.sum(heats, axis=-1) / clocks[:, RACERS:], axis=-1)
        winner = xp.argmax(heats[xp.arange(rows), heat] / clocks[:, :RACERS], axis=-1)
        tokens = xp.where(temperature[:, 0] > 0, heat * RACERS + winner, xp.argmax(logits, axis=-1))
        return self._checked(highest[:, 0], tokens)
