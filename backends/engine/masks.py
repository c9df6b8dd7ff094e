"""What grammars allow next. A grammar that is slow to say holds up only its own reply."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from mlx_driver.backends.engine.sequence import Mask, Row, Sequence

SLOW = 0.01  # Seconds for one mask, from which the next is computed on another thread.
WORKERS = 4


def _timed(sequence: Sequence, allowed: Callable[[], Mask | None]) -> Mask | None:
    started = time.thread_time()
    mask = allowed()
    sequence.slow_masks = time.thread_time() - started > SLOW
    return mask


def are_quick(sequence: Sequence) -> bool:
    """Whether its masks come quickly enough to draft, or to queue a step ahead."""
    return not (sequence.constraint and (sequence.slow_masks or sequence.next_mask))


class Masks:
    def __init__(self, wake: Callable[..., None]) -> None:
        self._wake = wake
        self._workers = ThreadPoolExecutor(WORKERS, "grammar")

    def ready(self, sequence: Sequence) -> bool:
        """Whether a token can be chosen without waiting. If not, the work has been started."""
        if sequence.constraint and sequence.slow_masks and not sequence.next_mask:
            sequence.next_mask = self._workers.submit(_timed, sequence, sequence.constraint.allowed)
            sequence.next_mask.add_done_callback(self._wake)
        return not sequence.next_mask or sequence.next_mask.done()


def along(row: Row) -> Iterator[tuple[int, Mask | None]]:
    """Where in the row a token may have to be chosen, if the draft holds so far, and the mask."""
    sequence, draft = row.sequence, row.draft
    at = len(sequence.tokens) - row.stop  # A grammar may have forced some since the launch.
    if row.agreed() < at:
        return
    if not sequence.constraint:
        yield from ((each, None) for each in range(at, len(draft) + 1))
        return
    waited, sequence.next_mask = sequence.next_mask, None
    mask = waited.result() if waited else _timed(sequence, sequence.constraint.allowed)
    yield at, mask
    trial = sequence.constraint.copy() if at < len(draft) else sequence.constraint
    while at < len(draft) and not sequence.slow_masks:
        if draft[at] in sequence.job.generation.eos_ids or not (mask is None or mask[draft[at]]):
            return
        forced = trial.advance(draft[at])
        at += 1 + len(forced)
        if trial.complete or at > len(draft) or draft[at - len(forced) : at] != forced:
            return
        yield at, (mask := _timed(sequence, trial.allowed))
