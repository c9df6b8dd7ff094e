"""`python -m benchmarks.sweep.templates FOLDER...`: what works with each chat template there."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.sweep.calls import round_trip_faults, validity_faults
from benchmarks.sweep.conversations import conversation_faults, keeps_prefix
from benchmarks.sweep.subject import Subject
from mlx_driver.utils.errors import DriverError

COLUMNS = (
    "Call syntax",
    "Exact",
    "Valid",
    "Parallel",
    "Reasoning",
    "Conversations",
    "Stable prefix",
)


def _syntax(subject: Subject) -> str:
    syntax = subject.dialect.syntax
    if not subject.dialect.knows_syntax:
        return "taught"
    return "own, by parameter" if syntax.forms else "own, JSON"


def row(name: str, template: str, seeds: int) -> tuple[str, ...]:
    """The table's cells. The first fault of each check goes to stderr."""

    def passes(faults: Callable[[], Iterator[str]]) -> bool:
        try:
            fault = next(faults(), None)
        except DriverError as error:
            fault = str(error)
        if fault:
            print(f"{name}: {fault}", file=sys.stderr)
        return fault is None

    try:
        subject = Subject(template)
        subject.render([{"role": "user", "content": "Hello"}])
    except DriverError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return ("takes no plain question", *[""] * (len(COLUMNS) - 1))
    exact = passes(lambda: round_trip_faults(subject, range(seeds)))
    renders = passes(lambda: conversation_faults(subject))
    answers = (
        exact,
        passes(lambda: validity_faults(subject, range(seeds // 4 + 2))),
        subject.dialect.syntax.between is not None,
        subject.dialect.reasons,
        renders,
        renders and keeps_prefix(subject),
    )
    return (_syntax(subject), *("yes" if answer else "no" for answer in answers))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep.templates", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="*.jinja files, or folders of them")
    parser.add_argument("--seeds", type=int, default=40, help="random replies for each template")
    arguments = parser.parse_args()
    files = [
        f for p in arguments.paths for f in (sorted(p.rglob("*.jinja")) if p.is_dir() else [p])
    ]
    if missing := [str(path) for path in files if not path.is_file()] or not files:
        parser.error(f"no template found in {missing if files else arguments.paths}")
    names: dict[tuple[str, ...], list[str]] = {}
    for path in files:
        name = path.parent.name if path.stem == "chat_template" else path.stem
        names.setdefault(row(name, path.read_text("utf-8-sig"), arguments.seeds), []).append(name)
    print(f"| Templates | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for cells, alike in sorted(names.items(), key=lambda item: (item[0][0], -len(item[1]))):
        print(f"| {', '.join(alike)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
