"""A planner for each family of markup, and a stand-in for the engine that chooses at random."""

import re
from functools import cache

import msgspec
import numpy as np
from tokenizers import AddedToken

from mlx_driver.backends.grammar import Planner
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.protocol.events import Reasoning, Text, ToolCall
from mlx_driver.utils.protocol.requests import Options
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
# One call of WEATHER in each family's own syntax.
CALLS = {
    "json_tools": f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>',
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{_JSON}",
    "pythonic": '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>',
    "gemma4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "function_gemma": (
        "<start_function_call>call:weather{city:<escape>Oslo<escape>,days:2}<end_function_call>"
    ),
    "qwen3_coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    ),
    "glm47": (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
    ),
    "longcat": (
        "<longcat_tool_call>weather\n<longcat_arg_key>city</longcat_arg_key>\n"
        "<longcat_arg_value>Oslo</longcat_arg_value>\n<longcat_arg_key>days</longcat_arg_key>\n"
        "<longcat_arg_value>2</longcat_arg_value>\n</longcat_tool_call>"
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>'
    ),
    "minicpm5": (
        '<function name="weather"><param name="city">Oslo</param>'
        '<param name="days">2</param></function>'
    ),
    "muse_spark": (
        '<atem:function_calls>\n<atem:invoke name="weather">\n'
        '<atem:parameter name="city">Oslo</atem:parameter>\n'
        '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "kimi_k3": (
        '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        f'<|open|>json type="object"<|sep|>{_JSON}<|close|>json<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>"
    ),
}
_TOKEN = re.compile(r"<\|[^<>]+>|<tool_call\|>|\[[A-Z_]+\]|<escape>|</?\w*(?:arg_\w+|_call)>")
_MORE_TOKENS = {"harmony": ["<|start|>", "<|end|>"], "kimi_k3": ["<|end_of_msg|>"]}
EOS_IDS = frozenset({EOS_ID, PAD_ID})


class Model:
    """The tiny byte vocabulary with one family's tokens; `None` has a template without tools."""

    def __init__(self, family, tokenizer=None, eos_ids=EOS_IDS, words=()):
        call = CALLS.get(family, "")
        self.tokenizer = tokenizer or _tokenizer(vision=False)
        added = _TOKEN.findall(call) + _MORE_TOKENS.get(family, [])
        self.tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
        self.controls = self.tokenizer.get_added_tokens_decoder()
        thinking = "" if family == "kimi_k3" else "</think>"
        template = "{{ tools }}" + thinking + call if family else "{{ messages }}"
        self.dialect = Dialect.detect(template, [t.content for t in self.controls.values()], {})
        self.eos_ids = eos_ids
        self.width = self.tokenizer.get_vocab_size() + 5
        controls = {
            token.content: token_id
            for token_id, token in self.controls.items()
            if token.content not in words
        }
        self.planner = Planner(self.tokenizer, eos_ids, self.width, self.dialect, controls)

    def plan(self, tools=(), prompt="", primer="", **options):
        options = msgspec.convert(options, Options)
        return self.planner.plan(options, list(tools), prompt + primer, primer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def walk(self, constraint, seed, limit=2000, forcing=True):
        """The tokens of a reply chosen at random, or None if it does not end."""
        rng = np.random.default_rng(seed)
        constraint = constraint.copy()
        tokens = constraint.start() if forcing else []
        while not constraint.complete:
            if len(tokens) > limit:
                return None
            token = int(rng.choice(np.flatnonzero(constraint.allowed())))
            assert constraint.viable([token]) == 1
            if token in self.eos_ids:
                break
            tokens.append(token)
            if forcing:
                tokens += constraint.advance(token)
            else:
                constraint.consume(token)
        return tokens


model = cache(Model)


def parse(plan, *pieces):
    """The reply as (kind, value) pairs, with neighbouring text joined."""
    parser = plan.parser()
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    assert parser.called == any(isinstance(part, ToolCall) for part in parts)
    merged = []
    for part in parts:
        kind = {Text: "text", Reasoning: "reasoning"}.get(type(part))
        if kind is None:
            merged.append((part.name, part.arguments))
        elif merged and merged[-1][0] == kind:
            merged[-1] = (kind, merged[-1][1] + part.text)
        else:
            merged.append((kind, part.text))
    return merged


def json_format(schema):
    return {"type": "json_schema", "schema": schema}
