"""The disk tier's folder: which files are ours, how much they hold, and which to delete first.

Drivers change the folder under its lock. A ledger saves each write from listing it: it holds the
totals and the folder's modification time, so any change that it missed leads to a recount.
"""

import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import NamedTuple

import msgspec

from mlx_driver.backends.prefix_cache.prefix import model_of
from mlx_driver.utils.files import open_regular, remove_abandoned_drafts, replacing, try_lock

LOCK_SECONDS = 5.0
MAX_FINGERPRINTS = 4

_OURS = re.compile(r"[0-9a-f]{40}\.(span|checkpoint)")
_LEDGER = struct.Struct("<qqq")
_DISK_BLOCK = 4096
_RECORD_BYTES = 1 << 16


class Entry(NamedTuple):
    used_ns: int
    path: Path
    nbytes: int


class ModelRecord(msgspec.Struct):
    """What a model is called, and the fingerprints that its files may have, the latest first."""

    name: str
    fingerprints: list[str]


class Usage(NamedTuple):
    entries: int
    nbytes: int


def on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def after_eviction(limit: int) -> int:
    """Evicting lists the folder, so it frees enough for many more writes."""
    return limit - limit // 16


def _total(entries: list[Entry]) -> Usage:
    return Usage(len(entries), sum(entry.nbytes for entry in entries))


class Folder:
    def __init__(self, cache_dir: Path) -> None:
        self.path = cache_dir.expanduser().absolute() / "mlx-driver-prompts"
        self._ledger = self.path / "ledger"
        self._stuck = False  # The last try for the lock timed out.

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def entries(self) -> list[Entry]:
        """Our files, least recently used first."""
        entries = []
        with suppress(FileNotFoundError):
            for name in filter(_OURS.fullmatch, os.listdir(self.path)):
                with suppress(FileNotFoundError):
                    status = (path := self.path / name).lstat()
                    if stat.S_ISREG(status.st_mode):
                        entries.append(Entry(status.st_mtime_ns, path, on_disk(status.st_size)))
        return sorted(entries, key=lambda entry: entry.used_ns)

    def model_name(self, fingerprint: str) -> str | None:
        record = self.record_of(fingerprint)
        return record.name if record else None

    def record_of(self, fingerprint: str) -> "ModelRecord | None":
        with suppress(OSError, ValueError), open_regular(self._record_path(fingerprint)) as file:
            return msgspec.json.decode(file.read(_RECORD_BYTES), type=ModelRecord)
        return None

    def register(self, name: str, fingerprints: list[str]) -> None:
        """Add fingerprints of one model to its record."""
        with self._locked():
            known = self.record_of(fingerprints[0])
            merged = dict.fromkeys([*fingerprints, *(known.fingerprints if known else ())])
            with replacing(self._record_path(fingerprints[0])) as file:
                file.write(msgspec.json.encode(ModelRecord(name, list(merged)[:MAX_FINGERPRINTS])))

    def _record_path(self, fingerprint: str) -> Path:
        return self.path / f"{model_of(fingerprint)}.model"

    def usage(self) -> Usage:
        return self._recorded() or _total(self.entries())

    @contextmanager
    def adding(self, path: Path, size: int, limit: int) -> Iterator[BufferedWriter]:
        """Write a new file of at most `size` bytes, first making room for it under `limit`."""
        with self._locked() as ledger:
            # Another driver's file may end elsewhere, and have files that continue from it.
            if os.path.lexists(path):
                raise FileExistsError(path)
            usage = self.usage()
            if usage.nbytes + size > limit:
                usage = self._evict(after_eviction(limit) - size)
            with replacing(path) as file:
                yield file
            added = on_disk(path.stat().st_size)
            self._record(ledger, Usage(usage.entries + 1, usage.nbytes + added))

    def prune(self, limit: int, before_ns: int = 0) -> Usage:
        """Delete what was last used before `before_ns`, and the oldest files past `limit`."""
        with self._locked() as ledger:
            usage = self._evict(limit, before_ns)
            for path in () if usage.entries else self.path.glob("[0-9a-f]" * 32 + ".model"):
                path.unlink(missing_ok=True)
            self._record(ledger, usage)
        return usage

    def _evict(self, limit: int, before_ns: int = 0) -> Usage:
        remove_abandoned_drafts(self.path)
        entries = self.entries()
        count, nbytes = _total(entries)
        for entry in entries:
            if nbytes <= limit and entry.used_ns >= before_ns:
                break
            entry.path.unlink(missing_ok=True)
            count, nbytes = count - 1, nbytes - entry.nbytes
        return Usage(count, nbytes)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self.create()
        ledger = os.open(self._ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            # A driver that was suspended while writing must not hold up the others for ever,
            # nor for this long at each write.
            deadline = time.monotonic() + (0 if self._stuck else LOCK_SECONDS)
            while not try_lock(ledger):
                if time.monotonic() >= deadline:
                    self._stuck = True
                    raise TimeoutError("another process keeps the folder locked")
                time.sleep(0.002)
            self._stuck = False
            yield ledger
        finally:
            os.close(ledger)

    def _recorded(self) -> Usage | None:
        with suppress(OSError, struct.error), open_regular(self._ledger) as file:
            entries, nbytes, seal = _LEDGER.unpack(file.read(_LEDGER.size))
            if seal == self._seal(usage := Usage(entries, nbytes)):
                return usage
        return None

    def _record(self, ledger: int, usage: Usage) -> None:
        os.pwrite(ledger, _LEDGER.pack(*usage, self._seal(usage)), 0)

    def _seal(self, usage: Usage) -> int:
        """Matches only while both the totals and the folder are as they were recorded."""
        return self.path.stat().st_mtime_ns ^ usage.entries << 40 ^ usage.nbytes
