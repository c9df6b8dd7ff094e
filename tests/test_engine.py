"""The loop gives stock mlx-lm's tokens, however requests overlap."""

import itertools
import json
import random
import sys

import pytest
from transformers import AutoTokenizer

from tests import oracle
from tests.conftest import PATHS, SMOL, TEXT_KINDS
from tests.host import Host, generate, user


def random_prompt(seed, length):
    return random.Random(seed).choices(range(32, 127), k=length)


@PATHS
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_greedy_equals_stock_alone(driver, tiny, kind, path):
    host = driver(tiny(kind), *path)
    for length in (1, 15, 16, 17, 300):
        prompt = random_prompt(length, length)
        assert (
            host.generate(prompt, max_tokens=40).text
            == bytes(oracle.greedy(tiny(kind), prompt, 40)).decode()
        )


@PATHS
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_greedy_equals_stock_in_a_batch_that_requests_join_and_leave(driver, tiny, kind, path):
    host = driver(tiny(kind), *path)
    cases = [(random_prompt(100 + i, 3 + 41 * i), 150 - 17 * i) for i in range(8)]
    before, ids = host.stats(), []
    for wave in (cases[:3], cases[3:6], cases[6:]):
        requests = [host.tagged(**generate(p, max_tokens=n, logprobs=0)) for p, n in wave]
        host.write(*requests)
        ids += [request["id"] for request in requests]
        host.until(ids[-1], "text")
    answers = [host.answer(request_id) for request_id in ids]
    for (prompt, count), answer in zip(cases, answers, strict=True):
        assert answer.tokens == oracle.greedy(tiny(kind), prompt, count)
    assert host.stats()["steps"] - before["steps"] < sum(a.decode_steps for a in answers) * 0.6


def test_greedy_equals_stock_on_a_real_model_alone_and_batched():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    topics = ["tea", "the sea", "a red kite", "1,024 ants", "naïve cafés", "SQL", "rain", "雪"]
    prompts = [
        tokenizer.apply_chat_template(
            [user(f"Tell me{' more' * i} about {topic}.")],
            add_generation_prompt=True,
            return_dict=False,
        )[-(8 + 2 * i) :]
        for i, topic in enumerate(topics)
    ]
    counts = [12, 3, 9, 5, 4, 8, 6, 7]
    expected = [oracle.greedy(SMOL, p, n) for p, n in zip(prompts, counts, strict=True)]
    requests = [generate(p, max_tokens=n, logprobs=0) for p, n in zip(prompts, counts, strict=True)]
    with Host(SMOL, "--dtype", "float32", "--cache-memory", "0") as host:
        assert [answer.tokens for answer in host.together(requests)] == expected
        alone = [host.ask(**request) for request in requests]
    assert [answer.tokens for answer in alone] == expected
    assert [answer.text for answer in alone] == [tokenizer.decode(ids) for ids in expected]


def test_a_long_prefill_does_not_stall_a_stream(driver, tiny):
    host = driver(tiny("llama"))
    stream = host.send(**generate("go", max_tokens=4000, speculate=False))
    host.until(stream, "text")
    long = host.send(**generate(random_prompt(1, 4000), max_tokens=1))
    order = []
    while (long, "done") not in order:
        event = json.loads(host.frame())
        order.append((event["id"], event["type"]))
    host.cancel(stream)
    host.answer(stream)
    chunks = [at for at, event in enumerate(order) if event == (long, "progress")]
    assert len(chunks) > 8
    assert all((stream, "text") in order[a:b] for a, b in itertools.pairwise(chunks))


def test_a_request_that_can_never_fit_is_refused_and_others_queue(tiny):
    with Host(tiny("llama"), "--memory", "3M") as host:
        refused = host.generate(random_prompt(1, 4000))
        assert (refused.code, "MiB" in refused.error) == ("limit_exceeded", True)
        prompts = [random_prompt(seed, 1000) for seed in range(4)]
        answers = host.together([generate(prompt, logprobs=0) for prompt in prompts])
    assert [a.tokens for a in answers] == [oracle.greedy(tiny("llama"), p, 16) for p in prompts]
    first = answers[0].timings
    assert answers[-1].timings["queue_ms"] > first["prefill_ms"] + first["decode_ms"]


FAULTY = """
from mlx_driver.backends.model.runner import Runner
from mlx_driver.cli import main

stock = Runner.run

def faulty(self, segments, draws=None):
    logits = stock(self, segments, draws)
    print("a library prints")
    if any(7 in segment.tokens for segment in segments):
        raise MemoryError("std::bad_alloc")
    return logits

Runner.run = faulty
main()
"""


@PATHS
@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_a_failure_inside_a_shared_step_fails_only_its_own_request(tiny, kind, path):
    def launch(*arguments):
        return [sys.executable, "-c", FAULTY, *map(str, arguments)]

    good = [generate("one", max_tokens=300), generate("two", max_tokens=100, num_beams=3)]
    with Host(tiny(kind), *path, launch=launch) as host:
        ids = [host.send(**request) for request in good]
        head = host.until(ids[0], "text")
        bad = host.generate([65, 7, 66])
        texts = [host.answer(request_id).text for request_id in ids]
        assert (bad.code, "bad_alloc" in bad.error) == ("internal", True)
        assert [head[-1]["text"] + texts[0], texts[1]] == [host.ask(**r).text for r in good]
        assert "a library prints" in host.stderr
