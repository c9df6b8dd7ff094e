"""Loads the weights and puts an engine together around them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.distributed.leader import lead
from mlx_driver.backends.distributed.process_group import ProcessGroup
from mlx_driver.backends.engine.loop import Engine
from mlx_driver.backends.engine.reuse import Reuse
from mlx_driver.backends.engine.speculation.draft_model import Drafter
from mlx_driver.backends.engine.speculation.drafts import Drafts
from mlx_driver.backends.model.base import Backend
from mlx_driver.backends.model.loading import Prepare, load_text_model, select_device
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.model.vision.choice import is_assistant, uses_vlm
from mlx_driver.backends.prefix_cache.disk import DiskTier
from mlx_driver.backends.prefix_cache.fingerprint import fingerprint
from mlx_driver.backends.prefix_cache.host_files import HostFiles
from mlx_driver.backends.prefix_cache.tiers import Tiers
from mlx_driver.backends.prefix_cache.tree import MemoryTier
from mlx_driver.backends.prefix_cache.writer import Writer
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings


def choose_ops(model: nn.Module, settings: Settings) -> Ops:
    if settings.stock_ops or sys.platform != "linux" or mx.default_device() != mx.cpu:
        return Ops()
    from mlx_driver.backends.device.cpu import accelerate

    return accelerate(model)


def _text_backend(
    checkpoint: Checkpoint, settings: Settings, tokenizer_size: int, prepare: Prepare | None = None
) -> Backend:
    model = load_text_model(checkpoint, settings, tokenizer_size=tokenizer_size, prepare=prepare)
    return TextBackend(model)


@contextmanager
def build_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    drafter: Checkpoint | None,
    tokenizer_size: int,
    group: ProcessGroup | None = None,
) -> Iterator[Engine]:
    """Enter this on the thread that will run the engine. Leaving it finishes the cache writes."""
    select_device(settings)
    assistant = alone = None
    if on_vlm := uses_vlm(checkpoint, settings, drafter):
        from mlx_driver.backends.model.mlx_vlm import VisionBackend, load_vision_model
        from mlx_driver.backends.model.vision.alone import Alone, Assistant

        model = load_vision_model(checkpoint, settings, tokenizer_size)
        backends: list[Backend] = [VisionBackend(model)]
        if drafter and is_assistant(drafter):
            assistant, drafter = Assistant.load(drafter, settings), None
            choose_ops(assistant.draft_model, settings)
    else:
        split = group.split if group else None
        backends = [_text_backend(checkpoint, settings, tokenizer_size, split)]
    if drafter:
        backends.append(_text_backend(drafter, replace(settings, adapter=None), tokenizer_size))
    models = [each.model for each in backends] + ([assistant.draft_model] if assistant else [])
    memory = Memory(models, settings.memory, group.sharers if group else 1)
    ops = choose_ops(backends[0].model, settings)
    if assistant:  # mlx-vlm has its own kernels for checking a draft, on layers of stock classes.
        ops.fuses = False
    if group:
        runner = lead(group, backends[0], ops, checkpoint, settings, memory)
    else:
        runner = Runner(backends[0], ops, settings.kv_bits)
    budget = memory.free // 4 if settings.cache_memory is None else settings.cache_memory

    if on_vlm:
        alone = Alone(backends[0].model, runner, assistant)
    drafting = None
    if drafter:
        small = Runner(backends[1], choose_ops(backends[1].model, settings))
        sizes = [each.state_bytes(4096) for each in (small, runner)]
        share = budget * sizes[0] // sum(sizes)
        budget -= share
        own = Tiers(small.new_state, MemoryTier(small.ops, share))
        drafting = Drafter(small, own, runner.width, settings.draft_block_size)

    identity = cache(
        partial(fingerprint, checkpoint, settings, f"{backends[0].name} {runner.layout}")
    )
    writer, anywhere = Writer(), runner.resumes_anywhere
    disk = None
    if settings.cache_dir:
        disk = DiskTier(settings.cache_dir, settings.cache_disk, identity, writer, anywhere)
    tiers = Tiers(runner.new_state, MemoryTier(runner.ops, budget), disk)
    reuse = Reuse(tiers, HostFiles(identity, writer, anywhere))
    yield Engine(runner, reuse, Drafts(runner, drafting), memory, alone)
    writer.close()
