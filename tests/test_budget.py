"""The budget's arithmetic for real models on real Macs. No weights or keys are ever allocated."""

import importlib
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.storage import Storage
from mlx_driver.backends.engine.budget import Budget
from mlx_driver.backends.engine.job import Generation, Job
from mlx_driver.backends.engine.scheduler import Scheduler
from mlx_driver.backends.engine.task import Task
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.model.footprint import Footprint
from mlx_driver.backends.prefix_cache.tree import PrefixTree
from mlx_driver.utils.errors import DriverError
from tests.random_models import CONFIG

GIB = 1 << 30
SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
LINEAR |= {"full_attention_interval": 4, "vocab_size": 248320}
MODELS = {
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (48, 2048, 32, 4, 128),
        {"num_experts": 128, "moe_intermediate_size": 768, "vocab_size": 151936},
    ),
    "Gemma 3 27B": (
        "gemma3_text",
        (62, 5376, 32, 16, 128),
        {"intermediate_size": 21504, "vocab_size": 262208}
        | {"sliding_window": 1024, "sliding_window_pattern": 6},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        (24, 2880, 64, 8, 64),
        {"num_local_experts": 32, "intermediate_size": 2880, "vocab_size": 201088}
        | {"sliding_window": 128},
    ),
    "Qwen3.5-35B-A3B": (
        "qwen3_next",
        (40, 2048, 16, 2, 256),
        LINEAR | {"linear_num_value_heads": 32, "num_experts": 256, "moe_intermediate_size": 512},
    ),
    "Qwen3.5-27B": (
        "qwen3_next",
        (64, 5120, 24, 4, 256),
        LINEAR | {"linear_num_value_heads": 48, "num_experts": 0, "intermediate_size": 17408},
    ),
}


class Counted(Storage):
    def resize(self, capacity):
        self.capacity = capacity

    copy = read = write = access = lambda *_: None


class Metal(Ops):
    def holds_scores(self, dim):
        return dim > 128


class Mac:
    """The engine's bookkeeping for a 4-bit model. Metal recommends two thirds of the memory."""

    def __init__(self, name, gibibytes):
        kind, sizes, changes = MODELS[name]
        config = CONFIG | {"model_type": kind} | dict(zip(SIZES, sizes, strict=True)) | changes
        module = importlib.import_module(f"mlx_lm.models.{kind}")
        model = module.Model(module.ModelArgs.from_dict(config))
        model.set_dtype(mx.bfloat16)
        nn.quantize(model)
        weights = sum(x.nbytes for _, x in tree_flatten(model.parameters()))
        limit, layout = gibibytes * GIB * 2 // 3, Layout(sizes[3], (sizes[4],) * 2, "bfloat16")
        caches = model.make_cache() if hasattr(model, "make_cache") else [None] * sizes[0]
        paged = [each for each in caches if type(each).__name__ != "ArraysCache"]
        size = (len(caches) - len(paged)) * config["linear_num_value_heads"] * 128 * 128 * 4
        self.saved = {"state": mx.zeros(size, mx.uint8)} if size else {}
        recurrent = SimpleNamespace(nbytes=size, caches=[], restore=lambda _: None)
        self.pool = pool = StatePool(
            [(layout, getattr(each, "max_size", None)) for each in paged],
            Counted,
            (lambda: recurrent) if size else None,
        )
        self.footprint = Footprint(model, Metal(), pool, recurrent if size else None, handles=True)
        self.free, self.tree = max(limit - weights, limit // 16), PrefixTree(pool)
        runner = SimpleNamespace(pool=pool, footprint=self.footprint, ops=Metal())
        memory = SimpleNamespace(is_scarce=lambda: False)
        self.budget = Budget(runner, self.tree, memory, self.free, None)
        self.scheduler = Scheduler(self.budget, 2048, 256, sizes[0], config["vocab_size"])
        self.most_taken = 0

    def task(self, keys):
        self.scheduler.add(task := Task(Job(list(keys), None, None, Generation(1)), np))
        return task

    def chat(self, keys, reply=200):
        """Prefill, then decode. Returns the tokens that were reused, and each chunk's size."""
        self.scheduler.admit(task := self.task(keys))
        state, budget, prompt = self.tree.find(task.keys[:-1]), self.budget, len(keys)
        marks, reused, chunks = [500, prompt - 9, prompt - 1, prompt + reply], state.length, []
        keys = np.concatenate([task.keys, np.zeros(reply, np.int64)])
        while (start := state.length) < len(keys):
            most = budget.chunk(2048, start) if start < prompt - 1 else 32
            chunks += [most] * (start < prompt - 1)
            stop = min(start + most, *(mark for mark in marks if mark > start))
            assert budget.make_room(state.needs(stop - start), force=True)
            taken = self.pool.allocated_bytes + self.tree.own_bytes + budget.outside
            self.most_taken = max(self.most_taken, taken)
            state.extend(stop - start)
            self.tree.store(keys[:stop], state, {stop: self.saved} if stop in marks else {})
            state.slide(stop)
        del state
        self.scheduler.remove(task)
        budget.trim()
        return reused, chunks


def text(seed, length):
    return np.random.default_rng(seed).integers(1, 1000, length)


@pytest.mark.parametrize(
    ("name", "gibibytes", "length"),
    [
        ("Qwen3-30B-A3B", 32, 50_000),
        ("Gemma 3 27B", 32, 64_000),
        ("gpt-oss-20b", 24, 64_000),
        ("Qwen3.5-35B-A3B", 32, 64_000),
        ("Qwen3.5-27B", 32, 64_000),
        ("Qwen3.5-27B", 24, 18_000),
    ],
)
def test_a_long_conversation_has_efficient_chunks_and_is_reused(name, gibibytes, length):
    mac, keys = Mac(name, gibibytes), text(0, length)
    for seed in range(1, 4):  # A driver that has been in use has a full cache.
        mac.chat(text(seed, length // 2))
    assert min(mac.chat(keys)[1]) >= 128
    # As a thinking model's template does, the next turn parts from the last just before its end.
    assert mac.chat([*keys[:-3], *text(9, 500)])[0] >= length - 9
    assert mac.most_taken <= mac.free


def test_checkpoints_take_their_room_from_the_pool():
    mac = Mac("Qwen3.5-27B", 32)
    mac.chat(text(0, 60_000))
    for seed in range(1, 20):
        mac.chat(text(seed, 600), reply=20)
    assert mac.most_taken <= mac.free


def test_only_a_prompt_whose_own_state_does_not_fit_is_refused():
    mac = Mac("Qwen3-30B-A3B", 32)
    most = mac.free // mac.pool.token_bytes
    assert mac.task(text(0, most - 40)).max_tokens == 1
    with pytest.raises(DriverError, match="MiB of model state"):
        mac.task(text(0, most + 1))
