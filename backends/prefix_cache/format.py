"""The bytes of a cache file, as docs/cache-format.md describes them. MLX is not needed here."""

import math
import os
import struct
from collections.abc import Callable, Iterable
from io import BufferedWriter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from mlx_driver.utils.files import open_regular

MAGIC = b"\x89MLXKV\r\n"
VERSION = 1

Bytes = NDArray[np.uint8]
Count = Annotated[int, msgspec.Meta(ge=0)]
Kind = Literal["span", "checkpoint"]
T = TypeVar("T")

# Magic, version, and the header's offset, length and checksum.
_PREAMBLE = struct.Struct("<8sQQQQ")
_FIXED_BYTES = 512  # The preamble, the names in a header, and its fields of fixed length.


class Unusable(ValueError):
    """Why a file cannot serve as a cache."""


class Tensor(msgspec.Struct, array_like=True, frozen=True):
    name: str
    dtype: str
    itemsize: Count
    shape: tuple[Count, ...]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


class Block(msgspec.Struct):
    """Tensors under one checksum: a span of positions, or a checkpoint at `start == stop`."""

    kind: Kind
    start: Count
    stop: Count
    offset: Count
    checksum: str
    tensors: list[Tensor]


class Header(msgspec.Struct):
    fingerprint: str
    address: str  # The file's place in a disk tier; empty in a file that stands alone.
    keys: list[int]  # Those of the spans' positions.
    blocks: list[Block]


class Content(NamedTuple):
    """A block to be written."""

    kind: Kind
    start: int
    stop: int
    tensors: list[tuple[Tensor, Bytes]]


def write(
    file: BufferedWriter,
    fingerprint: str,
    address: str,
    keys: list[int],
    contents: Iterable[Content],
) -> None:
    file.write(bytes(_PREAMBLE.size))
    blocks = []
    for kind, start, stop, tensors in contents:
        offset, checksum = file.tell(), xxhash.xxh3_64()
        for _, data in tensors:
            checksum.update(data.data)
            file.write(data.data)
        layout = [tensor for tensor, _ in tensors]
        blocks.append(Block(kind, start, stop, offset, checksum.hexdigest(), layout))
    offset, header = file.tell(), msgspec.json.encode(Header(fingerprint, address, keys, blocks))
    file.write(header)
    file.seek(0)
    file.write(
        _PREAMBLE.pack(MAGIC, VERSION, offset, len(header), xxhash.xxh3_64_intdigest(header))
    )


def size_bound(keys: list[int], content: Content) -> int:
    """No less than the size of a file with this one block."""
    listed = len(msgspec.json.encode([keys, [tensor for tensor, _ in content.tensors]]))
    return _FIXED_BYTES + listed + sum(len(data) for _, data in content.tensors)


def has_magic(path: Path) -> bool:
    try:
        with open_regular(path) as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


class Reader:
    """An open cache file whose header is intact. Replacing the file does not disturb it."""

    def __init__(self, path: Path, check: Callable[[Header], None] = lambda _: None) -> None:
        self._file = open_regular(path)
        try:
            self.header = self._read_header()
            check(self.header)
        except BaseException:
            self._file.close()
            raise
        self.keys = np.array(self.header.keys, np.int64)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def blocks(self, kind: Kind) -> list[Block]:
        return [block for block in self.header.blocks if block.kind == kind]

    def read(self, block: Block, keep: Callable[[Tensor, Bytes], T]) -> dict[str, T]:
        """What `keep` makes of each tensor, by name. It must copy: the buffer is used again."""
        # Touching fresh memory costs several times as much as reading and hashing into it.
        buffer = np.empty(max((tensor.nbytes for tensor in block.tensors), default=0), np.uint8)
        checksum, kept = xxhash.xxh3_64(), {}
        self._file.seek(block.offset)
        for tensor in block.tensors:
            data = buffer[: tensor.nbytes]
            if self._file.readinto(data.data) != len(data):
                raise Unusable("it is truncated")
            checksum.update(data.data)
            kept[tensor.name] = keep(tensor, data)
        if checksum.hexdigest() != block.checksum:
            raise Unusable("its data is damaged")
        return kept

    def content(self, block: Block) -> Content:
        tensors = self.read(block, lambda tensor, data: (tensor, data.copy()))
        return Content(block.kind, block.start, block.stop, list(tensors.values()))

    def _read_header(self) -> Header:
        preamble = self._file.read(_PREAMBLE.size)
        if not MAGIC.startswith(preamble[: len(MAGIC)]):
            raise Unusable("it is not in this driver's cache format")
        if len(preamble) < _PREAMBLE.size:
            raise Unusable("it is truncated")
        _, version, offset, length, checksum = _PREAMBLE.unpack(preamble)
        if version != VERSION:
            raise Unusable(f"its format is version {version}, not {VERSION}")
        if offset + length != os.fstat(self._file.fileno()).st_size:
            raise Unusable("it is truncated or damaged")
        self._file.seek(offset)
        header = self._file.read(length)
        if xxhash.xxh3_64_intdigest(header) != checksum:
            raise Unusable("its header is damaged")
        return msgspec.json.decode(header, type=Header)
