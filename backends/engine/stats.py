"""The engine's answer to `stats`."""

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.job import Priority
from mlx_driver.backends.engine.reuse import Reuse
from mlx_driver.backends.engine.scheduler import Scheduler
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils.protocol.results import (
    CacheStats,
    EngineStats,
    QueueStats,
    StatsResult,
    TierStats,
)


def stats(
    runner: Runner, reuse: Reuse, budget: Budget, memory: Memory, scheduler: Scheduler, steps: int
) -> StatsResult:
    tree, verdicts = reuse.tree, runner.probe.verdicts
    running = [task for task in scheduler.running if task.job.priority is not Priority.IDLE]
    return StatsResult(
        memory.stats(budget.held if running else 0),
        CacheStats(
            TierStats(len(tree), tree.nbytes, budget.cache_limit),
            reuse.disk.stats() if reuse.disk else None,
            reuse.hits,
            reuse.misses,
            reuse.cached_tokens,
        ),
        QueueStats(len(running), len(scheduler.waiting)),
        steps,
        runner.computed_tokens,
        EngineStats(
            memory.device,
            runner.ops.attention,
            [name for name, passed in verdicts.items() if passed],
            [name for name, passed in verdicts.items() if not passed],
        ),
    )
