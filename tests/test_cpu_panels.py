"""The product on transposed weights, which encoders use, equals MLX's."""

import dataclasses

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

pytest.importorskip("llvmlite")

from mlx_driver.backends.device.cpu.kernels import jit, panels
from mlx_driver.backends.device.cpu.transposed import transpose_layers
from tests.cpu_layers import AARCH64, check, normal, on_other_processor, pair


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 2e-5), (mx.bfloat16, 1e-2)])
def test_any_count_of_tokens_gives_each_its_own_product(dtype, tolerance):
    model = nn.Module()
    model.layer = nn.Linear(96, 192)
    model.set_dtype(dtype)
    model, stock = pair(model)
    transpose_layers(model)
    assert "panels" in model.layer or dtype == mx.bfloat16
    x = normal(300, 96)
    check(whole := model.layer(x), np.array(stock.layer(x)), tolerance)
    for count in (1, 5, 7, 20, 133):
        assert np.array_equal(model.layer(x[:count]).host, whole.host[:count])


def test_with_avx2():
    on_other_processor(8, 16, (), "any_count", __file__)


@pytest.mark.parametrize("rounded", [False, True])
def test_it_compiles_for_aarch64(rounded):
    jit.llvm.initialize_all_targets()
    jit.llvm.initialize_all_asmprinters()
    arm = dataclasses.replace(AARCH64, features="+neon,+bf16")
    assert jit.assemble(panels.multiply.code(arm, (rounded, 1)), "kernel")[18] == 183
