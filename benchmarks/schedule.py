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
from benchmarks.peers import clients, driver, embedders, libraries, metered, servers
from benchmarks.peers.base import Ask, Failure, Peer, Setup, Unavailable
from benchmarks.probes import PROBES
from benchmarks.report import figure
from benchmarks.results import Results, Section, Series
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS, Model, Workload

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
    "mlx-lm-batch": libraries.BatchedLm,
    "driver-metered": metered.MeteredPipe,
    "mlx-lm-server-metered": metered.MeteredServer,
    "mlx-lm-server": servers.MlxServer,
    "mlx-lm-server-blas": servers.MlxServerWithBlas,
    "mlx-vlm": libraries.StockVlm,
    "driver-embed": embedders.Driver,
    "driver-embed-bf16": embedders.NarrowDriver,
    "onnxruntime": embedders.Onnx,
    "onnxruntime-unbatched": embedders.UnbatchedOnnx,
    "llama-server-embed": embedders.LlamaServer,
}
# Each part takes minutes. Their result files merge into one report.
PARTS = {
    "headline": "bandwidth 16-bit 4-bit agent agent-4-bit",
    "features": "start-up long-prefix batch shared-prefix rewrite extract prose beams steps "
    "steps-4-bit memory",
    "sizes": "medium medium-4-bit agent-medium large large-4-bit tool-loop tool-calls",
    "shapes": "experts experts-mxfp4 hybrid",
    "accuracy": "precision precision-4-bit",
    "stock": "agent-small agent-stock start-up-small prefill decode decode-4-bit beams-small "
    "overhead overhead-batch overhead-deep hybrid-small image image-small",
    "retrieval": "embed score",
    "gpu": " ".join(GPU_WORKLOADS),
    "clients": "agent-clients client ways-in ways-in-tiny",
}
PARTS["all"] = " ".join([*WORKLOADS, *PROBES])
ROUNDS = 3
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
        chosen = (name for part in self._args.only for name in PARTS.get(part, part).split())
        for name in dict.fromkeys(chosen):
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
        rounds = args.rounds or (1 if workload.once else ROUNDS)
        for number in range(rounds):
            for peer, series in list(section.peers.items())[:: -1 if number % 2 else 1]:
                once = self._cpu and PEERS[peer].slow_on_cpu and not workload.quick
                if series.skipped or series.failed or (once and number != rounds // 2):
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
        about, measure, model = PROBES[name]
        section = self._results.workloads[name] = Section(about, peers={"driver": Series()})
        with self._recording(name, "driver", shown := section.peers["driver"]):
            measured = measure(self._model(model), self._texts)
            section.peers = {peer: Series([readings]) for peer, readings in measured.items()}
            shown.rounds = [{f"{p} {k}": v for p, own in measured.items() for k, v in own.items()}]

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
        if issubclass(kind, servers.LlamaServer | embedders.LlamaServer):
            return kind(setup, args.llama_server, args.llama_dtype, args.llama_args)
        if kind is servers.MlxServerWithBlas:
            return servers.MlxServerWithBlas(setup, args.blas)
        return kind(setup)

    def _model(self, kind: Model) -> Path:
        args = self._args
        ways: dict[str, Callable[[], Path]] = {
            "main": lambda: models.locate(args.model),
            "small": lambda: models.locate(args.small_model if self._cpu else args.model),
            "medium": lambda: models.locate(args.medium_model),
            "large": lambda: models.locate(args.large_model),
            "tiny": lambda: models.random("llama"),
            "tiny-deep": lambda: models.random("llama", "--layers=28"),
            "tiny-hybrid": lambda: models.random("hybrid", *HYBRID),
            "vision": lambda: models.locate(args.vision_model),
            "embedder": lambda: models.locate(embedders.MODEL),
            "one-tile": lambda: models.one_tile(self._model("vision")),
        }
        if kind.endswith("4-bit"):
            return models.converted(ways[kind.removesuffix("4-bit")[:-1] or "main"](), "4-bit")
        return ways[kind]() if kind in ways else models.shaped(kind, ways["main"]())
