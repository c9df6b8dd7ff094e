"""The Jinja dialect that chat templates are written in, sandboxed as they come from strangers."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlx_driver.utils.chat.escape import ESCAPE

_ASCII_ESCAPE = json.dumps(ESCAPE).strip('"')
_BACKSLASH_OR_ESCAPE = re.compile(r"(\\\\)|" + re.escape(_ASCII_ESCAPE))


class _GenerationTag(Extension):
    """`{% generation %}` marks training targets; when prompting, it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # The escape is no part of the value, so it must stay recognisable.
    return _BACKSLASH_OR_ESCAPE.sub(lambda m: m[1] or ESCAPE, text) if ensure_ascii else text


def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)
