import functools
import os

import mlx.core as mx
import pytest
from hypothesis import settings

from mlx_driver.backends.model import patches
from tests import tiny_models
from tests.host import Host

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_KINDS = ("llama", "sliding", "hybrid", "mamba")
# --stock-ops is the portable path, which Metal and CUDA run: lazy evaluation and queued steps.
PATHS = pytest.mark.parametrize("path", [(), ("--stock-ops",)], ids=["default", "portable"])

# CUDA and M5 chips would round float32 products to 10 bits, and the tests compare them exactly.
os.environ["MLX_ENABLE_TF32"] = "0"

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.register_profile("long", deadline=None, database=None, max_examples=20_000)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def patched():
    """For tests that run the engine's parts here. The oracle has a process of its own."""
    patches.for_attention()


@pytest.fixture(scope="module", autouse=True)
def device(request):
    """The CPU's kernels are tested on the CPU, also where there is a GPU."""
    usual = mx.default_device()
    if request.path.name.startswith("test_cpu_"):
        mx.set_default_device(mx.cpu)
    yield
    mx.set_default_device(usual)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind, **sizes)`: the folder of a random-weight checkpoint. Do not change it."""

    @functools.cache
    def build(kind, **sizes):
        return tiny_models.build(kind, tmp_path_factory.mktemp(kind), **sizes)

    return build


@pytest.fixture(scope="module")
def driver():
    """`driver(model, *flags)`: a running driver, shared by a module's tests."""
    hosts = {}

    def start(*arguments):
        if arguments not in hosts or hosts[arguments].process.poll() is not None:
            hosts[arguments] = Host(*arguments)
        return hosts[arguments]

    yield start
    for host in hosts.values():
        host.process.kill()
        host.close()


@pytest.fixture
def no_compiler():
    """Stock MLX would spend seconds in the C++ compiler."""
    mx.disable_compile()
    yield
    mx.enable_compile()
