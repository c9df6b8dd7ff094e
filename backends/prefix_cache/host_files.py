"""Cache files at paths that the host chooses. Each stands alone, and none is trusted."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mlx_driver.backends.prefix_cache import blocks, format
from mlx_driver.backends.prefix_cache.fingerprint import same_model
from mlx_driver.backends.prefix_cache.format import Content, Header, Reader, Unusable
from mlx_driver.backends.prefix_cache.prefix import Keys, Prefix, common_length
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import Stamp, reason, replacing
from mlx_driver.utils.log import note
from mlx_driver.utils.protocol.sidecar import Sidecar, read_sidecar, sidecar_path

MAX_CHECKPOINTS = 12
_LEADING_CHECKPOINTS = 4
_REMEMBERED_REPAIRS = 1024

Done = Callable[[DriverError | None], None]


@dataclass(frozen=True)
class Repair:
    """An unusable file, and the part of its sidecar that the prompt can make true again."""

    sidecar: Sidecar
    replaces: Stamp


@dataclass(frozen=True)
class Found:
    usable: bool
    prefix: Prefix | None = None  # Its spans start where the caller's own end.
    repair: Repair | None = None


class _Foreign(Unusable):
    """An intact cache that some other model still has a use for."""


def _kept(positions: set[int], offsets: list[int]) -> list[int]:
    """The checkpoints of a file: the leading text's, then those at offsets, then the latest."""
    leading = sorted(positions)[:_LEADING_CHECKPOINTS]
    latest = sorted(positions)[-_LEADING_CHECKPOINTS:]
    ranked = sorted(positions, key=lambda at: (at in leading + latest, at in offsets, at))
    return sorted(ranked[-MAX_CHECKPOINTS:])


class HostFiles:
    def __init__(
        self, fingerprint: Callable[[], str], writer: Writer, resumes_anywhere: bool
    ) -> None:
        self._fingerprint = fingerprint
        self._writer = writer
        self._resumes_anywhere = resumes_anywhere
        self._repaired: deque[Stamp] = deque(maxlen=_REMEMBERED_REPAIRS)

    def read(self, path: str | Path, keys: Keys, have: int, prompt: Keys | None = None) -> Found:
        """What the file holds of `keys` past `have`. `prompt` is `keys` before any cut."""
        path = Path(path)
        try:
            with Reader(path, self._check) as reader:
                return Found(True, self._take(reader, keys, have))
        except (OSError, ValueError) as error:
            note(f"not using the cache {path}: {reason(error)}")
            if prompt is None or isinstance(error, OSError | _Foreign):
                return Found(False)
            return Found(False, repair=self._repair(path, prompt))

    def check_target(self, path: str | Path) -> None:
        """Refuse a path where a cache cannot be written, or would destroy something else."""
        name, path = os.fspath(path), Path(path)
        if os.path.basename(name) in ("", ".", "..") or "\0" in name:
            raise DriverError(f"cache_path {name!r} does not name a file")
        try:
            if not path.parent.is_dir():
                raise _write_error(path, "its folder does not exist")
            if not os.access(path.parent, os.W_OK | os.X_OK):
                raise _write_error(path, "its folder is not writable")
            taken = [p for p in (path, sidecar_path(path)) if p.exists() or p.is_symlink()]
        except OSError as error:
            raise _write_error(path, reason(error)) from error
        ours = format.has_magic(path) or read_sidecar(path) is not None
        for each in taken:
            if not (ours and each.is_file()):
                raise DriverError(f"cache_path: {each} exists and is not part of a prompt cache")

    def write(
        self,
        path: str | Path,
        prefix: Prefix,
        offsets: list[int] | None,
        hashes: list[str] | None,
        done: Done,
        base: str | Path | None = None,
        replaces: Stamp | None = None,
    ) -> None:
        """Write the file and its sidecar in the background, then call `done` from there.

        The new file inherits the checkpoints that `base` has within `prefix`, which were not
        all read: the host deletes a base once it is superseded. A repair names the file that
        it `replaces`, and is dropped if the host has deleted or rewritten that meanwhile.
        """
        sidecar = Sidecar(len(prefix.keys), offsets, hashes)
        if replaces:
            # One try for each state of a file, so a read-only folder does not cost every request.
            self._repaired.append(replaces)

        def run() -> None:
            failure = None
            try:
                if replaces is None or replaces.is_current():
                    self.check_target(path)
                    self._save(Path(path), prefix, sidecar, None if base is None else Path(base))
            except DriverError as error:
                failure = error
            except Exception as error:
                failure = _write_error(path, reason(error))
            done(failure)

        prefix.hand_over()
        self._writer.submit(run, prefix.nbytes)

    def _check(self, header: Header) -> None:
        if header.address:
            raise _Foreign("it is one piece of a --cache-dir folder")
        if not same_model(header.fingerprint, self._fingerprint()):
            raise _Foreign("it was made with another model, adapter, dtype or --kv-bits")
        if header.fingerprint != self._fingerprint():
            raise Unusable("it was made by another version or on another device")

    def _take(self, reader: Reader, keys: Keys, have: int) -> Prefix | None:
        length = common_length(reader.keys, keys)
        saved = {block.stop: block for block in reader.blocks("checkpoint")}
        if not self._resumes_anywhere:
            length = max((position for position in saved if position <= length), default=0)
        if length <= have:
            return None
        spans = blocks.read_spans(reader, have, length)
        if self._resumes_anywhere:
            return Prefix(keys[:length], spans)
        return Prefix(keys[:length], spans, {length: blocks.read_checkpoint(reader, saved[length])})

    def _repair(self, path: Path, prompt: Keys) -> Repair | None:
        with suppress(OSError, ValueError):
            source, sidecar = Stamp.of(path), read_sidecar(path)
            if sidecar and source not in self._repaired:
                sidecar = sidecar.matching(prompt)
                return Repair(sidecar, source) if sidecar.token_count else None
        return None

    def _contents(self, prefix: Prefix, offsets: list[int], base: Path | None) -> Iterator[Content]:
        length = len(prefix.keys)
        yield from blocks.span_contents(prefix.spans, 0, length)
        if self._resumes_anywhere:
            return
        with ExitStack() as closing:
            inherited = {}
            with suppress(OSError, ValueError):
                if base is not None:
                    reader = closing.enter_context(Reader(base, self._check))
                    shared = common_length(reader.keys, prefix.keys)
                    inherited = {b.stop: b for b in reader.blocks("checkpoint") if b.stop <= shared}
            own = {position for position in prefix.checkpoints if 0 < position <= length}
            for position in _kept(own | inherited.keys(), offsets):
                if position in own:
                    yield blocks.checkpoint_content(position, prefix.checkpoints[position])
                else:
                    with suppress(OSError, Unusable):
                        yield reader.content(inherited[position])

    def _save(self, path: Path, prefix: Prefix, sidecar: Sidecar, base: Path | None) -> None:
        if not prefix.spans or prefix.spans[0].start or prefix.spans[-1].stop < len(prefix.keys):
            raise DriverError("a cache file needs the state of every position", "internal")
        contents = self._contents(prefix, sidecar.prefix_offsets or [], base)
        # Both are written in full before either is renamed, and the sidecar is renamed last: a
        # host takes its presence to mean that the cache is there.
        with replacing(sidecar_path(path)) as meta, replacing(path) as file:
            meta.write(msgspec.json.encode(sidecar))
            meta.flush()
            format.write(file, self._fingerprint(), "", prefix.keys.tolist(), contents)


def _write_error(path: str | Path, cause: str) -> DriverError:
    return DriverError(f"cannot write the cache {path}: {cause}", "io_error")
