"""Accelerated models of many architectures, against the same models on stock MLX."""

from itertools import pairwise, product

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.tuner.lora import LoRALinear
from mlx_vlm.utils import load_model as load_vlm

from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.mlx_vlm import VisionBackend
from mlx_driver.backends.model.patches import for_cpu
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.model.vision.memo import Memos
from tests import random_models, tiny_vision
from tests.random_models import TOKENS, error, stock_logits
from tests.test_architectures import FAMILIES, SMALL

attending = pytest.importorskip("mlx_driver.backends.device.cpu.attending")
pytestmark = pytest.mark.usefixtures("no_compiler")

SCANS = {"mamba_d_state": 16, "ssm_state_size": 16}  # A state's rows must fill whole vectors.
CHANGES = {
    **{name: SMALL | FAMILIES[name] | SCANS for name in ("granitemoehybrid", "nemotron_h", "lfm2")},
    "qwen3_5": FAMILIES["qwen3_5"],
    "gemma4_text": FAMILIES["gemma4_text"]
    | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 32},
    "glm4_moe": {"use_qk_norm": True},
}
RECORDED = [
    *("llama", "qwen3", "gemma3_text", "phi3", "cohere2", "starcoder2", "gpt_neox", "internlm2"),
    *("mixtral", "qwen3_moe", "gpt_oss", "qwen3_next", "mamba2", *CHANGES),
]
OTHERS = ["gpt2", "gemma2", "mamba", "deepseek_v3"]


def build(name, *arguments, **changes):
    return random_models.build(name, *arguments, **CHANGES.get(name, {}) | changes)


def divergence(expected, got):
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.float64([expected, got]))
    return (np.exp(p) * (p - q)).sum(-1)


def start(model, kv_bits=None):
    return Runner(TextBackend(model), for_cpu(model), kv_bits)


def in_pieces(runner, tokens, cuts):
    """All logits, with each piece after the first sharing its pass with another sequence."""
    state, other, logits = runner.new_state(), runner.new_state(), []
    for a, b in pairwise([0, *cuts, len(tokens)]):
        company = [Feed(other, [7, 8], 1)] if a else []
        logits.append(runner.forward([*company, Feed(state, tokens[a:b], b - a)])[-1])
    return np.concatenate(logits)


@pytest.mark.parametrize("name", RECORDED + OTHERS)
def test_logits_are_those_of_stock_mlx(name):
    got = in_pieces(start(build(name)), TOKENS, [30, 31])
    assert error(got, stock_logits(build(name))) < 1e-4


@pytest.mark.parametrize("scaling", ["linear", "llama3", "yarn"])
def test_scaled_rope_is_that_of_stock_mlx(scaling):
    changes = {"rope_scaling": {"type": scaling, "factor": 4.0}}
    expected = stock_logits(build("llama", **changes))
    model = build("llama", **changes)
    assert error(in_pieces(start(model), TOKENS, [30, 31]), expected) < 1e-4
    assert error(stock_logits(model), expected) < 1e-4  # With no recording.


@pytest.mark.parametrize(
    "name, kind",
    [
        *product(["llama", "gemma3_text", "mamba"], ["bfloat16", "float16", "4bit"]),
        ("mixtral", "4bit"),  # On a CPU, stock MLX has no 16-bit experts.
    ],
)
def test_narrow_models_diverge_from_float32_at_most_twice_as_far_as_stock(name, kind):
    exact = stock_logits(build(name, kind, widened=True))
    stock = build(name, kind)(mx.array([TOKENS]))[0].astype(mx.float32)
    got = in_pieces(start(build(name, kind)), TOKENS, [30, 31])
    # The median, since a token that is sent to another expert outweighs all the rest.
    assert np.median(divergence(exact, got)) <= 2 * np.median(divergence(exact, np.array(stock)))


@pytest.mark.parametrize(
    "name, kind, kv_bits",
    [
        ("llama", "float32", None),
        ("gemma3_text", "bfloat16", None),
        ("qwen3", "4bit", 4),
        ("gpt_oss", "4bit", None),
        ("qwen3_next", "bfloat16", None),
        ("mamba2", "float32", None),
    ],
)
def test_logits_do_not_depend_on_chunks_or_company_in_any_bit(name, kind, kv_bits):
    runner, tokens = start(build(name, kind), kv_bits), [i * i % 97 for i in range(600)]
    whole = in_pieces(runner, tokens, [])
    cuts = [1, 2, 9, 60, 255, 256, 258, 500, 511, 514, 590, 599]
    assert np.array_equal(in_pieces(runner, tokens, cuts), whole)


