"""Models from the Hugging Face hub. One that is cached whole is used without the network."""

import glob
import json
import logging
import re
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.model_files import failing_as, files_in, load_error, weight_names
from mlx_driver.utils.log import note
from mlx_driver.utils.sizes import format_size

Progress = Callable[[int, int], None]

_SMALL_SUFFIXES = {".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"}
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\..*|.*\.(model|tiktoken)")
_ESSENTIAL = re.compile(
    r"(generation|tokenizer|(pre)?processor|hf_quant)_config\.json|tokenizer\.json|.*chat_template.*"
)
_REPORT_SECONDS = 0.2
_LOG_SECONDS = 2.0
_ABANDONED_SECONDS = 3600


def _repository(repo: str) -> Path:
    # Only the constants: the rest of the library takes a third of a second to import.
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def _under(subfolder: PurePosixPath, paths: Iterable[str]) -> dict[str, str]:
    """The paths in `subfolder`, by their names relative to it."""
    prefix = "".join(f"{part}/" for part in subfolder.parts)
    return {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}


def _small_files(names: Collection[str]) -> list[str]:
    """Configs, tokenizer and templates."""
    return [
        str(path)
        for path in map(PurePosixPath, sorted(names))
        if path.suffix in _SMALL_SUFFIXES and str(path.parent) in (".", "additional_chat_templates")
    ]


def cached(repo: str, revision: str, subfolder: PurePosixPath) -> Path | None:
    """The model's folder in the hub cache, unless a file that it needs is not there."""
    root = _repository(repo)
    with suppress(OSError, ValueError, KeyError, DriverError):
        ref = root / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        folder, listing = root / "snapshots" / commit / subfolder, root / "trees" / f"{commit}.json"
        names: Collection[str] = files_in(folder)
        if listing.is_file():
            names = _under(subfolder, json.loads(listing.read_bytes())["files"])
        weights = weight_names(folder, names)
        # Other tools fetch fewer small files. Those that change the model's answers must be here.
        needed = [name for name in _small_files(names) if _ESSENTIAL.fullmatch(name)]
        if (
            weights
            and all((folder / name).is_file() for name in ["config.json", *weights, *needed])
            and any(map(_VOCABULARY.fullmatch, files_in(folder)))
        ):
            return folder
    return None


class _Meter:
    """Counts the bytes of several files, in the place of the hub library's progress bars."""

    def __init__(self, repo: str, total: int, progress: Progress) -> None:
        self.repo, self.total, self.progress = repo, total, progress
        self.done = 0
        self.reported = self.logged = 0.0

    def reach(self, done: int) -> None:
        done, now = min(done, self.total), time.monotonic()
        finished = self.done < done == self.total
        self.done = max(self.done, done)
        if finished or now - self.reported >= _REPORT_SECONDS:
            self.reported = now
            self.progress(self.done, self.total)
        if finished or now - self.logged >= _LOG_SECONDS:
            self.logged = now
            amounts = f"{format_size(self.done)} of {format_size(self.total)}"
            note(f"downloading {self.repo} from the Hugging Face hub: {amounts}")


def _bar(reach: Callable[[int], None]) -> Any:
    """A progress bar class that draws nothing and tells `reach` its count."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            reach(self.n)

        def update_transfer(self, n: float | None = 1) -> None:
            """Having this keeps the library from opening a second bar for compressed bytes."""

    return Bar


def _remove_abandoned(repo: str) -> None:
    """The hub library never returns to the partial file of a process that was killed."""
    for path in _repository(repo).glob("blobs/*.incomplete"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def download(repo: str, revision: str, subfolder: PurePosixPath, progress: Progress) -> Path:
    """Fetch the files that the cache lacks, and return the model's folder."""
    import huggingface_hub as hub

    # Its one warning, that no file matched, would come before our own error.
    logging.getLogger(hub.snapshot_download.__module__).setLevel(logging.ERROR)
    _remove_abandoned(repo)
    with failing_as(f"{repo} is not a folder here, and the Hugging Face hub did not supply it"):
        # This also resolves the revision, and caches the listing that `cached` checks against.
        snapshot = Path(
            hub.snapshot_download(
                repo,
                revision=revision,
                allow_patterns=glob.escape(str(subfolder / "config.json")),
                tqdm_class=_bar(lambda _: None),
            )
        )
        tree = hub.get_cached_repo_tree(repo, revision=snapshot.name)
    sizes = {file.path: file.size for file in tree}
    paths, folder = _under(subfolder, sizes), snapshot / subfolder
    if "config.json" not in paths:
        raise load_error(f"{repo} has no {subfolder / 'config.json'}")

    def fetch(name: str, reach: Callable[[int], None]) -> None:
        with failing_as(f"cannot download {name} of {repo}"):
            hub.hf_hub_download(repo, paths[name], revision=snapshot.name, tqdm_class=_bar(reach))

    small = _small_files(paths)
    for name in small:
        if name.endswith(".index.json"):
            fetch(name, lambda _: None)
    weights = weight_names(folder, paths)
    if not weights:
        raise load_error(f"{repo} has no safetensors weights")
    if absent := [name for name in weights if name not in paths]:
        raise load_error(f"{repo} is missing the weight file {absent[0]}")
    # Weights come last, so a download that was cut short always lacks one of them.
    wanted = [name for name in [*small, *weights] if not (folder / name).is_file()]
    meter = _Meter(repo, sum(sizes[paths[name]] for name in wanted), progress)
    before = 0
    for name in wanted:
        fetch(name, lambda count: meter.reach(before + count))  # noqa: B023
        before += sizes[paths[name]]
        meter.reach(before)
    return folder
