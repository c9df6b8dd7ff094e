"""The inside of a Python host program: asks on stdin, answers on stdout."""

import sys
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import msgspec

from benchmarks.peers.base import Answer, Ask


def serve(answer: Callable[[list[Ask]], list[Answer]]) -> None:
    out, sys.stdout = sys.stdout.buffer, sys.stderr
    out.write(b"\0")
    out.flush()
    for line in sys.stdin.buffer:
        out.write(msgspec.json.encode(answer(msgspec.json.decode(line, type=list[Ask]))) + b"\0")
        out.flush()


def timed(start: float, stream: Iterable[Any]) -> tuple[list[Any], float, float]:
    """A stream's items, and the seconds from `start` to its first and to its last."""
    seen = [(item, perf_counter() - start) for item in stream]
    return [item for item, _ in seen], seen[0][1], seen[-1][1]
