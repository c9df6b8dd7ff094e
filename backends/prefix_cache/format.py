"""The bytes of a cache file, as docs/cache-format.md describes them. MLX is not needed here."""

import math
import os
import struct
from collections.abc import Callable, Iterable
from io import BufferedWriter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from mlx_driver.backends.device.host import HostArray
from mlx_driver.backends.prefix_cache.prefix import Tensors
from mlx_driver.utils.files import open_regular

MAGIC = b"\x89MLXKV\r\n"
VERSION = 1

Bytes = NDArray[np.uint8]
Count = Annotated[int, msgspec.Meta(ge=0)]
Kind = Literal["span", "checkpoint"]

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
    """Tensors under one checksum: a span of positions, or a snapshot at `start == stop`."""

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
    arrays: Tensors

    @property
    def tensors(self) -> list[Tensor]:
        return [
            Tensor(name, x.dtype, x.data.itemsize, x.data.shape) for name, x in self.arrays.items()
        ]


class Buffer:
    """Memory to read into. Touching fresh memory costs more than reading and hashing a file."""

    def __init__(self) -> None:
        self._memory: Bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        if len(self._memory) < size:
            self._memory = np.empty(size, np.uint8)
        return self._memory[:size]


def write(
    file: BufferedWriter,
    fingerprint: str,
    address: str,
    keys: list[int],
    contents: Iterable[Content],
) -> None:
    file.write(bytes(_PREAMBLE.size))
    blocks = []
    for content in contents:
        offset, checksum = file.tell(), xxhash.xxh3_64()
        for array in content.arrays.values():
            checksum.update(data := array.data.ravel().data)
            file.write(data)
        blocks.append(Block(*content[:3], offset, checksum.hexdigest(), content.tensors))
    offset, header = file.tell(), msgspec.json.encode(Header(fingerprint, address, keys, blocks))
    file.write(header)
    file.seek(0)
    file.write(
        _PREAMBLE.pack(MAGIC, VERSION, offset, len(header), xxhash.xxh3_64_intdigest(header))
    )


def size_bound(keys: list[int], content: Content) -> int:
    """No less than the size of a file with this one block."""
    listed = len(msgspec.json.encode([keys, content.tensors]))
    return _FIXED_BYTES + listed + sum(tensor.nbytes for tensor in content.tensors)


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
        self.close()

    def close(self) -> None:
        self._file.close()

    def blocks(self, kind: Kind) -> list[Block]:
        return [block for block in self.header.blocks if block.kind == kind]

    def read(self, block: Block, buffer: Buffer | None = None) -> Tensors:
        """The block's tensors by name. They lie in `buffer`, until its next use."""
        size = sum(tensor.nbytes for tensor in block.tensors)
        if block.offset + size > os.fstat(self._file.fileno()).st_size:
            raise Unusable("it is truncated")
        data = (buffer or Buffer()).take(size)
        self._file.seek(block.offset)
        self._file.readinto(data.data)
        if xxhash.xxh3_64_hexdigest(data.data) != block.checksum:
            raise Unusable("its data is damaged")
        arrays, done = {}, 0
        for tensor in block.tensors:
            own = np.frombuffer(data[done : done + tensor.nbytes].data, f"u{tensor.itemsize}")
            arrays[tensor.name] = HostArray(tensor.dtype, own.reshape(tensor.shape))
            done += tensor.nbytes
        return arrays

    def read_span(self, block: Block, start: int, stop: int, buffer: Buffer) -> Tensors:
        """Positions [start, stop) of a span."""
        own = slice(start - block.start, stop - block.start)
        arrays = self.read(block, buffer)
        return {name: HostArray(x.dtype, x.data[:, :, own]) for name, x in arrays.items()}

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
