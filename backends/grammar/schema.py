"""Rewrites a JSON Schema into one that llguidance can enforce.

Every rewrite keeps or narrows the set of valid values, so what the result accepts, the caller's
schema accepts. What has no such rewrite is left in place, for llguidance to refuse.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mlx_driver.utils.errors import DriverError

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"$schema", "$comment", "title", "description", "default", "examples", "discriminator"}
    | {"deprecated", "readOnly", "writeOnly", "x-guidance", "contentSchema"}
)
DEFINITIONS = ("$defs", "definitions")
_MAPS = (*DEFINITIONS, "properties", "patternProperties")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_NESTED = (*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# Compiling an object takes time in the square of its optional properties.
_MOST_OPTIONAL = 1000
# llguidance holds numbers as doubles.
_EXACT = 2**53 - 1
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
# Patterns with look-ahead that zod (email) and pydantic (Decimal) emit, said without it.
_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (  # noqa: E501
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]"
        r"@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
_LOCAL_REF = re.compile(r"#($|/(\$defs|definitions|properties|items)(/|$))")


def enforceable(schema: Schema | bool) -> Schema:
    if isinstance(schema, bool):
        if not schema:
            raise DriverError("the schema `false` accepts no value")
        return {}
    root: Schema = json.loads(json.dumps(schema))
    nodes = list(walk(root))
    # A nested $id changes what the references below it point to.
    targets = {} if any("$id" in node for node in nodes[1:]) else root
    for node in nodes:
        _simplify(node)
        _fit_numbers(node)
    tags = [(node, _exclusive_tag(node, targets)) for node in nodes]
    closable = not any(_intersects(node) or ("oneOf" in node and tag is None) for node, tag in tags)
    for node, tag in tags:
        if tag is not None:
            node["anyOf"] = [_requiring(branch, tag, targets) for branch in node.pop("oneOf")]
    for node in nodes:
        _spell_out_names(node, targets)
        if closable:
            _close(node)
    return root


def walk(node: Any) -> Iterator[Schema]:
    """`node` and the schemas inside it. Keywords such as `const` hold data, and are skipped."""
    if isinstance(node, list):
        for item in node:
            yield from walk(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _MAPS and isinstance(value, dict):
                yield from walk(list(value.values()))
            elif key in _NESTED or key == "propertyNames":
                yield from walk(value)


def _simplify(node: Schema) -> None:
    for key in ANNOTATIONS & node.keys():
        del node[key]
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _PATTERNS.get(node["pattern"], node["pattern"])
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if node.get("not") in ({}, True) and "allOf" not in node:
        del node["not"]
        node["allOf"] = [False]
    if node.get("unevaluatedProperties") is False and not node.keys() & {*_BRANCHES, "$ref"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    least, required = node.get("minProperties"), node.get("required")
    named = len(required) if isinstance(required, list) else 0
    if len(_properties(node)) - named > _MOST_OPTIONAL:
        message = f"an object has more than {_MOST_OPTIONAL} optional properties"
        raise DriverError(message, "limit_exceeded")
    if isinstance(least, int) and least > named + 1:
        # A grammar cannot keep the model from repeating a key, which then counts once.
        raise DriverError("minProperties cannot be enforced past one unnamed key", "unsupported")


def _fit_numbers(node: Schema) -> None:
    for key, outward in _BOUNDS.items():
        if isinstance(node.get(key), int | float) and node[key] * outward > _EXACT:
            node[key] = outward * _EXACT
    pending = [node.get(key) for key in ("const", "enum", "multipleOf", *_BOUNDS)]
    for value in pending:
        if isinstance(value, list | dict):
            pending.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, int | float) and abs(value) > _EXACT:
            raise DriverError("numbers past 2^53 cannot be enforced exactly", "unsupported")


def _resolve(node: Any, root: Schema) -> Schema:
    """The schema at the end of `node`'s references; {} where that is unknown."""
    for _ in range(16):
        if not isinstance(node, dict):
            break
        reference = node.get("$ref")
        if reference is None:
            return node
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            break
        node = root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
    return {}


