"""Runs a GPU kernel's own source on the CPU, each of its threads a coroutine."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.transfer import to_device, to_host

# A warp's lanes take turns, and wait for each other at every exchange, as they do in hardware.
RUNTIME = r"""
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>
#include <vector>
struct bfloat {
  uint16_t bits;
  explicit bfloat(float x) {
    uint32_t b;
    memcpy(&b, &x, 4);
    bits = (b + 0x7FFF + (b >> 16 & 1)) >> 16;
  }
  explicit operator float() const { uint32_t b = bits << 16; float x; memcpy(&x, &b, 4); return x; }
};
enum Stop { EXCHANGE, MEETING, END };
static struct { unsigned x, y, z; } blockIdx, threadIdx;
static ucontext_t scheduler, threads[1024];
static Stop stopped;
static float offered[32], exchanged[32];
static void pause(Stop why) { stopped = why; swapcontext(&threads[threadIdx.x], &scheduler); }
static void exchange(float x) { offered[threadIdx.x % 32] = x; pause(EXCHANGE); }
#define __device__
#define __shared__ static
#define __expf expf
static void __syncthreads() { pause(MEETING); }
static float __shfl_xor_sync(unsigned, float x, int distance) {
  exchange(x);
  return exchanged[threadIdx.x % 32 ^ distance];
}
#define threadgroup static
#define threadgroup_position_in_grid blockIdx
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)
namespace metal {
enum class mem_flags { mem_threadgroup };
static void threadgroup_barrier(mem_flags) { pause(MEETING); }
static float simd_sum(float x) {
  exchange(x);
  float sum = 0;
  for (float each : exchanged) sum += each;
  return sum;
}
static float max(float a, float b) { return fmaxf(a, b); }
namespace fast { static float exp(float x) { return expf(x); } }
}
static void **given;
static void body();
static void thread() { body(); pause(END); }
extern "C" int run(void **arguments, int x, int y, int z, int size) {
  given = arguments;
  std::vector<char> stacks(size << 15);
  for (int group = 0; group < x * y * z; group++) {
    blockIdx = {unsigned(group % x), unsigned(group / x % y), unsigned(group / x / y)};
    for (int t = 0; t < size; t++) {
      getcontext(&threads[t]);
      threads[t].uc_stack = {&stacks[t << 15], 0, 1 << 15};
      makecontext(&threads[t], thread, 0);
    }
    for (Stop all = MEETING; all != END;) {
      for (int warp = 0; warp < size / 32; warp++) {
        Stop why = EXCHANGE;
        while (why == EXCHANGE) {
          for (int lane = 0; lane < 32; lane++) {
            swapcontext(&scheduler, &threads[threadIdx.x = warp * 32 + lane]);
            if (lane && stopped != why) return 1;
            why = stopped;
          }
          memcpy(exchanged, offered, sizeof offered);
        }
        if (warp && why != all) return 1;
        all = why;
      }
    }
  }
  return 0;
}
"""
TYPES = {
    mx.float32: "float",
    mx.float16: "_Float16",
    mx.bfloat16: "bfloat",
    mx.int32: "int32_t",
    mx.uint32: "uint32_t",
}


def constants(template, types):
    return "".join(
        f"using {name} = {types[value]};\n"
        if isinstance(value, mx.Dtype)
        else f"constexpr {type(value).__name__} {name} = {str(value).lower()};\n"
        for name, value in template
    )


@functools.cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        command = [
            "c++",
            "-std=c++17",
            "-O1",
            "-w",
            "-shared",
            "-fPIC",
            "-xc++",
            "-",
            "-o",
            library,
        ]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(library)).run


def build(name, input_names, output_names, source, header):
    """In the place of `mx.fast.metal_kernel` and `mx.fast.cuda_kernel`."""

    def call(inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        blank = [
            mx.full(*each[:1], np.nan, each[1])
            for each in zip(output_shapes, output_dtypes, strict=True)
        ]
        outputs = [x._replace(data=x.data.copy()) for x in to_host(blank)]
        memory = [x.data for x in (*to_host(inputs), *outputs)]
        memory += [np.array(x.shape, np.int32) for x in inputs]
        declared = [
            (f"const {TYPES[x.dtype]}", n) for n, x in zip(input_names, inputs, strict=True)
        ]
        declared += [(TYPES[kind], n) for n, kind in zip(output_names, output_dtypes, strict=True)]
        declared += [("const int", f"{n}_shape") for n in input_names]
        arguments = "".join(
            f"auto {n} = ({kind} *)given[{i}];\n" for i, (kind, n) in enumerate(declared)
        )
        body = f"static void body() {{\n{arguments}{constants(template, TYPES)}{source}\n}}"
        pointers = (ctypes.c_void_p * len(memory))(*(x.ctypes.data for x in memory))
        groups = (total // each for total, each in zip(grid, threadgroup, strict=True))
        assert not _compiled(RUNTIME + header + body)(pointers, *groups, threadgroup[0]), "diverged"
        return [to_device(x) for x in outputs]

    return call
