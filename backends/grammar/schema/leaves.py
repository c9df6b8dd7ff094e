"""The rules for a string or a number, cut down to those that llguidance can enforce quickly."""

import json
import math
import re
from functools import lru_cache

from mlx_driver.backends.grammar.schema.alternatives import Alternative
from mlx_driver.backends.grammar.schema.canonical import BOUNDS, PATH, Keywords, refusal
from mlx_driver.backends.grammar.schema.validation import compiled

_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_DATE = (
    r"\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)"
    r"|02-(0[1-9]|[12]\d))"
)
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?)*"
_GROUPS = r"([0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){0,6})?"
_CLOCK = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
# The formats that are enforced. llguidance has its own patterns, but only for strings in JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK})",
    "email": rf"[\w!#$%&'*+=?^`|~-]+(\.[\w!#$%&'*+=?^`|~-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"[0-9a-fA-F]{{1,4}}(:[0-9a-fA-F]{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[\w.~:/?#\[\]@!$&'()*+,;=%-]*",
}
# Patterns with look-ahead that zod (email) and pydantic (Decimal) emit, said without it.
_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (  # noqa: E501
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]"
        r"@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
# An escape, a class, the start of a look-around, or any other character.
REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
# llguidance holds numbers as doubles.
_EXACT = 2**53 - 1
# Its automaton for a step has that many states, and bounds multiply them.
_LARGEST_BOUNDED_STEP, _LARGEST_STEP = 100, 100_000
_MOST_MULTIPLES = 20_000


@lru_cache(maxsize=4096)
def _verdict(grammar: str) -> str:
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(grammar)


def complaint_about(rules: Keywords) -> str:
    """Why llguidance cannot enforce these rules. Nothing if it can."""
    return _verdict(f"start: %json {json.dumps(rules)}")


def is_terminal(expression: str) -> bool:
    return not _verdict(f"start: A\nA: {expression}")


def without_assertions(pattern: str) -> str:
    """`pattern` less its look-arounds and word boundaries. It then matches no less than before."""
    kept, depth = [], 0
    for atom in REGEX_ATOM.findall(pattern):
        if depth or atom.startswith("(?"):
            depth += atom.startswith("(") - (atom == ")")
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)


class Leaves:
    """Each method gives schemas in llguidance's subset, or None if no value can keep the rules."""

    def __init__(self) -> None:
        self.exact = True

    def string(self, parts: Alternative) -> Keywords | None:
        rules: Keywords = {"type": "string"} | extremes(parts, "minLength", "maxLength")
        if rules.get("minLength", 0) > rules.get("maxLength", math.inf):
            return None
        texts = [{"format": part["format"]} for part in parts if part.get("format") in FORMATS]
        patterns = [{"pattern": p} for part in parts if (p := self._pattern(part)) is not None]
        if not (texts or patterns):
            return rules
        # A format is only an annotation, so it gives way where it contradicts the other rules.
        for tried in ([*patterns, *texts], patterns):
            if not (complaint := complaint_about(rules | {"allOf": tried} if tried else rules)):
                return rules | {"allOf": tried} if tried else rules
        self.exact = False
        return None if "Unsatisfiable" in complaint else rules

    def _pattern(self, part: Keywords) -> str | None:
        if (given := part.get("pattern")) is None:
            return None
        for pattern in (_PATTERNS.get(given, given), without_assertions(given)):
            if not complaint_about({"type": "string", "pattern": pattern}):
                return pattern
            self.exact = False
        if compiled(given) is None:
            raise refusal(f"{part[PATH]}/pattern", "it is not a regular expression")
        return None

    def number(self, kind: str, parts: Alternative) -> Keywords | None:
        rules = extremes(parts, *BOUNDS[:2]) | extremes(parts, *BOUNDS[2:])
        # Drawing in a bound that faces outwards lets no invalid value through. The other kind does.
        self.exact &= all(b * (1 if "min" in k.lower() else -1) <= _EXACT for k, b in rules.items())
        rules = {key: max(-_EXACT, min(bound, _EXACT)) for key, bound in rules.items()}
        steps = [part["multipleOf"] for part in parts if "multipleOf" in part]
        self.exact &= len(steps) < 2
        if not (rules or steps):
            return {"type": kind}
        attempts = [rules | {"multipleOf": step} for step in steps[:1]] + [rules]
        if steps and steps[0] > _LARGEST_BOUNDED_STEP and rules:
            if multiples := _multiples(steps[0], rules):
                return {"enum": multiples}
            self.exact, attempts[0] = False, {"multipleOf": steps[0]}
        for attempt in attempts:
            slow = attempt.get("multipleOf", 0) > _LARGEST_STEP
            if not (complaint := "slow" if slow else complaint_about({"type": kind} | attempt)):
                return {"type": kind} | attempt
            if "Unsatisfiable" in complaint:
                return None
            self.exact = False
        return {"type": kind}


def extremes(parts: Alternative, least: str, most: str) -> Keywords:
    """The tightest of the parts' lower bounds, and of their upper ones."""
    found = {key: [part[key] for part in parts if key in part] for key in (least, most)}
    return {key: (max if key == least else min)(found[key]) for key in found if found[key]}


def _multiples(step: float, bounds: Keywords) -> list[int]:
    """The multiples of a whole step within the bounds, if they are few enough to list."""
    low = max(
        math.ceil(bounds.get("minimum", -_EXACT)),
        math.floor(bounds.get("exclusiveMinimum", -_EXACT)) + 1,
    )
    high = min(
        math.floor(bounds.get("maximum", _EXACT)),
        math.ceil(bounds.get("exclusiveMaximum", _EXACT)) - 1,
    )
    if step != int(step) or (high - low) / step > _MOST_MULTIPLES:
        return []
    return list(range(low + -low % int(step), high + 1, int(step)))
