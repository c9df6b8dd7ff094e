"""The rules of the tool loop, without its waiting, so that both forms of the client share them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mlx_driver.client.errors import DriverError
from mlx_driver.client.messages import Conversation, history
from mlx_driver.client.requests import plain
from mlx_driver.client.results import Result, ToolCall, ToolRun
from mlx_driver.client.tools import as_tool

MAX_STEPS = 10
_FIRST_STEP_ONLY = ("tool_choice", "primer")


class ToolLoop:
    def __init__(
        self, conversation: Conversation, max_steps: int, given: Mapping[str, Any]
    ) -> None:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise DriverError("max_steps: expected an integer of at least 1")
        self._options = dict(given)
        self._max_steps = max_steps
        self.messages = history(conversation, self._options.pop("images", None))
        self.tools = [as_tool(tool) for tool in self._options.pop("tools", None) or ()]
        self._steps: list[Result[Any]] = []
        self._unanswered: list[ToolCall] = []

    def options(self) -> Any:
        """For the next reply. The last one allowed cannot call, so the loop ends in an answer."""
        options = self._options | {"tools": self.tools}
        if self._steps:
            options = {key: each for key, each in options.items() if key not in _FIRST_STEP_ONLY}
        if len(self._steps) + 1 == self._max_steps:
            options["tool_choice"] = "none"
        return options

    def take(self, reply: Result[Any]) -> list[ToolCall]:
        """Add a reply to the history, and return its calls. The loop ends when it has none."""
        self._steps.append(reply)
        self.messages.append(reply.message)
        self._unanswered = list(reply.tool_calls)
        return reply.tool_calls

    def bind(self, call: ToolCall) -> Callable[[], Any]:
        for tool in self.tools:
            if tool.name == call.name:
                return tool.bind(call.arguments)
        raise LookupError(f"there is no tool named {call.name}")

    def answer(self, value: object) -> None:
        """Give the oldest unanswered call its result."""
        if not isinstance(value, str):
            try:
                value = json.dumps(value, ensure_ascii=False, default=plain)
            except (TypeError, ValueError) as error:
                value = f"Error: the result cannot be written as JSON: {error}"
        call = self._unanswered.pop(0)
        self.messages.append(
            {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": value}
        )

    def refuse(self, error: Exception) -> None:
        """The model reads a tool's failure, and may try again."""
        self.answer(f"Error: {str(error) or type(error).__name__}")

    @contextmanager
    def keeping_history(self) -> Iterator[None]:
        """Tools have had their effects, so a failure must not lose the record of them."""
        try:
            yield
        except DriverError as error:
            while self._unanswered:
                self.refuse(error)
            error.messages = self.messages
            raise

    def finish(self) -> ToolRun[Any]:
        return ToolRun(**vars(self._steps[-1]), messages=self.messages, steps=self._steps)
