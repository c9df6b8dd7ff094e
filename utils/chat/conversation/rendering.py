"""Hands entries to a template in the form that it reads, and sees that it shows them all."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import msgspec

from mlx_driver.utils.chat.conversation.entries import IMAGE, Entry, EntryCall
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.chat.escape import Escaper
from mlx_driver.utils.chat.samples import THOUGHT
from mlx_driver.utils.chat.template import Turn, Variables
from mlx_driver.utils.chat.traits import DESCRIPTION, SAMPLE_TOOL, TemplateTraits, tag, tags_in
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Tool


class MalformedCall(DriverError):
    """A fault of the request's own, which no folding should hide."""


class Renderer:
    def __init__(self, traits: TemplateTraits, dialect: Dialect, escaper: Escaper) -> None:
        self.traits = traits
        self._dialect = dialect
        self._escaper = escaper
        # In harmony the words beside a call are reasoning, which a template may omit.
        self.may_omit_words = dialect.harmony
        self._knows_developer = traits.template.quotes("developer")

    def render(
        self, entries: list[Entry], tools: list[Tool], generation_prompt: bool, variables: Variables
    ) -> str:
        """DriverError if the template refuses the entries, or would drop one."""
        traits, turns = self.traits, list(map(self._turn, entries))
        apply = partial(
            traits.template.apply, generation_prompt=generation_prompt, arguments=variables
        )
        rendered = apply(turns, tools or traits.least_tools)
        # Render again with a tag for each text, as templates alter and repeat the real ones.
        numbers = count()
        tagged = [_tagged(turn, numbers, self.may_omit_words) for turn in turns]
        sample = apply([turn for turn, _ in tagged], [SAMPLE_TOOL] if tools else traits.least_tools)
        if tools and sample.count(DESCRIPTION) != traits.listing.count(DESCRIPTION):
            raise DriverError("the chat template would not list the tools once")
        shown = tags_in(sample)
        for entry, (turn, expected) in zip(entries, tagged, strict=True):
            if not shown.issuperset(expected):
                what = "a part of " if "tool_calls" in turn else ""
                raise DriverError(
                    f"the chat template would drop {what}messages[{entry.index}]"
                    f" (role {turn['role']})"
                )
        return rendered

    def calls_as_text(self, entry: Entry) -> Entry:
        """`entry` with its calls among its words, as the model would have written them."""
        if not entry.calls:
            return entry
        dialect, data = self._dialect, self._escaper.data
        calls = [
            (
                data(call.name),
                data(_mapping(call, entry) if dialect.syntax.forms else call.arguments),
            )
            for call in entry.calls
        ]
        entry = entry.framed("", "\n" * entry.speaks + dialect.syntax.write(calls))
        # The model goes on from its reasoning once it has the results, so that must not be lost.
        block = dialect.block if dialect.reasons and not dialect.harmony else None
        if block and entry.reasoning and THOUGHT not in dialect.samples.thoughtful:
            entry = entry.framed(f"{block.start}{entry.reasoning}{block.end}\n")
        return replace(entry, calls=())

    def _turn(self, entry: Entry) -> Turn:
        form, data = self.traits.calls if entry.calls else None, self._escaper.data
        if not form:
            entry = self.calls_as_text(entry)
        role = "system" if entry.role == "developer" and not self._knows_developer else entry.role
        turn = self.traits.turn(role, "") | {"content": self._content(entry, role)}
        if form:
            if not entry.text and IMAGE not in entry.parts:
                turn["content"] = self.traits.calling([])["content"]
            turn["tool_calls"] = [data(self._call(call, entry)) for call in entry.calls]
        if entry.reasoning is not None:
            turn |= self.traits.reasoning(entry.reasoning)
        labels = {"name": entry.name, "tool_call_id": entry.call_id}
        return turn | {key: data(text) for key, text in labels.items() if text is not None}

    def _content(self, entry: Entry, role: str) -> Any:
        image = IMAGE in entry.parts
        # Hosts switch between a string and a list of one text, which must not change the prompt.
        if (image or len(entry.parts) > 1) and self.traits.keeps_parts(role, image=image):
            return [
                {"type": "image"} if part is IMAGE else {"type": "text", "text": part}
                for part in entry.parts
            ]
        if image:
            raise DriverError(
                f"messages[{entry.index}]: the chat template has no place for an image in a"
                f" {role} message",
                "unsupported",
            )
        return self.traits.turn(role, entry.text)["content"]

    def _call(self, call: EntryCall, entry: Entry) -> dict[str, Any]:
        wanted = self.traits.calls and self.traits.calls.arguments
        arguments = _mapping(call, entry) if wanted == "mapping" else call.arguments
        if wanted == "string" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return written if call.id is None else written | {"id": call.id}


def _mapping(call: EntryCall, entry: Entry) -> dict[str, Any]:
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise MalformedCall(
            f"messages[{entry.index}]: tool call arguments must be a JSON object ({error})"
        ) from error


def _tagged(turn: Turn, numbers: Iterator[int], may_omit_words: bool) -> tuple[Turn, list[int]]:
    """`turn` with tags for its texts and its calls' names, and the tags that must be shown."""
    expected: list[int] = []

    def mark(text: str) -> str:
        if not text.strip():
            return text
        expected.append(next(numbers))
        return tag(expected[-1])

    def marked(call: dict[str, Any]) -> dict[str, Any]:
        name, written = call["function"]["name"], mark(call["function"]["name"])
        call = call | {"function": call["function"] | {"name": written}}
        named_by_id = call.get("id", "").startswith(f"functions.{name}:")
        return call | {"id": call["id"].replace(name, written)} if named_by_id else call

    content = turn["content"]
    if isinstance(content, list):
        content = [p | {"text": mark(p["text"])} if "text" in p else p for p in content]
    elif content:
        content = mark(content)
    changes = {"content": content}
    if "tool_calls" in turn:
        if may_omit_words:
            expected.clear()
        changes["tool_calls"] = list(map(marked, turn["tool_calls"]))
    return turn | changes, expected
