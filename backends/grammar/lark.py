"""Writes a reply's grammar in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from mlx_driver.backends.grammar.schema import Schema, enforceable
from mlx_driver.backends.grammar.vocabulary import Vocabulary
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import (
    JsonSchemaFormat,
    LarkFormat,
    RegexFormat,
    ResponseFormat,
)

# With one way to write each separator, the text between two values is forced.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_LAYOUT = {"whitespace_pattern": r"[ \t]{1,2}|\r?\n[ \t]{0,32}"}
# Outside strings, regexes and comments, `<` can only begin a reference to a token.
_TOKEN_REFERENCE = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(<)')


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Lark:
    """A grammar being written. Its methods return expressions for use in rules.

    JSON is on one line unless `any_layout` is set, as it is to follow a primer's own spacing.
    """

    def __init__(self, vocabulary: Vocabulary, any_layout: bool) -> None:
        self.vocabulary = vocabulary
        self._spacing = _ANY_LAYOUT if any_layout else _ONE_LINE
        self._rules: list[str] = []
        self._others: list[dict[str, Any]] = []
        self.control_ids: set[int] = set()

    def rule(self, body: str, kind: str = "rule") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def markup(self, template: str, name: str = "") -> str:
        """`template` with its control tokens, and `name` as plain text in place of NAME."""
        return self.sequence(self.vocabulary.pieces(template), name)

    def sequence(self, pieces: list[str | int], name: str = "") -> str:
        self.control_ids.update(piece for piece in pieces if isinstance(piece, int))
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else quote(piece.replace("NAME", name))
            for piece in pieces
        )

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": self._spacing}))

    def answer(self, response_format: ResponseFormat) -> str:
        from llguidance import regex_to_lark

        match response_format:
            case JsonSchemaFormat(schema=schema, json_schema=nested):
                if schema is None and nested is None:
                    raise DriverError("json_schema needs a schema")
                return self.json(enforceable(nested.schema if nested else schema or schema == {}))
            case RegexFormat(pattern=pattern):
                return self.terminal(f"/{regex_to_lark(pattern, 'dw')}/" if pattern else quote(""))
            case LarkFormat(grammar=grammar):
                if any(found[1] for found in _TOKEN_REFERENCE.finditer(grammar)):
                    raise DriverError("a grammar cannot name tokens; quote the text instead")
                self._others.append({"name": "answer", "lark_grammar": grammar})
                return "@answer"
        return self.json({"type": "object"})

    def source(self, alternatives: list[str]) -> str:
        text = "\n".join([f"start: {' | '.join(alternatives)}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": text}, *self._others]})
