"""From logits to tokens. `xp` is MLX or numpy, whichever is faster on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_driver.utils.protocol.requests import Options

BLOCK = 256
GREEDY_BELOW = 1e-5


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


class Sampler:
    """A draw depends only on the logits, the seed, the sample's index and the position."""

    def __init__(self, xp: Any, options: Options) -> None:
        self.xp = xp
        self._options = options
        self.greedy = (options.temperature or 0) < GREEDY_BELOW or options.top_k == 1
        self._repeats = options.repetition_penalty not in (0, 1) and options.repetition_context_size
        self._counts = bool(options.presence_penalty or options.frequency_penalty)
        self._bias: Any = None
        self.reads_history = bool(self._repeats or self._counts)

    def bias(self, logits: Any) -> Any:
        if not (bias := self._options.logit_bias):
            return logits
        if self._bias is None:
            dense = np.zeros(logits.shape[-1], np.float32)
            dense[list(bias)] = list(bias.values())
            self._bias = self.xp.array(dense)
        return logits + self._bias

    def adjust(
        self,
        logits: Any,
        tokens: list[int],
        counts: Mapping[int, int],
        allowed: NDArray[np.bool_] | None,
    ) -> Any:
        """One position's logits, [width], given all the tokens before it and the reply's counts."""
        xp, options = self.xp, self._options
        logits = self.bias(logits)
        if self.reads_history:
            logits = xp.array(logits)  # Other samples may be reading the same row.
        if self._repeats:
            ids = xp.array(list(set(tokens[-options.repetition_context_size :])))
            seen, penalty = logits[ids], options.repetition_penalty
            logits[ids] = xp.where(seen < 0, seen * penalty, seen / penalty)
        if self._counts and counts:
            ids, times = xp.array(list(counts)), xp.array(list(counts.values()), xp.float32)
            logits[ids] = logits[ids] - options.presence_penalty - options.frequency_penalty * times
        return logits if allowed is None else xp.where(xp.array(allowed), logits, -np.inf)

    def draw(self, logits: Any, sample: int, position: int) -> Any:
        """A token for each row of `logits`, whose rows are consecutive positions of a reply.

        Each block of the vocabulary, then each token of the winning block, races an exponential
        clock. That is exact, takes a few hundred random numbers rather than one for every token,
        and unlike a cumulative sum is not thrown by rounding in the tail.
        """
        xp = self.xp
        if self.greedy:
            return xp.argmax(logits, axis=-1)
        rows, width = logits.shape
        shifted = logits - xp.max(logits, axis=-1, keepdims=True)
        weights = xp.exp(shifted / self._options.temperature)
        if (floor := self._floor(shifted)) is not None:
            weights = weights * (shifted >= floor)
        if width % BLOCK:
            weights = xp.pad(weights, [(0, 0), (0, -width % BLOCK)])
        blocks = weights.reshape(rows, -1, BLOCK)
        size = BLOCK + blocks.shape[1]
        clocks = xp.array(np.stack([self._clocks(sample, position + i, size) for i in range(rows)]))
        block = xp.argmax(xp.sum(blocks, axis=-1) / clocks[:, BLOCK:], axis=-1)
        return block * BLOCK + xp.argmax(
            blocks[xp.arange(rows), block] / clocks[:, :BLOCK], axis=-1
        )

    def _clocks(self, sample: int, position: int, size: int) -> NDArray[np.float32]:
        key = (self._options.seed or 0) % 2**128
        bits = np.random.Philox(key=key, counter=[0, position, sample, 0])
        return np.maximum(np.random.Generator(bits).standard_exponential(size, np.float32), 1e-30)

    def _floor(self, shifted: Any) -> Any:
        """The lowest logit that the filters keep. As in mlx-lm, they act before temperature."""
        xp, options, width = self.xp, self._options, shifted.shape[-1]
        floor, kept = None, shifted
        if options.top_k and options.top_k < width:
            kept = xp.partition(shifted, width - options.top_k, axis=-1)[:, -options.top_k :]
            floor = xp.min(kept, axis=-1, keepdims=True)
        if options.top_p and options.top_p < 1:
            if xp is np:  # On a GPU, a size that depends on the values would stall the pipeline.
                # All the tokens below this have less than half of the mass that is to be left out.
                kept = kept[:, ~(kept < np.log((1 - options.top_p) / width / 2)).all(axis=0)]
            ordered = -xp.sort(-kept, axis=-1)
            mass = xp.exp(ordered)
            enough = options.top_p * xp.sum(xp.exp(shifted), axis=-1, keepdims=True)
            needed = xp.cumsum(mass, axis=-1) - mass <= enough
            floor = xp.min(xp.where(needed, ordered, 0), axis=-1, keepdims=True)
        if options.min_p:
            lowest = float(np.log(options.min_p))
            floor = lowest if floor is None else xp.maximum(floor, lowest)
        return floor
