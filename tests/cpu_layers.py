"""What the tests of the CPU kernels share."""

import copy
import dataclasses
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlx_driver.backends.device.cpu.kernels import jit
from mlx_driver.backends.device.cpu.kernels.ir import Target
from mlx_driver.backends.device.cpu.tensor import Tensor
from mlx_driver.backends.model.patches import for_cpu

AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)


def normal(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32))


def check(got, expected, tolerance=2e-5):
    """A kernel made `got`, and MLX and the kernels both see the expected values in it."""
    assert type(got) is Tensor
    for seen in (got.host, np.array(mx.array(got))):
        np.testing.assert_allclose(seen, expected, rtol=tolerance, atol=tolerance, strict=True)


def pair(layer):
    """The layer accelerated, and its stock float32 twin."""
    stock = copy.deepcopy(layer)
    stock.set_dtype(mx.float32)
    for_cpu(layer)
    return layer, stock


def on_other_processor(lanes, registers, features, chosen, *files):
    """Run the `chosen` tests with the kernels of a processor that has less than this one."""
    own = jit.target()
    if not own.x86 or own.lanes < lanes or not all(map(own.has, features)):
        pytest.skip("this processor cannot stand in for that one")
    other = dataclasses.replace(
        own,
        cpu="skylake-avx512" if lanes == 16 else "haswell",
        features=",".join(f"+{name}" for name in features),
        lanes=lanes,
        registers=registers,
    )
    script = (
        "import sys, pytest; from mlx_driver.backends.device.cpu.kernels import jit; "
        f"Target = jit.Target; jit.host(); jit.host = lambda: {other!r}; sys.exit(pytest.main())"
    )
    command = [sys.executable, "-c", script, "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
