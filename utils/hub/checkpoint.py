"""A model on disk: where it is, and what its config says."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

from mlx_driver.utils.files import Stamp
from mlx_driver.utils.hub import download
from mlx_driver.utils.hub.model_files import (
    Shapes,
    failing_as,
    files_in,
    inside,
    load_error,
    read_config,
    tensor_shapes,
    weight_names,
)

UNBOUNDED_CONTEXT = 1 << 20

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
    "context_length",
    "model_max_length",
    "n_ctx",
)
_TEXT_CONFIGS = ("text_config", "language_config", "llm_config", "transformer_layer_config")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|(tok_|word_)?embeddings)\.weight")
# Beside the weights and config.json, these can change what a model computes.
_OTHER_SOURCES = re.compile(r"(hf_quant|preprocessor|processor)_config\.json|.*\.py")


def _locate(
    name: str, revision: str | None, subfolder: PurePosixPath, progress: download.Progress
) -> Path:
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        if revision is not None:
            raise load_error(f"--revision is for hub models, and {name} is a local folder")
        if not (path / subfolder).is_dir():
            raise load_error(f"{name} has no subfolder {subfolder}")
        return (path / subfolder).resolve()
    if name and path.exists():
        raise load_error(f"{name} is a file: give the folder with config.json and the weights")
    if not _HUB_ID.fullmatch(name):
        raise load_error(f"no such model folder: {name!r}")
    if folder := download.cached(name, revision or "main", subfolder):
        return folder
    if "/" in name and path.parent.is_dir() and revision is None:
        raise load_error(
            f"no such model folder: {name!r} (for the hub model of that name, add --revision main)"
        )
    return download.download(name, revision or "main", subfolder, progress)


def _positive(config: dict[str, Any], *keys: str) -> float | None:
    values = (config.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int | float) and value > 0), None)


def _context_length(config: dict[str, Any]) -> int:
    length = _positive(config, *_CONTEXT_KEYS)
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


def _vocab_size(config: dict[str, Any], shapes: Shapes) -> int:
    rows = [shape[0] for name, shape in shapes.items() if shape and _EMBEDDING.fullmatch(name)]
    size = _positive(config, "padded_vocab_size", "vocab_size") or max(rows, default=0)
    if not size:
        raise load_error("config.json has no vocab_size")
    return int(size)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    weight_files: list[Path]
    context_length: int
    vocab_size: int
    is_vision: bool
    # The files that the model is loaded from, noted before they are read.
    sources: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def resolve(
        cls,
        name: str,
        revision: str | None = None,
        subfolder: str | None = None,
        progress: download.Progress = lambda done, total: None,
    ) -> Self:
        """Find or download a model, and check that its files are whole. No weights are read."""
        with failing_as(f"cannot load {name}"):
            folder = _locate(name, revision, inside(subfolder or "", "--subfolder"), progress)
            config, names = read_config(folder / "config.json"), files_in(folder)
            weights = weight_names(folder, names)
            if not weights:
                raise load_error(f"{folder} has no safetensors weights")
            sources = {
                each: Stamp.of(folder / each)
                for each in [*weights, *filter(_OTHER_SOURCES.fullmatch, names)]
                if (folder / each).is_file()
            }
            files = [folder / each for each in weights]
            nested = (config.get(key) for key in _TEXT_CONFIGS)
            text = config | next((each for each in nested if isinstance(each, dict)), {})
            generation = folder / "generation_config.json"
            shapes = tensor_shapes(files)
            return cls(
                folder=folder,
                config=config,
                generation_config=read_config(generation) if generation.name in names else {},
                weight_files=files,
                context_length=_context_length(text),
                vocab_size=_vocab_size(text, shapes),
                # Text-only conversions keep the vision config, but not its weights.
                is_vision=any(config.get(key) for key in ("vision_config", "mm_vision_tower"))
                and any(re.search("vis(ion|ual)", tensor) for tensor in shapes),
                sources=sources,
            )
