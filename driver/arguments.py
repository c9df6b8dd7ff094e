"""The flags that say which model to run, and how."""

import argparse
from dataclasses import fields
from pathlib import Path

from mlx_driver.utils.settings import DEFAULT_MODEL, Settings
from mlx_driver.utils.sizes import parse_size


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except Exception as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_model_arguments(parser: argparse.ArgumentParser, nargs: str | None = "?") -> None:
    default = DEFAULT_MODEL if nargs == "?" else None
    about = "a folder or a hub id"
    parser.add_argument("model", nargs=nargs, default=default, metavar="MODEL", help=about)
    add = parser.add_argument_group("model").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add("--subfolder", metavar="DIR", help="where the checkpoint is inside MODEL")
    add("--adapter", metavar="DIR", help="a LoRA adapter")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="cast the weights")
    add("--device", choices=["cpu", "gpu"])
    add("--backend", choices=["auto", "lm", "vlm", "optiq"], default="auto")
    add("--text-only", dest="backend", action="store_const", const="lm", help="--backend lm")
    add("--trust-remote-code", action="store_true", help="run code from the model's repository")
    add("--stock-ops", action="store_true", help="use only MLX's own operations: no kernels")
    add("--drafter", metavar="MODEL", help="a smaller model that proposes tokens")
    add("--draft-block-size", type=positive, metavar="N", help="tokens per draft (default: adapts)")
    add = parser.add_argument_group("sharding").add_mutually_exclusive_group().add_argument
    add("--shards", type=positive, metavar="N", help="split the model over N local processes")
    add("--hostfile", type=Path, metavar="FILE", help="split it over the hosts in an MLX hostfile")
    add = parser.add_argument_group("memory and caches (sizes as in 512M or 2GiB)").add_argument
    add("--memory", type=size, metavar="SIZE", help="for weights, running requests and caches")
    add("--kv-bits", type=int, choices=[8, 4], help="quantise keys and values")
    add("--cache-memory", type=size, metavar="SIZE", help="default: what running requests leave")
    add(
        "--cache-dir",
        type=lambda text: Path(text).expanduser(),
        metavar="DIR",
        help="keep computed prompts here across restarts",
    )
    add(
        "--cache-disk",
        type=size,
        default=Settings.cache_disk,
        metavar="SIZE",
        help="default: 10GiB",
    )


def settings_from(args: argparse.Namespace) -> Settings:
    names = {field.name for field in fields(Settings)}
    return Settings(**{name: value for name, value in vars(args).items() if name in names})


def flags_from(settings: Settings) -> list[str]:
    """The flags that give these settings, apart from the model."""
    changed = {
        field.name.replace("_", "-"): value
        for field in fields(Settings)
        if field.name != "model" and (value := getattr(settings, field.name)) != field.default
    }
    return [f"--{name}" if x is True else f"--{name}={x}" for name, x in changed.items()]
