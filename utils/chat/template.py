"""Runs a model's chat template, or the plain format that stands in for a missing one."""

import re
import runpy
from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import TemplateSyntaxError

from mlx_driver.utils.chat.escape import ESCAPE
from mlx_driver.utils.chat.jinja import compile_template
from mlx_driver.utils.chat.special_tokens import SpecialTokenPair, SpecialTokens, special_tokens
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import Tool

# A message as templates read it.
Turn = dict[str, Any]
Variables = dict[str, Any]

# mlx-lm turns thinking on when the vocabulary has one of these pairs.
_THINKING = (
    ("<think>", "</think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|think:start|>", "<|think:end|>"),
    ("<|channel>", "<channel|>"),
    ("<|open|>", "<|end_of_msg|>"),
)


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self.source = vocabulary.templates.get(name, "")
        known = vocabulary.tokenizer.token_to_id
        thinks = any(None not in map(known, pair) for pair in _THINKING)
        self._defaults = {**vocabulary.named_tokens, "documents": None, "enable_thinking": thinks}
        self._run: Callable[[Variables], str]
        if vocabulary.template_module:
            module = runpy.run_path(str(vocabulary.template_module))
            self._run = partial(_run_python, module["apply_chat_template"])
        elif self.source:
            try:
                self._run = compile_template(self.source).render
            except TemplateSyntaxError as error:
                reason = f"the chat template is broken at line {error.lineno}: {error.message}"
                raise DriverError(reason, "load_failed") from error
        else:
            self._run = partial(_join_blocks, special_tokens(vocabulary))

    def quotes(self, word: str) -> bool:
        return re.search(f"['\"]{word}['\"]", self.source) is not None

    def apply(
        self,
        turns: list[Turn],
        tools: list[Tool] | None = None,
        generation_prompt: bool = False,
        arguments: Variables | None = None,
    ) -> str:
        given = {
            "messages": turns,
            "tools": tools,
            "add_generation_prompt": generation_prompt,
        }
        try:
            return self._run(self._defaults | (arguments or {}) | given)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = " ".join(str(error).replace(ESCAPE, "").split())[:500]
            raise DriverError(f"the chat template refused the messages: {reason}") from error


def _run_python(function: Callable[..., str], variables: Variables) -> str:
    passed = ("tools", "add_generation_prompt", "enable_thinking")
    return function(variables["messages"], **{name: variables[name] for name in passed})


def _join_blocks(tokens: SpecialTokens, variables: Variables) -> str:
    pairs = {name: pair for name, pair in tokens.items() if isinstance(pair, SpecialTokenPair)}
    blocks = []
    for turn in variables["messages"]:
        role = turn["role"].upper()
        if pair := pairs.get(turn["role"]):
            start, end = pair.start.text, pair.end.text
        elif pair := pairs.get("context") or pairs.get("quote"):
            start, end = f"{pair.start.text}{role}:", pair.end.text
        else:
            start, end = f"<!-- begin of {role} -->", f"<!-- end of {role} -->"
        blocks.append(f"{start}\n{turn['content'].strip()}\n{end}")
    return "\n\n".join(blocks)
