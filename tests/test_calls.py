"""Calls in each syntax: learned from the template, held to their schema, and read back exactly."""

import jsonschema
import numpy as np
import pytest

from benchmarks.sweep.calls import round_trip_faults, validity_faults
from benchmarks.sweep.templates import row
from tests.dialects import (
    ARGUMENTS,
    CALL,
    CALLS,
    EOS_IDS,
    NO_TOOLS,
    TEMPLATES,
    WEATHER,
    json_format,
    model,
    parse,
    subject,
    template,
)
from tests.schemas import RANDOM, Owner, record

CALLED = ("weather", ARGUMENTS)
every_family = pytest.mark.parametrize("family", [*CALLS, None])


def tool(schema, **definitions):
    return [{"name": "weather", "parameters": record({"city": schema, "days": {}}) | definitions}]


@every_family
@pytest.mark.parametrize("tokens", [True, False])
def test_what_the_template_writes_is_allowed_and_read_back_exactly(family, tokens):
    assert model(family).dialect.knows_syntax == (family is not None)
    assert list(round_trip_faults(model(family, tokens), range(16))) == []


@every_family
@pytest.mark.parametrize("tokens", [True, False])
def test_whatever_the_model_does_in_a_call_the_call_is_valid(family, tokens):
    assert list(validity_faults(model(family, tokens), range(4))) == []


