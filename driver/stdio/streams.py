"""The process's standard streams, claimed for the protocol."""

import os
import select
import sys
from typing import BinaryIO


class Stdio:
    """Once claimed, whatever a library prints goes to stderr and whatever it reads is empty."""

    def __init__(self) -> None:
        # A stream that is closed from the start would have its number taken by some other file.
        while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(null, True)
        sys.stderr = sys.stderr or os.fdopen(2, "w")
        if sys.stdout:
            sys.stdout.flush()
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(2, 1)
        os.dup2(null, 0)
        os.close(null)
        sys.stdout = sys.stderr
        self.typed = os.isatty(self._input)
        self.shown = os.isatty(self._output)

    def files(self) -> tuple[BinaryIO, BinaryIO]:
        """The input and the output, for a process whose pipes block."""
        return os.fdopen(self._input, "rb"), os.fdopen(self._output, "wb")

    def read(self) -> bytes:
        """Some bytes, or none at the end of the input."""
        while True:
            try:
                return os.read(self._input, 1 << 18)
            except BlockingIOError:  # Node hands over non-blocking descriptors.
                select.select([self._input], [], [])
            except OSError:
                return b""

    def write(self, data: bytes) -> None:
        rest = memoryview(data.replace(b"\0", b"\0\n") if self.shown else data)
        while rest:
            try:
                rest = rest[os.write(self._output, rest) :]
            except BlockingIOError:
                select.select([], [self._output], [])

    def output_closed(self) -> bool:
        poll = select.poll()
        poll.register(self._output, select.POLLOUT)
        return any(flags & (select.POLLERR | select.POLLHUP) for _, flags in poll.poll(0))
