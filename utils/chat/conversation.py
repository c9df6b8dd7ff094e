"""A request's messages and tools, escaped and put in the form that one template wants."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from mlx_driver.utils.chat.dialect import JSON_TOOLS
from mlx_driver.utils.chat.escape import Escaper
from mlx_driver.utils.chat.template import Turn, Variables
from mlx_driver.utils.chat.traits import TemplateTraits, tag, tags_in
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import (
    FunctionCall,
    ImagePart,
    Message,
    TextPart,
    Tool,
    ToolResultPart,
)

_MODELS_SIDE = ("system", "developer", "assistant")


def parts_of(message: Message | ToolResultPart) -> list[TextPart | ImagePart]:
    given = [TextPart(message.content)] if isinstance(message.content, str) else message.content
    return [
        p
        for one in given or []
        for p in (parts_of(one) if isinstance(one, ToolResultPart) else [one])
    ]


class Conversation:
    def __init__(
        self,
        traits: TemplateTraits,
        escaper: Escaper,
        messages: list[Message],
        tools: list[Tool],
        arguments: Variables,
    ) -> None:
        self._traits = traits
        self._escaper = escaper
        self._template = traits.template
        self._knows_developer = self._template.quotes("developer")
        self._turns = [self._turn(message, f"messages[{n}]") for n, message in enumerate(messages)]
        self._tools = escaper.data([self._tool(tool) for tool in tools])
        self._arguments = {k: escaper.data(v, names=False) for k, v in arguments.items()}

    def render(self, generation_prompt: bool) -> str:
        return self._render(self._turns, generation_prompt)

    def render_up_to_reply(self) -> str:
        """The prompt up to where the assistant's text starts, which can lie past the generation
        prompt: after a space, a channel's name or an empty block of reasoning."""
        reply = self._traits.turn("assistant", tag(0))
        try:
            head, found, _ = self._render([*self._turns, reply], False).rpartition(tag(0))
        except DriverError:
            return self.render(True)
        return head if found else self.render(True)

    def _render(self, turns: list[Turn], generation_prompt: bool) -> str:
        rendered = self._template.apply(turns, self._tools, generation_prompt, self._arguments)
        self._refuse_dropped(turns, generation_prompt)
        return rendered

    def _refuse_dropped(self, turns: list[Turn], generation_prompt: bool) -> None:
        """Render again with a tag for each text, as templates alter and repeat the real ones."""
        numbers = count()
        tagged = [_tagged(turn, numbers) for turn in turns]
        shown = tags_in(
            self._template.apply(
                [turn for turn, _ in tagged], self._tools[:1], generation_prompt, self._arguments
            )
        )
        for n, (turn, expected) in enumerate(tagged):
            if not shown.issuperset(expected):
                what = "a tool call of " if "tool_calls" in turn else ""
                raise DriverError(
                    f"the chat template would drop {what}messages[{n}] (role {turn['role']})"
                )

    def _tool(self, tool: Tool) -> Tool:
        if "function" in tool or "name" not in tool or self._traits.takes_bare_tools:
            return tool
        return {"type": "function", "function": tool}

    def _turn(self, message: Message, where: str) -> Turn:
        role = message.role
        if role == "developer" and not self._knows_developer:
            role = "system"
        turn: Turn = {"role": role, "content": self._content(message, role, where)}
        if message.tool_calls and (form := self._traits.calls):
            if not turn["content"]:
                turn["content"] = form.no_content
            turn["tool_calls"] = [
                self._escaper.data(
                    {"type": call.type, "function": self._function(call.function, where)}
                    | ({} if call.id is None else {"id": call.id})
                )
                for call in message.tool_calls
            ]
        if message.reasoning_content is not None:
            names = ["reasoning_content", "thinking"]
            if "reasoning_content" not in self._template.source:
                names += ["reasoning", "thought"]
            reasoning = self._escaper.text(
                message.reasoning_content, models_side=role in _MODELS_SIDE
            )
            turn |= dict.fromkeys(names, reasoning)
        labels = {"name": message.name, "tool_call_id": message.tool_call_id}
        return turn | {k: self._escaper.data(v) for k, v in labels.items() if v is not None}

    def _content(self, message: Message, role: str, where: str) -> str | list[dict[str, str]]:
        parts = [
            {"type": "text", "text": self._escaper.text(p.text, models_side=role in _MODELS_SIDE)}
            if isinstance(p, TextPart)
            else {"type": "image"}
            for p in parts_of(message)
        ]
        if message.tool_calls and not self._traits.calls:
            # In the syntax that such a model is told to use, and that its replies are parsed in.
            calls = (self._escaper.data(_call_as_text(c.function)) for c in message.tool_calls)
            lines = [f"{JSON_TOOLS.start}\n{call}\n{JSON_TOOLS.end}" for call in calls]
            text = "\n".join(["", *lines] if message.content else lines)
            parts.append({"type": "text", "text": text})
        image = any(part["type"] == "image" for part in parts)
        listed = bool(parts) and isinstance(message.content, list)
        if listed and self._traits.keeps_parts(role, image=image):
            return parts
        if image:
            raise DriverError(
                f"{where}: the chat template has no place for an image in a {role} message",
                "unsupported",
            )
        content: str | list[dict[str, str]] = self._traits.turn(
            role, "".join(part["text"] for part in parts)
        )["content"]
        return content

    def _function(self, call: FunctionCall, where: str) -> dict[str, Any]:
        wanted = self._traits.calls and self._traits.calls.arguments
        arguments = call.arguments or {}
        if wanted == "string":
            arguments = _as_json(arguments)
        elif wanted == "mapping" and isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                raise DriverError(
                    f"{where}: tool call arguments must be a JSON object ({error})"
                ) from error
        return {"name": call.name, "arguments": arguments}


def _as_json(arguments: str | dict[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _call_as_text(call: FunctionCall) -> str:
    name = json.dumps(call.name, ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {_as_json(call.arguments or {})}}}'


def _tagged(turn: Turn, numbers: Iterator[int]) -> tuple[Turn, list[int]]:
    """`turn` with tags for its texts and function names, and the tags that must be shown."""
    expected: list[int] = []

    def mark(text: str) -> str:
        if not text.strip():
            return text
        expected.append(next(numbers))
        return tag(expected[-1])

    content = turn["content"]
    if isinstance(content, list):
        content = [p | {"text": mark(p["text"])} if "text" in p else p for p in content]
    elif content:
        content = mark(content)
    changes = {"content": content}
    if "tool_calls" in turn:
        # Templates treat the words beside a call as reasoning, which they are free to omit.
        expected.clear()
        changes["tool_calls"] = [
            call | {"function": call["function"] | {"name": mark(call["function"]["name"])}}
            for call in turn["tool_calls"]
        ]
    return turn | changes, expected
