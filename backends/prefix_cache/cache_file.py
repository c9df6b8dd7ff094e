"""A cache file that stands alone, holding one whole prompt. None is trusted."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from io import BufferedWriter
from pathlib import Path

from mlx_driver.backends.prefix_cache import format
from mlx_driver.backends.prefix_cache.format import Buffer, Content, Header, Reader, Unusable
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
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note

MAX_SNAPSHOTS = 12
_LEADING_SNAPSHOTS = 4


class _Foreign(Unusable):
    """An intact cache that some other model still has a use for."""


def _check(fingerprint: str, header: Header) -> None:
    if header.address:
        raise _Foreign("it is one piece of a --cache-dir folder")
    if model_of(header.fingerprint) != model_of(fingerprint):
        raise _Foreign("it was made with another model, adapter, dtype or --kv-bits")


class CacheFile:
    """One request's use of a file. Afterwards, it says how that went."""

    def __init__(self, path: str | Path, limit: int | None = None) -> None:
        """`limit` is the most tokens to take from it."""
        self.path = Path(path)
        self.usable: bool | None = None  # Until it has been opened.
        self.spoilt = False  # Whether it is unusable, and of no use to anyone else either.
        self._limit = limit

    def find(self, keys: Keys, have: int, identity: Identity) -> Stored | None:
        if self.usable is False:
            return None
        own = identity.fingerprint()
        try:
            reader = Reader(self.path, partial(_check, own))
        except (OSError, ValueError) as error:
            self._fail(error)
            return None
        weakref.finalize(buffer := Buffer(), reader.close)
        self.usable = True
        length = common_length(reader.keys, keys[: self._limit])
        saved = {b.stop: b for b in reader.blocks("checkpoint") if have < b.stop <= length}
        if not identity.resumes_anywhere:
            length = max(saved, default=0)
        if length <= have:
            return None
        spans = [
            StoredSpan(
                start, stop, self._guarded(partial(reader.read_span, b, start, stop, buffer))
            )
            for b in reader.blocks("span")
            if (start := max(b.start, have)) < (stop := min(b.stop, length))
        ]
        snapshots = {
            at: self._guarded(partial(reader.read, saved[at], buffer)) for at in sorted(saved)[-2:]
        }
        return Stored(length, spans, snapshots, frozenset({reader.header.fingerprint} - {own}))

    def reject(self, stored: Stored, reason: str) -> None:
        self._fail(Unusable(reason))

    def _guarded(self, read: Callable[[], Tensors]) -> Callable[[], Tensors]:
        def guarded() -> Tensors:
            try:
                return read()
            except (OSError, ValueError) as error:
                self._fail(error)
                raise

        return guarded

    def _fail(self, error: Exception) -> None:
        note(f"not using the cache {self.path}: {reason(error)}")
        self.usable, self.spoilt = False, not isinstance(error, OSError | _Foreign)


def _kept(positions: set[int], preferred: list[int]) -> list[int]:
    """The snapshots of a file: the leading text's, then the preferred ones, then the latest."""
    leading = sorted(positions)[:_LEADING_SNAPSHOTS]
    latest = sorted(positions)[-_LEADING_SNAPSHOTS:]
    ranked = sorted(positions, key=lambda at: (at in leading + latest, at in preferred, at))
    return sorted(ranked[-MAX_SNAPSHOTS:])


def _contents(
    computed: Computed, preferred: list[int], base: CacheFile | None
) -> Iterator[Content]:
    length = len(computed.keys)
    for start in range(0, length, SPAN):
        stop = min(start + SPAN, length)
        yield Content("span", start, stop, computed.span(start, stop))
    if computed.identity.resumes_anywhere:
        return
    with ExitStack() as closing:
        inherited = {}
        with suppress(OSError, ValueError):
            if base and base.usable:
                check = partial(_check, computed.identity.fingerprint())
                reader = closing.enter_context(Reader(base.path, check))
                shared = common_length(reader.keys, computed.keys)
                inherited = {b.stop: b for b in reader.blocks("checkpoint") if b.stop <= shared}
        for at in _kept({*computed.snapshots, *inherited}, preferred):
            if at in computed.snapshots:
                yield Content("checkpoint", at, at, computed.snapshot(at))
            else:
                with suppress(OSError, Unusable):
                    yield Content("checkpoint", at, at, reader.read(inherited[at]))


def write(
    file: BufferedWriter, computed: Computed, preferred: list[int], base: CacheFile | None = None
) -> None:
    """Write all of `computed`. It inherits the snapshots of `base`, which were not all read."""
    contents = _contents(computed, preferred, base)
    format.write(file, computed.identity.fingerprint(), "", computed.keys.tolist(), contents)
