"""Reads IN, resumes OUT, and shows how far it has come."""

import argparse
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO, TextIO

import xxhash
from rich import progress
from rich.console import Console

from mlx_driver.arguments import add_model_arguments, settings_from
from mlx_driver.commands.batch.answers import Answerer
from mlx_driver.commands.batch.journal import Journal, Line
from mlx_driver.commands.loading import cause, start
from mlx_driver.commands.sampling import add_sampling_arguments, options_from
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note

_IDENTITY = ("model", "revision", "subfolder", "adapter", "system")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, nargs=None)
    parser.add_argument("source", metavar="IN", help="a request on each line; - is stdin")
    parser.add_argument("target", type=Path, metavar="OUT", help="a result on each line")
    parser.add_argument("--system", metavar="TEXT", help="for lines that have no system message")
    add_sampling_arguments(parser)


def _open(source: str) -> TextIO:
    """The input is read twice, to count its lines, so a pipe is first copied to a file."""
    given: BinaryIO = sys.stdin.buffer if source == "-" else open(source, "rb")  # noqa: SIM115
    if not given.seekable():
        shutil.copyfileobj(given, copy := tempfile.TemporaryFile())  # noqa: SIM115
        given = copy
    # Bytes that are not UTF-8 spoil only their own line.
    return io.TextIOWrapper(given, "utf-8-sig", "surrogateescape")


def _lines(file: TextIO, job: bytes) -> Iterator[Line]:
    file.seek(0)
    for number, line in enumerate(file, 1):
        if text := line.strip():
            digest = xxhash.xxh3_64_hexdigest(job + text.encode(errors="surrogateescape"))
            yield Line(number, digest, text)


def _check_form(file: TextIO, name: str) -> None:
    """Each text inside a JSON document would be taken for a question of its own."""
    first = next((line.text for line in _lines(file, b"")), "")
    if first == "{" or first.startswith("["):
        raise DriverError(f"{name} is not JSON Lines: put each request on one line, in no list")


def _bar() -> progress.Progress:
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        refresh_per_second=2,
    )


def _batch(args: argparse.Namespace, held: ExitStack) -> int:
    defaults = options_from(args)
    if args.schema is not None:
        defaults["response_format"] = {"type": "json_schema", "schema": args.schema}
    job = json.dumps([defaults, *(getattr(args, name) for name in _IDENTITY)]).encode()
    source = held.enter_context(_open(args.source))
    _check_form(source, args.source)
    total, lines = sum(1 for _ in _lines(source, job)), _lines(source, job)
    journal = held.enter_context(closing(Journal(args.target.expanduser())))
    again = journal.resume(lines)
    kept = journal.done - len(again)
    if kept < total:
        answerer = Answerer(held.enter_context(start(settings_from(args))), args.system, defaults)
        with _bar() as bar:
            task = bar.add_task("", total=total, completed=kept)

            def results(of: Iterable[Line]) -> Iterator[dict[str, object]]:
                for result in answerer.results(of):
                    bar.advance(task)
                    yield result

            if again:
                journal.mend(results(again))
            for result in results(lines):
                journal.append(result)
    resumed = f", {kept} from an earlier run" if kept else ""
    note(f"{total} results in {args.target}{resumed}; {journal.failed} failed")
    return 1 if journal.failed else 0


def run(args: argparse.Namespace) -> int:
    try:
        with ExitStack() as held:
            return _batch(args, held)
    except DriverError as error:
        note(cause(error))
    except OSError as error:
        note(f"{error.filename or args.target}: {reason(error)}")
    return 2
