"""Tools: plain functions described by their signatures, or definitions given as they are."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from mlx_driver.client.errors import DriverError
from mlx_driver.client.schemas import Schema, schema_of


def _arguments_type(function: Callable[..., Any]) -> type:
    """The function's parameters as a dataclass, which both pydantic and msgspec can read."""
    fields = []
    bound = function.keywords if isinstance(function, partial) else {}
    for name, each in inspect.signature(function, eval_str=True).parameters.items():
        if each.kind is each.POSITIONAL_ONLY:
            raise TypeError(f"its parameter {name} cannot be given by name")
        # What the caller has bound, such as a user's id, is not the model's to choose.
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or name in bound:
            continue
        if each.default is each.empty:
            field = dataclasses.field()
        elif each.default.__hash__ is None:
            field = dataclasses.field(default_factory=partial(copy.copy, each.default))
        else:
            field = dataclasses.field(default=each.default)
        fields.append((name, Any if each.annotation is each.empty else each.annotation, field))
    return dataclasses.make_dataclass("Arguments", fields, kw_only=True)


class Tool:
    """A function that a model may call. Use this to give one another name or description.

    `parameters` is a JSON Schema, for a function whose signature does not say what it takes.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        inner = function.func if isinstance(function, partial) else function
        self.function = function
        self.name: str = name or getattr(inner, "__name__", type(inner).__name__)
        self.description = (inspect.getdoc(inner) or "") if description is None else description
        self._parameters = parameters

    @cached_property
    def _schema(self) -> Schema:
        if self._parameters is not None:
            return schema_of(self._parameters)
        try:
            kind = _arguments_type(self.function)
        except (TypeError, ValueError, NameError) as error:
            raise DriverError(f"tool {self.name}: {error}") from error
        described, parse = schema_of(kind, f"tool {self.name}")
        # These two describe the stand-in dataclass, and would only lengthen the prompt.
        own = {key: each for key, each in described.items() if key not in ("title", "description")}
        if not own.get("properties"):  # Otherwise it would allow any object.
            own["additionalProperties"] = False
        return Schema(own, lambda text: vars(parse(text)))

    @property
    def definition(self) -> dict[str, Any]:
        """The tool in OpenAI's shape."""
        described = {"name": self.name, "description": self.description}
        return {
            "type": "function",
            "function": described | {"parameters": self._schema.json_schema},
        }

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The call, with each argument made into its annotated type."""
        return partial(self.function, **self._schema.parse(json.dumps(arguments)))


AnyTool = Tool | Callable[..., Any] | Mapping[str, Any]


def encode_tool(tool: AnyTool) -> Mapping[str, Any]:
    if isinstance(tool, Mapping):
        definition = tool.get("function", tool)
        parameters = definition.get("parameters") if isinstance(definition, Mapping) else None
        if parameters is None or isinstance(parameters, Mapping):
            return tool if "function" in tool else {"type": "function", "function": tool}
        described = schema_of(parameters, f"tool {definition.get('name')}").json_schema
        return {"type": "function", "function": {**definition, "parameters": described}}
    return as_tool(tool).definition


def as_tool(tool: AnyTool) -> Tool:
    if isinstance(tool, Tool):
        return tool
    if not callable(tool):
        raise DriverError(f"tools: expected a function or a Tool, and got {tool!r:.80}")
    return Tool(tool)
