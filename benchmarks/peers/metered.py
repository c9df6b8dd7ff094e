"""Runs a module, and keeps the most memory that MLX has held in a file: FILE MODULE [ARGUMENT...].

A GPU's memory is not in a process's resident size.
"""

import runpy
import sys
import threading
import time
from pathlib import Path

from benchmarks.peers.base import Peer
from benchmarks.peers.driver import Pipe
from benchmarks.peers.servers import MlxServer

INTERVAL = 0.005


class Metered(Peer):
    def spawn(
        self, *command: object, env: dict[str, str] | None = None, piped: bool = True
    ) -> None:
        python, option, *rest = command
        meter = python, option, __name__, self.setup.scratch / "memory"
        super().spawn(*meter, *rest, env=env, piped=piped)

    def peak_memory(self) -> int | None:
        return int((self.setup.scratch / "memory").read_text().split()[-1])


class MeteredPipe(Metered, Pipe):
    pass


class MeteredServer(Metered, MlxServer):
    pass


def _watch(path: Path) -> None:
    import mlx.core as mx

    most = 0
    with path.open("w", buffering=1) as file:
        while True:
            if (held := mx.get_active_memory()) > most:
                print(most := held, file=file)
            time.sleep(INTERVAL)


if __name__ == "__main__":
    threading.Thread(target=_watch, args=(Path(sys.argv.pop(1)),), daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
