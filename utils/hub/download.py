"""Downloads a model from the Hugging Face hub: first what describes it, then its weights."""

import glob
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from mlx_driver.utils.hub.cache import module_files, remove_abandoned, small_files, under
from mlx_driver.utils.hub.model_files import (
    Progress,
    failing_as,
    load_error,
    no_model,
    weight_names,
)
from mlx_driver.utils.log import note
from mlx_driver.utils.sizes import format_size

_REPORT_SECONDS = 0.2
_LOG_SECONDS = 2.0
_SMALL_FILES_AT_ONCE = 8
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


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


def _bar(reach: Callable[[int], None] = lambda count: None) -> Any:
    """A `tqdm_class` that draws nothing and tells `reach` its count.

    Over Xet a file has two such bars, for the bytes received and for those written.
    """

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            reach(self.n)

    return Bar


@contextmanager
def _explained(repo: str, subject: str) -> Iterator[None]:
    """The hub's failures, each as one line that says what to do."""
    with failing_as(subject):
        try:
            yield
        except errors.GatedRepoError:
            page = f"{constants.ENDPOINT}/{repo}"
            raise load_error(f"{repo} is gated: ask for access at {page}, then {_LOG_IN}") from None
        except errors.RepositoryNotFoundError:
            # The hub gives one answer for a model that does not exist and one that is private.
            message = f"{repo} is not a folder here, nor a public model on the Hugging Face hub"
            raise load_error(f"{message}: check the name, or for a private one {_LOG_IN}") from None
        except (errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError) as error:
            why = f"{constants.ENDPOINT} did not supply it ({error.__cause__ or 'no answer'})"
            if hub.is_offline_mode():
                why = "HF_HUB_OFFLINE forbids a download"
            raise OSError(f"it is not whole in the cache, and {why}") from error


class Download:
    """One commit of a model. Making this fetches the small files, which describe the model."""

    def __init__(self, repo: str, revision: str, subfolder: PurePosixPath) -> None:
        self._repo = repo
        # Its one warning, that no file matched, would come before our own error.
        logging.getLogger(hub.snapshot_download.__module__).setLevel(logging.ERROR)
        remove_abandoned(repo)
        with _explained(repo, f"{repo} is not a folder here, and cannot be downloaded"):
            # This also resolves the revision, and caches the listing that `cached` checks against.
            config = glob.escape(str(subfolder / "config.json"))
            snapshot = hub.snapshot_download(
                repo, revision=revision, allow_patterns=config, tqdm_class=_bar()
            )
            self._commit, self.folder = Path(snapshot).name, Path(snapshot) / subfolder
            tree = hub.get_cached_repo_tree(repo, revision=self._commit)
        sizes = {file.path: file.size for file in tree}
        self._paths = under(subfolder, sizes)
        self._sizes = {name: sizes[path] for name, path in self._paths.items()}
        if "config.json" not in self._paths:
            raise no_model(repo, str(subfolder / "config.json"), sizes)
        with ThreadPoolExecutor(_SMALL_FILES_AT_ONCE) as pool:
            list(pool.map(self._fetch, small_files(self._paths)))
        self.weights = weight_names(self.folder, self._paths)
        if not self.weights:
            raise no_model(repo, "safetensors weights", self._paths)
        if absent := [name for name in self.weights if name not in self._paths]:
            raise load_error(f"{repo} is missing the weight file {absent[0]}")
        self.weight_bytes = sum(self._sizes[name] for name in self.weights)

    def finish(self, progress: Progress) -> None:
        """Fetch the weights that the cache lacks."""
        # Weights come last, so a download that was cut short always lacks one of them.
        names = [*module_files(self.folder, self._paths), *self.weights]
        wanted = [name for name in names if not (self.folder / name).is_file()]
        total = sum(self._sizes[name] for name in wanted)
        if total > (free := shutil.disk_usage(self.folder).free):
            self._check_disk(wanted, free)
        meter, end = _Meter(self._repo, total, progress), 0
        if wanted:
            meter.reach(0)
        for name in wanted:
            start, end = end, end + self._sizes[name]
            self._fetch(name, _bar(lambda n: meter.reach(min(start + n, end))))  # noqa: B023
            meter.reach(end)
        remove_abandoned(self._repo)

    def _check_disk(self, wanted: list[str], free: int) -> None:
        """A file that the cache holds for another commit takes no more room."""
        files = [self._fetch(name, dry_run=True) for name in wanted]
        if (needed := sum(file.file_size for file in files if file.will_download)) > free:
            raise load_error(
                f"{self._repo} needs {format_size(needed)} of disk, and {constants.HF_HUB_CACHE}"
                f" has {format_size(free)} free: make room, or set HF_HOME"
            )

    def _fetch(self, name: str, bar: Any = None, dry_run: bool = False) -> Any:
        with _explained(self._repo, f"cannot download {name} of {self._repo}"):
            return hub.hf_hub_download(
                self._repo,
                self._paths[name],
                revision=self._commit,
                tqdm_class=bar or _bar(),
                dry_run=dry_run,
            )
