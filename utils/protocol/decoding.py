"""From a JSON value to a typed request."""

from typing import Any

import msgspec

from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.requests import METHODS, Options, Request, RequestId

# The host's own data: a null inside these means null.
_VERBATIM = frozenset({"tools", "arguments", "schema", "template_args", "prompt"})


def _tidied(value: Any) -> Any:
    """Without nulls, and with 8.0 as 8: a host's arithmetic often gives it."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if isinstance(value, list):
        return [_tidied(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item if key in _VERBATIM else _tidied(item)
            for key, item in value.items()
            if item is not None
        }
    return value


def request_id(value: dict[str, Any]) -> RequestId | None:
    found = value.get("id")
    if found is None or (isinstance(found, str | int) and not isinstance(found, bool)):
        return found
    raise DriverError("id must be a string or an integer")


def method(value: dict[str, Any]) -> type[Request]:
    name = value.get("method")
    if isinstance(name, str) and name in METHODS:
        return METHODS[name]
    problem = "the request has no method" if name is None else f"unknown method {name!r:.80}"
    raise DriverError(f"{problem}; the methods are {', '.join(METHODS)}")


def decode(value: dict[str, Any]) -> Request:
    kind = method(value)
    try:
        request = msgspec.convert(_tidied(value), kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        place = place.replace("`", "").replace("$.", "")
        raise DriverError(f"{place}: {problem:.300}" if problem else str(error)) from None
    options = value.get("options")
    if isinstance(options, dict) and (unknown := options.keys() - Options.__struct_fields__):
        log.note(f"ignoring unknown options: {', '.join(sorted(unknown)):.300}")
    return request
