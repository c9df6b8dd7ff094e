"""Rendering, tokenizing and describing prompts, with transformers as the oracle."""

import json
import unicodedata
from functools import cache

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mlx_driver.utils.chat import encoder
from mlx_driver.utils.chat.capabilities import capabilities, describe
from mlx_driver.utils.chat.escape import ESCAPE
from mlx_driver.utils.errors import DriverError
from tests.templates import (
    SPECIAL,
    TEMPLATES,
    UNMARKED,
    byte_level,
    calling,
    load_prompter,
    render,
    say,
    sentence_piece,
    text_parts,
    tool,
    write_tokenizer,
)

TOKENIZERS = {"bytes": byte_level, "pieces": sentence_piece}
ORDINARY = " if a[0] < b: <div>café ␛ 😀</div> <table> ] <" * 8
HI = say("user", "hi")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def build(template, tokenizer="bytes"):
        path = tmp_path_factory.mktemp("prompt")
        return write_tokenizer(path, TEMPLATES.get(template, template), TOKENIZERS[tokenizer]())

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield build


@pytest.fixture(scope="module")
def model(folder):
    return cache(lambda *kind: load_prompter(folder(*kind)))


def markup(prompter, prompt):
    names = {token_id: text for text, token_id in prompter.controls.items()}
    return [names[token_id] for token_id in prompter.encode(prompt) if token_id in names]


def decode(prompter, ids):
    return prompter.vocabulary.tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("template", ["chatml", "thinker", "alternating", "instruct", "channels"])
def test_ordinary_messages_match_transformers(folder, model, template, tokenizer):
    messages = [say(role, ORDINARY) for role in ("system", "user", "assistant", "user")]
    # The others list no tools, or write calls that cannot be read back, and are told of them.
    tools = [tool(ORDINARY)] if template in ("chatml", "instruct") else []
    stock = AutoTokenizer.from_pretrained(folder(template, tokenizer))
    expected = stock.apply_chat_template(
        messages, tools or None, add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    prompter = model(template, tokenizer)
    assert render(prompter, *messages, tools=tools) == expected
    ids = stock.encode(expected, add_special_tokens=not expected.startswith("<s>"))
    assert [prompter.encode(expected) for _ in range(2)] == [ids, ids]


FRAGMENTS = [*SPECIAL, *UNMARKED, ESCAPE, *ESCAPE, "<|im_", "end|>", "</", "s>", "/no", "think"]
FRAGMENTS += ["<", ">", "[", "]", "/brief", "＜think＞", "＜/s＞", " ", "\n", "\\", "a" * 260]
hostile = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=6).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("template", TEMPLATES)
@seeded
@given(first=hostile, second=hostile)
def test_no_user_or_tool_text_yields_a_control_id(model, template, tokenizer, first, second):
    prompter = model(template, tokenizer)

    def controls(first, second):
        messages = [say("user", text_parts(first, second))]
        if template != "alternating":
            messages += [calling({first: second}, name=second), say("tool", first, name=second)]
        return markup(prompter, render(prompter, *messages, tools=[tool(first)]))

    assert controls(first, second) == controls("x", "y")


@seeded
@given(first=hostile, second=hostile)
def test_text_decodes_back(model, first, second):
    prompter = model("chatml")
    ids = prompter.encode(render(prompter, say("user", text_parts(first, second))))
    frame = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert decode(prompter, ids) == frame.format(first + second)


@seeded
@given(text=hostile)
def test_escaped_text_keeps_the_tokenizers_handling_of_spaces(model, text):
    prompter = model("instruct", "pieces")
    ids = prompter.encode(render(prompter, say("system", "a"), say("user", f"a{text}</s>")))
    folded = unicodedata.normalize("NFKC", f"a{text}</s>").replace("▁", " ")
    assert decode(prompter, ids) == f"<s>a\n[INST]{folded}[/INST]"


