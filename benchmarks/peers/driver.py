"""The driver, through the raw pipe and through its command line."""

import json
import re
import sys
from time import perf_counter
from typing import Any

from benchmarks.peers.base import Answer, Ask, Failure, Framed, Peer

COMMAND = (sys.executable, "-m", "mlx_driver")


def options(ask: Ask, speculate: bool) -> dict[str, Any]:
    chosen = {
        "max_tokens": ask.max_tokens,
        "temperature": ask.temperature,
        "top_p": ask.top_p,
        "top_k": 0,
        "logit_bias": ask.logit_bias,
        "seed": 1,
        "num_beams": ask.beams,
        "speculate": speculate,
    } | ({"stream_tool_calls": True} if ask.tools else {})
    schema = {"response_format": {"type": "json_schema", "schema": ask.schema}}
    return chosen | schema if ask.schema else chosen


def _message(events: list[Any]) -> dict[str, Any]:
    def text(kind: str) -> str:
        return "".join(event["text"] for event in events if event["type"] == kind)

    calls = [
        {"id": event["call_id"], "function": {key: event[key] for key in ("name", "arguments")}}
        for event in events
        if event["type"] == "tool_call"
    ]
    said = {"content": text("text"), "reasoning_content": text("reasoning"), "tool_calls": calls}
    return {"role": "assistant", **said}


class Pipe(Framed):
    flags: tuple[str, ...] = ()
    speculates = True

    def start(self) -> None:
        disk = ("--cache-dir", self.setup.scratch / "cache") if self.setup.durable else ()
        self.spawn(*COMMAND, self.setup.model, *self.flags, *disk)
        self.call("capabilities")

    def wait_until_loaded(self) -> None:
        self.call("ready")

    def restart(self) -> None:
        self.finish()
        self.start()

    def call(self, method: str) -> Any:
        self._send([{"id": method, "method": method}])
        while (event := self._event())["type"] != "done":
            pass
        return event["result"]

    def ask(self, asks: list[Ask]) -> list[Answer]:
        start = perf_counter()
        self._send(
            [
                {
                    "id": number,
                    "method": "chat",
                    "messages": ask.messages,
                    "tools": ask.tools or None,
                    "primer": ask.primer or None,
                    "images": [ask.image] if ask.image else [],
                    "options": options(ask, self.setup.speculate and self.speculates),
                }
                for number, ask in enumerate(asks)
            ]
        )
        events: list[list[Any]] = [[] for _ in asks]
        firsts: dict[int, float] = {}
        answers: dict[int, Answer] = {}
        while len(answers) < len(asks):
            event = self._event()
            number, now = event["id"], perf_counter() - start
            if event["type"] != "progress":
                firsts.setdefault(number, now)
                events[number].append(event)
            if event["type"] == "done":
                kinds, said = ("prompt", "cached", "generation"), _message(events[number])
                prompt, cached, generated = (event[f"{kind}_tokens"] for kind in kinds)
                times = firsts[number], now
                answers[number] = Answer(said["content"], *times, prompt, cached, generated, said)
        return [answers[number] for number in range(len(asks))]

    def _send(self, requests: list[dict[str, Any]]) -> None:
        self.write("".join(json.dumps(request) + "\n" for request in requests).encode())

    def _event(self) -> Any:
        event = json.loads(self.frame())
        if event["type"] == "error":
            raise Failure(event["error"])
        return event


class NoSpeculation(Pipe):
    speculates = False


class StockOps(Pipe):
    """The code that Metal and CUDA run."""

    flags = ("--stock-ops",)


class Serial(Pipe):
    def ask(self, asks: list[Ask]) -> list[Answer]:
        return [Pipe.ask(self, [ask])[0] for ask in asks]


class CommandLine(Peer):
    """`mlx-driver run`: a process for each question, which is part of its time."""

    def start(self) -> None:
        pass

    def ask(self, asks: list[Ask]) -> list[Answer]:
        (ask,) = asks
        flag = {"system": "--system", "user": "--prompt"}
        texts = [f"{flag[message['role']]}={message['content']}" for message in ask.messages]
        sampling = ("--max-tokens", ask.max_tokens, "--temperature", ask.temperature)
        start = perf_counter()
        self.spawn(*COMMAND, "run", self.setup.model, *texts, *sampling)
        self.end_input()
        text = self.read()
        first = last = perf_counter() - start
        while data := self.read():
            text, last = text + data, perf_counter() - start
        self.finish()
        counts = re.search(r"prompt (\d+) tokens \((\d+) cached\).*reply (\d+) tokens", self.log)
        if not counts:
            raise self.died()
        prompt, cached, generated = map(int, counts.groups())
        return [Answer(text.decode(), first, last, prompt, cached, generated)]
