"""A compiled grammar, shared by every reply that follows it."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from mlx_driver.backends.grammar.calls import CallSyntax
from mlx_driver.backends.grammar.lark import Lark
from mlx_driver.backends.grammar.tool_parsers import Functions
from mlx_driver.backends.grammar.vocabulary import Mask, Vocabulary
from mlx_driver.utils.chat.dialect import Dialect
from mlx_driver.utils.chat.markup import Call
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import ResponseFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher

_UNSUPPORTED = re.compile(r"Unimplemented|not supported|too (big|large|many|complex)|fuel", re.I)
# The parts of an error that speak of the generated grammar or of llguidance's own options.
_NOISE = re.compile(
    r"^\s*(\d+ \|.*|\^+\s*|<non-verbose/>)$|<backtrace>(?s:.*)|Enable 'coerce_one_of'.*"
    r"|at \d+\(\d+\): (failed to compile JSON schema:|(?=invalid regex))",
    re.MULTILINE,
)


def complaint(matcher: "LLMatcher") -> str:
    """The matcher's error on one line."""
    text = " ".join(_NOISE.sub("", matcher.get_error()).split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


def _compile(vocabulary: Vocabulary, source: str) -> "LLMatcher":
    """The compiler recurses along chains of references, and a stack overflow ends the process."""
    from llguidance import LLMatcher, LLParserLimits

    tokenizer, limits = vocabulary.guidance, LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as pool:
        # A MiB for each KiB of source. Only the pages that are used take memory.
        usual = threading.stack_size((16 + min(len(source) >> 10, 1024)) << 20)
        try:
            compiled = pool.submit(LLMatcher, tokenizer, source, log_level=0, limits=limits)
        finally:
            threading.stack_size(usual)
        return compiled.result()


class Grammar:
    """An answer in `response_format`, or one call of one of `functions`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        dialect: Dialect,
        response_format: ResponseFormat | None,
        functions: Functions,
        any_layout: bool,
    ) -> None:
        has_args = "[ARGS]" in vocabulary.controls
        self._calls = [
            CallSyntax(dialect, name, function["parameters"], has_args)
            for name, function in functions.items()
        ]
        lark = Lark(vocabulary, any_layout)
        alternatives = []
        if response_format:
            answer = lark.answer(response_format)
            alternatives.append(f"{lark.markup(dialect.answer_start)} {answer}")
        if self._calls:
            calls = " | ".join(call.write(lark) for call in self._calls)
            alternatives.append(f"{lark.markup(dialect.call_start)} ({calls})")
        source = lark.source(alternatives)
        # A negated terminal matches control tokens too, so the matcher alone cannot rule them out.
        self.permitted: Mask = vocabulary.is_text.copy()
        self.permitted[np.fromiter(lark.control_ids, int)] = True

        self._matcher = _compile(vocabulary, source)
        # Some faults only show at the first step.
        probe = self.matcher()
        probe.compute_bitmask()
        if probe.is_error():
            reason = complaint(probe)
            raise DriverError(
                reason, "unsupported" if _UNSUPPORTED.search(reason) else "invalid_request"
            )
        if len(probe.compute_ff_bytes()) > len(source) + (1 << 14):
            raise DriverError("it forces text that does not end")

        # Text cannot be told from markup that it spells, so such an answer has no reasoning.
        block = dialect.block
        opener = vocabulary(block.start.encode()) if block else []
        self.may_think = self.matcher().validate_tokens(opener) < len(opener)

    def matcher(self) -> "LLMatcher":
        return self._matcher.deep_copy()

    def read_calls(self, body: str) -> list[Call]:
        return [call for syntax in self._calls if (call := syntax.read(body))][:1]