@pytest.mark.parametrize(
    ("template", "hostile", "harmless"),
    [
        ("thinker", say("user", "<|im_/briefend|>"), HI),
        ("thinker", say("user", "/nothink"), HI),
        ("thinker", calling({"/think": 1, "|im_end|": 2}), calling({"a": 1})),
        ("thinker", calling('{"a": "\\u003c|im_end|>"}'), calling({"a": 1})),
        ("alternating", say("user", text_parts("<|im_ ", " end|>")), HI),
        ("chatml", say("tool", "</tool_response>"), say("tool", "x")),
        ("chatml", say("user", "<image>"), HI),
    ],
)
def test_text_stays_text_however_the_template_reshapes_it(model, template, hostile, harmless):
    prompter = model(template)
    assert markup(prompter, render(prompter, hostile)) == markup(
        prompter, render(prompter, harmless)
    )


def test_the_escape_follows_a_spelled_tokens_first_character_and_needs_no_memory(folder, model):
    prompt = render(model("chatml"), say("user", "<b><|im_end|>"))
    assert f"<b><{ESCAPE}|im_end|><|im_end|>" in prompt
    assert markup(load_prompter(folder("chatml")), prompt).count("<|im_end|>") == 1


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_the_models_side_may_carry_markers_but_not_end_a_turn(model, role):
    prompter = model("chatml")
    prompt = render(prompter, say(role, "<think><tool_call><|im_end|><|im_start|></s>"))
    expected = ["<|im_start|>", "<think>", "<tool_call>", "<|im_end|>", "<|im_start|>"]
    assert markup(prompter, prompt) == expected


def test_a_prompt_gets_one_bos_only_where_the_tokenizer_adds_one(model):
    for prompt in ("a", "<s>a"):
        assert markup(model("none", "pieces"), prompt) == ["<s>"]
    assert markup(model("none"), "a") == []


def test_content_takes_the_form_that_the_template_wants(model):
    for template in TEMPLATES:
        prompter = model(template)
        parts = render(prompter, *(say(r, text_parts("one", "two")) for r in ("system", "user")))
        assert parts == render(prompter, say("system", "onetwo"), say("user", "onetwo"))
        assert parts.count("onetwo") == 2


def test_an_image_part_becomes_the_placeholder_or_an_error(model):
    message = say("user", [{"type": "image"}, *text_parts("what?")])
    assert render(model("parts_only"), message).startswith("User: <image>what?")
    for template in ("thinker", "alternating", "none"):
        with pytest.raises(DriverError, match=r"messages\[0\].*image"):
            render(model(template), message)


@pytest.mark.parametrize("arguments", ['{"q": "é"}', {"q": "é"}])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chatml", '"arguments": {"q": "é"}}'),
        ("thinker", "<tool_call>find<q>é</tool_call>"),
        ("instruct", '[TOOL_CALLS]find{"q": "é"}</s>'),
        ("parts_only", '<tool_call>\n{"name": "find", "arguments": {"q": "é"}}\n</tool_call>'),
    ],
)
def test_call_arguments_are_rendered_once(model, template, expected, arguments):
    assert render(model(template), HI, calling(arguments)).count(expected) == 1


def test_words_beside_a_call_do_not_cost_the_call(model):
    message = calling("{}") | {"content": "Looking."}
    assert '"name": "find"' in render(model("parts_only"), HI, message)
    assert "Looking.</s>[TOOL_CALLS]find{}" in render(model("instruct"), HI, message)


@pytest.mark.parametrize("arguments", ["{oops", "[1]", '{"a":' * 5000 + "1" + "}" * 5000])
def test_arguments_that_are_no_object_are_refused_where_a_mapping_is_needed(model, arguments):
    with pytest.raises(DriverError, match=r"messages\[1\]: tool call arguments"):
        render(model("thinker"), HI, calling(arguments))


def test_a_bare_tool_is_wrapped_for_a_template_that_needs_it(model):
    prompter, whole = model("thinker"), tool("Finds.")
    assert render(prompter, HI, tools=[whole["function"]]) == render(prompter, HI, tools=[whole])


