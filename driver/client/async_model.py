"""The client for asyncio."""

import inspect
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack, cast

from mlx_driver.client import requests
from mlx_driver.client.base import BaseModel
from mlx_driver.client.messages import Conversation
from mlx_driver.client.options import (
    AnyPath,
    CallOptions,
    CompleteOptions,
    EmbedOptions,
    GenerateOptions,
    LoadOptions,
    PrefillOptions,
    PromptOptions,
    RerankOptions,
)
from mlx_driver.client.results import (
    Result,
    ToolRun,
    result_from,
    value_from,
)
from mlx_driver.client.schemas import JsonSchema, Parsed
from mlx_driver.client.streams import AsyncStream
from mlx_driver.client.tool_loop import MAX_STEPS, ToolLoop
from mlx_driver.utils.protocol.results import (
    CachePrefillResult,
    EmbedResult,
    RerankResult,
    ScoreResult,
    StatsResult,
)


async def _in_thread(function: Callable[[], Any]) -> Any:
    import asyncio  # Programs that use threads would pay for it at start-up.

    return await asyncio.to_thread(function)


async def _run(call: Callable[[], Any]) -> Any:
    """A tool that is a plain function runs on a thread, so that it holds up no other task."""
    value = call() if inspect.iscoroutinefunction(call) else await _in_thread(call)
    return await value if inspect.isawaitable(value) else value


class AsyncModel(BaseModel):
    """A loaded model. Calls from several tasks may overlap: the driver batches them."""

    async def chat(
        self,
        conversation: Conversation,
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Result[Parsed]:
        """The assistant's next turn."""
        return await self.stream(conversation, schema=schema, **options).result()

    def stream(
        self,
        conversation: Conversation,
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream[Parsed]:
        """The assistant's next turn as it is made. It starts at once."""
        return AsyncStream(self._sent(requests.chat(conversation, schema, options)), self)

    async def complete(
        self,
        prompt: str | Sequence[int],
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[CompleteOptions],
    ) -> Result[Parsed]:
        """Continue text or token ids as they are, with no chat template."""
        return await self.stream_completion(prompt, schema=schema, **options).result()

    def stream_completion(
        self,
        prompt: str | Sequence[int],
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[CompleteOptions],
    ) -> AsyncStream[Parsed]:
        """`complete`, as it is made."""
        return AsyncStream(self._sent(requests.complete(prompt, schema, options)), self)

    async def run_tools(
        self,
        conversation: Conversation,
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        max_steps: int = MAX_STEPS,
        on_step: Callable[[Result[Any]], object] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> ToolRun[Parsed]:
        """Chat, and run the functions in `tools` as the model calls them, until it answers."""
        loop = ToolLoop(conversation, max_steps, options)
        with loop.keeping_history():
            while True:
                reply: Result[Any] = await self.chat(loop.messages, schema=schema, **loop.options())
                calls = loop.take(reply)
                if on_step and inspect.isawaitable(outcome := on_step(reply)):
                    await outcome
                if not calls:
                    return loop.finish()
                for call in calls:
                    try:
                        loop.answer(await _run(loop.bind(call)))
                    except Exception as error:
                        loop.refuse(error)

    async def tokenize(self, source: Conversation, **options: Unpack[PromptOptions]) -> list[int]:
        """The token ids of a text, or of messages under the chat template."""
        return await self._ask(requests.tokenize(source, options))

    async def prefill(
        self, conversation: Conversation, **options: Unpack[PrefillOptions]
    ) -> CachePrefillResult:
        """Compute the start of a conversation ahead of time, in memory or into `cache_path`."""
        return await self._ask(requests.prefill(conversation, options))

    async def embed(
        self, texts: str | Sequence[str], **options: Unpack[EmbedOptions]
    ) -> EmbedResult:
        """A vector for each text."""
        return await self._ask(requests.embed(texts, options))

    async def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> RerankResult:
        """How well each document answers the query."""
        return await self._ask(requests.rerank(query, documents, options))

    async def score(
        self,
        prompt: Conversation | Sequence[int],
        continuations: Sequence[str | Sequence[int]],
        **options: Unpack[PromptOptions],
    ) -> ScoreResult:
        """How likely each continuation is after a text, token ids or messages."""
        return await self._ask(requests.score(prompt, continuations, options))

    async def capabilities(self, **options: Unpack[CallOptions]) -> dict[str, Any]:
        """What the model supports, and the driver's limits."""
        return await self._ask(requests.capabilities(options))

    async def stats(self, **options: Unpack[CallOptions]) -> StatsResult:
        """Memory, caches and the queue."""
        return await self._ask(requests.stats(options))

    async def request(self, request: Mapping[str, Any], **options: Unpack[CallOptions]) -> Any:
        """Send a request in the protocol's own shape, and return its `result` as plain data."""
        return await self._ask(requests.raw(request, options, value_from))

    def stream_requests(
        self, each: Iterable[Mapping[str, Any]], **options: Unpack[CallOptions]
    ) -> list[AsyncStream[Any]]:
        """Start `chat` or `generate` requests in the protocol's own shape, all together."""
        read = partial(result_from, schema=None)
        sent = self._all_sent(requests.raw(request, options, read) for request in each)
        return [AsyncStream(prepared, self) for prepared in sent]

    async def close(self) -> None:
        """Fail pending calls, and return once the driver has exited."""
        self._driver.close()
        await _in_thread(self._driver.wait)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, prepared: requests.Prepared[requests.T]) -> requests.T:
        return cast(requests.T, await AsyncStream(self._sent(prepared), self).result())


class Loading:
    """Await it for the model, or enter it with `async with`."""

    def __init__(self, model: AsyncModel) -> None:
        self._model = model

    def __await__(self) -> Generator[Any, None, AsyncModel]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncModel:
        try:
            await self._model.request({"method": "ready"})
        except BaseException:
            await self._model.close()
            raise
        return self._model

    async def __aexit__(self, *_: object) -> None:
        await self._model.close()


def load_async(name: AnyPath, **options: Unpack[LoadOptions]) -> Loading:
    """`load` for asyncio."""
    return Loading(AsyncModel(name, options))
