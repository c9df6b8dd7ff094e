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


# Each is a usual size, and the requests for a given size.
CASES = {
    "prompt tokens": (8000, lambda n: [generate(text(n), max_tokens=1)]),
    "messages": (400, lambda n: [chat([user(text(9)), assistant("a")] * (n // 2), max_tokens=1)]),
    "tools": (50, lambda n: [chat("a", {"tools": list(map(tool, range(n)))}, max_tokens=1)]),
    "reply tokens": (2000, lambda n: [generate(text(9), max_tokens=n, speculate=False)]),
    "queued requests": (400, lambda n: [generate(text(9), max_tokens=8) for _ in range(n)]),
}


def seconds(host, requests):
    process = psutil.Process(host.process.pid)
    before = sum(process.cpu_times()[:2])
    for answer in host.together(requests):
        assert answer.type == "done", answer.error
    return sum(process.cpu_times()[:2]) - before


if __name__ == "__main__":
    # Attention over the whole context is quadratic in itself, so every layer here has a window.
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_models.build("sliding", scratch, layers=2, context=1 << 17)
        config = model / "config.json"
        config.write_text(config.read_text().replace('pattern": 2', 'pattern": 3'))
        with Host(model) as host:
            for name, (size, requests) in CASES.items():
                _, usual, large = (seconds(host, requests(n)) for n in (size, size, 10 * size))
                print(f"{size} {name}: {usual:.2f} s; ten times as many: {large:.2f} s", flush=True)