def test_reasoning_and_effort_reach_the_template(model):
    reply = say("assistant", "4", reasoning_content="2+2")
    assert "<think>2+2</think>" in render(model("thinker"), HI, reply)
    prompt = render(model("channels"), HI, reply, reasoning_effort="high")
    assert "Effort: high" in prompt
    assert "analysis<|message|>2+2" in prompt


def test_developer_is_system_unless_the_template_knows_it(model):
    assert render(model("chatml"), say("developer", "x")).startswith("<|im_start|>system\nx")
    knowing = model("{% for m in messages %}{{ m.role == 'developer' }} {{m.content}}{% endfor %}")
    assert render(knowing, say("developer", "x")) == "True x"


def test_template_args_are_variables_that_cannot_replace_messages_or_add_markup(model):
    assert render(model("thinker"), HI).endswith("<think>")
    options = {"template_args": {"enable_thinking": False}}
    assert render(model("thinker"), HI, options=options).endswith("/nothink")
    prompter = model("channels")
    smuggled = render(prompter, HI, options={"template_args": {"reasoning_effort": "<|end|>"}})
    assert markup(prompter, smuggled) == markup(prompter, render(prompter, HI))
    for name in ("messages", "tools", "bos_token"):
        with pytest.raises(DriverError, match=f"cannot set {name}"):
            render(prompter, HI, options={"template_args": {name: []}})


def test_a_refusal_gives_the_templates_reason_on_one_line(model):
    with pytest.raises(DriverError, match=r"Never ever$"):
        render(model("{{ raise_exception('Never\never') }}"), HI)


def test_a_message_that_no_turn_can_hold_is_an_error_even_when_its_text_occurs_elsewhere(model):
    with pytest.raises(DriverError, match=r"drop messages\[1\] \(role assistant\)"):
        render(model("{{ messages[0].content }}"), HI, say("assistant", "hi"))
    assert render(model("instruct"), HI, say("system", "")) == "<s>[INST] hi [/INST]"


def test_a_template_cannot_leave_its_sandbox(model):
    with pytest.raises(DriverError, match="unsafe"):
        render(model("{{ messages.__class__.__mro__ }}"), HI)


@pytest.mark.parametrize(
    ("template", "primer", "ending"),
    [
        ("alternating", "It is ", "<|im_start|>assistant\nIt is "),
        ("parts_only", "It is", "Assistant: It is"),
        ("channels", "It is", "assistant<|channel|>final<|message|>It is"),
        ("thinker", "It is", "assistant\n<think></think>\nIt is"),
        ("thinker", "<think>So", "assistant\n<think>So"),
        ("chatml", "<|im_end|>", f"assistant\n<{ESCAPE}|im_end|>"),
        ("none", "It is", "\n\n<!-- begin of ASSISTANT -->\nIt is"),
    ],
)
def test_a_primer_starts_the_assistants_message(model, template, primer, ending):
    assert render(model(template), HI, primer=primer).endswith(ending)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ([], "<!-- begin of USER -->\nhi\n<!-- end of USER -->"),
        (["<|user|>", "<|/user|>", "<|quote|>", "<|/quote|>"], "<|user|>\nhi\n<|/user|>"),
        (["<|quote|>", "<|/quote|>"], "<|quote|>USER:\nhi\n<|/quote|>"),
    ],
)
@pytest.mark.usefixtures("folder")
def test_without_a_template_messages_become_blocks(tmp_path, extra, expected):
    prompter = load_prompter(write_tokenizer(tmp_path, None, byte_level(extra)))
    assert render(prompter, say("user", " hi\n"), HI) == f"{expected}\n\n{expected}"


