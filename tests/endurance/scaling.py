"""Time and memory at a usual size and at ten times it: python -m tests.endurance.scaling."""

import random
import tempfile
import threading

import psutil

from tests import tiny_encoders, tiny_models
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


def one(method, **fields):
    return [{"method": method, **fields}]


def texts(count, length=100):
    return [text(length) for _ in range(count)]


# For each model, the cases. Each is a usual size, and the requests for a given size.
CASES = {
    "sliding": {
        "prompt tokens": (8000, lambda n: rendered(chat(text(n)))),
        "messages": (400, lambda n: rendered(chat([user(text(9)), assistant("a")] * (n // 2)))),
        "tools": (50, lambda n: rendered(chat("a", {"tools": list(map(tool, range(n)))}))),
        "reply tokens": (1000, lambda n: [generate(text(9), max_tokens=n, speculate=False)]),
        "queued requests": (400, lambda n: [generate(text(9), max_tokens=8) for _ in range(n)]),
        "continuations": (400, lambda n: one("score", prompt=text(999), continuations=texts(n, 9))),
        "tokens of a continuation": (
            1000,
            lambda n: one("score", prompt="a", continuations=[text(n)]),
        ),
        "prompt_logprobs": (1000, lambda n: [generate(text(n), max_tokens=1, prompt_logprobs=5)]),
    },
    "modernbert": {
        "texts to embed": (1600, lambda n: one("embed", input=texts(n))),
        "embed requests": (400, lambda n: [one("embed", input=each)[0] for each in texts(n)]),
        "tokens of each of 20 texts": (800, lambda n: one("embed", input=texts(20, n))),
        "characters to truncate": (2 << 20, lambda n: one("embed", input=text(n), truncate=True)),
    },
    "bert-reranker": {
        "documents": (1600, lambda n: one("rerank", query=text(40), documents=texts(n))),
    },
}
CAP = "256MiB"


def measure(model, warm_up, requests):
    """The processor's seconds, and how far resident memory rose in MiB, in a new driver."""
    with Host(model, "--memory", CAP) as host:
        host.together(warm_up)
        process, done = psutil.Process(host.process.pid), threading.Event()
        seconds, resident = sum(process.cpu_times()[:2]), [process.memory_info().rss]

        def watch():
            while not done.wait(0.005):
                resident.append(process.memory_info().rss)

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        answers = host.together(requests)
        done.set()
        watcher.join()
        assert all(answer.type == "done" for answer in answers), answers[0].events[-1]
        return sum(process.cpu_times()[:2]) - seconds, (max(resident) - resident[0]) >> 20


def build(kind, scratch):
    if kind not in tiny_encoders.KINDS:
        return tiny_models.build(kind, scratch, layers=2, context=1 << 17)
    folder = tiny_encoders.build(kind, scratch, max_position_embeddings=8192)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8192}')
    return folder


if __name__ == "__main__":
    for kind, cases in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = build(kind, scratch)
            for name, (size, requests) in cases.items():
                usual, large = (
                    "{:.2f} s, {} MiB".format(*measure(model, requests(size // 10), requests(n)))
                    for n in (size, 10 * size)
                )
                print(f"{size} {name}: {usual}; ten times as many: {large}", flush=True)
