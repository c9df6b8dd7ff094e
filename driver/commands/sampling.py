"""The flags that shape a reply, which `run` and `batch` share."""

import argparse
import json
from pathlib import Path
from typing import Any

from mlx_driver.utils.files import reason

_OPTIONS = ("max_tokens", "temperature", "top_p", "seed", "num_beams", "n")


def _schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{path}: {reason(error)}") from None
    if not isinstance(schema, dict):
        raise argparse.ArgumentTypeError(f"{path}: a JSON Schema is an object")
    return schema


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("replies").add_argument
    add("--schema", type=_schema, metavar="FILE", help="hold replies to this JSON Schema")
    add("--max-tokens", type=int, metavar="N")
    add("--temperature", type=float, metavar="T")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, metavar="N")
    add("--num-beams", type=int, metavar="N", help="search for the likeliest replies")
    add("-n", type=int, metavar="N", help="give this many candidates")


def options_from(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, but for the schema."""
    return {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
