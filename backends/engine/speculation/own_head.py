"""The MTP head that a checkpoint ships. Nobody asked for it, so it must never be in the way."""

from collections.abc import Callable
from typing import TypeVar

import mlx.core as mx

from mlx_driver.backends.device.memory import is_device_failure
from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.speculation.assistant import Assistant
from mlx_driver.backends.engine.speculation.proposer import Offer, Proposer

T = TypeVar("T")

ROOM = 4  # It is loaded only while so many times its weights are left for requests.


class OwnHead(Proposer):
    """Its weights are dropped when requests need the memory, and read again once they do not."""

    def __init__(
        self,
        load: Callable[[], Assistant],
        weights: int,
        budget: Budget,
        give_up: Callable[[str], object],
    ) -> None:
        self._load, self._weights, self._budget = load, weights, budget
        self._give_up = give_up
        self._assistant: Assistant | None = None
        self._may_load, self._failed = True, False
        self._load_if_roomy(0)

    def taps(self, row: Row) -> bool:
        if self._may_load and not self._assistant:
            self._load_if_roomy(row.sequence.unfed)
        return bool(self._assistant and self._assistant.taps(row))

    def observe(self, row: Row, stop: int) -> None:
        self._guarded(lambda assistant: assistant.observe(row, stop), None)

    def offer(self, sequence: Sequence, pending: int) -> Offer:
        return self._assistant.offer(sequence, pending) if self._assistant else Offer([])

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return self._guarded(lambda assistant: assistant.propose(asks), {})

    def finish(self, sequence: Sequence) -> None:
        self._guarded(lambda assistant: assistant.finish(sequence), None)
        self._may_load = not self._failed

    def reset(self) -> None:
        self.shed()  # The step may have failed for lack of memory.

    def nbytes(self) -> int:
        return self._weights + self._assistant.nbytes() if self._assistant else 0

    def shed(self) -> None:
        if self._assistant:
            self._assistant.reset()
        self._assistant, self._may_load = None, False
        mx.clear_cache()

    def _load_if_roomy(self, coming: int) -> None:
        self._may_load = False
        if self._budget.room_after(coming) >= ROOM * self._weights:
            self._budget.trim(self._budget.room_after(0) - self._weights)
            try:
                self._assistant = self._load()
            except Exception as error:  # mlx-vlm may object to a checkpoint in any way.
                self._fail(error)

    def _guarded(self, work: Callable[[Assistant], T], otherwise: T) -> T:
        try:
            return work(self._assistant) if self._assistant else otherwise
        except Exception as error:
            if is_device_failure(error):
                raise
            self._fail(error)
            return otherwise

    def _fail(self, error: Exception) -> None:
        self.shed()
        self._failed = True
        self._give_up(str(error))
