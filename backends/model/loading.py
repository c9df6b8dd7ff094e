"""From a checkpoint to an evaluated model, or to one line that says why not."""

import copy
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from mlx_driver.backends.device.libraries import lm_module, with_globals
from mlx_driver.backends.device.memory import check_fits
from mlx_driver.utils.files import Stamp
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import (
    Shapes,
    failing_as,
    inside,
    load_error,
    read_config,
    some,
    tensor_shapes,
    without_boms,
)
from mlx_driver.utils.settings import Settings

Prepare = Callable[[nn.Module], None]

_ADAPTER_FILES = ("adapter_config.json", "adapters.safetensors")
_FOREIGN_QUANTIZATION = ("aqlm", "bitsandbytes", "eetq", "exl2", "exl3", "hqq", "quanto", "torchao")
_LANGUAGE_TENSOR = re.compile(r"(?:model\.)?(?:language_model|text_model)\.(?:model\.)?(.*)")


def select_device(settings: Settings) -> None:
    # MLX's CPU and CUDA packages install the same library file, and an extra cannot remove one.
    has_cuda = any(Path(mx.__file__).parent.parent.glob("mlx_cuda_*.libs"))
    if has_cuda and settings.device != "cpu" and not mx.is_available(mx.gpu):
        raise load_error(
            "MLX's CUDA package is installed, but MLX finds no GPU. If there is one, the CPU"
            " package has replaced it: reinstall as in docs/loading.md. If not, pass --device cpu"
        )
    if settings.device == "gpu" and not mx.is_available(mx.gpu):
        raise load_error("--device gpu: MLX finds no GPU here (on Linux, install the cuda extra)")
    if settings.device:
        mx.set_default_device(mx.gpu if settings.device == "gpu" else mx.cpu)
    if mx.default_device() == mx.gpu and mx.metal.is_available():
        # Weights that are not wired can be paged out between steps.
        lm_module("utils").maybe_set_recommended_wired_limit()


def _parameters(model: nn.Module) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


def _shapes(arrays: dict[str, mx.array]) -> Shapes:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def check_tensors(subject: str, expected: Shapes, found: Shapes) -> None:
    if missing := expected.keys() - found.keys():
        raise load_error(f"{subject}: missing tensor {some(missing)}")
    if unexpected := found.keys() - expected.keys():
        raise load_error(f"{subject}: unexpected tensor {some(unexpected)}")
    for name, shape in expected.items():
        if found[name] != shape:
            raise load_error(f"{subject}: tensor {name} has shape {found[name]}, not {shape}")


def check_model(checkpoint: Checkpoint, settings: Settings) -> None:
    """The refusals that need no weights."""
    config = checkpoint.config
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method in _FOREIGN_QUANTIZATION and not config.get("quantization"):
        raise load_error(
            f"this model is quantised with {method}, which MLX cannot run:"
            " use the original model, or an MLX conversion of it"
        )
    if (code := config.get("model_file")) is not None:
        inside(str(code), "model_file")
        if not settings.trust_remote_code:
            raise load_error(f"this model runs its own code ({code}): pass --trust-remote-code")
    elif not isinstance(config.get("model_type"), str):
        raise load_error(f"{checkpoint.folder / 'config.json'} has no model_type")


def adapter_folder(adapter: str) -> Path:
    folder = Path(os.path.expanduser(adapter)).absolute()
    if not folder.is_dir():
        raise load_error(f"no such adapter folder: {adapter!r}")
    for name in _ADAPTER_FILES:
        if not (folder / name).is_file():
            raise load_error(f"adapter {adapter} has no {name}: it must be in mlx-lm's format")
    return folder


def apply_adapter(model: nn.Module, checkpoint: Checkpoint, adapter: str) -> None:
    """Add an adapter in mlx-lm's format, whose tensors must be exactly those its config implies."""
    folder, subject = adapter_folder(adapter), f"adapter {adapter}"
    for name in _ADAPTER_FILES:
        checkpoint.sources[f"adapter:{name}"] = Stamp.of(folder / name)
    settings_file, weights_file = (folder / name for name in _ADAPTER_FILES)
    config, found = read_config(settings_file), tensor_shapes([weights_file])
    kind = config.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora", "full"):
        raise load_error(f"{subject}: unknown fine_tune_type {kind!r}")
    if not found:
        raise load_error(f"{subject} holds no tensors")
    with failing_as(subject):
        if kind == "full":
            own = set(found)
        else:
            lm_module("tuner.utils").linear_to_lora_layers(
                model, config["num_layers"], config["lora_parameters"], use_dora=kind == "dora"
            )
            own = {name for name in _parameters(model) if re.search(r"\.(lora_[ab]|m)$", name)}
        expected = {name: s for name, s in _shapes(_parameters(model)).items() if name in own}
        check_tensors(subject, expected, found)
        model.load_weights(str(weights_file), strict=False)
    model.eval()


