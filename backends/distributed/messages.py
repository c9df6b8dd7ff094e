"""What rank 0 and a follower say to each other, over the follower's stdin and stdout.

Only the model's own sums cross MLX's ring. A pipe can be waited on for free, and its end tells
each side that the other has gone.
"""

from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct

from mlx_driver.backends.prefix_cache.format import Tensor
from mlx_driver.utils.settings import Settings

GREETING = b"mlx-driver rank\n"  # A login shell may print before it.
BEAT_SECONDS = 1.0
_LENGTH_BYTES = 8


Packed = tuple[Tensor, memoryview]


class Message(Struct, tag=True):
    pass


class Setup(Message):
    version: str
    rank: int
    ips: list[str]
    sharers: int
    envs: list[str]
    settings: Settings
    tokenizer_size: int


class Join(Message):
    addresses: list[list[str]]


class Probe(Message):
    """Every rank holds the same model, so passes may begin."""


class Row(Struct):
    state: int
    start: int
    tokens: list[int]
    outputs: int


class Forward(Message):
    rows: list[Row]


class Free(Message):
    states: list[int]


class Verb(Message):
    """A method of State, on the state with this number. A new number is a new state."""

    state: int


class Release(Verb):
    position: int


class Save(Verb):
    pass


class Rewind(Verb):
    length: int


class Become(Verb):
    other: int
    shared: int


class Piece(Message):
    """One rank's heads of a span: an answer to GetSpans, or part of the next Restore."""

    start: int
    stop: int
    arrays: list[Packed]


class Restore(Verb):
    length: int
    shared: int
    whole: bool
    checkpoint: list[Packed]


class GetSpans(Verb):
    start: int


class GetCheckpoint(Verb):
    pass


class Listening(Message):
    addresses: list[str]


class Loaded(Message):
    identity: str
    weights: int
    free: int


class Probed(Message):
    layout: str


class Cells(Message):
    checkpoint: list[Packed]


class Beat(Message):
    pass


class Failed(Message):
    reason: str


_Verbs = Release | Save | Rewind | Become | Restore | GetSpans | GetCheckpoint
_Commands = Setup | Join | Probe | Forward | Free | Piece | _Verbs
_Answers = Listening | Loaded | Probed | Piece | Cells | Beat | Failed
_decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(
    _Commands | _Answers, dec_hook=lambda kind, text: Path(text)
)


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=str)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read(stream: IO[bytes]) -> Message | None:
    """None once the other side has gone."""
    size = int.from_bytes(stream.read(_LENGTH_BYTES))
    body = stream.read(size)
    message: Message | None = _decoder.decode(body) if 0 < size == len(body) else None
    return message
