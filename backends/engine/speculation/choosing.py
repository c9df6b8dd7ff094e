"""Chooses drafted tokens as the target will choose its own, so they agree where their odds do."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.engine.sampling import Draw, Sampler, is_greedy
from mlx_driver.backends.engine.sequence import Sequence


def draw_after(sequence: Sequence, drafted: list[int], row: int) -> Draw:
    """With the target's random numbers and penalties, for the token after `drafted`."""
    sampling, position = sequence.job.generation.sampling, sequence.position + len(drafted)
    return Draw(row, sampling, sequence.sample, position, *sequence.penalised(drafted))


class Vocabulary:
    """Between a drafter's tokens and the target's. EAGLE-3 has only the commonest of those."""

    def __init__(self, ops: Ops, size: int, token_ids: mx.array | None) -> None:
        self.ops, self._size = ops, size
        self._sampler = Sampler(ops)
        self._ids = None if token_ids is None else np.array(token_ids)
        self._columns: Any = None
        if self._ids is not None:
            self._own = np.full(size, len(self._ids), np.int32)  # The last column is never drawn.
            self._own[self._ids] = np.arange(len(self._ids))
            self._columns = ops.xp.array(self._own)

    def draw(self, logits: Any, draws: list[Draw]) -> list[int]:
        """The target's ids."""
        if self._ids is not None:
            barred = self.ops.xp.full((len(logits), 1), -np.inf, logits.dtype)
            logits = self.ops.xp.concatenate([logits, barred], axis=1)[:, self._columns]
        tokens = self._sampler(logits[:, : self._size], draws).tokens.tolist()
        return [max(token, 0) for token in tokens[: len(draws)]]

    def own(self, tokens: list[int]) -> mx.array:
        if self._ids is None:
            return mx.array(tokens, mx.int32)
        return mx.array(np.minimum(self._own[tokens], len(self._ids) - 1))


class Chooser:
    """What one of mlx-vlm's drafters calls for the next tokens of each sequence.

    It reads each token before the next is computed. Otherwise MLX would find the pool still in use
    by the attention before, and copy all of it for each write.
    """

    def __init__(self, vocabulary: Vocabulary, sequences: list[Sequence]) -> None:
        self._vocabulary, self._sequences = vocabulary, sequences
        self._drafts: list[list[int]] = [[] for _ in sequences]
        draws = [draw_after(sequence, [0], 0) for sequence in sequences]
        self.is_greedy = all(
            is_greedy(each.sampling)
            and not (each.sampling.logit_bias or each.recent or each.counts)
            for each in draws
        )

    def __call__(self, logits: mx.array) -> mx.array:
        rows = self._vocabulary.ops.logits(logits).reshape(-1, logits.shape[-1])
        count = len(rows) // len(self._sequences)
        draws: list[Draw] = []
        for sequence, drafted in zip(self._sequences, self._drafts, strict=True):
            draw = draw_after(sequence, drafted, len(draws))
            # The tokens of a block are drawn together, so they do not penalise each other.
            draws += [
                draw._replace(row=draw.row + n, position=draw.position + n) for n in range(count)
            ]
        tokens = self._vocabulary.draw(rows, draws)
        for index, drafted in enumerate(self._drafts):
            drafted += tokens[index * count : (index + 1) * count]
        return self._vocabulary.own(tokens).reshape(logits.shape[:-1])
