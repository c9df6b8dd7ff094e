"""The command line. Each command imports only what it needs."""

import argparse
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from mlx_driver import __version__
from mlx_driver.arguments import add_model_arguments, settings_from

_COMMANDS = {
    "run": "answer a question, or chat",
    "serve": "serve OpenAI's and Anthropic's APIs over HTTP",
    "batch": "answer each line of a file",
    "models": "list, download, delete or quantise models",
    "cache": "list or prune a cache folder",
    "verify": "check that a model works on this machine",
}
# Words that other programs have taught people to type.
_ELSEWHERE = {
    **{word: f"models {word}" for word in ("ls", "pull", "rm", "quantize")},
    **dict.fromkeys(("chat", "generate"), "run"),
    "list": "models ls",
    "download": "models pull",
    "remove": "models rm",
    "convert": "models quantize",
    "prune": "cache prune",
    "help": "--help",
    "version": "--version",
}


def _meant(word: str) -> str | None:
    """The command that `word` is a slip for. A model's name is a folder, or more than letters."""
    if not word.isalpha() or os.path.exists(word):
        return None
    import difflib

    known = {name: name for name in _COMMANDS} | _ELSEWHERE
    return next(map(known.get, difflib.get_close_matches(word.lower(), known, 1)), None)


def _stdio(argv: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # Until the server has something to finish.
        signal.signal(number, lambda received, _: os._exit(128 + received))
    commands = "".join(f"\n  mlx-driver {name:8}{text}" for name, text in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "mlx-driver",
        description="Serve MODEL as JSON requests on stdin and NUL-terminated replies on stdout.",
        epilog=f"other commands:{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    add_model_arguments(parser)
    if argv and (meant := _meant(argv[0])):
        parser.exit(
            2,
            f"mlx-driver: {argv[0]} is not a command. Did you mean `mlx-driver {meant}`?"
            f" For a model of that name, write `mlx-driver -- {argv[0]}`.\n",
        )
    settings = settings_from(parser.parse_args(argv))
    from mlx_driver.stdio.server import Server

    return Server(settings).run()


def _command(name: str, argv: list[str]) -> int:
    command = import_module(f"mlx_driver.commands.{name}")
    parser = argparse.ArgumentParser(f"mlx-driver {name}", description=_COMMANDS[name])
    command.add_arguments(parser)
    # Where a command takes a list of words, flags may stand between them.
    parse = parser.parse_intermixed_args if name in ("run", "serve") else parser.parse_args
    return int(command.run(parse(argv)))


def main() -> NoReturn:
    argv = sys.argv[1:]
    try:
        status = _command(argv[0], argv[1:]) if argv and argv[0] in _COMMANDS else _stdio(argv)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # Whoever read our output, such as `head`, has had enough.
        status = 0
    # Threads may be inside a read or a forward pass, which interpreter shutdown cannot interrupt.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
