"""A template of our own for each way in which models write calls, and their replies as parsed."""

import re
from functools import cache

from tokenizers import AddedToken

from benchmarks.sweep.subject import Subject, parts_of
from mlx_driver.utils.protocol.events import Reasoning, Text, ToolCall
from tests.schemas import record
from tests.tiny_models import EOS_ID, PAD_ID, _tokenizer

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": record(
            {
                "city": {"type": "string", "maxLength": 8},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            }
        ),
    },
}
ARGUMENTS = {"city": "Oslo", "days": 2}
_JSON = '{"city": "Oslo", "days": 2}'

_MACROS = """
{%- macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro fenced(v) %}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for k, x in v | dictsort %}{{ ',' * (not loop.first) ~ k }}:{{ fenced(x) }}{% endfor %}
    {{- '}' }}
  {%- elif v is sequence %}[
    {%- for x in v %}{{ ',' * (not loop.first) ~ fenced(x) }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}"""
_FRAME = """
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- if m.reasoning_content %}{{ THINK[0] ~ m.reasoning_content ~ THINK[1] }}{% endif %}
  {{- ANSWER[0] ~ m.content ~ ANSWER[1] if m.content and m.role == 'assistant' else m.content }}
  {%- if m.tool_calls %}{{ START }}
    {%- for call in m.tool_calls %}
      {%- set name, args, id = call.function.name, call.function.arguments, call.id %}
      {%- set number = loop.index0 %}
      {{- BETWEEN if not loop.first }}CALL
    {%- endfor %}{{ END }}
  {%- endif %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def template(call, start="", between="", end="", think=("<think>", "</think>"), answer=("", "")):
    """`call` is Jinja that writes one call from its `name`, `args`, `id` and `number`."""
    words = {"START": start, "BETWEEN": between, "END": end, "THINK": think, "ANSWER": answer}
    call = call.replace("\n", "{{ '\\n' }}")
    return _MACROS + re.sub(
        r"\b(START|BETWEEN|END|THINK|ANSWER|CALL)\b",
        lambda word: repr(words[word[0]]) if word[0] in words else call,
        _FRAME,
    )


def each(parameter, separator=""):
    """Jinja that writes `parameter` for each key `k` and value `v`."""
    return (
        f"{{% for k, v in args.items() %}}{{{{ {separator!r} if not loop.first }}}}"
        f"{parameter}{{% endfor %}}"
    )


_OBJECT = '{"name": "{{ name }}", "arguments": {{ args | tojson }}'
_PRINTED = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
# The template, and one call of WEATHER as a model of that family writes it.
_FAMILIES = {
    "tagged json": (
        template(f"<tool_call>\n{_OBJECT}}}\n</tool_call>", between="\n"),
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>',
    ),
    "bare json": (
        template("{{ raise_exception('one') if number }}" + _OBJECT + "}"),
        f'{{"name": "weather", "arguments": {_JSON}}}',
    ),
    "name last": (
        template('<call>{"args": {{ args | tojson }}, "tool": "{{ name }}"}</call>'),
        f'<call>{{"args": {_JSON}, "tool": "weather"}}</call>',
    ),
    "harmony": (
        template(
            " to=functions.{{ name }}<|channel|>commentary json<|message|>{{ args | tojson }}",
            think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
            answer=("<|channel|>final<|message|>", ""),
        ),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
    ),
    "with an id": (
        template("[TOOL_CALLS]{{ name }}[CALL_ID]{{ id }}[ARGS]{{ args | tojson }}"),
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_JSON}",
    ),
    "named by its id": (
        template("<|one|>{{ id }}<|args|>{{ args | tojson }}<|done|>", "<|calls|>", "", "<|over|>"),
        f"<|calls|><|one|>functions.weather:0<|args|>{_JSON}<|done|><|over|>",
    ),
    "numbered list": (
        template(
            '\n    {"n": "{{ number }}", "tool": "{{ name }}", "with": {{ args | tojson }}}',
            *("<|ACT|>[", ",", "\n]<|ACTED|>"),
            think=("<|PLAN|>", "<|PLANNED|>"),
            answer=("<|SAY|>", "<|SAID|>"),
        ),
        f'<|ACT|>[\n    {{"n": "0", "tool": "weather", "with": {_JSON}}}\n]<|ACTED|>',
    ),
    "xml lines": (
        template(
            "<tool_call>\n<function={{ name }}>\n"
            + each(f"<parameter={{{{ k }}}}>\n{_PRINTED}\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "xml with python values": (
        template(
            "<{{ name }}>" + each('<arg name="{{ k }}">{{ v }}</arg>') + "</{{ name }}>",
            *("<use>", "", "</use>"),
        ),
        '<use><weather><arg name="city">Oslo</arg><arg name="days">2</arg></weather></use>',
    ),
    "key and value tokens": (
        template(
            "<tool_call>{{ name }}"
            + each("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    "typed xml": (
        template(
            '<do name="{{ name }}">\n'
            + each('<p name="{{ k }}" text="{{ (v is string) | tojson }}">{{ bare(v) }}</p>\n')
            + "</do>\n",
            *("<calls>\n", "", "</calls>"),
        ),
        '<calls>\n<do name="weather">\n<p name="city" text="true">Oslo</p>\n'
        '<p name="days" text="false">2</p>\n</do>\n</calls>',
    ),
    "fenced strings": (
        template("<|tool_call>call:{{ name }}{{ fenced(args) }}<tool_call|>"),
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    ),
    "unescaped python": (
        template(
            "{{ name }}("
            + each("""{{ k }}={{ "'" ~ v ~ "'" if v is string else v }}""", ", ")
            + ")",
            *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ),
        "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
    ),
    "python with json values": (
        template(
            "{{ name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")",
            *("<function_calls>", "\n", "</function_calls>"),
        ),
        '<function_calls>weather(city="Oslo", days=2)</function_calls>',
    ),
}
TEMPLATES = {family: source for family, (source, _) in _FAMILIES.items()}
CALLS = {family: call for family, (_, call) in _FAMILIES.items()}
CALL = CALLS["tagged json"]
NO_TOOLS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
_TOKEN = re.compile(r"<\|[^<>]+>|<tool_call\|>|\[[A-Z_]+\]|</?arg_\w+>")
EOS_IDS = frozenset({EOS_ID, PAD_ID})


def subject(source, tokenizer=None, more_tokens=(), endings=("<|im_end|>", "<|endoftext|>")):
    """A template on the tiny models' vocabulary, whose first 256 ids are the bytes."""
    tokenizer = tokenizer or _tokenizer(vision=False)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in more_tokens])
    return Subject(source, tokenizer, endings)


@cache
def model(family, tokens=True):
    """`None` has a template that knows no tools. Without `tokens`, all markup is plain text."""
    source = TEMPLATES.get(family, NO_TOOLS)
    return subject(source, more_tokens=_TOKEN.findall(source + CALLS.get(family, "")) * tokens)


def parse(plan, *pieces):
    """The reply as (kind, value) pairs, with neighbouring text joined."""
    merged = []
    for part in parts_of(plan, pieces):
        kind = {Text: "text", Reasoning: "reasoning"}.get(type(part))
        if isinstance(part, ToolCall):
            merged.append((part.name, part.arguments))
        elif merged and merged[-1][0] == kind:
            merged[-1] = (kind, merged[-1][1] + part.text)
        else:
            merged.append((kind, part.text))
    return merged


def json_format(schema):
    return {"type": "json_schema", "schema": schema}
