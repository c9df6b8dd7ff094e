"""Checks of what an agent needs: calls, their results, and images."""

import json
from typing import Any

from mlx_driver.client import Result
from mlx_driver.client.messages import encode_image
from mlx_driver.commands.verify.agreement import compare
from mlx_driver.commands.verify.outcome import require
from mlx_driver.commands.verify.replies import PATIENCE, Reply
from mlx_driver.commands.verify.subject import Subject, turns

# Each is a value that some family's call syntax makes easy to read wrongly.
HARD_ARGUMENTS = {
    "code": '    if a < b:\n\tprint("it\'s \\\\ 雪")\n',
    "version": "1.10",
    "word": "null",
    "markup": "left </parameter> right",
    "count": 25,
    "flag": False,
    "nested": {"items": [1, "2", None]},
}
_CALL_TOKENS = 1000
_REASONING_TOKENS = 16
_RESULT = "It is 14 degrees, with sleet."


def _tool(name: str, properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": f"Use it to {name}.", "parameters": parameters}


def _forced_call(subject: Subject, question: str, tool: dict[str, Any]) -> Result[Any]:
    reply = subject.driver.model.chat(
        question,
        tools=[tool],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=_CALL_TOKENS,
        max_reasoning_tokens=_REASONING_TOKENS,
        timeout=PATIENCE,
    )
    names = [call.name for call in reply.tool_calls]
    require(names == [tool["name"]], f"a required call came back as {names or reply.text!r:.120}")
    return reply


def _with_result(question: str, reply: Result[Any]) -> list[dict[str, Any]]:
    call = reply.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": _RESULT}
    return [*turns(question), reply.message, result]


def tool_loop(subject: Subject) -> str:
    question, cities = "What is the weather in Oslo?", ["Oslo", "Lima"]
    tool, model = (
        _tool("forecast", {"city": {"type": "string", "enum": cities}}),
        subject.driver.model,
    )
    reply = _forced_call(subject, question, tool)
    arguments = reply.tool_calls[0].arguments
    require(arguments.get("city") in cities, f"the arguments are {arguments!r:.120}")
    history = _with_result(question, reply)
    before, after = (
        subject.decode(model.tokenize(messages, tools=[tool], timeout=PATIENCE))
        for messages in (history[:1], history)
    )
    require(_RESULT in after, "the next prompt lacks the tool's result")
    starts = {prompt.partition(question)[0] for prompt in (before, after)}
    require(len(starts) == 1, "a tool's result changes the start of the prompt")
    model.chat(history, tools=[tool], tool_choice="none", max_tokens=4, timeout=PATIENCE)
    return "a call, its result and an answer, on one growing prompt"


def hard_arguments(subject: Subject) -> str:
    properties: dict[str, Any] = {name: {"const": value} for name, value in HARD_ARGUMENTS.items()}
    for name, value in HARD_ARGUMENTS.items():
        if isinstance(value, str):
            properties[name]["type"] = "string"
    tool, question = _tool("record", properties), "Record these values."
    reply = _forced_call(subject, question, tool)
    arguments = reply.tool_calls[0].arguments
    for name, value in HARD_ARGUMENTS.items():
        # As JSON, because in Python False equals 0.
        wanted, got = json.dumps(value), json.dumps(arguments.get(name))
        require(got == wanted, f"{wanted} came back as {got:.120}")
    subject.driver.model.tokenize(_with_result(question, reply), tools=[tool], timeout=PATIENCE)
    return f"{len(arguments)} values come back exactly, and are taken as history"


def image(subject: Subject, tolerance: float) -> str:
    from PIL import Image

    def looking_at(colour: str | None) -> Reply:
        request = subject.endless("", 4, logprobs=5)
        parts = [{"type": "image"}] * bool(colour) + [{"type": "text", "text": "Name the colour."}]
        images = [encode_image(Image.new("RGB", (64, 64), colour))] if colour else []
        messages = [{"role": "user", "content": parts}]
        return subject.driver.reply(
            request | {"method": "chat", "messages": messages, "images": images}
        )

    blind, red, blue, again = map(looking_at, (None, "red", "blue", "red"))
    added = red.done.prompt_tokens - blind.done.prompt_tokens
    require(added > 0, "an image adds no tokens to the prompt")
    require(red.logprobs != blue.logprobs, "the model's output does not depend on the image")
    compare([red], [again], tolerance)
    return f"an image is {added} tokens, and the reply depends on its pixels"
