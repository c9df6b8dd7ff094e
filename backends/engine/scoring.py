"""Log-probabilities of tokens that were given, rather than chosen."""

from typing import Any

import numpy as np

from mlx_driver.backends.engine.job import Job, Scoring
from mlx_driver.backends.engine.sampling import not_finite
from mlx_driver.utils.protocol.events import Alternative, Logprob

# JSON has no infinity. Some models bar tokens with infinite logits.
IMPOSSIBLE = -9999.0
LOGIT_COPIES = 4  # Of a step's logits, while they are scored.


class Scorer:
    """Reads the logits at a prompt's positions, in order and once each."""

    def __init__(self, job: Job, scoring: Scoring, xp: Any) -> None:
        self.entries: list[Logprob | None] = []
        self.position = scoring.start - 1  # The first whose logits have yet to be read.
        self._stop = len(job.prompt) - (not scoring.endings)
        self._job, self._scoring, self._xp = job, scoring, xp

    @property
    def done(self) -> bool:
        return self.position >= self._stop

    def read(self, logits: Any) -> None:
        """Take the logits of the next positions. Any past the last that is scored are ignored."""
        xp, prompt, first = self._xp, self._job.prompt, self.position
        logits = logits[: self._stop - first]
        tokens = prompt[first + 1 : first + 1 + len(logits)]
        rows = list(range(len(tokens)))
        if len(tokens) < len(logits):
            rows += [len(tokens)] * len(self._scoring.endings)
            tokens += self._scoring.endings
        with np.errstate(invalid="ignore"):
            peaks = xp.max(logits, axis=-1, keepdims=True)
            totals = peaks + xp.log(xp.sum(xp.exp(logits - peaks), axis=-1, keepdims=True))
        best = self._best(logits)
        given = logits[xp.array(rows), xp.array(tokens)]
        parts = totals, best, xp.take_along_axis(logits, best, axis=-1), given
        totals, best, highest, given = map(np.array, parts)
        if not np.isfinite(totals).all():
            raise not_finite()
        others = [
            [self._alternative(token, value) for token, value in _ranked(*own)]
            for own in zip(best.tolist(), (highest - totals).tolist(), strict=True)
        ]
        values = np.maximum(given - totals[rows, 0], IMPOSSIBLE).tolist()
        self.entries += [
            Logprob(token, self._job.decode([token]), value, others[row])
            for row, token, value in zip(rows, tokens, values, strict=True)
        ]
        self.position += len(logits)

    def _best(self, logits: Any) -> Any:
        xp, count = self._xp, min(self._scoring.alternatives, logits.shape[-1])
        if count == 0:
            return xp.zeros((len(logits), 0), xp.int32)
        if count == 1:
            return xp.argmax(logits, axis=-1, keepdims=True)
        return xp.argpartition(logits, logits.shape[-1] - count, axis=-1)[:, -count:]

    def _alternative(self, token: int, logprob: float) -> Alternative:
        return Alternative(token, self._job.decode([token]), logprob)


def _ranked(tokens: list[int], logprobs: list[float]) -> list[tuple[int, float]]:
    possible = (pair for pair in zip(tokens, logprobs, strict=True) if pair[1] > -np.inf)
    return sorted(possible, key=lambda pair: (-pair[1], pair[0]))
