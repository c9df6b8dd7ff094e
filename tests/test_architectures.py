"""Popular architectures, far past the runner's probe, against mlx-lm with its own caches."""

import io
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.transfer import to_device, to_host
from mlx_driver.backends.kv.recurrent import stack
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.devices import choose_ops
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache import format
from mlx_driver.backends.prefix_cache.tree import PrefixTree
from mlx_driver.utils.settings import Settings
from tests.random_models import CONFIG, build, error
from tests.unpatched import unpatched

pytestmark = pytest.mark.usefixtures("no_compiler")

SMALL = {"num_hidden_layers": 2, "n_layer": 2, "hidden_size": 32, "intermediate_size": 32}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
SHARED_KV = {
    "layer_types": WINDOWS["layer_types"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 99,
    "hidden_size_per_layer_input": 8,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
}
MAMBA = {
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_conv"], 4),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim"], 8),
    # Metal's kernel for Mamba 2 takes only multiples of 32.
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size"], 32),
    **dict.fromkeys(["mamba_n_groups", "n_groups"], 1),
    "mamba_d_ssm": 32,
    "mamba_proj_bias": False,
    "mamba_conv_bias": True,
    "time_step_limit": (0.001, 100.0),
}
LATENT = {"num_key_value_heads": 4}


def nested(**changes):
    return {"text_config": CONFIG | SMALL | {"model_type": "text"} | changes}


# Whatever depends on the position starts to after the probe's five tokens.
FAMILIES = {
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_5": nested(num_experts=0),
    "qwen3_next": {},
    "gemma2": {},
    "gemma3_text": {},
    "gemma3n": nested(
        **SHARED_KV,
        rope_local_base_freq=100.0,
        activation_sparsity_pattern=[0.5, 0, 0, 0],
        altup_num_inputs=2,
        altup_coef_clip=120.0,
        altup_correct_scale=True,
        altup_active_idx=0,
        laurel_rank=4,
    ),
    "gemma4_text": SHARED_KV,
    "gpt_oss": WINDOWS,
    "llama4": nested(
        num_hidden_layers=4,
        attention_chunk_size=24,
        interleave_moe_layer_step=4,
        num_experts_per_tok=1,
        use_qk_norm=True,
        floor_scale=32,
    ),
    "ministral3": WINDOWS
    | {
        "rope_parameters": {
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.5,
            "original_max_position_embeddings": 32,
        }
    },
    "phi3": {
        "original_max_position_embeddings": 32,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [2, 3]},
    },
    "cohere2": {"head_dim": 8},
    "plamo3": {},  # mlx-lm's cache is a position short of its mask, so only one pass is right.
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | {"index_head_dim": 16, "index_n_heads": 16, "index_topk": 24},
    "glm4_moe_lite": LATENT,
    "lfm2": {
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 32,
        "block_multiple_of": 8,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "full_attention"],
    },
    "granitemoehybrid": MAMBA
    | dict.fromkeys(["embedding_multiplier", "logits_scaling", "residual_multiplier"], 1.0)
    | {
        "attention_multiplier": 0.5,
        "shared_intermediate_size": 32,
        "layer_types": ["mamba", "attention"],
    },
    "nemotron_h": MAMBA | {"hybrid_override_pattern": list("M*-"), "num_hidden_layers": 3},
    "falcon_h1": MAMBA,
    "mamba2": MAMBA | {"head_dim": 8},
    "gpt2": {"num_key_value_heads": 4},
}
RECURRENT = {
    "qwen3_5",
    "qwen3_next",
    "lfm2",
    "granitemoehybrid",
    "nemotron_h",
    "falcon_h1",
    "mamba2",
}
ONE_AT_A_TIME = {"llama4", "gemma2"}  # Their masks can describe only one sequence.
OWN_ATTENTION = {"deepseek_v3", "deepseek_v32", "glm4_moe_lite"}

TOKENS = np.random.default_rng(0).integers(0, 99, 300).tolist()
OTHER = TOKENS[::-1][:60]


@cache
def stock(name):
    return stock_logits(name)


@unpatched
def stock_logits(name):
    """The logits of TOKENS and of OTHER."""
    model, results = build(name, **SMALL | FAMILIES[name]), []
    step = len(TOKENS) if name == "plamo3" else 50
    for tokens in (TOKENS, OTHER):
        own = make_prompt_cache(model)
        pieces = [mx.array([tokens[at : at + step]]) for at in range(0, len(tokens), step)]
        results.append(np.concatenate([np.array(model(x, cache=own)[0]) for x in pieces]))
    return results


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["stock-ops", "fixed-shapes", "default-ops"])
def runner(request, name):
    mx.disable_compile()
    model = build(name, **SMALL | FAMILIES[name])
    ops = choose_ops(model, Settings(name, stock_ops=request.param != "default-ops"))
    ops.fixed_shapes |= request.param == "fixed-shapes"  # As on CUDA.
    return Runner(TextBackend(model), ops)


