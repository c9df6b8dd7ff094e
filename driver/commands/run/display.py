"""How a reply is shown. Only the answer goes to stdout."""

import os
import sys
from typing import Any, TextIO

import msgspec

from mlx_driver.client import Result, events
from mlx_driver.client.results import StreamEvent
from mlx_driver.utils.log import note

# A model that repeats a piped file's escape sequences must not drive the terminal with them.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def _write(file: TextIO, text: str, dim: bool = False) -> None:
    if file.isatty():
        text = text.translate(_CONTROLS)
        if dim and not os.environ.get("NO_COLOR"):
            text = f"\x1b[2m{text}\x1b[0m"
    file.write(text)
    file.flush()


class Display:
    def __init__(self, whole: bool, streams: bool) -> None:
        self._whole = whole
        self._streams = streams and not whole
        self._thinking = False
        self._answering = False

    def show(self, event: StreamEvent) -> None:
        if isinstance(event, events.Reasoning) and self._streams:
            _write(sys.stderr, event.text if self._thinking else f"Thinking: {event.text}", True)
            self._thinking = True
        elif isinstance(event, events.Text) and self._streams:
            self._end_thinking()
            _write(sys.stdout, event.text)
            self._answering = True

    def end_line(self) -> None:
        self._end_thinking()
        if self._answering:
            _write(sys.stdout, "\n")

    def finish(self, result: Result[Any]) -> None:
        if self._whole:
            _write(sys.stdout, msgspec.json.encode(result).decode() + "\n")
        elif not self._streams:
            for rank, candidate in enumerate(result.candidates or (), 1):
                _write(sys.stdout, f"{rank}. [{candidate.score:.3f}] {candidate.text}\n")
        usage, timings = result.usage, result.usage.timings
        read = 1000 * (usage.prompt_tokens - usage.cached_tokens) / max(timings.prefill_ms, 0.01)
        written = 1000 * max(usage.generation_tokens - 1, 0) / max(timings.decode_ms, 0.01)
        note(
            f"prompt {usage.prompt_tokens} tokens ({usage.cached_tokens} cached), {read:.0f} tok/s;"
            f" reply {usage.generation_tokens} tokens, {written:.1f} tok/s; seed {result.seed}"
        )

    def _end_thinking(self) -> None:
        if self._thinking:
            _write(sys.stderr, "\n\n")
            self._thinking = False
