"""A request's messages as entries: escaped by their own roles, and ready to be rearranged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from mlx_driver.utils.chat.escape import Escaper
from mlx_driver.utils.protocol.requests import ImagePart, Message, TextPart, ToolResultPart

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
IMAGE = None


class EntryCall(NamedTuple):
    """As the host sent it. Its strings are escaped when it is written."""

    name: str
    arguments: str | dict[str, Any]
    id: str | None


@dataclass(frozen=True)
class Entry:
    role: str
    # Texts, and IMAGE for each image.
    parts: tuple[str | None, ...] = ()
    reasoning: str | None = None
    calls: tuple[EntryCall, ...] = ()
    name: str | None = None
    call_id: str | None = None
    # Of the message that it came from.
    index: int = 0

    @property
    def text(self) -> str:
        return "".join(filter(None, self.parts))

    @property
    def speaks(self) -> bool:
        return IMAGE in self.parts or bool(self.text.strip())

    def framed(self, before: str, after: str = "") -> "Entry":
        return replace(self, parts=_joined(_joined((before,), self.parts), (after,)))

    def followed_by(self, other: "Entry") -> "Entry":
        """One entry that says what both say, in this one's role."""
        first = self.framed("", "\n\n") if self.speaks and other.speaks else self
        thoughts = [text for text in (self.reasoning, other.reasoning) if text]
        return replace(
            self,
            parts=_joined(first.parts, other.parts),
            reasoning="\n\n".join(thoughts) or None,
            calls=self.calls + other.calls,
        )


def _joined(
    first: tuple[str | None, ...], second: tuple[str | None, ...]
) -> tuple[str | None, ...]:
    """Templates may trim each part or put a separator between two, so texts meet in one."""
    if first and second and first[-1] is not IMAGE and second[0] is not IMAGE:
        return (*first[:-1], f"{first[-1]}{second[0]}", *second[1:])
    return tuple(part for part in (*first, *second) if part != "")


def parts_of(message: Message | ToolResultPart) -> Iterator[TextPart | ImagePart]:
    if isinstance(message.content, str):
        yield TextPart(message.content)
        return
    for part in message.content or ():
        yield from parts_of(part) if isinstance(part, ToolResultPart) else [part]


def entries_of(messages: list[Message], escaper: Escaper) -> list[Entry]:
    entries = []
    for index, given in enumerate(messages):
        for message in _with_results_apart(given):
            models_side = message.role in (*SYSTEM_ROLES, "assistant")
            parts = tuple(
                escaper.text(p.text, models_side=models_side) if isinstance(p, TextPart) else IMAGE
                for p in parts_of(message)
            )
            reasoning = message.reasoning_content
            if reasoning is not None:
                reasoning = escaper.text(reasoning, models_side=models_side)
            calls = tuple(
                EntryCall(call.function.name, call.function.arguments or {}, call.id)
                for call in message.tool_calls or ()
            )
            labels = (message.name, message.tool_call_id)
            entries.append(Entry(message.role, parts, reasoning, calls, *labels, index))
    return entries


def _with_results_apart(message: Message) -> Iterator[Message]:
    parts = message.content if isinstance(message.content, list) else []
    if not any(isinstance(part, ToolResultPart) for part in parts):
        yield message
        return
    for are_results, run in groupby(parts, lambda part: isinstance(part, ToolResultPart)):
        if not are_results:
            yield Message(message.role, list(run))
            continue
        for result in run:
            assert isinstance(result, ToolResultPart)
            flag = [TextPart("Error: ")] if result.is_error else []
            yield Message("tool", [*flag, *parts_of(result)], tool_call_id=result.tool_use_id)
