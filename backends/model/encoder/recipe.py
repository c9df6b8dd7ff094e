"""What a checkpoint's files say about how it turns texts into vectors. Nothing here needs MLX.

The files are those of sentence-transformers, and so are the defaults where they are silent.
"""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.hub.model_files import MODULES, failing_as, inside, load_error, read_config
from mlx_driver.utils.settings import Settings

T = TypeVar("T")
Kind = Literal["embedding", "reranker"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_Size = Annotated[int, Meta(gt=0)]

# The package of mlx-vlm that holds each type of model.
FAMILIES = {
    "bert": "bert",
    **dict.fromkeys(("xlm-roberta", "xlm_roberta", "roberta", "camembert"), "xlm_roberta"),
    "modernbert": "modernbert",
    "qwen3": "qwen3_embedding",
    "gemma3_text": "gemma3_embedding",
}
BIDIRECTIONAL = "use_bidirectional_attention"
_DECODERS = ("qwen3", "gemma3_text")
# Every published embedder of these types pools so, and MLX conversions often lack the file.
_USUAL_POOLING: dict[str, Pooling] = {"qwen3": "lasttoken", "gemma3_text": "mean"}
_OLD_POOLING_KEYS = (
    *("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"),
    *("weightedmean_tokens", "lasttoken"),
)
_QWEN = re.compile(r"qwen3[-_]?(embedding|reranker)", re.IGNORECASE)


class Dense(Struct, frozen=True):
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: Literal[False] = False


class LayerNorm(Struct, frozen=True):
    dimension: _Size


class Answers(Struct, frozen=True):
    """A language model's score is the logit of the first of these tokens, less the second's."""

    true_token_id: int
    false_token_id: int | None = None


class _Module(Struct):
    type: str = ""
    path: str = ""


class _Pooling(Struct):
    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: bool = True


class _Model(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None


class _Transformer(Struct):
    max_seq_length: _Size | None = None
    do_lower_case: bool = False


@dataclass
class Recipe:
    kind: Kind
    family: str
    length: int  # The most tokens in a text, with those that frame it.
    lowercases: bool
    prompts: dict[str, str]
    default_prompt: str
    default_dimensions: int | None
    classifies: bool  # Whether the model has a head of its own, which takes the pooled vector.
    pooling: list[Pooling] = field(default_factory=list)  # Their results are concatenated.
    pools_prompt: bool = True
    layers: dict[str, Dense | LayerNorm] = field(default_factory=dict)  # By folder, in order.
    normalizes: bool = False
    answers: Answers | None = None

    @property
    def asks(self) -> bool:
        """Whether it reranks by asking a language model whether a document is relevant."""
        return self.kind == "reranker" and self.family == FAMILIES["qwen3"]


def _read(path: Path, kind: type[T]) -> T:
    with failing_as(f"cannot use {path}"):
        return msgspec.convert(read_config(path) if path.is_file() else {}, kind)


def _modules(folder: Path) -> list[_Module]:
    if not (path := folder / MODULES).is_file():
        return []
    with failing_as(f"cannot read {path}"):
        modules = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module])
    return [_Module(each.type.rpartition(".")[2], each.path) for each in modules]


def _has_head(checkpoint: Checkpoint, name: str) -> bool:
    return f"For{name}" in str(checkpoint.config.get("architectures"))


def _by_name(folder: Path) -> str:
    """Nothing but its name tells Qwen's own reranker from a language model."""
    named = folder.parts[-1:] + tuple(part for part in folder.parts if part.startswith("models--"))
    return found[1].lower() if (found := _QWEN.search(" ".join(named))) else ""


def encoder_kind(checkpoint: Checkpoint, settings: Settings) -> Kind | None:
    """None for a model that generates. Raises for an encoder that cannot run."""
    folder, model_type = checkpoint.folder, checkpoint.config.get("model_type")
    modules = [each.type for each in _modules(folder)]
    named = _by_name(folder) if model_type == "qwen3" else ""
    classifies = _has_head(checkpoint, "SequenceClassification") and "Pooling" not in modules
    if _has_head(checkpoint, "CausalLM") or _has_head(checkpoint, "ConditionalGeneration"):
        encodes = bool(modules or named) and model_type in _DECODERS and settings.backend == "auto"
    else:
        only_encodes = model_type in FAMILIES and model_type not in _DECODERS
        encodes = bool(modules or named or checkpoint.config.get(BIDIRECTIONAL))
        encodes |= classifies or only_encodes
    if not encodes:
        return None
    _check_support(checkpoint, settings, classifies)
    described = _read(folder / "config_sentence_transformers.json", _Model).model_type
    scores = "LogitScore" in modules or described == "CrossEncoder" or named == "reranker"
    return "reranker" if scores or classifies else "embedding"


