"""Checkpoints with random weights, mostly of 4 bits, in the shapes of popular models.

Their weights are ones that llama.cpp's q4_0 and mxfp4 hold exactly. The mixtures of experts have
some of their layers only, so that they fit beside other programs.
"""

import importlib
import json
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer

_COMMON = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 28,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3b": _LLAMA,
    "llama-3b-bf16": _LLAMA | {"quantization": None},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,  # Of 48.
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "rope_theta": 1e6,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 8,  # Of 24.
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "vocab_size": 201088,
        "rope_theta": 150000,
    },
    "qwen3.5-4b": {
        "model_type": "qwen3_5",
        "num_hidden_layers": 32,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 248320,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "type": "default"},
        "rope_theta": 1e7,
        "tie_word_embeddings": True,
    },
}
_AFFINE = {"group_size": 64, "bits": 4, "mode": "affine"}
_MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
_TOKENIZER = ("tokenizer*", "special_tokens_map.json", "generation_config.json", "*.jinja")


def build(config: dict[str, Any], tokenizer: Path, path: Path) -> None:
    """The tokenizer is that of the model in the folder `tokenizer`."""
    config, quantization = _COMMON | config, dict[str, Any](_AFFINE)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))

    def quantized(name: str, layer: nn.Module) -> Any:
        if config["model_type"] == "gpt_oss" and ".experts." in name and "weight" in layer:
            return quantization.setdefault(name, _MXFP4)
        return hasattr(layer, "to_quantized") and not name.endswith((".gate", ".router"))

    if "quantization" not in config:
        nn.quantize(model, 64, 4, class_predicate=quantized)
    path.mkdir()
    for file in (file for pattern in _TOKENIZER for file in tokenizer.glob(pattern)):
        shutil.copyfile(file, path / file.name)
    # Replies are made of plain words, which every peer streams as they come and none stops at.
    vocabulary = Tokenizer.from_file(str(path / "tokenizer.json")).get_vocab(False)
    words = [at for text, at in vocabulary.items() if text.isascii() and text.isalpha()]
    head = "embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    layers: dict[str, dict[str, mx.array]] = {}
    for name, lazy in dict(tree_flatten(model.parameters())).items():
        owner, _, own = name.rpartition(".")
        layers.setdefault(owner, {})[own] = lazy
    rng, weights = np.random.default_rng(0), dict[str, mx.array]()
    for owner, arrays in layers.items():
        # Layers add little to a token's embedding, so that different tokens go to other experts.
        # A head that is the embedding must then be small, or each token would predict itself.
        gain = np.array(0.25 if owner.endswith(("o_proj", "out_proj", "down_proj")) else 1.0)
        if owner.endswith("embed_tokens") and head == "lm_head":
            gain = gain * config["hidden_size"] ** 0.5
        if owner.endswith(head):
            gain = np.where(np.isin(range(config["vocab_size"]), words), 1, 0.25)[:, None]
        weights |= {f"{owner}.{own}": x for own, x in _drawn(arrays, gain, rng).items()}
    mx.save_safetensors(str(path / "model.safetensors"), weights, {"format": "mlx"})
    (path / "config.json").write_text(json.dumps({"quantization": quantization} | config))


def _drawn(arrays: dict[str, mx.array], gain: Any, rng: np.random.Generator) -> dict[str, mx.array]:
    made = {own: mx.zeros(x.shape, mx.bfloat16) for own, x in arrays.items()}
    weight = arrays.get("weight")
    if weight is not None and "scales" in arrays:
        made["weight"] = mx.array(rng.integers(0, 1 << 32, weight.shape, np.uint32))
        spread, shape = gain / (8 * weight.shape[-1]) ** 0.5, arrays["scales"].shape
        if "biases" in arrays:  # The codes have a spread of 4.6, and mxfp4's one of 2.9.
            made["scales"] = mx.full(shape, mx.array(spread / 4.6), mx.bfloat16)
            made["biases"] = made["scales"] * -8
        else:
            made["scales"] = mx.full(shape, 127 + round(float(np.log2(spread / 2.9))), mx.uint8)
    elif weight is not None:
        noise = rng.standard_normal(weight.shape) * gain / (weight.size / len(weight)) ** 0.5
        made["weight"] = mx.array(noise if weight.ndim > 1 else np.ones(weight.shape), mx.bfloat16)
    mx.eval(made)
    return made
