"""The scan kernel behind the recurrences that mlx-lm and mlx-vlm share between their models."""

from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.cpu.kernels import pool, recurrent
from mlx_driver.backends.device.cpu.kernels.jit import target
from mlx_driver.backends.device.cpu.recording import needs_values
from mlx_driver.backends.device.cpu.tensor import adopt, dense, empty
from mlx_driver.backends.device.libraries import lm_module


def _scan(corrects: bool, q: Any, k: Any, v: Any, decay: Any, rate: Any, state: Any) -> Any:
    needs_values("a recurrence")
    if not q.ndim == v.ndim == 4:
        return None
    (batch, length, key_heads, key_dim), (heads, dim) = q.shape, v.shape[2:]
    each, held = (batch, length, heads), (batch, heads, dim, key_dim)
    if key_dim % target().lanes or key_dim > recurrent.MAX_DIM or dim % recurrent.ROWS:
        return None
    state = mx.zeros(held) if state is None else state
    if (k.shape, v.shape[:3], rate.shape, state.shape) != (q.shape, each, each, held):
        return None
    if heads % key_heads or decay.shape not in (each, (*each, key_dim)):
        return None
    given = [adopt(x) for x in (q, k, v, decay, rate, state)]
    if any(x is None for x in given):
        return None
    after, y = empty(held), empty(v.shape)
    arrays = [*(dense(x) for x in given if x is not None), after, y]
    variant = key_dim, corrects, decay.ndim == 4
    sizes = length, key_heads, heads, dim
    pool.run(recurrent.scan(variant, batch * heads, *(x.pointer for x in arrays), *sizes))
    return y, after


def gated_delta(
    q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, *rest: Any, **options: Any
) -> Any:
    """The gated delta rule. The further arguments ask for a mask, or for more states."""
    if any(x is not None for x in (*rest, *options.values())):
        return None
    return _scan(True, q, k, v, g, beta, state)


def state_space(
    x: Any,
    log_rates: Any,
    k: Any,
    q: Any,
    skip: Any,
    dt: Any,
    dt_bias: Any,
    state: Any,
    limits: tuple[float, float],
    *rest: Any,
    **options: Any,
) -> Any:
    """Mamba 2's state space. The further arguments ask for a mask, or for padding."""
    if any(given is not None for given in (*rest, *options.values())):
        return None
    dt = lm_module("models.ssm").compute_dt(dt, dt_bias, limits)
    decay = mx.exp(dt * -mx.exp(log_rates.astype(mx.float32)))
    result = _scan(False, q, k, x, decay, dt, state)
    return result and (result[0] + x * skip.reshape(-1, 1), result[1])
