"""The checkpoints that workloads need. Derived ones are made once, in the user's cache folder."""

import functools
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from benchmarks.peers.base import ROOT, Failure, Unavailable

_CONVERSIONS = {"4-bit": ("--quantize", "--q-bits", "4"), "float32": ("--dtype", "float32")}


@functools.cache
def locate(name: str) -> Path:
    """The folder of a hub id or a path. Every peer gets the folder, so none goes to the network."""
    from mlx_driver.utils.errors import DriverError
    from mlx_driver.utils.hub.checkpoint import Checkpoint

    try:
        return Checkpoint.resolve(name).folder
    except DriverError as error:
        raise Unavailable(str(error)) from None


def weight_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in model.glob("*.safetensors"))


def _derived(source: Path, name: str, make: Callable[[Path], object]) -> Path:
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    identity = str([(file, file.stat().st_mtime_ns) for file in files])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "mlx-driver-benchmarks" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            make(Path(unfinished, name))
            Path(unfinished, name).rename(folder / name)
    return folder / name


def python(*arguments: object) -> str:
    """What another process of this interpreter prints."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise Failure(done.stderr.strip().rpartition("\n")[2])
    return done.stdout


_originals: dict[Path, Path] = {}


def converted(model: Path, kind: str) -> Path:
    convert = ("-m", "mlx_lm", "convert", "--hf-path", model, *_CONVERSIONS[kind], "--mlx-path")
    folder = _derived(model, kind, lambda path: python(*convert, path))
    if kind == "4-bit":
        _originals[folder] = model
    return folder


def gguf(model: Path, dtype: str) -> Path:
    """The counterpart of a 4-bit conversion is its original, quantised as q4_0."""
    try:
        from benchmarks.gguf_file import write
    except ModuleNotFoundError:
        raise Unavailable("needs the `bench` dependency group") from None
    if model in _originals:
        model, dtype = _originals[model], "q4_0"

    def make(path: Path) -> None:
        write(model, path, dtype)
        mx.clear_cache()

    return _derived(model, f"{dtype}.gguf", make)


def random(kind: str, *sizes: str) -> Path:
    builder = ROOT / "tests/tiny_models.py"
    return _derived(
        builder, "".join((kind, *sizes)), lambda path: python(builder, kind, path, *sizes)
    )


def shaped(name: str, tokenizer: Path) -> Path:
    """Random weights in one of the real shapes, with another model's tokenizer."""
    from benchmarks import shapes

    def make(path: Path) -> None:
        shapes.build(shapes.SHAPES[name], tokenizer, path)
        mx.clear_cache()

    recipe = hashlib.sha256(Path(shapes.__file__).read_bytes()).hexdigest()[:8]
    return _derived(tokenizer, f"{name}-{recipe}", make)


def bert_gguf(model: Path, dtype: str) -> Path:
    try:
        from benchmarks.gguf_bert import write
    except ModuleNotFoundError:
        raise Unavailable("needs the `bench` dependency group") from None
    return _derived(model, f"{dtype}.gguf", lambda path: write(model, path, dtype))


def one_tile(model: Path) -> Path:
    """The same vision model, set to look at an image as one tile and not as a dozen."""

    def make(path: Path) -> None:
        path.mkdir()
        for file in model.iterdir():
            if file.name == "preprocessor_config.json":
                config = json.loads(file.read_text()) | {"do_image_splitting": False}
                (path / file.name).write_text(json.dumps(config))
            else:
                (path / file.name).symlink_to(file.resolve())

    return _derived(model, "one-tile", make)
