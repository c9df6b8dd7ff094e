"""Joins this process to MLX's ring. A port is open only until its one neighbour has connected."""

import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import mlx.core as mx
import psutil

from mlx_driver.backends.distributed import ring_timer
from mlx_driver.utils.hub.model_files import failing_as

_HEAD_START = 0.1  # The last rank connects first, and a refusal costs it a whole second.
_NAP = struct.pack("ll", 0, 1000)  # A timeval of one millisecond.


def free_addresses(ips: list[str]) -> list[str]:
    addresses = []
    with ExitStack() as held:
        for ip in ips:
            probe = held.enter_context(socket.socket())
            with failing_as(f"cannot listen on {ip}"):
                probe.bind((ip, 0))
            addresses.append(f"{ip}:{probe.getsockname()[1]}")
    return addresses


def _sleep_while_waiting(addresses: set[str]) -> None:
    """MLX's threads spin on their sockets, on the cores that the awaited rank needs.

    A blocking call that times out fails as a non-blocking one does, so MLX just tries again.
    """
    for link in psutil.Process().net_connections("tcp4"):
        if addresses & {f"{end[0]}:{end[1]}" for end in (link.laddr, link.raddr) if end}:
            with socket.socket(fileno=os.dup(link.fd)) as same:
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    same.setsockopt(socket.SOL_SOCKET, option, _NAP)
                same.setblocking(True)


def join(rank: int, addresses: list[list[str]], sharers: int) -> mx.distributed.Group:
    """`sharers` ranks run on this machine."""
    command = [sys.executable, "-I", "-S", ring_timer.__file__, *addresses[rank]]
    with (
        failing_as(f"rank {rank} cannot join the ring"),
        tempfile.NamedTemporaryFile("w") as file,
    ):
        json.dump(addresses, file)
        file.flush()
        os.environ.update(MLX_RANK=str(rank), MLX_HOSTFILE=file.name)
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as timer:
            time.sleep(_HEAD_START if rank == len(addresses) - 1 else 0)
            group = mx.distributed.init(strict=True, backend="ring")
        if timer.returncode:
            raise TimeoutError(f"no neighbour connected in {ring_timer.PATIENCE} seconds")
    if sharers > 1:
        _sleep_while_waiting({address for own in addresses for address in own})
    return group
