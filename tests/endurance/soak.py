"""Mixed requests, cancels and bad lines through one driver that is short of memory.

python -m tests.endurance.soak [REQUESTS] [KIND...], for each kind of model on both paths.
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import psutil
import pytest

from tests import tiny_models, tiny_vision
from tests.host import META, Host, chat, generate, system, user

KINDS = "sliding", "hybrid", "vlm"
IN_FLIGHT = 40
OVERTAKEN = 10 * IN_FLIGHT  # The most later requests that may end before any one does.
ROOM = 1200 << 10  # Beyond the weights: enough for a dozen of the requests at once.
BAD_LINES = [b'{"method": "chat", oops\n', b"[1]\n", b'{"a": "\xff"}\n', b'{"id": 1.5}\n']
BAD_REQUESTS = [chat("a", max_tokens=0), generate([-1]), generate("a" * 5000), {"method": "?"}]
RECORD = {
    "type": "object",
    "properties": {"n": {"enum": [1, 20, 300]}, "ok": {"type": "boolean"}},
    "required": ["n", "ok"],
    "additionalProperties": False,
}
TOOL = {"name": "note", "parameters": RECORD}
VARIANTS = [
    {},
    {"max_tokens": 300},
    {"temperature": 1, "top_p": 0.9, "seed": 3},
    {"num_beams": 2},
    {"stop": ["e", "#"]},
    {"repetition_penalty": 1.3},
    {"response_format": {"type": "regex", "pattern": "[a-f]{3,9}"}},
    {"response_format": {"type": "json_schema", "schema": RECORD}, "max_tokens": 60},
    {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 120},
]


def requests_for(kind, rng, count, folder):
    """Requests that share a few system prompts, and together overflow the cache."""

    def text(most):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(1, most)))

    def one():
        options, fields = {"max_tokens": 12} | rng.choice(VARIANTS), {}
        messages = [rng.choice(rules), user(text(80))]
        if rng.random() < 0.1:
            return {"method": "score", "messages": messages, "continuations": [text(9), text(9)]}
        if "tool_choice" in options:
            fields["tools"] = [TOOL]
        if kind == "vlm" and rng.random() < 0.5:
            messages[1] = tiny_vision.showing(None, text(20))
            fields["images"] = [tiny_vision.picture(folder, rng.randrange(8))]
        return chat(messages, fields, **options)

    rules = [system(text(200)) for _ in range(6)]
    return [one() for _ in range(count)]


def numbers(value):
    if isinstance(value, dict | list):
        return [
            x
            for each in (value.values() if isinstance(value, dict) else value)
            for x in numbers(each)
        ]
    return [float(value)]


def outcome(events):
    """The text, the calls and the numbers of a tagged reply."""
    text = "".join(event["text"] for event in events if event["type"] == "text")
    calls = [(each["name"], each["arguments"]) for each in events if each["type"] == "tool_call"]
    return text, calls, numbers(events[-1].get("result", []))


@dataclass
class Open:
    number: int  # Of the requests that were sent before it.
    request: dict | None = None  # None for an invalid one.
    expected: tuple = ()
    events: list = field(default_factory=list)
    doomed: bool = False
    cancelled: bool = False
    sent: float = field(default_factory=time.monotonic)

    def check(self):
        (text, calls, values), last = outcome(self.events), self.events[-1]
        if last["type"] == "error":
            assert self.request is None and last["code"] != "internal", last
        elif last.get("finish_reason") == "cancelled":
            assert self.cancelled, self.request
            options = self.request.get("options", {})
            assert {"num_beams", "tool_choice"} & options.keys() or self.expected[0].startswith(
                text
            )
        else:
            assert (text, calls) == self.expected[:2], (self.request, text, self.expected)
            assert values == pytest.approx(self.expected[2], abs=2e-3), self.request


class Load:
    """Keeps requests in flight. A frame must belong to an open one, so a second ending fails."""

    def __init__(self, host, rng, cases):
        self.host, self.rng, self.cases = host, rng, cases
        self.tagged, self.plain, self.unnamed = {}, deque(), 0
        self.tally, self.sent, self.longest_wait = Counter(), 0, 0.0

    @property
    def in_flight(self):
        return len(self.tagged) + len(self.plain) + self.unnamed

    def send(self):
        host, rng = self.host, self.rng
        request, expected = rng.choice(self.cases)
        kind = rng.choices(["tagged", "plain", "invalid", "bad line"], [70, 15, 8, 7])[0]
        if kind == "plain" and (request["method"] != "chat" or "tools" in request):
            kind = "tagged"
        self.tally[kind] += 1
        self.sent += 1
        if kind == "bad line":
            host.write(rng.choice(BAD_LINES))
            self.unnamed += 1
        elif kind == "plain":
            host.write(request)
            self.plain.append(Open(self.sent, request, expected))
        elif kind == "invalid":
            self.tagged[host.send(**rng.choice(BAD_REQUESTS))] = Open(self.sent)
        else:
            self.tagged[key := host.send(**request)] = Open(self.sent, request, expected)
            self.tagged[key].doomed = rng.random() < 0.2
            if rng.random() < 0.5:  # The others are cancelled at their first event.
                self.cancel_if_doomed(key)

    def cancel_if_doomed(self, key):
        if (own := self.tagged[key]).doomed and not own.cancelled:
            own.cancelled = True
            self.host.cancel(key)

    def receive(self):
        frame = self.host.frame()
        if META in frame:
            assert frame.split(META)[0] == self.plain[0].expected[0], self.plain[0].request
            return self.ended(self.plain.popleft())
        event = json.loads(frame)
        if (key := event["id"]) is None:
            assert self.unnamed and event["code"] == "invalid_request", event
            self.unnamed -= 1
            return
        self.cancel_if_doomed(key)
        self.tagged[key].events.append(event)
        if event["type"] in ("done", "error"):
            self.tagged[key].check()
            self.tally["ended as cancelled"] += event.get("finish_reason") == "cancelled"
            self.ended(self.tagged.pop(key))

    def ended(self, own):
        assert self.sent - own.number <= OVERTAKEN + IN_FLIGHT, own.request
        self.longest_wait = max(self.longest_wait, time.monotonic() - own.sent)

    def run(self, count):
        for _ in range(count):
            self.send()
            while self.in_flight >= IN_FLIGHT:
                self.receive()


def run(kind, folder, count, *path):
    """The requests by kind, the longest wait, and (resident MiB, descriptors) after each tenth."""
    rng, usage = random.Random(0), []
    model = tiny_models.build(kind, folder / "model", layers=2)
    requests = requests_for(kind, rng, min(max(count // 25, 20), 200), folder)
    with Host(model, *path, "--cache-memory", "0") as cold:
        answers = [cold.ask(**request) for request in requests]
        assert {answer.type for answer in answers} == {"done"}
        cases = [(each, outcome(x.events)) for each, x in zip(requests, answers, strict=True)]
        memory = cold.stats()["memory"]["weights"] + ROOM
    flags = ("--memory", memory, "--cache-dir", folder / "cache", "--cache-disk", "4MiB")
    with Host(model, *path, *flags) as host:
        host.ask("ready")
        process, load = psutil.Process(host.process.pid), Load(host, rng, cases)
        for _ in range(10):
            load.run(count // 10)
            usage.append((process.memory_info().rss >> 20, process.num_fds()))
        while load.in_flight:
            load.receive()
        assert set(host.stats()["queue"].values()) == {0}
    assert (host.process.returncode, "Traceback" in host.stderr) == (0, False)
    # Cache files that are being read or written hold a few descriptors.
    assert usage[-1][1] <= usage[0][1] + 8, usage
    assert usage[-1][0] <= 1.1 * usage[4][0], usage
    return dict(load.tally), round(load.longest_wait, 1), usage


if __name__ == "__main__":
    total, *kinds = sys.argv[1:] or [5000]
    for kind, path in product(kinds or KINDS, [(), ("--stock-ops",)]):
        with tempfile.TemporaryDirectory() as scratch:
            tally, wait, usage = run(kind, Path(scratch), int(total), *path)
        print(
            kind, *path, f"{tally}; longest wait {wait} s; (MiB, descriptors) {usage}", flush=True
        )
