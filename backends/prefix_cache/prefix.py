"""What the tiers of the prefix cache hand to each other. Nothing here needs MLX.

A key is a token id, or inside an image a negative number derived from its pixels. State never
travels without the keys that it was computed from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.host import HostArray

Keys = NDArray[np.int64]
Tensors = dict[str, HostArray]

SPAN = 256  # The most positions that move between a file and the pool at once.


def common_length(a: Keys, b: Keys) -> int:
    """The length of the longest common prefix. All reuse is decided by this comparison."""
    size = min(len(a), len(b))
    differ = np.flatnonzero(a[:size] != b[:size])
    return int(differ[0]) if len(differ) else size


def model_of(fingerprint: str) -> str:
    """The part of a fingerprint that stays the same when the code or the device changes."""
    return fingerprint.partition("-")[0]


class Computed(Protocol):
    """State in the pool that is held for a file. Any thread but the engine's may read it."""

    keys: Keys
    earliest: int  # The first position that every layer still has.
    snapshots: list[int]  # The positions at which it has recurrent state.

    @property
    def identity(self) -> "Identity": ...

    def span(self, start: int, stop: int) -> Tensors: ...

    def snapshot(self, position: int) -> Tensors: ...


class Identity(NamedTuple):
    """What a file must have been computed by. The first `fingerprint()` may be slow."""

    fingerprint: Callable[[], str]
    resumes_anywhere: bool


class StoredSpan(NamedTuple):
    start: int
    stop: int
    read: Callable[[], Tensors]  # Positions [start, stop). They are valid until the next read.


@dataclass
class Stored:
    """The part of a prompt that files hold. A read that fails raises OSError or ValueError."""

    length: int
    spans: list[StoredSpan]  # Consecutive, from what the caller has up to `length`.
    # For a model with recurrent state: at `length`, and if there is one, at a position before it.
    snapshots: dict[int, Callable[[], Tensors]] = field(default_factory=dict)
    others: frozenset[str] = frozenset()  # The fingerprints in it that are not this process's.


class Source(Protocol):
    """Files that a prompt may start from. Its methods run on a reader's thread."""

    def find(self, keys: Keys, have: int, identity: Identity) -> Stored | None:
        """The longest prefix of `keys` past `have` that a model can resume at."""

    def reject(self, stored: Stored, reason: str) -> None:
        """What was found proved wrong for this model, and must not be found again."""
