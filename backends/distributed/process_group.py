"""Rank 0's followers: starts them, talks to them, and notices when one is lost."""

import contextlib
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import mlx.nn as nn

from mlx_driver import __version__
from mlx_driver.backends.distributed import messages, ring, shard
from mlx_driver.backends.distributed.hosts import Cluster, Host, cluster_of
from mlx_driver.backends.distributed.messages import Message
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, load_error
from mlx_driver.utils.protocol.events import error_event
from mlx_driver.utils.settings import Settings

MISSED_BEATS = 30
_EXIT_SECONDS = 2.0  # How long the news of a follower's end may take.
Answer = TypeVar("Answer", bound=Message)


class _Follower:
    def __init__(self, rank: int, host: Host, lost: Callable[[str], None]) -> None:
        self.name = f"rank {rank}" + (f" on {host.machine}" if host.machine else "")
        self.answers: SimpleQueue[Message | None] = SimpleQueue()
        self.missed_beats = 0
        self._lost = lost
        with failing_as(f"cannot start {self.name}"):
            # In a session of its own, so that a terminal's Ctrl-C reaches rank 0 alone.
            self._process = subprocess.Popen(
                host.command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def kill(self) -> None:
        """A remote rank follows its ssh, when its input ends."""
        self.answers.put(None)
        self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        try:
            reason = self._relay()
        except Exception as error:
            reason = f"sent an unreadable message ({error!r})"
        self._lost(f"{self.name} {reason}")

    def _relay(self) -> str:
        """Pass on its answers until it ends. Returns how it ended."""
        output = self._process.stdout
        assert output
        if any(line.endswith(messages.GREETING) for line in output):
            while message := messages.read(output):
                self.missed_beats = 0
                if isinstance(message, messages.Failed):
                    return f"failed: {message.reason}"
                if not isinstance(message, messages.Beat):
                    self.answers.put(message)
        status = self._process.wait(_EXIT_SECONDS)
        return (
            f"died: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        )


class ProcessGroup:
    """Ranks cannot be brought back into step, so any failure is final: `abort` is told of it."""

    def __init__(self, cluster: Cluster, abort: Callable[[DriverError], None]) -> None:
        self.size = len(cluster.hosts)
        self.sharers = cluster.sharers(0)
        self.freed: deque[int] = (
            deque()
        )  # Recurrent states that any thread has dropped, yet to be sent.
        self._cluster = cluster
        self._abort = abort
        self._followers: list[_Follower] = []
        self._failure = DriverError("the ranks have stopped", "internal")
        self._ended = threading.Event()
        self._ending = threading.Lock()

    def start(self, settings: Settings, checkpoint: Checkpoint) -> None:
        cluster = self._cluster
        own = ring.free_addresses(cluster.hosts[0].ips)
        for rank, host in enumerate(cluster.hosts[1:], 1):
            self._followers.append(_Follower(rank, host, self._lose))
        threading.Thread(target=self._count_beats, daemon=True).start()
        shard.set_environment(settings, cluster.envs, self.sharers)
        by_folder = replace(settings, model=str(checkpoint.folder), revision=None, subfolder=None)
        with self.together():
            for rank, host in enumerate(cluster.hosts[1:], 1):
                # Another machine keeps hub models in a cache of its own.
                by_name = host.machine and not checkpoint.folder.is_relative_to(
                    Path(settings.model).expanduser().resolve()
                )
                place = rank, host.ips, cluster.sharers(rank), cluster.envs
                model = settings if by_name else by_folder
                self.send(rank, messages.Setup(__version__, *place, model))
            addresses = [own, *(each.addresses for each in self.gather(messages.Listening))]
            self.tell(messages.Join(addresses))
            self._ring = ring.join(0, addresses, self.sharers)

    def split(self, model: nn.Module) -> None:
        shard.split(model, self._ring)

    def name(self, rank: int) -> str:
        return self._followers[rank - 1].name

    def send(self, rank: int, message: Message) -> None:
        self._followers[rank - 1].write(messages.encode(message))

    def tell(self, message: Message) -> None:
        """Send `message` to every follower."""
        data = messages.encode(message)
        if freed := [self.freed.popleft() for _ in range(len(self.freed))]:
            data = messages.encode(messages.Free(freed)) + data
        for follower in self._followers:
            follower.write(data)

    def gather(self, kind: type[Answer]) -> list[Answer]:
        """The next answer of each follower."""
        answers = []
        for follower in self._followers:
            if not isinstance(answer := follower.answers.get(), kind):
                raise DriverError(f"{follower.name} is out of step", "internal")
            answers.append(answer)
        return answers

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around whatever every rank must complete."""
        if self._ended.is_set():
            raise self._failure
        try:
            yield
        except Exception as error:
            # A broken pipe or ring is a symptom. The follower's listener knows the cause.
            if not self._ended.wait(0 if isinstance(error, DriverError) else _EXIT_SECONDS):
                self._lose(error_event(error).error)
            raise self._failure from error

    def close(self) -> None:
        self._lose(None)

    def _lose(self, reason: str | None) -> None:
        with self._ending:
            if reason and not self._ended.is_set():
                self._failure = DriverError(reason, "internal")
                self._abort(self._failure)
            self._ended.set()
            for follower in self._followers:
                follower.kill()

    def _count_beats(self) -> None:
        """Beats are counted, not timed, so that a machine that slept has missed none."""
        while not self._ended.wait(messages.BEAT_SECONDS):
            for follower in self._followers:
                follower.missed_beats += 1
                if follower.missed_beats > MISSED_BEATS:
                    seconds = MISSED_BEATS * messages.BEAT_SECONDS
                    self._lose(f"{follower.name} has not answered for {seconds:.0f} seconds")


@contextlib.contextmanager
def process_group_for(
    settings: Settings,
    checkpoint: Checkpoint,
    abort: Callable[[DriverError], None],
) -> Iterator[ProcessGroup | None]:
    """The ranks that `settings` ask for, joined in a ring, or None for a single process."""
    if (cluster := cluster_of(settings)) is None:
        yield None
        return
    if settings.adapter is not None:
        raise load_error("cannot shard a model with --adapter: merge it first, with mlx_lm.fuse")
    with contextlib.closing(ProcessGroup(cluster, abort)) as group:
        group.start(settings, checkpoint)
        yield group
