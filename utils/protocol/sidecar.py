"""`<cache_path>.meta.json`: what a host knows about a cache file."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from mlx_driver.utils.files import open_regular
from mlx_driver.utils.protocol.limits import LIMITS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Sidecar(msgspec.Struct, omit_defaults=True):
    token_count: Annotated[int, msgspec.Meta(ge=0)]
    prefix_offsets: list[int] | None = None
    prefix_hashes: list[str] | None = None

    def matching(self, prompt: "NDArray[np.int64]") -> "Sidecar":
        """The sidecar of the longest listed prefix that `prompt` starts with."""
        listed = zip(self.prefix_offsets or [], self.prefix_hashes or [], strict=False)
        ids, running, hashed = prompt.astype("<i4"), hashlib.sha256(), 0
        offsets, hashes = [], []
        for offset, expected in sorted(listed):
            if 0 < offset <= len(ids):
                running.update(ids[hashed:offset].data)
                hashed = offset
                if running.hexdigest() == expected:
                    offsets.append(offset)
                    hashes.append(expected)
        return Sidecar(max(offsets, default=0), offsets, hashes)


def sidecar_path(path: Path) -> Path:
    return Path(f"{path}.meta.json")


def read_sidecar(path: Path) -> Sidecar | None:
    """The sidecar of the cache file at `path`, if it has a readable one."""
    return _read(sidecar_path(path), Sidecar)


def _read(path: Path, kind: type[Sidecar]) -> Sidecar | None:
    try:
        with open_regular(path) as file:
            return msgspec.json.decode(file.read(LIMITS.request_bytes), type=kind)
    except (OSError, ValueError, RecursionError):
        return None


class _Exact(Sidecar, forbid_unknown_fields=True):
    pass


def is_sidecar(path: Path) -> bool:
    """Whether the file holds a sidecar's fields and no others, so it may be replaced."""
    return _read(path, _Exact) is not None


def token_count(path: str) -> int:
    """What a host believes the cache file at `path` holds."""
    sidecar = read_sidecar(Path(path))
    return sidecar.token_count if sidecar else 0
