"""Terminals for a string's own characters, where no JSON stands around them."""

from collections.abc import Mapping, Sequence

from mlx_driver.backends.grammar.lark import ANY_TEXT, Lark, either, quote, regex
from mlx_driver.backends.grammar.schema.canonical import Keywords
from mlx_driver.backends.grammar.schema.leaves import (
    FORMATS,
    REGEX_ATOM,
    is_terminal,
    without_assertions,
)
from mlx_driver.backends.grammar.schema.shapes import Constants, Scalar, Shape

_ANY_BYTES = r"(~/[^\s\S]/)"


def is_free(shape: Shape) -> bool:
    return isinstance(shape, Scalar) and shape.rules == {"type": "string"}


def searching(pattern: str) -> str | None:
    """The texts in which `pattern` finds a match. An anchor can only be at a regex's end."""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in REGEX_ATOM.findall(without_assertions(pattern)):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    expressions = []
    for atoms in branches:
        bare = [atom for atom in atoms if atom not in "()?:"]
        before, after = (
            ANY_TEXT * (end != [anchor]) for end, anchor in ((bare[:1], "^"), (bare[-1:], "$"))
        )
        expressions.append(f"{before} {regex(''.join(atoms))} {after}")
    expression = f"({' | '.join(expressions)})"
    return expression if is_terminal(expression) else None


def text_of(rules: Keywords, character: str = "(?s:.)") -> str:
    """The texts that keep a string's rules, as far as a terminal can say them."""
    sizes = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
    conditions = [regex(f"{character}{{{sizes}}}")]
    for rule in rules.get("allOf", ()):
        if (
            found := regex(FORMATS[rule["format"]])
            if "format" in rule
            else searching(rule["pattern"])
        ):
            conditions.append(found)
    return f"({' & '.join(conditions)})"


def raw_string(
    lark: Lark,
    shapes: Sequence[Shape],
    opener: str,
    closer: str,
    slots: Mapping[str, str] = {},
    followers: str = "",
    rivals: str = "",
) -> str:
    """An unescaped string with its delimiters. It ends at the first closer.

    If what may follow it starts with one of the characters `followers`, a free string goes on past
    a closer that anything else follows. It starts with none of `rivals`, which open other values.
    """
    before, after = lark.vocabulary.pieces(opener), lark.vocabulary.pieces(closer)
    # The text on both sides must be in the string's own terminal.
    head = lark.text(str(before.pop()), slots) if before and isinstance(before[-1], str) else ""
    tail = lark.text(str(after.pop(0)), slots) if isinstance(after[0], str) else ""
    # Over any bytes, llguidance sees at once that no more text can mend one that holds the closer.
    unclosed = f"~({_ANY_BYTES} {lark.text(closer, slots)} {_ANY_BYTES})"
    unlike = "".join(f" & ~({quote(rival)} {_ANY_BYTES})" for rival in rivals)
    free = any(map(is_free, shapes))
    texts = []
    for shape in shapes:
        if isinstance(shape, Scalar) and (is_free(shape) or not free):
            texts.append(f"({text_of(shape.rules)} & {unclosed}{unlike}) {tail}")
        elif isinstance(shape, Constants) and not free:
            texts.append(f"({' | '.join(map(quote, shape.values))}) {tail}")
    string = lark.terminal(f"{head} {either(texts)}")
    if free and followers and not after:
        others = "".join(f"\\x{{{ord(character):x}}}" for character in followers)
        more = lark.terminal(f"(({ANY_TEXT} & {unclosed}) {tail}) & /\\s*[^\\s{others}](?s:.*)/")
        string = f"{string} {more}*"
    return f"{lark.sequence(before, slots)} {string} {lark.sequence(after, slots)}"
