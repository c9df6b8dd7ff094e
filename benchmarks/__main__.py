"""Times the driver beside its peers, and prints the results as Markdown."""

import argparse
import ctypes.util
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from benchmarks import chart, machine, report, texts
from benchmarks.probes import PROBES
from benchmarks.results import Conditions, Results, merge
from benchmarks.schedule import PARTS, PEERS, Schedule
from benchmarks.workloads import WORKLOADS
from mlx_driver.arguments import positive


def _among(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in (names := list(dict.fromkeys(text.split(",")))):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    return parse


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {text}")
    return Path(text).absolute()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    work = [*PARTS, *WORKLOADS, *PROBES]
    parts = f"parts or single rows; default: headline. {', '.join(work)}"
    add("--only", type=_among(work), default=["headline"], metavar="A,B", help=parts)
    add("--peers", type=_among(PEERS), default=list(PEERS), metavar="A,B", help=", ".join(PEERS))
    add("--rounds", type=positive, help="default: 3, or 1 for tool-loop and for stock MLX on a CPU")
    add("--full", action="store_true", help="give stock MLX every row: days on a CPU")
    add("--texts", choices=texts.SETS, default=texts.SETS[0], help="default: %(default)s")
    for flag, name in (
        ("--model", "SmolLM2-1.7B-Instruct"),
        ("--small-model", "SmolLM2-135M-Instruct"),
        ("--medium-model", "SmolLM2-360M-Instruct"),
        ("--large-model", "SmolLM3-3B"),
        ("--vision-model", "SmolVLM-256M-Instruct"),
    ):
        add(flag, default=f"HuggingFaceTB/{name}", metavar="MODEL", help="%(default)s")
    add = parser.add_argument_group("peers, which are skipped if missing").add_argument
    add("--llama-server", type=_file, default=shutil.which("llama-server"), metavar="PATH")
    add("--llama-dtype", choices=["bf16", "f16"], default="bf16", help="default: %(default)s")
    add("--llama-args", type=shlex.split, default=[], metavar="TEXT", help="more flags for it")
    installed = ctypes.util.find_library("openblas")
    add(
        "--blas",
        type=_file,
        default=installed and Path(installed),
        metavar="PATH",
        help="an OpenBLAS that exports cblas_sgemm, to preload into mlx_lm.server",
    )
    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="a new file, which gets each result as it comes")
    add("--svg", type=Path, metavar="FILE", help="a chart of the agent run")
    add(
        "--report",
        type=_file,
        nargs="+",
        metavar="FILE",
        help="run nothing, and merge these results; a later file's rows replace an earlier one's",
    )
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.json and args.json.exists():
        parser.error(f"{args.json} exists: name a new file, and merge the two with --report")
    for path in (args.json, args.svg):
        if path and not path.parent.is_dir():
            parser.error(f"no such folder: {path.parent}")
    interrupted = False
    if args.report:
        try:
            results = merge(args.report)
        except (ValueError, msgspec.DecodeError) as error:
            parser.error(str(error))
    else:
        conditions = Conditions(machine.hardware(), machine.device(), args.model, args.texts)
        command = f"{parser.prog} {shlex.join(sys.argv[1:])}"
        results = Results(conditions, machine.versions(args.llama_server), [command])
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the peer is stopped.
        try:
            Schedule(args, results).run()
        except KeyboardInterrupt:
            interrupted = True
    if args.json:
        results.save(args.json)
    if args.svg:
        args.svg.write_text(chart.svg(results), encoding="utf-8")
    print(report.markdown(results), end="")
    everyone = [each for section in results.workloads.values() for each in section.peers.values()]
    failed = any(each.failed for each in everyone) or not any(each.rounds for each in everyone)
    return 130 if interrupted else int(failed)


if __name__ == "__main__":
    sys.exit(main())
