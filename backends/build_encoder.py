"""Loads an encoder's weights and puts the engine together around them."""

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.engine.budget import cache_and_budget
from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.engine.loop import Engine
from mlx_driver.backends.engine.reuse import Reuse
from mlx_driver.backends.engine.speculation.drafts import Drafts
from mlx_driver.backends.engine.warm_up import Report, compiling
from mlx_driver.backends.model.devices import choose_ops
from mlx_driver.backends.model.encoder.framing import Framer
from mlx_driver.backends.model.encoder.loading import load_encoder
from mlx_driver.backends.model.encoder.runner import EncoderRunner
from mlx_driver.backends.model.loading import select_device
from mlx_driver.backends.prefix_cache.prefix import Identity
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, load_error
from mlx_driver.utils.settings import Settings


def build_encoder(
    settings: Settings,
    checkpoint: Checkpoint,
    framer: Framer,
    inbox: Inbox,
    writer: Writer,
    report: Report,
) -> Engine:
    """Call this on the thread that will run the engine."""
    select_device(settings)
    recipe = framer.recipe
    model = load_encoder(checkpoint, recipe, settings, framer.answers())
    memory, ops = Memory([model], settings.memory), choose_ops(model, settings)
    runner = EncoderRunner(model, recipe.pooling, ops, checkpoint.config)
    # This shows that the stages fit together, and spares the first request any compiling.
    with compiling(ops, report), failing_as(f"cannot run {checkpoint.folder}"):
        (width,) = runner.encode([0, 0], [0, 2], [2], [0])[0].shape
    if recipe.kind == "reranker" and width != 1:
        raise load_error(f"{settings.model} gives {width} numbers, and a reranker has one score")
    tree, budget = cache_and_budget(runner, memory, share=1, cache_limit=0)
    reuse = Reuse(runner, tree, budget, None, Identity(str, True), inbox)
    return Engine(runner, reuse, Drafts(runner, []), budget, memory, inbox, writer)
