"""The driver changes its libraries in one place, only when asked, and never blindly."""

import subprocess
import sys
from types import ModuleType

import mlx.core as mx
import numpy as np
import pytest

from mlx_driver.backends.device.libraries import with_globals
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.device.patch import Patch
from mlx_driver.backends.model import patches
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.mlx_lm import TextBackend
from mlx_driver.backends.model.runner import Runner
from mlx_driver.utils.errors import DriverError
from tests.random_models import TOKENS, build, error, stock_logits

IMPORT_ALL = """
import builtins, gc, importlib, os, pkgutil, resource, signal, sys, warnings
import mlx.core as mx, mlx.nn as nn, mlx_lm.utils, mlx_lm.models.base, mlx_vlm.utils, PIL.Image
import mlx_vlm.speculative.eagle3, mlx_vlm.speculative.drafters, pillow_heif, uvicorn

def state():
    names = "mlx.", "mlx_lm", "mlx_vlm", "PIL"
    libraries = [m for name, m in sys.modules.items() if name.startswith(names)]
    values = {
        (m.__name__, name): x
        for m in [*libraries, mx.fast, builtins]
        for name, x in list(vars(m).items())
        if not isinstance(x, type(sys))
    }
    return values, (
        list(sys.meta_path), dict(os.environ), list(warnings.filters), list(PIL.Image.OPEN),
        resource.getrlimit(resource.RLIMIT_NOFILE), signal.getsignal(signal.SIGINT), gc.isenabled(),
    )

values, interpreter = state()
import mlx_driver
count = 0
for name in ("", ".handlers", ".backends", ".utils"):
    package = importlib.import_module("mlx_driver" + name)
    for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        runs_here = sys.platform == "linux" or ".cpu" not in found.name
        if runs_here and not found.name.endswith("__main__"):
            count += bool(importlib.import_module(found.name))
after, now = state()
assert count > 150, count
assert not [key for key, x in values.items() if after[key] is not x]
assert now == interpreter, [(a, b) for a, b in zip(interpreter, now) if a != b]
"""
HOOKED = """
import os, sys
from mlx_driver.backends.model import patches
patches.for_imports()
assert os.environ["MLX_ENABLE_CACHE_THRASHING_CHECK"] == "0" and "mlx.core" not in sys.modules
import mlx_lm.utils
assert not {"transformers", "huggingface_hub"} & sys.modules.keys()
mlx_lm.utils.create_model_card(sys.argv[1], None)
"""


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_every_module_changes_no_library_and_not_the_interpreter():
    python(IMPORT_ALL)


def test_mlx_lm_works_whole_under_the_lazy_imports(tmp_path):
    python(HOOKED, tmp_path)
    assert "mlx" in (tmp_path / "README.md").read_text()


def test_a_target_that_is_gone_or_has_changed_stops_the_start():
    library = ModuleType("library")
    library.attend = lambda k, q, v: None
    with pytest.raises(DriverError, match=r"library\.rope is gone"):
        patches.apply([Patch(library, "rope", id)])
    with pytest.raises(DriverError, match=r"library\.attend has changed"):
        patches.apply([Patch(library, "attend", id, ("q", "k", "v"))])
    with pytest.raises(AttributeError, match="no longer has glob"):
        with_globals(python, glob=None)


@pytest.mark.usefixtures("no_compiler")
def test_an_option_of_attention_that_the_driver_does_not_know_is_not_dropped(monkeypatch):
    def attention(queries, keys, values, cache, scale, mask):
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask, stream=mx.default_device()
        )

    expected = stock_logits(build("llama"))
    monkeypatch.setattr("mlx_lm.models.llama.scaled_dot_product_attention", attention)
    runner = Runner(TextBackend(build("llama")), Ops())
    assert runner.probe.verdicts["block attention"] is False
    logits = runner.forward([Feed(runner.new_state(), TOKENS, len(TOKENS))]).array
    assert error(np.array(logits), expected) < 1e-3
