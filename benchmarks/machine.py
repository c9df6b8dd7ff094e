"""Describes the hardware and the software of a run."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import mlx.core as mx
import psutil


def device() -> str:
    return "gpu" if mx.default_device() == mx.gpu else "cpu"


def hardware() -> str:
    names = [platform.machine()]
    if sys.platform == "linux":
        names += re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    if device() == "gpu":
        names.append(str(mx.device_info()["device_name"]))
    cores, memory = psutil.cpu_count(logical=False), psutil.virtual_memory().total / 2**30
    return f"{platform.system()} {' '.join(names)}, {cores} cores, {memory:.0f} GiB"


def versions(llama_server: Path | None) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in ("mlx-driver", "mlx", "mlx-lm", "mlx-vlm", "onnxruntime"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    if llama_server:
        said = subprocess.run([llama_server, "--version"], capture_output=True, text=True)
        for number in re.findall(r"version: (.*)", said.stdout + said.stderr):
            found["llama.cpp"] = number
    return found
