"""Each CPU kernel against MLX's own operation, at awkward sizes and for each kind of processor."""

import dataclasses
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gated_delta, ssm

pytest.importorskip("llvmlite")

from mlx_driver.backends.device.cpu.kernels import (
    attention,
    jit,
    kv_write,
    pool,
    recurrent,
    routing,
    rowwise,
)
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.tensor import Tensor, adopt
from mlx_driver.backends.model.patches import for_cpu
from tests.cpu_layers import AARCH64, check, normal, on_other_processor, pair

pytestmark = pytest.mark.skipif(jit.host() is None, reason="this processor runs stock MLX")


@pytest.fixture(autouse=True)
def installed():
    mx.random.seed(0)
    for_cpu(nn.Linear(32, 4))


def test_ids_outside_the_embedding_give_zeros():
    layer, _ = pair(nn.Embedding(5, 40))
    ids = mx.array([5, -6, 2**31 - 1, 2**32 + 1], mx.int64)
    check(layer(ids), np.zeros((4, 40), np.float32))


def test_replaced_and_transposed_weights_are_followed():
    layer, _ = pair(nn.Linear(32, 8, bias=False))
    layer(normal(2, 32))
    layer.weight = normal(32, 8).T
    check(layer(normal(2, 32)), normal(2, 32) @ normal(32, 8))


def test_patch_convolution():
    layer, stock = pair(nn.Conv2d(3, 10, 4, stride=4))
    check(layer(normal(2, 13, 9, 3)), stock(normal(2, 13, 9, 3)))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("taps, length, bias", [(4, 4, False), (3, 700, True)])
def test_depthwise_convolution(dtype, taps, length, bias):
    layer = nn.Conv1d(48, 48, taps, groups=48, bias=bias)
    if bias:
        layer.bias = normal(48)
    layer.set_dtype(dtype)
    layer, stock = pair(layer)
    check(layer(normal(2, length, 48)), stock(normal(2, length, 48)))


@pytest.mark.parametrize("decays", [(2, 9, 6), (2, 9, 6, 32)], ids=["by head", "by key"])
@pytest.mark.parametrize("resumed", [False, True])
def test_gated_delta_scan(decays, resumed):
    q, k = normal(2, 2, 9, 3, 32) / 6
    rest = normal(2, 9, 6, 8), mx.sigmoid(normal(*decays)), mx.sigmoid(-normal(2, 9, 6))
    rest += (normal(2, 6, 8, 32) if resumed else None, None)
    got, expected = (gated_delta.gated_delta_ops(x, k, *rest) for x in (adopt(q), q))
    assert type(expected[0]) is mx.array
    for part in (0, 1):
        check(got[part], expected[part])


@pytest.mark.parametrize("resumed", [False, True])
def test_state_space_scan(resumed):
    x, (rates, skip, bias), (k, q) = normal(2, 9, 6, 8), normal(3, 6), normal(2, 2, 9, 3, 16)
    state = normal(2, 6, 8, 16) if resumed else None
    rest = rates, k, q, skip, normal(2, 9, 6), bias, state, (0.01, 2.0)
    got, expected = (ssm.ssm_update(each, *rest) for each in (adopt(x), x))
    np.testing.assert_allclose(got[0], expected[0], atol=1e-4)
    check(got[1], expected[1])


def test_a_layer_still_works_inside_a_compiled_function():
    layer, stock = pair(nn.Linear(32, 8))
    got = mx.compile(lambda x: layer(x))(normal(2, 32))
    np.testing.assert_allclose(got, stock(normal(2, 32)), atol=1e-6)


