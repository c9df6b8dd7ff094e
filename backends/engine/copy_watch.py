"""Notices when queuing a step ahead makes MLX copy the pool instead of writing it in place.

MLX writes in place only once the commands that read an array have finished. How far the host runs
ahead of them depends on the device and the model, so the steps that run anyway are watched.
"""

import mlx.core as mx

from mlx_driver.backends.device import buckets
from mlx_driver.backends.engine.step import Step
from mlx_driver.backends.model.runner import Runner

SHORTCUT = "queued steps"
STRIKES = 8
NOTICEABLE = 8 << 20  # Bytes of one of the pool's arrays, below which a copy hardly costs.
_SAMPLING_COPIES = 8  # Of the logits, about.


class CopyWatch:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._settled = self._allocated = self._strikes = 0
        if runner.ops.lazy:
            runner.probe.record(SHORTCUT, None)

    @property
    def allows_queuing(self) -> bool:
        return self._runner.probe.verdicts.get(SHORTCUT, False)

    def settled(self) -> None:
        """No step is in flight."""
        self._settled, self._allocated = mx.get_active_memory(), self._runner.pool.allocated_bytes
        mx.reset_peak_memory()

    def queued(self, step: Step) -> None:
        runner, excess = self._runner, mx.get_peak_memory() - self._settled
        mx.reset_peak_memory()
        size = max((each.storage.arrays[0][0].nbytes for each in runner.pool.groups), default=0)
        if size < NOTICEABLE or runner.pool.allocated_bytes != self._allocated:
            return
        rows = list(step.rows)
        tokens, keys = sum(row.size for row in rows), sum(row.stop for row in rows)
        usual = runner.footprint.temporaries(tokens, keys * (len(rows) > 1))
        usual += tokens * runner.vocab_size * 4 * _SAMPLING_COPIES
        # The step that runs and the one behind it each make a batch of recurrent state.
        usual += 2 * buckets.fine(len(rows)) * runner.footprint.recurrent(0)
        self._strikes = self._strikes + 1 if excess > max(size * 0.9, 2 * usual) else 0
        if self._strikes >= STRIKES:
            runner.probe.record(SHORTCUT, "MLX copies the pool of KV blocks for each")
