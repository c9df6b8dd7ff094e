"""The process of a rank other than 0. Rank 0 starts it, and it ends when its input does."""

import contextlib
import os
import threading
import time
from queue import SimpleQueue
from typing import NoReturn

from mlx_driver import __version__
from mlx_driver.backends.distributed import messages
from mlx_driver.stdio.streams import Stdio
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.events import error_event


class _Link:
    def __init__(self) -> None:
        self.commands: SimpleQueue[messages.Message] = SimpleQueue()
        self._input, self._output = Stdio().files()
        self._writing = threading.Lock()
        self._output.write(messages.GREETING)
        for target in (self._listen, self._beat):
            threading.Thread(target=target, daemon=True).start()

    def send(self, message: messages.Message) -> None:
        data = messages.encode(message)
        with self._writing, contextlib.suppress(OSError):  # The input is about to end too.
            self._output.write(data)
            self._output.flush()

    def _listen(self) -> None:
        """On a thread, because the main one may be waiting in the ring when rank 0 dies."""
        try:
            while command := messages.read(self._input):
                self.commands.put(command)
        except Exception as error:
            self.fail(error)
        os._exit(0)

    def _beat(self) -> None:
        while True:
            self.send(messages.Beat())
            time.sleep(messages.BEAT_SECONDS)

    def fail(self, error: Exception) -> NoReturn:
        if "[ring]" in str(error):
            time.sleep(1)  # A neighbour has gone: its end, not this one, is what rank 0 reports.
        self.send(messages.Failed(error_event(error).error))
        os._exit(1)


def main() -> NoReturn:
    link = _Link()
    try:
        setup = link.commands.get()
        assert isinstance(setup, messages.Setup)
        if setup.version != __version__:
            raise DriverError(f"it has mlx-driver {__version__}, and rank 0 has {setup.version}")
        from mlx_driver.backends.distributed.follower import follow

        follow(setup, link.commands.get, link.send)
    except Exception as error:
        link.fail(error)


if __name__ == "__main__":
    main()
