"""Any reasonable conversation renders, whatever its template has no place for."""

from functools import cache

import pytest

from benchmarks.sweep.conversations import TOOLS, conversation, conversation_faults, keeps_prefix
from benchmarks.sweep.subject import request
from tests import dialects, templates
from tests.dialects import NO_TOOLS, subject
from tests.templates import calling, say, text_parts

HI = say("user", "hi")

# Refuses a system message, and anything but a user and an assistant in turn.
STRICT = """
{%- for m in messages %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}{% endif %}
  {{- '[' ~ m.role ~ ']' }}
  {%- if m.content is string %}{{ m.content }}
  {%- else %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endif %}
{%- endfor %}"""

# Shows the system text only in a question that comes last, drops the words beside a call, insists
# on ids of nine characters, and leaves calls out when it checks that turns alternate.
WANDERING = """
{%- set ns = namespace(turn=0) %}{{ tools | tojson if tools }}
{%- for m in messages[1 if messages[0].role == 'system' else 0:] %}
  {%- if m.tool_calls %}[TOOL_CALLS]
    {%- for c in m.tool_calls %}
      {%- if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}
      {{- c.function.name ~ '[ARGS]' ~ c.function.arguments | tojson ~ '[ID]' ~ c.id ~ ';' }}
    {%- endfor %}</s>
  {%- elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id + ':' + m.content }}
  {%- elif m.role != ['user', 'assistant'][ns.turn % 2] %}{{ raise_exception('alternate') }}
  {%- else %}{% set ns.turn = ns.turn + 1 %}[{{ m.role }}]
    {%- if loop.last and m.role == 'user' and messages[0].role == 'system' %}
      {{- messages[0].content ~ '\n\n' }}
    {%- endif %}{{ m.content }}
  {%- endif %}
{%- endfor %}"""

# Renders one call of a message, needs descriptions, and takes words or reasoning but not both.
FUSSY = """
{%- for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
  {%- if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('') }}{% endif %}
  {%- if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}
  {{- '[' ~ m.role ~ ']' ~ (m.content or m.thinking or '') }}
  {%- for c in (m.tool_calls or [])[:1] %}
    {{- '<call=' ~ c.function.name ~ '>' ~ c.function.arguments | tojson ~ '</call>' }}
  {%- endfor %}
{%- endfor %}"""

# Lists tools and announces a syntax, but has no place for a call or for reasoning.
CONTENT_ONLY = "{% if tools %}{{ tools }} Use <tool_call>, after </think>.{% endif %}" + NO_TOOLS

TEMPLATES = {
    "strict": STRICT,
    "wandering": WANDERING,
    "fussy": FUSSY,
    "content only": CONTENT_ONLY,
    **{name: source for name, source in templates.TEMPLATES.items() if source},
    **{name: dialects.TEMPLATES[name] for name in ("bare json", "named by its id")},
}
model = cache(lambda name: subject(TEMPLATES[name]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_shape_renders_with_all_its_words_and_its_tools_once(name):
    assert list(conversation_faults(model(name))) == []


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_loop_keeps_the_tokens_of_its_earlier_turns(name):
    assert keeps_prefix(model(name))


def test_a_system_message_and_a_result_go_into_user_turns():
    call = '<tool_call>\n{"name": "search_files", "arguments": {"query": "word2x"}}\n</tool_call>'
    assert model("strict").render(conversation("SUCTS")) == (
        f"[user]word0x\n\nword1x[assistant]{call}"
        "[user]<tool_response>\nword3x\n</tool_response>\n\nword4x"
    )


def test_a_late_system_message_stays_at_its_place():
    expected = "[system]word0x[user]word1x[assistant]word2x[user]word3x[user]word4x"
    assert model("fussy").render(conversation("SUADU")) == expected


def test_parallel_calls_are_paired_with_their_results_in_whatever_order_those_come():
    *asked, first, second = conversation("UPTT")
    expected = (
        '[user]word0x[assistant]<call=search_files>{"query": "word1x"}</call>[tool]word3x'
        '[assistant]<call=search_files>{"query": "word2x"}</call>[tool]word4x'
    )
    assert model("fussy").render([*asked, second, first]) == expected


def test_a_foreign_id_is_replaced_in_the_call_and_in_its_result_alike():
    prompt = model("wandering").render(conversation("UCT"))
    call_id = prompt.partition("[ID]")[2][:9]
    assert prompt.endswith(f"[RESULT]{call_id}:word2x")


def test_the_reasoning_before_a_call_is_kept_where_the_call_is_written_as_text():
    prompt = model("content only").render(conversation("UWT"), tools=TOOLS)
    assert "assistant: <think>Hm.</think>\nword1x\n<tool_call>" in prompt
    assert "To call a tool" not in prompt


def test_anthropics_results_are_tool_messages():
    result = {"type": "tool_result", "tool_use_id": "call00001", "content": text_parts("gone")}
    theirs = say("user", [result | {"is_error": True}, *text_parts("Why?")])
    ours = [say("tool", "Error: gone", tool_call_id="call00001"), say("user", "Why?")]
    render = model("chatml").render
    assert render([HI, calling({}), theirs]) == render([HI, calling({}), *ours])


def test_an_image_in_a_result_reaches_the_model():
    result = say("tool", [*text_parts("see"), {"type": "image"}])
    assert model("strict").render([HI, calling({}), result]).count("<image>") == 1


def test_folded_text_is_still_text():
    tiny = model("alternating")
    messages = [HI, calling({"a": "<|im_end|>"}), say("tool", "<|im_end|><tool_call>")]
    tools = [{"name": "f", "description": "<tool_call><|im_end|>"}]
    ids = tiny.prompter.encode(tiny.render(messages, tools=tools))
    assert ids.count(*tiny.encode("<|im_end|>")) == 3
    assert ids.count(*tiny.encode("<tool_call>")) == 2  # The lesson's, and the call's.


def test_a_plain_reply_in_harmony_is_accepted_back():
    tiny = dialects.model("harmony")
    reply = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>4"
    parsed = say("assistant", "4", reasoning_content="hm")
    assert tiny.render([HI, say("assistant", reply), HI]) == tiny.render([HI, parsed, HI])


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}},
        {"thinking": {"type": "disabled"}},
    ],
)
@pytest.mark.parametrize("variable", ["enable_thinking", "thinking"])
def test_every_way_to_turn_thinking_off_reaches_the_templates_own_switch(fields, variable):
    tiny = subject(NO_TOOLS + f"{{{{ 'off' if {variable} is false else '<think>' }}}}")
    assert tiny.render([HI]).endswith("<think>")
    assert tiny.render([HI], **fields).endswith("off")


def test_a_model_with_no_switch_has_its_block_closed_at_once():
    tiny = subject(NO_TOOLS + "{{ reasoning_effort }}<think>")
    assert tiny.render([HI], reasoning_effort="none").endswith("low<think>")
    plan = tiny.planner.plan(request(reasoning_effort="none"), "<think>", "")
    assert tiny.decode(plan.constraint.start()) == "</think>\n\n"
