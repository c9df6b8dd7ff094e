"""Projections that run as one product, against the same model on stock MLX."""

import io
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from tests.random_models import TOKENS, build, error, stock_logits

pytestmark = pytest.mark.usefixtures("no_compiler")


def last_step(model):
    """The logits of a step of one token, and how many products it took."""
    runner = Runner(TextBackend(model), Ops())
    runner.forward([Feed(state := runner.new_state(), TOKENS[:-1], 0)])
    with mock.patch.object(mx, "async_eval"):
        logits = runner.forward([Feed(state, TOKENS[-1:], 1)]).array
    mx.export_to_dot(graph := io.StringIO(), logits)
    return np.array(logits), graph.getvalue().count('QuantizedMatmul"')


@pytest.mark.parametrize(
    "name, changes", [("llama", {}), ("qwen2", {}), ("llama", {"mlp_bias": True})]
)
def test_a_step_takes_four_products_a_layer_and_gives_the_same_logits(name, changes):
    logits, products = last_step(build(name, "4bit", widened=True, **changes))
    assert products == 4 * 4 + 1
    assert error(logits, stock_logits(build(name, "4bit", widened=True, **changes))[-1:]) < 1e-4


def test_the_weights_take_no_more_memory():
    model = build("llama", intermediate_size=4096)
    before = mx.get_active_memory()
    runner = Runner(TextBackend(model), Ops())
    mx.synchronize()
    assert mx.get_active_memory() - before - runner.pool.allocated_bytes < 64 * 4096 * 4


def test_layers_of_different_precision_stay_apart():
    models = [build("llama", "4bit", widened=True) for _ in range(2)]
    for model in models:
        mx.random.seed(1)
        model.layers[0].mlp.up_proj = type(model.lm_head)(64, 128, False, 32, 8)
    logits, products = last_step(models[0])
    assert products == 4 * 4 + 2
    assert error(logits, stock_logits(models[1])[-1:]) < 1e-4


@pytest.mark.parametrize("in_place", [False, True])
def test_layers_with_different_inputs_are_each_computed_once(monkeypatch, in_place):
    def halving(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(gate * self.up_proj(x.__imul__(0.5) if in_place else x * 0.5))

    models = [build("llama", "4bit", widened=True) for _ in range(2)]
    monkeypatch.setattr(type(models[0].layers[0].mlp), "__call__", halving)
    logits, products = last_step(models[0])
    assert products == (7 if in_place else 5) * 4 + 1
    assert error(logits, stock_logits(models[1])[-1:]) < 1e-4
