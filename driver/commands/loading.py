"""How commands start their driver."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from mlx_driver.client import DriverError, LoadOptions, Model, Progress, load
from mlx_driver.utils.log import note
from mlx_driver.utils.settings import Settings


def load_options(settings: Settings) -> LoadOptions:
    """The driver's notes reach our stderr, but for the statistics that it prints on each reply."""
    flags: Any = {each.name: getattr(settings, each.name) for each in fields(Settings)}
    options: LoadOptions = flags
    del flags["model"]
    options["env"] = {"MLX_NO_STATS": "1"}
    options["on_log"] = lambda line: sys.stderr.write(f"{line}\n")
    return options


@contextmanager
def download_bar(name: str) -> Iterator[Callable[[int, int], None]]:
    """A progress bar on a terminal. It appears, and rich is imported, only if bytes are fetched."""
    with ExitStack() as shown:
        bars: list[Any] = []

        def reach(done: int, total: int) -> None:
            if not sys.stderr.isatty():
                return
            if not bars:
                from rich import progress
                from rich.console import Console

                columns = (
                    progress.TextColumn("{task.description}", markup=False),
                    progress.BarColumn(),
                    progress.DownloadColumn(binary_units=True),
                    progress.TransferSpeedColumn(),
                )
                bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
                bars.extend((shown.enter_context(bar), bar.add_task(name, total=total)))
            bars[0].update(bars[1], completed=done, total=total)

        yield reach


def start(settings: Settings) -> Model:
    """A loaded model. A failure to load ends the command, with its cause said once."""
    said: deque[str] = deque(maxlen=1)

    def on_log(line: str) -> None:
        said.append(line)
        if not (sys.stderr.isatty() and line.startswith("mlx-driver: downloading ")):
            sys.stderr.write(f"{line}\n")

    with download_bar(settings.model) as reach:

        def on_progress(event: Progress) -> None:
            if event.stage == "download":
                reach(event.done, event.total)

        options = load_options(settings)
        options["on_log"], options["on_progress"] = on_log, on_progress
        try:
            return load(settings.model, **options)
        except DriverError as error:
            if not any(line.endswith(cause(error)) for line in said):
                note(cause(error))
            raise SystemExit(1) from None


def cause(error: Exception) -> str:
    """Without the driver's last output, which a crash's message repeats and we have shown."""
    return str(error).partition("\n")[0]
