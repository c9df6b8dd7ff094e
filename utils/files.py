"""Reading files that may be anything, and replacing files in one step."""

import errno
import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import NamedTuple, Self

_DRAFT = ".mlx-driver-{}.tmp"


class Stamp(NamedTuple):
    """A file as it was when seen. Any write to it or replacement of it changes these fields."""

    path: Path
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_current(self) -> bool:
        try:
            return self.of(self.path) == self
        except OSError:
            return False


def reason(error: Exception) -> str:
    """Why a file operation failed, without the name of a temporary file."""
    return getattr(error, "strerror", None) or str(error)


def open_regular(path: Path) -> BufferedReader:
    """Open for reading. A pipe or a device, which could block for ever, is an OSError."""
    if stat.S_ISREG(path.stat().st_mode):
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    raise OSError(errno.EINVAL, "not a regular file")


def try_lock(descriptor: int) -> bool:
    """Take a lock that lasts until the file is closed or its process dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _owns(descriptor: int, path: Path) -> bool:
    """Only the holder of a draft's lock renames or removes it."""
    with suppress(FileNotFoundError):
        return try_lock(descriptor) and os.path.samestat(os.fstat(descriptor), path.lstat())
    return False


def _remove_if_abandoned(path: Path) -> None:
    with suppress(OSError), open_regular(path) as file:
        if _owns(file.fileno(), path):
            path.unlink()


def remove_abandoned_drafts(folder: Path) -> None:
    for path in folder.glob(_DRAFT.format("[0-9]*")):
        _remove_if_abandoned(path)


def _claim_draft(folder: Path) -> tuple[int, Path]:
    """The first free one of a few fixed names, so what killed writers leave cannot pile up."""
    for number in itertools.count():
        path = folder / _DRAFT.format(number)
        _remove_if_abandoned(path)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            owned = False
            try:
                if owned := _owns(descriptor, path):
                    return descriptor, path
            finally:
                if not owned:
                    os.close(descriptor)
    raise AssertionError("count() does not end")


@contextmanager
def replacing(path: Path) -> Iterator[BufferedWriter]:
    """A file of mode 0600 that takes the place of `path` if the block ends without an error."""
    descriptor, draft = _claim_draft(path.parent)
    try:
        # Closed first, since that can report a full disk. The lock stays with `descriptor`.
        with open(os.dup(descriptor), "wb") as file:
            yield file
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)
