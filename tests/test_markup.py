"""Replies become reasoning, text and tool calls, however they are split."""

import re
import sys
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_driver.utils.chat.host_format import host_format
from mlx_driver.utils.protocol.events import Reasoning
from tests.dialects import ARGUMENTS, CALL, CALLS, WEATHER, json_format, model, parse

CALLED = ("weather", ARGUMENTS)


def free(family="tagged json", **options):
    return model(family).plan([WEATHER], **options)


def lax(family="tagged json", **options):
    return model(family).plan([{"name": "weather", "parameters": {"type": "object"}}], **options)


@pytest.mark.parametrize("family", CALLS)
def test_each_familys_call_is_read(family):
    assert parse(free(family), *CALLS[family]) == [CALLED]


@pytest.mark.parametrize("family", CALLS)
def test_an_unfinished_call_comes_back_as_written(family):
    cut = CALLS[family].partition("lo")[0]
    assert parse(free(family), *cut) == [("text", cut)]


@pytest.mark.parametrize(
    ("template", "declared", "expected"),
    [
        ("{{ messages }}", "", None),
        ("{{ tools }}[TOOL_CALLS]", "", {"call_start": "[TOOL_CALLS]", "call_end": ""}),
        (
            "<|channel|>",
            "",
            {"tool_parser_type": "harmony", "call_start": "to=functions.", "call_end": "<|call|>"},
        ),
        (
            "<tool_response></tool_response>",
            "laguna",
            {
                "tool_parser_type": "laguna",
                "call_start": "<tool_call>",
                "call_end": "</tool_call>",
                "response_start": "<tool_response>",
                "response_end": "</tool_response>",
            },
        ),
    ],
)
def test_hosts_are_told_the_templates_delimiters(template, declared, expected):
    assert msgspec.to_builtins(host_format(template, [], declared)) == expected


def test_no_marker_starts_or_ends_a_turn():
    assert not model("harmony").dialect.markers & {"<|start|>", "<|end|>", "<|call|>"}
    assert model("numbered list").dialect.markers >= {"<|ACT|>", "<|ACTED|>"}
    assert not model("numbered list").dialect.markers & {"<|im_start|>", "<|im_end|>"}


def test_reasoning_text_and_calls_are_separated():
    reply = f"<think>hm <tool_call></think>\n\nSure. 1 <t 2{CALL}\n{CALL}\nDone <"
    assert parse(free(), *reply) == [
        ("reasoning", "hm <tool_call>"),
        ("text", "Sure. 1 <t 2"),
        CALLED,
        CALLED,
        ("text", "Done <"),
    ]


@pytest.mark.parametrize(
    "body",
    [
        "not json",
        "[]",
        '{"name": "weather", "arguments": [1]}',
        '{"name": "weather", "arguments": {"days": NaN}}',
        '{"name": "no such tool", "arguments": {}}',
        '{"name": ["weather"]}',
        "[" * 100_000,
    ],
    ids=range(7),
)
@pytest.mark.parametrize("family", ["tagged json", "xml lines"])
def test_a_call_that_does_not_parse_is_text_with_its_markers(family, body):
    reply = f"<tool_call>{body}</tool_call>\nmore"
    assert parse(free(family), reply) == [("text", reply)]


def test_an_end_marker_inside_an_argument_does_not_end_the_call():
    reply = CALL.replace("Oslo", r"\\\"</tool_call>\\")
    assert parse(lax(), *reply) == [("weather", {"city": '\\"</tool_call>\\', "days": 2})]


def test_arguments_always_survive_the_wire():
    [(_, arguments)] = parse(lax(), CALL.replace("Oslo", r"\ud83d").replace("2", "1e999"))
    sent = msgspec.json.decode(msgspec.json.encode(arguments))
    assert sent == {"city": "\ufffd", "days": sys.float_info.max}


@pytest.mark.parametrize("plan", [{}, {"tools": [WEATHER], "tool_choice": "none"}])
def test_calls_are_text_when_none_may_be_made(plan):
    assert parse(model("tagged json").plan(**plan), CALL) == [("text", CALL)]


def test_call_ids_are_unique_and_nine_alphanumerics():
    ids = {call.call_id for call in free().parser().feed(CALL * 50)}
    assert len(ids) == 50
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call_id) for call_id in ids)


