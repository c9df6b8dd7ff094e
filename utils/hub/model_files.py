"""The files of a model folder: which hold the weights, and whether they are whole."""

import codecs
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from mlx_driver.utils.errors import DriverError

INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # The stages of a sentence-transformers model.
Shapes = dict[str, tuple[int, ...]]
Progress = Callable[[int, int], None]

_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)")
_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
_MESSAGE_LENGTH = 400


class _Tensor(msgspec.Struct):
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def load_error(message: str) -> DriverError:
    return DriverError(message, "load_failed")


@contextmanager
def failing_as(subject: str) -> Iterator[None]:
    """Turn whatever a library raises into one line that starts with `subject`."""
    try:
        yield
    except DriverError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, KeyError):
            cause = f"missing key {cause}"
        if len(cause) > _MESSAGE_LENGTH:
            cause = cause[:_MESSAGE_LENGTH] + "..."
        raise load_error(f"{subject}: {cause}") from error


def some(names: Iterable[str]) -> str:
    """The first few of `names`, for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(ordered[:3]) + more


def gguf_error(subject: str) -> DriverError:
    return load_error(
        f"{subject} is in llama.cpp's GGUF format, and the driver reads safetensors: use the"
        " original model, or an MLX conversion such as those at huggingface.co/mlx-community"
    )


def no_model(subject: str, missing: str, names: Collection[str]) -> DriverError:
    """The error for a place that lacks `missing`, with what its files suggest instead."""
    paths = [PurePosixPath(name) for name in names]
    models = {str(path.parent) for path in paths if path.suffix == ".safetensors"}
    models &= {str(path.parent) for path in paths if path.name == "config.json"}
    suffixes, hint = {path.suffix.lower() for path in paths}, ""
    if models - {"."}:
        hint = f": choose a --subfolder ({some(models - {'.'})})"
    elif ".gguf" in suffixes and not models:
        return gguf_error(subject)
    elif "adapter_config.json" in names:
        hint = ": it is an adapter, so name its base model and pass it as --adapter"
    elif suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
        hint = ": PyTorch's own files are not read, so use a copy saved as safetensors"
    return load_error(f"{subject} has no {missing}{hint}")


def inside(name: str, subject: str) -> PurePosixPath:
    """`name` as a relative path, if it stays in its folder. Links are the user's own business."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise load_error(f"{subject} {name!r} leaves the model's folder")
    return path


def _untagged(entry: dict[str, Any]) -> Any:
    """transformers writes an infinite float as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise load_error(f"{path.parent} has no {path.name}")
    with failing_as(f"cannot read {path}"):
        content = json.loads(path.read_bytes(), object_hook=_untagged)
    if not isinstance(content, dict):
        raise load_error(f"{path} does not hold a JSON object")
    return content


def _has_bom(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


@contextmanager
def without_boms(folder: Path) -> Iterator[Path]:
    """The model's files for a library to read. None of the libraries takes a byte order mark."""
    marked = set(filter(_has_bom, folder.iterdir()))
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="mlx-driver-") as view:
        for path in folder.iterdir():
            if path in marked:
                Path(view, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)


def files_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def weight_names(folder: Path, available: Collection[str]) -> list[str]:
    """The files that a model's weights should be in, given those that its folder offers."""
    names = {name for name in available if fnmatchcase(name, "model*.safetensors")}
    names = names or {name for name in available if fnmatchcase(name, "weights*.safetensors")}
    if INDEX in available:
        with failing_as(f"cannot read {folder / INDEX}"):
            places = msgspec.convert(read_config(folder / INDEX)["weight_map"], dict[str, str])
        indexed = {str(inside(name, "the shard")) for name in set(places.values())}
        # Converted models often keep their source's index, which names none of their files.
        if not names or any(name in available for name in indexed):
            return sorted(indexed)
    series = {
        (match[1], len(match[2]), match[3], int(match[4]))
        for match in map(_NUMBERED.fullmatch, names)
        if match
    }
    for head, digits, tail, count in series:
        first = 0 if f"{head}{0:0{digits}}{tail}" in names else 1
        names |= {f"{head}{number:0{digits}}{tail}" for number in range(first, first + count)}
    return sorted(names)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        raise ValueError(f"duplicated tensor {some(name for name in counts if counts[name] > 1)}")
    return entries


def _shapes_in(path: Path) -> Shapes:
    with failing_as(f"cannot read {path}"), path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start.startswith(b"version h"):
            raise load_error(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if start.startswith(b"GGUF"):
            raise gguf_error(str(path))
        if length > _HEADER_BYTES or start[8:] not in (b"{", b""):
            raise load_error(f"{path} is not a safetensors file")
        needed, tensors = 8 + max(length, 2), {}
        if size >= needed:
            file.seek(8)
            header = json.loads(file.read(length), object_pairs_hook=_without_duplicates)
            header.pop("__metadata__", None)
            tensors = msgspec.convert(header, dict[str, _Tensor])
            needed += max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    if size < needed:
        raise load_error(f"{path} is truncated: it has {size} bytes and needs at least {needed}")
    return {name: tensor.shape for name, tensor in tensors.items()}


def tensor_shapes(files: Iterable[Path]) -> Shapes:
    """Every tensor in `files`, from their headers. Each must be whole, and there only once."""
    shapes: Shapes = {}
    for path in files:
        if not path.is_file():
            raise load_error(f"{path.parent} is missing the weight file {path.name}")
        own = _shapes_in(path)
        if repeated := own.keys() & shapes.keys():
            raise load_error(f"duplicated tensor {some(repeated)}: {path} holds a second copy")
        shapes |= own
    return shapes
