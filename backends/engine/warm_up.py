"""Does at start what would otherwise hold up a GPU's first requests."""

from collections.abc import Callable

import mlx.core as mx

from mlx_driver.backends.model.runner import Runner

Report = Callable[[int, int], None]


def warm_up(runner: Runner, report: Report) -> None:
    if mx.default_device() != mx.gpu:
        return
    stages = [runner.probe.batches]
    for done, stage in enumerate(stages):
        report(done, len(stages))
        stage()
    report(len(stages), len(stages))
