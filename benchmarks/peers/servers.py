"""Peers that serve OpenAI's chat API, each on a free port of 127.0.0.1."""

import json
import os
import socket
import sys
import time
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import psutil

from benchmarks import models
from benchmarks.peers.base import Answer, Ask, Failure, Peer, Setup, Unavailable

HOST = "127.0.0.1"
START_SECONDS = 300
SLOT_TOKENS = 4608


class Server(Peer):
    _port = 0

    @abstractmethod
    def launch(self, *address: object) -> None: ...

    def extras(self, ask: Ask, lane: int) -> dict[str, Any]:
        """More request fields. Lane 0 is the main conversation."""
        return {}

    def start(self) -> None:
        with socket.create_server((HOST, 0)) as unused:
            self._port = unused.getsockname()[1]
        self.launch("--host", HOST, "--port", self._port)
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, Failure):
                return self.call("GET", "/health")
            time.sleep(0.005)
        raise self.died()

    def call(self, method: str, path: str, body: object = None) -> None:
        with closing(self._send(method, path, body)) as connection:
            _response(connection).read()

    def ask(self, asks: list[Ask]) -> list[Answer]:
        return self.chat(asks, time.perf_counter())

    def chat(self, asks: list[Ask], start: float) -> list[Answer]:
        connections = []
        for lane, ask in enumerate(asks, len(asks) > 1):
            primer = [{"role": "assistant", "content": ask.primer}]
            body = {
                "messages": ask.messages + primer * bool(ask.primer),
                "max_tokens": ask.max_tokens,
                "temperature": ask.temperature,
                "top_p": ask.top_p,
                "top_k": 0,
                "min_p": 0.0,
                "logit_bias": ask.logit_bias,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            body |= self.extras(ask, lane)
            connections.append(self._send("POST", "/v1/chat/completions", body))
        with ThreadPoolExecutor(len(asks)) as pool:
            return list(pool.map(lambda connection: _receive(connection, start), connections))

    def _send(self, method: str, path: str, body: object) -> HTTPConnection:
        connection = HTTPConnection(HOST, self._port)
        data = None if body is None else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/json"})
        return connection


def _response(connection: HTTPConnection) -> HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise Failure(f"HTTP {response.status}: {response.read(300).decode(errors='replace')}")
    return response


def _receive(connection: HTTPConnection, start: float) -> Answer:
    text, first, usage = "", 0.0, None
    with closing(connection):
        for line in _response(connection):
            if not line.startswith(b"data: {"):
                continue
            chunk, now = json.loads(line.removeprefix(b"data: ")), time.perf_counter() - start
            if "error" in chunk:
                raise Failure(str(chunk["error"]))
            for choice in chunk["choices"]:
                if piece := choice["delta"].get("content") or choice["delta"].get(
                    "reasoning_content"
                ):
                    text, first = text + piece, first or now
            if usage := chunk.get("usage"):
                break
    if not usage:
        raise Failure("the stream ended early")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    prompt, generated = usage["prompt_tokens"], usage["completion_tokens"]
    return Answer(text, first or now, now, prompt, cached, generated)


class MlxServer(Server):
    """It gets no seed, which would turn its batching off."""

    slow_on_cpu = True

    def launch(self, *address: object) -> None:
        self.serve(self.setup.model, address, dict(os.environ))

    def serve(self, model: Path, flags: tuple[object, ...], env: dict[str, str]) -> None:
        command = (sys.executable, "-m", "mlx_lm", "server", "--model", model)
        tuning = ("--prompt-cache-size", 32, "--log-level", "WARNING")
        self.spawn(*command, *tuning, *flags, env=env, piped=False)


class MlxServerWithBlas(MlxServer):
    """MLX sends only float32 products to BLAS, and a preloaded library takes the bundled one's."""

    def __init__(self, setup: Setup, library: Path | None) -> None:
        super().__init__(setup)
        if not library or sys.platform != "linux":
            raise Unavailable("needs Linux, and libopenblas installed or given by --blas")
        self._library = library
        self._model = models.converted(setup.model, "float32")

    def launch(self, *address: object) -> None:
        # Left to itself, OpenBLAS picks the kernels for this CPU.
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        env["LD_PRELOAD"] = str(self._library)
        self.serve(self._model, (*address, "--prefill-step-size", 256), env)

    def wait_until_loaded(self) -> None:
        # The loader only warns about a library that it cannot preload.
        if "cannot be preloaded" in self.log:
            raise Failure(f"{self._library} could not be preloaded")


class LlamaServer(Server):
    """The host does what the server leaves to it: it pins slots, and saves and restores them."""

    def __init__(self, setup: Setup, program: Path | None, dtype: str, flags: list[str]) -> None:
        super().__init__(setup)
        if not program:
            raise Unavailable("llama-server is not on PATH, and --llama-server is not given")
        self._command = (program, "--model", models.gguf(setup.model, dtype))
        self._flags = flags
        self._to_restore = False

    def launch(self, *address: object) -> None:
        slots = self.setup.parallel + (self.setup.parallel > 1)
        self.spawn(
            *self._command,
            *address,
            *("--threads", psutil.cpu_count(logical=False)),
            *("--parallel", slots, "--ctx-size", slots * SLOT_TOKENS),
            *("--slot-save-path", self.setup.scratch),
            *("--offline", "--no-ui", "--no-warmup", "--fit", "off"),
            *(("--spec-type", "ngram-simple") if self.setup.speculate else ()),
            *self._flags,
            piped=False,
        )

    def extras(self, ask: Ask, lane: int) -> dict[str, Any]:
        schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": ask.schema}}
        # Left unparsed, thinking and calls stay in the history of a template that prints neither.
        raw = {"chat_template_kwargs": {"xml_tools": ask.tools}, "reasoning_format": "none"}
        own = {"id_slot": lane, "seed": 1} | (raw if ask.tools else {})
        return own | ({"response_format": schema} if ask.schema else {})

    def restart(self) -> None:
        self._slot(0, "save")
        super().restart()
        self._to_restore = True

    def ask(self, asks: list[Ask]) -> list[Answer]:
        start = time.perf_counter()
        if self._to_restore:
            self._slot(0, "restore")
            self._to_restore = False
        if len(asks) > 1 and self.setup.durable:  # Side requests start from the main slot's state.
            self._slot(0, "save")
            for lane in range(len(asks)):
                self._slot(lane + 1, "restore")
        return self.chat(asks, start)

    def _slot(self, slot: int, action: str) -> None:
        self.call("POST", f"/slots/{slot}?action={action}", {"filename": "main"})
