"""`python -m benchmarks.tool_calls MODEL`: a loop of three dependent calls, and what holding a call
to its schema costs.

The free side gets the same prompt as text and no tools, so nothing constrains or parses its reply.
"""

import argparse
import statistics
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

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
_LETTERS = (
    "Email ada@example.com that the meeting on Friday has moved to ten, in the small room.",
    "Send bob@example.com an email of two sentences that thanks him for the quarterly report.",
    "Write to eve@example.com and ask when the new servers will be delivered to the Oslo office.",
)
_ROUNDS = 7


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


def speeds(model: Model, speculate: bool) -> dict[str, float]:
    """The median tokens a second of whole replies to cached prompts, the two sides in turn."""
    prompts = []
    for letter in _LETTERS:
        asked = {"messages": [{"role": "user", "content": letter}], "tools": _TOOLS}
        rendered = model.request({"method": "render", **asked, "reasoning_effort": "none"})
        prompts.append(rendered["formatted_prompt"])
    features = model.capabilities()["features"]["chat_template"].get("tool_call_format", {})
    primer = features.get("call_start", "<tool_call>")
    rates: dict[str, list[float]] = {"constrained": [], "free": []}
    for _ in range(_ROUNDS + 1):
        for side, tools in (("constrained", _TOOLS), ("free", [])):
            started, tokens = perf_counter(), 0
            for prompt in prompts:
                reply = model.complete(
                    prompt + primer,
                    primer=primer,
                    tools=tools,
                    temperature=0,
                    max_tokens=40,
                    speculate=speculate,
                )
                tokens += reply.usage.generation_tokens
            rates[side].append(tokens / (perf_counter() - started))
    # The first round computes the prompts, and compiles the grammar.
    return {side: statistics.median(found[1:]) for side, found in rates.items()}


def constrained_calls(folder: Path, texts: Texts) -> dict[str, Readings]:
    with load(folder) as model:
        found = {"speculating": speeds(model, True), "token by token": speeds(model, False)}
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
    with load(arguments.model) as model:
        for thinking in (False, True) if arguments.only != "speed" else ():
            tool_loop(model, thinking, arguments.pause)
        for speculate in (False, True) if arguments.only != "loop" else ():
            sides = ", ".join(
                f"{side} {rate:.1f}" for side, rate in speeds(model, speculate).items()
            )
            print(f"tok/s with speculation {'on' if speculate else 'off'}: {sides}")


if __name__ == "__main__":
    main()
