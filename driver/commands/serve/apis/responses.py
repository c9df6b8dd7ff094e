"""OpenAI's `/v1/responses`, without its stored state."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from mlx_driver.client import Result, events
from mlx_driver.client.results import StreamEvent
from mlx_driver.commands.serve.apis import responses_input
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
from mlx_driver.commands.serve.apis.choices import token_logprobs
from mlx_driver.commands.serve.errors import Refusal
from mlx_driver.commands.serve.transport import Json

_PASSED = ("instructions", "max_output_tokens", *SAMPLING, *PROMPTING)
_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p", "truncation"),
)
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STEMS = {"reasoning": "reasoning_text", "text": "output_text"}


class Responses(Api):
    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        refuse_any(body, _STATEFUL, "this server keeps nothing; send the whole history as input")
        if isinstance(body.get("input"), str):
            messages = [{"role": "user", "content": body["input"]}]
        else:
            messages = responses_input.messages(field(body, "input", list[dict[str, Any]]))
        functions = responses_input.functions(field(body, "tools", list[Any], []))
        self._callees = {function["name"]: callee for callee, function in functions.items()}
        request = picked(body, _PASSED) | {
            "method": "chat",
            "messages": messages,
            "tools": [{"type": "function", "function": each} for each in functions.values()],
            "response_format": field(body, "text", dict[str, Any], {}).get("format"),
            "stream_tool_calls": self.streams,
        }
        if isinstance(choice := body.get("tool_choice"), dict) and "name" in choice:
            request["tool_choice"] = {"function": {"name": responses_input.flat_name(choice)}}
        if body.get("truncation") == "auto":
            request["overflow"] = "drop_oldest"
        if "message.output_text.logprobs" in field(body, "include", list[Any], []):
            request["logprobs"] = body.get("top_logprobs", 0)
        self.requests = [request]
        defaults = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        self._echoed = defaults | picked(body, _ECHOED)
        self._id = fresh_id("")
        self._numbers = count()
        self._blocks = Blocks()
        self._logprobs: dict[int, list[Json]] = {}

    def opening(self, first: StreamEvent) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._response("in_progress"))

    def event(self, index: int, event: StreamEvent) -> Iterator[Json]:
        logprobs = token_logprobs(event.logprobs or ()) if isinstance(event, events.Text) else []
        return self._events(self._blocks.feed(event), logprobs)

    def finish(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield from self._events(self._blocks.close(), [])
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": "server_error", "message": str(refusal)}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def whole(self) -> Json:
        usage, cut = self.results[0].usage, self.results[0].finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self._blocks.all],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.generation_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.generation_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "store": False,
            "error": None,
            "output": [],
        }

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _part(self, block: Block, done: bool) -> Json:
        part: Json = {"type": _STEMS[block.kind], "text": block.text if done else ""}
        logprobs = self._logprobs.get(block.index, []) if done else []
        return part | {"annotations": [], "logprobs": logprobs} if block.kind == "text" else part

    def _item(self, block: Block, done: bool) -> Json:
        status = ("completed" if block.whole else "incomplete") if done else "in_progress"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [self._part(block, done)] if done else []
            if block.kind == "reasoning":
                sealed = responses_input.SEAL + block.text if done else None
                return item | {"type": "reasoning", "summary": [], "encrypted_content": sealed}
            return item | {"type": "message", "role": "assistant"}
        callee = self._callees[block.name]
        item |= {"call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.custom:
            text = json.loads(block.text).get("input", "") if done and block.whole else ""
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text if done else ""}

    def _events(self, steps: Iterable[Step], logprobs: list[Json]) -> Iterator[Json]:
        for step, block in steps:
            place = {"item_id": self._item_id(block), "output_index": block.index}
            if step == "start":
                item = self._item(block, done=False)
                yield self._event("output_item.added", output_index=block.index, item=item)
            if block.kind == "call":
                yield from self._call_events(step, block, place)
            else:
                yield from self._text_events(step, block, place | {"content_index": 0}, logprobs)
            if step == "stop":
                item = self._item(block, done=True)
                yield self._event("output_item.done", output_index=block.index, item=item)

    def _call_events(self, step: str, block: Block, place: Json) -> Iterator[Json]:
        if self._callees[block.name].custom:
            if step == "stop":
                text = self._item(block, done=True)["input"]
                yield self._event("custom_tool_call_input.delta", delta=text, **place)
                yield self._event("custom_tool_call_input.done", input=text, **place)
        elif step == "piece":
            yield self._event("function_call_arguments.delta", delta=block.pieces[-1], **place)
        elif step == "stop":
            yield self._event("function_call_arguments.done", arguments=block.text, **place)

    def _text_events(
        self, step: str, block: Block, place: Json, logprobs: list[Json]
    ) -> Iterator[Json]:
        stem, own = _STEMS[block.kind], self._logprobs.setdefault(block.index, [])
        if step == "start":
            yield self._event("content_part.added", part=self._part(block, done=False), **place)
        elif step == "piece":
            own += logprobs
            yield self._event(f"{stem}.delta", delta=block.pieces[-1], logprobs=logprobs, **place)
        else:
            yield self._event(f"{stem}.done", text=block.text, logprobs=own, **place)
            yield self._event("content_part.done", part=self._part(block, done=True), **place)
