"""A name for everything that determines a cache's tensors, other than its tokens."""

import functools
import hashlib
import json
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import msgspec
import xxhash

from mlx_driver.backends.device.libraries import lm_module
from mlx_driver.backends.prefix_cache.format import VERSION
from mlx_driver.utils.files import Stamp, open_regular, replacing
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.log import note
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.user_cache import cache_folder

# A file this new could change again within its file system's clock tick, and look the same.
SETTLED_NS = 2_000_000_000
_REMEMBERED_FILES = 4096
_hashing = threading.Lock()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _memo_path() -> Path:
    return cache_folder() / "file-hashes.json"


def _read_memo() -> dict[str, str]:
    with suppress(OSError, ValueError, RuntimeError), open_regular(_memo_path()) as file:
        return msgspec.json.decode(file.read(), type=dict[str, str])
    return {}


def _remember(hashes: dict[str, str]) -> None:
    # Without a writable home, the only loss is time.
    with suppress(OSError, RuntimeError):
        _memo_path().parent.mkdir(parents=True, exist_ok=True)
        newest = list((_read_memo() | hashes).items())[-_REMEMBERED_FILES:]
        with replacing(_memo_path()) as file:
            file.write(msgspec.json.encode(dict(newest)))


def _hash_file(source: Stamp) -> str | None:
    """The hash of what `source` held when it was noted, unless that can no longer be known."""
    with suppress(OSError), open_regular(source.path) as file:
        content = xxhash.xxh3_128()
        buffer = memoryview(bytearray(1 << 20))
        while count := file.readinto(buffer):
            content.update(buffer[:count])
        if source.is_current():
            return content.hexdigest()
    return None


@functools.cache
def _hashes(sources: tuple[Stamp, ...]) -> list[str]:
    memo, learnt, hashes = _read_memo(), {}, []
    for source in sources:
        key = _digest(str(source.path), *source[1:])
        settled = time.time_ns() - source.ctime_ns > SETTLED_NS
        content = memo.get(key) if source.is_current() else None
        if content is None and (content := _hash_file(source)) and settled:
            learnt[key] = content
        if content is None:
            note(f"{source.path} has changed since it was loaded: no other run's caches apply")
        hashes.append(content or secrets.token_hex(16))
    if learnt:
        _remember(learnt)
    return hashes


def fingerprint(checkpoint: Checkpoint, settings: Settings, extra: str) -> str:
    """`MODEL-CODE`: a digest of the model as it was loaded, and one of the code that runs it."""
    names = sorted(checkpoint.sources)
    with _hashing:
        hashes = _hashes(tuple(checkpoint.sources[name] for name in names))
    model = _digest(names, hashes, checkpoint.config, settings.dtype, settings.kv_bits)
    versions = (VERSION, vars(mx)["__version__"], lm_module("_version").__version__)
    return f"{model}-{_digest(versions, mx.default_device().type.name, extra)}"
