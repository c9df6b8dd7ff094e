"""A process that ends its parent's wait for a neighbour in the ring. Closing stdin dismisses it.

MLX waits for that connection for ever, holding the GIL, so no thread of the parent could.
"""

import contextlib
import os
import select
import signal
import socket
import sys

PATIENCE = 10
_RETRIES = 20  # Seconds. MLX gives up on a neighbour that refuses after 15.


def _dismissed(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _watch(own_addresses: list[str]) -> int:
    parent = os.getppid()
    if _dismissed(PATIENCE):
        return 0
    for _ in range(_RETRIES):
        for ip, port in (address.split(":") for address in own_addresses):
            with contextlib.suppress(OSError):
                socket.create_connection((ip, int(port)), 1).close()
        if _dismissed(1):
            return 1
    print("mlx-driver: the next rank does not answer: is there a firewall?", file=sys.stderr)
    os.kill(parent, signal.SIGKILL)
    return 1


if __name__ == "__main__":
    sys.exit(_watch(sys.argv[1:]))
