"""The life of a request that generates, whichever API it came through."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import groupby
from typing import Any

from mlx_driver.client import AsyncModel, Result, events
from mlx_driver.client.results import StreamEvent
from mlx_driver.commands.serve.apis.base import Api
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.pool import Pool
from mlx_driver.commands.serve.transport import Json
from mlx_driver.utils.errors import DriverError


def _merged(batch: Iterable[StreamEvent]) -> Iterator[StreamEvent]:
    """Text that arrived together leaves as one event."""
    for kind, run in groupby(batch, type):
        same: list[Any] = list(run)
        if kind is events.Text:
            logprobs = [entry for event in same for entry in event.logprobs or ()]
            yield events.Text("".join(event.text for event in same), logprobs or None)
        elif kind is events.Reasoning:
            yield events.Reasoning("".join(event.text for event in same))
        else:
            yield from same


async def _reasoning_tokens(model: AsyncModel, result: Result[Any]) -> int:
    if not result.reasoning:
        return 0
    return min(len(await model.tokenize(result.reasoning)), result.usage.generation_tokens)


async def generate(pool: Pool, kind: type[Api], body: Json) -> AsyncGenerator[Json | str]:
    api = kind(body, name := pool.find(body.get("model")))
    async with pool.using(name) as model:
        streams, begun = model.stream_requests(api.requests), False
        try:
            # All the choices run at once. Those that are not being sent yet wait in memory.
            for index, stream in enumerate(streams):
                if not api.streams:
                    await stream.result()
                async for batch in stream.batches():
                    # The driver checks a request before its first event, so the status is known.
                    chunks = [] if begun else [*api.opening(batch[0])]
                    chunks += (x for event in _merged(batch) for x in api.event(index, event))
                    begun = True
                    if api.streams:
                        yield api.encode(chunks)
                result = await stream.result()
                if result.finish_reason == "cancelled":
                    raise Refusal(503, "the driver was stopped by a signal", "closed")
                api.add(result, await _reasoning_tokens(model, result))
                chunks = [*api.finish(index, result)]
                if api.streams and index < len(streams) - 1:
                    yield api.encode(chunks)
            yield api.encode([*chunks, *api.closing()]) + api.end if api.streams else api.whole()
        except (DriverError, Refusal) as error:
            if not (begun and api.streams):
                raise
            yield api.encode([api.failure(Refusal.of(error))])
        finally:
            for stream in streams:
                stream.cancel()
