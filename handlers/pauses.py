"""Uses the pauses between turns to compute the history as the next turn will render it.

A template may rewrite a reply once it is history, as thinking models' do. The next prompt then
parts from the cache where that reply began.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.engine.job import Job
from mlx_driver.utils import log

QUIET = 0.1  # Seconds. A host that answers sooner would only be held up.
LATEST = 4  # The replies whose next turns are prepared.


class Pauses:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._wanted: deque[Callable[[], Job | None]] = deque(maxlen=LATEST)
        self._added = threading.Event()
        threading.Thread(target=self._work, name="pauses", daemon=True).start()

    def add(self, make: Callable[[], Job | None]) -> None:
        """Submit the job that `make` gives, once the engine has had nothing to do for a while."""
        self._wanted.append(make)
        self._added.set()

    def _work(self) -> None:
        while self._added.wait():
            self._added.clear()
            while self._wanted:
                time.sleep(QUIET)
                if self._inbox.quiet_for() >= QUIET:
                    self._submit(self._wanted.pop())

    def _submit(self, make: Callable[[], Job | None]) -> None:
        try:
            if job := make():
                self._inbox.put(job)
        except (
            Exception
        ) as error:  # Nobody asked for this, and the next turn will say what is wrong.
            log.debug(f"cannot prepare the next turn: {error!r}")
