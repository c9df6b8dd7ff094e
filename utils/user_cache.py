"""What the driver keeps between runs because it is slow to rebuild. No prompt is among it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from mlx_driver.utils.files import replacing

UNUSED_FOR = 90 * 24 * 3600  # Seconds after which an entry is deleted.
_CHECKSUM = 16


def cache_folder() -> Path:
    """The user's cache folder for this program. It may not exist, and may be read-only.

    Raises RuntimeError for a user who has no home.
    """
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-driver"


def remembered(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave in an earlier run. An entry that is missing or damaged is made again."""
    try:
        path = cache_folder() / kind / key
    except RuntimeError:
        return make()
    with suppress(OSError):
        saved = path.read_bytes()
        if xxhash.xxh3_128_digest(body := saved[_CHECKSUM:]) == saved[:_CHECKSUM]:
            with suppress(OSError):
                os.utime(path)
            return body
    made = make()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(xxhash.xxh3_128_digest(made) + made)
        for other in path.parent.iterdir():
            with suppress(OSError):
                if other.stat().st_mtime < time.time() - UNUSED_FOR:
                    other.unlink()
    return made
