"""A model on disk: where it is, and what its config says."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from mlx_driver.utils.files import Stamp
from mlx_driver.utils.hub.cache import cached
from mlx_driver.utils.hub.config import (
    CONTEXT_KEYS,
    read_generation_config,
    read_model_config,
    text_config,
)
from mlx_driver.utils.hub.model_files import (
    INDEX,
    Progress,
    Shapes,
    failing_as,
    files_in,
    gguf_error,
    inside,
    load_error,
    no_model,
    read_config,
    tensor_shapes,
    weight_names,
)

UNBOUNDED_CONTEXT = 1 << 20

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|(tok_|word_)?embeddings)\.weight")
# Beside the weights and config.json, these can change what a model computes.
_OTHER_SOURCES = re.compile(r"(hf_quant|preprocessor|processor)_config\.json|.*\.py")


def _on_disk(name: str, revision: str | None, subfolder: PurePosixPath) -> Path | None:
    """The model's folder, or None if `name` is to be downloaded."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        if revision is not None:
            raise load_error(f"--revision is for hub models, and {name} is a local folder")
        if not (path / subfolder).is_dir():
            raise load_error(f"{name} has no subfolder {subfolder}")
        return (path / subfolder).resolve()
    # The second form is how llama.cpp and Ollama name one file of a hub repository.
    if re.search(r"\.gguf$|gguf:\w+$", name, re.IGNORECASE):
        raise gguf_error(name)
    if name and path.exists():
        raise load_error(f"{name} is a file: give the folder with config.json and the weights")
    if not _HUB_ID.fullmatch(name):
        raise load_error(f"no such model folder: {name!r}, and a hub id has the form owner/name")
    folder = cached(name, revision or "main", subfolder)
    if not folder and "/" in name and path.parent.is_dir() and revision is None:
        raise load_error(
            f"no such model folder: {name!r} (for the hub model of that name, add --revision main)"
        )
    return folder


def _positive(config: dict[str, Any], *keys: str) -> float | None:
    values = (config.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int | float) and value > 0), None)


def _context_length(config: dict[str, Any]) -> int:
    length = _positive(config, *CONTEXT_KEYS)
    if length is None:
        # Gemma 3's vision checkpoints leave theirs to a default in transformers.
        return 1 << 17 if config.get("model_type") == "gemma3_text" else UNBOUNDED_CONTEXT
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and (factor := _positive(rope, "factor")):
        kind = rope.get("rope_type") or rope.get("type")
        original = _positive(rope, "original_max_position_embeddings")
        # Other kinds, and Gemma's linear scaling, state the length that they have scaled to.
        if kind in ("yarn", "linear", "dynamic") and "gemma" not in str(config.get("model_type")):
            length = max(length, (original or length) * factor)
    return int(length)


def _is_vision(config: dict[str, Any], tensors: Collection[str]) -> bool:
    """Text-only conversions keep the vision config, but not its weights."""
    seen = not tensors or any(re.search("vis(ion|ual)", tensor) for tensor in tensors)
    return seen and any(config.get(key) for key in ("vision_config", "mm_vision_tower"))


def _listed_tensors(folder: Path, weights: list[str]) -> list[str]:
    """What the index says that `weights` hold, if there is one."""
    places = read_config(folder / INDEX)["weight_map"] if (folder / INDEX).is_file() else {}
    return [tensor for tensor, file in places.items() if file in weights]


# Sees a model whose weights are not downloaded yet, and their files' size. It raises to refuse.
Admit = Callable[["Checkpoint", int], None]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    weight_files: list[Path]
    context_length: int
    vocab_size: int  # The tokens that the model can write.
    embedding_rows: int  # The tokens that it can read, which may be a few more.
    is_vision: bool
    # The files that the model is loaded from, noted before they are read.
    sources: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def resolve(
        cls,
        name: str,
        revision: str | None = None,
        subfolder: str | None = None,
        progress: Progress = lambda done, total: None,
        admit: Admit = lambda checkpoint, size: None,
    ) -> Self:
        """Find or download a model, and check that its files are whole. No weights are read."""
        with failing_as(f"cannot load {name}"):
            part = inside(subfolder or "", "--subfolder")
            if not (folder := _on_disk(name, revision, part)):
                from mlx_driver.utils.hub.download import Download  # Slow to import.

                download = Download(name, revision or "main", part)
                folder = download.folder
                tensors = _listed_tensors(folder, download.weights)
                admit(cls._describe(folder, dict.fromkeys(tensors, ())), download.weight_bytes)
                download.finish(progress)
            return cls._read(folder)

    @classmethod
    def _read(cls, folder: Path) -> Self:
        names = files_in(folder)
        if "config.json" not in names:
            nested = {str(path.relative_to(folder)) for path in folder.glob("*/*")}
            raise no_model(str(folder), "config.json", names | nested)
        if not (weights := weight_names(folder, names)):
            raise no_model(str(folder), "safetensors weights", names)
        sources = {
            each: Stamp.of(folder / each)
            for each in [*weights, *filter(_OTHER_SOURCES.fullmatch, names)]
            if (folder / each).is_file()
        }
        files = [folder / each for each in weights]
        checkpoint = cls._describe(folder, tensor_shapes(files))
        if not checkpoint.vocab_size:
            raise load_error(f"{folder / 'config.json'} has no vocab_size")
        return replace(checkpoint, weight_files=files, sources=sources)

    @classmethod
    def _describe(cls, folder: Path, shapes: Shapes) -> Self:
        text = text_config(config := read_model_config(folder))
        rows = [shape[0] for name, shape in shapes.items() if shape and _EMBEDDING.fullmatch(name)]
        size = int(_positive(text, "padded_vocab_size", "vocab_size") or max(rows, default=0))
        return cls(
            folder=folder,
            config=config,
            generation_config=read_generation_config(folder),
            weight_files=[],
            context_length=_context_length(text),
            vocab_size=size,
            # A model may have other tables. The smallest that holds the vocabulary is a safe bound.
            embedding_rows=min((count for count in rows if count >= size), default=size),
            is_vision=_is_vision(config, shapes),
        )
