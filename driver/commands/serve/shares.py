"""How several models divide the machine's memory. A driver's limit is fixed when it starts."""

import subprocess
import sys
from functools import partial

from mlx_driver.backends.model.admission import admit_drafter, admit_model
from mlx_driver.commands.loading import download_bar
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings

_ASK_MLX = """
import sys
import mlx.core as mx
from mlx_driver.backends.device.memory import usable

if sys.argv[1] == "cpu":
    mx.set_default_device(mx.cpu)
print(usable())
"""


def machine_memory(settings: Settings) -> int:
    """What one driver would take by default. A child asks MLX, so this process never holds it."""
    command = [sys.executable, "-P", "-c", _ASK_MLX, str(settings.device)]
    asked = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    if asked.returncode:
        raise DriverError("MLX could not say how much memory there is: give --memory")
    return int(asked.stdout.split()[-1])


def weight_bytes(settings: Settings) -> int:
    """This downloads a model that is not here yet, so a wrong name is found at the start."""
    sources = [(settings.model, settings.revision, settings.subfolder, admit_model)]
    if settings.drafter:
        sources.append((settings.drafter, None, None, admit_drafter))
    total = 0
    for name, revision, subfolder, admit in sources:
        with download_bar(name) as reach:
            found = Checkpoint.resolve(name, revision, subfolder, reach, partial(admit, settings))
        total += sum(path.stat().st_size for path in found.weight_files)
    return total * (2 if settings.dtype == "float32" else 1)


def divide(memory: int, weights: dict[str, int]) -> dict[str, int]:
    """Each model's limit. Those that fit together divide all the memory, by their needs."""
    # Beside its weights a model needs room for its requests, and a small one relatively more.
    needs = {name: min(size * 3 // 2 + memory // 64, memory) for name, size in weights.items()}
    shares = dict.fromkeys(needs, memory)
    for first in needs:
        together = {first: needs[first]}
        for other in sorted(needs, key=needs.__getitem__, reverse=True):
            if other != first and sum(together.values()) + needs[other] <= memory:
                together[other] = needs[other]
        for name, need in together.items():
            shares[name] = min(shares[name], memory * need // sum(together.values()))
    return shares
