"""Checks the values in a model's configs, which the libraries use without looking at them."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from mlx_driver.utils.hub.model_files import load_error, read_config, some

CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
    "context_length",
    "model_max_length",
    "n_ctx",
)
TEXT_CONFIGS = ("text_config", "language_config", "llm_config", "transformer_layer_config")

_Size = Annotated[int, Meta(gt=0)]
_Count = Annotated[int, Meta(ge=0)]
_Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Base = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]

# A type, and the words for it. Some architectures give a list, with a value for each layer.
Rules = dict[str, tuple[Any, str]]
_EOS: Rules = {"eos_token_id": (int | list[int | None] | None, "a token id or a list of them")}
_MODEL: Rules = {
    **dict.fromkeys(("hidden_size", "num_hidden_layers"), (_Size, "a positive integer")),
    **dict.fromkeys(("vocab_size", "padded_vocab_size"), (_Size | None, "a positive integer")),
    **dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"),
        (_Count | list[_Count] | None, "a whole number"),
    ),
    **dict.fromkeys(CONTEXT_KEYS, (_Finite | None, "a number")),
    **dict.fromkeys(
        ("rope_scaling", "rope_parameters", "quantization", "quantization_config", *TEXT_CONFIGS),
        (dict[str, Any] | list[Any] | bool | None, "an object"),
    ),
    "rope_theta": (_Base | list[_Base] | None, "a positive number"),
    "rms_norm_eps": (_Amount | None, "a number, at least 0"),
    "tie_word_embeddings": (bool | int | None, "true or false"),
    **_EOS,
}
_GENERATION: Rules = {
    "temperature": (_Amount | None, "a number, at least 0"),
    "top_k": (_Finite | None, "a number"),
    **dict.fromkeys(
        ("top_p", "min_p"), (Annotated[float, Meta(ge=0, le=1)] | None, "a number from 0 to 1")
    ),
    **_EOS,
}

# Each architecture has keys of its own, so these are known by their names alone.
_QUANTITY = re.compile(
    r"(num|n|max|use|tie|top)_.*|(.*_)?(size|dim|heads|layers|experts|window|pattern|rank|len"
    r"|length|embeddings|theta|freq|eps|epsilon|factor|scale|bias|bits|temperature|token_id)"
)
_LITERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|nan", re.IGNORECASE)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a vision model nests."""
    nested = (config.get(key) for key in TEXT_CONFIGS)
    return config | next((each for each in nested if isinstance(each, dict)), {})


def _leaves(value: Any, place: str, key: str) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{place}.{name}" if place else name, name)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{place}[{index}]", key)
    else:
        yield place, key, value


def _check(path: Path, section: dict[str, Any], rules: Rules, prefix: str = "") -> None:
    for key, (kind, wanted) in rules.items():
        try:
            if key in section:
                msgspec.convert(section[key], kind)
        except msgspec.ValidationError:
            given = f"{section[key]!r:.60}".replace("None", "null")
            raise load_error(f"{path}: {prefix}{key} must be {wanted}, not {given}") from None


def read_model_config(folder: Path) -> dict[str, Any]:
    config = read_config(path := folder / "config.json")
    for place, key, value in _leaves(config, "", ""):
        if isinstance(value, float) and math.isnan(value):
            raise load_error(f"{path}: {place} is NaN")
        if isinstance(value, str) and _LITERAL.fullmatch(value) and _QUANTITY.fullmatch(key):
            raise load_error(f'{path}: {place} is the text "{value}": remove its quotes')
    nested = [key for key in TEXT_CONFIGS if isinstance(config.get(key), dict)]
    for key in nested:
        _check(path, config[key], _MODEL, f"{key}.")
    # A model that nests its settings may leave the outer ones null.
    _check(path, {k: v for k, v in config.items() if v is not None or not nested}, _MODEL)
    return config


def null_numbers(config: dict[str, Any]) -> str:
    """A hint for a model that fails: some architectures take null for a number, and some do not."""
    nulls = [at for at, key, x in _leaves(config, "", "") if x is None and _QUANTITY.fullmatch(key)]
    return f", whose config.json has null for {some(nulls)}" if nulls else ""


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    config = read_config(path) if path.is_file() else {}
    _check(path, config, _GENERATION)
    return config
