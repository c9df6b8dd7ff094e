"""Beam search and several samples."""

import itertools

import numpy as np
import pytest

from tests import oracle
from tests.conftest import PATHS, TEXT_KINDS
from tests.host import generate

PROMPT = list(b"a prompt that is longer than the window")


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


def ranking(answer):
    return [(c["text"], pytest.approx(c["score"], abs=1e-3)) for c in answer.candidates]


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_enough_beams_equal_an_exhaustive_search_under_a_grammar(driver, tiny, kind):
    def score(text):
        steps = (np.array(oracle.logprobs(tiny(kind), PROMPT + list(text[:i]))) for i in range(3))
        total = sum(log_softmax(x[97:100])[c - 97] for x, c in zip(steps, text, strict=True))
        return total / 3**0.7

    texts = [bytes(each) for each in itertools.product(b"abc", repeat=3)]
    expected = sorted(((text.decode(), score(text)) for text in texts), key=lambda x: -x[1])
    grammar = {"type": "regex", "pattern": "[abc]{3}"}
    answer = driver(tiny(kind)).generate(PROMPT, num_beams=27, n=27, response_format=grammar)
    assert ranking(answer) == expected
    assert (answer.text, answer.finish_reason) == (expected[0][0], "stop")


@PATHS
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_beams_equal_a_search_without_caches(driver, tiny, kind, path):
    beams = [([], 0.0)]
    for _ in range(20):
        grown = []
        for tokens, total in beams:
            step = log_softmax(np.array(oracle.logprobs(tiny(kind), PROMPT + tokens)) / 1.5)
            grown += [([*tokens, int(t)], total + step[t]) for t in np.argsort(-step)[:5]]
        beams = sorted(grown, key=lambda beam: -beam[1])[:5]
    host = driver(tiny(kind), *path)
    before = host.stats()["computed_tokens"]
    request = generate(PROMPT, num_beams=5, n=3, max_tokens=20, temperature=1.5, length_penalty=1)
    answer, _ = host.together([request, generate("beside", speculate=False)])
    assert ranking(answer) == [(bytes(t).decode(), total / 20) for t, total in beams[:3]]
    assert host.stats()["computed_tokens"] - before <= len(PROMPT) + 5 * 19 + 6 + 16


def test_without_early_stopping_longer_replies_can_still_win(driver, tiny):
    host, grammar = driver(tiny("llama")), {"type": "regex", "pattern": "[a-d]{1,12}"}
    options = {"num_beams": 3, "response_format": grammar, "length_penalty": 3}
    options["logit_bias"] = {258: 14}
    early, late = (host.generate(PROMPT, early_stopping=x, **options) for x in (True, False))
    assert late.decode_steps > early.decode_steps
    assert late.candidates[0]["score"] > early.candidates[0]["score"]


@PATHS
@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_samples_are_distinct_ranked_and_include_the_single_sample(driver, tiny, kind, path):
    host, options = driver(tiny(kind), *path), {"temperature": 1.5, "seed": 3, "max_tokens": 30}
    answer = host.generate(PROMPT, n=4, **options)
    texts, scores = zip(*((c["text"], c["score"]) for c in answer.candidates), strict=True)
    assert (len(set(texts)), list(scores)) == (4, sorted(scores, reverse=True))
    assert answer.text == texts[0]
    assert host.generate(PROMPT, **options).text in texts
