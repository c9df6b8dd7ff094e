"""Attention that follows block tables, for any mix of single tokens, drafts and short prompts.

Lengths are data, so one kernel serves every step, and nothing is gathered. A group of warps takes
one token, a few query heads that share a key head, and one part of the keys. Chunks of long prompts
go to MLX's own attention, which uses the matrix units.
"""

import functools
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device import buckets
from mlx_driver.backends.device.attention import FEW_QUERIES, Call, plan_calls, token_ranges
from mlx_driver.backends.device.gpu.dialect import WARP, Dialect, launch
from mlx_driver.backends.device.layout import BLOCK, Layout, group_size
from mlx_driver.backends.device.storage import Row

WARPS = 8
MAX_DIM = 512
REGISTERS = 32  # Floats of a lane for its queries, and again for its sums.
PART = 256  # The fewest keys that are worth a group of their own.
ENOUGH_GROUPS = 1024  # To fill a GPU. With fewer, long keys are divided into parts.

_PLAIN = """
#define KEY(row, d) float(keys[(row) * KEY_DIM + (d)])
#define VALUE(row, d) float(values[(row) * DIM + (d)])
"""
_QUANTISED = """
#define LEVEL(words, at) float(words[(at) * BITS / 32] >> ((at) * BITS % 32) & ((1u << BITS) - 1))
#define UNPACK(words, scales, biases, at, size) \\
  (LEVEL(words, at) * float(scales[(at) / size]) + float(biases[(at) / size]))
#define PADDED(dim) ((dim + 31) / 32 * 32)
#define KEY(row, d) UNPACK(keys, key_scales, key_biases, (row) * PADDED(KEY_DIM) + (d), KEY_GROUP)
#define VALUE(row, d) UNPACK(values, value_scales, value_biases, (row) * PADDED(DIM) + (d), GROUP)
"""
ATTEND = """
constexpr int KEY_EACH = (KEY_DIM + 31) / 32, EACH = (DIM + 31) / 32, RUN = 4;
const int part = group_x, head = group_y * HEADS, token = group_z;
const int table = spans[token * 4], last = spans[token * 4 + 2];
int first = spans[token * 4 + 1];
if (WINDOW && first <= last - WINDOW) first = last - WINDOW + 1;
const int share = (last - first + PARTS) / PARTS, begin = first + part * share;
const int end = begin + share <= last ? begin + share : last + 1;
const size_t origin = size_t(head / (QUERY_HEADS / KEY_HEADS)) * keys_shape[2];

// Each warp keeps its own weighted sums, with the highest score that they are relative to.
float query[HEADS][KEY_EACH], sum[HEADS][EACH], peak[HEADS], total[HEADS];
for (int h = 0; h < HEADS; h++) {
  for (int i = 0; i < KEY_EACH; i++) {
    const int d = lane * KEY_EACH + i, at = (token * QUERY_HEADS + head + h) * KEY_DIM + d;
    query[h][i] = KEY_DIM % 32 == 0 || d < KEY_DIM ? float(queries[at]) * scale[0] : 0.0f;
  }
  for (int i = 0; i < EACH; i++) sum[h][i] = 0.0f;
  const bool sinks_here = SINKS && part == 0 && warp == 0;
  peak[h] = sinks_here ? float(sinks[head + h]) : -1e30f;
  total[h] = sinks_here ? 1.0f : 0.0f;
}

for (int start = begin + warp * RUN; start < end; start += WARPS * RUN) {
  size_t row[RUN];
  float weight[RUN][HEADS];
  for (int r = 0; r < RUN; r++) {
    // Past the end, the last key is read again and given no weight. Another slot may hold a NaN.
    const int at = start + r < end ? start + r : end - 1;
    row[r] = origin + size_t(tables[table + at / BLOCK]) * BLOCK + at % BLOCK;
    float key[KEY_EACH];
    for (int i = 0; i < KEY_EACH; i++) {
      const int d = lane * KEY_EACH + i;
      key[i] = KEY_DIM % 32 == 0 || d < KEY_DIM ? KEY(row[r], d) : 0.0f;
    }
    for (int h = 0; h < HEADS; h++) {
      float score = 0.0f;
      for (int i = 0; i < KEY_EACH; i++) score += query[h][i] * key[i];
      weight[r][h] = WARP_SUM(score);
    }
  }
  for (int h = 0; h < HEADS; h++) {
    float highest = peak[h];
    for (int r = 0; r < RUN; r++) highest = MAX(highest, weight[r][h]);
    const float fade = EXP(peak[h] - highest);
    peak[h] = highest;
    total[h] *= fade;
    for (int i = 0; i < EACH; i++) sum[h][i] *= fade;
    for (int r = 0; r < RUN; r++) {
      weight[r][h] = start + r < end ? EXP(weight[r][h] - highest) : 0.0f;
      total[h] += weight[r][h];
    }
  }
  for (int r = 0; r < RUN; r++) {
    for (int i = 0; i < EACH; i++) {
      const int d = lane * EACH + i;
      const float value = DIM % 32 == 0 || d < DIM ? VALUE(row[r], d) : 0.0f;
      for (int h = 0; h < HEADS; h++) sum[h][i] += weight[r][h] * value;
    }
  }
}

SHARED float sums[WARPS * EACH * 32];
SHARED float peaks[WARPS];
SHARED float totals[WARPS];
for (int h = 0; h < HEADS; h++) {
  for (int i = 0; i < EACH; i++) sums[(warp * 32 + lane) * EACH + i] = sum[h][i];
  if (lane == 0) {
    peaks[warp] = peak[h];
    totals[warp] = total[h];
  }
  BARRIER();
  float highest = -1e30f, all = 0.0f;
  for (int w = 0; w < WARPS; w++) highest = MAX(highest, peaks[w]);
  for (int w = 0; w < WARPS; w++) all += EXP(peaks[w] - highest) * totals[w];
  // A part leaves its sums as they are, followed by their peak and their total.
  const int record = ((token * QUERY_HEADS + head + h) * PARTS + part) * (DIM + 2 * (PARTS > 1));
  for (int d = warp * 32 + lane; d < DIM; d += WARPS * 32) {
    float merged = 0.0f;
    for (int w = 0; w < WARPS; w++) merged += EXP(peaks[w] - highest) * sums[w * EACH * 32 + d];
    result[record + d] = Result(PARTS > 1 ? merged : merged / all);
  }
  if (PARTS > 1 && warp == 0 && lane < 2) {
    result[record + DIM + lane] = Result(lane ? all : highest);
  }
  BARRIER();
}
"""
COMBINE = """
const int first = (group_z * QUERY_HEADS + group_y) * PARTS * (DIM + 2), d = warp * 32 + lane;
float highest = -1e30f, all = 0.0f, merged = 0.0f;
for (int p = 0; p < PARTS; p++) highest = MAX(highest, parts[first + p * (DIM + 2) + DIM]);
for (int p = 0; p < PARTS; p++) {
  const int record = first + p * (DIM + 2);
  const float fade = EXP(parts[record + DIM] - highest);
  all += fade * parts[record + DIM + 1];
  merged += d < DIM ? fade * parts[record + d] : 0.0f;
}
if (d < DIM) result[(group_z * QUERY_HEADS + group_y) * DIM + d] = Result(merged / all);
"""
SOURCE = _PLAIN + _QUANTISED + ATTEND + COMBINE
_QUANTISED_NAMES = ("keys", "key_scales", "key_biases", "values", "value_scales", "value_biases")


