"""What a forward pass asks of the kernels, written down instead of done.

While recording, a model's inputs and activations are opaque: they are not MLX arrays and show no
values. A pass that completes therefore depends on tokens and positions through kernels alone, and
any real array in it is a constant. A pass that needs more raises, and runs the ordinary way.

Each token is a row of the recorded pass, and every operation has its tokens outermost. So doing
only the first rows of each operation gives a smaller pass, and one recording serves every size.
"""

import ctypes
import math
import mmap
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu.kernels import pool
from mlx_driver.backends.device.storage import Access

# The size of the recorded pass. They are primes, so an axis shows which of the two it counts.
# Larger passes gain little, and their memory would stay taken.
TOKENS, LOGITS = 509, 67

# Makes the commands that depend on where sequences keep their state, given a pass's access to
# their KV blocks or, where it was recorded with none, their recurrent arrays.
Plan = Callable[[Any], bytes]


class Unrecordable(Exception):
    pass


class Opaque:
    """Passes for an mx.array as far as its shape goes."""

    __slots__ = ("host", "pointer")
    dtype = mx.float32

    def __init__(self, view: NDArray[Any], at: int) -> None:
        self.host, self.pointer = view, at

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return mx.array  # Python's isinstance believes this. MLX does not.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.host.shape

    @property
    def ndim(self) -> int:
        return self.host.ndim

    @property
    def size(self) -> int:
        return self.host.size

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unrecordable("the model reads a value")

    __bool__ = __eq__ = __ne__ = __array__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or not hasattr(mx.array, name):
            raise AttributeError(name)
        raise Unrecordable(f"the model uses array.{name}")


class Integers(Opaque):
    """Tokens or positions, which each replay fills in."""

    __slots__ = ()
    dtype = mx.int32

    def __init__(self, *shape: int) -> None:
        view = np.zeros(shape, np.int32)
        super().__init__(view, view.ctypes.data)

    def __getitem__(self, index: Any) -> "Integers":
        if index != (slice(None), None):
            self._refuse()
        column = Integers()
        column.host, column.pointer = self.host[index], self.pointer
        return column


class Arena:
    """Memory for activations, which all of a model's recordings share."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[mmap.mmap]] = defaultdict(list)
        self._users: dict[int, weakref.ref[Any]] = {}

    def take(self, shape: tuple[int, ...]) -> tuple[NDArray[np.float32], int]:
        """A block is free again once the array, and every view of it, is gone."""
        size = 1 << (4 * math.prod(shape)).bit_length()
        blocks = self._blocks[size]
        block = next((b for b in blocks if self._users[id(b)]() is None), None)
        if block is None:
            blocks.append(block := mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        view: NDArray[np.float32] = np.ndarray(shape, np.float32, block)
        self._users[id(block)] = weakref.ref(view)
        return view, ctypes.addressof(ctypes.c_char.from_buffer(block))


class Operation(NamedTuple):
    commands: pool.Commands
    rows: int
    unit: int  # TOKENS or LOGITS if the rows grow with that count, else 1.


class Recording:
    def __init__(self, arena: Arena, wanted: Integers) -> None:
        self.arena = arena
        self.wanted = wanted  # The tokens whose logits are read.
        self.steps: list[Operation | tuple[Plan, Access | None]] = []
        self.constants: list[Any] = []  # Owners of the other memory that the commands read.


class _Active(threading.local):
    recording: Recording | None = None


active = _Active()


def launch(commands: pool.Commands, axes: tuple[int, ...], *owners: Any) -> None:
    """Run or record the rows that `axes` span. `owners` hold what is read, besides Tensors."""
    rows = math.prod(axes)
    if (recording := active.recording) is None:
        pool.run(commands(rows))
        return
    unit = next((unit for unit in (TOKENS, LOGITS) if rows % unit == 0), 1)
    if next((size for size in axes if size > 1), 1) % unit:
        raise Unrecordable("the model mixes its tokens with another axis")
    recording.steps.append(Operation(commands, rows, unit))
    recording.constants += owners


def launch_on(access: Access | None, plan: Plan, *owners: Any) -> None:
    if (recording := active.recording) is None:
        pool.run(plan(access))
    else:
        recording.steps.append((plan, access))
        recording.constants += owners


def needs_values(what: str) -> None:
    if active.recording is not None:
        raise Unrecordable(f"{what} has no kernel")