def _alternatives(node: Any, root: Schema) -> list[Schema]:
    """Schemas of which any value of `node` matches at least one."""
    node = _resolve(node, root)
    branches = node.get("oneOf", node.get("anyOf"))
    if "type" in node or not isinstance(branches, list):
        return [node]
    return [_resolve(branch, root) for branch in branches]


def _constants(node: Schema) -> list[Any] | None:
    values = [node["const"]] if "const" in node else node.get("enum")
    scalars = isinstance(values, list) and not any(isinstance(v, list | dict) for v in values)
    return values if scalars else None


def _properties(node: Schema) -> Schema:
    properties = node.get("properties")
    return properties if isinstance(properties, dict) else {}


def _signature(branch: Any, tag: str, root: Schema) -> set[tuple[str, Any]] | None:
    """The types that `branch` accepts, with the values of the `tag` property for objects."""
    signature: set[tuple[str, Any]] = set()
    for node in _alternatives(branch, root):
        kind = node.get("type")
        if not isinstance(kind, str):
            return None
        values: list[Any] | None = [None]
        if kind == "object" and tag:
            values = _constants(_resolve(_properties(node).get(tag), root))
        if values is None:
            return None
        signature |= {("number" if kind == "integer" else kind, value) for value in values}
    return signature


def _exclusive_tag(node: Schema, root: Schema) -> str | None:
    """The property that tells a oneOf's branches apart: "" if their types do, else None."""
    branches = node.get("oneOf")
    if not isinstance(branches, list) or "anyOf" in node:
        return None
    leaves = (leaf for branch in branches for leaf in _alternatives(branch, root))
    for tag in ("", *next(filter(None, map(_properties, leaves)), ())):
        seen: set[tuple[str, Any]] = set()
        for branch in branches:
            signature = _signature(branch, tag, root)
            if signature is None or signature & seen:
                break
            seen |= signature
        else:
            return tag
    return None


def _requiring(branch: Schema, tag: str, root: Schema) -> Schema:
    """Make `branch` write its tag: one with a default is optional, and then tells nothing."""
    for node in _alternatives(branch, root) if tag else ():
        required = node.get("required", [])
        if node.get("type") == "object" and isinstance(required, list) and tag not in required:
            return {"allOf": [branch, {"required": [tag]}]}
    return branch


def _spell_out_names(node: Schema, root: Schema) -> None:
    """Turn propertyNames into the properties or the pattern that it stands for."""
    if "propertyNames" not in node:
        return
    names = node["propertyNames"]
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = _resolve(names, root) or names
    if isinstance(names, dict):
        names = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
    if names not in ({}, True):
        if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
            return
        value, listed = node.get("additionalProperties", True), _constants(names)
        if listed and len(names) == 1 and all(isinstance(name, str) for name in listed):
            node["properties"] = dict.fromkeys(listed, value)
        elif names.keys() == {"pattern"} and isinstance(names["pattern"], str):
            node["patternProperties"] = {names["pattern"]: value}
        else:
            return
        node["additionalProperties"] = False
    del node["propertyNames"]


def _intersects(node: Schema) -> bool:
    """Whether `node` may hold one value to several object schemas at once."""
    if "$ref" in node and not _LOCAL_REF.match(str(node["$ref"])):
        return True
    shaping = node.keys() & {*_BRANCHES, "$ref"}
    shaped = node.keys() & {*_NESTED, "properties", "patternProperties", "required"} - shaping
    constant = node.keys() & {"const", "enum", "minProperties"}
    parts = node.get("allOf")
    return (
        len(shaping) + bool(shaped) + bool(constant) > 1
        or (isinstance(parts, list) and len(parts) > 1)
        or node.keys() >= {"properties", "patternProperties"}
    )


def _close(node: Schema) -> None:
    """An object that lists its properties gets no others, so its keys can be forced."""
    properties, required = _properties(node), node.get("required", [])
    if properties and isinstance(required, list) and all(str(k) in properties for k in required):
        node.setdefault("additionalProperties", False)
