"""Other APIs' spellings of a request mean what they say, or are refused."""

import pytest

from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.decoding import decode
from tests.templates import say, text_parts

HI = say("user", "hi")
SCHEMA = {"type": "object", "properties": {"a": {"default": None}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": SCHEMA}}
URL = "data:;base64,QUJD"
ARGUMENTS = {"a": None, "b": 1.0}
CALLS = [{"id": "c1", "function": {"name": "f", "arguments": ARGUMENTS}}]
OFF = {"options": {"template_args": {"enable_thinking": False}}}


def read(**fields):
    return decode({"method": "chat", "messages": [HI], **fields})


def saying(*messages, **fields):
    return {"messages": list(messages), **fields}


def pictured(part):
    return saying(say("user", [part])), saying(say("user", [{"type": "image"}]), images=[URL])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_tokens": 5, "seed": 0}, {"options": {"max_tokens": 5, "seed": 0}}),
        ({"max_completion_tokens": 5}, {"options": {"max_tokens": 5}}),
        ({"options": {"maxTokens": 5, "topP": 0.5}}, {"options": {"max_tokens": 5, "top_p": 0.5}}),
        ({"stop_sequences": ["a"]}, {"options": {"stop": ["a"]}}),
        ({"logprobs": True, "top_logprobs": 2}, {"options": {"logprobs": 2}}),
        (
            {"response_format": {"type": "json_object"}},
            {"options": {"response_format": {"type": "json_object"}}},
        ),
        ({"options": {"tools": [TOOL]}}, {"tools": [TOOL]}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, OFF),
        ({"thinking": {"type": "disabled"}}, OFF),
        ({"think": False}, OFF),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"options": {"template_args": {"enable_thinking": True}, "max_reasoning_tokens": 9}},
        ),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"options": {"tool_choice": "required", "parallel_tool_calls": False}},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "f"}},
            {"options": {"tool_choice": {"function": {"name": "f"}}}},
        ),
        ({"tools": [{"name": "f", "title": "Does.", "inputSchema": SCHEMA}]}, {"tools": [TOOL]}),
        (
            {"tools": [{"name": "f", "description": "Does.", "input_schema": SCHEMA}]},
            {"tools": [TOOL]},
        ),
        ({"tools": [TOOL | {"cache_control": {"type": "ephemeral"}}]}, {"tools": [TOOL]}),
        ({"system": "Be brief."}, saying(say("system", "Be brief."), HI)),
        pictured({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
        pictured({"type": "input_image", "image_url": URL}),
        pictured({"type": "image", "source": {"type": "base64", "data": "QUJD"}}),
        pictured({"type": "image", "data": "QUJD", "mimeType": "image/png"}),
        (
            saying(say("user", [{"type": "input_text", "text": "hi"}])),
            saying(say("user", text_parts("hi"))),
        ),
        (saying(say("tool", {"a": None})), saying(say("tool", '{"a": null}'))),
        (
            saying(say("assistant", "4", reasoning="2+2")),
            saying(say("assistant", "4", reasoning_content="2+2")),
        ),
        (
            saying(
                say(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "hm", "signature": "x"},
                        {"type": "tool_use", "id": "c1", "name": "f", "input": ARGUMENTS},
                    ],
                )
            ),
            saying(say("assistant", [], reasoning_content="hm", tool_calls=CALLS)),
        ),
    ],
)
def test_another_spelling_is_the_same_request(theirs, ours):
    assert read(**theirs) == read(**ours) != read()


def test_images_keep_the_order_of_their_parts():
    inline = {"type": "image_url", "image_url": URL}
    result = {"type": "tool_result", "content": [inline]}
    message = say("user", [{"type": "image"}, result, {"type": "image"}])
    assert read(messages=[message], images=["a", "b"]).images == ["a", URL, "b"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (saying({"role": "user", "text": "Hello"}), r"messages\[0\]: 'text'.*content"),
        (saying(HI, {"role": "user", "said": "Hello"}), r"messages\[1\]: 'said'.*content"),
        (saying(HI | {"attachments": ["a"]}), "attachments"),
        (saying(say("user", [{"type": "input_audio"}]), system="x"), r"messages\[0\].content\[0\]"),
        (pictured({"type": "image_url", "image_url": {"url": "https://a.test/a"}})[0], "fetched"),
        (pictured({"type": "image", "image": "/a.png"})[0], "path goes in"),
        ({"max_tokens": 5, "options": {"max_tokens": 6}}, "max_tokens is given twice"),
        ({"max_tokens": "5"}, "max_tokens: Expected `int"),
        ({"prompt": "Hello"}, "prompt: chat has no such field"),
        ({"tools": [{"type": "web_search", "name": "s"}]}, r"tools\[0\].*web_search"),
    ],
)
def test_what_would_be_lost_is_refused(fields, cause):
    with pytest.raises(DriverError, match=cause):
        read(**fields)


def test_a_messages_bookkeeping_is_ignored():
    assert read(messages=[HI | {"id": "m1", "created_at": 5, "refusal": None}]) == read()
