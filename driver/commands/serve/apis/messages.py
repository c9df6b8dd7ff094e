"""Anthropic's `/v1/messages`, and its `count_tokens`."""

import json
import os
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

from mlx_driver.client import Result, events
from mlx_driver.client.results import StreamEvent
from mlx_driver.commands.serve.apis.base import (
    PROMPTING,
    SAMPLING,
    Api,
    field,
    fresh_id,
    picked,
    refuse_any,
)
from mlx_driver.commands.serve.apis.blocks import Block, Blocks, Step
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.pool import Pool
from mlx_driver.commands.serve.transport import Json

_PASSED = ("tools", "max_tokens", "stop_sequences", *SAMPLING, *PROMPTING)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# Clients send back only thinking that is signed. Nothing checks the signature here.
_SIGNATURE = "unsigned"
_BILLING_HEADER = "x-anthropic-billing-header:"


def _system(given: Any) -> Any:
    """Claude Code opens its system prompt with a line for Anthropic's servers. It is not meant
    for the model, and it changes, so it would leave no prefix to reuse."""

    def is_header(block: Any) -> bool:
        text = block.get("text") if isinstance(block, dict) else None
        return (
            isinstance(text, str) and text.startswith(_BILLING_HEADER) and "\n" not in text.strip()
        )

    return [block for block in given if not is_header(block)] if isinstance(given, list) else given


def _readable(block: Any) -> Any:
    """A client that searches its own tools names what it found, and adds that to `tools`."""
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": f"The tool {name} can now be called.\n"}
        case {"type": "tool_result", "content": list(blocks)} | {
            "role": _,
            "content": list(blocks),
        }:
            return block | {"content": [_readable(each) for each in blocks]}
    return block


def _primer(messages: list[Json]) -> str | None:
    """In this API, a last message from the assistant is the start of its reply."""
    match messages:
        case [_, *_, {"role": "assistant", "content": str(text) | [{"text": str(text)}]}]:
            return text
    return None


def _block(block: Block, whole: bool) -> Json:
    text = block.text if whole else ""
    if block.kind == "call":
        arguments = json.loads(text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if whole else ""}
    return {"type": "text", "text": text}


class Messages(Api):
    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        refuse_any(body, ("container", "mcp_servers"), "this server runs no tools itself")
        messages = [_readable(each) for each in field(body, "messages", list[dict[str, Any]])]
        self.messages = messages
        request = {"method": "chat", "messages": messages, "system": _system(body.get("system"))}
        if (primer := _primer(messages)) is not None:
            request |= {"messages": messages[:-1], "primer": primer}
        output = field(body, "output_config", dict[str, Any], {})
        request["response_format"] = output.get("format") or body.get("output_format")
        request["reasoning_effort"] = output.get("effort")
        self.requests = [request | picked(body, _PASSED) | {"stream_tool_calls": self.streams}]
        self._id = fresh_id("msg_")
        self._blocks = Blocks()
        self._echo = primer or ""  # The driver repeats a primer, and this API does not.

    def opening(self, first: StreamEvent) -> Iterator[Json]:
        # How much of the prompt was cached is known only at the end, which corrects this.
        read = first.total if isinstance(first, events.Progress) else 0
        usage = {"input_tokens": read, "output_tokens": 0}
        yield {"type": "message_start", "message": self._message([], usage)}

    def event(self, index: int, event: StreamEvent) -> Iterator[Json]:
        if isinstance(event, events.Progress):
            yield {"type": "ping"}
        if self._echo and isinstance(event, events.Text):
            same = len(os.path.commonprefix([self._echo, event.text]))  # noqa: RUF071
            self._echo = self._echo[same:] if same == len(event.text) else ""
            event = events.Text(event.text[same:])
        yield from self._events(self._blocks.feed(event))

    def finish(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield from self._events(self._blocks.close())
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, refusal: Refusal) -> Json:
        return refusal.body(anthropic=True)

    def whole(self) -> Json:
        content = [_block(block, whole=True) for block in self._blocks.all]
        return self._message(content, self._usage()) | self._stop()

    def _events(self, steps: Iterable[Step]) -> Iterator[Json]:
        for step, block in steps:
            changed = {"type": "content_block_delta", "index": block.index}
            if step == "start":
                started = _block(block, whole=False)
                yield {
                    "type": "content_block_start",
                    "index": block.index,
                    "content_block": started,
                }
            elif step == "piece":
                kind, key = _DELTAS[block.kind]
                yield changed | {"delta": {"type": kind, key: block.pieces[-1]}}
            else:
                if block.kind == "reasoning":
                    yield changed | {"delta": {"type": "signature_delta", "signature": _SIGNATURE}}
                yield {"type": "content_block_stop", "index": block.index}

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop(self) -> Json:
        (result,) = self.results
        reason = _STOP_REASONS[result.finish_reason]
        if reason == "end_turn" and result.stop_sequence is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_sequence}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.results[0].usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generation_tokens,
        }


async def count_tokens(pool: Pool, body: Json) -> AsyncGenerator[Json]:
    api = Messages(body, name := pool.find(body.get("model")))
    request = api.requests[0] | {"method": "tokenize", "messages": api.messages}
    async with pool.using(name) as model:
        counted = await model.request(request)
    yield {"input_tokens": counted["token_count"]}
