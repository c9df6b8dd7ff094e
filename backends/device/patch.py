"""A change to a library, as data. `backends.model.patches` applies them."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Patch(NamedTuple):
    owner: Any  # A module or a class.
    name: str
    wrap: Callable[[Any], Any]  # From the library's function to the one that takes its place.
    parameters: tuple[str, ...] = ()  # Those that the function must have, in this order.
