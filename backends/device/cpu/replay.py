"""Runs a forward pass from a recording, with no model code and one call into the kernels.

In a decode step the model's own Python takes longer than its arithmetic.
"""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mlx_driver.backends.device.cpu import functions
from mlx_driver.backends.device.cpu.carried import Sequences, StandIns
from mlx_driver.backends.device.cpu.interception import admitting_stand_ins
from mlx_driver.backends.device.cpu.kernels import matmul, pool
from mlx_driver.backends.device.cpu.recording import (
    LOGITS,
    TOKENS,
    Arena,
    Integers,
    Operation,
    Plan,
    Recording,
    active,
)
from mlx_driver.backends.device.ops import Model, Pass
from mlx_driver.utils import log

KEPT_SIZES = 64


def _commands(operations: list[Operation], tokens: int, logits: int) -> bytes:
    counts = {TOKENS: tokens, LOGITS: logits, 1: 1}
    return matmul.joined(
        make(rows // unit * counts[unit]) for make, rows, unit in operations if counts[unit]
    )


class Program:
    """Runs of operations, each but the last followed by one that uses the sequences' state."""

    def __init__(self, arena: Arena, work: Pass, model: Model) -> None:
        self._tokens = Integers(TOKENS, 1)
        self._before, self._after = Integers(TOKENS), Integers(TOKENS)
        self._wanted = Integers(LOGITS)
        self._caches = StandIns(work.template)
        recording = active.recording = Recording(arena, self._wanted)
        try:
            inputs = self._tokens, self._before, self._after, [0] * LOGITS
            with admitting_stand_ins(functions.served):
                self._logits, self._hidden = model(*inputs, self._caches.caches)
        finally:
            active.recording = None
        self._caches.check()
        self._constants = recording.constants
        self._plans: list[tuple[Plan, int]] = []
        runs: list[list[Operation]] = [[]]
        for step in recording.steps:
            if isinstance(step, Operation):
                runs[-1].append(step)
            else:
                self._plans.append((step[0], [*work.accesses, None].index(step[1])))
                runs.append([])
        self._last = lru_cache(KEPT_SIZES)(partial(_commands, runs.pop()))
        self._sized = lru_cache(KEPT_SIZES)(
            lambda tokens: [_commands(run, tokens, LOGITS) for run in runs]
        )

    def run(self, work: Pass) -> Any:
        tokens, logits = len(work.tokens), len(work.wanted)
        self._tokens.host[:tokens, 0] = work.tokens
        self._before.host[:tokens] = work.positions
        np.add(self._before.host, 1, out=self._after.host)
        self._wanted.host[:logits] = work.wanted
        commands: list[bytes] = []
        sequences = Sequences(self._caches, [each.caches for each in work.recurrent], work.lengths)
        sources = [*work.accesses, sequences]
        for fixed, (plan, source) in zip(self._sized(tokens), self._plans, strict=True):
            commands += fixed, plan(sources[source])
        if logits or work.taps:  # With none to give, nothing after the last layer's state matters.
            commands.append(self._last(tokens, logits))
        pool.run(b"".join(commands))
        sequences.commit()
        hidden = [each[:tokens].copy() for each in self._hidden] if work.taps else []
        return self._logits[:logits].copy(), hidden


class Replayer:
    def __init__(self) -> None:
        self._arena = Arena()
        self._programs: dict[Hashable, Program] = {}
        self._possible = True

    def is_ready(self, mode: Hashable, tokens: int, logits: int) -> bool:
        return self._possible and mode in self._programs and tokens <= TOKENS and logits <= LOGITS

    def run(self, work: Pass, model: Model) -> Any:
        if not self._possible or len(work.tokens) > TOKENS or len(work.wanted) > LOGITS:
            return None
        if (key := work.mode) not in self._programs:
            try:
                self._programs[key] = Program(self._arena, work, model)
            except Exception as error:  # A model may object to opaque arrays in any way.
                log.debug(f"this model's passes cannot be recorded: {error!r}")
                self._possible = False
                return None
        return self._programs[key].run(work)