def supports(layout: Layout) -> bool:
    return 0 < min(layout.dims) <= max(layout.dims) <= MAX_DIM and layout.bits in (None, 2, 4, 8)


@functools.cache
def _scalar(value: float) -> mx.array:
    return mx.array([value], mx.float32)


class Paged(Call):
    def __init__(
        self, dialect: Dialect, rows: list[Row], tokens: list[range], padding: int
    ) -> None:
        self._dialect = dialect
        spans, entries = [], 0
        for row in rows:
            origin = row.first // BLOCK * BLOCK
            lasts = range(row.start - origin, row.stop - origin)
            spans += [(entries, row.first - origin, last, 0) for last in lasts]
            entries += len(row.places)
        order = [token for own in tokens for token in own]
        self.tokens = np.array(order + order[-1:] * padding, np.int32)[:, None]
        tables = np.zeros(buckets.coarse(entries, 1024), np.int32)
        np.concatenate([row.places for row in rows], out=tables[:entries])
        # Metal compiles a kernel anew for an array of under 8 elements, so there are two spans.
        self.inputs = [mx.array(tables), mx.array(spans + spans[-1:] * (padding + 1), mx.int32)]
        self._keys = buckets.coarse(max(row.key_length for row in rows), 2 * PART)
        self.signature = len(self.tokens), len(tables), self._keys

    def __call__(
        self,
        queries: mx.array,
        layout: Layout,
        arrays: list[mx.array],
        scale: float,
        window: int | None,
        sinks: mx.array | None,
    ) -> mx.array:
        (tokens, heads, _, key_dim), dim = queries.shape, layout.dims[1]
        most = REGISTERS * WARP // buckets.coarse(max(key_dim, dim), 4 * WARP)
        together = max(n for n in range(1, most + 1) if heads // layout.heads % n == 0)
        groups, keys = tokens * heads // together, min(self._keys, window or self._keys)
        parts = 1
        if keys > 2 * PART and 2 * groups <= ENOUGH_GROUPS:
            parts = buckets.coarse(min(keys // PART, ENOUGH_GROUPS // groups), 2)
        whole = (tokens, heads, 1, dim), queries.dtype
        shape = {"QUERY_HEADS": heads, "DIM": dim, "PARTS": parts}
        (result,) = launch(
            self._dialect,
            "attend_quantised" if layout.bits else "attend",
            (_QUANTISED if layout.bits else _PLAIN) + ATTEND,
            dict(zip(_QUANTISED_NAMES if layout.bits else ("keys", "values"), arrays, strict=True))
            | dict(zip(("tables", "spans"), self.inputs, strict=True))
            | {"queries": queries, "scale": _scalar(scale)}
            | {"sinks": _scalar(0.0) if sinks is None else sinks},
            {"result": ((tokens, heads, parts, dim + 2), mx.float32) if parts > 1 else whole},
            shape
            | {"Result": mx.float32 if parts > 1 else queries.dtype, "KEY_DIM": key_dim}
            | {"KEY_HEADS": layout.heads, "HEADS": together, "WARPS": WARPS, "BLOCK": BLOCK}
            | {"WINDOW": window or 0, "SINKS": sinks is not None, "BITS": layout.bits or 0}
            | {"KEY_GROUP": group_size(key_dim), "GROUP": group_size(dim)},
            (parts, heads // together, tokens),
            WARPS,
        )
        if parts > 1:
            (result,) = launch(
                self._dialect,
                "combine",
                COMBINE,
                {"parts": result},
                {"result": whole},
                shape | {"Result": queries.dtype},
                (1, heads, tokens),
                -(-dim // WARP),
            )
        return result


@dataclass
class PagedPlanner:
    """Gives the kernel the passes in which it has beaten the portable path."""

    dialect: Dialect
    fixed_shapes: bool
    alone: bool = False
    batched: bool = False

    @property
    def reads_slices(self) -> bool:
        return not self.alone

    def plan(self, rows: list[Row], padding: int, compiled: bool) -> list[Call]:
        native = self.alone if len(rows) == 1 else self.batched
        short = [at for at, row in enumerate(rows) if native and row.query_length <= FEW_QUERIES]
        others = sorted(set(range(len(rows))).difference(short))
        calls = plan_calls(rows, others, self.fixed_shapes, compiled)
        if short:
            tokens = token_ranges(rows)
            own = [rows[at] for at in short], [tokens[at] for at in short]
            calls.append(Paged(self.dialect, *own, 0 if others else padding))
        return calls
