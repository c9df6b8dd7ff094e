"""Keeps what a model stores on itself for one request from reaching the others.

mlx-vlm's models are written for one request at a time. Some keep its positions or its image on the
model, and one swaps its weights when it sees an image.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn

_ABSENT = object()


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **module}


def _assign(module: nn.Module, name: str, value: Any) -> None:
    if value is _ABSENT:
        module.pop(name, None)
        vars(module).pop(name, None)
    else:
        setattr(module, name, value)


class OwnAttributes:
    """One request's values for the attributes that it has changed."""

    def __init__(self) -> None:
        self._changes: dict[int, tuple[nn.Module, dict[str, Any]]] = {}

    def of(self, module: nn.Module) -> dict[str, Any]:
        return self._changes.get(id(module), (module, {}))[1]

    @contextmanager
    def applied(self, watched: Iterable[nn.Module]) -> Iterator[None]:
        """They are on the model meanwhile, and what changes on the `watched` modules joins them."""
        modules = {id(each): each for each in (*watched, *(x[0] for x in self._changes.values()))}
        shared = {key: _attributes(module) for key, module in modules.items()}
        for module, values in self._changes.values():
            for name, value in values.items():
                _assign(module, name, value)
        try:
            yield
        finally:
            self._changes = {}
            for key, module in modules.items():
                before, after = shared[key], _attributes(module)
                changed = {
                    name: value
                    for name in before.keys() | after.keys()
                    if (value := after.get(name, _ABSENT)) is not before.get(name, _ABSENT)
                }
                for name in changed:
                    _assign(module, name, before.get(name, _ABSENT))
                if changed:
                    self._changes[key] = module, changed
