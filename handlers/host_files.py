"""Cache files at paths that the host chooses: which may be replaced, writing them, and repairs."""

import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.engine.job import Export, Generation, Job, Priority
from mlx_driver.backends.prefix_cache import cache_file, format
from mlx_driver.backends.prefix_cache.cache_file import CacheFile
from mlx_driver.backends.prefix_cache.prefix import Computed
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.handlers.finishing import Unasked
from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import Stamp, reason, replacing
from mlx_driver.utils.protocol.sidecar import Sidecar, is_sidecar, read_sidecar, sidecar_path

_REMEMBERED_REPAIRS = 1024
_STATE_TENSOR = re.compile(r"\d+(\.\d+)*")


@dataclass(frozen=True)
class Target:
    """A file to write, and what its sidecar lists."""

    path: str
    offsets: list[int] | None = None
    hashes: list[str] | None = None
    base: CacheFile | None = None  # The host deletes it once it is superseded.
    replaces: Stamp | None = None  # The unusable file that a repair is for.


def _write_error(path: str | Path, cause: str) -> DriverError:
    return DriverError(f"cannot write the cache {path}: {cause}", "io_error")


def _note_failure(error: DriverError | None) -> None:
    if error:
        log.note(str(error))


def _is_mlx_lm_cache(path: Path) -> bool:
    """modular-prompt's own driver saves mlx-lm's cache objects, and lists their classes."""
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        classes = any("Cache" in value for value in (file.metadata() or {}).values())
        return classes and all(map(_STATE_TENSOR.fullmatch, file.keys()))
    return False


def _is_cache(path: Path) -> bool:
    return path.is_file() and (format.has_magic(path) or _is_mlx_lm_cache(path))


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def check_target(name: str) -> None:
    """Refuse a path where a cache cannot be written, or would destroy something else."""
    path = Path(name)
    if os.path.basename(name) in ("", ".", "..") or "\0" in name:
        raise DriverError(f"cache_path {name!r} does not name a file")
    try:
        if not path.parent.is_dir():
            raise _write_error(path, "its folder does not exist")
        if not os.access(path.parent, os.W_OK | os.X_OK):
            raise _write_error(path, "its folder is not writable")
        sidecar = sidecar_path(path)
        listed = is_sidecar(sidecar)
        # A power cut can leave one of the two empty, and then there is nothing in it to lose.
        cached = _is_cache(path) or (listed and _is_empty(path))
        for each, ours in (path, cached), (sidecar, listed or (cached and _is_empty(sidecar))):
            if (each.exists() or each.is_symlink()) and not ours:
                raise DriverError(f"cache_path: {each} exists and is not part of a prompt cache")
    except OSError as error:
        raise _write_error(path, reason(error)) from error


def save(computed: Computed, target: Target) -> None:
    """Write the file and its sidecar. A repair is dropped if the host has changed the file."""
    path, sidecar = Path(target.path), Sidecar(len(computed.keys), target.offsets, target.hashes)
    if target.replaces is None:
        check_target(target.path)
    elif not target.replaces.is_current():
        return
    try:
        # Both are written in full before either is renamed, and the sidecar is renamed last: a
        # host takes its presence to mean that the cache is there.
        with replacing(sidecar_path(path)) as meta, replacing(path) as file:
            meta.write(msgspec.json.encode(sidecar))
            meta.flush()
            cache_file.write(file, computed, target.offsets or [], target.base)
    except Exception as error:
        raise _write_error(path, reason(error)) from error


class HostFiles:
    def __init__(self, inbox: Inbox, writer: Writer) -> None:
        self._inbox = inbox
        self._writer = writer
        self._repaired: deque[Stamp] = deque(maxlen=_REMEMBERED_REPAIRS)

    def write(
        self, computed: Computed, target: Target, done: Callable[[DriverError | None], None]
    ) -> None:
        """Save in the background, then call `done` from there."""

        def run() -> None:
            try:
                save(computed, target)
            except DriverError as error:
                done(error)
            else:
                done(None)

        self._writer.submit(run)

    def repair(self, file: CacheFile, job: Job) -> None:
        """Rewrite a spoilt file, as far as its sidecar's hashes match the prompt that it failed.

        A host never prefills again while a file and its sidecar exist. A matching hash also proves
        that the file was this prompt's cache, however little of it is left.
        """
        with suppress(OSError, ValueError):
            stamp, listed = Stamp.of(file.path), read_sidecar(file.path)
            sidecar = listed and listed.matching(np.array(job.prompt, np.int64))
            if not (sidecar and sidecar.token_count) or stamp in self._repaired:
                return
            # One try for each state of a file, so a read-only folder does not cost every request.
            self._repaired.append(stamp)
            offsets, length = sidecar.prefix_offsets, sidecar.token_count
            target = Target(str(file.path), offsets, sidecar.prefix_hashes, replaces=stamp)

            deliver = partial(self.write, target=target, done=_note_failure)

            self._inbox.put(
                replace(
                    job,
                    prompt=job.prompt[:length],
                    listener=Unasked(log.note),
                    generation=Generation(),
                    marks=[mark for mark in job.marks if mark < length],
                    source=None,
                    scoring=None,
                    export=Export(deliver, offsets or ()),
                    priority=Priority.LOW,
                )
            )
