"""What the engine needs from a model, whichever library defines it."""

from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.engine.job import Media
from mlx_driver.backends.kv.state import State


@dataclass(slots=True)
class Feed:
    """Tokens to add to one state. An array of tokens may be the unread result of the last step."""

    state: State
    tokens: list[int] | mx.array
    outputs: int  # How many of the last tokens need logits.
    media: Media | None = None

    @property
    def holds_image(self) -> bool:
        return self.media is not None and self.media.runs_alone(self.state.length, self.tokens)


class Backend(Protocol):
    name: str
    model: nn.Module
    takes_positions: bool  # Whether it reads them from the feeds, rather than from the caches.

    def make_cache(self) -> list[Any]:
        """The model's own empty cache objects, one for each layer."""

    def __call__(self, tokens: mx.array, cache: list[Any], feeds: list[Feed]) -> mx.array:
        """Logits for `tokens`, which are those of `feeds` in order: a row per feed or per token."""
