"""kill -9 in the middle of cache writes: python -m tests.endurance.kills [N]."""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from mlx_driver.backends.prefix_cache.format import Reader
from tests import tiny_models
from tests.host import Host, chat, system, user


def drafts(folder):
    """The files being written, each with what tells it from an earlier one of its name."""
    found = set()
    for path in folder.rglob("*.tmp"):
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        found.add((path, status.st_ino, status.st_mtime_ns))
    return found


def kill_while_writing(host, request, folder):
    """The driver is stopped while we look, so a draft that we see is one that the kill cuts off."""
    old, pid = drafts(folder), host.process.pid
    while True:
        host.write(request())
        deadline = time.monotonic() + 0.1
        while time.monotonic() < deadline:
            if drafts(folder) - old:
                os.kill(pid, signal.SIGSTOP)
                os.waitpid(pid, os.WUNTRACED)
                if drafts(folder) - old:
                    host.process.kill()
                    return
                os.kill(pid, signal.SIGCONT)
        host.frame()


def run(model, scratch, count):
    """Each new driver answers from what the last one left, and is then killed in its turn."""
    rng, tally = random.Random(0), Counter()
    files, managed = scratch / "files", scratch / "managed"
    files.mkdir()
    managed.mkdir()
    path, sent = files / "prompt.cache", []

    def messages():
        sent.append([system("".join(rng.choices("abcdef ", k=600))), user("Why?")])
        return sent[-1]

    def prefill():
        return {"method": "cache_prefill", "cache_path": str(path), "messages": messages()}

    routes = [(prefill, files), (lambda: chat(messages(), max_tokens=1), managed)]
    with Host(model, "--cache-memory", "0") as cold:
        for turn in range(count + 1):
            with Host(model, "--cache-dir", managed, "--cache-disk", "8MiB") as host:
                if not turn:
                    host.ask(**prefill())
                with Reader(path) as reader:
                    held = bytes(key for key in reader.keys.tolist() if key < 256).decode()
                saved = next(each for each in sent if each[0]["content"] in held)
                answer = host.chat(saved, {"cache_path": str(path)})
                assert (answer.text, answer.cache_loaded) == (cold.chat(saved).text, True)
                answer = host.chat(sent[-1])
                assert answer.text == cold.chat(sent[-1]).text
                assert "not using" not in host.stderr, host.stderr
                tally["answers checked"] += 2
                if turn < count:
                    request, folder = routes[turn % 2]
                    kill_while_writing(host, request, folder)
                    tally[f"kills while writing {folder.name}"] += 1
            left = len(drafts(scratch))
            tally["most drafts left"] = max(tally["most drafts left"], left)
            assert left <= 3
    return dict(tally)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_models.build("llama", Path(scratch, "model"), layers=2)
        print(run(model, Path(scratch), int((sys.argv[1:] or [200])[0])))