class Reader:
    """Feeds one text to a state, and checks every logit that comes back."""

    def __init__(self, runner, name, text=0):
        self.runner, self.state = runner, runner.new_state()
        self.tokens, self.expected = (TOKENS, OTHER)[text], stock(name)[text]

    def feed(self, count, draft=()):
        at = self.state.length
        return Feed(self.state, self.tokens[at : at + count] + list(draft), count + len(draft))

    def read(self, *counts):
        for count in counts:
            together((self, count))


def together(*parts, slides=True):
    feeds = [reader.feed(*what) for reader, *what in parts]
    starts = [feed.state.length for feed in feeds]
    results = parts[0][0].runner.forward(feeds)
    for (reader, count, *_), at, logits in zip(parts, starts, results, strict=True):
        assert error(np.array(logits)[:count], reader.expected[at : at + count]) < 1e-3, at
        reader.state.slide(at if slides else 0)


def test_a_long_text_alone_and_in_unequal_company(runner, name):
    long, short = Reader(runner, name), Reader(runner, name, 1)
    together((long, 3), (short, 3))
    long.read(12, 1, 1, 1, 40)
    for counts in [(1, 1), (3, 3), (190, 1), (1, 20), (2, 2), (1, 1), (1, 1), (4, 4), (1, 1)]:
        together(*zip((long, short), counts, strict=True))
    long.read(1, 30)


def test_rejected_drafts_leave_no_trace(runner, name):
    long, short = Reader(runner, name), Reader(runner, name, 1)
    long.read(14)
    for stop in (17, 47, 254, 262):
        long.read(stop - long.state.length)
        saved = [reader.state.savepoint() for reader in (long, short)]
        together((long, 2, [5, 6, 7]), (short, 2, [8, 9, 1]))
        for reader, savepoint in zip((long, short), saved, strict=True):
            reader.state.rewind(savepoint.length + 2, savepoint)
        together((long, 1), (short, 1))


def through_a_file(runner, state, path):
    length, loaded = state.length, runner.new_state()
    spans = [(0, 41), (41, length)]
    contents = [format.Content("span", *at, dict(enumerate_named(state.read(*at)))) for at in spans]
    if state.recurrent:
        saved = state.recurrent.snapshot()
        tensors = dict(zip(saved, to_host(list(saved.values())), strict=True))
        contents.append(format.Content("checkpoint", length, length, tensors))
    with path.open("wb") as file:
        format.write(file, "", "", TOKENS[:length], contents)
    with format.Reader(path) as file:
        for block in file.blocks("span"):
            loaded.append(list(file.read(block).values()), block.stop - block.start)
        for block in file.blocks("checkpoint"):
            loaded.recurrent.restore({name: to_device(x) for name, x in file.read(block).items()})
    return loaded


def enumerate_named(arrays):
    return ((str(index), array) for index, array in enumerate(arrays))


def test_state_resumes_from_memory_a_file_and_a_fork(runner, name, tmp_path):
    first, tree, keys = Reader(runner, name), PrefixTree(runner.pool), np.array(TOKENS[:261])
    for count in (41, 220):
        together((first, count), slides=False)
    recurrent = first.state.recurrent
    tree.store(keys, first.state, {261: recurrent.snapshot() if recurrent else {}})
    fork, again, loaded = (Reader(runner, name) for _ in range(3))
    fork.state = first.state.fork()
    loaded.state = through_a_file(runner, first.state, tmp_path / "cache")
    first.read(1, 5)
    again.state = tree.find(keys)
    for count in (1, 3):
        together((fork, count), (again, count), (loaded, count))
    for length in (261, 50) if runner.resumes_anywhere else (261,):
        first.state = tree.find(keys[:length])
        assert first.state.length == length
        first.read(2, 1, 20)
    tree.clear()


def test_no_family_falls_back_to_a_slower_mode(runner, name, monkeypatch):
    def passes(*counts):
        feeds = [Feed(runner.new_state(), TOKENS[:count], 1) for count in counts]
        with monkeypatch.context() as patch:
            calls, run = [], runner.run
            patch.setattr(runner, "run", lambda *given: calls.append(given) or run(*given))
            runner.forward(feeds)
        return len(calls)

    assert runner.resumes_anywhere == (name not in {*RECURRENT, "llama4"})
    assert (passes(2, 2) == 1) == (name not in ONE_AT_A_TIME)
    replayed = runner.ops.will_replay(runner.probe.forward.mode, 4, 2)
    packs = replayed or name not in RECURRENT | ONE_AT_A_TIME | OWN_ATTENTION
    assert (passes(1, 3) == 1) == packs


