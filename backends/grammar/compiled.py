"""A compiled grammar, shared by every reply that follows it."""

import re
from typing import TYPE_CHECKING

import numpy as np

from mlx_driver.backends.grammar.calls import CallSyntax
from mlx_driver.backends.grammar.lark import Lark
from mlx_driver.backends.grammar.vocabulary import Mask, Vocabulary
from mlx_driver.backends.tool_parsers import Functions
from mlx_driver.utils.dialect import Dialect
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.markup import Call
from mlx_driver.utils.requests import ResponseFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher

_UNSUPPORTED = re.compile(r"Unimplemented|not supported|too (big|large|many|complex)|fuel", re.I)
# Lines of an error that quote the generated grammar or point into it.
_EXCERPT = re.compile(r"\s*(\d+ \||\^+\s*$|<non-verbose/>|$)")


def complaint(matcher: "LLMatcher") -> str:
    """The matcher's error on one line."""
    lines = (line.strip() for line in matcher.get_error().splitlines() if not _EXCERPT.match(line))
    text = " ".join(lines)
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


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
        from llguidance import LLMatcher, LLParserLimits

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

        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary.guidance, source, log_level=0, limits=limits)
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
        self.thinks = self.matcher().validate_tokens(opener) < len(opener)

    def matcher(self) -> "LLMatcher":
        return self._matcher.deep_copy()

    def read_calls(self, body: str) -> list[Call]:
        return [call for syntax in self._calls if (call := syntax.read(body))][:1]
