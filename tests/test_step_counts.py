"""What a step on the portable path asks of MLX, counted so that no clock is needed."""

import io
import random
import re
from collections import Counter
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache

from mlx_driver.backends.device import attention
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from tests.random_models import build, error, stock_logits

LAYERS = 12
# These change only how an array's memory is described.
VIEWS = {"Transpose", "Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Broadcast"}


def primitives(*arrays):
    mx.export_to_dot(graph := io.StringIO(), *arrays)
    return Counter(re.findall(r'label ="(\w+)", shape=rectangle', graph.getvalue()))


def work(counts):
    return sum(count for name, count in counts.items() if name not in VIEWS)


def started(runner, lengths):
    states = [runner.new_state() for _ in lengths]
    for state, length in zip(states, lengths, strict=True):
        runner.forward([Feed(state, [1] * length, 0)])
    return states


def step(runner, states, lengths=None):
    feeds = [Feed(state, [2] * n, n) for state, n in zip(states, lengths or [1] * 99, strict=False)]
    with mock.patch.object(mx, "async_eval"):
        logits = runner.forward(feeds).array
    counts = primitives(logits)
    mx.eval(logits)
    return counts


def runner_for(name, **changes):
    runner = Runner(TextBackend(build(name, num_hidden_layers=LAYERS, **changes)), Ops())
    runner.probe.compiles()
    return runner


def stock_step(batch):
    model = build("llama", num_hidden_layers=LAYERS)
    cache = (
        [BatchKVCache([0] * batch) for _ in range(LAYERS)]
        if batch > 1
        else make_prompt_cache(model)
    )
    mx.eval(model(mx.ones((batch, 20), mx.int32), cache=cache), [each.state for each in cache])
    return primitives(model(mx.array([[2]] * batch), cache=cache))


def fuse_as_a_gpu_does(monkeypatch):
    """On a CPU each of these is a dozen primitives, which would hide what the driver adds."""
    routed = mx.fast.scaled_dot_product_attention

    def one(x, *arguments, **options):
        others = [each for each in (*arguments, *options.values()) if isinstance(each, mx.array)]
        return mx.depends([x], others)[0]

    def attend(q, k, v, **options):
        return (one if isinstance(k, mx.array) else routed)(q, k, v, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(mx.fast, "rms_norm", one)
    monkeypatch.setattr(mx.fast, "rope", one)


def test_a_batch_of_32_takes_little_more_than_mlx_lm_and_no_more_than_a_batch_of_4(monkeypatch):
    runner = runner_for("llama")
    fuse_as_a_gpu_does(monkeypatch)
    few, many = (step(runner, started(runner, range(20, 20 + size))) for size in (4, 32))
    assert sum(many.values()) <= 1.3 * sum(stock_step(32).values())
    assert many == few
    assert many["ScatterAxis"] == 2 * LAYERS


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text", "qwen3_next"])
def test_other_kinds_of_model_cost_no_more_as_the_batch_grows(name):
    runner, counts = runner_for(name), []
    for size in (4, 16):
        step(runner, states := started(runner, range(20, 20 + size)))
        counts.append(work(step(runner, states)))
    assert counts[1] <= counts[0]


def test_drafts_and_single_tokens_share_each_write_and_attention():
    runner = runner_for("llama")
    counts = step(runner, started(runner, [20, 30, 40, 50]), [1, 5, 1, 3])
    assert counts["ScatterAxis"] == 2 * LAYERS
    assert counts["Softmax"] + counts["ScaledDotProductAttention"] == LAYERS


def test_one_sequence_does_no_more_than_mlx_lm_even_as_a_second_branch():
    runner, stock = runner_for("llama"), stock_step(1)
    (first,) = started(runner, [100])
    second = first.fork()
    for state in (first, second):
        runner.forward([Feed(state, [3] * 40, 0)])
        ours = step(runner, [state])
        assert (ours["Gather"], ours["SliceUpdate"]) == (stock["Gather"], stock["SliceUpdate"])
        assert work(ours) <= work(stock)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_step_allocates_nothing_the_size_of_the_pool(batch):
    runner = runner_for("llama")
    (group,) = runner.pool.groups
    group.resize(1024)
    feeds = [Feed(state, [2], 1) for state in started(runner, [30] * batch)]
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    for _ in range(12):  # Past the end of a block, and until the step is compiled.
        mx.eval(runner.forward(feeds).array)
        mx.synchronize()
    assert mx.get_peak_memory() - before < group.storage.arrays[0][0].nbytes / 2


def test_a_step_that_recurs_runs_none_of_the_models_python(monkeypatch):
    model = build("qwen3_next")
    runner = Runner(TextBackend(model), Ops())
    feeds = [Feed(state, [2], 1) for state in started(runner, [130, 133, 131])]
    for _ in range(4):
        runner.forward(feeds)
    monkeypatch.setattr(type(model), "__call__", None)
    assert len(runner.forward(feeds).array) == 3


@pytest.mark.usefixtures("no_compiler")
def test_an_agent_run_uses_a_bounded_set_of_shapes_where_new_ones_are_dear(monkeypatch):
    """Single tokens of one sequence read a slice, which cuDNN does not plan by length."""
    (ops := Ops()).fixed_shapes = True
    runner = Runner(TextBackend(build("llama", num_hidden_layers=1, hidden_size=16)), ops)
    runner.probe.batches()
    rng, attend = random.Random(0), mx.fast.scaled_dot_product_attention
    shapes, tokens = set(), set()

    def noting(q, k, v, **options):
        if isinstance(k, mx.array):
            shapes.add((q.shape, k.shape))
        else:
            tokens.add(q.shape)
        return attend(q, k, v, **options)

    (state,) = started(runner, [1030])
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noting)
    for _ in range(25):
        for count in (rng.randint(30, 150), rng.randint(2, 12), rng.randint(2, 12)):
            mx.eval(runner.forward([Feed(state, [1] * count, 1)]).array)
    assert state.length > 3000
    assert len(shapes) <= 8
    assert len(tokens) <= 20


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_attention_that_mlx_does_not_fuse_holds_few_scores_at_once(monkeypatch, name, fixed_shapes):
    (ops := Ops()).fixed_shapes = fixed_shapes
    model, tokens = build(name, num_hidden_layers=2), [3 + at % 90 for at in range(150)]
    expected, runner = stock_logits(model, tokens), Runner(TextBackend(model), ops)
    monkeypatch.setattr(attention, "holds_scores", lambda dim: True)
    monkeypatch.setattr(attention, "MOST_SCORES", most := 1024 * 9 if fixed_shapes else 999)
    attend, sizes, state = mx.fast.scaled_dot_product_attention, [], runner.new_state()

    def noting(q, k, v, **options):
        sizes.extend([q.shape[1] * q.shape[2] * k.shape[2]] if isinstance(k, mx.array) else [])
        return attend(q, k, v, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noting)
    for part in (slice(0, 80), slice(80, 150)):
        logits = runner.forward([Feed(state, tokens[part], len(tokens[part]))])[0]
        assert error(np.array(logits), expected[part]) < 1e-3
    assert max(sizes) <= most


def test_no_slice_of_the_pool_looks_like_mlx_lms_cache_to_cuda():
    """MLX would decode from slot 0 of an array with a multiple of 256 slots, whatever the slice."""
    (group,) = runner_for("llama").pool.groups
    for capacity in (8, 64, 1000):
        group.resize(capacity)
        assert all(x.shape[2] % 256 for layer in group.storage.arrays for x in layer)
