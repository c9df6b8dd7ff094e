"""A forward pass over whole texts, on the kernels and from a recording."""

from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.cpu import functions
from mlx_driver.backends.device.cpu.attending import Schedule, Span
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
from mlx_driver.backends.device.cpu.transposed import transpose_layers
from mlx_driver.backends.device.packed import Model, Packed, TextPasses, Tokens, tokens_of
from mlx_driver.utils import log

RECORDED = 2 * TOKENS  # Tokens: more than a pass, and than the longest text of most encoders.
KEPT_SIZES = 256


def _dense(x: Any) -> Any:
    held = adopt(x)
    assert held is not None
    return dense(held)


class _Texts:
    """One pass's texts, and the attention tasks that its layers share."""

    def __init__(self, bounds: list[int]) -> None:
        self._bounds = bounds
        self._schedules: dict[tuple[Any, ...], Schedule] = {}

    def schedule(self, *form: Any) -> Schedule:
        """`form` is the bytes of a token's keys, and then a schedule's own arguments."""
        if form not in self._schedules:
            size, *rest = form
            spans = [Span(a * size, a * size, b - a, 0, b - a) for a, b in pairwise(self._bounds)]
            self._schedules[form] = Schedule(spans, *rest)
        return self._schedules[form]


def _attend(
    texts: Any,
    rounded: bool,
    q: Any,
    k: Any,
    v: Any,
    scale: float,
    window: int | None = None,
    causal: bool = False,
) -> Any:
    """While recording there are no `texts` yet."""
    (tokens, heads, _, dim), key_heads = q.shape, k.shape[1]
    y, plain = empty((tokens, heads, 1, dim)), Format("float32", 32)
    q, k, v = map(_dense, (q, k, v))
    form = attention.Heads(plain, plain, dim, dim, False, rounded and dim % 2 == 0)
    # The plan holds only addresses, so that a recording can use the arrays' memory again.
    stored = k.pointer, 0, 0, 1, key_heads, v.pointer, 0, 0, 1, key_heads
    operands = form, (q.pointer, 4 * dim, 4 * dim * heads), stored, y.pointer, 0, scale
    shape = 4 * dim * key_heads, key_heads, heads, dim, window, causal
    launch_on(texts, lambda own: own.schedule(*shape).tasks.commands(*operands))
    return y


class _Program:
    """Runs of operations, each but the last followed by attention."""

    def __init__(self, model: Model, rounded: bool) -> None:
        column = RECORDED, 1
        self._inputs = Integers(*column), Integers(*column), Integers(*column), Integers(RECORDED)
        self._arena = Arena()
        recording = active.recording = Recording(self._arena, Integers(1))
        try:
            with admitting_stand_ins(functions.served):
                states = _dense(model(Tokens(*self._inputs, partial(_attend, None, rounded))))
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
        steps, texts = zip(runs, self._plans, strict=True), _Texts(work.bounds)
        pool.run(b"".join([*(run + plan(texts) for run, plan in steps), last]))
        return self._states[:count]


class CpuTextPasses(TextPasses):
    chunk = 512

    def __init__(self, rounded: bool) -> None:
        """With `rounded`, attention multiplies in bfloat16."""
        self._rounded = rounded
        self._programs: dict[int, _Program | None] = {}

    def prepare(self, model: nn.Module) -> None:
        transpose_layers(model)

    def score_bytes(self, tokens: int) -> int:
        return 0

    def run(self, model: Model, work: Packed) -> NDArray[np.float32]:
        if len(work.ids) <= RECORDED and (program := self._program(model)):
            return program.run(work)
        states = _dense(
            model(tokens_of(work, partial(_attend, _Texts(work.bounds), self._rounded)))
        )
        return np.asarray(states.host).reshape(len(work.ids), -1)

    def _program(self, model: Model) -> _Program | None:
        if id(model) not in self._programs:
            try:
                self._programs[id(model)] = _Program(model, self._rounded)
            except Exception as error:  # A model may object to opaque arrays in any way.
                log.debug(f"this model's passes cannot be recorded: {error!r}")
                self._programs[id(model)] = None
        return self._programs[id(model)]
