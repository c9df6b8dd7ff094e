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
    "run": "answer a prompt, or chat",
    "verify": "check that a model works on this machine",
    "cache": "list or prune a cache folder",
}


def _serve(argv: list[str]) -> int:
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
    settings = settings_from(parser.parse_args(argv))
    from mlx_driver.stdio.server import Server

    return Server(settings).run()


def main() -> NoReturn:
    argv = sys.argv[1:]
    if argv and argv[0] in _COMMANDS:
        command = import_module(f"mlx_driver.commands.{argv[0]}")
        parser = argparse.ArgumentParser(f"mlx-driver {argv[0]}", description=_COMMANDS[argv[0]])
        command.add_arguments(parser)
        status = command.run(parser.parse_args(argv[1:]))
    else:
        status = _serve(argv)
    # Threads may be inside a read or a forward pass, which interpreter shutdown cannot interrupt.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
