"""Measurements that are not a race between peers. Each returns its readings by peer."""

import os
import re
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from benchmarks import models, overhead, tool_calls
from benchmarks.peers.base import Failure, Setup, Unavailable
from benchmarks.peers.driver import Pipe
from benchmarks.peers.libraries import CLIENT, tsx
from benchmarks.results import Readings, reading
from benchmarks.texts import Ruler, Texts
from benchmarks.workloads import WORKLOADS, Model


def bandwidth(model: Path, texts: Texts) -> dict[str, Readings]:
    shape = (1 << 17, 1 << 10)
    if mx.default_device() == mx.gpu:
        on_gpu = mx.contiguous(mx.ones(shape))
        times = timeit.repeat(lambda: mx.eval(on_gpu @ on_gpu[0]), number=1, repeat=20)
    else:
        matrix = np.ones(shape, np.float32)
        times = timeit.repeat(lambda: matrix @ matrix[0], number=1, repeat=20)
    return {"machine": {"read": reading(4 * shape[0] * shape[1] / min(times) / 1e9, "GB/s")}}


def _footprint(model: Path, texts: Texts) -> tuple[int, int]:
    """The driver's peak without its keys and values, and its weights, in bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        peer = Pipe(Setup(model, Path(scratch)))
        try:
            peer.start()
            WORKLOADS["16-bit"].run(peer, texts, Ruler(model))
            peak, stats = peer.peak_memory(), peer.call("stats")
        finally:
            peer.stop()
    if peak is None:
        raise Unavailable("peak memory is read on Linux only")
    return peak - stats["cache"]["memory"]["bytes"], stats["memory"]["weights"]


def memory(model: Path, texts: Texts) -> dict[str, Readings]:
    (peak, weights), (interpreter, _) = (
        _footprint(each, texts) for each in (model, models.random("llama"))
    )
    sizes = {"interpreter": interpreter, "weights": weights, "model's peak": peak - interpreter}
    return {"driver": {name: reading(size / 1e6, "MB") for name, size in sizes.items()}}


def client(model: Path, texts: Texts) -> dict[str, Readings]:
    done = subprocess.run(
        [tsx(), "bench/throughput.ts"],
        cwd=CLIENT,
        env=os.environ | {"MLX_DRIVER_PYTHON": sys.executable, "NO_COLOR": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    # It exits with 1 below its target, so its table is what tells a result from a failure.
    if not (rows := re.findall(r"│ +(\d+) +│ +\d+ +│ +\d+ +│ +'([\d.]+)'", done.stdout)):
        raise Failure(done.stderr.strip()[-300:])
    # The median of its paired ratios is steadier than the ratio of its two medians.
    return {
        "driver": {f"{streams} at once": reading(1, "x") for streams, _ in rows},
        "node": {f"{streams} at once": reading(float(ratio), "x") for streams, ratio in rows},
    }


def precision(model: Path, texts: Texts) -> dict[str, Readings]:
    lines = models.python("-m", "benchmarks.precision", model).splitlines()
    return {
        peer: {"divergence": reading(float(nats) * 1000, "millinats")}
        for peer, nats in map(str.split, lines[-2:])
    }


def steps(model: Path, texts: Texts) -> dict[str, Readings]:
    lines = models.python("-m", "benchmarks.steps", model).splitlines()
    pairs = (line.rpartition(": ") for line in lines if line.startswith("step of"))
    return {"driver": {name: reading(float(seconds), "s") for name, _, seconds in pairs}}


class Probe(NamedTuple):
    about: str
    measure: Callable[[Path, Texts], dict[str, Readings]]
    model: Model = "main"


_DIVERGENCE = "mean KL divergence from a float32 run, on prose and on code"
_STEPS = "a forward pass after 1,000 tokens, median of 9"
PROBES = {
    "bandwidth": Probe("a matrix-vector product over 512 MiB, best of 20", bandwidth, "tiny"),
    "memory": Probe(
        "peak after 512 tokens in and 32 out, less KV and the interpreter (a tiny model's peak)",
        memory,
    ),
    "precision": Probe(f"16 bits: {_DIVERGENCE}", precision),
    "precision-4-bit": Probe(f"4 bits: {_DIVERGENCE}", precision, "4-bit"),
    "steps": Probe(f"16 bits: {_STEPS}", steps),
    "steps-4-bit": Probe(f"4 bits: {_STEPS}", steps, "4-bit"),
    "tool-calls": Probe(
        "the medium model: 30 calls under `auto`, and the same text written with no constraint",
        tool_calls.constrained_calls,
        "medium",
    ),
    "client": Probe(
        "the Node client's own benchmark on a tiny model, paired rounds on 9 pairs of drivers",
        client,
        "tiny",
    ),
    "ways-in": Probe(
        "the Python client and `serve` beside the raw pipe, in paired rounds, speculation off",
        overhead.on_the_model,
        "small",
    ),
    "ways-in-tiny": Probe(
        "the same on a tiny model, where their share of the work is as large as it gets",
        overhead.on_a_tiny_model,
        "tiny",
    ),
}