def finish_loading(
    model: nn.Module, checkpoint: Checkpoint, settings: Settings, prepare: Prepare | None = None
) -> None:
    """Adapt, cast and evaluate a model whose weights are still lazy."""
    if settings.adapter is not None:
        apply_adapter(model, checkpoint, settings.adapter)
    with failing_as(f"cannot load {checkpoint.folder}"):
        if settings.dtype:
            dtype = getattr(mx, settings.dtype)
            may_narrow = getattr(model, "cast_predicate", lambda name: True)

            def cast(name: str, array: mx.array) -> mx.array:
                allowed = dtype == mx.float32 or may_narrow(name)
                floating = mx.issubdtype(array.dtype, mx.floating)
                return array.astype(dtype) if allowed and floating else array

            model.update(tree_map_with_path(cast, model.parameters()))
        if prepare:
            prepare(model)
        arrays = list(_parameters(model).values())
        check_fits(sum(array.nbytes for array in arrays), settings.memory)
        _evaluate(arrays)


def _evaluate(arrays: list[mx.array]) -> None:
    """Largest first, in groups that MLX reads in parallel.

    A group is small beside what is left to load, so what it was converted from has room.
    """
    arrays.sort(key=lambda array: -array.nbytes)
    left, group, size = sum(array.nbytes for array in arrays), [], 0
    for array in arrays:
        group.append(array)
        left, size = left - array.nbytes, size + array.nbytes
        if size >= left // 8:
            mx.eval(group)
            mx.clear_cache()
            group, size = [], 0


def _language_tensors(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """A vision model's language tensors, under the names they have in a text model."""
    renamed = {name: array for name, array in weights.items() if name.startswith("lm_head.")}
    for name, array in weights.items():
        if match := _LANGUAGE_TENSOR.fullmatch(name):
            renamed[match[1] if match[1].startswith("lm_head.") else f"model.{match[1]}"] = array
    return renamed


def _supported(config: dict[str, Any]) -> bool:
    try:
        return "model_file" in config or bool(lm_module("utils")._get_classes(config))
    except (ValueError, KeyError):
        return False


def text_model_config(checkpoint: Checkpoint, settings: Settings) -> tuple[dict[str, Any], bool]:
    """The config for mlx-lm, and whether it is only the language model's part of a larger one."""
    if settings.backend == "optiq":
        with failing_as("--backend optiq needs the optiq package"):
            importlib.import_module("optiq")
    config = copy.deepcopy(checkpoint.config)
    if _supported(config):
        return config, False
    text = config.get("text_config")
    if not (isinstance(text, dict) and _supported(text)):
        raise load_error(f"mlx-lm does not support the model type {config['model_type']!r}")
    shared = ("quantization", "quantization_config", "tie_word_embeddings")
    return {key: config[key] for key in shared if key in config} | text, True


def _lazy_model(checkpoint: Checkpoint, settings: Settings) -> nn.Module:
    (config, nested), read = text_model_config(checkpoint, settings), mx.load
    if nested:
        read = lambda path: _language_tensors(mx.load(path))  # type: ignore  # noqa: E731
    # mlx-lm's loader knows every weight format. It is given the config and the files that were
    # checked, in place of those it would find by itself.
    load_model = with_globals(
        lm_module("utils").load_model,
        load_config=lambda folder: config,
        glob=SimpleNamespace(glob=lambda pattern: list(map(str, checkpoint.weight_files))),
        mx=SimpleNamespace(**vars(mx) | {"load": read}),
    )
    with without_boms(checkpoint.folder) as folder:
        model: nn.Module = load_model(
            folder, lazy=True, trust_remote_code=settings.trust_remote_code
        )[0]
    return model


def load_text_model(
    checkpoint: Checkpoint,
    settings: Settings,
    *,
    prepare: Prepare | None = None,
) -> nn.Module:
    """`prepare` sees the model before any weight has been read."""
    check_model(checkpoint, settings)
    with failing_as(f"cannot load {checkpoint.folder}"):
        model = _lazy_model(checkpoint, settings)
    finish_loading(model, checkpoint, settings, prepare)
    return model
