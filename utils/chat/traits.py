"""How a template wants its messages, learnt by trying it on small conversations."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from typing import Literal, NamedTuple

from mlx_driver.utils.chat.calls.syntax import Call
from mlx_driver.utils.chat.template import ChatTemplate, Turn
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Tool

_PRINTED_PART = re.compile(r"""['"]text['"]: ?['"]""")
_TAG = re.compile(r"QZ(\d{1,9})ZQ")


def tag(number: int) -> str:
    """Stands for a text, and comes through any filter that a template applies."""
    return f"QZ{number}ZQ"


def tags_in(rendered: str) -> set[int]:
    return set(map(int, _TAG.findall(rendered)))


def until_next_tag(text: str) -> str:
    return _TAG.split(text, maxsplit=1)[0]


def sample_id(number: int) -> str:
    """Mistral's templates insist on nine characters."""
    return f"zqid{number:05}"


def named_id(name: str, number: int) -> str:
    """The id of a call for Kimi's templates, which write it in place of the name."""
    return f"functions.{name}:{number}"


def sample_tool(name: str) -> Tool:
    """A tool with every field that a template may ask for."""
    properties = {"word": {"type": "string", "description": "The word."}}
    parameters = {"type": "object", "properties": properties, "required": ["word"]}
    function = {"name": name, "description": DESCRIPTION, "parameters": parameters}
    return {"type": "function", "function": function}


FUNCTION = "look_up"
DESCRIPTION = "Finds a word."
SAMPLE_TOOL = sample_tool(FUNCTION)


class CallForm(NamedTuple):
    arguments: Literal["mapping", "string", "either"]
    # The content of a message that holds calls alone.
    no_content: str | None
    named_by_id: bool = False


class TemplateTraits:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.takes = cache(self._takes)
        self.keeps_parts = cache(self._keeps_parts)

    def attempt(
        self, turns: list[Turn], tools: list[Tool] | None = None, generation_prompt: bool = False
    ) -> str:
        """What the template makes of `turns`; nothing if it refuses them."""
        try:
            return self.template.apply(turns, tools or self.least_tools, generation_prompt)
        except DriverError:
            return ""

    @cached_property
    def least_tools(self) -> list[Tool] | None:
        """None, as in transformers, unless the template is one for tool use and needs a list."""
        for tools, as_parts in product((None, list[Tool]()), (False, True)):
            with suppress(DriverError):
                self.template.apply([_turn("user", tag(0), as_parts=as_parts)], tools)
                return tools
        return None

    def turn(self, role: str, text: str) -> Turn:
        return self._turn(role, text, as_parts=self.needs_parts(role))

    def reasoning(self, text: str) -> Turn:
        """The fields under which the template may look for an assistant's reasoning."""
        names = ["reasoning_content", "thinking"]
        if "reasoning_content" not in self.template.source:
            names += ["reasoning", "thought", "tool_plan"]
        return dict.fromkeys(names, text)

    @cached_property
    def _no_reasoning(self) -> Turn:
        """Some templates refuse an assistant's turn that has no field for its reasoning."""
        question, answer = (_turn(role, "a", as_parts=False) for role in ("user", "assistant"))
        blank = self.reasoning("")
        needed = not self.attempt([question, answer]) and self.attempt([question, answer | blank])
        return blank if needed else {}

    def _turn(self, role: str, text: str, *, as_parts: bool) -> Turn:
        turn = _turn(role, text, as_parts=as_parts)
        return turn | self._no_reasoning if role == "assistant" else turn

    def calling(self, calls: Sequence[Call], form: CallForm | None = None) -> Turn:
        """An assistant's turn that holds only these calls."""
        form = form or self.calls or CallForm("mapping", "")
        written = [
            {
                "id": named_id(name, number) if form.named_by_id else sample_id(number),
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(arguments, ensure_ascii=False)
                    if form.arguments == "string"
                    else arguments,
                },
            }
            for number, (name, arguments) in enumerate(calls)
        ]
        turn = self.turn("assistant", "") | {"tool_calls": written}
        return turn if form.no_content == "" else turn | {"content": None}

    def around(self, turn: Turn) -> list[Turn]:
        """The shortest usual conversation that holds `turn`."""
        if turn["role"] == "user":
            return [turn]
        question = self.turn("user", tag(1))
        if turn["role"] in ("system", "developer"):
            return [turn, question]
        if turn["role"] == "assistant":
            return [question, turn]
        call = self.calling([(FUNCTION, {})]) if self.calls else self.turn("assistant", tag(2))
        return [question, call, turn | {"name": FUNCTION, "tool_call_id": sample_id(0)}]

    def _takes(self, role: str, *, parts: bool) -> bool:
        """Whether the template shows this role's text when given as a part, or as a string."""
        rendered = self.attempt(self.around(self._turn(role, tag(0), as_parts=parts)))
        return tag(0) in rendered and not _PRINTED_PART.search(rendered)

    def _keeps_parts(self, role: str, *, image: bool) -> bool:
        """Whether a second part, an image or more text, shows too."""
        one = self._turn(role, tag(0), as_parts=True)
        second = {"type": "image"} if image else {"type": "text", "text": tag(4)}
        rendered = self.attempt(self.around(one | {"content": [*one["content"], second]}))
        return self.takes(role, parts=True) and rendered not in ("", self.attempt(self.around(one)))

    def needs_parts(self, role: str) -> bool:
        return not self.takes(role, parts=False) and self.takes(role, parts=True)

    @cached_property
    def calls(self) -> CallForm | None:
        """None when the template has no place for tool calls."""
        mapping = {"word": tag(0)}
        question = self.turn("user", tag(1))
        for no_content, tools in product(("", None), (None, [SAMPLE_TOOL])):
            of_mapping, of_string = (
                self.attempt([question, self.calling([(FUNCTION, mapping)], form)], tools)
                for form in (CallForm("mapping", no_content), CallForm("string", no_content))
            )
            by_id = FUNCTION not in of_mapping + of_string
            if tag(0) in of_mapping and repr(mapping) not in of_mapping:
                return CallForm(
                    "either" if of_mapping == of_string else "mapping", no_content, by_id
                )
            if tag(0) in of_string:
                return CallForm("string", no_content, by_id)
        return None

    @cached_property
    def listing(self) -> str:
        """A prompt that lists a tool. Nothing if the template does not list them."""
        return self._listing("user") or self._listing("system", "user")

    @cached_property
    def lists_in_system(self) -> bool:
        """Whether the template lists tools only when there is a system message."""
        return bool(self.listing) and not self._listing("user")

    def _listing(self, *roles: str) -> str:
        turns = [self.turn(role, tag(0)) for role in roles]
        prompt = self.attempt(turns, [SAMPLE_TOOL], generation_prompt=True)
        return prompt if FUNCTION in prompt else ""

    @cached_property
    def takes_bare_tools(self) -> bool:
        return DESCRIPTION in self.attempt([self.turn("user", tag(0))], [SAMPLE_TOOL["function"]])


def _turn(role: str, text: str, *, as_parts: bool) -> Turn:
    return {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
