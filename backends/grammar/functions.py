"""A tool's parameters, in the form that the grammar and the reader of calls need."""

from functools import lru_cache
from typing import Any

import msgspec

from mlx_driver.backends.grammar.schema.shapes import Choice, Object, Shapes
from mlx_driver.utils.chat.calls.tools import Definitions
from mlx_driver.utils.errors import DriverError

_OBJECT = ("object", "dict")
_WIDENING = ("required", "patternProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf")


class Function:
    def __init__(self, parameters: dict[str, Any]) -> None:
        if isinstance(kind := parameters.get("type"), str) and kind.lower() not in _OBJECT:
            raise DriverError("its parameters must describe an object")
        # An empty list of properties is how a tool says that it takes no arguments.
        if parameters.get("properties") == {} and not any(map(parameters.get, _WIDENING)):
            parameters = {"additionalProperties": False} | parameters
        shapes = Shapes(parameters, only_objects=True)
        self._validator = shapes.validator
        self.shapes = [shape for shape in shapes.root.shapes if isinstance(shape, Object)]
        self.keys = list(dict.fromkeys(key for shape in self.shapes for key in shape.properties))
        self.takes_others = any(shape.others for shape in self.shapes)

    def takes_text(self, key: str) -> bool:
        kinds = self._kinds(key)
        return "string" in kinds or not kinds

    def takes_literals(self, key: str) -> bool:
        return self._kinds(key) != {"string"}

    def takes(self, key: str, value: Any) -> bool:
        accepts, choices = self._validator.accepts, self._choices(key)
        return not choices or any(all(accepts(s, value) for s in c.schemas) for c in choices)

    def problem(self, arguments: dict[str, Any]) -> str | None:
        return self._validator.problem(arguments)

    def _choices(self, key: str) -> list[Choice]:
        return [
            choice
            for shape in self.shapes
            for choice in (
                [shape.properties[key]]
                if key in shape.properties
                else [o.value for o in shape.others]
            )
        ]

    def _kinds(self, key: str) -> set[str]:
        return {shape.kind for choice in self._choices(key) for shape in choice.shapes}


@lru_cache(maxsize=512)
def _function(parameters: bytes) -> Function:
    """Agents add and remove tools as they go, and most stay the same."""
    return Function(msgspec.json.decode(parameters))


def functions_of(definitions: Definitions) -> dict[str, Function]:
    functions = {}
    for name, definition in definitions.items():
        try:
            functions[name] = _function(msgspec.json.encode(definition["parameters"]))
        except DriverError as error:
            raise DriverError(f"the tool {name!r:.80}: {error}", error.code) from error
    return functions
