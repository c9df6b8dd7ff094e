"""What OpenAI's chat and text completions share: numbered choices in one envelope."""

from collections.abc import Iterable
from typing import Any, ClassVar

from mlx_driver.client import events
from mlx_driver.commands.serve.apis.base import Api, field, fresh_id
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.transport import Json


def token_logprobs(entries: Iterable[events.Logprob]) -> list[Json]:
    def token(entry: events.Alternative) -> Json:
        return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.text.encode())}

    return [token(entry) | {"top_logprobs": [*map(token, entry.top)]} for entry in entries]


class Choices(Api):
    end = "data: [DONE]\n\n"
    names_events = False
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self.per_prompt = field(body, "n", int, 1)
        self._envelope = {"id": fresh_id(self.id_prefix), "created": self.created, "model": model}
        self._wants_usage = field(body, "stream_options", dict[str, Any], {}).get("include_usage")

    def chunk(self, index: int, finish_reason: str | None = None, **fields: Any) -> Json:
        choice = {"index": index, "finish_reason": finish_reason, "logprobs": None} | fields
        return {**self._envelope, "object": self.chunk_object, "choices": [choice]}

    def closing(self) -> Iterable[Json]:
        return [self.response([]) | {"object": self.chunk_object}] if self._wants_usage else []

    def failure(self, refusal: Refusal) -> Json:
        return refusal.body(anthropic=False)

    def response(self, choices: list[Json]) -> Json:
        prompts = [result.usage for result in self.results[:: self.per_prompt]]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(result.usage.generation_tokens for result in self.results)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in prompts)},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": usage}