def tiny_llama(kv_bits=None, **changes):
    model = build("llama", **SMALL | changes)
    return Runner(TextBackend(model), choose_ops(model, Settings(stock_ops=True)), kv_bits)


@pytest.mark.parametrize("head_dim", [16, 64, 80])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_few_tokens_attend_to_quantised_keys_without_unpacking_them(bits, head_dim, monkeypatch):
    runner = tiny_llama(bits, head_dim=head_dim)
    whole = np.array(runner.forward([Feed(runner.new_state(), TOKENS[:30], 4)])[0])
    states = [runner.new_state() for _ in range(3)]
    runner.forward([Feed(state, TOKENS[:26], 0) for state in states])
    one, four = runner.forward(
        [Feed(states[0], TOKENS[26:27], 1), Feed(states[1], TOKENS[26:30], 4)]
    )
    assert error(np.array(one), whole[:1]) < 1e-3
    assert error(np.array(four), whole) < 1e-3
    if not mx.cuda.is_available():
        monkeypatch.delattr(mx, "dequantize")
    assert error(np.array(runner.forward([Feed(states[2], TOKENS[26:30], 4)])[0]), whole) < 1e-3


def test_a_cache_that_no_layer_fills_is_not_given_blocks():
    backend = TextBackend(build("qwen2", **SMALL))
    backend.make_cache = lambda: [KVCache() for _ in range(3)]
    first = Reader(runner := Runner(backend, Ops()), "qwen2")
    first.read(20)
    again = Reader(runner, "qwen2")
    again.state.recurrent.restore(first.state.recurrent.snapshot())
    again.state.length = 20
    again.read(1, 2)


def test_offsets_that_broadcast_along_the_tokens_keep_a_model_from_batching(monkeypatch):
    model = build("lfm2", **SMALL | FAMILIES["lfm2"])
    plain = type(model).__call__

    def doubled_later(self, tokens, cache):
        late = mx.arange(tokens.shape[1]) + cache[1].offset >= 10
        return plain(self, tokens, cache) * (1 + late[:, None])

    monkeypatch.setattr(type(model), "__call__", doubled_later)
    runner = Runner(TextBackend(model), Ops())
    early, late = runner.new_state(), runner.new_state()
    runner.forward([Feed(early, TOKENS[:2], 0), Feed(late, TOKENS[:20], 0)])
    got, _ = runner.forward([Feed(early, TOKENS[2:4], 2), Feed(late, TOKENS[20:22], 2)])
    monkeypatch.undo()
    assert error(np.array(got), stock("lfm2")[0][2:4]) < 1e-3


def test_a_steady_batch_does_not_copy_its_recurrent_state(monkeypatch):
    runner = Runner(TextBackend(build("mamba2", **SMALL | FAMILIES["mamba2"])), Ops())
    a, b, c = (Reader(runner, "mamba2", text) for text in (0, 1, 0))
    c.read(5)
    for order in [(a, b), (a, b), (b, a), (b, a, c), (b, a), (c, a), (c, a)]:
        together(*((reader, 1) for reader in order))
    monkeypatch.delattr(mx, "concatenate")
    arrays = stack([c.state.recurrent, a.state.recurrent], 2)
    mx.export_to_dot(graph := io.StringIO(), *arrays[0])
    assert (len(arrays[0][0]), "Gather" in graph.getvalue()) == (2, False)


def test_rounding_that_shifts_whole_rows_does_not_keep_a_model_from_batching(monkeypatch):
    model = build("qwen2", **SMALL)
    plain = type(model).__call__
    monkeypatch.setattr(type(model), "__call__", lambda m, x, cache: plain(m, x, cache) + x.size)
    runner = Runner(TextBackend(model), Ops())
    runner.forward([Feed(runner.new_state(), [1], 1) for _ in range(2)])
    assert runner.probe.verdicts["batching"]


def test_the_estimate_of_a_state_counts_keys_that_the_model_keeps_itself():
    changes = nested(**FAMILIES["llama4"]["text_config"] | {"attention_chunk_size": 8192})
    runner = Runner(TextBackend(build("llama4", **changes)), Ops())
    runner.forward([Feed(state := runner.new_state(), TOKENS * 2, 0)])
    assert 0.7 < runner.footprint.recurrent(600) / state.recurrent.nbytes < 1.5
