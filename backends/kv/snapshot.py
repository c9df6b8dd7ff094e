"""The model's own cache objects as named arrays, which can be kept, stored and put back."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

# Recurrent state at one position. Its arrays are never written to.
Snapshot = dict[str, mx.array]

SHAPE = "shape"  # The entry that says, as JSON, where each array and plain value belongs.


def capture(caches: Sequence[Any], array: Callable[[Any], mx.array]) -> Snapshot:
    arrays: Snapshot = {}

    def pack(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if hasattr(value, "shape"):
            # A new handle, which later writes do not reach, on no more memory than it needs.
            arrays[name := str(len(arrays))] = mx.contiguous(array(value))
            return {"array": name}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": [pack(item) for item in value]}
        return {"fields": {key: pack(item) for key, item in getattr(value, "__dict__", {}).items()}}

    shape = json.dumps([pack(cache) for cache in caches]).encode()
    return arrays | {SHAPE: mx.array(np.frombuffer(shape, np.uint8))}


def apply(caches: Sequence[Any], snapshot: Snapshot) -> None:
    def unpack(packed: Any, current: Any) -> Any:
        match packed:
            case {"array": name}:
                return mx.array(snapshot[name])
            case {"list": items} | {"tuple": items}:
                olds = current if isinstance(current, list | tuple) else []
                values = [
                    unpack(x, olds[i] if i < len(olds) else None) for i, x in enumerate(items)
                ]
                return values if "list" in packed else tuple(values)
            case {"fields": fields}:
                for key, item in fields.items():
                    vars(current)[key] = unpack(item, vars(current).get(key))
                return current
        return packed

    for cache, packed in zip(caches, json.loads(bytes(snapshot[SHAPE])), strict=True):
        unpack(packed, cache)
