"""A compiled grammar, shared by every reply that follows it."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlx_driver.backends.grammar.calls import Calls
from mlx_driver.backends.grammar.functions import functions_of
from mlx_driver.backends.grammar.lark import Lark, regex
from mlx_driver.backends.grammar.schema.shapes import Shapes
from mlx_driver.backends.grammar.schema.validation import Validator
from mlx_driver.backends.grammar.values import Values
from mlx_driver.backends.grammar.vocabulary import Mask, Vocabulary
from mlx_driver.utils.chat.calls.pattern import GAP
from mlx_driver.utils.chat.calls.syntax import Notation
from mlx_driver.utils.chat.calls.tools import Definitions
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import (
    JsonSchemaFormat,
    LarkFormat,
    RegexFormat,
    ResponseFormat,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher

_UNSUPPORTED = re.compile(r"Unimplemented|not supported|too (big|large|many|complex)|fuel", re.I)
# The parts of an error that speak of the generated grammar or of llguidance's own options.
_NOISE = re.compile(
    r"^\s*(\d+ \|.*|\^+\s*|<non-verbose/>)$|<backtrace>(?s:.*)"
    r"|at \d+\(\d+\): (failed to compile JSON schema:|(?=invalid regex))",
    re.MULTILINE,
)
# Outside strings, regexes and comments, `<` can only begin a reference to a token.
_TOKEN_REFERENCE = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(<)')
# The limits on a schema bound its grammar, which may then have more room than llguidance gives one
# that a caller wrote.
_ROOM = {
    "max_items_in_row": 200_000,
    "step_max_items": 5_000_000,
    "initial_lexer_fuel": 50_000_000,
    "step_lexer_fuel": 5_000_000,
    "max_grammar_size": 2_000_000,
}
# llguidance numbers them in 16 bits.
_MOST_SYMBOLS = 65_000
# The size of a new thread's stack is a setting of the whole process.
_STACK_SIZE = threading.Lock()


class Wanted(NamedTuple):
    """An answer in a format, or calls of some tools."""

    answer: ResponseFormat | None
    definitions: Definitions
    parallel: bool
    # Whether the model spaces its calls, and its answer, as it likes.
    loose_calls: bool
    loose_answer: bool = False
    # Whether the reply may go on after its calls.
    resumes: bool = False


def complaint(matcher: "LLMatcher") -> str:
    """The matcher's error on one line."""
    text = " ".join(_NOISE.sub("", matcher.get_error()).split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


def _compile(vocabulary: Vocabulary, source: str, room: dict[str, int]) -> "LLMatcher":
    """The compiler recurses along chains of references, and a stack overflow ends the process."""
    from llguidance import LLMatcher, LLParserLimits

    tokenizer, limits = vocabulary.guidance, LLParserLimits(verbose_errors=False, **room)  # type: ignore[arg-type]
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE:
            # A MiB for each KiB of source. Only the pages that are used take memory.
            usual = threading.stack_size((16 + min(len(source) >> 10, 1024)) << 20)
            try:
                compiled = pool.submit(LLMatcher, tokenizer, source, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return compiled.result()


class Grammar:
    def __init__(self, vocabulary: Vocabulary, dialect: Dialect, wanted: Wanted) -> None:
        self.functions = functions_of(wanted.definitions)
        self.resumes = wanted.resumes
        self._validator: Validator | None = None
        lark = Lark(vocabulary)
        alternatives = []
        if wanted.answer:
            try:
                answer = self._answer(lark, wanted.answer, wanted.loose_answer)
            except DriverError as error:
                raise DriverError(f"response_format: {error}", error.code) from error
            alternatives.append(f"{lark.markup(dialect.answer_start)} {answer}")
        if self.functions:
            calls = Calls(lark, dialect.syntax, loose=wanted.loose_calls)
            # A token may hold the end of a call and the whitespace after it.
            gap = lark.markup(GAP * wanted.resumes)
            alternatives.append(f"{calls.write(self.functions, parallel=wanted.parallel)} {gap}")
        source = lark.source(alternatives)
        # A negated terminal matches control tokens too, so the matcher alone cannot rule them out.
        self.permitted: Mask = vocabulary.is_text.copy()
        self.permitted[np.fromiter(lark.control_ids, int)] = True

        own = isinstance(wanted.answer, RegexFormat | LarkFormat)
        self._matcher = _compile(vocabulary, source, {} if own else _ROOM)
        self._probe("response_format" if wanted.answer else "tools", len(source))
        # Text cannot be told from markup that it spells, so such an answer has no reasoning.
        opener = vocabulary(dialect.block.start.encode()) if dialect.block else []
        self.may_think = self.matcher().validate_tokens(opener) < len(opener)

    def matcher(self) -> "LLMatcher":
        return self._matcher.deep_copy()

    def problem(self, answer: str) -> str | None:
        """What is wrong with an answer that the grammar allowed."""
        if self._validator is None:
            return None
        try:
            return self._validator.problem(json.loads(answer))
        except (ValueError, RecursionError):
            return "it cannot be read as JSON"

    def _answer(self, lark: Lark, response_format: ResponseFormat, loose: bool) -> str:
        match response_format:
            case RegexFormat(pattern=pattern):
                return lark.terminal(regex(pattern))
            case LarkFormat(grammar=grammar):
                if any(found[1] for found in _TOKEN_REFERENCE.finditer(grammar)):
                    raise DriverError("a grammar cannot name tokens; quote the text instead")
                return lark.other(grammar)
            case JsonSchemaFormat(schema=schema, json_schema=nested):
                if (schema := nested.schema if nested else schema) is None:
                    raise DriverError("json_schema needs a schema")
                shapes = Shapes(schema)
            case _:
                shapes = Shapes({"type": "object"})
        self._validator = None if shapes.exact else shapes.validator
        return Values(lark, Notation(), loose=loose, any_order=False).of(shapes.root.shapes)

    def _probe(self, subject: str, size: int) -> None:
        """Some faults only show at the first step."""
        probe = self.matcher()
        probe.compute_bitmask()
        if probe.is_error():
            reason = complaint(probe)
            if "symbols.len()" in reason:
                problem = f"together the schemas need more than {_MOST_SYMBOLS} grammar symbols"
                raise DriverError(f"{subject}: {problem}", "limit_exceeded")
            unsupported = _UNSUPPORTED.search(reason)
            raise DriverError(
                f"{subject}: {reason}", "unsupported" if unsupported else "invalid_request"
            )
        if len(probe.compute_ff_bytes()) > size + (1 << 14):
            raise DriverError(f"{subject}: it forces text that does not end")
