"""OpenAI's `/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mlx_driver.client import Result, events
from mlx_driver.client.results import StreamEvent
from mlx_driver.commands.serve.apis.base import PROMPTING, SAMPLING, picked, refuse_any, repeated
from mlx_driver.commands.serve.apis.blocks import Block, Blocks
from mlx_driver.commands.serve.apis.choices import Choices, token_logprobs
from mlx_driver.commands.serve.transport import Json

_PASSED = (
    *("messages", "tools", "response_format", "stop", "logprobs", "top_logprobs"),
    *SAMPLING,
    *PROMPTING,
)


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.call_id, "type": "function", "function": function}


class Chat(Choices):
    id_prefix, chunk_object, whole_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        refuse_any(body, ("audio", "web_search_options"), "this server has no such thing")
        refuse_any(body, ("functions", "function_call"), "use tools and tool_choice")
        request = {"method": "chat", **picked(body, _PASSED), "stream_tool_calls": self.streams}
        request["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens"))
        self.requests = repeated([request], body)
        self._blocks: dict[int, Blocks] = defaultdict(Blocks)

    def event(self, index: int, event: StreamEvent) -> Iterator[Json]:
        if index not in self._blocks:
            yield self.chunk(index, delta={"role": "assistant", "content": ""})
        blocks = self._blocks[index]
        if isinstance(event, events.Text):
            logprobs = event.logprobs and {"content": token_logprobs(event.logprobs)}
            yield self.chunk(index, delta={"content": event.text}, logprobs=logprobs)
        elif isinstance(event, events.Reasoning):
            yield self.chunk(index, delta={"reasoning_content": event.text})
        else:
            for step, block in blocks.feed(event):
                if step == "start":
                    call = _call(block, "")
                elif step == "piece":
                    call = {"function": {"arguments": block.pieces[-1]}}
                else:
                    continue
                yield self.chunk(index, delta={"tool_calls": [{"index": block.index, **call}]})

    def finish(self, index: int, result: Result[Any]) -> Iterator[Json]:
        yield self.chunk(index, result.finish_reason, delta={})

    def whole(self) -> Json:
        return self.response([self._choice(*each) for each in enumerate(self.results)])

    def _choice(self, index: int, result: Result[Any]) -> Json:
        calls = [_call(block, block.text) for block in self._blocks[index].all]
        message: Json = {"role": "assistant", "content": result.text or (None if calls else "")}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = None if result.logprobs is None else {"content": token_logprobs(result.logprobs)}
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": result.finish_reason,
        }
