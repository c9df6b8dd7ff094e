"""What a run measured, as it is kept in a JSON file."""

import statistics
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from benchmarks.peers.base import Answer

Unit = Literal["s", "tok/s", "MB", "GB/s", "x", "millinats"]


class Reading(Struct):
    """The token counts show whether two peers did the same work."""

    value: float
    unit: Unit
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated: int = 0


def reading(value: float, unit: Unit, *answers: Answer) -> Reading:
    return Reading(
        value,
        unit,
        sum(answer.prompt_tokens for answer in answers),
        sum(answer.cached_tokens for answer in answers),
        sum(answer.generated for answer in answers),
    )


Readings = dict[str, Reading]


class Series(Struct):
    """One peer's rounds of one workload."""

    rounds: list[Readings] = []
    skipped: str = ""
    failed: str = ""

    def readings(self, metric: str) -> list[Reading]:
        return [each[metric] for each in self.rounds if metric in each]


class Section(Struct):
    about: str
    seconds: float = 0.0
    weight_bytes: int = 0
    peers: dict[str, Series] = {}


class Conditions(Struct):
    """Runs can be merged only if these are equal."""

    machine: str
    device: str
    model: str
    texts: str


class Results(Struct):
    conditions: Conditions
    versions: dict[str, str]
    commands: list[str]
    workloads: dict[str, Section] = {}

    def median(self, workload: str, metric: str, peer: str) -> Reading | None:
        series = self.workloads.get(workload, Section("")).peers.get(peer, Series())
        if not (readings := sorted(series.readings(metric), key=lambda each: each.value)):
            return None
        value = statistics.median(each.value for each in readings)
        return msgspec.structs.replace(readings[len(readings) // 2], value=value)

    def save(self, path: Path) -> None:
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_bytes(msgspec.json.encode(self))
        unfinished.replace(path)


def merge(paths: list[Path]) -> Results:
    """Where two files measured the same peer on the same workload, the later one counts."""
    merged, *others = (msgspec.json.decode(path.read_bytes(), type=Results) for path in paths)
    for other in others:
        if other.conditions != merged.conditions:
            raise ValueError(f"the runs differ: {merged.conditions} and {other.conditions}")
        merged.versions |= other.versions
        merged.commands += other.commands
        for name, section in other.workloads.items():
            kept = merged.workloads.setdefault(name, Section(section.about))
            if kept.about != section.about:
                raise ValueError(f"the runs differ in what {name} does")
            kept.seconds += section.seconds
            kept.weight_bytes = section.weight_bytes or kept.weight_bytes
            for peer, series in section.peers.items():
                if series.rounds or peer not in kept.peers:
                    kept.peers[peer] = series
    return merged
