"""What a workload may ask of a peer, and the child process that every peer is."""

import os
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import psutil
from msgspec import Struct

ROOT = Path(__file__).resolve().parents[2]


class Unavailable(Exception):
    """Something is not installed, so its rows are skipped."""


class Failure(Exception):
    """A peer gave no usable answer."""


class Ask(Struct):
    """A peer without schemas gets the same messages and `max_tokens`, unconstrained."""

    messages: list[dict[str, Any]]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    schema: dict[str, Any] | None = None
    logit_bias: dict[int, float] = {}
    image: str | None = None
    beams: int = 1
    primer: str = ""  # The reply starts with this.
    tools: list[dict[str, Any]] = []


class Answer(Struct):
    """`first` and `last` are the seconds from sending to the first text and to the end."""

    text: str
    first: float
    last: float
    prompt_tokens: int
    cached_tokens: int
    generated: int
    message: dict[str, Any] | None = None  # With reasoning and calls, if the peer parses them.


class Setup(Struct, frozen=True):
    """`durable` asks a peer to keep its prompt cache across a restart, if it can."""

    model: Path
    scratch: Path
    speculate: bool = False
    durable: bool = False
    parallel: int = 1


class Peer(ABC):
    """One process at a time. A single ask continues the main conversation; several run at once."""

    slow_on_cpu: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._log = setup.scratch / "stderr"
        self._process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def start(self) -> None:
        """Return at the first sign of service."""

    def wait_until_loaded(self) -> None:  # noqa: B027
        """For a peer that serves before its weights are in."""

    @abstractmethod
    def ask(self, asks: list[Ask]) -> list[Answer]: ...

    def one(self, ask: Ask) -> Answer:
        return self.ask([ask])[0]

    def restart(self) -> None:
        self.stop()
        self.start()

    def stop(self) -> None:
        """Release the process. A peer with something to save does that first."""
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def settle(self) -> None:
        """Wait until the process has been idle a while, as a service is between two requests."""
        process, before = psutil.Process(self.process.pid), -1.0
        while (used := sum(process.cpu_times()[:2])) > before + 0.1:
            before = used
            time.sleep(1.5)

    def peak_memory(self) -> int | None:
        """Resident bytes at their highest. Only Linux tells this of a running process."""
        if sys.platform != "linux":
            return None
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    @property
    def running(self) -> bool:
        return self._process is not None

    @property
    def process(self) -> "subprocess.Popen[bytes]":
        assert self._process
        return self._process

    def spawn(
        self, *command: object, env: dict[str, str] | None = None, piped: bool = True
    ) -> None:
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                cwd=ROOT,
                env=os.environ if env is None else env,
            )

    def write(self, data: bytes) -> None:
        assert self.process.stdin
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def end_input(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.stdin = None

    def read(self) -> bytes:
        assert self.process.stdout
        return os.read(self.process.stdout.fileno(), 1 << 16)

    def finish(self) -> None:
        """End the input, and let the process leave in its own time."""
        self.process.communicate()
        status, self._process = self.process.returncode, None
        if status:
            raise self.died()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def died(self) -> Failure:
        return Failure("it ended: " + " | ".join(self.log.strip().splitlines()[-3:]))


class Framed(Peer):
    """Takes lines of JSON on stdin, and writes NUL-terminated frames."""

    _unread = b""

    def frame(self) -> bytes:
        while b"\0" not in self._unread:
            if not (data := self.read()):
                raise self.died()
            self._unread += data
        frame, _, self._unread = self._unread.partition(b"\0")
        return frame
