"""A forward pass over whole texts, on the kernels and from a recording."""

from functools import lru_cache, partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu import functions
from mlx_driver.backends.device.cpu.interception import admitting_stand_ins
from mlx_driver.backends.device.cpu.kernels import attention, pool
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.recording import (
    TOKENS,
    Arena,
    Integers,
    Operation,
    Plan,
    Recording,
    active,
    launch_on,
)
from mlx_driver.backends.device.cpu.tensor import adopt, dense, empty
from mlx_driver.backends.device.packed import Model, Packed, TextPasses, Tokens, tokens_of
from mlx_driver.utils import log

RECORDED = 2 * TOKENS  # Tokens: more than a pass, and than the longest text of most encoders.
KEPT_SIZES = 256


def _dense(x: Any) -> Any:
    held = adopt(x)
    assert held is not None
    return dense(held)


def _attend(
    bounds: Any,
    q: Any,
    k: Any,
    v: Any,
    scale: float,
    window: int | None = None,
    causal: bool = False,
) -> Any:
    """Each text is a sequence of its own. While recording there are no `bounds` yet."""
    (tokens, heads, _, dim), key_heads = q.shape, k.shape[1]
    y, plain = empty((tokens, heads, 1, dim)), Format("float32", 32)
    q, k, v = map(_dense, (q, k, v))
    # The plan holds only addresses, so that a recording can use the arrays' memory again.
    q_at, k_at, v_at, y_at = q.pointer, k.pointer, v.pointer, y.pointer
    over = attention.planner(plain, plain, dim, dim, heads, scale, 0, False)
    query_size, key_size, strides = 4 * dim * heads, 4 * dim * key_heads, (1, key_heads) * 2

    def text(start: int, stop: int) -> bytes:
        queries = q_at + start * query_size, 4 * dim, query_size
        stored = start * key_size, k_at, 0, 0, v_at, 0, 0, *strides
        out, length = y_at + start * query_size, stop - start
        return over(queries, stored, out, key_heads, length, 0, length, window, causal)

    launch_on(bounds, lambda own: b"".join(starmap(text, pairwise(own))))
    return y


class _Program:
    """Runs of operations, each but the last followed by attention."""

    def __init__(self, model: Model) -> None:
        self._inputs = [Integers(RECORDED, 1) for _ in range(3)] + [Integers(RECORDED)]
        self._arena = Arena()
        recording = active.recording = Recording(self._arena, Integers(1))
        try:
            with admitting_stand_ins(functions.served):
                states = _dense(model(Tokens(*self._inputs, partial(_attend, None))))
        finally:
            active.recording = None
        self._states: NDArray[np.float32] = states.host.reshape(RECORDED, -1)
        self._constants = recording.constants
        self._runs: list[list[Operation]] = [[]]
        self._plans: list[Plan] = []
        for step in recording.steps:
            if isinstance(step, Operation):
                self._runs[-1].append(step)
            else:
                self._plans.append(step[0])
                self._runs.append([])
        self._sized = lru_cache(KEPT_SIZES)(self._commands)

    def _commands(self, tokens: int) -> list[bytes]:
        return [
            b"".join(make(n * tokens // RECORDED if unit == TOKENS else n) for make, n, unit in run)
            for run in self._runs
        ]

    def run(self, work: Packed) -> NDArray[np.float32]:
        count = len(work.ids)
        for own, values in zip(self._inputs, (*work[:3], work.positions), strict=True):
            own.host.reshape(-1)[:count] = values
        *runs, last = self._sized(count)
        steps = zip(runs, self._plans, strict=True)
        pool.run(b"".join([*(run + plan(work.bounds) for run, plan in steps), last]))
        return self._states[:count]


class CpuTextPasses(TextPasses):
    chunk = 512

    def __init__(self) -> None:
        self._programs: dict[int, _Program | None] = {}

    def score_bytes(self, tokens: int) -> int:
        return 0

    def run(self, model: Model, work: Packed) -> NDArray[np.float32]:
        if len(work.ids) <= RECORDED and (program := self._program(model)):
            return program.run(work)
        states = _dense(model(tokens_of(work, partial(_attend, work.bounds))))
        return np.asarray(states.host).reshape(len(work.ids), -1)

    def _program(self, model: Model) -> _Program | None:
        if id(model) not in self._programs:
            try:
                self._programs[id(model)] = _Program(model)
            except Exception as error:  # A model may object to opaque arrays in any way.
                log.debug(f"this model's passes cannot be recorded: {error!r}")
                self._programs[id(model)] = None
        return self._programs[id(model)]
