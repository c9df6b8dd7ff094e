"""The disk tier: a tree of small files that several drivers and models can share.

A span's file is named by a hash of the fingerprint and of all keys up to and including its first.
So a prompt leads from one file to the next without an index, and one that departs from the middle
of a file adds a branch without rewriting it. A checkpoint's file is named by all keys before it.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlx_driver.backends.prefix_cache import blocks, format
from mlx_driver.backends.prefix_cache.folder import Folder, after_eviction, on_disk
from mlx_driver.backends.prefix_cache.format import Content, Header, Kind, Reader, Unusable
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Keys, Prefix, Span, common_length
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note
from mlx_driver.utils.protocol.results import TierStats

_STRIDE = 256


class _Paths:
    """Where the files for prefixes of `keys` belong. Any one costs at most a stride of hashing."""

    def __init__(self, folder: Path, fingerprint: str, keys: Keys) -> None:
        self.keys = keys
        self._folder = folder
        self._bytes = keys.astype("<i8")
        self._strides = [hashlib.sha256(fingerprint.encode() + b"\0")]

    def of(self, kind: Kind, position: int) -> Path:
        count = position + (kind == "span")
        stride = count // _STRIDE
        while (known := len(self._strides)) <= stride:
            self._strides.append(self._strides[-1].copy())
            self._strides[-1].update(self._bytes[(known - 1) * _STRIDE : known * _STRIDE].data)
        digest = self._strides[stride].copy()
        digest.update(self._bytes[stride * _STRIDE : count].data)
        return self._folder / f"{digest.hexdigest()[:40]}.{kind}"


class _Link(NamedTuple):
    """A file on a prompt's way, and the positions that match."""

    path: Path
    start: int
    stop: int


def _open(path: Path) -> Reader:
    def check(header: Header) -> None:
        if header.address != path.name:
            raise Unusable("it belongs under another name")

    return Reader(path, check)


def _mark_used(path: Path, position: int, now: int) -> int:
    """Returns the file's size. Later positions look older, so a prompt is evicted from its end."""
    with suppress(OSError):
        os.utime(path, ns=(now, now - 100 * position))
        return on_disk(path.stat().st_size)
    return 0


class _Damage:
    """Deletes the unusable files that one lookup meets, so that they are written afresh."""

    def __init__(self) -> None:
        self._reported = False

    def add(self, path: Path, error: Exception) -> None:
        if isinstance(error, FileNotFoundError):
            return
        if not self._reported:
            self._reported = True
            note(f"not using the cache {path}: {reason(error)}")
        if not isinstance(error, OSError):
            with suppress(OSError):
                path.unlink()


