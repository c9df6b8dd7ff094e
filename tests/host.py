"""A host for the tests: the real driver in a subprocess, spoken to through real pipes."""

import itertools
import json
import os
import re
import select
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from dataclasses import dataclass

META = "\x1e__META__:"
TIMEOUT = 300


def command(*arguments):
    return [sys.executable, "-m", "mlx_driver", *map(str, arguments)]


def without_gpu_notes(stderr):
    """What a start says of a GPU's kernels depends on the machine."""
    return re.sub(r"mlx-driver: (compiling GPU|not using [\w ]+ kernel).*\n", "", stderr)


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@dataclass
class Answer:
    """A whole tagged reply. The fields of its last event read as attributes."""

    events: list

    def __getattr__(self, name):
        assert name in self.events[-1], self.events[-1]
        return self.events[-1][name]

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def text(self):
        assert self.type == "done", self.events[-1]
        return "".join(event["text"] for event in self.of_type("text"))

    @property
    def tokens(self):
        """Needs the logprobs option."""
        return [entry["id"] for entry in self.logprobs]


class Host:
    def __init__(self, model, *flags, env=None, launch=command, **popen):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            launch(model, *flags),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | (env or {}),
            **popen,
        )
        self._partial = b""
        self._frames = deque()
        self._events = defaultdict(deque)
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.process.kill()
        self.close()

    def close(self):
        """End the input, and return the exit status."""
        self.process.stdin.close()
        while not self.process.stdout.closed and self._read():
            pass
        self.process.stdout.close()
        return self.process.wait(TIMEOUT)

    @property
    def stderr(self):
        return without_gpu_notes(os.pread(self._log.fileno(), 1 << 24, 0).decode())

    def write(self, *requests):
        """Send requests, or raw bytes, in one write."""
        data = b"".join(
            each if isinstance(each, bytes) else json.dumps(each).encode() + b"\n"
            for each in requests
        )
        rest = memoryview(data)
        while rest:
            rest = rest[self.process.stdin.write(rest) :]

    def _read(self):
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "no reply"
        data = self.process.stdout.read(1 << 16)
        *frames, self._partial = (self._partial + data).split(b"\0")
        self._frames += frames
        return data

    def frame(self):
        """The next reply or event, without its NUL."""
        while not self._frames:
            assert self._read(), f"the driver ended: {self.stderr}"
        return self._frames.popleft().decode()

    def plain(self, method, **fields):
        """The JSON reply to a request without an id."""
        self.write({"method": method, **fields})
        return json.loads(self.frame())

    def stream(self):
        """The next plain stream, as its text and its META."""
        frame = self.frame()
        assert META in frame, frame
        text, meta = frame.split(META)
        return text, json.loads(meta)

    def tagged(self, method, **fields):
        """A request with a fresh id, not yet sent."""
        return {"id": next(self._ids), "method": method, **fields}

    def send(self, method, **fields):
        self.write(request := self.tagged(method, **fields))
        return request["id"]

    def cancel(self, request_id):
        self.write({"method": "cancel", "id": request_id})

    def event(self, request_id):
        while not self._events[request_id]:
            event = json.loads(self.frame())
            self._events[event["id"]].append(event)
        return self._events[request_id].popleft()

    def until(self, request_id, *kinds):
        """The request's events up to the first of these types, or its ending."""
        events = [self.event(request_id)]
        while events[-1]["type"] not in (*kinds, "done", "error"):
            events.append(self.event(request_id))
        return events

    def answer(self, request_id):
        events = self.until(request_id)
        assert not self._events.pop(request_id), "events after the ending"
        return Answer(events)

    def ask(self, method, **fields):
        return self.answer(self.send(method, **fields))

    def together(self, requests):
        """Send untagged requests in one write, with ids, and return their answers."""
        requests = [self.tagged(**request) for request in requests]
        self.write(*requests)
        return [self.answer(request["id"]) for request in requests]

    def chat(self, messages, fields=None, **options):
        """Greedy and short unless the options say otherwise."""
        return self.ask(**chat(messages, fields, **options))

    def generate(self, prompt, fields=None, **options):
        return self.ask(**generate(prompt, fields, **options))

    def stats(self):
        return self.ask("stats").result


def _request(method, fields, options):
    return {"method": method, **fields, "options": {"temperature": 0, "max_tokens": 16} | options}


def chat(messages, fields=None, **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return _request("chat", {"messages": messages, **(fields or {})}, options)


def generate(prompt, fields=None, **options):
    return _request("generate", {"prompt": prompt, **(fields or {})}, options)
