"""`mlx-driver verify`: whether a checkpoint works on this machine, with these flags."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import msgspec

from mlx_driver.arguments import add_model_arguments, settings_from
from mlx_driver.commands.verify import recording
from mlx_driver.commands.verify.agreement import NARROW_TOLERANCE
from mlx_driver.commands.verify.outcome import Outcome
from mlx_driver.commands.verify.suite import Suite
from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError


def nats(text: str) -> float:
    if not 0 <= float(text) < 100:
        raise ValueError(text)
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="write a report to stdout, and the table to stderr")
    add("--record", type=Path, metavar="FILE", help="save the prompts and their replies")
    add("--replay", type=Path, metavar="FILE", help="compare with replies saved earlier")
    add(
        "--tolerance",
        type=nats,
        metavar="NATS",
        help=f"how near a tie may be decided either way (float32: 0, else {NARROW_TOLERANCE})",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    table = sys.stderr if args.json else sys.stdout

    def show(outcome: Outcome) -> None:
        status = "FAIL" if outcome.status == "fail" else outcome.status
        detail = outcome.detail.encode(table.encoding, "backslashreplace").decode(table.encoding)
        print(f"{outcome.check:18}{status:6}{detail}", file=table, flush=True)

    suite = Suite(settings_from(args), args.tolerance, show)
    try:
        suite.run(args.record, recording.read(args.replay) if args.replay else None)
    except DriverError as error:
        log.note(str(error))
        return 2
    except BrokenPipeError:  # Nobody reads the table, and the checks are unfinished.
        return 1
    if engine := suite.engine:
        used = f"device: {engine.device}; attention: {engine.attention}; shortcuts: "
        failed = f"; failed their probe: {', '.join(engine.failed)}" if engine.failed else ""
        print(f"{'engine':24}{used}{', '.join(engine.shortcuts) or 'none'}{failed}", file=table)
    counts = Counter(outcome.status for outcome in suite.outcomes)
    print(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped", file=table)
    if args.json:
        report = {"passed": not counts["fail"], "tolerance": suite.tolerance, "engine": engine}
        details = msgspec.structs.asdict(suite.provenance) | {"checks": suite.outcomes}
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report | details)) + b"\n")
    return 1 if counts["fail"] else 0