@pytest.mark.parametrize(
    ("family", "schema", "written", "value"),
    [
        ("xml lines", {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "25", 25),
        ("xml lines", {"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "false", False),
        ("xml lines", {"$ref": "#/$defs/flag"}, "False", False),
        ("xml lines", {"type": ["string", "null"]}, "1.10", "1.10"),
        ("xml lines", {"type": ["string", "null"]}, "null", None),
        ("xml lines", {"type": "string"}, "null", "null"),
        ("xml lines", {"type": "string"}, '"Oslo"', '"Oslo"'),
        ("xml lines", {"type": "string"}, "left </parameter> right", "left </parameter> right"),
        ("xml lines", {"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ("xml lines", {"type": "string", "maxLength": 32767}, "a", "a"),
        ("xml lines", {"type": "string", "format": "date"}, "2024-02-29", "2024-02-29"),
        ("xml lines", {"anyOf": [{"type": "string"}, {"const": 7}]}, "5", "5"),
        ("xml lines", {"type": ["string", "array"], "pattern": "x$"}, '["a"]', ["a"]),
        ("key and value tokens", {"type": "string"}, "    if a:\n\tb\n", "    if a:\n\tb\n"),
        ("key and value tokens", {"type": ["string", "null"]}, "None", "None"),
        ("unescaped python", {"type": "string"}, "it's a, b", "it's a, b"),
        ("unescaped python", {"type": "string"}, "C:\\new", "C:\\new"),
    ],
)
def test_the_schema_says_what_a_bare_value_is(family, schema, written, value):
    plan = model(family).plan(tool(schema, **{"$defs": {"flag": {"type": "boolean"}}}))
    reply = CALLS[family].replace("Oslo", written)
    [(_, arguments)] = parse(plan, *reply)
    assert repr(arguments) == repr({"city": value, "days": 2})
    assert model(family).allows(plan.constraint, reply)


TOOLS = {
    "weather_at": Owner.model_json_schema(),
    "ping": None,
    "odd": record({"a": {"enum": ["null", 1]}, "ab": {"type": "number"}}, optional=["a"]),
    "pick": record({"x": {"enum": ["", " 12\n"]}, "y": {"const": "</tool_call>"}}, optional="xy"),
    "either": {"anyOf": [record({"a b": {"type": "null"}}), record({"c": {"type": "boolean"}})]},
    "map": {"additionalProperties": {"type": "boolean"}, "propertyNames": {"pattern": "^k[0-9]$"}},
    "wide": record(
        {f"p{n}": {"const": n} for n in range(70)}, optional=[f"p{n}" for n in range(68)]
    ),
    **{f"random{n}": record({"v": schema}) for n, schema in enumerate(RANDOM[:6])},
}


@every_family
def test_a_named_tools_call_validates_against_the_schema_as_it_was_given(family):
    tiny = model(family)
    tools = [{"name": name, "parameters": schema} for name, schema in TOOLS.items()]
    for seed, (name, schema) in enumerate(TOOLS.items()):
        plan = tiny.plan(tools, tool_choice={"function": {"name": name}}, max_reasoning_tokens=2)
        reply = tiny.decode(tiny.walk(plan.constraint, seed, 20_000, forcing=seed % 2))
        called, arguments = parse(plan, reply)[-1]
        assert called == name
        if "Raw" not in repr(arguments):
            jsonschema.validate(arguments, schema or {"const": {}})


@every_family
def test_with_tools_and_a_format_the_reply_is_a_call_or_the_answer(family):
    tiny = model(family)
    plan = tiny.plan([WEATHER], response_format=json_format(record({"ok": {"const": True}})))
    answer = tiny.dialect.answer_start + '{"ok": true}'
    for reply, expected in ((answer, ("text", '{"ok": true}')), (CALLS.get(family, CALL), CALLED)):
        assert tiny.allows(plan.constraint, reply)
        assert parse(plan, reply) == [expected]


@every_family
def test_under_auto_a_model_is_free_until_it_opens_a_call(family):
    tiny = model(family)
    constraint = tiny.plan([WEATHER]).constraint
    for token in tiny.encode(tiny.dialect.answer_start + 'Sure <b> {"name": "a"} to= x'):
        assert constraint.allowed() is None
        constraint.consume(token)
    call = CALLS.get(family, CALL)
    for wrong in (call.replace("weather", "whether"), call.replace("2", "20")):
        assert not tiny.allows(tiny.plan([WEATHER]).constraint, wrong)


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        (
            "tagged json",
            '<tool_call>{"name":"weather","arguments":{"days":2,"city":"Oslo"}}</tool_call>',
        ),
        (
            "tagged json",
            '<tool_call>\n{\n  "name": "weather",\n  "arguments": {\n    "days": 2,\n'
            '    "city": "\\u004fslo"\n  }\n}\n</tool_call>\n',
        ),
        ("bare json", CALLS["bare json"].replace('{"name"', '{"type": "function", "name"')),
        (
            "harmony",
            ' to=functions.weather<|channel|>commentary json<|message|>{"days":2,"city":"Oslo"}',
        ),
        ("key and value tokens", CALLS["key and value tokens"].replace("><arg", ">\n<arg")),
        ("fenced strings", '<|tool_call>call:weather{days: 2, city: <|"|>Oslo<|"|>}<tool_call|>'),
        ("unescaped python", '<|tool_call_start|>[weather(days=2,city="Oslo")]<|tool_call_end|>'),
    ],
)
def test_under_auto_the_order_and_the_spacing_are_the_models_own(family, reply):
    plan = model(family).plan([WEATHER])
    assert model(family).allows(plan.constraint, reply)
    assert parse(plan, *reply) == [CALLED]


def test_a_property_cannot_be_written_twice():
    tiny = model("tagged json")
    assert not tiny.allows(tiny.plan([WEATHER]).constraint, CALL.replace("2", '2, "days": 3'))


@pytest.mark.parametrize(
    ("family", "options", "second", "words"),
    [
        ("tagged json", {}, True, True),
        ("tagged json", {"parallel_tool_calls": False}, False, False),
        ("tagged json", {"tool_choice": "required"}, False, False),
        ("tagged json", {"tool_choice": "required", "parallel_tool_calls": True}, True, False),
        (None, {}, True, False),
    ],
)
def test_what_may_follow_a_call(family, options, second, words):
    tiny = model(family)
    constraint = tiny.plan([WEATHER], **options).constraint
    assert tiny.allows(constraint, CALL)
    assert tiny.allows(constraint, f"{CALL}\n{CALL}") == second
    assert tiny.allows(constraint, f"{CALL}\nDone.") == words
    assert not tiny.allows(constraint, f"{CALL}\n{CALL.replace('2', '20')}")


def test_a_call_inside_the_reasoning_is_not_held():
    tiny = model("tagged json")
    assert tiny.allows(
        tiny.plan([WEATHER]).constraint, f"<think>Use <tool_call> tags</think>{CALL}"
    )


def test_a_primer_may_stop_in_the_middle_of_its_second_call():
    tiny, primer = model("xml lines"), CALLS["xml lines"] + "\n<tool_call>\n<function=wea"
    plan = tiny.plan([WEATHER], primer=primer)
    first, (name, _) = parse(plan, primer, tiny.decode(tiny.walk(plan.constraint, 0)))
    assert (first, name) == (CALLED, "weather")


@every_family
def test_under_none_no_call_can_be_opened(family):
    tiny = model(family)
    constraint = tiny.plan([WEATHER], tool_choice="none").constraint
    assert tiny.allows(constraint, tiny.dialect.answer_start + "It is 2 < 3.")
    assert not tiny.allows(constraint, CALLS.get(family, CALL))


def test_none_bars_nothing_but_the_token_that_opens_a_call():
    tiny = model("tagged json")
    mask = tiny.plan([WEATHER], tool_choice="none").constraint.allowed()
    assert np.flatnonzero(~mask).tolist() == tiny.encode("<tool_call>")
    assert mask[list(EOS_IDS)].all()


def test_a_template_that_lists_tools_but_renders_no_call_gets_the_syntax_it_announces():
    tiny = subject("{{ tools }}<|tool_list_start|>" + NO_TOOLS)
    reply = '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>'
    assert parse(tiny.plan([WEATHER]), reply) == [CALLED]


def test_a_syntax_that_cannot_be_read_back_is_not_trusted():
    garbling = template("<call>{{ name }} {{ args | tojson | replace('a', 'A') }}</call>")
    assert not subject(garbling).dialect.knows_syntax


def test_the_sweep_tells_what_works_from_what_does_not():
    assert row("", TEMPLATES["xml lines"], 4) == ("own, by parameter", *["yes"] * 6)
    trimming = TEMPLATES["key and value tokens"].replace(
        "v if v is string", "v | trim if v is string"
    )
    assert row("", trimming, 40)[1] == "no"
