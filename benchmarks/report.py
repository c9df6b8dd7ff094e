"""Results as Markdown."""

from collections.abc import Iterator, Sequence

from benchmarks.results import Reading, Results, Section
from benchmarks.targets import TARGETS

UNEQUAL_WORK = 0.1  # A larger difference in tokens generated is stated beside the ratio.
PLAIN_DECODE = "16-bit 4-bit medium medium-4-bit large large-4-bit hybrid decode decode-4-bit"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _amount(reading: Reading) -> str:
    return f"{figure(reading.value)} {reading.unit}"


def _table(header: str, rows: Sequence[Sequence[str]]) -> str:
    lines = [header.split("|"), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _measurements(results: Results, name: str, section: Section) -> Iterator[str]:
    yield f"### {name}\n\n{section.about}. Took {section.seconds:.0f} s."
    rounds = (each for series in section.peers.values() for each in series.rounds)
    rows = []
    for metric in dict.fromkeys(metric for each in rounds for metric in each):
        for peer, series in section.peers.items():
            if middle := results.median(name, metric, peer):
                values = [each.value for each in series.readings(metric)]
                spread = f"{figure(min(values))} to {figure(max(values))} in {len(values)}"
                counts = middle.prompt_tokens, middle.cached_tokens, middle.generated
                tokens = [f"{count:,}" if any(counts) else "" for count in counts]
                rows.append(
                    [metric, peer, _amount(middle), spread if values[1:] else "once", *tokens]
                )
    if rows:
        yield _table("measure|peer|median|rounds|prompt tokens|cached|generated", rows)
    for peer, series in section.peers.items():
        if problem := series.failed or series.skipped:
            yield f"{peer} {problem}"


def _bandwidth(results: Results) -> Iterator[str]:
    if not (limit := results.median("bandwidth", "read", "machine")):
        return
    rows = []
    for name in PLAIN_DECODE.split():
        for peer in ("driver", "llama-server", "mlx-lm"):
            if rate := results.median(name, "greedy", peer):
                read = rate.value * results.workloads[name].weight_bytes / 1e9
                rows.append([name, peer, _amount(rate), figure(read), f"{read / limit.value:.0%}"])
    if rows:
        yield f"## Decode as a share of memory bandwidth ({_amount(limit)})"
        yield _table("workload|peer|decode|GB/s of the checkpoint's bytes|share", rows)


def _targets(results: Results) -> Iterator[str]:
    rows, missing = [], []
    for target in TARGETS:
        against = target.against_metric or target.against
        applies = target.device in ("", results.conditions.device)
        if target.workload not in results.workloads:
            continue
        if not (applies and (readings := target.readings(results))):
            where = "" if applies else f" on a {target.device.upper()}"
            missing.append(f"{target.label}{where} ({against})")
            continue
        ours, theirs = readings
        ratio = target.ratio(ours, theirs)
        verdict = "met" if target.met(ratio) else "NOT MET"
        unequal = abs(ours.generated - theirs.generated) > UNEQUAL_WORK * theirs.generated
        if unequal and not target.against_metric:
            verdict += f" ({ours.generated} tokens against {theirs.generated})"
        goal = f"{'at most ' * target.at_most}{target.goal:g}x"
        each = target.by_round(results)
        spread = f"{figure(min(each))} to {figure(max(each))}" if each[1:] else ""
        figures = _amount(ours), _amount(theirs), f"{figure(ratio)}x", goal
        rows.append([target.label, against, *figures, verdict, spread])
    yield "## Targets"
    yield _table("work|against|driver|peer|ratio|target|result|ratio by round", rows)
    if missing:
        yield f"Not measured: {'; '.join(missing)}."


def markdown(results: Results) -> str:
    about = results.conditions
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [
        f"{about.model} with the {about.texts} prompts, on the {about.device.upper()}.",
        f"{about.machine}; {versions}.",
        *(f"    {command}" for command in results.commands),
        "## Measurements",
    ]
    for name, section in results.workloads.items():
        if section.peers:
            parts += _measurements(results, name, section)
    return "\n\n".join([*parts, *_bandwidth(results), *_targets(results)]) + "\n"
