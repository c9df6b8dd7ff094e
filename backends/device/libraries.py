"""Calls into mlx-lm and mlx-vlm, which are imported only when they are needed."""

import importlib
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def lm_module(name: str) -> ModuleType:
    """Import `mlx_lm.<name>`."""
    return importlib.import_module(f"mlx_lm.{name}")


def with_globals(function: Any, **names: object) -> Callable[..., Any]:
    """A copy of a library function that sees `names` in place of its module's own."""
    if missing := names.keys() - function.__globals__.keys():
        raise AttributeError(f"{function.__module__} no longer has {min(missing)}")
    copy = FunctionType(
        function.__code__,
        function.__globals__ | names,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