def _check_support(checkpoint: Checkpoint, settings: Settings, classifies: bool) -> None:
    config = checkpoint.config
    if (model_type := config.get("model_type")) not in FAMILIES:
        raise load_error(
            f"{settings.model} is an encoder of the type {model_type!r}, and those that run are"
            " BERT, RoBERTa, XLM-RoBERTa, ModernBERT, Qwen3 and EmbeddingGemma"
        )
    positions = config.get("position_embedding_type", "absolute")
    if positions != "absolute" and FAMILIES[model_type] in ("bert", "xlm_roberta"):
        raise load_error(f"position_embedding_type must be absolute, not {positions!r}")
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if classifies and labels != 1:
        raise load_error(f"{settings.model} has {labels} labels, and a reranker has one score")
    if settings.drafter or settings.adapter or settings.sharded:
        raise load_error("an encoder takes no --drafter, --adapter, --shards or --hostfile")
    if not find_spec("mlx_vlm"):
        raise load_error(
            f"{settings.model} needs mlx-vlm, which is in the vision extra: in the checkout, run"
            " pip install '.[vision]'"
        )


def read_recipe(checkpoint: Checkpoint, settings: Settings) -> Recipe | None:
    """None for a model that generates."""
    if not (kind := encoder_kind(checkpoint, settings)):
        return None
    folder, config = checkpoint.folder, checkpoint.config
    model = _read(folder / "config_sentence_transformers.json", _Model)
    transformer = _read(folder / "sentence_bert_config.json", _Transformer)
    prompts = {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise load_error(f"{folder}: default_prompt_name is not one of its prompts")
    passage = prompts.get("document") or prompts.get("passage") or prompts.get("corpus", "")
    recipe = Recipe(
        kind=kind,
        family=FAMILIES[config["model_type"]],
        length=_length(checkpoint, transformer.max_seq_length),
        lowercases=transformer.do_lower_case,
        prompts={"query": ""} | prompts | {"document": passage},
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
        default_dimensions=model.truncate_dim,
        classifies=kind == "reranker" and _has_head(checkpoint, "SequenceClassification"),
    )
    for module in (modules := _modules(folder)):
        _add(recipe, checkpoint, module)
    if recipe.asks:
        recipe.pooling = ["lasttoken"]
    elif kind == "reranker" and config["model_type"] in _DECODERS:
        raise load_error("of the language models that rerank, only Qwen3's can run")
    elif recipe.classifies:
        modern = recipe.family == "modernbert"
        recipe.pooling = [config.get("classifier_pooling", "cls") if modern else "cls"]
    elif not recipe.pooling:
        recipe.pooling = [_USUAL_POOLING.get(config["model_type"], "mean")]
        recipe.normalizes |= not modules and config["model_type"] in _DECODERS
    return recipe


def _length(checkpoint: Checkpoint, stated: int | None) -> int:
    config, path = checkpoint.config, checkpoint.folder / "tokenizer_config.json"
    most = checkpoint.context_length
    if FAMILIES[config["model_type"]] == "xlm_roberta":  # Its positions start after the padding's.
        most -= config.get("pad_token_id", 1) + 1
    if stated is None and path.is_file():
        given = read_config(path).get("model_max_length")
        stated = int(min(given, most)) if isinstance(given, int | float) and given > 0 else None
    return min(stated or most, most)


def _add(recipe: Recipe, checkpoint: Checkpoint, module: _Module) -> None:
    path = checkpoint.folder / inside(module.path, "the module") / "config.json"
    is_known = checkpoint.config["model_type"] in _USUAL_POOLING
    if module.type == "Normalize":
        recipe.normalizes = True
    elif module.type in ("Transformer", "Dropout"):
        pass
    elif module.type not in ("Pooling", "Dense", "LayerNorm", "LogitScore") or recipe.normalizes:
        raise load_error(f"{checkpoint.folder / MODULES}: cannot run its {module.type} module")
    elif not path.is_file():
        # A conversion of EmbeddingGemma has its dense layers among the other weights.
        if not is_known:
            raise load_error(f"{path} is missing: copy its folder from the original model")
    elif module.type == "Pooling":
        recipe.pooling, recipe.pools_prompt = _pooling(path)
    elif module.type == "LogitScore":
        recipe.answers = _read(path, Answers)
    else:
        layer: Any = Dense if module.type == "Dense" else LayerNorm
        recipe.layers[module.path] = _read(path, layer)


def _pooling(path: Path) -> tuple[list[Pooling], bool]:
    config, flags = _read(path, _Pooling), read_config(path)
    names = zip(get_args(Pooling), _OLD_POOLING_KEYS, strict=True)
    modes = config.pooling_mode or [name for name, key in names if flags.get(f"pooling_mode_{key}")]
    return [modes] if isinstance(modes, str) else modes or ["mean"], config.include_prompt
