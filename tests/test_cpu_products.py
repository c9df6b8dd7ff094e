"""The matrix kernels against MLX in float32, for each format of weights and kind of processor."""

import ctypes
import dataclasses
import mmap

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

pytest.importorskip("llvmlite")

from mlx_driver.backends.device.cpu.kernels import float_product, integer_product, jit, pool
from mlx_driver.backends.device.cpu.kernels.formats import Format
from mlx_driver.backends.device.cpu.kernels.matmul import Matrix
from mlx_driver.backends.device.cpu.tensor import Tensor, address
from tests.cpu_layers import AARCH64, check, normal, on_other_processor, pair

pytestmark = pytest.mark.skipif(jit.host() is None, reason="this processor runs stock MLX")

# The error of a product beside its spread, by the type that MLX would round activations to.
ROUNDING = {"float32": 2e-6, "float16": 1e-4, "bfloat16": 7e-3}
BYTES = "bfloat16", (64, 4)
FORMATS = [
    ("float32", None),
    ("bfloat16", None),
    ("float16", None),
    BYTES,
    ("float32", (64, 4)),
    ("float16", (32, 4)),
    ("bfloat16", (32, 2)),
    ("bfloat16", (64, 3)),
    ("float16", (64, 5)),
    ("bfloat16", (64, 6)),
    ("bfloat16", (128, 8)),
    ("bfloat16", (32, 4, "mxfp4")),
    ("float32", (32, 4, "mxfp4")),
    ("bfloat16", (32, 8, "mxfp8")),
    ("bfloat16", (16, 4, "nvfp4")),
]


def name_of(form):
    return "-".join(map(str, [form[0], *(form[1] or ["plain"])]))


def made(layer, dtype, quantization):
    mx.random.seed(0)
    layer.weight = normal(*layer.weight.shape) / layer.weight.shape[-1] ** 0.5
    layer.set_dtype(getattr(mx, dtype))
    return pair(layer.to_quantized(*quantization) if quantization else layer)


def assert_close(got, expected, dtype):
    assert type(got) is Tensor
    errors = got.host - (expected := np.array(expected))
    assert np.sqrt(np.mean(errors**2)) < ROUNDING[dtype] * np.std(expected)
    assert np.abs(errors).max() < 7 * ROUNDING[dtype] * np.std(expected)


def assert_right_in_any_company(layer, stock, x, dtype):
    whole = layer(x)
    assert_close(whole, stock(x), dtype)
    for tokens in range(1, 21):
        assert np.array_equal(layer(x[-tokens:]), whole[-tokens:])


@pytest.mark.parametrize("form", FORMATS, ids=name_of)
def test_each_format(form):
    depth = 2176 if form[1] in (None, (128, 8)) else 1088  # Several blocks, and a ragged last one.
    layer, stock = made(nn.Linear(depth, 70), *form)
    assert_right_in_any_company(layer, stock, normal(23, depth), form[0])


