"""Reduces a schema to the shapes that its values can have, which any notation can write out."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from mlx_driver.backends.grammar.schema.alternatives import (
    RELAXED,
    Alternative,
    Alternatives,
    kinds_of,
    values_of,
)
from mlx_driver.backends.grammar.schema.canonical import (
    BOUNDS,
    PATH,
    Keywords,
    Schema,
    canonical,
    refusal,
    target,
)
from mlx_driver.backends.grammar.schema.leaves import Leaves, complaint_about, extremes
from mlx_driver.backends.grammar.schema.validation import Validator, search
from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.chat.calls.syntax import kind_of
from mlx_driver.utils.protocol.limits import LIMITS

# Keywords that no shape enforces in full.
_CHECKED_LATER = {
    *("uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties"),
    *("minProperties", "maxProperties", "propertyNames", "patternProperties", "except"),
}
_OF_SCALARS = (*BOUNDS, "multipleOf", "minLength", "maxLength", "pattern")


@dataclass(eq=False)
class Choice:
    """A place for a value, which must keep all of `schemas` and may have any of `shapes`."""

    schemas: tuple[Schema, ...]
    shapes: list["Shape"] = field(default_factory=list)


@dataclass(eq=False)
class Constants:
    kind: str
    values: list[Any]


@dataclass(eq=False)
class Scalar:
    """A string or a number, with its rules as a schema that llguidance takes."""

    kind: str
    rules: Keywords


@dataclass(eq=False)
class Array:
    prefix: list[Choice]
    rest: Choice
    least: int
    most: float
    unique: bool
    kind = "array"


@dataclass(eq=False)
class Others:
    """Properties that an object does not list, whose names keep `names` and match no `excluded`."""

    names: Keywords
    excluded: list[str]
    value: Choice


@dataclass(eq=False)
class Object:
    properties: dict[str, Choice]
    required: set[str]
    others: list[Others]
    # Names that `others` cannot have.
    taken: list[str]
    least: int
    most: float
    kind = "object"


Shape = Constants | Scalar | Array | Object


class Shapes:
    """Every shape has some value. Unless they are `exact`, some invalid values fit them too."""

    def __init__(self, schema: Schema, *, only_objects: bool = False) -> None:
        self._canonical = canonical(schema)
        self._alternatives = Alternatives(self._canonical)
        self._leaves = Leaves()
        self._validator: Validator | None = None
        self._choices: dict[tuple[int, ...], Choice] = {}
        self._pending: deque[Choice] = deque()
        self._parts = 0
        self._exact = True
        start = target(self._canonical["$ref"], self._canonical)
        self.root = self._choice([start, *[{"type": ["object"]}] * only_objects])
        while self._pending:
            choice = self._pending.popleft()
            try:
                choice.shapes = self._shapes(choice)
            except RecursionError:
                problem = "its references or branches are nested too deeply"
                raise refusal(_path(choice), problem, "limit_exceeded") from None
        self._prune()
        self.exact = self._exact and self._leaves.exact and self._alternatives.exact

    @property
    def validator(self) -> Validator:
        self._validator = self._validator or Validator(self._canonical)
        return self._validator

    def _choice(self, schemas: list[Schema]) -> Choice:
        # All the places that only refer to one definition are the same place.
        followed = map(self._alternatives.followed, schemas)
        distinct = {id(schema): schema for schema in followed if schema is not True}
        key = tuple(distinct)
        if key not in self._choices:
            self._choices[key] = Choice(tuple(distinct.values()))
            self._pending.append(self._choices[key])
        return self._choices[key]

    def _shapes(self, choice: Choice) -> list[Shape]:
        shapes: list[Shape] = []
        constants: dict[str, dict[str, Any]] = {}
        alternatives = deque(self._alternatives.of_all(choice.schemas))
        branches = 0
        while alternatives:
            stop_if_cancelled()
            parts = alternatives.popleft()
            kinds, listed = kinds_of(parts), [v for p in parts if (v := values_of(p)) is not None]
            self._exact &= not any(part.keys() & _CHECKED_LATER for part in parts)
            for value in self._kept(
                min(listed, key=len, default=[True, False, None]), parts, kinds
            ):
                if isinstance(value, dict | list):
                    alternatives.append((_only(value),))
                else:
                    constants.setdefault(kind_of(value), {})[repr(value)] = value
            if not listed:
                branches += 1
                shapes += self._open_shapes(parts, kinds)
            _enforce("schema_branches", branches, "its branches", _path(choice))
            self._parts += 1 + sum(len(part.get("properties", ())) for part in parts)
            _enforce("schema_parts", self._parts, "the schema's parts", _path(choice))
        return [*shapes, *(Constants(k, list(values.values())) for k, values in constants.items())]

    def _kept(self, values: list[Any], parts: Alternative, kinds: set[str]) -> list[Any]:
        """Those of `values` that keep the parts' other rules."""
        kept = [value for value in values if _kinds_of(value) & kinds]
        for part in parts:
            if (listed := values_of(part)) is not None and listed is not values:
                allowed = set(map(_identity, listed))
                kept = [value for value in kept if _identity(value) in allowed]
            banned = set(map(_identity, part.get("except", ())))
            kept = [value for value in kept if _identity(value) not in banned] if banned else kept
            scalar = {key: part[key] for key in _OF_SCALARS if key in part}
            if scalar and any(type(value) in (str, int, float) for value in kept):
                kept = [value for value in kept if self.validator.accepts(scalar, value)]
        self._exact &= not any(isinstance(value, dict | list) for value in kept)
        return kept

    def _open_shapes(self, parts: Alternative, kinds: set[str]) -> list[Shape]:
        shapes: list[Shape] = []
        if "string" in kinds and (rules := self._leaves.string(parts)):
            shapes.append(Scalar("string", rules))
        for kind in [kind for kind in ("number", "integer") if kind in kinds][:1]:
            if rules := self._leaves.number(kind, parts):
                listed = "enum" in rules
                shapes.append(
                    Constants("integer", rules["enum"]) if listed else Scalar(kind, rules)
                )
        if "array" in kinds:
            shapes.append(self._array(parts))
        if "object" in kinds:
            shapes.append(self._object(parts))
        return shapes

    def _array(self, parts: Alternative) -> Array:
        def at(index: float) -> Choice:
            return self._choice(
                [
                    prefix[int(index)] if index < len(prefix) else part.get("items", True)
                    for part in parts
                    for prefix in [part.get("prefixItems", ())]
                ]
            )

        size = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        counts = extremes(parts, "minItems", "maxItems")
        needed = [part.get("minContains", 1) for part in parts if "contains" in part]
        least = max([counts.get("minItems", 0), *needed])
        unique = any(part.get("uniqueItems") for part in parts)
        prefix = list(map(at, range(size)))
        return Array(prefix, at(math.inf), least, counts.get("maxItems", math.inf), unique)

    def _object(self, parts: Alternative) -> Object:
        required = [name for part in parts for name in part.get("required", ())]
        listed = {name: rule for part in parts for name, rule in part.get("properties", {}).items()}
        naming = [part["propertyNames"] for part in parts if "propertyNames" in part]
        spelled, name_rules = self._names(naming)
        names = list(dict.fromkeys([*listed, *required, *spelled]))
        optional = len(names) - len(set(required))
        _enforce("schema_branches", optional, "its optional properties", _path(Choice(parts)))
        properties = {
            name: self._choice([rule for part in parts for rule in _rules_for(name, part)])
            for name in names
        }
        counts = extremes(parts, "minProperties", "maxProperties")
        least, most = counts.get("minProperties", 0), counts.get("maxProperties", math.inf)

        patterns = list(
            dict.fromkeys(p for part in parts for p in part.get("patternProperties", ()))
        )
        # An object that lists its properties gets no others unless its schema speaks of them. A
        # model that writes one has nearly always mistaken a name.
        closed = (
            any(rule is not False for rule in listed.values())
            and least <= len(names)
            and not any(part is RELAXED or part.get("additionalProperties") for part in parts)
        ) or any(part.get("unevaluatedProperties") is False for part in parts)
        others = []
        for rules in name_rules:
            for pattern in patterns if closed else [*patterns, None]:
                value = self._choice([_rule_for_others(pattern, part) for part in parts])
                own = [] if pattern is None else [{"pattern": pattern}]
                narrowed = rules | {"allOf": [*rules.get("allOf", ()), *own]} if own else rules
                if not own or "Unsatisfiable" not in complaint_about(narrowed):
                    others.append(Others(narrowed, [] if own else patterns, value))
        return Object(properties, set(required), others, names, least, most)

    def _names(self, naming: list[Schema]) -> tuple[list[str], list[Keywords]]:
        """The names that `propertyNames` spells out, and the rules for any others."""
        spelled: list[str] = []
        rules = []
        for parts in self._alternatives.of_all(tuple(naming)):
            kinds = kinds_of(parts) & {"string"}
            if listed := [values for part in parts if (values := values_of(part)) is not None]:
                spelled += self._kept(listed[0], parts, kinds)
            elif kinds and (found := self._leaves.string(parts)):
                rules.append(found)
        return spelled, rules

    def _prune(self) -> None:
        """Drop the shapes that no value has, and those whose values would never end."""
        finished: set[Choice] = set()

        def can_finish(shape: Shape) -> bool:
            if isinstance(shape, Array):
                needed = [*shape.prefix, shape.rest][: shape.least]
                return shape.least <= shape.most and finished.issuperset(needed)
            if isinstance(shape, Object):
                listed = sum(choice in finished for choice in shape.properties.values())
                return (
                    all(shape.properties[name] in finished for name in shape.required)
                    and max(shape.least, len(shape.required)) <= shape.most
                    and (shape.least <= listed or any(o.value in finished for o in shape.others))
                )
            return True

        # A choice is made after those that hold it, so in this order few rounds are needed.
        waiting = list(reversed(self._choices.values()))
        while True:
            for choice in waiting:
                if any(map(can_finish, choice.shapes)):
                    finished.add(choice)
            if len(rest := [c for c in waiting if c not in finished]) == len(waiting):
                break
            waiting = rest
        if self.root not in finished:
            raise _why_empty(self.root, finished)
        for choice in self._choices.values():
            choice.shapes = list(filter(can_finish, choice.shapes))
        for shape in (shape for choice in finished for shape in choice.shapes):
            if isinstance(shape, Object):
                shape.properties = {k: v for k, v in shape.properties.items() if v.shapes}
                shape.others = [others for others in shape.others if others.value.shapes]
            elif isinstance(shape, Array):
                ends = (n for n, item in enumerate([*shape.prefix, shape.rest]) if not item.shapes)
                shape.most = min(shape.most, next(ends, math.inf))


