"""Multiplies out a schema's references, unions and conditions.

The result is a list of alternatives. Each is a tuple of schemas whose own keywords must all hold.
Where a condition cannot be put that way, or gives too many alternatives, it is left out, and the
finished value has to be checked.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from mlx_driver.backends.grammar.schema.canonical import PATH, Keywords, Schema, refusal, target
from mlx_driver.utils.chat.calls.syntax import KINDS
from mlx_driver.utils.protocol.limits import LIMITS

Alternative = tuple[Keywords, ...]

# Marks an alternative from which a part of the schema was left out.
RELAXED: Keywords = {}
_MOST_COMBINATIONS = 64
_MOST_EXCLUSIONS = 8


def kinds_of(alternative: Alternative) -> set[str]:
    kinds = set(KINDS)
    for part in alternative:
        if "type" in part:
            kinds &= {*part["type"], *(["integer"] if "number" in part["type"] else [])}
    return kinds


def values_of(part: Schema) -> list[Any] | None:
    if isinstance(part, bool):
        return None
    values: list[Any] | None = [part["const"]] if "const" in part else part.get("enum")
    return values


class Alternatives:
    def __init__(self, root: Keywords) -> None:
        self._root = root
        self._known: dict[int, tuple[Schema, list[Alternative]]] = {}
        self.exact = True

    def of_all(self, schemas: tuple[Schema, ...]) -> list[Alternative]:
        alternatives: list[Alternative] = [()]
        for schema in schemas:
            alternatives = self._both(alternatives, self._of(schema))
        return alternatives

    def _of(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [()] if schema else []
        if id(schema) not in self._known:
            # A schema that refers to itself without going into a value adds nothing that way.
            self._known[id(schema)] = schema, []
            alternatives: list[Alternative] = [(schema,)]
            for factor in self._factors(schema):
                alternatives = self._both(alternatives, factor)
            self._known[id(schema)] = schema, alternatives
        return self._known[id(schema)][1]

    def _any(self, schemas: list[Schema], path: str) -> list[Alternative]:
        union: dict[tuple[int, ...], Alternative] = {}
        for alternative in chain.from_iterable(map(self._of, schemas)):
            union[tuple(map(id, alternative))] = alternative
            if len(union) > LIMITS.schema_parts:
                problem = f"its branches are past limits.schema_parts ({LIMITS.schema_parts})"
                raise refusal(path, problem, "limit_exceeded")
        return list(union.values())

    def _both(self, firsts: list[Alternative], seconds: list[Alternative]) -> list[Alternative]:
        most = max(len(firsts), len(seconds), _MOST_COMBINATIONS)
        if len(firsts) * len(seconds) <= 16 * most:
            pairs = (_joined(first, second) for first in firsts for second in seconds)
            crossed = min(len(firsts), len(seconds)) > 1
            if len(both := list(filter(_plausible, pairs) if crossed else pairs)) <= most:
                return both
        self.exact = False
        return [_joined(first, (RELAXED,)) for first in firsts]

    def _factors(self, schema: Keywords) -> Iterator[list[Alternative]]:
        path = schema.get(PATH, "#")
        if "$ref" in schema:
            yield self._of(target(schema["$ref"], self._root))
        yield from map(self._of, schema.get("allOf", ()))
        if "anyOf" in schema:
            yield self._any(schema["anyOf"], path)
        if "oneOf" in schema:
            self.exact = False
            yield self._any(self._exclusive(schema["oneOf"]), path)
        if "not" in schema:
            yield self._of(self._opposite(schema["not"]))
        if "if" in schema:
            met = {"allOf": [schema["if"], schema.get("then", True)]}
            unmet = {"allOf": [self._opposite(schema["if"]), schema.get("else", True)]}
            yield self._any([met, unmet], path)
        for name, rule in schema.get("dependentSchemas", {}).items():
            present = {"type": ["object"], "required": [name], "allOf": [rule]}
            yield self._any([{"properties": {name: False}}, present], path)

    def _exclusive(self, branches: list[Schema]) -> list[Schema]:
        """The branches of a oneOf, narrowed so that a value seldom matches two."""
        tags = self._tags(branches)
        narrowed: list[Schema] = []
        for branch in branches:
            rules: list[Schema] = [branch, *({"required": [tag]} for tag in tags[:1])]
            if len(branches) <= _MOST_EXCLUSIONS:
                others = (other for other in branches if other is not branch)
                rules += [self._opposite(other) for other in others if _only_requires(other)]
            narrowed.append({"allOf": rules} if len(rules) > 1 else branch)
        return narrowed

    def _tags(self, branches: list[Schema]) -> list[str]:
        """The properties whose constants tell the objects apart. One with a default is optional."""
        objects = [
            {
                name: repr(values)
                for part in alternative
                for name, rule in part.get("properties", {}).items()
                if len(values := values_of(self.followed(rule)) or ()) == 1
            }
            for alternative in chain.from_iterable(map(self._of, branches))
            if "object" in kinds_of(alternative)
        ]
        shared = [name for name in next(iter(objects), ()) if all(name in o for o in objects)]
        return [name for name in shared if len({each[name] for each in objects}) > 1]

    def followed(self, schema: Schema) -> Schema:
        bare = isinstance(schema, dict) and schema.keys() - {PATH} == {"$ref"}
        return target(schema["$ref"], self._root) if bare and isinstance(schema, dict) else schema

    def _opposite(self, schema: Schema, depth: int = 0) -> Schema:
        """A schema for the values that fail `schema`, or else for more than those."""
        if isinstance(schema, bool):
            return not schema
        self.exact = False
        ways: list[Schema] = []
        for key, value in schema.items():
            if key == "required":
                ways += [{"type": ["object"], "properties": {name: False}} for name in value]
            elif key == "type":
                ways.append({"type": sorted(KINDS - kinds_of((schema,)))})
            elif key in ("const", "enum"):
                ways.append({"except": values_of(schema)})
            elif key == "properties":
                for name, rule in value.items():
                    wrong = {name: self._opposite(rule, depth)}
                    ways.append({"type": ["object"], "required": [name], "narrowed": wrong})
            elif key == "not":
                ways.append(value)
            elif key in ("anyOf", "allOf"):
                opposites = [self._opposite(each, depth) for each in value]
                ways.append({"allOf" if key == "anyOf" else "anyOf": opposites})
            elif key == "$ref" and depth < 2:
                ways.append(self._opposite(target(value, self._root), depth + 1))
            elif key not in (PATH, "format"):
                return True
        return {"anyOf": ways}


def _joined(first: Alternative, second: Alternative) -> Alternative:
    return tuple({id(part): part for part in (*first, *second)}.values())


def _only_requires(schema: Schema) -> bool:
    return isinstance(schema, dict) and {"required"} == schema.keys() - {PATH, "type"}


def _plausible(alternative: Alternative) -> bool:
    """False for the contradictions that several conditions on one property give."""
    if not (kinds := kinds_of(alternative)) or kinds != {"object"}:
        return bool(kinds)
    for name in {name for part in alternative for name in part.get("required", ())}:
        rules = [p[key][name] for p in alternative for key in _BY_NAME if name in p.get(key, ())]
        lists = [values for rule in rules if (values := values_of(rule)) is not None]
        ways = [rule["anyOf"] for rule in rules if isinstance(rule, dict) and "anyOf" in rule]
        banned = [
            v
            for way in ways
            if len(way) == 1 and isinstance(way[0], dict)
            for v in way[0].get("except", ())
        ]
        possible = (
            all(v in values for values in lists) and v not in banned
            for v in min(lists, key=len, default=[])
        )
        if False in rules or (lists and not any(possible)):
            return False
    return True


# `narrowed` is `properties` that do not count as the object's own list of them.
_BY_NAME = ("properties", "narrowed")
