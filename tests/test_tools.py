"""Tool calls through the real driver."""

import json

import jsonschema
import pytest

from tests.conftest import SMOL
from tests.dialects import ARGUMENTS, CALLS, WEATHER, json_format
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
    assert the_call(host.ask(**saying(CALLS["json_tools"])))["arguments"] == ARGUMENTS


def test_a_plain_reply_keeps_the_markers(host):
    host.write(saying(CALLS["json_tools"]))
    text, meta = host.stream()
    assert (text, meta["finish_reason"]) == (CALLS["json_tools"], "tool_calls")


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
    assert all(text in prompt for text in (CLOCK["description"], CALLS["json_tools"], "Rain."))
    assert CLOCK["description"] not in rendered([user(QUESTION)], tool_choice="none")
