"""Every change that the driver makes to a library or to the interpreter.

Only the driver's own process calls these. Importing this module changes nothing, and needs no MLX.
"""

import functools
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from mlx_driver.backends.device.patch import Patch
from mlx_driver.backends.model.lazy_imports import Finder
from mlx_driver.utils.errors import DriverError

if TYPE_CHECKING:
    import mlx.nn as nn

    from mlx_driver.backends.device.gpu.ops import GpuOps
    from mlx_driver.backends.device.ops import Ops

_GATED_DELTA_FILES = re.compile(r"mlx_v?lm\.models\.(\w+\.)?gated_delta")
_GATED_DELTA = "q", "k", "v", "g", "beta", "state"

_signatures: dict[tuple[int, str], list[str]] = {}  # Of each target, before any patch.


def _parameters(function: Any) -> list[str]:
    if signatures := getattr(function, "__nb_signature__", None):  # One of MLX's own.
        return re.findall(r"[(,] ?(\w+):", signatures[0][0])
    return list(inspect.signature(function).parameters)


def apply(patches: Iterable[Patch]) -> None:
    for owner, name, wrap, expected in patches:
        subject = f"{owner.__name__}.{name}"
        if not hasattr(owner, name):
            raise DriverError(f"{subject} is gone from this version of its library", "load_failed")
        stock = getattr(owner, name)
        if expected:
            found = _signatures.get((id(owner), name)) or _parameters(stock)
            _signatures[id(owner), name] = found
            if [each for each in found if each in expected] != list(expected):
                message = f"{subject} has changed: it takes {', '.join(found)}"
                raise DriverError(f"{message}, not {', '.join(expected)}", "load_failed")
        setattr(owner, name, wrap(stock))


@functools.cache
def for_imports() -> None:
    """Before anything imports MLX, mlx-lm or transformers."""
    sys.meta_path.insert(0, Finder())
    # Without it, a first start reports that PyTorch is missing, which reads as a failure.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # On CUDA, MLX counts the shapes and graphs that a process has ever planned, and after a few
    # hundred raises an error for every new one. A driver runs for days.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


@functools.cache
def for_attention() -> None:
    """MLX's attention takes the handles that the driver's caches give in place of keys."""
    import mlx.core as mx

    from mlx_driver.backends.model.cache_view import CacheView

    def routed(stock: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def attention(q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
            # An option that `attend` does not know raises, and the probe then uses arrays.
            return k.attend(q, **options) if type(k) is CacheView else stock(q, k, v, **options)

        return attention

    parameters = "q", "k", "v", "scale", "mask", "sinks"
    apply([Patch(mx.fast, "scaled_dot_product_attention", routed, parameters)])


def for_images() -> None:
    """Before the first image is decoded."""
    from mlx_driver.backends.model.vision.images import configure_pillow

    configure_pillow()


@functools.cache
def for_recorded_states() -> None:
    """Off Metal, mlx-vlm records Qwen3.5's states without the scan that has a kernel."""
    import mlx.core as mx
    from mlx_vlm.models.qwen3_5 import gated_delta

    def stepwise(
        q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any, state_steps: int
    ) -> Any:
        outputs, states = [], []
        for at in range(q.shape[1]):
            own: list[Any] = [
                x if x is None else x[:, at : at + 1] for x in (q, k, v, g, beta, mask)
            ]
            own.insert(-1, state)
            output, state = gated_delta.gated_delta_ops(*own)
            outputs.append(output)
            states.append(state)
        return mx.concatenate(outputs, axis=1), state, mx.stack(states[:state_steps], axis=1)

    parameters = *_GATED_DELTA, "mask", "state_steps"
    apply([Patch(gated_delta, "_gated_delta_with_states_ops", lambda _: stepwise, parameters)])


def for_encoder_imports() -> None:
    """An encoder needs only its model's files, and these packages' own code takes a second."""
    for name in ("mlx_vlm", "mlx_vlm.models.gemma3"):
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)


def for_encoder(module: Any) -> None:
    """The layers in one of mlx-vlm's files take a pass's attention in place of a mask."""

    def attention(q: Any, k: Any, v: Any, cache: Any, scale: float, mask: Any) -> Any:
        return mask(q, k, v, scale)

    parameters = "queries", "keys", "values", "cache", "scale", "mask"
    apply([Patch(module, "scaled_dot_product_attention", lambda _: attention, parameters)])


def for_cpu(model: "nn.Module") -> "Ops":
    """Kernels behind MLX's functions and those of the model's files. Plain arrays pass by them."""
    from mlx_driver.backends.device.cpu import accelerate

    return accelerate(model, apply)


def for_cuda(ops: "GpuOps") -> None:
    """Once the model's modules have been imported."""
    apply(_cuda_patches(ops))


def _cuda_patches(ops: "GpuOps") -> Iterator[Patch]:
    import mlx.core as mx

    from mlx_driver.backends.device.gpu import gated_delta, rope

    if (id(mx.fast), "rope") not in _signatures:
        yield Patch(mx.fast, "rope", rope.in_launchable_batches, ("a", "dims", "offset"))
    kernel = functools.partial(gated_delta.replacing, dialect=ops.dialect, verdicts=ops.verdicts)
    for file in filter(_GATED_DELTA_FILES.fullmatch, list(sys.modules)) if ops.kernels else ():
        module = sys.modules[file]
        for name in {"gated_delta_ops"} | {"gated_delta_chunked"} & vars(module).keys():
            if (id(module), name) not in _signatures:
                yield Patch(module, name, kernel, _GATED_DELTA)
