"""`mlx-driver cache ls|prune`: look after a --cache-dir folder without loading a model."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

from mlx_driver.arguments import size
from mlx_driver.backends.prefix_cache.folder import Entry, Folder
from mlx_driver.backends.prefix_cache.format import Reader
from mlx_driver.commands.table import print_table
from mlx_driver.utils.files import reason
from mlx_driver.utils.log import note
from mlx_driver.utils.sizes import format_size


def _days(text: str) -> float:
    try:
        if 0 <= (days := float(text)) <= 36500:
            return days
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    ls = actions.add_parser("ls", help="show what the folder holds for each model")
    prune = actions.add_parser(
        "prune",
        help="delete cached prompts",
        description="Delete the driver's own files: all of them, unless an option says which.",
    )
    for each in (ls, prune):
        each.add_argument("--cache-dir", type=Path, required=True, metavar="DIR")
    prune.add_argument(
        "--cache-disk",
        type=size,
        metavar="SIZE",
        help="keep this much of the most recently used",
    )
    prune.add_argument(
        "--older-than", type=_days, metavar="DAYS", help="delete what has been unused this long"
    )


def _ls(folder: Folder) -> None:
    groups: dict[str, list[Entry]] = defaultdict(list)
    tokens: dict[str, int] = defaultdict(int)
    fingerprints: dict[str, str] = {}
    entries = folder.entries()
    for entry in reversed(entries):
        try:
            with Reader(entry.path) as reader:
                model, _, code = reader.header.fingerprint.partition("-")
                name = f"{model[:12]}-{code[:6]}"
                fingerprints[name] = reader.header.fingerprint
                tokens[name] += len(reader.keys)
        except FileNotFoundError:
            continue
        except (OSError, ValueError):
            name = "unusable"
        groups[name].append(entry)
    rows = []
    for name, own in groups.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(own[0].used_ns / 1e9))
        known = folder.model_name(fingerprints[name]) if name in fingerprints else None
        size = format_size(sum(entry.nbytes for entry in own))
        rows.append((name, len(own), tokens[name], size, used, known or "unknown"))
    print_table(("FINGERPRINT", "FILES", "TOKENS", "SIZE", "LAST USED", "MODEL"), rows)
    total = format_size(sum(entry.nbytes for entry in entries))
    print(f"{len(entries)} files, {total} in {folder.path}")


def _prune(folder: Folder, limit: int | None, days: float | None) -> None:
    before = after = folder.usage()
    if limit is None:
        limit = 0 if days is None else before.nbytes
    if folder.path.is_dir():
        after = folder.prune(limit, 0 if days is None else time.time_ns() - int(days * 86400e9))
    print(
        f"deleted {max(before.entries - after.entries, 0)} files; "
        f"{after.entries} remain, {format_size(after.nbytes)}"
    )


def run(args: argparse.Namespace) -> int:
    folder = Folder(args.cache_dir)
    try:
        if not folder.path.parent.is_dir():
            raise FileNotFoundError("no such folder")
        if args.action == "ls":
            _ls(folder)
        else:
            _prune(folder, args.cache_disk, args.older_than)
    except OSError as error:
        note(f"--cache-dir {args.cache_dir}: {reason(error)}")
        return 1
    return 0
