"""The hub's cache on disk: which files of a model belong there, and whether they have come.

This reads the cache's layout itself. Importing the hub's own functions for that would make a
start take half as long again before its first answer.
"""

import json
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.model_files import MODULES, failing_as, files_in, load_error, weight_names

_SMALL_SUFFIXES = {".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"}
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\..*|.*\.(model|tiktoken)")
_ESSENTIAL = re.compile(
    r"(generation|tokenizer|(pre)?processor|hf_quant|sentence_bert)_config\.json|tokenizer\.json"
    r"|.*chat_template.*|modules\.json|config_sentence_transformers\.json"
)
_ABANDONED_SECONDS = 3600


class _Module(msgspec.Struct):
    path: str = ""


def _repository(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        return Path(HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"
    except RuntimeError:
        message = f"{repo} is not a folder here, and there is no home folder to download it to"
        raise load_error(f"{message}: set HF_HOME") from None


def under(subfolder: PurePosixPath, paths: Iterable[str]) -> dict[str, str]:
    """The paths in `subfolder`, by their names relative to it."""
    prefix = "".join(f"{part}/" for part in subfolder.parts)
    return {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}


def small_files(names: Collection[str]) -> list[str]:
    """Configs, tokenizer and templates."""
    return [
        str(path)
        for path in map(PurePosixPath, sorted(names))
        if path.suffix in _SMALL_SUFFIXES and str(path.parent) in (".", "additional_chat_templates")
    ]


def module_files(folder: Path, names: Collection[str]) -> list[str]:
    """The configs and weights of the stages that sentence-transformers runs after the model."""
    if MODULES not in names:
        return []
    with failing_as(f"cannot read {folder / MODULES}"):
        modules = msgspec.convert(json.loads((folder / MODULES).read_bytes()), list[_Module])
    folders = {PurePosixPath(module.path) for module in modules} - {PurePosixPath()}
    return [
        str(path)
        for path in map(PurePosixPath, sorted(names))
        if path.parent in folders and path.suffix in (".json", ".safetensors")
    ]


def cached(repo: str, revision: str, subfolder: PurePosixPath) -> Path | None:
    """The model's folder in the hub cache, unless a file that it needs is not there."""
    with suppress(OSError, ValueError, KeyError, DriverError):
        root = _repository(repo)
        ref = root / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        folder, listing = root / "snapshots" / commit / subfolder, root / "trees" / f"{commit}.json"
        names: Collection[str] = files_in(folder)
        if listing.is_file():
            names = under(subfolder, json.loads(listing.read_bytes())["files"])
        weights = weight_names(folder, names)
        # Other tools fetch fewer small files. Those that change the model's answers must be here.
        needed = [*filter(_ESSENTIAL.fullmatch, small_files(names)), *module_files(folder, names)]
        if (
            weights
            and all((folder / name).is_file() for name in ["config.json", *weights, *needed])
            and any(map(_VOCABULARY.fullmatch, files_in(folder)))
        ):
            return folder
    return None


def remove_abandoned(repo: str) -> None:
    """The hub library never returns to the partial file of a process that was killed."""
    for path in _repository(repo).glob("blobs/*.incomplete"):
        with suppress(OSError):
            finished = path.with_name(path.name.partition(".")[0]).exists()
            if finished or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
