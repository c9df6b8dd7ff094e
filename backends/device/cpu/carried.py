"""How a recorded pass carries recurrent state from each token of a sequence to the next.

Each token is a row of that pass, so the model takes it for a batch of one-token sequences, and
finds stand-ins for their state in its caches. All that it may do with one is to give it to a
convolution or a scan, and to put back what comes of that. A replay runs those two along each real
sequence, so sequences of any lengths share a pass.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.cpu.recording import TOKENS, Unrecordable
from mlx_driver.backends.device.cpu.tensor import Symbol, address

Slot = tuple[int, int]  # Which cache, and which of its arrays.


@dataclass(eq=False)
class Carried:
    """One of a cache's arrays, as it is before each token."""

    slot: Slot
    used_as: tuple[int, ...] | None = None  # Its shape for one sequence.
    in_place: bool = False  # Whether its kernel can write where it reads.
    shape = (TOKENS,)  # Models check the size of its batch. The rest is not known yet.

    def use(self, shape: tuple[int, ...], in_place: bool = False) -> Slot:
        if self.used_as is not None:
            raise Unrecordable("the model uses its recurrent state twice")
        self.used_as, self.in_place = shape, in_place
        return self.slot

    def advanced(self) -> "Advanced":
        return Advanced(self, None)


@dataclass(eq=False)
class Advanced:
    """The same, after each token. A convolution's state is so many `rows` of its last inputs."""

    carried: Carried
    rows: int | None


@dataclass(eq=False)
class Window:
    """The inputs of a convolution: those that were carried, then the token's own."""

    carried: Carried
    inputs: Symbol
    shape = TOKENS, None  # How many were carried is not known yet.

    def __getitem__(self, index: Any) -> Advanced:
        match index:
            case (everyone, slice(start=int(start), stop=None, step=None), *channels) if (
                start < 0 and all(part == slice(None) for part in (everyone, *channels))
            ):
                return Advanced(self.carried, -start)
        raise Unrecordable("the model keeps other inputs of its convolution than the last")


def keep_window(cache: Any, index: int, source: Any, width: int, lengths: Any = None) -> Any:
    """mlx-vlm's `update_window`, which would work out its slice from the shape."""
    if type(source) is not Window or lengths is not None:
        return None
    cache.cache[index] = source[:, -width:]
    return cache.cache[index]


def _fields(cache: Any) -> dict[str, Any]:
    """mlx-vlm counts revisions only to know when what it derived from the others is stale."""
    return {k: v for k, v in vars(cache).items() if k != "cache" and not k.endswith("_revision")}


class StandIns:
    """Caches to record a pass with."""

    def __init__(self, template: Sequence[Any]) -> None:
        self.caches = [copy.copy(cache) for cache in template]
        for layer, cache in enumerate(self.caches):
            cache.cache = [Carried((layer, index)) for index in range(len(cache.cache))]
        self._fields = list(map(_fields, self.caches))
        self.arrays: list[Carried] = [x for cache in self.caches for x in cache.cache]

    def check(self) -> None:
        """After the pass, each array must have been advanced, and nothing else changed."""
        results = (x for cache in self.caches for x in cache.cache)
        for given, got in zip(self.arrays, results, strict=True):
            if not (type(got) is Advanced and got.carried is given and given.used_as):
                raise Unrecordable("the model computes its recurrent state by itself")
            if got.rows not in (None, given.used_as[0]):
                raise Unrecordable("the model keeps more inputs than its convolution needs")
        if self._fields != list(map(_fields, self.caches)):
            raise Unrecordable("the model keeps more than arrays in its recurrent caches")


class Sequences:
    """The recurrent arrays of one replay. Memory that a fork or a snapshot shares is only read."""

    def __init__(self, recorded: StandIns, caches: list[list[Any]], lengths: list[int]) -> None:
        self._caches, self._lengths = caches, lengths
        self._arrays: dict[Slot, list[tuple[mx.array, mx.array]]] = {}
        for carried in recorded.arrays:
            (layer, index), shape = carried.slot, (1, *(carried.used_as or ()))
            pairs = self._arrays[carried.slot] = []
            for arrays in (own[layer].cache for own in caches):
                x = arrays[index] = _readable(arrays[index], shape)
                if carried.in_place:
                    # This changes no bit. MLX copies for it only if something else holds the array.
                    x = arrays[index] = x.at[(0,) * x.ndim].add(-0.0)
                pairs.append((x, x if carried.in_place else mx.zeros(shape)))
        if self._arrays:
            mx.eval(list(self._arrays.values()))

    def advance(self, slot: Slot) -> Iterator[tuple[int, int, int, int]]:
        """For each sequence, the old and new array's address, its first token and its length."""
        starts = accumulate(self._lengths, initial=0)
        for (old, new), done, count in zip(self._arrays[slot], starts, self._lengths, strict=False):
            yield address(old), address(new), done, count

    def commit(self) -> None:
        for (layer, index), pairs in self._arrays.items():
            for own, (_, new) in zip(self._caches, pairs, strict=True):
                own[layer].cache[index] = new


def _readable(x: mx.array | None, shape: tuple[int, ...]) -> mx.array:
    if x is None:
        return mx.zeros(shape)
    if x.shape != shape:  # Kernels read by this shape, and the array may come from a file.
        raise ValueError("the cached recurrent state does not fit this model")
    ready = x.dtype == mx.float32 and memoryview(x).c_contiguous  # type: ignore[arg-type]
    return x if ready else mx.contiguous(x.astype(mx.float32))