EXPRESSIONS = {
    "silu": lambda x: nn.silu(x * 30),
    "gelu": lambda x: nn.gelu(x * 3),
    "gelu_approx": lambda x: nn.gelu_approx(x * 9),
    "gelu_fast_approx": lambda x: nn.gelu_fast_approx(x),
    "sigmoid": lambda x: mx.sigmoid(x * 50),
    "arithmetic": lambda x: (1 + x * normal(70) - x / 3) * mx.array(0.5) + x,
    "reflected": lambda x: 2 / (3 - mx.tanh(x * 4)) - mx.exp(-x),
    "softplus": lambda x: nn.softplus(x * 40) + nn.relu2(x),
    "clip": lambda x: mx.multiply(mx.clip(x, -0.5, 1), mx.minimum(x, x[..., :1])),
    "softmax": lambda x: mx.softmax(x * 20, axis=-1),
    "sums": lambda x: x.sum(-2) + mx.sum(x[:, :, 0, :8], axis=-1, keepdims=True),
    "top_scores": lambda x: mx.take_along_axis(x, mx.argsort(-x, axis=-1)[..., :3], axis=-1),
    "bare_weights": lambda x: x @ normal(9, 70).T,
    "concatenate": lambda x: mx.concatenate([x[..., 9:], x * 2], axis=-1),
    "rms_norm": lambda x: mx.fast.rms_norm(x.swapaxes(1, 2), normal(70), 1e-5),
    "layer_norm": lambda x: mx.fast.layer_norm(x + 5, normal(70), normal(70), 1e-5),
    "bare_norm": lambda x: mx.fast.layer_norm(x[..., 3:9], None, None, 1e-5),
    "views": lambda x: x.transpose(0, 2, 1, 3).reshape(2, 5, -1)[1, None, -3:].squeeze(0),
    "transposed": lambda x: x.swapaxes(2, 3).flatten(1),
    "split": lambda x: mx.expand_dims(mx.split(x, [10, 30], axis=-1)[1], 1) * 2,
    "rope": lambda x: nn.RoPE(70, base=1e5)(x, offset=30000),
    "partial_rope": lambda x: nn.RoPE(36, True, scale=0.5)(x, offset=mx.array([3, 900])),
    "rope_periods": lambda x: mx.fast.rope(
        x, 6, traditional=False, base=None, scale=1.0, offset=9, freqs=mx.array([1, 7, mx.inf])
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression(name):
    x = normal(2, 3, 5, 70)
    mx.disable_compile()
    try:
        check(EXPRESSIONS[name](adopt(x)), EXPRESSIONS[name](x))
    finally:
        mx.enable_compile()


@pytest.mark.parametrize("width", [1, 16, 37])
def test_sorting_breaks_ties_as_mlx_does_and_survives_nans(width):
    x = mx.round(normal(5, width) * 2)
    assert mx.argpartition(adopt(x), kth=-1, axis=-1).tolist() == mx.argsort(x, axis=-1).tolist()
    order = mx.argsort(adopt(mx.where(x > 0, mx.nan, x)), axis=-1)
    assert np.array_equal(np.sort(np.array(order)), np.tile(np.arange(width), (5, 1)))


def test_a_tensors_own_fields_hide_nothing_of_mlx():
    assert not set(Tensor.__slots__) & set(dir(mx.array))


def test_an_update_in_place_reaches_aliases_but_not_views():
    results = []
    for x in (normal(2, 8), adopt(normal(2, 8)) + 0):
        alias, view = x, x.reshape(16)
        x *= 2
        doubled = alias + 1
        x[0] = 5
        x += 1
        results.append(np.concatenate([np.ravel(y * 3) for y in (alias, view, doubled)]))
    assert np.array_equal(*results)


@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize(
    "heads, key_heads, width, seen, key_dim, dim",
    [
        (1, 1, 1, 1, 64, 64),
        (6, 2, 1, 700, 64, 64),
        (4, 4, 300, 300, 22, 72),
        (5, 1, 7, 257, 64, 64),
    ],
)
def test_attention(mask, heads, key_heads, width, seen, key_dim, dim):
    q = normal(2, width, heads, key_dim).swapaxes(1, 2)
    k, v = normal(2, seen, key_heads, key_dim).swapaxes(1, 2) * 2, normal(2, key_heads, seen, dim)
    got, expected = (
        mx.fast.scaled_dot_product_attention(x, k, v, scale=0.2, mask=mask) for x in (adopt(q), q)
    )
    check(got, expected)


def test_callers_on_several_threads_get_their_own_results():
    layer, _ = pair(nn.Linear(256, 256))
    inputs = [adopt(normal(tokens, 256)) for tokens in range(1, 9)]
    expected = [layer(x).host for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: layer(x).host, inputs * 100))
    assert all(map(np.array_equal, results, expected * 100))


def test_idle_workers_sleep():
    pair(nn.Linear(256, 256))[0](normal(64, 256))
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


@pytest.mark.parametrize("rounded", [False, True])
def test_kernels_compile_for_aarch64(rounded):
    arm = dataclasses.replace(AARCH64, features="+neon" + ",+bf16" * rounded)
    jit.llvm.initialize_all_targets()
    jit.llvm.initialize_all_asmprinters()
    half, packed = Format("float16", 16), Format("bfloat16", 4, 64)
    for kernel, variant in [
        (pool.work, ()),
        (pool.dispatch, ()),
        (attention.attend, (attention.Heads(half, packed, 64, 64, True, rounded),)),
        (kv_write.write, (half, packed, 64, 64)),
        (recurrent.scan, (32, True, False)),
        (recurrent.convolve, ("bfloat16", 4)),
        (routing.argsort, ()),
        (routing.softmax, ()),
        (rowwise.rotate, (64, 64, False)),
        (rowwise.elementwise, ("gelu", "number")),
    ]:
        made = jit.assemble(kernel.code(arm, variant), "kernel")
        assert made[18] == 183  # ELF's number for this machine.


@pytest.mark.parametrize("lanes, registers", [(8, 16), (4, 32)], ids=["avx2", "neon-shaped"])
def test_kernels_for_narrower_vectors(lanes, registers):
    chosen = "expression or sorting or attention or scan or depthwise or any_bit"
    files = [__file__, __file__.replace("kernels.py", "models.py")]
    on_other_processor(lanes, registers, (), chosen, *files)


def test_the_kernel_cache_is_reused_repaired_and_optional(tmp_path):
    script = (
        "import mlx.core as mx; from mlx_driver.backends.device.cpu.tensor import adopt; "
        "print((adopt(mx.ones(3)) + 2).tolist())"
    )

    def run(home):
        environment = os.environ | {"XDG_CACHE_HOME": str(home)}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment)
        assert output == b"[3.0, 3.0, 3.0]\n"
        return {path: path.stat().st_ino for path in home.glob("*/kernels/*")}

    first = run(tmp_path)
    damaged = next(iter(first))
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:100] + bytes(len(whole) - 100))
    second = run(tmp_path)
    assert [path for path in first if first[path] != second[path]] == [damaged]
    assert damaged.read_bytes() == whole
    assert not run(damaged)  # A file, where no folder can be made.