class DiskTier:
    def __init__(
        self,
        folder: Path,
        limit: int,
        fingerprint: Callable[[], str],
        writer: Writer,
        resumes_anywhere: bool,
    ) -> None:
        self._folder = Folder(folder)
        self._limit = limit
        self._fingerprint = fingerprint
        self._writer = writer
        self._resumes_anywhere = resumes_anywhere
        self._failure = ""
        try:
            self._folder.create()
        except OSError as error:
            raise DriverError(f"--cache-dir {folder}: {reason(error)}", "io_error") from error
        if self._folder.usage().nbytes > limit:
            self._in_background(lambda: self._folder.prune(limit), 0)

    def stats(self) -> TierStats:
        with suppress(OSError):
            return TierStats(*self._folder.usage(), self._limit)
        return TierStats(0, 0, self._limit)

    def find(self, keys: Keys, have: int) -> Prefix | None:
        """The longest prefix of `keys` that resumes past `have`, with spans from `have` on."""
        if len(keys) <= have:
            return None
        paths, damage = self._paths(keys), _Damage()
        links = list(self._walk(paths, damage))
        length, saved = self._resume(paths, have, links[-1].stop if links else 0, damage)
        spans: list[Span] = []
        intact = length
        for link in links:
            start, stop = max(link.start, have), min(link.stop, length)
            if start < stop:
                try:
                    with _open(link.path) as reader:
                        # Another driver may have evicted and rewritten the file since the walk.
                        if link.start + common_length(reader.keys, keys[link.start :]) < stop:
                            raise FileNotFoundError
                        spans += blocks.read_spans(reader, start, stop)
                except (OSError, ValueError) as error:
                    damage.add(link.path, error)
                    intact = min(intact, start)
        if intact < length:
            length, saved = self._resume(paths, have, intact, damage)
        if length <= have:
            return None
        return Prefix(keys[:length], [span for span in spans if span.start < length], saved)

    def store(self, prefix: Prefix) -> None:
        """Write what the folder lacks of `prefix`, and mark the rest as used. Returns at once."""
        own = Prefix(prefix.keys.copy(), list(prefix.spans), dict(prefix.checkpoints))
        own.hand_over()
        self._in_background(lambda: self._save(own), own.nbytes)

    def _paths(self, keys: Keys) -> _Paths:
        return _Paths(self._folder.path, self._fingerprint(), keys)

    def _in_background(self, change: Callable[[], object], nbytes: int) -> None:
        def run() -> None:
            try:
                change()
            except OSError as error:
                # A full disk fails every write, and is worth one line.
                if self._failure != (failure := reason(error)):
                    self._failure = failure
                    note(f"cannot write to {self._folder.path}: {failure}")

        self._writer.submit(run, nbytes, optional=True)

    def _walk(self, paths: _Paths, damage: _Damage, start: int = 0) -> Iterator[_Link]:
        while start < len(paths.keys):
            path = paths.of("span", start)
            try:
                with _open(path) as reader:
                    stop = start + common_length(reader.keys, paths.keys[start:])
                if stop == start:
                    raise Unusable("it holds other tokens than its name says")
            except (OSError, ValueError) as error:
                damage.add(path, error)
                return
            yield _Link(path, start, stop)
            start = stop

    def _resume(
        self, paths: _Paths, have: int, length: int, damage: _Damage
    ) -> tuple[int, dict[int, Checkpoint]]:
        """The last position in (have, length] where the model can go on, and its checkpoint."""
        if self._resumes_anywhere:
            return length, {}
        # Each position tried in vain is a token about to be computed, which costs far more.
        for position in range(length, have, -1):
            path = paths.of("checkpoint", position)
            try:
                with _open(path) as reader:
                    checkpoint = blocks.read_checkpoint(reader, reader.header.blocks[0])
            except (OSError, ValueError) as error:
                damage.add(path, error)
            else:
                _mark_used(path, position, time.time_ns())
                return position, {position: checkpoint}
        return 0, {}

    def _save(self, prefix: Prefix) -> None:
        paths, damage, now = self._paths(prefix.keys), _Damage(), time.time_ns()
        saved = {} if self._resumes_anywhere else prefix.checkpoints
        # Past what eviction leaves of the limit, a prompt would only push out its own start.
        room, length = after_eviction(self._limit), 0
        while length < len(prefix.keys):
            link = next(self._walk(paths, damage, length), None)
            if link is None:
                content = next(blocks.span_contents(prefix.spans, length, len(prefix.keys)), None)
                if content and content.start == length:
                    self._add(paths, content, room)
                if (link := next(self._walk(paths, damage, length), None)) is None:
                    break
            room -= _mark_used(link.path, link.start, now)
            length = link.stop
            for position in sorted(at for at in saved if link.start < at <= link.stop):
                path = paths.of("checkpoint", position)
                if not path.exists():
                    self._add(paths, blocks.checkpoint_content(position, saved[position]), room)
                room -= _mark_used(path, position, now)

    def _add(self, paths: _Paths, content: Content, room: int) -> None:
        path = paths.of(content.kind, content.start)
        keys = paths.keys[content.start : content.stop].tolist()
        size = on_disk(format.size_bound(keys, content))
        if size <= room:
            with suppress(FileExistsError), self._folder.adding(path, size, self._limit) as file:
                format.write(file, self._fingerprint(), path.name, keys, [content])
