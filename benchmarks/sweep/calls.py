"""Seeded calls with hard arguments, and the checks that a template's syntax must pass with them."""

import json
import random
from collections.abc import Iterator
from typing import Any

import msgspec

from benchmarks.sweep.subject import Subject, parts_of
from mlx_driver.utils.chat.call_learning import written_calls
from mlx_driver.utils.chat.calls.pattern import NAME, pieces
from mlx_driver.utils.chat.calls.syntax import Call
from mlx_driver.utils.protocol.events import ToolCall, ToolCallDelta

_NAMES = ("f", "get", "get_weather", "fs.read-file", "mcp__git__log", "検索")
_KEYS = ("a", "ab", "path", "new-text", "größe", "name", "type", "arguments")
_FRAGMENTS = (
    *("  ", "\n", "\t", "\r\n", "a", "it's a", " b", "1.10", "25", "null", "false", "None", '"x"'),
    *("\\", "\\n", "C:\\new", "{", "}", "[1]", "a: b", "x=1", "<b>", "&amp;", "é😀", "日本"),
    *("left </parameter> right", "</function> x"),
)
_NUMBERS = (0, -7, 25, 2**63 + 1, 10**30, 1.5, -0.001, 1e-07, 1e22, 0.1 + 0.2)
_TEXT = {"type": "string"}


def _string(rng: random.Random) -> str:
    return "".join(rng.choices(_FRAGMENTS, k=rng.randrange(4)))


def _value(rng: random.Random, depth: int) -> tuple[Any, dict[str, Any]]:
    """A value, and a schema for it of a kind that zod or pydantic emits."""
    match rng.randrange(9 if depth else 7):
        case 0 | 1:
            return _string(rng), _TEXT
        case 2:
            return rng.choice(["1.10", "25", "[]", "", " null"]), {"type": ["string", "null"]}
        case 3:
            number = rng.choice(_NUMBERS)
            kind = "integer" if isinstance(number, int) else "number"
            return number, {"anyOf": [{"type": kind}, {"type": "null"}]}
        case 4:
            return rng.choice([True, False]), {"$ref": "#/$defs/flag"}
        case 5:
            return None, {"type": ["integer", "null"]}
        case 6:
            return rng.choice(["12", "true", "a b"]), _TEXT | {"enum": ["12", "true", "a b"]}
        case 7:
            items = [_value(rng, depth - 1) for _ in range(rng.randrange(3))]
            rule = {"anyOf": [schema for _, schema in items] or [_TEXT]}
            return [value for value, _ in items], {"type": "array", "items": rule}
    return _object(rng, depth - 1)


def _object(rng: random.Random, depth: int) -> tuple[dict[str, Any], dict[str, Any]]:
    members = {key: _value(rng, depth) for key in rng.sample(_KEYS, rng.randrange(5))}
    # The value has only some of the properties, and in another order.
    given = rng.sample(list(members), rng.randint(len(members) // 2, len(members)))
    properties = {key: schema for key, (_, schema) in members.items()}
    schema = {"type": "object", "properties": properties, "required": given[:1]}
    return {key: members[key][0] for key in given}, schema


def random_calls(seed: int, most: int, depth: int) -> tuple[list[Call], list[dict[str, Any]]]:
    rng = random.Random(seed)
    calls, tools = [], []
    for name in rng.sample(_NAMES, 3):
        arguments, schema = _object(rng, depth)
        calls.append((name, arguments))
        tools.append(
            {"name": name, "parameters": schema | {"$defs": {"flag": {"type": "boolean"}}}}
        )
    return calls[: rng.randint(1, most)], tools


def as_written(subject: Subject, calls: list[Call]) -> str:
    """The calls as the template writes them, or as the prompt teaches them if it writes none."""
    dialect = subject.dialect
    if not (dialect.knows_syntax and dialect.samples.traits.calls):
        return dialect.syntax.write(calls)
    text = written_calls(dialect.samples, dialect.block.end if dialect.block else "", calls)
    # What follows the last call ends the turn.
    syntax, text = dialect.syntax, dialect.samples.before_eos(text)
    closer = pieces(syntax.end.strip() or syntax.tail.strip() or "}")[-1]
    return text[: text.rindex(closer) + len(closer)] if closer in text else text


def round_trip_faults(subject: Subject, seeds: range, depth: int = 2) -> Iterator[str]:
    """Each call must be allowed under `auto`, and come back exactly, also when it is streamed."""
    most = 1 if subject.dialect.syntax.between is None else 3
    for seed in seeds:
        calls, tools = random_calls(seed, most, depth)
        text, plan = as_written(subject, calls), subject.plan(tools, stream_tool_calls=True)
        parts = parts_of(plan, text if seed % 2 else [text])
        read = [part for part in parts if isinstance(part, ToolCall)]
        streamed = [
            "".join(
                p.arguments
                for p in parts
                if isinstance(p, ToolCallDelta) and p.call_id == call.call_id
            )
            for call in read
        ]
        wire = [(call.name, json.loads(msgspec.json.encode(call.arguments))) for call in read]
        if _exactly(wire) != _exactly(calls):
            yield f"{text!r} was read as {wire}"
        elif _exactly(list(map(json.loads, streamed))) != _exactly([each for _, each in calls]):
            yield f"{text!r} was streamed as {streamed}"
        elif not subject.allows(plan.constraint, text):
            yield f"{text!r} is not allowed"


_SHORT = _TEXT | {"maxLength": 6}
_TOOLS = [
    {
        "name": "edit",
        "parameters": {
            "type": "object",
            "required": ["path", "lines"],
            "properties": {
                "path": _TEXT | {"pattern": "^/[a-z]{1,4}$"},
                "lines": {
                    "type": "array",
                    "maxItems": 2,
                    "items": {"properties": {"s": _SHORT}, "type": "object"},
                },
                "note": {"anyOf": [_SHORT, {"type": "null"}]},
                "count": {"type": "integer", "minimum": 1, "maximum": 9},
                "mode": {"enum": ["1", 2, True]},
            },
        },
    },
    {"name": "ping"},
]


def validity_faults(subject: Subject, seeds: range) -> Iterator[str]:
    """Whatever a model does once it has opened a call, or must make one, it makes a valid call."""
    opened = subject.dialect.syntax.triggers[0].pattern.replace(NAME, "edit")
    for seed in seeds:
        primer = opened * (seed % 2)
        choice = "auto" if primer else "required"
        plan = subject.plan(_TOOLS, primer=primer, tool_choice=choice, max_reasoning_tokens=0)
        text = primer + subject.decode(subject.walk(plan.constraint, seed, 20_000) or [])
        # The parser gives a call only if its arguments validate.
        if not any(isinstance(part, ToolCall) for part in parts_of(plan, [text])):
            yield f"{text!r} holds no call"


def _exactly(value: Any) -> str:
    """Tells 1 from 1.0 and from true, as == does not."""
    return json.dumps(value, sort_keys=True)
