"""A reply as it is made, for threads and for asyncio."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

from mlx_driver.client.call import Frame
from mlx_driver.client.requests import Prepared
from mlx_driver.client.results import Result, StreamEvent, T_co, event_from
from mlx_driver.utils.protocol.events import Progress

Item = TypeVar("Item")


def _text(frame: Frame) -> str | None:
    return frame["text"] if frame["type"] == "text" else None


class _Reply(Generic[T_co]):
    def __init__(self, prepared: Prepared[Any], model: object) -> None:
        self._prepared, self._call = prepared, prepared.call
        self._model = model  # A driver ends when its model is collected.
        self._reported = 0

    def cancel(self) -> None:
        """End the reply as leaving its loop does. `result` then gives what was made so far."""
        self._call.cancel()

    def __del__(self) -> None:
        self._call.cancel()

    @cached_property
    def _result(self) -> Any:
        return self._prepared.read(self._call.frames)

    def _report(self, seen: int) -> None:
        """`on_progress` runs on the reader's own thread or task, and its failure is theirs."""
        if on_progress := self._prepared.on_progress:
            frames, self._reported = (
                self._call.frames[self._reported : seen],
                max(seen, self._reported),
            )
            for frame in frames:
                if frame["type"] == "progress" and isinstance(event := event_from(frame), Progress):
                    on_progress(event)

    def _check(self) -> None:
        """A loop ends by raising the reply's failure, unless the caller ended the reply."""
        if not (self._call.cancelled and self._call.frames[-1]["type"] == "done"):
            _ = self._result


class Stream(_Reply[T_co]):
    """Iterate it for text, or `events()` for everything. Leaving the loop cancels the reply."""

    def __iter__(self) -> Iterator[str]:
        return self._read(_text)

    def events(self) -> Iterator[StreamEvent]:
        """Progress, reasoning, text and tool calls, in order."""
        return self._read(event_from)

    def result(self) -> Result[T_co]:
        """Wait for the end of the reply, whether or not it was iterated."""
        for _ in self._read(None):
            pass
        return self._result  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _read(self, pick: Callable[[Frame], Item | None] | None) -> Iterator[Item]:
        seen = 0
        try:
            for frames in self._call.read(pick is not None):
                self._report(seen := seen + len(frames))
                if pick:
                    yield from filter(None, map(pick, frames))
        finally:
            self.cancel()
        self._check()


class AsyncStream(_Reply[T_co]):
    """`Stream` for asyncio. Cancelling the task that waits on it cancels the reply too."""

    async def __aiter__(self) -> AsyncIterator[str]:
        async with aclosing(self._read(_text)) as batches:
            async for batch in batches:
                for text in batch:
                    yield text

    async def events(self) -> AsyncIterator[StreamEvent]:
        """Progress, reasoning, text and tool calls, in order."""
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    def batches(self) -> AsyncGenerator[list[StreamEvent]]:
        """The same events, in lists of those that have arrived, for a relay to write at once."""
        return self._read(event_from)

    async def result(self) -> Result[T_co]:
        """Wait for the end of the reply, whether or not it was iterated."""
        async for _ in self._read(None):
            pass
        return self._result  # type: ignore[no-any-return]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def _read(
        self, pick: Callable[[Frame], Item | None] | None
    ) -> AsyncGenerator[list[Item]]:
        seen = 0
        try:
            async for frames in self._call.read_async(pick is not None):
                self._report(seen := seen + len(frames))
                if pick and (items := list(filter(None, map(pick, frames)))):
                    yield items
        finally:
            self.cancel()
        self._check()
