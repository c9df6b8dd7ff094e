"""Soaks an encoder under tight memory: python -m tests.endurance.embeddings [FLAG...]."""

import random
import sys
import tempfile
from collections import Counter

import numpy as np
import psutil

from tests import tiny_encoders
from tests.host import Host

WAVE = 100


def run(model, count, *flags):
    """How the requests ended, and the driver's resident MiB after each wave."""
    rng, tally, resident = random.Random(0), Counter(), []
    texts = ["".join(rng.choices("abcdefg ", k=rng.randrange(200))) for _ in range(50)]
    with Host(model) as cold:
        alone = {text: cold.ask("embed", input=text).result["embeddings"][0] for text in texts}
        memory = cold.stats()["memory"]["weights"] + (4 << 20)
    with Host(model, "--memory", memory, *flags) as host:
        for _ in range(count // WAVE):
            inputs = [rng.choices(texts, k=rng.choice((1, 1, 3, 12))) for _ in range(WAVE)]
            for own in rng.sample(inputs, WAVE // 20):
                own.append("a" * tiny_encoders.LENGTH)
            sent = {host.send("embed", input=own): own for own in inputs}
            for request in (doomed := rng.sample(sorted(sent), WAVE // 5)):
                host.cancel(request)
            for request, own in sent.items():
                ending = host.answer(request).events[-1]
                if "result" in ending:
                    expected = [alone[text] for text in own]
                    assert np.allclose(ending["result"]["embeddings"], expected, atol=1e-5)
                elif "error" in ending:
                    assert ending["code"] == "context_overflow" and own[-1] not in alone, ending
                else:
                    assert ending["finish_reason"] == "cancelled" and request in doomed, ending
                tally[ending.get("code") or ending.get("finish_reason") or "answered"] += 1
            resident.append(psutil.Process(host.process.pid).memory_info().rss >> 20)
        host.ask("stats")
        assert not any(host._events.values()), "a request had a second ending"
    return tally, resident


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        endings, sizes = run(tiny_encoders.build("modernbert", scratch), 10_000, *sys.argv[1:])
    print(f"{dict(endings)}; resident MiB after each tenth: {sizes[9::10]}")
