"""Options that choose tokens, and the text that they turn into."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm import sample_utils

from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.engine.job import Sampling
from mlx_driver.backends.engine.sampling import Draw, Sampler
from mlx_driver.utils.chat.text import Decoder, TextStream
from tests import oracle, tiny_models
from tests.conftest import SMOL
from tests.host import Host, chat, generate, user

BYTES = tiny_models._tokenizer(vision=False)


@pytest.fixture(params=[(), ("--stock-ops",)], ids=["default", "lazy"])
def host(driver, tiny, request):
    return driver(tiny("llama"), *request.param)


@pytest.fixture(params=["numpy", "mlx"])
def ops(request):
    if request.param == "mlx":
        return Ops()
    return pytest.importorskip("mlx_driver.backends.device.cpu.ops").CpuOps(narrow=False)


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.6}, {"top_k": 5}, {"min_p": 0.2}, {"top_p": 0.3, "top_k": 50}]
)
def test_draws_follow_the_distribution_that_mlx_lm_samples_from(ops, filters):
    logits = 2.5 * np.random.default_rng(0).standard_normal((1, 700), np.float32)
    kept = mx.array(logits) - mx.logsumexp(mx.array(logits))
    for name in ("top_p", "min_p", "top_k"):
        if name in filters:
            kept = getattr(sample_utils, f"apply_{name}")(kept, filters[name])
    expected = np.array(mx.softmax(kept / 0.8))[0]
    sampling, sampler, draws = Sampling(temperature=0.8, seed=1, **filters), Sampler(ops), []
    for first in range(0, 4000, 200):
        asked = [Draw(0, sampling, 0, position) for position in range(first, first + 200)]
        draws += sampler(ops.xp.array(logits), asked).tokens.tolist()
    seen = np.bincount(draws, minlength=700) / 4000
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected / 4000) + 0.001).all()


@pytest.mark.parametrize("spread", [0.01, 1, 8])
def test_the_filters_cut_where_a_sort_would(ops, spread):
    logits = spread * np.random.default_rng(0).standard_normal((4, 70_000), np.float32)
    logits[1] = np.array(mx.array(logits[1]).astype(mx.bfloat16).astype(mx.float32))  # Ties.
    logits[2, 50:] = -np.inf
    shifted = logits - logits.max(axis=-1, keepdims=True)
    ordered = -np.sort(-shifted, axis=-1).astype(np.float64)
    counts = np.array([[2], [40], [60], [70_000]], np.int32)
    floors = ops.top_k_floor(ops.xp.array(shifted), ops.xp.array(counts))
    assert np.array_equal(floors, np.take_along_axis(ordered, counts - 1, axis=-1))
    shares = np.array([[0.9], [0.5], [0.99], [0.001]], np.float32)
    floors = np.array(ops.top_p_floor(ops.xp.array(shifted), ops.xp.array(shares)))
    mass = np.exp(ordered) / np.exp(ordered).sum(axis=-1, keepdims=True)
    assert ((mass * (ordered > floors)).sum(axis=-1) <= shares[:, 0] + 1e-4).all()
    assert ((mass * (ordered >= floors)).sum(axis=-1) >= shares[:, 0] - 1e-4).all()


def test_a_seed_gives_the_same_tokens_alone_and_batched(host):
    requests = [
        chat("x" * i, temperature=1.3, top_p=0.95, seed=i - 2, max_tokens=60) for i in range(6)
    ]
    alone = [host.ask(**request).text for request in requests]
    assert [answer.text for answer in host.together(requests)] == alone


def test_other_seeds_and_no_seed_give_other_text_and_the_seed_is_reported(host):
    answers = [host.chat("hi", temperature=2, seed=seed) for seed in (1, 2, None, None)]
    assert len({answer.text for answer in answers}) == 4
    assert host.chat("hi", temperature=2, seed=answers[3].seed).text == answers[3].text


def test_the_checkpoint_sets_the_sampling_defaults(tmp_path):
    folder = tiny_models.build("llama", tmp_path)
    (folder / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": [258, 65]}')
    with Host(folder) as host:
        sampled = host.generate("hi", temperature=None, logit_bias={65: -100})
        assert sampled.text == host.generate("hi", logit_bias={65: -100}).text
        ended = host.generate("hi", logit_bias={65: 100})
    assert (ended.text, ended.finish_reason, ended.generation_tokens) == ("", "stop", 0)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.2},
        {"repetition_penalty": 3, "repetition_context_size": 4},
        {"repetition_penalty": 0},
        {"presence_penalty": 1.5, "frequency_penalty": 0.7, "logit_bias": {"70": 4}},
    ],
)
def test_penalties_act_as_defined(host, tiny, options):
    tokens = list(b"penalty")
    answer = host.generate(tokens, max_tokens=30, logprobs=0, **options)
    for _ in range(30):
        logits = oracle.logits(tiny("llama"), tokens)[-1]
        logits[70] += options.get("logit_bias", {}).get("70", 0)
        penalty = options.get("repetition_penalty") or 1
        for token in set(tokens[-options.get("repetition_context_size", 20) :]):
            logits[token] *= penalty if logits[token] < 0 else 1 / penalty
        for token, count in Counter(tokens[7:]).items():
            logits[token] -= options.get("presence_penalty", 0)
            logits[token] -= count * options.get("frequency_penalty", 0)
        tokens.append(int(logits.argmax()))
    assert answer.tokens == tokens[7:]


def test_logprobs_are_the_models_own_on_events_and_at_the_end(host, tiny):
    answer = host.generate([104, 105], logprobs=3, temperature=1.5, seed=4, max_tokens=6)
    streamed = [entry for event in answer.of_type("text") for entry in event["logprobs"]]
    assert streamed == answer.logprobs
    for at, entry in enumerate(answer.logprobs):
        expected = np.array(oracle.logprobs(tiny("llama"), [104, 105, *answer.tokens[:at]]))
        assert entry["logprob"] == pytest.approx(expected[entry["id"]], abs=1e-3)
        assert [top["id"] for top in entry["top"]] == np.argsort(-expected)[:3].tolist()
        assert entry["text"] == chr(entry["id"])


def test_a_stop_string_never_leaks_and_a_near_miss_is_delivered(host):
    full = host.generate("stop", max_tokens=40).text
    stopped = host.generate("stop", max_tokens=40, stop=["\n\nUser:", full[20:26]])
    assert (stopped.text, stopped.finish_reason) == (full[:20], "stop")
    assert host.generate("stop", max_tokens=40, stop=full[-4:] + "\n").text == full


def test_a_reply_ends_as_length_when_the_context_is_full(host):
    answer = host.generate([65] * 4090, max_tokens=None)
    assert (answer.generation_tokens, answer.finish_reason) == (6, "length")


@given(
    st.lists(st.sampled_from(["a", "b", " ", "é", "😀"]).map(str.encode) | st.binary(max_size=1)),
    st.lists(st.text("abé😀", min_size=1, max_size=4), max_size=3),
)
def test_streamed_text_is_the_decoded_tokens_up_to_the_first_stop(pieces, stops):
    stream, text, tokens = TextStream(Decoder(BYTES), stops), "", b""
    for token in b"".join(pieces):
        tokens += bytes([token])
        text += stream.push(token)
        decoded = tokens.decode(errors="replace")
        found = [decoded.index(stop) for stop in stops if stop in decoded]
        assert stream.stopped == bool(found)
        if found:
            assert text + stream.flush() == decoded[: min(found)]
            return
    assert text + stream.flush() == tokens.decode(errors="replace")


def test_a_real_model_continues_its_primer_and_keeps_characters_whole():
    question = [user("What is a cat?")]
    with Host(SMOL) as host:
        host.write(chat(question, {"primer": "It is"}, max_tokens=4))
        by_chat = host.stream()[0]
        assert by_chat.startswith("It is a")
        prompt = host.plain("render", messages=question, options={"primer": "It is"})
        host.write(generate(prompt["formatted_prompt"], {"primer": "It is"}, max_tokens=4))
        assert host.stream()[0] == by_chat
        pieces = host.generate("🦊🦊🦊🦊🦊🦊🦊🦊", max_tokens=9).of_type("text")
        assert "".join(piece["text"] for piece in pieces) == "🦊🦊🦊"
        assert host.chat("cut \ud83d").text == host.chat("cut \ufffd").text
