"""OpenAI's `/v1/completions`: text or token ids, continued as they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from mlx_driver.client import Result, events
from mlx_driver.client.results import StreamEvent
from mlx_driver.commands.serve.apis.base import SAMPLING, field, picked, repeated
from mlx_driver.commands.serve.apis.choices import Choices
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.transport import Json

DEFAULT_MAX_TOKENS = 16  # This API's own default.
_PASSED = ("suffix", "stop", "logprobs", "response_format", *SAMPLING)


def _logprobs(entries: Sequence[events.Logprob | None], offset: int) -> Json:
    """Nothing comes before a prompt's first token, so its entry is None."""
    tokens = [entry.text if entry else "" for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry and entry.logprob for entry in entries],
        # Two tokens may have one text, and then the likelier stands.
        "top_logprobs": [x and {top.text: top.logprob for top in x.top[::-1]} for x in entries],
        "text_offset": [*accumulate(map(len, tokens), initial=offset)][:-1],
    }


class Completions(Choices):
    id_prefix, chunk_object, whole_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        if field(body, "best_of", int, self.per_prompt) > self.per_prompt:
            raise Refusal(400, "best_of: it cannot be more than n", "unsupported")
        prompt = body.get("prompt")
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts: list[Any] = prompt if several else [prompt]  # type: ignore[assignment]
        self._echoes = field(body, "echo", bool, False)
        self._scores_prompt = self._echoes and "logprobs" in body
        if self._scores_prompt and self.streams:
            raise Refusal(400, "echo: with logprobs, it cannot be streamed", "unsupported")
        if self._echoes and not (self._scores_prompt or all(isinstance(x, str) for x in prompts)):
            raise Refusal(400, "echo: token ids are echoed only with logprobs", "unsupported")
        limit = field(body, "max_tokens", int, DEFAULT_MAX_TOKENS)
        self._only_prompt = self._scores_prompt and limit == 0
        options = {"max_tokens": 1 if self._only_prompt else limit, "verbatim": True}
        if self._scores_prompt:
            options["prompt_logprobs"] = body["logprobs"]
        request = {"method": "generate", **picked(body, _PASSED), "options": options}
        self.requests = repeated([request | {"prompt": each} for each in prompts], body)
        self._sent: dict[int, int] = defaultdict(int)

    def event(self, index: int, event: StreamEvent) -> Iterator[Json]:
        if self._echoes and self.streams and index not in self._sent:
            yield self.chunk(index, text=self.requests[index]["prompt"])
            self._sent[index] = len(self.requests[index]["prompt"])
        if isinstance(event, events.Text):
            logprobs = event.logprobs and _logprobs(event.logprobs, self._sent[index])
            self._sent[index] += len(event.text)
            yield self.chunk(index, text=event.text, logprobs=logprobs)

    def finish(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self.chunk(index, result.finish_reason, text="")

    def whole(self) -> Json:
        if self._only_prompt:
            for result in self.results:
                result.text, result.logprobs, result.finish_reason = "", [], "length"
                result.usage.generation_tokens = 0
        return self.response([self._choice(*each) for each in enumerate(self.results)])

    def _choice(self, index: int, result: Result[Any]) -> Json:
        entries: list[events.Logprob | None] = [*(result.logprobs or ())]
        prompt = self.requests[index]["prompt"] if self._echoes else ""
        if self._scores_prompt:
            if result.prompt_logprobs is None:
                raise Refusal(400, "echo: this model cannot score a prompt", "unsupported")
            entries[:0] = result.prompt_logprobs
            if not isinstance(prompt, str):
                prompt = "".join(entry.text for entry in result.prompt_logprobs if entry)
        return {
            "index": index,
            "text": prompt + result.text,
            "logprobs": None if result.logprobs is None else _logprobs(entries, 0),
            "finish_reason": result.finish_reason,
        }
