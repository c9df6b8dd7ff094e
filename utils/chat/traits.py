"""How a template wants its messages, learnt by trying it on small conversations."""

import json
import re
from functools import cache, cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from mlx_driver.utils.chat.template import ChatTemplate, Turn
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Tool

# Mistral's templates insist on nine characters.
_CALL_ID = "a1b2c3d4e"
_PRINTED_PART = re.compile(r"""['"]text['"]: ?['"]""")
_TAG = re.compile(r"QZ(\d{1,9})ZQ")


def tag(number: int) -> str:
    """Stands for a text, and comes through any filter that a template applies."""
    return f"QZ{number}ZQ"


def tags_in(rendered: str) -> set[int]:
    return set(map(int, _TAG.findall(rendered)))


def until_next_tag(text: str) -> str:
    return _TAG.split(text, maxsplit=1)[0]


_FUNCTION = "look_up"
_DESCRIPTION = "Finds a word."
_PROPERTIES = {"word": {"type": "string", "description": "The word."}}
_BARE_TOOL: Tool = {
    "name": _FUNCTION,
    "description": _DESCRIPTION,
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["word"]},
}
SAMPLE_TOOL: Tool = {"type": "function", "function": _BARE_TOOL}


class CallForm(NamedTuple):
    arguments: Literal["mapping", "string", "either"]
    # The content of a message that holds calls alone.
    no_content: str | None


class TemplateTraits:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.takes = cache(self._takes)
        self.keeps_parts = cache(self._keeps_parts)

    def attempt(self, turns: list[Turn], tools: list[Tool] | None = None) -> str:
        """What the template makes of `turns`; nothing if it refuses them."""
        try:
            return self.template.apply(turns, tools)
        except DriverError:
            return ""

    def turn(self, role: str, text: str) -> Turn:
        return _turn(role, text, as_parts=self.needs_parts(role))

    def around(self, turn: Turn) -> list[Turn]:
        """The shortest usual conversation that holds `turn`."""
        if turn["role"] == "user":
            return [turn]
        question = self.turn("user", tag(1))
        if turn["role"] in ("system", "developer"):
            return [turn, question]
        if turn["role"] == "assistant":
            return [question, turn]
        result = turn | {"name": _FUNCTION, "tool_call_id": _CALL_ID}
        if self.calls is None:
            return [question, self.turn("assistant", tag(2)), result]
        arguments = "{}" if self.calls.arguments == "string" else {}
        return [question, self._call(arguments, self.calls.no_content), result]

    def _takes(self, role: str, *, parts: bool) -> bool:
        """Whether the template shows this role's text when given as a part, or as a string."""
        rendered = self.attempt(self.around(_turn(role, tag(0), as_parts=parts)))
        return tag(0) in rendered and not _PRINTED_PART.search(rendered)

    def _keeps_parts(self, role: str, *, image: bool) -> bool:
        """Whether a second part, an image or more text, shows too."""
        one = _turn(role, tag(0), as_parts=True)
        second = {"type": "image"} if image else {"type": "text", "text": tag(4)}
        rendered = self.attempt(self.around(one | {"content": [*one["content"], second]}))
        return self.takes(role, parts=True) and rendered not in ("", self.attempt(self.around(one)))

    def needs_parts(self, role: str) -> bool:
        return not self.takes(role, parts=False) and self.takes(role, parts=True)

    @cached_property
    def calls(self) -> CallForm | None:
        """None when the template has no place for tool calls."""
        mapping = {"word": tag(0)}
        string = json.dumps(mapping)
        question = self.turn("user", tag(1))
        for no_content, tools in product(("", None), (None, [SAMPLE_TOOL])):
            of_mapping, of_string = (
                self.attempt([question, self._call(arguments, no_content)], tools)
                for arguments in (mapping, string)
            )
            if tag(0) in of_mapping and repr(mapping) not in of_mapping:
                return CallForm("either" if of_mapping == of_string else "mapping", no_content)
            if tag(0) in of_string:
                return CallForm("string", no_content)
        return None

    @cached_property
    def takes_bare_tools(self) -> bool:
        return _DESCRIPTION in self.attempt([self.turn("user", tag(0))], [_BARE_TOOL])

    def _call(self, arguments: Any, no_content: str | None) -> Turn:
        function = {"name": _FUNCTION, "arguments": arguments}
        turn = self.turn("assistant", "") if no_content == "" else {"content": None}
        calls = [{"id": _CALL_ID, "type": "function", "function": function}]
        return turn | {"role": "assistant", "tool_calls": calls}


def _turn(role: str, text: str, *, as_parts: bool) -> Turn:
    return {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
