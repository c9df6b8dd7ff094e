"""What rank 0 and a follower say to each other, over the follower's stdin and stdout.

Only the model's own sums cross MLX's ring. A pipe can be waited on for free, and its end tells
each side that the other has gone.
"""

from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct

from mlx_driver.utils.settings import Settings

GREETING = b"mlx-driver rank\n"  # A login shell may print before it.
BEAT_SECONDS = 1.0
_LENGTH_BYTES = 8


class Packed(Struct, array_like=True):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    data: bytes


class Message(Struct, tag=True):
    pass


class Setup(Message):
    version: str
    rank: int
    ips: list[str]
    sharers: int
    envs: list[str]
    settings: Settings


class Join(Message):
    addresses: list[list[str]]


class Probe(Message):
    """Every rank holds the same model, so passes may begin."""


class Segment(Struct):
    tokens: list[int]
    start: int
    outputs: int
    rows: list[tuple[list[int], int]]  # For each storage, the blocks' places and the first key.
    recurrent: int | None


class Forward(Message):
    segments: list[Segment]


class OnStorage(Message):
    """A method of Storage, on that of this group of layers."""

    storage: int


class Resize(OnStorage):
    capacity: int


class Copy(OnStorage):
    sources: list[int]
    targets: list[int]


class Read(OnStorage):
    places: list[int]
    offset: int
    count: int


class Write(OnStorage):
    places: list[int]
    offset: int
    layers: list[list[Packed]]


class OnRecurrent(Message):
    """A method of RecurrentState, on the state with this number. A new number is a new state."""

    state: int


class Fork(OnRecurrent):
    twin: int


class LeaveBatch(OnRecurrent):
    pass


class GetSnapshot(OnRecurrent):
    pass


class Restore(OnRecurrent):
    snapshot: dict[str, Packed]


class Free(Message):
    states: list[int]


class Listening(Message):
    addresses: list[str]


class Loaded(Message):
    identity: str
    weights: int
    free: int


class Probed(Message):
    layout: str


class Layers(Message):
    layers: list[list[Packed]]


class Saved(Message):
    snapshot: dict[str, Packed]


class Beat(Message):
    pass


class Failed(Message):
    reason: str


_Verbs = Resize | Copy | Read | Write | Fork | LeaveBatch | GetSnapshot | Restore
_Commands = Setup | Join | Probe | Forward | Free | _Verbs
_Answers = Listening | Loaded | Probed | Layers | Saved | Beat | Failed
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
