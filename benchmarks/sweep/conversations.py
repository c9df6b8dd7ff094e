"""Conversations that hosts really send, and the checks that their prompts must pass."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from benchmarks.sweep.subject import Subject
from mlx_driver.utils.chat.traits import DESCRIPTION
from mlx_driver.utils.errors import DriverError

# A letter for each message. S, D, U and A: system, developer, user and assistant. C: a call, W: one
# with words and reasoning, P: two calls. T and F: a result, in the roles tool and function. R: an
# assistant that was cut short as it thought.
SHAPES = (
    *("SU", "SSU", "DU", "SDU", "S", "UU", "UAAU", "AU", "SAU", "URU"),
    *("US", "UASU", "UADU", "SUAUS"),
    *("UCT", "SUCT", "SUCTAU", "SUCTCT", "SUWT", "UWTAU", "SUPTT", "UPTTAU", "UCF"),
    *("UCTU", "UCTS", "UCU", "UCA", "UACTAU", "UAT"),
)
_ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool", "F": "function"}
# The second has none of the optional fields.
TOOLS = [
    {
        "name": "search_files",
        "description": "Finds files by name.",
        "inputSchema": {"type": "object", "properties": {"query": {"type": "string"}}},
    },
    {"type": "function", "function": {"name": "tell_time"}},
]
_WORD = re.compile(r"word\d+x")


def conversation(shape: str) -> list[dict[str, Any]]:
    """Messages of this shape. Each text that the model must see is a word of its own."""
    words, ids = (f"word{n}x" for n in count()), (f"call_{n}" for n in count())
    messages: list[dict[str, Any]] = []
    open_calls: list[str] = []
    for letter in shape:
        message: dict[str, Any] = {"role": _ROLES.get(letter, "assistant")}
        if letter not in "CPR":
            message["content"] = next(words)
        if letter in "WR":
            message["reasoning_content"] = "Hm."
        if letter in "CWP":
            open_calls = [next(ids) for _ in range(1 + (letter == "P"))]
            message["tool_calls"] = [
                {
                    "id": each,
                    "name": "search_files",
                    "arguments": json.dumps({"query": next(words)}),
                }
                for each in open_calls
            ]
        elif letter in "TF" and open_calls:
            message["tool_call_id"] = open_calls.pop(0)
        messages.append(message)
    return messages


def conversation_faults(subject: Subject) -> Iterator[str]:
    """Each must render with every word once or more, and with each tool listed once."""
    # One template's own listing gives each description twice.
    listed = subject.prompter.traits.listing.count(DESCRIPTION) or 1
    for shape in SHAPES:
        messages = conversation(shape)
        for tools in ([], TOOLS):
            try:
                prompt = subject.render(messages, tools=tools)
            except DriverError as error:
                yield f"{shape}: {error}"
                continue
            wanted = set(_WORD.findall(json.dumps(messages)))
            if shape == "UWTAU" and subject.dialect.harmony:
                wanted.remove("word1x")  # Its template takes these words for past reasoning.
            if lost := wanted - set(_WORD.findall(prompt)):
                yield f"{shape}: {', '.join(sorted(lost))} is missing from {prompt!r}"
            if tools and prompt.count("Finds files by name.") != listed:
                yield f"{shape}: the tools are not listed once in {prompt!r}"
            if tools and prompt != subject.render(messages, tools=tools, tool_choice="none"):
                yield f"{shape}: tool_choice changes the prompt"


def keeps_prefix(subject: Subject) -> bool:
    """Whether each step of a tool loop extends the last one's prompt, up to its last message."""
    messages = conversation("SUCTCTWTCT")
    prompts = [subject.render(messages[:size], tools=TOOLS) for size in range(2, 11, 2)]
    ends = [list(_WORD.finditer(prompt))[-1].end() for prompt in prompts]
    return all(
        prompts[-1].startswith(prompt[:end]) for prompt, end in zip(prompts, ends, strict=True)
    )
