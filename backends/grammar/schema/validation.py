"""Checks a finished value against all of its schema, with the jsonschema library."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from mlx_driver.backends.grammar.schema.canonical import Keywords, Schema

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator as LibraryValidator
    from regex import Pattern

# A pattern can take exponential time, and other replies wait while a value is checked.
_PATTERN_SECONDS = 0.1


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> "Pattern[str] | None":
    """JavaScript's `\\d` and `\\w` are ASCII. That flag would narrow its `\\p{...}` too."""
    import regex

    try:
        return regex.compile(pattern, 0 if "\\p" in pattern.lower() else regex.ASCII)
    except (regex.error, OverflowError, RecursionError):
        return None


def search(pattern: str, text: str) -> bool:
    """A pattern that only the grammar understands is taken to match."""
    found = compiled(pattern)
    return found is None or bool(found.search(text, timeout=_PATTERN_SECONDS))


@cache
def _validator_class() -> type["LibraryValidator"]:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(_: Any, pattern: str, value: Any, schema: Keywords) -> Iterator[ValidationError]:
        if isinstance(value, str) and not search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def multiple_of(_: Any, step: float, value: Any, schema: Keywords) -> Iterator[ValidationError]:
        # In floats, 0.07 is no multiple of 0.01.
        if type(value) in (int, float) and (
            abs(value) == math.inf or Fraction(repr(value)) % Fraction(repr(step))
        ):
            yield ValidationError(f"{value!r} is not a multiple of {step!r}")

    def by_pattern(
        validator: Any, patterns: Keywords, value: Any, schema: Keywords
    ) -> Iterator[ValidationError]:
        for key in value if isinstance(value, dict) else ():
            for each, subschema in patterns.items():
                if search(each, key):
                    yield from validator.descend(value[key], subschema, path=key)

    def others(
        validator: Any, rule: Schema, value: Any, schema: Keywords
    ) -> Iterator[ValidationError]:
        patterns = schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key in schema.get("properties", ()) or any(search(each, key) for each in patterns):
                continue
            if rule is False:
                yield ValidationError(f"{key!r} is not one of its properties")
            else:
                yield from validator.descend(value[key], rule, path=key)

    keywords = {
        "pattern": pattern,
        "multipleOf": multiple_of,
        "patternProperties": by_pattern,
        "additionalProperties": others,
    }
    extended: type[LibraryValidator] = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    return extended


class Validator:
    def __init__(self, root: Keywords) -> None:
        """`root` is canonical, so no reference leaves it."""
        self._root = _validator_class()(root)

    def accepts(self, schema: Schema, value: Any) -> bool:
        """`schema` is a part of the root, or refers to its parts."""
        return _problem(self._root.evolve(schema=schema), value) is None

    def problem(self, value: Any) -> str | None:
        return _problem(self._root, value)


def _problem(validator: "LibraryValidator", value: Any) -> str | None:
    try:
        error: ValidationError | None = next(iter(validator.iter_errors(value)), None)
    except BaseException as failure:
        # Where the library's Rust code meets the recursion limit, it panics, which is no Exception.
        panicked = type(failure).__name__ == "PanicException"
        if not (panicked or isinstance(failure, RecursionError | TimeoutError)):
            raise
        return "checking it against its schema does not end"
    if error is None:
        return None
    # The library's messages start with the value, which may be long, and end with the rule.
    text = error.message
    text = text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}"
    return f"at {error.json_path:.200}: {text} ({error.validator})"
