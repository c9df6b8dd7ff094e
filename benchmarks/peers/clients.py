"""The driver through its Python client, in both forms, and through `mlx-driver serve`."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from benchmarks.peers.base import Answer, Ask, Failure, Peer, Setup
from benchmarks.peers.driver import COMMAND, options
from benchmarks.peers.servers import Server
from mlx_driver import AsyncModel, AsyncStream, DriverError, Model, Result, Stream, load, load_async


def _answer(result: Result[Any], times: list[float], start: float) -> Answer:
    usage, last = result.usage, perf_counter() - start
    counts = usage.prompt_tokens, usage.cached_tokens, usage.generation_tokens
    return Answer(result.text, times[0] - start if times else last, last, *counts)


class _InProcess(Peer):
    """Every piece of text is read as it comes, as by a host that shows it."""

    _model: Any = None

    @property
    def running(self) -> bool:
        return self._model is not None

    def peak_memory(self) -> None:
        return None

    def _options(self) -> dict[str, Any]:
        return {"cache_dir": self.setup.scratch / "cache"} if self.setup.durable else {}

    def _streams(self, asks: list[Ask]) -> list[Any]:
        model: Model | AsyncModel = self._model
        return [model.stream(x.messages, **options(x, self.setup.speculate)) for x in asks]


class Threads(_InProcess):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._pool = ThreadPoolExecutor(64)

    def start(self) -> None:
        self._model = load(self.setup.model, **self._options())

    def stop(self) -> None:
        if self._model:
            self._model.close()
            self._model = None

    def ask(self, asks: list[Ask]) -> list[Answer]:
        start = perf_counter()

        def read(stream: Stream[Any]) -> Answer:
            times = [perf_counter() for _ in stream]
            return _answer(stream.result(), times, start)

        streams = self._streams(asks)
        try:
            return list(self._pool.map(read, streams) if len(asks) > 1 else map(read, streams))
        except DriverError as error:
            raise Failure(str(error)) from None


class Tasks(_InProcess):
    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._model = self._loop.run_until_complete(load_async(self.setup.model, **self._options()))

    def stop(self) -> None:
        if self._model:
            self._loop.run_until_complete(self._model.close())
            self._loop.close()
            self._model = None

    def ask(self, asks: list[Ask]) -> list[Answer]:
        start = perf_counter()

        async def read(stream: AsyncStream[Any]) -> Answer:
            times = [perf_counter() async for _ in stream]
            return _answer(await stream.result(), times, start)

        async def together() -> Iterable[Answer]:
            return await asyncio.gather(*map(read, self._streams(asks)))

        try:
            return list(self._loop.run_until_complete(together()))
        except DriverError as error:
            raise Failure(str(error)) from None


class Serve(Server):
    def launch(self, *address: object) -> None:
        disk = ("--cache-dir", self.setup.scratch / "cache") if self.setup.durable else ()
        self.spawn(*COMMAND, "serve", self.setup.model, *disk, *address, piped=False)

    def extras(self, ask: Ask, lane: int) -> dict[str, Any]:
        return options(ask, self.setup.speculate)

    def stop(self) -> None:
        # The driver is a grandchild: it has to be gone, with its cache written, before the next.
        if self.running:
            self.process.terminate()
            self.process.wait()
        super().stop()

    def peak_memory(self) -> None:
        return None
