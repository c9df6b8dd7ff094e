"""`python -m benchmarks.tool_calls MODEL`: a loop of three dependent calls, and what holding a call
to its schema costs.

The free side gets the same prompt as text and no tools, so nothing constrains or parses its reply.
"""

import argparse
from itertools import product
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from benchmarks.peers.base import Failure
from benchmarks.results import Readings, reading
from benchmarks.texts import Texts
from mlx_driver import load
from mlx_driver.client.model import Model

_RESULTS = {
    "find_customer": '{"customer_id": "C-4417"}',
    "latest_order": '{"order_id": "O-90210"}',
    "order_status": '{"status": "delivered on 3 March"}',
}
_TASK = (
    "What is the delivery status of the latest order of ada@example.com? First call find_customer."
)
_PEOPLE = ("ada", "bob", "eve", "joe", "kim", "max")
_NOTES = (
    "The meeting on Friday has moved to ten.",
    "Thank you for the quarterly report.",
    "When will the new servers reach the office?",
    "Please send me the slides before lunch.",
    "Our train leaves from the second platform.",
)


def _tool(name: str, description: str, **parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


_SHOP = [
    _tool("find_customer", "Gives the id of the customer with this email.", email="The email"),
    _tool("latest_order", "Gives the id of a customer's latest order.", customer_id="Their id"),
    _tool("order_status", "Gives the delivery status of an order.", order_id="Its id"),
]
_TOOLS = [*_SHOP, _tool("send_email", "Sends an email.", to="The address", body="The text")]


def tool_loop(model: Model, thinking: bool, pause: float) -> None:
    """Prints each turn. Its new tokens are those past the last turn's prompt and reply."""
    messages: list[Any] = [{"role": "user", "content": _TASK}]
    effort, known = None if thinking else "none", 0
    print(f"thinking {'on' if thinking else 'off'}")
    for _ in range(2 * len(_RESULTS)):
        reply = model.chat(
            messages,
            tools=_SHOP,
            reasoning_effort=effort,
            temperature=0,
            max_tokens=500,
            parallel_tool_calls=False,
        )
        usage, calls = reply.usage, [(call.name, call.arguments) for call in reply.tool_calls]
        computed, new = usage.prompt_tokens - usage.cached_tokens, usage.prompt_tokens - known
        print(
            f"  computed {computed} of {usage.prompt_tokens}, {new} new: {calls or reply.text!r}",
            flush=True,
        )
        if not calls:
            return
        known = usage.prompt_tokens + usage.generation_tokens
        messages.append(reply.message)
        sleep(pause)
        for call in reply.tool_calls:
            text = _RESULTS[call.name]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})


def _asking(person: str, note: str) -> list[Any]:
    """With two examples before it, even a small model writes a valid call on its own."""
    messages: list[Any] = []
    for to, body in (("sue", "See you soon."), ("tom", "Lunch is at noon."), (person, note)):
        arguments = {"to": f"{to}@example.com", "body": body}
        call = {"function": {"name": "send_email", "arguments": arguments}}
        messages += [
            {"role": "user", "content": f"Email {to}@example.com: {body}"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "Sent."},
        ]
    return messages[:-2]


def speeds(name: str | Path, speculate: bool) -> dict[str, float]:
    """Tokens a second of whole replies to computed prompts, where both sides wrote the same call.

    Each side has its own driver, as one would draft a reply from the other's.
    """
    seconds, tokens = {"constrained": 0.0, "free": 0.0}, 0
    with load(name) as first, load(name) as second:
        sides = [("constrained", first, _TOOLS), ("free", second, [])]
        for person, note in product(_PEOPLE, _NOTES):
            asked = {"messages": _asking(person, note), "tools": _TOOLS, "reasoning_effort": "none"}
            prompt = first.request({"method": "render", **asked})["formatted_prompt"]
            taken, replies = {}, []
            sides.reverse()
            for side, model, tools in sides:
                model.complete(prompt, tools=tools, max_tokens=1, temperature=0)
                started = perf_counter()
                reply = model.complete(
                    prompt,
                    tools=tools,
                    temperature=0,
                    max_tokens=80,
                    speculate=speculate,
                    verbatim=True,
                )
                taken[side] = perf_counter() - started
                replies.append(reply)
            called = any(reply.finish_reason == "tool_calls" for reply in replies)
            if called and replies[0].text == replies[1].text:
                tokens += replies[0].usage.generation_tokens
                seconds = {side: total + taken[side] for side, total in seconds.items()}
    if not tokens:
        raise Failure("the model never wrote the same call on both sides")
    return {side: tokens / total for side, total in seconds.items()}


def constrained_calls(folder: Path, texts: Texts) -> dict[str, Readings]:
    found = {"speculating": speeds(folder, True), "token by token": speeds(folder, False)}
    return {
        peer: {name: reading(sides[side], "tok/s") for name, sides in found.items()}
        for peer, side in (("driver", "constrained"), ("free", "free"))
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tool_calls", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", choices=("loop", "speed"))
    parser.add_argument("--pause", type=float, default=0, help="the seconds that a tool takes")
    arguments = parser.parse_args()
    if arguments.only != "speed":
        with load(arguments.model) as model:
            for thinking in (False, True):
                tool_loop(model, thinking, arguments.pause)
    for speculate in (False, True) if arguments.only != "loop" else ():
        rates = speeds(arguments.model, speculate).items()
        sides = ", ".join(f"{side} {rate:.1f}" for side, rate in rates)
        print(f"tok/s with speculation {'on' if speculate else 'off'}: {sides}", flush=True)


if __name__ == "__main__":
    main()
