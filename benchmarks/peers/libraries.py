"""Peers that are libraries. Each runs in a small host program, which times the calls itself."""

import importlib.util
import shutil
import sys
from typing import Any

import msgspec

from benchmarks.peers.base import ROOT, Answer, Ask, Framed, Unavailable
from benchmarks.peers.driver import options

CLIENT = ROOT / "node-client"


def tsx() -> str:
    path = CLIENT / "node_modules/.bin/tsx"
    if not (shutil.which("node") and path.exists()):
        raise Unavailable("needs Node, and `npm install` in node-client")
    return str(path)


class Hosted(Framed):
    def exchange(self, request: Any) -> list[Answer]:
        self.write(msgspec.json.encode(request) + b"\n")
        return msgspec.json.decode(self.frame(), type=list[Answer])


class NodeClient(Hosted):
    def start(self) -> None:
        disk = [self.setup.scratch / "cache"] if self.setup.durable else []
        host = ROOT / "benchmarks/peers/node_host.mts"
        self.spawn(tsx(), host, sys.executable, self.setup.model, *disk)
        self.frame()

    def restart(self) -> None:
        self.exchange("restart")

    def ask(self, asks: list[Ask]) -> list[Answer]:
        return self.exchange([(ask.messages, options(ask, self.setup.speculate)) for ask in asks])

    def stop(self) -> None:
        # The driver is a grandchild: it has to be gone before the next peer is timed.
        if self.running:
            self.finish()


class StockLm(Hosted):
    """`stream_generate` with a `prompt_cache`, which is trimmed to fit and saved at a restart."""

    slow_on_cpu = True
    library = "mlx_lm"
    flags: tuple[str, ...] = ()

    def start(self) -> None:
        if not importlib.util.find_spec(self.library):
            raise Unavailable(f"{self.library} is not installed")
        host = f"benchmarks.peers.{self.library}_host"
        self.spawn(sys.executable, "-m", host, self.setup.model, self.setup.scratch, *self.flags)
        self.frame()

    def restart(self) -> None:
        self.finish()
        self.start()

    def ask(self, asks: list[Ask]) -> list[Answer]:
        return self.exchange(asks)


class UncachedLm(StockLm):
    flags = ("--uncached",)


class BatchedLm(StockLm):
    """`batch_generate`, with no server around it."""

    flags = ("--batched",)


class StockVlm(StockLm):
    """`stream_generate` with a `PromptCacheState`."""

    library = "mlx_vlm"
