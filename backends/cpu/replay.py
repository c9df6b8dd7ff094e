"""Runs a forward pass from a recording, with no model code and one call into the kernels.

In a decode step the model's own Python takes longer than its arithmetic.
"""

from collections import OrderedDict
from itertools import groupby
from typing import Any

import numpy as np

from mlx_driver.backends.cpu.kernels import pool
from mlx_driver.backends.cpu.recording import Arena, Integers, Plan, Recording, active
from mlx_driver.backends.ops import Model, Pass
from mlx_driver.utils import log

PROGRAMS = 128
MAX_TOKENS, MAX_LOGITS = 512, 64  # Larger passes gain little, and their memory would stay taken.


class Program:
    """One shape of pass."""

    def __init__(self, arena: Arena, work: Pass, model: Model) -> None:
        rows = len(work.starts)
        self._tokens = Integers(rows, len(work.tokens) // rows)
        self._before, self._after = Integers(rows), Integers(rows)
        self._wanted = Integers(len(work.wanted) or 1)
        recording = active.recording = Recording(arena, self._wanted)
        try:
            logits = model(self._tokens, self._before, self._after)
        finally:
            active.recording = None
        # A view that does not keep the block from other recordings.
        self._logits = np.ndarray(logits.shape, np.float32, *_placed(logits))
        self._constants = recording.constants
        layers = {id(lanes[0]): index for index, lanes in enumerate(work.lanes)}
        self._steps: list[tuple[bytes, Plan, int]] = []
        self._rest = b""
        for fixed, group in groupby(recording.steps, lambda step: type(step) is bytes):
            steps: list[Any] = list(group)
            if fixed:
                self._rest = b"".join(steps)
                continue
            for plan, lane in steps:
                self._steps.append((self._rest, plan, layers[id(lane)]))
                self._rest = b""

    def run(self, work: Pass) -> Any:
        self._tokens.host.ravel()[:] = work.tokens
        self._before.host[:] = work.starts
        np.add(self._before.host, self._tokens.shape[1], out=self._after.host)
        self._wanted.host[:] = work.wanted or 0
        commands: list[bytes] = []
        for fixed, plan, layer in self._steps:
            commands += fixed, plan(work.lanes[layer], work.widths)
        # With no logits to give, nothing after the last attention matters.
        pool.run(b"".join([*commands, self._rest] if work.wanted else commands))
        return self._logits.copy()


def _placed(view: Any) -> tuple[Any, int]:
    """The arena block under a view, and its offset there."""
    root = view.base
    return root.base, view.ctypes.data - root.ctypes.data


class Replayer:
    def __init__(self) -> None:
        self._arena = Arena()
        self._programs: OrderedDict[tuple[int, ...], Program] = OrderedDict()
        self._possible = True

    def run(self, work: Pass, model: Model) -> Any:
        if not self._possible or len(work.tokens) > MAX_TOKENS or len(work.wanted) > MAX_LOGITS:
            return None
        # A recording's kernels are bound to the lanes' format.
        key = len(work.starts), len(work.tokens), len(work.wanted) or 1, work.lanes[0][0].bits or 0
        program = self._programs.pop(key, None)
        if program is None:
            try:
                program = Program(self._arena, work, model)
            except Exception as error:  # A model may object to opaque arrays in any way.
                log.debug(f"this model's passes cannot be recorded: {error!r}")
                self._possible = False
                return None
        self._programs[key] = program
        if len(self._programs) > PROGRAMS:
            self._programs.popitem(last=False)
        return program.run(work)
