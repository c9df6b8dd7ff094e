"""`mlx-driver models ls|pull|rm|quantize`: the models in the Hugging Face cache."""

import argparse
import difflib
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module, util
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_driver.commands.loading import download_bar
from mlx_driver.commands.table import print_table
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import reason
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as
from mlx_driver.utils.log import note
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.sizes import format_size

if TYPE_CHECKING:
    from huggingface_hub import HFCacheInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_subparsers(required=True, metavar="ACTION").add_parser
    add("ls", help="list the downloaded models").set_defaults(action=_ls)
    pull = add("pull", help="download models, and print their folders")
    pull.set_defaults(action=_pull)
    pull.add_argument("--force", action="store_true", help="even one that cannot run here")
    rm = add("rm", help="delete downloaded models")
    rm.set_defaults(action=_rm)
    quantize = add("quantize", help="write a smaller copy of a model")
    quantize.set_defaults(action=_quantize)
    for each in (pull, rm):
        each.add_argument("models", nargs="+", metavar="MODEL", help="a hub id")
    quantize.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    quantize.add_argument("target", type=Path, metavar="DIR", help="a new folder")
    quantize.add_argument("--bits", type=int, choices=[2, 3, 4, 5, 6, 8], default=4)
    quantize.add_argument("--group-size", type=int, choices=[32, 64, 128], default=64)
    quantize.add_argument("--trust-remote-code", action="store_true")
    for each in (pull, quantize):
        each.add_argument("--revision", help="a branch, tag or commit on the hub")
        each.add_argument("--subfolder", metavar="DIR", help="where the checkpoint is in MODEL")


def _scan() -> "HFCacheInfo | None":
    import huggingface_hub as hub

    try:
        return hub.scan_cache_dir()
    except hub.errors.CacheNotFound:  # Nothing has been downloaded yet.
        return None


def _ls(_: argparse.Namespace) -> None:
    repos = (
        [repo for repo in cache.repos if repo.repo_type == "model"] if (cache := _scan()) else []
    )
    rows = [
        (
            x.repo_id,
            format_size(x.size_on_disk),
            time.strftime("%F", time.localtime(x.last_modified)),
        )
        for x in sorted(repos, key=lambda repo: repo.repo_id.lower())
    ]
    print_table(("MODEL", "SIZE", "DOWNLOADED"), rows)
    print(f"{len(repos)} models, {format_size(sum(repo.size_on_disk for repo in repos))}")


def _resolve(name: str, args: argparse.Namespace, must_run: bool = False) -> Checkpoint:
    def admit(checkpoint: Checkpoint, size: int) -> None:
        if must_run:
            from mlx_driver.backends.model.admission import admit_model

            try:
                admit_model(Settings(name), checkpoint, size)
            except DriverError as error:
                raise DriverError(f"{error}. To download it anyway, add --force") from None

    with download_bar(name) as reach:
        return Checkpoint.resolve(name, args.revision, args.subfolder, reach, admit)


def _pull(args: argparse.Namespace) -> None:
    for name in args.models:
        print(_resolve(name, args, must_run=not args.force).folder, flush=True)


def _rm(args: argparse.Namespace) -> None:
    cache = _scan()
    repos = {x.repo_id: x for x in cache.repos if x.repo_type == "model"} if cache else {}
    for name in args.models:
        if name not in repos:
            near = "".join(
                f"; did you mean {x}?" for x in difflib.get_close_matches(name, repos, 1)
            )
            raise DriverError(f"{name} is not a downloaded model, so nothing was deleted{near}")
    assert cache
    for name in dict.fromkeys(args.models):
        # A fork has the same commits, and the library deletes a commit wherever it first finds it.
        own = replace(cache, repos=frozenset([repos[name]]))
        plan = own.delete_revisions(*(each.commit_hash for each in repos[name].revisions))
        plan.execute()
        if repos[name].repo_path.exists():  # The library only logs what it could not delete.
            raise DriverError(f"could not delete {repos[name].repo_path}")
        print(f"deleted {name}, {format_size(plan.expected_freed_size)}")


def _quantize(args: argparse.Namespace) -> None:
    target = args.target.expanduser()
    if target.exists():
        raise DriverError(f"{target} exists: name a new folder")
    checkpoint = _resolve(args.model, args)
    if checkpoint.config.keys() & {"quantization", "quantization_config"}:
        raise DriverError(f"{args.model} is quantised already")
    library = "mlx_vlm" if checkpoint.is_vision else "mlx_lm"
    if not util.find_spec(library):
        raise DriverError(f"{args.model} is a vision model: install mlx-driver[vision]")
    target.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears only once it is whole.
    with tempfile.TemporaryDirectory(prefix=".mlx-driver-", dir=target.parent) as scratch:
        with failing_as(f"cannot quantise {args.model}"), redirect_stdout(sys.stderr):
            import_module(f"{library}.convert").convert(
                str(checkpoint.folder),
                str(draft := Path(scratch, "model")),
                quantize=True,
                q_bits=args.bits,
                q_group_size=args.group_size,
                trust_remote_code=args.trust_remote_code,
            )
        draft.rename(target)
    print(target)


def run(args: argparse.Namespace) -> int:
    try:
        args.action(args)
    except DriverError as error:
        note(str(error))
        return 1
    except OSError as error:
        note(f"{error.filename}: {reason(error)}")
        return 1
    return 0
