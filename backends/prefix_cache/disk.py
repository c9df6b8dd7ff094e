"""The disk tier: a tree of small files that several drivers and models can share.

A span's file is named by a hash of the fingerprint and of all keys up to and including its first.
So a prompt leads from one file to the next without an index, and one that departs from the middle
of a file adds a branch without rewriting it. A snapshot's file is named by all keys before it.

Files that other code wrote for the same model, such as an earlier version, continue the same tree.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mlx_driver.backends.prefix_cache import format
from mlx_driver.backends.prefix_cache.folder import Folder, after_eviction, on_disk
from mlx_driver.backends.prefix_cache.format import Buffer, Content, Header, Kind, Reader, Unusable
from mlx_driver.backends.prefix_cache.prefix import (
    SPAN,
    Computed,
    Identity,
    Keys,
    Stored,
    StoredSpan,
    Tensors,
    common_length,
    model_of,
)
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note
from mlx_driver.utils.protocol.results import TierStats

_STRIDE = 256


class _Paths:
    """Where the files for prefixes of `keys` belong. Any one costs at most a stride of hashing."""

    def __init__(self, folder: Path, fingerprint: str, keys: Keys) -> None:
        self.keys, self.fingerprint = keys, fingerprint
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
    fingerprint: str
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

    @contextmanager
    def reading(self, path: Path) -> Iterator[Reader]:
        try:
            with _open(path) as reader:
                yield reader
        except (OSError, ValueError) as error:
            self.add(path, error)
            raise


class DiskTier:
    """The engine's thread calls `store`. Lookups and writes run on other threads."""

    def __init__(self, folder: Path, limit: int, model_name: str, writer: Writer) -> None:
        self._folder = Folder(folder)
        self._limit = limit
        self._model_name = model_name
        self._writer = writer
        self._failure = ""
        self._fingerprints: list[str] = []  # This process's, and then other code's.
        self._listing = threading.Lock()
        try:
            self._folder.create()
        except OSError as error:
            raise DriverError(f"--cache-dir {folder}: {reason(error)}", "io_error") from error
        if self._folder.usage().nbytes > limit:
            self._in_background(lambda: self._folder.prune(limit))

    def stats(self) -> TierStats:
        with suppress(OSError):
            return TierStats(*self._folder.usage(), self._limit)
        return TierStats(0, 0, self._limit)

    def find(self, keys: Keys, have: int, identity: Identity) -> Stored | None:
        paths, damage, buffer = self._paths(keys, identity), _Damage(), Buffer()
        links = list(_walk(paths, damage))
        length = links[-1].stop if links else 0
        saved: list[_Link] = []
        if not identity.resumes_anywhere:
            found = _snapshots(paths, have, length)
            saved = list(islice(found, 1))
            length = saved[0].stop if saved else 0
        if length <= have:
            return None
        links = [link for link in links if link.stop > have and link.start < length]
        others = frozenset(link.fingerprint for link in links + saved) - {paths[0].fingerprint}
        if others and saved:
            saved += islice(found, 1)

        def span(link: _Link, start: int, stop: int) -> Tensors:
            with damage.reading(link.path) as reader:
                # Another driver may have evicted and rewritten the file since the walk.
                if link.start + common_length(reader.keys, keys[link.start :]) < stop:
                    raise FileNotFoundError
                return reader.read_span(reader.header.blocks[0], start, stop, buffer)

        def snapshot(link: _Link) -> Tensors:
            with damage.reading(link.path) as reader:
                _mark_used(link.path, link.stop, time.time_ns())
                return reader.read(reader.header.blocks[0], buffer)

        bounds = [(link, max(link.start, have), min(link.stop, length)) for link in links]
        spans = [StoredSpan(*each[1:], partial(span, *each)) for each in bounds]
        return Stored(length, spans, {link.stop: partial(snapshot, link) for link in saved}, others)

    def reject(self, stored: Stored, reason: str) -> None:
        note(f"not using the caches that other code left in {self._folder.path}: {reason}")
        self._fingerprints = [each for each in self._fingerprints if each not in stored.others]

    def store(self, computed: Computed) -> None:
        """Write what the folder lacks of `computed`, and mark the rest as used. Returns at once."""
        self._in_background(lambda: self._save(computed))

    def _paths(self, keys: Keys, identity: Identity) -> list[_Paths]:
        with self._listing:
            if not self._fingerprints:
                own = identity.fingerprint()
                record = self._folder.record_of(own)
                listed = record.fingerprints if record else self._survey(own)
                self._fingerprints = list(dict.fromkeys([own, *listed]))
        return [_Paths(self._folder.path, each, keys) for each in self._fingerprints]

    def _survey(self, own: str) -> list[str]:
        """The fingerprints of this model in a folder that has no record of it."""
        found = []
        for entry in reversed(self._folder.entries()):
            with suppress(OSError, ValueError), Reader(entry.path) as reader:
                found.append(reader.header.fingerprint)
        return [each for each in dict.fromkeys(found) if model_of(each) == model_of(own)]

    def _in_background(self, change: Callable[[], object]) -> None:
        def run() -> None:
            try:
                change()
            except OSError as error:
                # A full disk fails every write, and is worth one line.
                if self._failure != (failure := reason(error)):
                    self._failure = failure
                    note(f"cannot write to {self._folder.path}: {failure}")

        self._writer.submit(run, optional=True)

    def _save(self, computed: Computed) -> None:
        keys, damage, now = computed.keys, _Damage(), time.time_ns()
        own, *_ = paths = self._paths(keys, computed.identity)
        record = self._folder.record_of(own.fingerprint)
        if not (record and own.fingerprint in record.fingerprints):
            self._folder.register(self._model_name, self._fingerprints)
        # Past what eviction leaves of the limit, a prompt would only push out its own start.
        room, length = after_eviction(self._limit), 0
        while length < len(keys):
            link = next(_walk(paths, damage, length), None)
            if link is None and length >= computed.earliest:
                stop = min(length + SPAN, len(keys))
                self._add(own, Content("span", length, stop, computed.span(length, stop)), room)
                link = next(_walk(paths, damage, length), None)
            if link is None:
                break
            room -= _mark_used(link.path, link.start, now)
            length = link.stop
            for at in sorted(at for at in computed.snapshots if link.start < at <= link.stop):
                path = own.of("checkpoint", at)
                if not path.exists():
                    self._add(own, Content("checkpoint", at, at, computed.snapshot(at)), room)
                room -= _mark_used(path, at, now)

    def _add(self, paths: _Paths, content: Content, room: int) -> None:
        path = paths.of(content.kind, content.start)
        keys = paths.keys[content.start : content.stop].tolist()
        size = on_disk(format.size_bound(keys, content))
        if size <= room:
            with suppress(FileExistsError), self._folder.adding(path, size, self._limit) as file:
                format.write(file, paths.fingerprint, path.name, keys, [content])


def _link(paths: _Paths, damage: _Damage, start: int) -> _Link | None:
    path = paths.of("span", start)
    with suppress(OSError, ValueError), damage.reading(path) as reader:
        if count := common_length(reader.keys, paths.keys[start:]):
            return _Link(path, paths.fingerprint, start, start + count)
        raise Unusable("it holds other tokens than its name says")
    return None


def _walk(paths: list[_Paths], damage: _Damage, start: int = 0) -> Iterator[_Link]:
    while start < len(paths[0].keys):
        if not (link := next(filter(None, (_link(each, damage, start) for each in paths)), None)):
            return
        yield link
        start = link.stop


def _snapshots(paths: list[_Paths], have: int, length: int) -> Iterator[_Link]:
    """Those in (have, length], the last first.

    Each position tried in vain is a token about to be computed, which costs far more.
    """
    for position in range(length, have, -1):
        for each in paths:
            if (path := each.of("checkpoint", position)).exists():
                yield _Link(path, each.fingerprint, position, position)
                break
