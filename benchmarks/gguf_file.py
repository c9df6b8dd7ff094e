"""Writes a checkpoint with a byte-level tokenizer as the GGUF file that llama.cpp reads."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.base import Unavailable

# llama.cpp knows the rules for splitting text by name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    ("Split", "ByteLevel"): "smaug-bpe",
}
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
}
_SETTINGS = {
    "num_hidden_layers": ["block_count"],
    "max_position_embeddings": ["context_length"],
    "hidden_size": ["embedding_length"],
    "intermediate_size": ["feed_forward_length"],
    "num_attention_heads": ["head_count"],
    "num_key_value_heads": ["head_count_kv"],
    "head_dim": ["key_length", "value_length"],
    "rope_theta": ["rope_freq_base"],
    "rms_norm_eps": ["layer_norm_rms_eps"],
    "sliding_window": ["sliding_window"],
    "num_experts": ["expert_count"],
    "num_local_experts": ["expert_count"],
    "num_experts_per_tok": ["expert_used_count"],
    "moe_intermediate_size": ["expert_feed_forward_length"],
    "full_attention_interval": ["full_attention_interval"],
    "linear_conv_kernel_dim": ["ssm_conv_kernel"],
    "linear_key_head_dim": ["ssm_state_size"],
    "linear_num_key_heads": ["ssm_group_count"],
    "linear_num_value_heads": ["ssm_time_step_rank"],
}
# From mlx-lm's names to those that the gguf package knows.
_RENAMED = {r"^language_model\.": "", "switch_mlp": "experts", "dt_bias": "dt_proj.bias"}
_Kind = gguf.GGMLQuantizationType


def write(model: Path, path: Path, dtype: str) -> None:
    """Quantised weights are kept as they are, and other matrices are given `dtype`."""
    config = json.loads((model / "config.json").read_text())
    kind = config["model_type"]
    if kind not in _ARCHITECTURES or config.get("rope_scaling"):
        raise Unavailable(f"only {', '.join(_ARCHITECTURES)} with plain RoPE are converted to GGUF")
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[kind]], use_temp_file=True)
    _add_settings(writer, config)
    _add_vocabulary(writer, model, config["vocab_size"])
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind], config["num_hidden_layers"])
    for file in sorted(model.glob("*.safetensors")):
        tensors: Any = mx.load(str(file))
        for name in [name for name in tensors if not name.endswith((".scales", ".biases"))]:
            owner = name.removesuffix(".weight")
            if f"{owner}.scales" in tensors:
                parts = (tensors.pop(f"{owner}.{x}", None) for x in ("weight", "scales", "biases"))
                data, form = _blocks(*parts)
            else:
                values = _arranged(name, np.array(tensors.pop(name).astype(mx.float32)), config)
                plain = values.ndim != 2 or re.search(r"(bias|(gate|router|conv1d)\.weight)$", name)
                form = _Kind.F32 if plain else getattr(_Kind, dtype.upper())
                data = gguf.quantize(values, form)
            for pattern, replacement in _RENAMED.items():
                name = re.sub(pattern, replacement, name)
            known = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert known, name
            if kind in ("gpt_oss", "qwen3_5"):
                known = known.replace("ffn_norm", "post_attention_norm")
            writer.add_tensor(known + ".weight" * known.endswith("sinks"), data, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config["model_type"] == "gpt_oss":
        config = config | {"moe_intermediate_size": config["intermediate_size"]}
    for key, settings in _SETTINGS.items():
        for setting in settings if config.get(key) else ():
            getattr(writer, f"add_{setting}")(config[key])
    share = (config.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
    writer.add_rope_dimension_count(rotated := int(config["head_dim"] * share))
    if config["model_type"] == "qwen3_5":
        writer.add_ssm_inner_size(
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )
        third = rotated // 6
        writer.add_rope_dimension_sections([rotated // 2 - 2 * third, third, third, 0])


def _arranged(name: str, values: NDArray[np.float32], config: dict[str, Any]) -> NDArray[Any]:
    """The order of a hybrid's value heads is left alone: it makes no difference to a timing."""
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # llama.cpp rotates neighbours, where these checkpoints pair a head's two halves.
        if config["model_type"] in ("llama", "smollm3"):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
            return halves.swapaxes(1, 2).reshape(values.shape)
    elif name.endswith("A_log"):
        return -np.exp(values)
    return values.squeeze(2) if name.endswith("conv1d.weight") else values


def _blocks(*parts: Any) -> tuple[NDArray[np.uint8], gguf.GGMLQuantizationType]:
    """MLX's 4-bit codes, scales and biases as blocks of 32, whose bytes pair elements 16 apart."""
    weight, scales, biases = parts
    pairs = np.array(weight).view(np.uint8).reshape(*weight.shape[:-1], -1, 2, 8)
    first, second = pairs[..., 0, :], pairs[..., 1, :]
    codes = np.stack([first & 15 | second << 4, first >> 4 | second & 240], -1)
    codes = codes.reshape(*codes.shape[:-2], 16)
    if biases is None and codes.shape[:-1] == scales.shape:
        heads, form = np.array(scales)[..., None], _Kind.MXFP4
    elif biases is not None and mx.array_equal(biases, scales * -8):
        each = np.array(scales.astype(mx.float16)).repeat(codes.shape[-2] // scales.shape[-1], -1)
        heads, form = each[..., None].view(np.uint8), _Kind.Q4_0
    else:
        raise Unavailable("GGUF cannot hold this checkpoint's quantised weights")
    return np.concatenate([heads, codes], -1).reshape(*weight.shape[:-1], -1), form


def _add_vocabulary(writer: gguf.GGUFWriter, model: Path, size: int) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    splitter = tokenizer["pre_tokenizer"] or {}
    steps = tuple(step.get("type") for step in splitter.get("pretokenizers", [splitter]))
    if steps not in _SPLITTERS:
        raise Unavailable("this model's tokenizer is not converted to GGUF")
    kinds = gguf.TokenType
    entries = {at: (text, kinds.NORMAL) for text, at in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    texts, types = zip(
        *(entries.get(at, (f"<unused {at}>", kinds.UNUSED)) for at in range(size)), strict=True
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_SPLITTERS[steps])
    writer.add_token_list(texts)
    writer.add_token_types(types)
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer, quiet=True)
