"""The few lines in which a Metal kernel differs from a CUDA one.

A body may use `group_x`, `group_y` and `group_z`, `lane` and `warp` (of 32 lanes), and the macros
WARP_SUM, BARRIER, SHARED, EXP and MAX.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

WARP = 32


class Dialect(NamedTuple):
    name: str
    header: str
    preamble: str  # MLX looks for Metal's attributes in the body, so they cannot be in the header.
    build: Callable[..., Any]


METAL = Dialect(
    "metal",
    """
#define WARP_SUM(x) metal::simd_sum(x)
#define BARRIER() metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup)
#define SHARED threadgroup
#define EXP(x) metal::fast::exp(x)
#define MAX(a, b) metal::max(a, b)
""",
    """
const int group_x = threadgroup_position_in_grid.x, group_y = threadgroup_position_in_grid.y;
const int group_z = threadgroup_position_in_grid.z;
const int lane = thread_index_in_simdgroup, warp = simdgroup_index_in_threadgroup;
""",
    mx.fast.metal_kernel,
)

CUDA = Dialect(
    "cuda",
    """
__device__ inline float warp_sum(float x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}
#define WARP_SUM(x) warp_sum(x)
#define BARRIER() __syncthreads()
#define SHARED __shared__
#define EXP(x) __expf(x)
#define MAX(a, b) fmaxf(a, b)
""",
    """
const int group_x = blockIdx.x, group_y = blockIdx.y, group_z = blockIdx.z;
const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
""",
    mx.fast.cuda_kernel,
)


@functools.cache
def _built(
    dialect: Dialect, name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], body: str
) -> Any:
    return dialect.build(name, inputs, outputs, dialect.preamble + body, dialect.header)


def launch(
    dialect: Dialect,
    name: str,
    body: str,
    inputs: dict[str, mx.array],
    outputs: dict[str, tuple[Sequence[int], mx.Dtype]],
    constants: dict[str, Any],
    groups: tuple[int, int, int],
    warps: int,
) -> list[mx.array]:
    """Run so many groups of so many warps. `name` must tell apart any two bodies or input lists."""
    results: list[mx.array] = _built(dialect, name, tuple(inputs), tuple(outputs), body)(
        inputs=list(inputs.values()),
        template=list(constants.items()),
        grid=(groups[0] * warps * WARP, groups[1], groups[2]),
        threadgroup=(warps * WARP, 1, 1),
        output_shapes=[tuple(shape) for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
    )
    return results
