"""The threads that turn requests into jobs: rendering, tokenizing, grammars and images."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from mlx_driver.stdio.outbox import Channel

WORKERS = 4  # The most requests of one form that are prepared at once.
PATIENCE = 0.1  # Seconds after which a request is slow, and the next need not wait for it.


class Pending(NamedTuple):
    channel: Channel
    await_turn: Callable[[], None]  # However long this takes, no later request passes.
    prepare: Callable[[], None]


class Preparations:
    """Prepares requests one after another, so that they reach the engine in order of arrival.

    A slow one keeps its thread, and another thread goes on with the queue.
    """

    def __init__(self, may_pass: Callable[[], bool]) -> None:
        self._may_pass = may_pass
        self._changed = threading.Condition()
        self._queue: OrderedDict[Channel, Pending] = OrderedDict()
        self._leader: Pending | None = None  # The one that the queue is waiting for.
        self._slow_at = math.inf
        self._watched = False  # Whether an idle thread is keeping the leader's time.
        for _ in range(WORKERS):
            threading.Thread(target=self._work, name="prepare", daemon=True).start()

    def add(self, pending: Pending) -> None:
        with self._changed:
            self._queue[pending.channel] = pending
            if not (self._leader and self._watched):
                self._changed.notify()

    def withdraw(self, channel: Channel) -> bool:
        """Whether the request was still waiting. If so, it will not be prepared."""
        with self._changed:
            return self._queue.pop(channel, None) is not None

    def _work(self) -> None:
        while True:
            self._serve(self._lead())

    def _lead(self) -> Pending:
        with self._changed:
            while not self._queue or (self._leader and not self._is_slow()):
                if self._queue and not self._watched:
                    self._watched = True
                    self._changed.wait(min(self._slow_at - time.monotonic(), PATIENCE))
                    self._watched = False
                else:
                    self._changed.wait()
            self._leader, self._slow_at = next(iter(self._queue.values())), math.inf
            if len(self._queue) > 1 and not self._watched:
                self._changed.notify()
            return self._leader

    def _is_slow(self) -> bool:
        now = time.monotonic()
        if not self._may_pass():
            self._slow_at = max(self._slow_at, now + 2 * PATIENCE)
        return now >= self._slow_at

    def _serve(self, pending: Pending) -> None:
        pending.await_turn()
        with self._changed:
            self._slow_at = time.monotonic() + PATIENCE
        if self.withdraw(pending.channel):
            pending.prepare()
        with self._changed:
            if self._leader is pending:
                self._leader = None
