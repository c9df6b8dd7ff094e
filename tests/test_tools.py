"""Tool calls through the real driver."""

import json

import jsonschema
import pytest

from tests.conftest import SMOL
from tests.dialects import ARGUMENTS, CALL, WEATHER, json_format
from tests.host import chat, user
from tests.schemas import record
from tests.tiny_models import EOS_ID

CLOCK = {"name": "clock", "description": "The time now."}
TOOLS = {"tools": [WEATHER, CLOCK]}
PARAMETERS = {"weather": WEATHER["function"]["parameters"], "clock": {"const": {}}}
CALL_START_ID = 261
QUESTION = "What is the weather in Oslo for the next 2 days?"


@pytest.fixture
def host(driver, tiny):
    return driver(tiny("llama"))


def the_call(answer):
    [call] = answer.of_type("tool_call")
    assert (answer.text, answer.finish_reason) == ("", "tool_calls")
    jsonschema.validate(call["arguments"], PARAMETERS[call["name"]])
    return call


def saying(text):
    """A request whose whole reply is `text`."""
    return chat("Go.", TOOLS | {"primer": text}, logit_bias={str(EOS_ID): 100})


def test_a_call_arrives_as_data(host):
    assert the_call(host.ask(**saying(CALL)))["arguments"] == ARGUMENTS


def test_a_plain_reply_keeps_the_markers(host):
    host.write(saying(CALL))
    text, meta = host.stream()
    assert (text, meta["finish_reason"]) == (CALL, "tool_calls")


def test_a_call_that_does_not_parse_is_returned_as_text(host):
    answer = host.ask(**saying("<tool_call>not json</tool_call>"))
    assert (answer.text, answer.finish_reason) == ("<tool_call>not json</tool_call>", "stop")


def test_required_always_gives_a_valid_call(host):
    options = {"temperature": 2, "max_tokens": 200, "tool_choice": "required"}
    answers = host.together(chat("Go.", TOOLS, seed=seed, **options) for seed in range(24))
    assert {the_call(answer)["name"] for answer in answers} == set(PARAMETERS)


def test_a_required_call_that_is_cut_short_is_text(host):
    answer = host.chat("Go.", TOOLS, tool_choice="required", max_tokens=5)
    assert (answer.text, answer.finish_reason) == ('<tool_call>\n{"n', "length")


def test_none_keeps_a_model_from_calling(host):
    eager = {"logit_bias": {str(CALL_START_ID): 100}}
    assert "<tool_call>" in host.chat("Go.", TOOLS, **eager).text
    assert "<tool_call>" not in host.chat("Go.", TOOLS, tool_choice="none", **eager).text


def test_with_a_format_the_model_chooses_between_a_call_and_the_answer(host):
    schema = record({"ok": {"type": "boolean"}})
    options = {"max_tokens": 200, "response_format": json_format(schema)}
    the_call(host.chat("Go.", TOOLS, logit_bias={str(CALL_START_ID): 100}, **options))
    answer = host.chat("Go.", TOOLS, logit_bias={str(ord("{")): 100}, **options)
    jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
def test_a_model_whose_template_knows_no_tools_makes_the_call(driver, choice):
    answer = driver(SMOL).chat(QUESTION, {"tools": [WEATHER]}, max_tokens=60, tool_choice=choice)
    assert the_call(answer)["arguments"]["city"] == "Oslo"


def test_such_a_model_is_shown_the_tools_and_its_earlier_calls(driver):
    def rendered(messages, **options):
        reply = driver(SMOL).plain("render", messages=messages, options=options, **TOOLS)
        return reply["formatted_prompt"]

    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain."}]
    prompt = rendered([user(QUESTION), *history])
    assert all(text in prompt for text in (CLOCK["description"], CALL, "Rain."))
    assert rendered([user(QUESTION), *history], tool_choice="none") == prompt


def test_under_none_such_a_model_answers_in_words_and_reuses_its_prompt(driver):
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    history = [user(QUESTION), {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "content": "Rain."})
    first = driver(SMOL).chat(history, TOOLS, max_tokens=1)
    answer = driver(SMOL).chat(
        history, TOOLS, tool_choice="none", logit_bias={"44": 100}, max_tokens=1
    )
    assert driver(SMOL).chat(history, TOOLS, logit_bias={"44": 100}, max_tokens=1).text == "<"
    assert answer.text != "<"
    assert answer.cached_tokens == first.prompt_tokens - 1


def test_a_model_that_opens_a_call_under_auto_is_held_to_a_valid_one(host):
    options = {"temperature": 2, "max_tokens": 400, "parallel_tool_calls": False}
    fields = TOOLS | {"primer": "<tool_call>"}
    answers = host.together(chat("Go.", fields, seed=seed, **options) for seed in range(12))
    assert {the_call(answer)["name"] for answer in answers} == set(PARAMETERS)


def test_streamed_arguments_join_to_the_calls_own(host):
    choice = {"function": {"name": "weather"}}
    answer = host.chat("Go.", TOOLS, max_tokens=200, tool_choice=choice, stream_tool_calls=True)
    call, (first, *later) = the_call(answer), answer.of_type("tool_call_delta")
    assert first["name"] == "weather"
    assert len(later) > 2
    assert all(piece.keys() == {"id", "type", "call_id", "arguments"} for piece in later)
    assert {piece["call_id"] for piece in (first, *later)} == {call["call_id"]}
    assert json.loads("".join(p["arguments"] for p in (first, *later))) == call["arguments"]


def test_numbers_reach_the_host_digit_for_digit(host):
    numbers = "[1.10,0.12345678901234567890123,123456789012345678901234567890,1E5]"
    tools = {"tools": [{"name": "f", "parameters": record({"a": {"type": "array"}})}]}
    primer = f'<tool_call>{{"name": "f", "arguments": {{"a": {numbers}}}}}</tool_call>'
    host.write(host.tagged(**chat("Go.", tools | {"primer": primer}, parallel_tool_calls=False)))
    frames = [host.frame()]
    while json.loads(frames[-1])["type"] not in ("done", "error"):
        frames.append(host.frame())
    assert f'"arguments":{{"a":{numbers}}}' in "".join(frames)


def test_a_whole_call_that_is_invalid_is_an_error_and_the_next_request_works(host):
    answer = host.ask(**saying(CALL.replace("2", "20")))
    assert (answer.code, answer.of_type("tool_call")) == ("invalid_output", [])
    assert "'weather'" in answer.error
    assert "$.days" in answer.error
    the_call(host.ask(**saying(CALL)))


def test_a_verbatim_reply_keeps_its_markup(host):
    request = saying(CALL)
    answer = host.ask(**request | {"options": request["options"] | {"verbatim": True}})
    assert (answer.text, answer.of_type("tool_call")) == (CALL, [])