@pytest.mark.parametrize("bits, bound", [(8, 0.03), (4, 0.5)])
def test_quantised_keys_are_read_as_mlx_reads_them(bits, bound):
    runner = start(build("llama"), bits)
    assert 0 < error(in_pieces(runner, TOKENS, [30]), stock_logits(build("llama"))) < bound
    state = runner.new_state()
    runner.forward([Feed(state, TOKENS, 0)])
    (table,), queries = state.tables, mx.random.normal((1, 4, 3, 16))
    access = table.pool.storage.access([table.row(len(TOKENS) - 3, len(TOKENS))])
    stock = mx.fast.scaled_dot_product_attention(
        queries, *access.fetch(0), scale=0.25, mask="causal"
    )
    np.testing.assert_allclose(access.attend(0, queries, 0.25, None, None), stock, atol=1e-5)


@pytest.mark.parametrize("name", RECORDED)
def test_after_the_start_no_size_of_pass_runs_model_code(name, monkeypatch):
    model = build(name)
    runner = start(model)
    monkeypatch.setattr(type(model), "__call__", None)
    got = in_pieces(runner, TOKENS, [19, 20, 27])
    monkeypatch.undo()
    assert error(got, stock_logits(build(name))) < 1e-4


@pytest.mark.parametrize(
    "kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
)
def test_text_is_replayed_on_models_with_multimodal_positions(kind, tmp_path, monkeypatch):
    folder = tiny_vision.build(kind, tmp_path / "model")
    model, stock = load_vlm(folder), load_vlm(folder).language_model
    runner = Runner(VisionBackend(model, Memos(), True), for_cpu(model))
    monkeypatch.setattr(type(stock), "__call__", None)
    got = in_pieces(runner, TOKENS, [19, 20, 27])
    monkeypatch.undo()
    assert error(got, np.array(stock(mx.array([TOKENS])).logits[0])) < 1e-4
    too_many_logits = runner.forward([Feed(runner.new_state(), TOKENS * 3, 3 * len(TOKENS))])[0]
    np.testing.assert_array_equal(too_many_logits[: len(TOKENS)], got)  # That was not replayed.


def test_a_hybrids_sequences_of_unequal_lengths_share_one_pass(monkeypatch):
    runner, passes = start(build("qwen3_next")), []
    runner.probe.batches()
    monkeypatch.setattr(
        runner, "run", lambda *given: passes.append(given) or Runner.run(runner, *given)
    )
    logits = runner.forward([Feed(runner.new_state(), TOKENS[:n], n) for n in (9, 1, 20)])
    assert len(passes) == 1
    expected = stock_logits(build("qwen3_next"))
    assert all(error(logits[i], expected[:n]) < 1e-4 for i, n in enumerate((9, 1, 20)))


def test_a_replay_leaves_forks_of_recurrent_state_alone():
    runner = start(build("qwen3_next"))
    runner.forward([Feed(state := runner.new_state(), TOKENS[:9], 0)])
    twin, saved, kept = state.fork(), state.recurrent.snapshot(), state.recurrent.caches[0][1]
    before = [np.array(x) for x in (kept, *saved.values())]
    first, second = (runner.forward([Feed(each, TOKENS[9:12], 3)])[0] for each in (state, twin))
    assert np.array_equal(first, second)
    assert all(map(np.array_equal, before, map(np.array, (kept, *saved.values()))))


def test_cached_recurrent_state_of_another_shape_is_refused():
    runner = start(build("qwen3_next"))
    runner.forward([Feed(state := runner.new_state(), TOKENS, 0)])
    state.recurrent.caches[0][1] = mx.zeros((1, 1, 4, 16))
    with pytest.raises(ValueError, match="does not fit"):
        runner.forward([Feed(state, [1], 1)])


