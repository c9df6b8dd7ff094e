"""Steps whose graph is built once and then reused, which takes the model's Python out of a step."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.storage import Access, Storage

KEPT = 64
SEEN_BEFORE = 2  # Tracing costs several steps, so a shape must first show that it recurs.


class CompiledSteps:
    def __init__(self, seen_before: int = SEEN_BEFORE) -> None:
        self._seen_before = seen_before
        self._steps: OrderedDict[Hashable, Callable[..., Any] | int] = OrderedDict()
        # What a trace runs. A compiled function must not keep one pass's objects alive.
        self._tracing: tuple[Callable[..., Any], Sequence[Access], Sequence[Storage]] | None = None

    def run(
        self,
        step: Callable[..., Any],
        arguments: tuple[Any, ...],
        accesses: Sequence[Access],
        storages: Sequence[Storage],
    ) -> Any:
        """`step(*arguments)`, which reads the accesses' inputs and updates the storages' arrays."""
        key = arguments[0].shape, tuple(access.signature for access in accesses)
        known = self._steps.pop(key, 0)
        if isinstance(known, int):
            known = known + 1 if known < self._seen_before else self._compile()
        self._steps[key] = known
        if len(self._steps) > KEPT:
            self._steps.popitem(last=False)
        if isinstance(known, int):
            return step(*arguments)
        stored = [storage.arrays for storage in storages]
        self._tracing = step, accesses, storages
        try:
            result, stored = known(arguments, [access.inputs for access in accesses], stored)
        finally:
            self._tracing = None
            for storage, arrays in zip(storages, stored, strict=True):
                storage.arrays = arrays
        return result

    def _compile(self) -> Callable[..., Any]:
        def traced(arguments: tuple[Any, ...], inputs: list[Any], stored: list[Any]) -> Any:
            assert self._tracing
            step, accesses, storages = self._tracing
            for access, own, storage, arrays in zip(
                accesses, inputs, storages, stored, strict=True
            ):
                access.inputs, storage.arrays = own, arrays
            return step(*arguments), [storage.arrays for storage in storages]

        compiled: Callable[..., Any] = mx.compile(traced)
        return compiled
