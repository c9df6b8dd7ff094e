"""Replies as the checks compare and record them, and the driver that gives them."""

from dataclasses import asdict
from typing import Any

import msgspec

from mlx_driver.client import Model, Result
from mlx_driver.utils.protocol.events import Logprob

Request = dict[str, Any]
PATIENCE = 1800  # Seconds without an answer, after which a loaded driver counts as hung.


class Done(msgspec.Struct):
    """Recordings hold this, so a field that is added needs a default."""

    finish_reason: str
    prompt_tokens: int
    generation_tokens: int
    cached_tokens: int
    decode_steps: int
    draft_tokens: int
    accepted_tokens: int
    cache_loaded: bool | None = None
    logprobs: list[Logprob] | None = None


class Reply(msgspec.Struct):
    text: str  # With any reasoning.
    done: Done

    @property
    def logprobs(self) -> list[Logprob]:
        return self.done.logprobs or []

    @property
    def tokens(self) -> list[int]:
        return [entry.id for entry in self.logprobs]


def _reply(result: Result[Any]) -> Reply:
    outcome = {"finish_reason": result.finish_reason, "logprobs": result.logprobs}
    done = msgspec.convert(asdict(result.usage) | outcome, Done)
    return Reply(result.reasoning + result.text, done)


class Driver:
    """Takes requests in the protocol's own shape, so that it is the driver that refuses them."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def result(self, method: str, **fields: Any) -> Any:
        return self.model.request({"method": method, **fields}, timeout=PATIENCE)

    def reply(self, request: Request) -> Reply:
        return self.replies([request])[0]

    def replies(self, requests: list[Request]) -> list[Reply]:
        streams = self.model.stream_requests(requests, timeout=PATIENCE)
        return [_reply(stream.result()) for stream in streams]
