"""Imports mlx-lm without the parts of it that the driver never calls.

Importing it the ordinary way loads transformers and huggingface_hub, which more than doubles the
time to a first token, and sets the open-file limit to a fixed value. The finder here runs the same
modules with those few imports replaced by functions that import on their first call.
"""

import builtins
import importlib
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

# For each module, the modules whose `from ... import` it can do without until a call needs them.
_DEFERRED = {
    "mlx_lm": {"mlx_lm.convert", "mlx_lm.generate", "mlx_lm.utils"},
    "mlx_lm.utils": {"huggingface_hub", "mlx_lm.tokenizer_utils"},
    "mlx_lm.tuner": {"mlx_lm.tuner.trainer"},
}


def _on_first_call(module: str, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(module), name)(*args, **kwargs)

    return call


def _raise_limit(kind: int, wanted: tuple[int, int]) -> None:
    """Checkpoints with many shards need the descriptors, but a higher limit is the user's."""
    soft, hard = resource.getrlimit(kind)
    target = wanted[0] if hard == resource.RLIM_INFINITY else min(wanted[0], hard)
    if soft != resource.RLIM_INFINITY and soft < target:
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (target, hard))


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # `mlx_lm.generate` is a function. Importing the submodule of that name must not hide it.
        if not (isinstance(value, ModuleType) and callable(vars(self).get(name))):
            super().__setattr__(name, value)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        classes: dict[str, str] = {}
        deferred: set[str] = set()

        def find_class(name: str) -> object:
            if name not in classes:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return getattr(importlib.import_module(classes[name]), name)

        def import_(
            name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0
        ) -> object:
            source = resolve_name("." * level + name, module.__package__)
            if source == "resource":
                return SimpleNamespace(**vars(resource) | {"setrlimit": _raise_limit})
            if names and source in _DEFERRED[self.name]:
                deferred.add(source)
                classes.update({each: source for each in names if each[0].isupper()})
                return SimpleNamespace(**{each: _on_first_call(source, each) for each in names})
            return builtins.__import__(name, scope, local, names, level)

        own = vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
        module.__class__ = _Package
        super().exec_module(module)
        own["__import__"] = builtins.__import__  # What its functions import, they get as it is.
        if missing := _DEFERRED[self.name] - deferred:
            raise ImportError(f"{self.name} no longer imports {min(missing)} as the driver expects")
        # These modules only annotate with a deferred class, or export it. Others need the real one.
        for name in classes:
            delattr(module, name)
        vars(module)["__getattr__"] = find_class


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _DEFERRED else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
