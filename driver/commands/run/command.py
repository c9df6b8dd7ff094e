"""One question or a chat, by what the arguments and stdin hold."""

import argparse
import select
import sys
from pathlib import Path

from mlx_driver.arguments import add_model_arguments, settings_from
from mlx_driver.commands.loading import cause, start
from mlx_driver.commands.run.talk import Talk
from mlx_driver.commands.sampling import add_sampling_arguments
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.log import note
from mlx_driver.utils.protocol.limits import LIMITS, enforce

PATIENCE = 2.0  # Seconds of silence on stdin before we say what we are waiting for.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("words", nargs="*", metavar="QUESTION", help="without one or piped text, a chat")
    add("-p", "--prompt", action="append", default=[], metavar="TEXT", help="the question")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as given, with no chat template")
    add("--image", action="append", default=[], metavar="FILE", help="may be repeated")
    add("--json", action="store_true", help="print each whole result as a line of JSON")
    add("--history", type=Path, metavar="FILE", help="keep what is typed in a chat across runs")
    add_sampling_arguments(parser)


def _piped() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], PATIENCE)[0]:
        note("waiting for stdin to end; if it has no text to give, add </dev/null")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        text = sys.stdin.read(LIMITS.request_bytes + 1)
    except UnicodeDecodeError:
        raise DriverError("stdin is not text in UTF-8") from None
    enforce("request_bytes", len(text), "stdin")
    return text.removesuffix("\n")


def run(args: argparse.Namespace) -> int:
    if sys.stdout:  # A model writes any character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    questions = [*args.prompt, *([" ".join(args.words)] if args.words else [])]
    try:
        with start(settings_from(args)) as model:
            talk = Talk(model, args)
            for path in args.image:
                talk.attach(path)
            if not questions and sys.stdin and sys.stdin.isatty():
                from mlx_driver.commands.run.chat import Chat  # The line editor is slow to import.

                Chat(talk, args.history).run()
                return 0
            prompt = "\n\n".join(filter(None, [_piped(), *questions]))
            if not (prompt or questions):
                raise DriverError("there is no question: give one after MODEL, or on stdin")
            return 0 if talk.ask(prompt) else 130
    except DriverError as error:
        note(cause(error))
        return 1
