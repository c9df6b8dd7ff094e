"""How commands start their driver."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import fields
from typing import Any

from mlx_driver.client import DriverError, LoadOptions, Model, Progress, load
from mlx_driver.utils.settings import Settings

_DOWNLOADING = "mlx-driver: downloading "  # On a terminal, a bar stands for these lines.


def load_options(settings: Settings) -> LoadOptions:
    """The driver's notes reach our stderr, but for the statistics that it prints on each reply."""
    flags: Any = {each.name: getattr(settings, each.name) for each in fields(Settings)}
    options: LoadOptions = flags
    del flags["model"]
    options["env"] = {"MLX_NO_STATS": "1"}
    options["on_log"] = lambda line: sys.stderr.write(f"{line}\n")
    return options


def _say_all_but_downloads(held: io.StringIO) -> None:
    lines = held.getvalue().splitlines(keepends=True)
    sys.stderr.writelines(line for line in lines if not line.startswith(_DOWNLOADING))


@contextmanager
def download_bar(name: str) -> Iterator[Callable[[int, int], None]]:
    """A progress bar on a terminal. It appears, and rich is imported, only if bytes are fetched."""
    with ExitStack() as shown:
        bars: list[Any] = []

        def reach(done: int, total: int) -> None:
            if not bars:
                if not sys.stderr.isatty():
                    return
                from rich import progress
                from rich.console import Console

                columns = (
                    progress.TextColumn("{task.description}", markup=False),
                    progress.BarColumn(),
                    progress.DownloadColumn(binary_units=True),
                    progress.TransferSpeedColumn(),
                )
                console = Console(file=sys.stderr)
                bar = progress.Progress(
                    *columns, console=console, transient=True, redirect_stderr=False
                )
                shown.callback(_say_all_but_downloads, held := io.StringIO())
                shown.enter_context(redirect_stderr(held))
                bars.extend((shown.enter_context(bar), bar.add_task(name, total=total)))
            bars[0].update(bars[1], completed=done, total=total)

        yield reach


@contextmanager
def starting(settings: Settings) -> Iterator[LoadOptions]:
    """Options for a load that a person watches. The driver's own line on a failed load is left
    out where it repeats the error, which the command shows."""
    held: list[str] | None = []
    on_terminal = sys.stderr.isatty()

    def on_log(line: str) -> None:
        if held is not None and not line.startswith(_DOWNLOADING):
            held.append(line)
        elif not (on_terminal and line.startswith(_DOWNLOADING)):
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
