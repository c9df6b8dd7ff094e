"""`score` and `prompt_logprobs` give stock mlx-lm's log-probabilities, and share the prompt."""

import random

import numpy as np
import pytest

from tests import oracle, tiny_vision
from tests.conftest import PATHS, SMOL, TEXT_KINDS
from tests.host import Host, generate, user

KINDS = pytest.mark.parametrize("kind", TEXT_KINDS)
pytestmark = pytest.mark.usefixtures("no_compiler")


def words(seed, count):
    return "".join(random.Random(seed).choices("abcdefghij klmnop", k=count))


def expected(model, prompt, continuation):
    rows = oracle.all_logprobs(model, prompt + continuation)[len(prompt) - 1 : -1]
    return {
        "logprob": pytest.approx(rows[range(len(rows)), continuation].sum(), rel=1e-4, abs=1e-3),
        "token_count": len(continuation),
        "greedy": rows.argmax(-1).tolist() == continuation,
    }


@KINDS
@PATHS
def test_scores_equal_stock_and_the_prompt_is_computed_once(driver, tiny, kind, path):
    host, prompt = driver(model := tiny(kind, layers=2), *path), words(1, 300)
    likeliest = bytes(oracle.greedy(model, list(prompt.encode()), 4)).decode()
    continuations = [words(2, 90), likeliest, likeliest[:3] + "\n", "a", "b", "", "a"]
    wanted = [expected(model, list(prompt.encode()), list(x.encode())) for x in continuations]
    assert [each["greedy"] for each in wanted[:3]] == [False, True, False]
    for computes in (len(prompt), 0):
        before = host.stats()["computed_tokens"]
        answer = host.ask("score", prompt=prompt, continuations=continuations)
        assert answer.result["scores"] == wanted
        assert host.stats()["computed_tokens"] - before <= computes + 90 + 4 + 1
    assert host.generate(prompt).cached_tokens == len(prompt) - 1


@KINDS
@PATHS
def test_prompt_logprobs_equal_stock_though_the_prompt_is_cached(driver, tiny, kind, path):
    host, prompt = driver(model := tiny(kind, layers=2), *path), words(3, 280)
    ids, text = list(prompt.encode()), host.generate(prompt).text
    answer, _ = host.together([generate(prompt, prompt_logprobs=3), generate(words(4, 50))])
    first, *entries = answer.prompt_logprobs
    rows = oracle.all_logprobs(model, ids)[:-1]
    assert (first, answer.text, "".join(x["text"] for x in entries)) == (None, text, prompt[1:])
    assert [x["logprob"] for x in entries] == pytest.approx(rows[range(279), ids[1:]], abs=2e-3)
    top = [[other["logprob"] for other in x["top"]] for x in entries]
    assert top == pytest.approx(-np.sort(-rows)[:, :3], abs=2e-3)


@pytest.fixture
def host(driver, tiny):
    return driver(tiny("llama", layers=2))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"n": 2}, {"response_format": {"type": "regex", "pattern": "hello[a-z]+"}}],
)
def test_prompt_logprobs_work_with_any_way_of_generating(host, options):
    usual = host.generate("some words", prompt_logprobs=0).prompt_logprobs
    answer = host.generate("some words", prompt_logprobs=0, **options)
    assert answer.text == host.generate("some words", **options).text
    assert answer.prompt_logprobs[1:] == [
        x | {"logprob": pytest.approx(x["logprob"], abs=1e-4)} for x in usual[1:]
    ]
    assert host.generate("a", prompt_logprobs=1).prompt_logprobs == [None]


def test_messages_are_rendered_for_a_reply_whose_text_stays_text(host):
    messages, reply = [user("Hello")], "a<|im_end|>"
    rendered = host.ask("render", messages=messages).result["formatted_prompt"]
    raw = host.ask("score", prompt=rendered, continuations=[list(reply.encode()), reply])
    (score,) = host.ask("score", messages=messages, continuations=[reply]).result["scores"]
    assert score == pytest.approx(raw.result["scores"][0])
    assert [each["token_count"] for each in raw.result["scores"]] == [len(reply), 2]


def test_many_continuations_in_little_memory_equal_those_in_plenty(host, tiny):
    request = {"prompt": words(5, 200), "continuations": [words(n, 20) for n in range(100)]}
    roomy = host.ask("score", **request).result["scores"]
    memory = host.stats()["memory"]["weights"] + (400 << 10)
    with Host(tiny("llama", layers=2), "--memory", memory) as tight:
        scores = tight.ask("score", **request).result["scores"]
    assert scores == [pytest.approx(each, rel=1e-4) for each in roomy]


def test_a_cancel_stops_all_of_a_requests_work(host):
    before = host.stats()["computed_tokens"]
    request = host.send("score", prompt="go", continuations=[words(n, 900) for n in range(300)])
    host.until(request, "progress")
    host.cancel(request)
    assert host.answer(request).finish_reason == "cancelled"
    while (stats := host.stats())["queue"] != {"running": 0, "waiting": 0}:
        pass
    assert stats["computed_tokens"] - before < 150 * 900


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"continuations": ["a"]}, "invalid_request", "either prompt or messages"),
        ({"prompt": "", "continuations": ["a"]}, "invalid_request", "no tokens"),
        ({"prompt": "a", "continuations": ["a", [10**6]]}, "invalid_request", "continuations[1]"),
        ({"prompt": "a", "continuations": ["", "a" * 9000]}, "context_overflow", "tions[1]"),
        ({"prompt": "a", "continuations": ["a"] * 70_000}, "limit_exceeded", "limits.texts"),
    ],
)
def test_a_bad_request_names_its_cause(host, fields, code, cause):
    answer = host.ask("score", **fields)
    assert (answer.code, cause in answer.error) == (code, True)
    assert host.ask("score", prompt="a", continuations=[]).result == {"scores": []}


def test_a_space_counts_the_same_on_either_side_of_the_boundary(driver):
    host = driver(SMOL)
    clean, typed = (
        host.ask("score", prompt=prompt, continuations=[space + "Paris", space + "Tokyo"]).result
        for prompt, space in (("The capital of France is", " "), ("The capital of France is ", ""))
    )
    paris, tokyo = clean["scores"]
    assert typed["scores"] == [pytest.approx(paris), pytest.approx(tokyo)]
    assert (paris["greedy"], paris["token_count"], tokyo["greedy"]) == (True, 1, False)


def test_a_continuation_is_scored_after_an_image(tmp_path):
    model = tiny_vision.build("idefics3", tmp_path / "model")
    fields = {"messages": [tiny_vision.showing(None, "What is it?")]}
    with Host(model) as host:
        for seed in (1, 2):
            fields["images"] = [tiny_vision.picture(tmp_path, seed)]
            reply = host.chat(
                fields["messages"], fields, max_tokens=5, logprobs=0, prompt_logprobs=0
            )
            (score,) = host.ask("score", **fields, continuations=[reply.text]).result["scores"]
            total = sum(entry["logprob"] for entry in reply.logprobs)
            assert (score["logprob"], score["greedy"]) == (pytest.approx(total, abs=1e-3), True)
    assert len(reply.prompt_logprobs) == reply.prompt_tokens
    assert "".join(x["text"] for x in reply.prompt_logprobs if x).startswith("What is it?")
