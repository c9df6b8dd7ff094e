"""What handlers ask of the engine. Nothing here needs MLX, so jobs can queue while it loads."""

import time
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Protocol

from mlx_driver.utils.chat.text import Decoder
from mlx_driver.utils.files import Stamp
from mlx_driver.utils.protocol.events import Reply
from mlx_driver.utils.protocol.requests import Options

if TYPE_CHECKING:
    from mlx_driver.backends.grammar import Constraint
    from mlx_driver.backends.prefix_cache.prefix import Keys


class Media(Protocol):
    """The images of one prompt, as the backend that will embed them prepared them."""

    bidirectional: bool  # Whether the model makes its own masks for a pass that runs alone.

    def stamp(self, keys: "Keys") -> None:
        """Replace the ids of image tokens with keys derived from the pixels."""

    def chunk_end(self, start: int, stop: int) -> int:
        """Where a forward pass from `start` ends, given that `stop` was planned."""

    def runs_alone(self, start: int, tokens: Sized) -> bool:
        """Whether these positions need a forward pass of their own."""


@dataclass(frozen=True)
class Source:
    """A host's cache file to start from, and the most tokens to take from it."""

    path: str
    limit: int | None


@dataclass(frozen=True)
class Target:
    """A host's cache file to write, and what its sidecar lists."""

    path: str
    offsets: list[int] | None
    hashes: list[str] | None
    replaces: Stamp | None = None  # The unusable file that a repair is for.


@dataclass(eq=False)
class Job:
    """With a `target`, the prompt is computed and saved, and nothing is generated."""

    prompt: list[int]
    reply: Reply
    decode: Decoder
    marks: Sequence[int] = ()  # Positions where a later prompt is likely to differ.
    options: Options = field(default_factory=Options)  # With the model's defaults filled in.
    eos_ids: frozenset[int] = frozenset()
    constraint: "Constraint | None" = None
    media: Media | None = None
    source: Source | None = None
    target: Target | None = None
    submitted: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class StatsQuery:
    reply: Reply


# None tells the engine to finish what it has, and return.
Inbox = SimpleQueue[Job | StatsQuery | None]
