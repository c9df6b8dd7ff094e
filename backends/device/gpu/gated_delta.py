"""The gated delta rule as one kernel. mlx-lm has one for Metal, and on CUDA loops over tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_driver.backends.device.gpu import trials
from mlx_driver.backends.device.gpu.dialect import WARP, Dialect, launch

ROWS = 2  # Of a head's state, which one warp keeps in registers from the first token to the last.
WARPS = 4
SHORTCUT = "gated delta kernel"

SCAN = """
constexpr int EACH = KEY_DIM / 32;
const int top = (group_x * WARPS + warp) * ROWS, head = group_y, length = keys_shape[1];
const size_t held = (size_t(group_z * HEADS + head) * DIM + top) * KEY_DIM + lane;
float memory[ROWS][EACH];
for (int r = 0; r < ROWS; r++) {
  for (int i = 0; i < EACH; i++) memory[r][i] = float(before[held + r * KEY_DIM + i * 32]);
}
for (int step = 0; step < length; step++) {
  const size_t token = size_t(group_z) * length + step, gate = token * HEADS + head;
  const size_t source = (token * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY_DIM + lane;
  float key[EACH], query[EACH], fade[EACH];
  for (int i = 0; i < EACH; i++) {
    key[i] = float(keys[source + i * 32]);
    query[i] = float(queries[source + i * 32]);
    fade[i] = float(decays[CHANNELWISE ? gate * KEY_DIM + lane + i * 32 : gate]);
  }
  const float rate = float(rates[gate]);
  for (int r = 0; r < ROWS; r++) {
    float recalled = 0.0f, read = 0.0f;
    for (int i = 0; i < EACH; i++) {
      memory[r][i] *= fade[i];
      recalled += memory[r][i] * key[i];
    }
    const float change = (float(values[gate * DIM + top + r]) - WARP_SUM(recalled)) * rate;
    for (int i = 0; i < EACH; i++) {
      memory[r][i] += key[i] * change;
      read += memory[r][i] * query[i];
    }
    read = WARP_SUM(read);
    if (lane == 0) result[gate * DIM + top + r] = Result(read);
  }
}
for (int r = 0; r < ROWS; r++) {
  for (int i = 0; i < EACH; i++) after[held + r * KEY_DIM + i * 32] = memory[r][i];
}
"""

Scan = Callable[..., Any]


def scan(dialect: Dialect, *arrays: mx.array) -> tuple[mx.array, mx.array]:
    """From queries, keys, values, decays, rates and a state: the outputs and the next state."""
    queries, _, values, decays, _, state = arrays
    (batch, _, key_heads, key_dim), (heads, dim) = queries.shape, values.shape[2:]
    result, after = launch(
        dialect,
        "gated_delta",
        SCAN,
        dict(zip(("queries", "keys", "values", "decays", "rates", "before"), arrays, strict=True)),
        {"result": (values.shape, queries.dtype), "after": (state.shape, mx.float32)},
        {"Result": queries.dtype, "CHANNELWISE": decays.ndim == 4, "ROWS": ROWS, "WARPS": WARPS}
        | {"KEY_HEADS": key_heads, "KEY_DIM": key_dim, "HEADS": heads, "DIM": dim},
        (dim // (ROWS * WARPS), heads, batch),
        WARPS,
    )
    return result, after


def _failure(dialect: Dialect, stock: Scan, like: list[mx.array]) -> str | None:
    """Tries the kernel on random arrays of the model's own sizes."""
    shapes = [(2, 16, *x.shape[2:]) for x in like[:5]] + [(2, *like[5].shape[1:])]
    q, k, v, decay, rate, state = (
        mx.random.normal(shape, key=mx.random.key(seed)) for seed, shape in enumerate(shapes)
    )
    made = q, k / k.shape[-1] ** 0.5, v, mx.sigmoid(decay + 2), mx.sigmoid(rate), state
    arrays = [x.astype(own.dtype) for x, own in zip(made, like, strict=True)]
    ours, theirs = partial(scan, dialect, *arrays), partial(stock, *arrays)
    if not all(map(trials.agree, ours(), theirs())):
        return "it does not match mlx-lm's"
    return None if trials.seconds(ours) < trials.seconds(theirs) else "it is slower than mlx-lm's"


def replacing(stock: Scan, dialect: Dialect, verdicts: trials.Verdicts) -> Scan:
    """`stock`, by way of the kernel wherever that has proved itself."""

    def gated_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, *rest: Any, **options: Any) -> Any:
        state, *others = *rest, None
        fits = q.ndim == 4 and q.shape[3] % WARP == 0 and v.shape[3] % (ROWS * WARPS) == 0
        plain = all(x is None for x in (*others, *options.values()))
        if fits and plain and state is not None and state.dtype == mx.float32:
            arrays = [q, k, v, g, beta, state]
            form = SCAN, stock.__name__, [(x.shape[2:], x.dtype) for x in arrays]
            if verdicts.passes(SHORTCUT, form, lambda: _failure(dialect, stock, arrays)):
                return scan(dialect, *arrays)
        return stock(q, k, v, g, beta, *rest, **options)

    return gated_delta
