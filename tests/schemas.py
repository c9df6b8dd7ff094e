"""Varied JSON Schemas: seeded random ones, pydantic's own output, and the shapes zod emits."""

import datetime
import decimal
import enum
import random
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

KEYS = ["id", "name", "a b", 'say "hi"', "größe", "日本", "$ref", "type", "title", "<think>", "x/y"]
PATTERNS = [r"^[a-z]{2,5}$", r"^\d{3}-\d{2}$", r"^(on|off)$", r'^["\\/]{1,3}$', r"^#[0-9A-F]{6}$"]
CONSTANTS = [None, True, 0, -7, 2.5, "", "red", "<|im_end|>", "é\n", [1, "a"], {"k": None}]


def record(properties, optional=(), **extra):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required} | extra


def _scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["integer", "null"]},
            {"type": "number"},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 900)},
            {"type": "integer", "multipleOf": rng.randint(2, 9), "minimum": low, "maximum": 99},
            {"type": "number", "exclusiveMinimum": low / 4, "maximum": low / 4 + 3},
            {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 9)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
            {"enum": rng.sample(CONSTANTS, 3)},
            {"const": rng.choice(CONSTANTS)},
        ]
    )


def random_schema(rng, depth):
    if depth == 0:
        return _scalar(rng)

    def inner():
        return random_schema(rng, rng.randrange(depth))

    def fields():
        return {key: inner() for key in rng.sample(KEYS, rng.randint(1, 3))}

    match rng.randrange(8):
        case 0:
            return {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 3}
        case 1:
            return {"type": "array", "prefixItems": [inner(), inner()], "items": False}
        case 2:
            return {"anyOf": [inner(), inner()]}
        case 3:
            return {"oneOf": [record({"kind": {"const": tag}} | fields()) for tag in "ab"]}
        case 4:
            closed = record({"left": inner(), "right": True}, additionalProperties=False)
            return {"allOf": [closed, record({"right": inner()})]}
    return record(fields(), optional=rng.sample(KEYS, 4))


Short = Annotated[str, Field(max_length=6)]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: Short = "Rex"


class Owner(BaseModel):
    """Someone with a pet."""

    pet: Cat | Dog = Field(discriminator="kind")
    colour: Colour | None = Field(None, description="Of the coat", examples=["red"])


class Tree(BaseModel):
    value: int = Field(gt=0, lt=100)
    left: "Tree | None" = None


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    key: uuid.UUID
    day: datetime.date
    price: decimal.Decimal
    size: tuple[bool, Literal[1, 2, 3]]
    blob: bytes = Field(max_length=4)


PYDANTIC = [
    TypeAdapter(kind).json_schema()
    for kind in (
        *(Colour, Cat, Owner, Tree, Order, datetime.datetime, decimal.Decimal),
        dict[Colour, bool],
        dict[Annotated[str, Field(pattern=r"^k\d$")], bool],
        Annotated[list[Owner], Field(max_length=2)],
        Annotated[Cat | Dog, Field(discriminator="kind")] | None,
    )
]

_SAFE = 2**53 - 1
_SHORT = {"type": "string", "maxLength": 6}
_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
_ZOD_4 = [
    {"type": "integer", "minimum": -_SAFE, "maximum": _SAFE},
    {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {"type": "string", "format": "email", "pattern": _EMAIL, "maxLength": 16},
    {"type": "string", "format": "nanoid", "pattern": "^[a-zA-Z0-9_-]{21}$"},
    {"anyOf": [_SHORT, {"type": "null"}], "default": None},
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
    {
        "type": "object",
        "propertyNames": {"type": "string", "enum": ["a", "b"]},
        "additionalProperties": {"type": "boolean"},
        "required": ["a", "b"],
    },
    {"oneOf": [record({"t": {"type": "string", "const": t}, t: _SHORT}) for t in "xy"]},
    {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
]
_ZOD_3 = [
    {"anyOf": [{"not": {}}, _SHORT]},
    {"type": "array", "items": [_SHORT, {"type": "boolean"}], "minItems": 2, "maxItems": 2},
    record({"a": _SHORT, "b": {"$ref": "#/properties/value/properties/a"}}),
    {"type": ["boolean", "null"], "description": "Whether it is known"},
]
ZOD = [
    record({"value": shape}, additionalProperties=False) | {"$schema": draft}
    for draft, shapes in (
        ("https://json-schema.org/draft/2020-12/schema", _ZOD_4),
        ("http://json-schema.org/draft-07/schema#", _ZOD_3),
    )
    for shape in shapes
]

RANDOM = [random_schema(random.Random(seed), 1 + seed % 3) for seed in range(200)]
SCHEMAS = [*PYDANTIC, *ZOD, *RANDOM]
