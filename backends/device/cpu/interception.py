"""Lets stand-ins through two places where MLX would refuse them before asking them anything.

Both changes last only while a pass is recorded, and neither alters what real arrays do.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.cpu.recording import Integers
from mlx_driver.backends.device.cpu.tensor import Symbol


class _PassesIntegers(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, mx.array)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        copies = len(arguments) == 1 and not options and type(arguments[0]) is Integers
        return arguments[0] if copies else mx.array(*arguments, **options)


def _yielding(stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: NotImplemented if type(b) is Symbol else stock(a, b)


@contextmanager
def admitting_stand_ins(modules: Iterable[ModuleType]) -> Iterator[None]:
    """For `constant * activation` anywhere, and for `mx.array(offset)` in the model's files."""
    view = SimpleNamespace(**vars(mx) | {"array": _PassesIntegers("array", (), {})})
    changes: list[tuple[Any, str, Any]] = [
        (module, "mx", view) for module in modules if vars(module).get("mx") is mx
    ]
    for name in ("__add__", "__sub__", "__mul__", "__truediv__"):
        changes.append((mx.array, name, _yielding(getattr(mx.array, name))))
    with ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)
        yield
