"""The flags, the socket, and the server's start and end."""

import argparse
import asyncio
import ipaddress
import os
import socket
from dataclasses import replace
from importlib import util

from mlx_driver.arguments import add_model_arguments, settings_from
from mlx_driver.commands.loading import cause
from mlx_driver.commands.serve.pool import Pool
from mlx_driver.commands.serve.server import serve
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note
from mlx_driver.utils.settings import Settings

KEY_VARIABLE = "MLX_DRIVER_API_KEY"
# These flags describe one checkpoint, so they go to the first model only.
_OF_ONE_MODEL = (
    "revision",
    "subfolder",
    "adapter",
    "drafter",
    "draft_block_size",
    "shards",
    "hostfile",
)


def port(text: str) -> int:
    if not 0 <= int(text) < 1 << 16:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, nargs="+")
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any address but loopback needs an API key")
    add("--port", type=port, default=8080, help="default: 8080; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}, which `ps` does not show")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages from here call the server, as in http://localhost:3000",
    )


def _settings(args: argparse.Namespace) -> list[Settings]:
    given = settings_from(args)
    first, *others = dict.fromkeys(args.model)
    shared = replace(given, **{name: getattr(Settings, name) for name in _OF_ONE_MODEL})
    return [replace(given, model=first), *(replace(shared, model=name) for name in others)]


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise DriverError(
                f"--host {host} can be reached from other machines: set {KEY_VARIABLE} or --api-key"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
        # asyncio turns Nagle's algorithm off only on a socket that says that it is TCP.
        return socket.socket(family, socket.SOCK_STREAM, protocol, listener.detach())
    except (OSError, ValueError) as error:
        raise DriverError(f"cannot listen on {host} port {port}: {reason(error)}") from None


def run(args: argparse.Namespace) -> int:
    key = (args.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    try:
        if not (util.find_spec("starlette") and util.find_spec("uvicorn")):
            raise DriverError("serve needs an extra: pip install 'mlx-driver[serve]'")
        listener = _listen(args.host, args.port, bool(key))
        origins = [origin.rstrip("/") for origin in args.allow_origin]
        return asyncio.run(serve(listener, Pool(_settings(args)), key, origins))
    except DriverError as error:
        note(cause(error))
        return 1
