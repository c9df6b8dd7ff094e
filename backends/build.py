"""Loads the weights and puts an engine together around them."""

from functools import cache, partial
from typing import TYPE_CHECKING

from mlx_driver.backends.build_drafting import Drafting
from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.distributed.leader import lead
from mlx_driver.backends.distributed.process_group import ProcessGroup
from mlx_driver.backends.engine.budget import cache_and_budget
from mlx_driver.backends.engine.inbox import Inbox
from mlx_driver.backends.engine.loop import Engine
from mlx_driver.backends.engine.reuse import Reuse
from mlx_driver.backends.engine.speculation.drafts import Drafts
from mlx_driver.backends.engine.warm_up import Report, compiling, warm_up
from mlx_driver.backends.model.base import Backend
from mlx_driver.backends.model.devices import choose_ops
from mlx_driver.backends.model.loading import Prepare, load_text_model, select_device
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.model.vision.choice import uses_vlm
from mlx_driver.backends.model.vision.families import family_of
from mlx_driver.backends.model.vision.memo import Memos
from mlx_driver.backends.prefix_cache.disk import DiskTier
from mlx_driver.backends.prefix_cache.fingerprint import fingerprint
from mlx_driver.backends.prefix_cache.prefix import Identity
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.config import null_numbers
from mlx_driver.utils.hub.model_files import failing_as
from mlx_driver.utils.settings import Settings

if TYPE_CHECKING:
    from mlx_driver.backends.model.vision.placement import Placer


def _text_backend(
    checkpoint: Checkpoint, settings: Settings, prepare: Prepare | None = None
) -> Backend:
    return TextBackend(load_text_model(checkpoint, settings, prepare=prepare))


def build_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    drafter: Checkpoint | None,
    inbox: Inbox,
    writer: Writer,
    report: Report,
    group: ProcessGroup | None = None,
    placer: "Placer | None" = None,
) -> Engine:
    """Call this on the thread that will run the engine."""
    select_device(settings)
    vision = None
    if uses_vlm(checkpoint, settings, drafter):
        from mlx_driver.backends.model.mlx_vlm import VisionBackend, load_vision_model

        model, is_listed = load_vision_model(checkpoint, settings), family_of(checkpoint.config)
        vision = VisionBackend(model, placer.memos if placer else Memos(), bool(is_listed))
    backend = vision or _text_backend(checkpoint, settings, group.split if group else None)
    drafting = Drafting(settings, checkpoint, drafter, backend, vision)
    memory = Memory(
        [backend.model, *drafting.models], settings.memory, group.sharers if group else 1
    )
    ops = choose_ops(backend.model, settings)
    with compiling(ops, report):
        if group:
            runner = lead(group, backend, ops, checkpoint, settings, memory)
        else:
            with failing_as(f"cannot run {checkpoint.folder}{null_numbers(checkpoint.config)}"):
                runner = Runner(backend, ops, settings.kv_bits)
        warm_up(runner, (backend.name, checkpoint.config, settings.dtype), memory.free, report)
        share = 1 - drafting.reserve(runner)
        tree, budget = cache_and_budget(runner, memory, share, settings.cache_memory)
        if placer and vision:
            from mlx_driver.backends.model.vision.trial import Trial

            placer.memos.fit(memory.free)
            budget.guests.append(placer.memos)
            placer.trial.set_result(
                Trial(vision.tower, runner.probe, vision.takes_positions, inbox.call)
            )
        drafts = Drafts(runner, drafting.proposers(runner, memory, budget), budget.workspace)

    code = f"{backend.name} {runner.layout}"
    identity = Identity(
        cache(partial(fingerprint, checkpoint, settings, code)), runner.resumes_anywhere
    )
    disk = None
    if settings.cache_dir:
        disk = DiskTier(settings.cache_dir, settings.cache_disk, settings.model, writer)
    reuse = Reuse(runner, tree, budget, disk, identity, inbox)
    return Engine(runner, reuse, drafts, budget, memory, inbox, writer)
