"""The Metal and CUDA kernels: on a GPU where there is one, and otherwise emulated on the CPU."""

import ctypes
import importlib.util
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta as stock_gated_delta

from mlx_driver.backends.device.gpu import attention, gated_delta, rope, trials
from mlx_driver.backends.device.gpu.dialect import CUDA, METAL
from mlx_driver.backends.device.gpu.ops import GpuOps, native_dialect
from mlx_driver.backends.device.layout import BLOCK, Layout, blocks_for
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.storage import Row, first_seen
from mlx_driver.backends.engine.job import Sampling
from mlx_driver.backends.engine.sampling import Draw, Sampler
from mlx_driver.backends.engine.warm_up import warm_up
from mlx_driver.backends.model import kernel_trial
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from tests import emulated_gpu
from tests.random_models import TOKENS, build, error, stock_logits

ON_GPU = mx.default_device() == mx.gpu
pytestmark = pytest.mark.usefixtures("no_compiler")


def runnable(dialect):
    if ON_GPU:
        return native_dialect()
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("needs a GPU, or Linux and a C++ compiler")
    return dialect._replace(build=emulated_gpu.build)


@pytest.fixture(autouse=True)
def no_remembered_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def normal(*shape, dtype=mx.float32, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


# Query heads, the layout, a window, sinks, and each row's start and query length.
CASES = {
    "llama": (6, Layout(2, (128, 128), "bfloat16"), None, False, [(70, 1), (0, 3), (31, 2)]),
    "gpt-oss": (8, Layout(1, (64, 64), "bfloat16"), 40, True, [(100, 2), (5, 1)]),
    "gemma": (2, Layout(1, (256, 256), "float16"), 24, False, [(64, 1)]),
    "odd heads": (7, Layout(1, (80, 48), "float32"), None, False, [(33, 1)]),
    "long": (2, Layout(2, (64, 64), "float32"), None, True, [(600, 1), (1, 1)]),
    "8 bits": (2, Layout(1, (96, 96), "bfloat16", 8), None, False, [(40, 2)]),
    "4 bits": (2, Layout(2, (64, 16), "float16", 4), None, False, [(40, 1)]),
}


def attended(dialect, case):
    """The kernel's result over scattered blocks, and plain attention's on the same numbers."""
    heads, layout, window, sunk, spans = CASES[case]
    dtype, ops = getattr(mx, layout.dtype), GpuOps(dialect)
    ops.paged.alone = ops.paged.batched = True
    (storage := ops.storage([layout])).resize(40)
    # What a request that failed may have left in slots that are now free.
    storage.arrays[0] = [x if x.dtype == mx.uint32 else x + np.nan for x in storage.arrays[0]]
    places = iter(np.random.default_rng(0).permutation(40).tolist())
    sinks = normal(heads, dtype=dtype, seed=9) if sunk else None
    rows, queries, expected = [], [], []
    for seed, (start, count) in enumerate(spans):
        stop, first = start + count, first_seen(start, window)
        own = np.array([next(places) for _ in range(blocks_for(stop))], np.int32)
        k, v = (
            normal(1, layout.heads, stop, n, dtype=dtype, seed=n + i + seed)
            for i, n in enumerate(layout.dims)
        )
        storage.access([Row(own, 0, 0, stop)]).write(0, k, v)
        rows.append(Row(own[first // BLOCK :], first, start, stop))
        queries.append(q := 2 * normal(1, heads, count, layout.dims[0], dtype=dtype, seed=seed + 5))
        at, keys = mx.arange(start, stop)[:, None], mx.arange(stop)
        wide = (x.astype(mx.float32) for x in (q, *layout.unpack(layout.pack(k, v))))
        mask = (keys <= at) & (keys > at - (window or stop))
        wide_sinks = None if sinks is None else sinks.astype(mx.float32)
        expected.append(
            mx.fast.scaled_dot_product_attention(*wide, scale=0.1, mask=mask, sinks=wide_sinks)
        )
    packed = mx.concatenate([*queries, queries[-1][:, :, -1:]], axis=2).swapaxes(0, 2)
    result = storage.access(rows, padding=1).attend(0, packed, 0.1, window, sinks)
    return result[:-1].swapaxes(0, 2), mx.concatenate(expected, axis=2)


@pytest.mark.parametrize(
    ("dialect", "case"),
    [*((METAL, case) for case in CASES), (CUDA, "gpt-oss"), (CUDA, "long")],
    ids=lambda x: getattr(x, "name", x),
)
def test_attention_over_block_tables_equals_plain_attention(dialect, case):
    result, expected = attended(runnable(dialect), case)
    bound = 1e-3 if result.dtype == mx.float32 and not ON_GPU else 0.1
    assert error(np.array(result.astype(mx.float32)), np.array(expected)) < bound


def scan_arrays(channelwise, dtype=mx.float32):
    q, k = (normal(2, 5, 2, 64, dtype=dtype, seed=seed) / 8 for seed in (0, 1))
    decay = mx.sigmoid(normal(2, 5, 4, *[64] * channelwise, seed=3))
    rate = mx.sigmoid(normal(2, 5, 4, dtype=dtype, seed=4))
    return q, k, normal(2, 5, 4, 16, dtype=dtype, seed=2), decay, rate, normal(2, 4, 16, 64, seed=5)


@pytest.mark.parametrize("channelwise", [False, True])
def test_the_gated_delta_kernel_equals_mlx_lm(channelwise):
    arrays = scan_arrays(channelwise)
    results = gated_delta.scan(runnable(CUDA), *arrays), stock_gated_delta.gated_delta_ops(*arrays)
    for ours, theirs in zip(*results, strict=True):
        assert error(np.array(ours), np.array(theirs)) < 1e-3


def test_a_scan_that_is_wrong_or_masked_is_left_to_mlx_lm(monkeypatch):
    stock, arrays = stock_gated_delta.gated_delta_ops, scan_arrays(False)
    monkeypatch.setattr(gated_delta, "SCAN", gated_delta.SCAN.replace("*= fade[i]", "*= 1.0f"))
    scan = gated_delta.replacing(stock, runnable(METAL), verdicts := trials.Verdicts())
    for given in (arrays, (*arrays, mx.array([[True] * 5, [False] * 5]))):
        assert mx.array_equal(scan(*given)[1], stock(*given)[1])
    assert "does not match" in verdicts.failures[gated_delta.SHORTCUT]


def tried(monkeypatch, name, faster, dialect=METAL):
    """A runner after the trials, in which the kernel took `faster` times less."""
    monkeypatch.setattr(kernel_trial, "LONG", 130)
    monkeypatch.setattr(kernel_trial, "BATCH", 2)
    monkeypatch.setattr(kernel_trial, "STEPS", 1)
    ops = GpuOps(runnable(dialect))

    def seconds(work):
        mx.eval(work())
        return 1 / faster if ops.paged.alone else 1

    monkeypatch.setattr(trials, "seconds", seconds)
    model = build(name, num_hidden_layers=2, head_dim=32)
    warm_up(runner := Runner(TextBackend(model), ops), name, 1 << 30, lambda *_: None)
    return runner


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_next"])
def test_a_kernel_that_matches_and_wins_serves_a_model(monkeypatch, name):
    runner = tried(monkeypatch, name, faster=2)
    assert runner.ops.attention.endswith(" kernel"), runner.ops.verdicts.failures
    expected = stock_logits(build(name, num_hidden_layers=2, head_dim=32))
    long, short = runner.new_state(), runner.new_state()
    runner.forward([Feed(short, TOKENS[:2], 0)])
    for counts in ((33, 1), (1, 3), (1, 1)):  # A long prompt goes to MLX's own attention.
        feeds = [
            Feed(s, TOKENS[s.length : s.length + n], 1)
            for s, n in zip((long, short), counts, strict=True)
        ]
        for feed, logits in zip(feeds, runner.forward(feeds), strict=True):
            assert error(np.array(logits), expected[feed.state.length - 1][None]) < 1e-2


def test_a_slower_kernel_is_not_used_and_the_verdict_is_remembered(monkeypatch, capsys):
    for faster in (0.5, 2):
        runner = tried(monkeypatch, "llama", faster)
        assert runner.ops.attention == "portable"
        assert capsys.readouterr().err.count("2.00 times as long as on the portable path") == 2


@pytest.mark.parametrize(
    "fault", [("start + r < end ? EXP", "start + r <= end ? EXP"), ("RUN = 4;", "RUN")]
)
def test_a_kernel_that_is_wrong_or_does_not_compile_is_not_used(monkeypatch, capfd, fault):
    monkeypatch.setattr(attention, "ATTEND", attention.ATTEND.replace(*fault))
    runner = tried(monkeypatch, "llama", faster=2)
    assert (runner.ops.attention, runner.probe.verdicts["attention kernel"]) == ("portable", False)
    assert capfd.readouterr().err.count("mlx-driver: not using attention kernel") == 1


def test_rope_is_cut_into_launches_that_cuda_accepts():
    def stock(x, dims, **options):
        sizes.append(len(x) * -(-x.shape[1] // 4))
        return mx.fast.rope(x, dims, **options)

    options = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": mx.arange(191)}
    for dims, most in ((16, 127), (32, 382)):
        sizes, x = [], normal(191, 8, 1, 32)
        result = rope.in_launchable_batches(stock)(x, dims, **options)
        assert most - 2 <= max(sizes) <= most
        assert mx.array_equal(
            result[-9:], mx.fast.rope(x[-9:], dims, **options | {"offset": mx.arange(182, 191)})
        )


def test_the_compiled_sampler_draws_what_the_plain_one_does():
    mx.enable_compile()
    logits, each = (
        3 * normal(3, 1000),
        [Sampling(), Sampling(1.0, seed=1), Sampling(0.7, 0.8, 30, seed=2)],
    )
    compiled, plain = Sampler(GpuOps(METAL)), Sampler(Ops())
    for count in (1, 3):
        for position in range(10):
            draws = [Draw(row, each[row], 0, position) for row in range(count)]
            assert compiled(logits, draws).tokens.tolist() == plain(logits, draws).tokens.tolist()


CUDA_TYPES = emulated_gpu.TYPES | {mx.float16: "__half", mx.bfloat16: "__nv_bfloat16"}
CUDA_TYPES |= {mx.int32: "int", mx.uint32: "unsigned"}


def nvrtc(source):
    """The compiler's complaints. The source is framed as `mx.fast.cuda_kernel` frames it."""
    spec = importlib.util.find_spec("nvidia")
    folders = [Path(path) / "cu13" for path in (spec.submodule_search_locations if spec else ())]
    root = next((path for path in folders if (path / "lib/libnvrtc.so.13").exists()), None)
    if root is None:
        pytest.skip("needs NVRTC, which is for Linux")
    ctypes.CDLL(str(next(root.glob("lib/libnvrtc-builtins.so.*"))))
    library, program, size = (
        ctypes.CDLL(str(root / "lib/libnvrtc.so.13")),
        ctypes.c_void_p(),
        ctypes.c_size_t(),
    )
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    options = [b"--device-as-default-execution-space", b"--gpu-architecture=sm_90a", b"-w"]
    options.append(f"--include-path={root}/include".encode())
    failed = library.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    library.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    return log.value.decode() or "failed" if failed else ""


def compiling_only(complaints):
    def build(name, input_names, output_names, source, header):
        def call(inputs, template, output_shapes, output_dtypes, **_):
            declared = []
            for each, x in zip(input_names, inputs, strict=True):
                declared.append(f"const {CUDA_TYPES[x.dtype]}* {each}")
                declared += [f"const __grid_constant__ Shape {each}_shape"] * (
                    f"{each}_shape" in source
                )
            declared += [
                f"{CUDA_TYPES[t]}* {n}" for n, t in zip(output_names, output_dtypes, strict=True)
            ]
            complaints.append(
                nvrtc(
                    "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
                    "struct Shape { int n[10]; int operator[](int i) const { return n[i]; } };\n"
                    f"{header}__global__ void {name}({', '.join(declared)}) {{\n"
                    f"{emulated_gpu.constants(template, CUDA_TYPES)}{source}\n}}"
                )
            )
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return call

    return CUDA._replace(build=build)


def test_nvrtc_compiles_every_cuda_kernel():
    dialect = compiling_only(complaints := [])
    for case in ("llama", "gpt-oss", "gemma", "long", "8 bits"):
        attended(dialect, case)
    gated_delta.scan(dialect, *scan_arrays(False, mx.bfloat16))
    assert len(complaints) >= 7
    assert not any(complaints), max(complaints, key=len)
    assert "undefined" in nvrtc("__global__ void broken() { missing = 1; }")
