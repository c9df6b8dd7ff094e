"""Processor time at a usual size and at ten times it: python -m tests.endurance.scaling."""

import random
import tempfile

import psutil

from tests import tiny_models
from tests.host import Host, assistant, chat, generate, user


def text(length):
    return "".join(random.choices("abcdefg ", k=length))


def tool(number):
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}}
    return {
        "type": "function",
        "function": {"name": f"f{number}{text(4)}", "parameters": parameters},
    }


def rendered(request):
    """All that a chat does before the model runs, since attention is quadratic in itself."""
    return [request | {"method": "render"}] * 20


# Each is a usual size, and the requests for a given size.
CASES = {
    "prompt tokens": (8000, lambda n: rendered(chat(text(n)))),
    "messages": (400, lambda n: rendered(chat([user(text(9)), assistant("a")] * (n // 2)))),
    "tools": (50, lambda n: rendered(chat("a", {"tools": list(map(tool, range(n)))}))),
    "reply tokens": (1000, lambda n: [generate(text(9), max_tokens=n, speculate=False)]),
    "queued requests": (400, lambda n: [generate(text(9), max_tokens=8) for _ in range(n)]),
}


def seconds(host, requests):
    process = psutil.Process(host.process.pid)
    before = sum(process.cpu_times()[:2])
    for answer in host.together(requests):
        assert answer.type == "done", answer.error
    return sum(process.cpu_times()[:2]) - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_models.build("sliding", scratch, layers=2, context=1 << 17)
        with Host(model) as host:
            for name, (size, requests) in CASES.items():
                _, usual, large = (seconds(host, requests(n)) for n in (size, size, 10 * size))
                print(f"{size} {name}: {usual:.2f} s; ten times as many: {large:.2f} s", flush=True)
