"""`mlx-driver models`, on a hub cache of its own."""

import json
import os
import shutil
import subprocess

import pytest

from mlx_driver import load
from tests.host import command

COMMIT = "c" * 40


@pytest.fixture
def models(tmp_path):
    def run(*arguments):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        return subprocess.run(
            command("models", *arguments), capture_output=True, text=True, env=env
        )

    return run


def cached(source, tmp_path, name):
    root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    snapshot = shutil.copytree(source, root / "snapshots" / COMMIT)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    return snapshot


def test_models_are_listed_found_and_deleted_by_name(models, tiny, tmp_path):
    assert models("ls").stdout == "0 models, 0 B\n"
    # A fork has the same commit as its origin.
    origin, fork = (cached(tiny("llama"), tmp_path, name) for name in ("a/model", "b/model"))
    rows = models("ls").stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["MODEL", "a/model", "b/model", "2"]
    assert models("pull", "a/model").stdout == f"{origin}\n"
    typo = models("rm", "a/model", "b/modle")
    assert (typo.returncode, "did you mean b/model?" in typo.stderr) == (1, True)
    assert models("rm", "b/model").returncode == 0
    assert (origin.exists(), fork.exists()) == (True, False)


def test_a_quantised_copy_loads_and_replaces_nothing(models, tiny, tmp_path):
    target = tmp_path / "small"
    done = models("quantize", tiny("llama"), target, "--bits", 8, "--group-size", 32)
    assert (done.returncode, done.stdout) == (0, f"{target}\n"), done.stderr
    config = json.loads((target / "config.json").read_text())["quantization"]
    assert (config["bits"], config["group_size"]) == (8, 32)
    with load(target) as model:
        assert model.chat("Hi", max_tokens=2).usage.generation_tokens == 2
    assert "exists" in models("quantize", tiny("llama"), target).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


def test_a_cache_folder_lists_its_models_by_name(tiny, tmp_path):
    with load(tiny("llama"), cache_dir=tmp_path) as model:
        model.chat("Remember this. " * 40, max_tokens=1)
    listing = subprocess.check_output(command("cache", "ls", "--cache-dir", tmp_path), text=True)
    assert listing.splitlines()[1].rstrip().endswith(f"  {tiny('llama')}")
