"""What goes into a forward pass and comes out, and what a model must offer for one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.storage import Row
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.media import Media


@dataclass(slots=True)
class Feed:
    """Tokens to add to one state. A token `~n` stands for draw n of a step in flight."""

    state: State
    tokens: list[int]
    outputs: int  # How many of the last tokens need logits.
    media: Media | None = None
    taps: bool = False  # Whether a drafter wants the hidden states of all its tokens.
    records: bool = False  # Whether recurrent state should be able to go back to any of them.

    @property
    def holds_image(self) -> bool:
        return self.media is not None and self.media.runs_alone(self.state.length, self.tokens)


class Segment(NamedTuple):
    """A feed whose blocks have been allocated, in terms that hold on every rank."""

    tokens: list[int]
    start: int
    outputs: int
    rows: list[Row]  # One for each storage.
    recurrent: RecurrentState | None
    media: Media | None = None
    taps: bool = False
    records: bool = False

    @property
    def holds_image(self) -> bool:
        return self.media is not None and self.media.runs_alone(self.start, self.tokens)


def allocate(feeds: list[Feed], alone: bool = False) -> list[Segment]:
    """Extend each state by its tokens. With `alone`, no other sequence is in this step."""
    starts = [feed.state.length for feed in feeds]
    for feed in feeds:  # All first: growing a pool may move any of its blocks.
        feed.state.extend(len(feed.tokens))
    return [
        Segment(
            feed.tokens,
            start,
            feed.outputs,
            [table.row(start, feed.state.length, alone) for table in feed.state.tables],
            feed.state.recurrent,
            feed.media,
            feed.taps,
            feed.records,
        )
        for feed, start in zip(feeds, starts, strict=True)
    ]


@dataclass(slots=True)
class Logits:
    """A step's logits as one array of `ops.xp`, which may be unevaluated and end in padding."""

    array: Any  # [rows, vocab size], or None if no feed asked for any.
    rows: list[range]  # Of each feed.
    hidden: dict[int, mx.array] = field(default_factory=dict)  # By feed, a row for each token.

    def __getitem__(self, feed: int) -> Any:
        own = self.rows[feed]
        return self.array[own.start : own.stop] if own else None


class Backend(Protocol):
    name: str
    model: nn.Module
    takes_positions: bool  # Whether they are among its inputs, rather than read from the caches.

    def make_cache(self) -> list[Any]:
        """The model's own empty cache objects, one for each layer."""

    def text_positions(self, segment: Segment) -> Iterable[int]:
        """Those by which its tokens are rotated, for a segment that holds no image."""

    def inputs(self, segments: list[Segment], shape: tuple[int, int]) -> dict[str, Any]:
        """The model's further arguments, for tokens of `shape` whose padding repeats the last."""

    def __call__(self, tokens: mx.array, cache: list[Any], inputs: dict[str, Any]) -> mx.array:
        """Logits for `tokens`: a row for each segment, or for each token."""