def test_a_model_that_changes_its_recurrent_state_by_itself_is_not_replayed(monkeypatch):
    kind = type(build("qwen3_next").layers[0].linear_attn)
    plain = kind.__call__

    def forgetting(self, x, mask, cache):
        y = plain(self, x, mask, cache)
        cache[1] = None
        return y

    monkeypatch.setattr(kind, "__call__", forgetting)
    model, runner = build("qwen3_next"), start(build("qwen3_next"))
    caches, state = model.make_cache(), runner.new_state()
    for part in (TOKENS[:9], TOKENS[9:10]):
        expected = np.array(model(mx.array([part]), cache=caches)[0])
        assert error(runner.forward([Feed(state, part, len(part))])[0], expected) < 1e-4


def test_a_model_that_puts_its_tokens_on_an_inner_axis_is_not_replayed(monkeypatch):
    model = build("llama")
    kind = type(model.layers[0].mlp)
    plain = kind.__call__

    def by_halves(self, x):
        halves = x.reshape(-1, 2, 32).swapaxes(0, 1) * 1.0
        return plain(self, halves.swapaxes(0, 1).reshape(x.shape))

    expected = stock_logits(build("llama"))
    monkeypatch.setattr(kind, "__call__", by_halves)
    runner = start(model)
    assert runner.resumes_anywhere
    assert error(in_pieces(runner, TOKENS, [19, 20, 27]), expected) < 1e-4


def test_a_model_that_branches_on_position_is_not_replayed(monkeypatch):
    model = build("llama")
    plain = type(model).__call__

    def late_doubling(self, tokens, cache):
        factor = 2 if cache[0].offset == 20 else 1
        return plain(self, tokens, cache) * factor

    monkeypatch.setattr(type(model), "__call__", late_doubling)
    runner = start(model)
    state = runner.new_state()
    runner.forward([Feed(state, TOKENS[:20], 0)])
    got = runner.forward([Feed(state, TOKENS[20:21], 1)])[0]
    assert error(got, 2 * stock_logits(build("llama"))[20:21]) < 1e-4


def test_lora_layers_keep_their_update():
    models = [build("llama"), build("llama")]
    for model in models:
        mx.random.seed(1)
        mlp = model.layers[0].mlp
        mlp.up_proj = LoRALinear.from_base(mlp.up_proj)
        mlp.up_proj.lora_b = mx.random.normal(mlp.up_proj.lora_b.shape)
    assert error(in_pieces(start(models[0]), TOKENS, [30]), stock_logits(models[1])) < 1e-4


def test_other_models_in_the_process_compute_as_before():
    other = build("gemma3_text", "bfloat16")
    start(build("gemma3_text", "bfloat16"))
    logits = other(mx.array([TOKENS]))
    assert type(logits) is mx.array
    assert logits.dtype == mx.bfloat16


def test_cached_keys_of_another_shape_are_refused():
    runner = start(build("llama"))
    state = runner.new_state()
    runner.forward([Feed(state, TOKENS, 0)])
    halves = [x._replace(data=x.data[:, :1]) for x in state.read(0, 8)]
    with pytest.raises(ValueError, match="do not fit"):
        runner.new_state().append(halves, 8)


@pytest.mark.parametrize("name, kind", [("llama", "bfloat16"), ("gpt_oss", "float32")])
def test_branches_of_one_prefix_get_the_bits_that_each_gets_alone(name, kind):
    runner = start(build(name, kind))
    runner.forward([Feed(trunk := runner.new_state(), [i * i % 97 for i in range(300)], 0)])
    bough = trunk.fork()
    runner.forward([Feed(bough, list(range(90)) * 2 + TOKENS[:30], 0)])
    # A draft that crosses into a new segment, and more queries than one task holds.
    parts = [
        (trunk, [5]),
        (bough, [6, 7, 8, 9]),
        (bough, [1]),
        (trunk, TOKENS),
        (trunk, TOKENS[:20]),
    ]
    together = runner.forward([Feed(state.fork(), tokens, len(tokens)) for state, tokens in parts])
    for index, (state, tokens) in enumerate(parts):
        alone = runner.forward([Feed(state.fork(), tokens, len(tokens))])[0]
        assert np.array_equal(together[index], alone)


def test_branches_read_each_segment_of_their_prefix_once():
    def tasks(tables):
        spans = [attending.Span(0, 0, 1, 0, 1030, np.array(table, np.int32)) for table in tables]
        return attending.Schedule(spans, key_heads=1, heads=4, dim=64).tasks.attending

    assert tasks([[*range(32), 40 + i] for i in range(8)]) == 4 + 8
    assert tasks([range(40 * i, 40 * i + 33) for i in range(8)]) == 5 * 8
