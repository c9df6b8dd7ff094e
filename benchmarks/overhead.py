"""What each way in costs: its token rate as a share of the raw pipe's.

Two processes of one driver differ by a few percent, and the machine drifts. So the ways take turns
on the same requests, each turn is divided by the pipe's turn beside it, and all are started afresh
several times.
"""

import random
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import models
from benchmarks.peers import clients
from benchmarks.peers.base import Ask, Peer, Setup
from benchmarks.peers.driver import Pipe
from benchmarks.rates import throughput
from benchmarks.results import Readings, reading
from benchmarks.texts import Texts, message

WAYS: dict[str, type[Peer]] = {
    "driver": Pipe,
    "python": clients.Threads,
    "python-async": clients.Tasks,
    "serve": clients.Serve,
}


def _shares(
    model: Path, texts: Texts, tokens: dict[int, int], starts: int, rounds: int
) -> dict[str, Readings]:
    shares: dict[tuple[str, int], list[float]] = defaultdict(list)
    shuffler = random.Random(0)  # A process that runs twice in a row finds the CPU's caches warm.
    for _ in range(starts):
        with ExitStack() as running:
            peers = {}
            for name, kind in WAYS.items():
                scratch = Path(running.enter_context(tempfile.TemporaryDirectory()))
                peers[name] = peer = kind(Setup(model, scratch))
                running.callback(peer.stop)
                peer.start()
            for streams, length in tokens.items():
                asks = [Ask([message("user", x)], length) for x in texts.questions[:streams]]
                for number in range(-1, rounds):  # The first round fills the caches.
                    order = shuffler.sample([*peers], len(peers))
                    rates = {name: throughput(peers[name], asks).value for name in order}
                    for name in order if number >= 0 else ():
                        shares[name, streams].append(rates[name] / rates["driver"])
    return {
        name: {f"{n} at once": reading(median(shares[name, n]), "x") for n in tokens}
        for name in WAYS
    }


def on_the_model(model: Path, texts: Texts) -> dict[str, Readings]:
    return _shares(model, texts, {1: 48, 8: 32}, starts=5, rounds=5)


def on_a_tiny_model(_: Path, texts: Texts) -> dict[str, Readings]:
    return _shares(models.random("llama"), texts, {1: 256, 8: 48}, starts=5, rounds=12)
