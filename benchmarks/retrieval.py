"""The workloads of `embed` and `score`."""

import json
import random
import re
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.peers.base import Failure, Framed, Peer
from benchmarks.peers.embedders import Embedder
from benchmarks.results import Reading, Readings
from benchmarks.texts import Ruler, Texts

PARAGRAPHS, SHORT_REPEATS = 2000, 200
MOST_CHARACTERS = 900  # So that no paragraph passes the model's 256 tokens.
PROMPT_TOKENS, CONTINUATION_TOKENS, PAIRS = 1000, 10, 5
# The model's own vector for this text starts so. It shows that a peer runs the right model rightly.
_KNOWN = "This is an example sentence", (0.06766, 0.06350, 0.04871, 0.07930)


def _paragraphs(texts: Texts) -> list[str]:
    """From one sentence to a dozen, in no order."""
    prose = " ".join([texts.rules, *texts.sources, *(each.passage for each in texts.rewrites)])
    sentences, rng = re.split(r"(?<=[.?])\s+", prose), random.Random(0)
    counts = rng.choices((1, 2, 3, 4, 6, 9, 12), k=PARAGRAPHS)
    return [" ".join(rng.choices(sentences, k=count))[:MOST_CHARACTERS] for count in counts]


def embed(peer: Peer, texts: Texts, _: Ruler) -> Readings:
    assert isinstance(peer, Embedder)
    peer.start()
    text, known = _KNOWN
    if not np.allclose(peer.embed([text]).vectors[0][: len(known)], known, atol=3e-3):
        raise Failure("its vector is not the model's")
    times, paragraphs = [], _paragraphs(texts)
    for number in range(SHORT_REPEATS):
        start = perf_counter()
        tokens = peer.embed([texts.questions[number % len(texts.questions)]]).tokens
        times.append(perf_counter() - start)
    peer.embed(paragraphs[:20])
    start = perf_counter()
    total = peer.embed(paragraphs).tokens
    return {
        "paragraphs": Reading(total / (perf_counter() - start), "tok/s", total),
        "one short text": Reading(median(times), "s", tokens),
    }


def _seconds(peer: Framed, request: dict[str, Any]) -> float:
    start = perf_counter()
    peer.write(json.dumps(request).encode() + b"\n")
    if (reply := peer.frame()).startswith(b'{"error"'):
        raise Failure(reply.decode())
    return perf_counter() - start


def score(peer: Peer, texts: Texts, ruler: Ruler) -> Readings:
    """Each prompt starts with its own number, so none is found in the cache."""
    assert isinstance(peer, Framed)
    continuations = [ruler.cut(f" {each}", CONTINUATION_TOKENS) for each in texts.questions[:4]]
    alone, scored = [], []
    for number in range(PAIRS):
        first, second = (ruler.cut(f"{x}{number} {texts.system}", PROMPT_TOKENS) for x in "12")
        request = {"method": "generate", "prompt": first, "options": {"max_tokens": 1}}
        alone.append(_seconds(peer, request))
        request = {"method": "score", "prompt": second, "continuations": continuations}
        scored.append(_seconds(peer, request))
    return {
        "prompt alone": Reading(median(alone), "s", PROMPT_TOKENS),
        "four continuations": Reading(median(scored), "s", PROMPT_TOKENS),
    }
