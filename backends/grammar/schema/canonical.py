"""Rewrites a schema of any draft as one of draft 2020-12 that has only the keywords that matter.

Every reference then points into the root's `$defs`, and every schema's `$comment` is its path in
what the caller sent.
"""

import math
import re
from collections import deque
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from mlx_driver.utils.chat.calls.syntax import KINDS
from mlx_driver.utils.errors import Code, DriverError

Keywords = dict[str, Any]
Schema = Keywords | bool

PATH = "$comment"
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_NESTED = (
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_COUNTS = [
    end + of for end in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")
]
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_PLAIN = {"enum": list, "pattern": str, "format": str, "uniqueItems": bool}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Tools are often described with the names of Python's types.
_TYPE_NAMES = {kind: kind for kind in KINDS} | {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean"},
    **{"dict": "object", "list": "array", "tuple": "array", "none": "null"},
}
# Generators write the largest integer of their language to mean no limit.
_LARGEST_COUNT = 1 << 24
_OLD_DRAFT = re.compile("draft-0[3-7]")


def refusal(path: str, problem: str, code: Code = "invalid_request") -> DriverError:
    return DriverError(f"at {path:.200}: {problem:.200}", code)


def canonical(schema: Schema) -> Keywords:
    return _Reader(schema).read_all()


def target(reference: str, root: Keywords) -> Schema:
    """What a canonical schema's `$ref` points to."""
    schema: Schema = root["$defs"][reference.rpartition("/")[2]]
    return schema


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        draft = root.get("$schema") if isinstance(root, dict) else None
        # Before 2019, a reference replaced the keywords beside it.
        self._references_stand_alone = bool(_OLD_DRAFT.search(str(draft)))
        self._numbers: dict[int, str] = {}
        self._pending: deque[tuple[str, Any, str, str]] = deque()
        self._named: dict[str, Any] | None = None

    def read_all(self) -> Keywords:
        root = self._refer(self._root, "#", "")
        definitions = {}
        while self._pending:
            number, node, path, base = self._pending.popleft()
            definitions[number] = self._read(node, path, base)
        return {"$ref": root, "$defs": definitions, PATH: "#"}

    def _refer(self, node: Any, path: str, base: str) -> str:
        # Following a chain of bare references here keeps every later walk shallow.
        seen = set()
        while isinstance(node, dict) and node.keys() == {"$ref"} and id(node) not in seen:
            seen.add(id(node))
            node, path, base = self._resolve(node["$ref"], path, base)
        if id(node) not in self._numbers:
            self._numbers[id(node)] = str(len(self._numbers))
            self._pending.append((self._numbers[id(node)], node, path, base))
        return f"#/$defs/{self._numbers[id(node)]}"

    def _read(self, node: Any, path: str, base: str) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise refusal(path, "a schema must be an object or a boolean")
        base = _base_of(node, base)
        schema: Keywords = {PATH: path}
        for key in _REFERENCES:
            if key in node:
                schema["$ref"] = self._refer(*self._resolve(node[key], path, base))
                if self._references_stand_alone:
                    return schema
        for key, value in _modern(node).items():
            where = f"{path}/{key}"
            if key in _NESTED:
                schema[key] = self._read(value, where, base)
            elif key in _MAPS:
                members = _expect(value or {}, dict, where).items()
                schema[key] = {k: self._read(v, f"{where}/{k}", base) for k, v in members}
            elif key in _LISTS:
                items = enumerate(_expect(value, list, where))
                schema[key] = [self._read(item, f"{where}/{n}", base) for n, item in items]
            else:
                schema |= _plain(key, value, where)
        if "const" in schema and "enum" in schema:  # Later steps take a schema to have one list.
            schema["allOf"] = [*schema.get("allOf", ()), {"enum": schema.pop("enum"), PATH: path}]
        return schema

    def _resolve(self, reference: Any, path: str, base: str) -> tuple[Any, str, str]:
        """The schema that a reference names, its path and its base. Nothing is ever fetched."""
        reference = _expect(reference, str, f"{path}/$ref")
        address, fragment = _joined(base, reference), unquote(urldefrag(reference).fragment)
        # Many schemas give their parts ids, and still mean `#/...` to start from the root.
        local = reference.startswith("#")
        own = local and base == _base_of(self._root, "")
        pointer = not fragment or fragment.startswith("/")
        if pointer:
            address = urldefrag(address).url
        starts = [] if own and pointer else [(self._resources().get(address), address)]
        for node, start in starts + [(self._root, "")] * (local and pointer):
            for step in fragment.split("/")[1:] if pointer else ():
                start = start or _base_of(node, start)
                node = _child(node, step.replace("~1", "/").replace("~0", "~"))
            if node is not None:
                return node, reference, urldefrag(start).url
        remote = not local and address not in self._resources()
        problem = "is in another document" if remote else "does not exist"
        code: Code = "unsupported" if remote else "invalid_request"
        raise refusal(f"{path}/$ref", f"{reference} {problem}", code)

    def _resources(self) -> dict[str, Any]:
        """The schemas that have an id or an anchor, by their address."""
        if self._named is None:
            self._named = {"": self._root}
            pending: list[tuple[Any, str]] = [(self._root, "")]
            for node, base in pending:
                if isinstance(node, dict):
                    if isinstance(name := node.get("$id", node.get("id")), str):
                        self._named.setdefault(_joined(base, name), node)
                    base = _base_of(node, base)
                    if isinstance(name := node.get("$anchor", node.get("$dynamicAnchor")), str):
                        self._named.setdefault(_joined(base, f"#{name}"), node)
                children = node.values() if isinstance(node, dict) else node
                pending += [(child, base) for child in children if isinstance(child, dict | list)]
        return self._named


def _joined(base: str, reference: str) -> str:
    try:
        joined = base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference
    return joined.removesuffix("#")


def _base_of(node: Any, base: str) -> str:
    name = node.get("$id", node.get("id")) if isinstance(node, dict) else None
    return _joined(base, name).partition("#")[0] if isinstance(name, str) else base


def _child(node: Any, key: str) -> Any:
    if isinstance(node, list):
        return node[int(key)] if key.isdecimal() and int(key) < len(node) else None
    return node.get(key) if isinstance(node, dict) else None


def _modern(given: Keywords) -> Keywords:
    """The same keywords as draft 2020-12 spells them."""
    node = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(properties := node.get("properties"), dict):
        flagged = [
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if flagged:
            node.setdefault("required", flagged)
    for keyword in ("dependencies", "dependentRequired"):
        for name, needs in rules.items() if isinstance(rules := node.get(keyword), dict) else ():
            needs = [needs] if isinstance(needs, str) else needs
            rule = {name: {"required": needs} if isinstance(needs, list) else needs}
            node["dependentSchemas"] = {**node.get("dependentSchemas", {}), **rule}
    return node


def _plain(key: str, value: Any, path: str) -> Keywords:
    """A keyword that holds no schema. Annotations and unknown keywords give nothing."""
    if key == "type":
        names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
        if unknown := [name for name in names if name not in _TYPE_NAMES and name != "any"]:
            raise refusal(path, f"{unknown[0]} is not a type")
        return {} if "any" in names else {key: [_TYPE_NAMES[name] for name in names]}
    if key == "required":
        return {key: [_expect(name, str, path) for name in _expect(value, list, path)]}
    if key in (*_COUNTS, *BOUNDS, "multipleOf"):
        if type(value) not in (int, float) or (type(value) is float and not math.isfinite(value)):
            raise refusal(path, "it must be a number")
        if (key in _COUNTS and value < 0) or (key == "multipleOf" and value <= 0):
            raise refusal(path, "it must be positive")
        if key in _COUNTS and value > _LARGEST_COUNT:
            if key.startswith("min"):
                raise refusal(path, "no reply can be that long")
            return {}
        return {key: int(value) if key in _COUNTS else value}
    if key in _PLAIN:
        return {key: _expect(value, _PLAIN[key], path)}
    return {key: value} if key == "const" else {}


def _expect(value: Any, kind: type, path: str) -> Any:
    if not isinstance(value, kind):
        names = {dict: "an object", list: "a list", str: "a string", bool: "a boolean"}
        raise refusal(path, f"it must be {names[kind]}")
    return value