def _enforce(limit: str, amount: int, subject: str, path: str) -> None:
    if amount > (most := getattr(LIMITS, limit)):
        raise refusal(path, f"{subject} are past limits.{limit} ({most})", "limit_exceeded")


def _rules_for(name: str, part: Keywords) -> list[Schema]:
    rules = [part["properties"][name]] if name in part.get("properties", ()) else []
    rules += [
        rule for each, rule in part.get("patternProperties", {}).items() if search(each, name)
    ]
    rules = rules or [part.get("additionalProperties", True)]
    return [*rules, part.get("narrowed", {}).get(name, True)]


def _rule_for_others(pattern: str | None, part: Keywords) -> Schema:
    rule: Schema = part.get("patternProperties", {}).get(
        pattern, part.get("additionalProperties", True)
    )
    return rule


def _only(value: Any) -> Keywords:
    """The schema of one value."""
    if isinstance(value, list):
        items = {"prefixItems": list(map(_only, value)), "items": False, "minItems": len(value)}
        return {"type": ["array"]} | items
    if isinstance(value, dict):
        members = {"properties": {k: _only(v) for k, v in value.items()}, "required": list(value)}
        return {"type": ["object"], "additionalProperties": False} | members
    return {"const": value}


def _kinds_of(value: Any) -> set[str]:
    whole = isinstance(value, float) and value.is_integer()
    return {kind_of(value), *["integer"] * whole}


def _identity(value: Any) -> object:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    return repr(value) if isinstance(value, bool | dict | list) else (value,)


def _path(choice: Choice) -> str:
    paths = (
        schema[PATH] for schema in choice.schemas if isinstance(schema, dict) and PATH in schema
    )
    return str(next(paths, "#"))


def _why_empty(choice: Choice, finished: set[Choice]) -> Exception:
    """Follow what a value would have to hold, down to a place where nothing fits."""
    seen, path = set(), _path(choice)
    while choice not in seen:
        seen.add(choice)
        needed = [
            (name, inner)
            for shape in choice.shapes
            if isinstance(shape, Object)
            for name, inner in shape.properties.items()
            if name in shape.required and inner not in finished
        ]
        if not needed:
            given = (s for s in choice.schemas if isinstance(s, dict))
            rules = ", ".join(key for schema in given for key in schema if key != PATH)
            if False in choice.schemas:
                return refusal(path, "no value is allowed here")
            return refusal(path, f"no value can keep its rules{f' ({rules})' * bool(rules)}")
        name, choice = needed[0]
        path = _path(choice) if _path(choice) != "#" else f"{path}/properties/{name}"
    return refusal(path, "it requires itself, so its value does not end")