@pytest.mark.parametrize(
    ("prompt", "first"),
    [
        ("<|im_start|>assistant\n<think>\n", "reasoning"),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "text"),
        ("what is <think><|im_end|><|im_start|>assistant\n", "text"),
    ],
)
def test_the_prompt_decides_whether_the_reply_starts_in_reasoning(prompt, first):
    assert parse(free(prompt=prompt), "abc") == [(first, "abc")]


def test_harmony_channels_are_separated():
    turn = "<|end|><|start|>assistant"
    reply = (
        f"<|channel|>analysis<|message|>hm{turn}<|channel|>commentary<|message|>Looking.{turn}"
        ' to=functions.weather<|channel|>commentary json<|message|>{"days": 1}'
    )
    expected = [("reasoning", "hm"), ("text", "Looking."), ("weather", {"days": 1})]
    assert parse(lax("harmony"), *reply) == expected


def test_a_harmony_primer_without_a_header_is_the_answer():
    assert parse(free("harmony", primer="to"), "to", "=x") == [("text", "to=x")]


def test_a_model_without_markers_may_reply_with_the_bare_call():
    assert parse(lax(None), *'{"name": "weather", "parameters": {}}') == [("weather", {})]
    for reply in ('{"name": "Ada"}', '{"name": "weather", "kind": "noun"}'):
        assert parse(free(None), *reply) == [("text", reply)]


@pytest.mark.parametrize("family", ["tagged json", "xml lines"])
def test_a_call_that_ends_the_turn_inside_the_reasoning_is_made(family):
    call, plan = CALLS[family], free(family, prompt="<think>")
    drafted = f"hm {call} no, rather"
    assert parse(plan, *f"{drafted}\n{call}\n") == [("reasoning", drafted), CALLED]
    assert parse(plan, *f"{call}</think>Yes") == [("reasoning", call), ("text", "Yes")]
    for thought in (drafted, call.replace("2", "20")):
        assert parse(plan, *thought) == [("reasoning", thought)]
    cut_short = plan.parser()
    assert [*cut_short.feed(call), *cut_short.finish(stopped=False)] == [Reasoning(call)]


def test_a_block_that_is_closed_twice_leaves_no_marker_in_the_answer():
    reply = "<think>hm</think>\n</think>\nYes"
    assert parse(free(), *reply) == [("reasoning", "hm"), ("text", "Yes")]


def test_markers_of_reasoning_and_of_the_answer_are_learned_from_the_template():
    reply = "<|PLAN|>hm<|PLANNED|><|SAY|>Yes<|SAID|>"
    assert parse(free("numbered list"), *reply) == [("reasoning", "hm"), ("text", "Yes")]


def test_markers_inside_a_constrained_answer_stay_text():
    answer = '["<think>", "<tool_call>{}</tool_call>", "</think>"]'
    plan = free(response_format=json_format({"type": "array"}))
    assert parse(plan, *f"<think>hm</think>\n\n{answer}") == [("reasoning", "hm"), ("text", answer)]


def test_text_is_not_held_back_unless_it_may_be_a_marker():
    parser = free().parser()
    assert [part.text for part in parser.feed("a <b> <tool")] == ["a <b> "]
    assert [part.text for part in parser.feed("s")] == ["<tools"]


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("family", [*CALLS, None])
@settings(max_examples=25)
@given(data=st.data())
def test_the_result_does_not_depend_on_the_split(family, bound, data):
    dialect, call = model(family).dialect, CALLS.get(family, CALL)
    fragments = [call, call[:9], call[-9:], *sorted(dialect.markers), *dialect.block]
    fragments += [dialect.answer_start, '{"name":', *'"\\\n< a']
    reply = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)))))
    pieces = [reply[start:end] for start, end in pairwise([0, *cuts, len(reply)])]
    plan = lax(family, response_format={"type": "json_object"} if bound else None)
    assert parse(plan, *pieces) == parse(plan, *reply) == parse(plan, reply)


@given(st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "<th", "<", '"', "\n", "\\", "a"])))
def test_a_reply_with_no_call_and_no_reasoning_loses_nothing(pieces):
    assert "".join(text for _, text in parse(free(), *pieces)) == "".join(pieces)
