"""Python types and JSON Schemas: to a grammar, and back to a value.

A type that involves pydantic is read by pydantic, which is imported only then. msgspec reads the
others: dataclasses, TypedDicts, Structs, enums and the generic aliases of these.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_type_hints, is_typeddict

import msgspec

from mlx_driver.client.errors import DriverError

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Parsed = TypeVar("Parsed", default=Any)
else:  # A TypeVar has no default before Python 3.13, and only type checkers need it.
    from typing import TypeVar

    Parsed = TypeVar("Parsed")

JsonSchema = Mapping[str, Any]
_PYDANTIC = ("pydantic", "annotated_types")


class Schema(NamedTuple):
    """`parse` takes JSON text, and raises ValueError where that does not fit."""

    json_schema: JsonSchema
    parse: Callable[[str], Any]


def _involves_pydantic(kind: Any, seen: set[int]) -> bool:
    if id(kind) in seen:
        return False
    seen.add(id(kind))
    if hasattr(kind, "__pydantic_core_schema__") or any(
        str(getattr(each, "__module__", "")).startswith(_PYDANTIC) for each in (kind, type(kind))
    ):
        return True
    members = list(get_args(kind))
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_typeddict(kind)):
        members += get_type_hints(kind, include_extras=True).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        members += [field.default for field in dataclasses.fields(kind)]
    return any(_involves_pydantic(member, seen) for member in members)


def _inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """Chat templates look for a tool's `properties` at the top, not behind a reference."""
    if not (reference := schema.pop("$ref", None)):
        return schema
    name, definitions = reference.rpartition("/")[2], schema.pop("$defs")
    top = definitions[name]
    if json.dumps(reference) not in json.dumps(definitions, default=str):
        del definitions[name]
    return {**top, **schema, **({"$defs": definitions} if definitions else {})}


@lru_cache(256)
def _of_type(kind: Any) -> Schema:
    if _involves_pydantic(kind, set()):
        from pydantic import TypeAdapter

        adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
        return Schema(_inlined(adapter.json_schema()), adapter.validate_json)
    return Schema(_inlined(msgspec.json.schema(kind)), msgspec.json.Decoder(kind).decode)


def schema_of(schema: object, subject: str = "schema") -> Schema:
    """The driver has enforced a JSON Schema already. A type may ask for more, or transform."""
    if isinstance(schema, Mapping):
        return Schema(schema, json.loads)
    try:
        return _of_type(schema)
    except Exception as error:  # Each library has its own errors for a type that it cannot read.
        raise DriverError(f"{subject}: it cannot be written as a JSON Schema: {error}") from error
