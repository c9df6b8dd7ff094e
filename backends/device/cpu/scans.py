"""Kernels behind the convolutions and recurrences that mlx-lm and mlx-vlm share between models."""

from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.cpu.carried import Carried, Sequences, Window
from mlx_driver.backends.device.cpu.kernels import pool, recurrent
from mlx_driver.backends.device.cpu.kernels.jit import target
from mlx_driver.backends.device.cpu.kernels.matmul import Matrix
from mlx_driver.backends.device.cpu.recording import launch_on, needs_values
from mlx_driver.backends.device.cpu.tensor import adopt, dense, empty, rows
from mlx_driver.backends.device.libraries import lm_module


def convolve(given: Any, filters: Matrix, owner: Any) -> Any:
    """Depthwise, over [batch, length + taps - 1, channels]."""
    channels, kept, size = filters.rows, filters.depth - 1, filters.rows * 4

    def command(before: int, after: int, x: int, stride: int, y: int, length: int) -> bytes:
        arguments = before, after, x, stride, filters.weights, filters.bias, y, channels, length
        make = pool.by_rows(
            recurrent.convolve, (filters.form.dtype, kept + 1), channels, *arguments
        )
        return make(length + kept * bool(after))

    if type(given) is Window:
        (x, stride), y = rows(given.inputs), empty(given.inputs.shape)
        x_at, y_at, slot = x.pointer, y.pointer, given.carried.use((kept, channels))

        def plan(sequences: Sequences) -> bytes:
            return b"".join(
                command(before, after, x_at + done * stride, stride, y_at + done * size, count)
                for before, after, done, count in sequences.advance(slot)
            )

        launch_on(None, plan, owner)
        return y if x.shape[2] == channels else None
    needs_values("a convolution along the sequence")
    if given.ndim != 3 or given.shape[1] <= kept or given.shape[2] != channels:
        return None
    if (held := adopt(given)) is None:
        return None
    x, length = dense(held), given.shape[1] - kept
    y = empty((len(given), length, channels))
    starts = (
        (x.pointer + i * (length + kept) * size, i * length * size) for i in range(len(given))
    )
    pool.run(
        b"".join(
            command(at, 0, at + kept * size, size, y.pointer + to, length) for at, to in starts
        )
    )
    return y


def _scan(corrects: bool, q: Any, k: Any, v: Any, decay: Any, rate: Any, state: Any) -> Any:
    if not q.ndim == v.ndim == 4:
        return None
    (batch, length, key_heads, key_dim), (heads, dim) = q.shape, v.shape[2:]
    each, held = (batch, length, heads), (batch, heads, dim, key_dim)
    if key_dim % target().lanes or key_dim > recurrent.MAX_DIM or dim % recurrent.ROWS:
        return None
    if (k.shape, v.shape[:3], rate.shape) != (q.shape, each, each):
        return None
    if heads % key_heads or decay.shape not in (each, (*each, key_dim)):
        return None
    inputs = [dense(x) for x in map(adopt, (q, k, v, decay, rate)) if x is not None]
    if len(inputs) < 5:
        return None
    y, command = empty(v.shape), recurrent.scan.bound((key_dim, corrects, decay.ndim == 4))
    if type(state) is Carried and length == 1:
        *places, (y_at, y_size) = [(x.pointer, x.size // batch * 4) for x in (*inputs, y)]
        slot = state.use(held[1:], in_place=True)

        def plan(sequences: Sequences) -> bytes:
            return b"".join(
                command(
                    *(heads, *(at + done * size for at, size in places), before, after),
                    *(y_at + done * y_size, count, key_heads, heads, dim),
                )
                for before, after, done, count in sequences.advance(slot)
            )

        launch_on(None, plan)
        return y, state.advanced()
    needs_values("a recurrence whose state is not its cache's")
    state = adopt(mx.zeros(held) if state is None else state)
    if state is None or state.shape != held:
        return None
    arrays = [*inputs, dense(state), after := empty(held), y]
    pool.run(command(batch * heads, *(x.pointer for x in arrays), length, key_heads, heads, dim))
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
    if (result := _scan(False, q, k, x, decay, dt, state)) is None:
        return None
    skipped = x.reshape((*x.shape[:2], -1)) * mx.repeat(skip, x.shape[3])
    return result[0] + skipped.reshape(x.shape), result[1]
