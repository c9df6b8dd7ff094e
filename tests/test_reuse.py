"""Reuse gives the cold answer, and computes no token twice."""

import random

import pytest

from tests.conftest import PATHS, TEXT_KINDS
from tests.host import Host, assistant, chat, generate, system, user

KINDS = pytest.mark.parametrize("kind", TEXT_KINDS)
NEAR = 12  # How far before the end of a message's text recurrent state may have to resume.


def words(rng, count):
    return "".join(rng.choices("abcdefghij klmnop", k=count)).strip() + "."


@pytest.fixture
def cold(driver, tiny, kind):
    return driver(tiny(kind), "--cache-memory", "0")


@pytest.fixture
def warm(driver, tiny, kind):
    return driver(tiny(kind))


def checked(warm, cold, request):
    answer, expected = warm.ask(**request), cold.ask(**request)
    assert (answer.text, expected.cached_tokens) == (expected.text, 0)
    return answer


@KINDS
def test_the_same_prompt_twice_recomputes_one_token(warm, cold):
    request = chat(words(random.Random(1), 400))
    checked(warm, cold, request)
    again = checked(warm, cold, request)
    assert again.cached_tokens == again.prompt_tokens - 1


@KINDS
def test_an_extended_system_message_reuses_nearly_all_of_the_old_one(warm, cold):
    text = words(random.Random(2), 300)
    checked(warm, cold, chat([system(text), user("one")]))
    answer = checked(warm, cold, chat([system(text + "\n\nMore."), user("two")]))
    assert answer.cached_tokens >= len(text) - NEAR


@KINDS
def test_interleaved_conversations_prefill_little_more_than_their_new_tokens(warm, cold):
    rng = random.Random(3)
    talks = [[system(words(rng, 200))] for _ in range(2)]
    known, new, prefilled = [0, 0], 0, 0
    for turn in range(40):
        messages = talks[turn % 2]
        messages.append(user(words(rng, 40)))
        answer = checked(warm, cold, chat(messages)) if turn % 10 > 7 else warm.chat(messages)
        messages.append(assistant(answer.text))
        new += answer.prompt_tokens - known[turn % 2]
        prefilled += answer.prompt_tokens - answer.cached_tokens
        known[turn % 2] = answer.prompt_tokens + answer.generation_tokens
    assert prefilled <= 1.1 * new


@KINDS
@PATHS
def test_concurrent_requests_compute_their_shared_prefix_once(driver, tiny, kind, path, cold):
    warm = driver(tiny(kind), *path)
    shared = words(random.Random(4), 700)
    requests = [generate(f"{shared}{i} tail", speculate=False) for i in range(8)]
    before = warm.stats()["computed_tokens"]
    answers = warm.together(requests)
    assert warm.stats()["computed_tokens"] - before <= len(shared) + 8 * (6 + 16)
    assert [answer.text for answer in answers] == [cold.ask(**each).text for each in requests]


@KINDS
def test_a_cancelled_prefill_is_resumed(driver, tiny, kind):
    warm, prompt = driver(tiny(kind)), words(random.Random(5), 1200)
    stream = warm.send(**generate("busy", max_tokens=4000))  # Beside a stream, chunks are small.
    warm.until(stream, "text")
    request = warm.send(**generate(prompt))
    done = warm.until(request, "progress")[-1]["done"]
    for each in (request, stream):
        warm.cancel(each)
        assert warm.answer(each).finish_reason == "cancelled"
    answer = checked(warm, driver(tiny(kind), "--cache-memory", "0"), generate(prompt))
    assert answer.cached_tokens >= done


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_memory_levels_off_at_the_budget_and_keeps_what_is_in_use(tiny, kind):
    rng = random.Random(6)
    favourite = generate(words(rng, 100), max_tokens=1)
    with Host(tiny(kind), "--cache-memory", "4MiB") as host:
        host.ask(**favourite)
        for _ in range(50):
            host.together([generate(words(rng, 40), max_tokens=1) for _ in range(10)])
            assert host.ask(**favourite).cached_tokens > 90
            held = host.stats()["cache"]["memory"]
            assert held["bytes"] <= held["limit"] == 4 << 20
        assert held["bytes"] > 3 << 20


@pytest.mark.parametrize("path", [(), ("--stock-ops",)], ids=["default", "lazy"])
@pytest.mark.parametrize(("kind", "bits"), [("llama", 8), ("sliding", 4), ("hybrid", 8)])
def test_quantised_keys_and_values_batch_and_are_reused(tiny, tmp_path, kind, bits, path):
    flags = (tiny(kind, hidden=128, heads=2), *path, "--kv-bits", bits, "--cache-dir", tmp_path)
    requests = [generate(words(random.Random(i), 300), max_tokens=4) for i in range(3)]
    with Host(*flags) as host, Host(flags[0]) as exact:
        first = [answer.text for answer in host.together(requests)]
        assert [host.ask(**request).text for request in requests] == first
        scores = [
            each.generate("near", logprobs=0, max_tokens=1).logprobs for each in (host, exact)
        ]
        assert 0 < abs(scores[0][0]["logprob"] - scores[1][0]["logprob"]) < 16 / 2**bits
    with Host(*flags) as host:
        answers = host.together(requests)
    assert [(a.text, a.prompt_tokens - a.cached_tokens) for a in answers] == [(t, 1) for t in first]


def test_kv_bits_is_refused_at_start_without_attention(tiny):
    host = Host(tiny("mamba"), "--kv-bits", "8")
    assert (host.close(), "--kv-bits" in host.stderr) == (1, True)
