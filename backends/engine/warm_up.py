"""Does at start what would otherwise hold up a GPU's first requests, and says how far it is."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from mlx_driver.backends.device.gpu.ops import GpuOps
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.engine.job import Sampling
from mlx_driver.backends.engine.sampling import Draw, Sampler
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.kernel_trial import KernelTrial
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils import log

STAGES = 4
PATIENCE = 10.0  # Seconds between lines on stderr.
_PROMPT = 70  # Tokens: enough for the kernels of a prefill.
_SAMPLINGS = Sampling(), Sampling(1.0), Sampling(0.7, top_p=0.9), Sampling(0.7, top_p=0.9, top_k=20)

Report = Callable[[int, int], None]


@contextmanager
def compiling(ops: Ops, report: Report) -> Iterator[None]:
    """Around a model's first passes. CUDA compiles their kernels, once on a machine."""
    if not isinstance(ops, GpuOps):
        yield
        return
    started, done = time.monotonic(), threading.Event()

    def tick() -> None:
        while not done.wait(PATIENCE):
            seconds = time.monotonic() - started
            log.note(f"compiling GPU kernels, which later starts reuse: {seconds:.0f} s so far")

    report(0, STAGES)
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    report(STAGES, STAGES)


def warm_up(runner: Runner, model: object, free: int, report: Report) -> None:
    """`model` is all that tells this model's speed from another's."""
    ops = runner.ops
    if not isinstance(ops, GpuOps):
        return
    stages = [partial(_try_kernels, runner, ops, model, free // 4)]
    if ops.dialect.name == "cuda":  # Metal's own kernels come compiled.
        stages += [runner.probe.compiles, partial(_sample, runner)]  # type: ignore[list-item]
    for done, stage in enumerate(stages, 1):
        report(done, STAGES)
        stage()


def _try_kernels(runner: Runner, ops: GpuOps, model: object, room: int) -> None:
    if ops.kernels:
        KernelTrial(runner.probe, runner.mode, ops, room, runner.footprint.recurrent(0)).decide(
            model
        )
    for shortcut, failure in ops.verdicts.failures.items():
        runner.probe.record(shortcut, failure)


def _sample(runner: Runner) -> None:
    computed, sampler = runner.computed_tokens, Sampler(runner.ops)
    logits = runner.forward([Feed(runner.new_state(), [0] * _PROMPT, 1)]).array
    mx.eval([sampler(logits, [Draw(0, sampling)]).tokens for sampling in _SAMPLINGS])
    runner.computed_tokens = computed
