"""The client for threads."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack, cast

from mlx_driver.client import requests
from mlx_driver.client.base import BaseModel
from mlx_driver.client.errors import DriverError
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
from mlx_driver.client.streams import Stream
from mlx_driver.client.tool_loop import MAX_STEPS, ToolLoop
from mlx_driver.utils.protocol.results import (
    CachePrefillResult,
    EmbedResult,
    RerankResult,
    ScoreResult,
    StatsResult,
)


class Model(BaseModel):
    """A loaded model. Calls from several threads may overlap: the driver batches them."""

    def chat(
        self,
        conversation: Conversation,
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Result[Parsed]:
        """The assistant's next turn."""
        return self.stream(conversation, schema=schema, **options).result()

    def stream(
        self,
        conversation: Conversation,
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream[Parsed]:
        """The assistant's next turn as it is made. It starts at once."""
        return Stream(self._sent(requests.chat(conversation, schema, options)), self)

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[CompleteOptions],
    ) -> Result[Parsed]:
        """Continue text or token ids as they are, with no chat template."""
        return self.stream_completion(prompt, schema=schema, **options).result()

    def stream_completion(
        self,
        prompt: str | Sequence[int],
        *,
        schema: type[Parsed] | JsonSchema | None = None,
        **options: Unpack[CompleteOptions],
    ) -> Stream[Parsed]:
        """`complete`, as it is made."""
        return Stream(self._sent(requests.complete(prompt, schema, options)), self)

    def run_tools(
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
        for tool in loop.tools:
            if inspect.iscoroutinefunction(tool.function):
                raise DriverError(f"tool {tool.name}: an async function needs load_async")
        with loop.keeping_history():
            while True:
                reply: Result[Any] = self.chat(loop.messages, schema=schema, **loop.options())
                calls = loop.take(reply)
                if on_step:
                    on_step(reply)
                if not calls:
                    return loop.finish()
                for call in calls:
                    try:
                        loop.answer(loop.bind(call)())
                    except Exception as error:
                        loop.refuse(error)

    def tokenize(self, source: Conversation, **options: Unpack[PromptOptions]) -> list[int]:
        """The token ids of a text, or of messages under the chat template."""
        return self._ask(requests.tokenize(source, options))

    def prefill(
        self, conversation: Conversation, **options: Unpack[PrefillOptions]
    ) -> CachePrefillResult:
        """Compute the start of a conversation ahead of time, in memory or into `cache_path`."""
        return self._ask(requests.prefill(conversation, options))

    def embed(self, texts: str | Sequence[str], **options: Unpack[EmbedOptions]) -> EmbedResult:
        """A vector for each text."""
        return self._ask(requests.embed(texts, options))

    def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> RerankResult:
        """How well each document answers the query."""
        return self._ask(requests.rerank(query, documents, options))

    def score(
        self,
        prompt: Conversation | Sequence[int],
        continuations: Sequence[str | Sequence[int]],
        **options: Unpack[PromptOptions],
    ) -> ScoreResult:
        """How likely each continuation is after a text, token ids or messages."""
        return self._ask(requests.score(prompt, continuations, options))

    def capabilities(self, **options: Unpack[CallOptions]) -> dict[str, Any]:
        """What the model supports, and the driver's limits."""
        return self._ask(requests.capabilities(options))

    def stats(self, **options: Unpack[CallOptions]) -> StatsResult:
        """Memory, caches and the queue."""
        return self._ask(requests.stats(options))

    def request(self, request: Mapping[str, Any], **options: Unpack[CallOptions]) -> Any:
        """Send a request in the protocol's own shape, and return its `result` as plain data."""
        return self._ask(requests.raw(request, options, value_from))

    def stream_requests(
        self, each: Iterable[Mapping[str, Any]], **options: Unpack[CallOptions]
    ) -> list[Stream[Any]]:
        """Start `chat` or `generate` requests in the protocol's own shape, all together."""
        read = partial(result_from, schema=None)
        sent = self._all_sent(requests.raw(request, options, read) for request in each)
        return [Stream(prepared, self) for prepared in sent]

    def close(self) -> None:
        """Fail pending calls, and return once the driver has exited."""
        self._driver.close()
        self._driver.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, prepared: requests.Prepared[requests.T]) -> requests.T:
        return cast(requests.T, Stream(self._sent(prepared), self).result())


def load(name: AnyPath, **options: Unpack[LoadOptions]) -> Model:
    """Start a driver for a Hugging Face id or a local folder, and wait for its weights."""
    model = Model(name, options)
    try:
        model.request({"method": "ready"})
    except BaseException:
        model.close()
        raise
    return model
