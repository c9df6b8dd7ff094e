"""What handlers ask of the engine. Nothing here needs MLX, so jobs can queue while it loads."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

from mlx_driver.backends.model.encoder.texts import Texts
from mlx_driver.backends.model.media import Media
from mlx_driver.backends.prefix_cache.prefix import Computed, Source
from mlx_driver.utils.chat.text import Decoder
from mlx_driver.utils.protocol.events import Event

if TYPE_CHECKING:
    from mlx_driver.backends.grammar import Constraint


class Listener(Protocol):
    """Takes a job's events, of which the last is `Finished` or `Error`."""

    @property
    def cancelled(self) -> bool: ...

    def send(self, event: Event) -> None: ...

    def blocked(self) -> bool:
        """Whether it has fallen so far behind that the job should pause."""


class Priority(IntEnum):
    IDLE = 0  # Runs only while nothing else wants to, and is dropped at the end.
    LOW = 1  # The first to make way when memory is short.
    NORMAL = 2


@dataclass(frozen=True)
class Sampling:
    """A filter or a penalty that is 0 is off."""

    temperature: float = 0.0
    top_p: float = 0.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 0.0
    repetition_context: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0


@dataclass(frozen=True)
class Generation:
    """What to generate after the prompt. The default is nothing."""

    max_tokens: int = 0
    sampling: Sampling = Sampling()
    stops: Sequence[str] = ()
    eos_ids: frozenset[int] = frozenset()
    constraint: "Constraint | None" = None
    logprobs: int | None = None  # How many alternatives to report for each token.
    candidates: int = 1
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = True
    speculate: bool = False


@dataclass(frozen=True)
class Scoring:
    """Asks for `prompt_logprobs`: an entry for each token from `start` on, then for each ending."""

    start: int  # At least 1, since nothing comes before the first token.
    alternatives: int
    endings: Sequence[int] = ()  # Tokens that might follow the prompt.


@dataclass(frozen=True)
class Export:
    """Hands over the whole of a computed prompt, just before the job finishes."""

    deliver: Callable[[Computed], None]
    resume_at: Sequence[int] = ()  # Positions from which it should be possible to go on.


@dataclass(eq=False)
class Job:
    prompt: list[int]
    listener: Listener
    decode: Decoder
    generation: Generation = Generation()
    marks: Sequence[int] = ()  # Positions where a later prompt is likely to differ.
    media: Media | None = None
    source: Source | None = None  # Files to start from, besides the engine's own tiers.
    export: Export | None = None
    scoring: Scoring | None = None
    texts: Texts | None = None  # For an encoder: the texts that the prompt is made of.
    priority: Priority = Priority.NORMAL
    builds_on: int = 0  # An idle job is dropped if the cache has lost these first tokens of it.
    submitted: float = field(default_factory=time.perf_counter)
