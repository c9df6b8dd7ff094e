"""Runs the workloads. Only one peer exists at a time, and peers take turns round by round."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from time import perf_counter

from benchmarks import models, texts
from benchmarks.peers import clients, driver, libraries, servers
from benchmarks.peers.base import Ask, Failure, Peer, Setup, Unavailable
from benchmarks.probes import PROBES
from benchmarks.report import figure
from benchmarks.results import Results, Section, Series
from benchmarks.workloads import WORKLOADS, Model, Workload

PEERS: dict[str, type[Peer]] = {
    "driver": driver.Pipe,
    "driver-no-speculation": driver.NoSpeculation,
    "driver-serial": driver.Serial,
    "driver-stock-ops": driver.StockOps,
    "node": libraries.NodeClient,
    "python": clients.Threads,
    "serve": clients.Serve,
    "cli": driver.CommandLine,
    "llama-server": servers.LlamaServer,
    "mlx-lm": libraries.StockLm,
    "mlx-lm-uncached": libraries.UncachedLm,
    "mlx-lm-server": servers.MlxServer,
    "mlx-lm-server-blas": servers.MlxServerWithBlas,
    "mlx-vlm": libraries.StockVlm,
}
HYBRID = "--hidden=512", "--layers=8", "--heads=4", "--dtype=bfloat16"
# It shares no words with the prompts, so it leaves nothing to reuse or to draft from.
WARM_UP = Ask([texts.message("system", "Hi"), texts.message("user", "Count: 1 2")], 3)


class Schedule:
    def __init__(self, args: argparse.Namespace, results: Results) -> None:
        self._args = args
        self._results = results
        self._texts = texts.load(args.texts)
        self._cpu = results.conditions.device == "cpu"

    def run(self) -> None:
        for name in self._args.only:
            if name in PROBES:
                self._probe(name)
            else:
                self._race(name, WORKLOADS[name])

    def _race(self, name: str, workload: Workload) -> None:
        args, peers = self._args, workload.peers.split()
        if args.full or not self._cpu:
            peers += workload.too_slow.split()
        if not peers:
            return
        section = self._results.workloads[name] = Section(workload.about)
        section.peers = {peer: Series() for peer in peers if peer in args.peers}
        for number in range(args.rounds):
            for peer, series in list(section.peers.items())[:: -1 if number % 2 else 1]:
                once = self._cpu and PEERS[peer].slow_on_cpu and not workload.quick
                if series.skipped or series.failed or (once and number != args.rounds // 2):
                    continue
                with self._recording(name, peer, series), tempfile.TemporaryDirectory() as scratch:
                    model = self._model(workload.model)
                    section.weight_bytes = models.weight_bytes(model)
                    needs = workload.speculate, workload.durable, workload.parallel
                    running = self._peer(peer, Setup(model, Path(scratch), *needs))
                    ruler = texts.Ruler(model)
                    try:
                        if workload.started:
                            running.start()
                            running.wait_until_loaded()
                            running.one(WARM_UP)
                        series.rounds.append(workload.run(running, self._texts, ruler))
                    finally:
                        running.stop()

    def _probe(self, name: str) -> None:
        about, measure = PROBES[name]
        section = self._results.workloads[name] = Section(about, peers={"driver": Series()})
        with self._recording(name, "driver", section.peers["driver"]):
            measured = measure(self._model("main"), self._texts)
            section.peers = {peer: Series([readings]) for peer, readings in measured.items()}

    @contextmanager
    def _recording(self, name: str, peer: str, series: Series) -> Iterator[None]:
        start, outcome = perf_counter(), ""
        try:
            yield
            last = series.rounds[-1] if series.rounds else {}
            outcome = "; ".join(f"{key} {figure(v.value)} {v.unit}" for key, v in last.items())
        except Unavailable as error:
            outcome = series.skipped = f"skipped: {error}"
        except (Failure, OSError, HTTPException) as error:
            outcome = series.failed = f"failed: {error}"
        seconds = perf_counter() - start
        self._results.workloads[name].seconds += seconds
        print(f"{name}, {peer} ({seconds:.0f} s): {outcome}", file=sys.stderr)
        if self._args.json:
            self._results.save(self._args.json)

    def _peer(self, name: str, setup: Setup) -> Peer:
        args, kind = self._args, PEERS[name]
        if kind is servers.LlamaServer:
            return servers.LlamaServer(setup, args.llama_server, args.llama_dtype, args.llama_args)
        if kind is servers.MlxServerWithBlas:
            return servers.MlxServerWithBlas(setup, args.blas)
        return kind(setup)

    def _model(self, kind: Model) -> Path:
        args = self._args
        ways: dict[Model, Callable[[], Path]] = {
            "main": lambda: models.locate(args.model),
            "4-bit": lambda: models.converted(self._model("main"), "4-bit"),
            "larger": lambda: models.locate(args.larger_model),
            "tiny": lambda: models.random("llama"),
            "hybrid": lambda: models.random("hybrid", *HYBRID),
            "vision": lambda: models.locate(args.vision_model),
            "one-tile": lambda: models.one_tile(self._model("vision")),
        }
        return ways[kind]()
