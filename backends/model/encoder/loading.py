"""From a checkpoint and its recipe to an evaluated encoder."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_driver.backends.model import patches
from mlx_driver.backends.model.encoder.families import CLASSES, Config, Family
from mlx_driver.backends.model.encoder.recipe import Answers, Dense, Recipe
from mlx_driver.backends.model.loading import check_model, check_tensors, finish_loading
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import failing_as, load_error, tensor_shapes
from mlx_driver.utils.settings import Settings

Weights = dict[str, mx.array]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "Identity": nn.Identity,
    "Tanh": nn.Tanh,
    "ReLU": nn.ReLU,
    "GELU": nn.GELU,
    "SiLU": nn.SiLU,
    "Sigmoid": nn.Sigmoid,
}
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Encoder(nn.Module):
    def __init__(self, family: Family, layers: list[nn.Module], classifies: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.family, self.layers = family, layers
        self._classifies = classifies

    @property
    def has_head(self) -> bool:
        return self._classifies or bool(self.layers)

    def head(self, pooled: mx.array) -> mx.array:
        x: mx.array = self.family.classify(pooled) if self._classifies else pooled
        for layer in self.layers:
            x = layer(x)
        return x


def load_encoder(
    checkpoint: Checkpoint, recipe: Recipe, settings: Settings, answers: Answers | None
) -> Encoder:
    """With `answers`, it is a language model whose head is cut down to those tokens."""
    check_model(checkpoint, settings)
    patches.for_encoder_imports()
    with failing_as(f"cannot load {checkpoint.folder}"):
        kind, package = CLASSES[recipe.family], import_module(f"mlx_vlm.models.{recipe.family}")
        config = kind.configured(checkpoint.config) | {"num_labels": 1}
        has_class = recipe.classifies and not recipe.asks
        build = package.SequenceClassificationModel if has_class else package.Model
        model = build(package.ModelConfig.from_dict(config))
        weights = {
            re.sub("|".join(_OLD_NAMES), lambda old: _OLD_NAMES[old[0]], name): array
            for file in checkpoint.weight_files
            for name, array in mx.load(str(file)).items()  # type: ignore[union-attr]
        }
        own = _take(weights, "score.") if recipe.asks else {}
        if recipe.asks:
            model.score = nn.Linear(config["hidden_size"], 1, bias=False)
            own = {"score.weight": _difference(weights, config, answers)} if answers else own
        layers = [x for path in recipe.layers for x in _layers(checkpoint, recipe, path)]
        if "dense" in model and layers:  # EmbeddingGemma's class has two of its own.
            del model["dense"]
        _fill(model, model.sanitize(weights) | own, config)
        layers += model.pop("dense", [])
        encoder = Encoder(kind(model, config), layers, recipe.classifies or recipe.asks)
        if kind.attention_file:
            patches.for_encoder(import_module(f"mlx_vlm.models.{kind.attention_file}"))
    encoder.eval()
    finish_loading(encoder, checkpoint, settings)
    return encoder


def _take(weights: Weights, prefix: str) -> Weights:
    return {name: weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def _quantization(config: Config, path: str) -> dict[str, Any]:
    """A config may give some layers a format of their own."""
    usual = config.get("quantization") or {}
    own = usual.get(path) or usual.get(f"model.{path}")
    given = own if isinstance(own, dict) else usual
    return {key: given[key] for key in ("group_size", "bits", "mode") if key in given}


def _fill(model: nn.Module, weights: Weights, config: Config) -> None:
    def format_of(path: str, _: nn.Module) -> Any:
        return f"{path}.scales" in weights and _quantization(config, path)

    if config.get("quantization"):
        nn.quantize(model, class_predicate=format_of)
    expected, found = dict(tree_flatten(model.parameters())), weights
    check_tensors("the model", *({k: x.shape for k, x in own.items()} for own in (expected, found)))
    model.load_weights(list(weights.items()))


def _difference(weights: Weights, config: Config, answers: Answers) -> mx.array:
    """The one row that gives the difference of the answers' logits."""
    names = "lm_head", "model.embed_tokens", "embed_tokens"
    path = next(name for name in names if f"{name}.weight" in weights)
    ids = [each for each in (answers.true_token_id, answers.false_token_id) if each is not None]
    if not 0 <= min(ids) <= max(ids) < len(weights[f"{path}.weight"]):
        raise load_error(f"the reranker's answers {ids} are not in its vocabulary")
    own = {name: x[mx.array(ids)] for name, x in weights.items() if name.startswith(f"{path}.")}
    rows = own[f"{path}.weight"]
    if (scales := own.get(f"{path}.scales")) is not None:
        rows = mx.dequantize(rows, scales, own.get(f"{path}.biases"), **_quantization(config, path))
    rows = rows.astype(mx.float32)
    return rows[:1] - rows[1:].sum(axis=0)


def _layers(checkpoint: Checkpoint, recipe: Recipe, path: str) -> list[nn.Module]:
    """One of the stages that follow the pooling."""
    stage, file = recipe.layers[path], checkpoint.folder / path / "model.safetensors"
    tensor_shapes([file])  # It raises unless the file is whole.
    weights = [(name.partition(".")[2], x) for name, x in mx.load(str(file)).items()]  # type: ignore[union-attr]
    if not isinstance(stage, Dense):
        return [nn.LayerNorm(stage.dimension).load_weights(weights)]
    if (activation := stage.activation_function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise load_error(f"{file.parent}: cannot run the activation {activation}")
    linear = nn.Linear(stage.in_features, stage.out_features, stage.bias)
    return [linear.load_weights(weights), _ACTIVATIONS[activation]()]