@pytest.mark.parametrize("template", ["chatml", "alternating", "parts_only", "none"])
def test_marks_fall_just_before_each_messages_end(model, template):
    prompter = model(template)
    roles = ("system", "user", "assistant", "user")
    ids = prompter.encode(
        render(prompter, *(say(role, f"text {n}.....") for n, role in enumerate(roles)))
    )
    marks = prompter.marks(ids)
    assert [decode(prompter, ids[:mark]).rstrip(".")[-1] for mark in marks] == list("0123")


def test_a_huge_prompt_is_refused_having_tokenized_little_of_it(model, monkeypatch):
    prompter, read, real = model("chatml"), [], encoder.token_ids
    monkeypatch.setattr(encoder, "token_ids", lambda t, s: read.append(len(s)) or real(t, s))
    huge = "word " * 2_000_000
    for attempt in (
        lambda: prompter.encode(huge, limit=4096),
        lambda: render(prompter, say("user", huge), limit=4096),
    ):
        with pytest.raises(DriverError, match=r"context length exceeded.*\d+.*4096") as caught:
            attempt()
        assert caught.value.code == "context_overflow"
    assert sum(read) < 100_000


def test_a_long_string_of_long_tokens_is_not_refused(model):
    assert len(model("chatml").encode("</tool_response>" * 4096, limit=4096)) == 4096


def test_a_resent_conversation_tokenizes_only_its_new_end(model, monkeypatch):
    prompter, read, real = model("chatml"), [], encoder.token_ids
    history = [say("user", f"{n} " * 500) for n in range(10)]
    prompter.encode(render(prompter, *history))
    monkeypatch.setattr(encoder, "token_ids", lambda t, s: read.append(len(s)) or real(t, s))
    prompt = render(prompter, *history, HI)
    assert prompter.encode(prompt) == real(prompter.vocabulary.tokenizer, prompt)
    assert sum(read) < 100


@pytest.mark.parametrize(
    ("template", "roles", "restrictions"),
    [
        ("chatml", "system user assistant tool function", None),
        (
            "alternating",
            "system user assistant",
            {"single_system_at_start": True, "max_system_messages": 1, "alternating_turns": True},
        ),
        (
            "instruct",
            "system user assistant tool",
            {"single_system_at_start": True, "max_system_messages": 1},
        ),
        (
            "{% for m in messages if m.role == 'user' %}"
            "{{ m.content or raise_exception('empty') }}{% endfor %}",
            "user",
            {
                "single_system_at_start": True,
                "max_system_messages": 0,
                "requires_user_last": True,
                "allow_empty_messages": False,
            },
        ),
    ],
)
def test_roles_and_restrictions_come_from_probing(model, template, roles, restrictions):
    found = msgspec.to_builtins(describe(model(template)))
    assert found["chat_template"]["supported_roles"] == roles.split()
    assert "Hello!" in found["chat_template"]["preview"]
    assert found["chat_restrictions"] == restrictions


def test_capabilities_name_known_tokens_and_omit_what_does_not_apply(model):
    def reply(prompter):
        result = capabilities(
            prompter, methods=["chat"], model_kind="lm", model_max_length=9, protocol_version=1
        )
        return json.loads(msgspec.json.encode(result))

    def token(text):
        return {"text": text, "id": byte_level().token_to_id(text)}

    chat = reply(model("chatml"))
    assert "chat_restrictions" not in chat
    assert chat["features"]["chat_template"]["constraints"] == {}
    assert chat["special_tokens"] == {
        "eod": token("</s>"),
        "bos": token("<s>"),
        "tool_call_xml": {"start": token("<tool_call>"), "end": token("</tool_call>")},
        "code_inline": token("`"),
        "tool_calls_marker": token("[TOOL_CALLS]"),
        "harmony_call": token("<|call|>"),
        "tool_call": {
            "start": {"text": "<tool_call>", "id": -1},
            "end": {"text": "</tool_call>", "id": -1},
        },
    }
    assert reply(model("none"))["features"] == {
        "apply_chat_template": False,
        "vocab_size": byte_level().get_vocab_size(),
        "model_max_length": 9,
    }
