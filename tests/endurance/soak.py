"""Mixed requests, cancels and bad lines through one driver: python -m tests.endurance.soak [N]."""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from tests import tiny_models
from tests.host import META, Host, chat, generate, system, user

WAVE = 50
BAD_LINES = [b'{"method": "chat", oops\n', b"[1]\n", b'{"a": "\xff"}\n', b'{"id": 1.5}\n']
BAD_REQUESTS = [chat("a", max_tokens=0), generate([-1]), generate("a" * 5000), {"method": "?"}]
VARIANTS = [
    {},
    {"temperature": 1, "seed": 3},
    {"num_beams": 2},
    {"stop": ["e", "#"]},
    {"repetition_penalty": 1.3},
    {"response_format": {"type": "regex", "pattern": "[a-f]{3,9}"}},
]


def requests_for(rng, count):
    """Chats that share a few system prompts, and together overflow the cache."""

    def text(most):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(1, most)))

    rules = [system(text(200)) for _ in range(6)]
    return [
        chat([rng.choice(rules), user(text(80))], max_tokens=12, **rng.choice(VARIANTS))
        for _ in range(count)
    ]


def check(request, expected, text, reason, cancelled):
    if reason != "cancelled":
        assert text == expected, request
    else:
        assert cancelled, request
        # An invalid request that is cancelled before it is read has no text.
        assert not text or "num_beams" in request["options"] or expected.startswith(text), request


def wave(host, rng, cases, tally):
    """Every frame must belong to an open request, so a second ending fails."""
    plain, tagged, cancelled, unnamed = [], {}, set(), 0
    for _ in range(WAVE):
        request, expected = case = rng.choice(cases)
        kind = rng.choices(["tagged", "plain", "invalid", "bad line"], [70, 15, 8, 7])[0]
        tally[kind] += 1
        if kind == "bad line":
            host.write(rng.choice(BAD_LINES))
            unnamed += 1
        elif kind == "plain":
            host.write(request)
            plain.append(case)
        elif kind == "invalid":
            tagged[host.send(**rng.choice(BAD_REQUESTS))] = None, None, []
        else:
            tagged[host.send(**request)] = request, expected, []
    doomed = {each for each in tagged if rng.random() < 0.2}
    for each in sorted(doomed)[::2]:  # The others are cancelled at their first event.
        host.cancel(each)
        cancelled.add(each)
    while plain or tagged or unnamed:
        frame = host.frame()
        if META in frame:
            assert frame.split(META)[0] == plain.pop(0)[1]
            continue
        event = json.loads(frame)
        if (key := event["id"]) is None:
            assert unnamed and event["code"] == "invalid_request", event
            unnamed -= 1
            continue
        request, expected, parts = tagged[key]
        if key in doomed - cancelled:
            host.cancel(key)
            cancelled.add(key)
        if event["type"] == "text":
            parts.append(event["text"])
        elif event["type"] == "error":
            assert request is None and event["code"] != "internal", event
            del tagged[key]
        elif event["type"] == "done":
            check(request, expected, "".join(parts), event["finish_reason"], key in cancelled)
            tally["ended as cancelled"] += event["finish_reason"] == "cancelled"
            del tagged[key]


def run(model, folder, count):
    """The requests by kind, and the driver's (resident MiB, descriptors) after each tenth."""
    rng, tally, usage = random.Random(0), Counter(), []
    requests = requests_for(rng, max(count // 25, 10))
    with Host(model, "--cache-memory", "0") as cold:
        cases = [(request, cold.ask(**request).text) for request in requests]
    flags = ("--cache-memory", "2MiB", "--cache-dir", folder, "--cache-disk", "4MiB")
    with Host(model, *flags) as host:
        host.ask("ready")
        process = psutil.Process(host.process.pid)
        for _ in range(10):
            for _ in range(max(count // WAVE // 10, 1)):
                wave(host, rng, cases, tally)
            usage.append((process.memory_info().rss >> 20, process.num_fds()))
        assert set(host.stats()["queue"].values()) == {0}
    assert (host.process.returncode, "Traceback" in host.stderr) == (0, False)
    # A cache write in progress holds a few descriptors.
    assert usage[-1][1] <= usage[0][1] + 4, usage
    assert usage[-1][0] <= 1.1 * usage[4][0], usage
    return dict(tally), usage


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_models.build("sliding", Path(scratch, "model"), layers=2)
        tally, usage = run(model, Path(scratch, "cache"), int((sys.argv[1:] or [10_000])[0]))
    print(f"requests: {tally}\n(resident MiB, descriptors) after each tenth: {usage}")