def test_a_few_quantised_rows_beside_many():
    for rows in (64, 5):
        layer, stock = made(nn.Linear(128, rows), *BYTES)
        assert_close(layer(normal(3, 128)), stock(normal(3, 128)), "bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("depth, rows", [(32, 1), (45, 7), (588, 130), (384, 64)])
def test_awkward_shapes(dtype, depth, rows):
    layer, stock = made(nn.Linear(depth, rows), dtype, None)
    assert_right_in_any_company(layer, stock, normal(270, depth), dtype)


@pytest.mark.parametrize("form", [FORMATS[i] for i in (3, 5, 7, 10, 11, 13, 14)], ids=name_of)
def test_an_embedding_is_decoded_exactly(form):
    layer, stock = made(nn.Embedding(37, 896), *form)
    ids = mx.array([[0, 36, 5, -1]])
    check(layer(ids), stock(ids).astype(mx.float32), 1e-7)


def test_a_large_activation_costs_its_neighbours_no_precision():
    layer = nn.Linear(512, 64)
    layer.weight, x = normal(64, 512), normal(9, 512)
    x[:, 5::67] *= 300
    layer.set_dtype(mx.bfloat16)
    layer, stock = pair(layer.to_quantized(64, 4))
    assert np.std(layer(x).host - np.array(stock(x))) < ROUNDING["bfloat16"] * 512**0.5


def test_zeros_give_the_bias_and_a_nan_stays_with_its_token():
    layer, stock = made(nn.Linear(512, 64), *BYTES)
    x = mx.zeros((3, 512))
    x[1, 70] = mx.nan
    got = layer(x).host
    assert np.isnan(got[1]).all()
    assert np.array_equal(got[::2], np.array([stock.bias] * 2))


def test_more_tokens_than_the_workspace_holds():
    layer, stock = pair(nn.Linear(8192, 4))
    x = normal(pool.WORKSPACE // 4 // 8192 + 3, 8192)
    check(layer(x), stock(x))


@pytest.mark.parametrize("form", [FORMATS[i] for i in (0, 1, 3, 11)], ids=name_of)
def test_experts_take_the_tokens_sent_to_them(form):
    layer = SwitchLinear(192, 70, 5)
    layer.bias = normal(5, 70)
    layer, stock = made(layer, *form)
    # One expert gets more tokens than a task holds, and one gets none.
    chosen = mx.array(np.random.default_rng(0).choice(5, (200, 2), p=[0.8, 0.1, 0, 0.09, 0.01]))
    x = normal(200, 1, 1, 192)
    whole = layer(x, chosen)
    assert_close(whole, stock(x, chosen), form[0])
    for tokens in (1, 2, 30):
        assert np.array_equal(layer(x[:tokens], chosen[:tokens]), whole[:tokens])
    with pytest.raises(IndexError):
        layer(x, chosen + 1)


def at_the_end_of_memory(array):
    """A copy, right before a page that cannot be read."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    memory[size - array.nbytes : size] = bytes(memoryview(array))
    guard = ctypes.c_void_p(address(memory) + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    return np.frombuffer(memory, np.uint8, array.nbytes, size - array.nbytes)


@pytest.mark.parametrize("form", [FORMATS[i] for i in (1, 3, 7, 11)], ids=name_of)
@pytest.mark.parametrize("tokens", [1, 20])
def test_nothing_is_touched_past_an_arrays_end(form, tokens):
    depth = 576 if form[1] else 45
    layer, _ = made(nn.Linear(depth, 70), *form)
    expected, matrix = layer(x := normal(tokens, depth)).host, layer._cpu.matrix
    arrays = [layer.get(name) for name in ("weight", "scales", "biases")]
    arrays += [layer.bias.astype(mx.float32), x, mx.zeros((tokens, 70))]
    copies = [at_the_end_of_memory(mx.zeros(1) if x is None else x) for x in arrays]
    *operands, source, out = map(address, copies)
    pool.run(Matrix(*matrix[:3], *operands).times(source, depth * 4, out, tokens))
    assert copies[-1].tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "lanes, registers, features",
    [(8, 16, ()), (8, 16, ("avxvnni",)), (16, 32, ()), (4, 32, ())],
    ids=["avx2", "avx-vnni", "early-avx512", "neon-shaped"],
)
def test_other_processors(lanes, registers, features):
    chosen = "each_format and (64-4 or 128-8)"
    if lanes < 16 and not features:
        chosen = "each_format and (bfloat16-plain or 64-4 or 64-3 or fp4)"
    on_other_processor(lanes, registers, features, chosen, __file__)


@pytest.mark.parametrize("features", ["+neon", "+neon,+dotprod,+bf16"])
def test_products_compile_for_aarch64(features):
    jit.llvm.initialize_all_targets()
    jit.llvm.initialize_all_asmprinters()
    arm = dataclasses.replace(AARCH64, features=features)
    plain, packed = Format("bfloat16", 16), Format("bfloat16", 4, 32, "mxfp4")
    kernels = [(float_product.multiply_few, (plain, 4, True)), (float_product.pack, (plain,))]
    if integer_product.suits(arm, packed):
        kernels += [
            (integer_product.multiply, (packed, 1, False)),
            (integer_product.pack, (packed,)),
        ]
    else:
        kernels += [(float_product.multiply_many, (packed, False))]
    assert len(kernels) == (4 if "dotprod" in features else 3)
    for kernel, variant in kernels:
        assert jit.assemble(kernel.code(arm, variant), "kernel")[18] == 183  # ELF's machine.
