"""How commands start their driver."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from mlx_driver.client import DriverError, LoadOptions, Model, Progress, load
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


@contextmanager
def starting(settings: Settings) -> Iterator[LoadOptions]:
    """Options for a load that a person watches. The driver's own line on a failed load is left
    out where it repeats the error, which the command shows."""
    held: list[str] | None = []

    def on_log(line: str) -> None:
        if line.startswith("mlx-driver: downloading "):
            if sys.stderr.isatty():  # The bar says it.
                return
        elif held is not None:
            held.append(line)
            return
        sys.stderr.write(f"{line}\n")

    with download_bar(settings.model) as reach:

        def on_progress(event: Progress) -> None:
            if event.stage == "download":
                reach(event.done, event.total)

        options, failure = load_options(settings), None
        options["on_log"], options["on_progress"] = on_log, on_progress
        try:
            yield options
        except DriverError as error:
            failure = f"mlx-driver: {cause(error)}"
            raise
        finally:
            lines, held = held or [], None
            sys.stderr.writelines(f"{line}\n" for line in lines if line != failure)


def start(settings: Settings) -> Model:
    with starting(settings) as options:
        return load(settings.model, **options)


def cause(error: Exception) -> str:
    """Without the driver's last output, which a crash's message repeats and we have shown."""
    return str(error).partition("\n")[0]
