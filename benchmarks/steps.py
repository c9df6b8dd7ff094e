"""What a forward pass costs with a draft in it, or with several branches of one prefix."""

import statistics
import sys
from pathlib import Path
from time import perf_counter

import mlx.core as mx
from mlx_lm.utils import load_model

from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.devices import choose_ops
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils.settings import Settings

PREFIX, ROUNDS = 1000, 9
SHAPES = {"1 token": (1, 1), "4 tokens": (1, 4), "8 tokens": (1, 8), "8 branches": (8, 1)}


def start(folder: Path) -> Runner:
    """The driver's way of running a model, in this process."""
    model = load_model(folder)[0]
    return Runner(TextBackend(model), choose_ops(model, Settings(str(folder))))


def measure(folder: Path) -> dict[str, float]:
    runner = start(folder)
    prefix, tokens = runner.new_state(), [i * i % 251 for i in range(PREFIX)]
    for at in range(0, PREFIX, runner.ops.prefill_chunk):
        runner.forward([Feed(prefix, tokens[at : at + runner.ops.prefill_chunk], 0)])
    branches = {name: [prefix.fork() for _ in range(n)] for name, (n, _) in SHAPES.items()}
    times: dict[str, list[float]] = {name: [] for name in SHAPES}
    for _ in range(ROUNDS):
        for name, (_, count) in SHAPES.items():
            feeds = [Feed(x, tokens[i : i + count], count) for i, x in enumerate(branches[name])]
            before = perf_counter()
            mx.eval(runner.forward(feeds)[0])
            times[name].append(perf_counter() - before)
    return {name: statistics.median(each) for name, each in times.items()}


if __name__ == "__main__":
    for name, seconds in measure(Path(sys.argv[1])).items():
        print(f"step of {name}: {seconds}")
