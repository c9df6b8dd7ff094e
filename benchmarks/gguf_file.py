"""Writes a Llama checkpoint with a byte-level tokenizer as the GGUF file that llama.cpp reads."""

import json
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from benchmarks.peers.base import Unavailable

# llama.cpp knows the rules for splitting text by name.
_SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def write(model: Path, path: Path, dtype: str) -> None:
    config = json.loads((model / "config.json").read_text())
    scaled = config.get("rope_scaling") or config.get("rope_parameters")
    if config["model_type"] != "llama" or scaled or "quantization" in config:
        raise Unavailable("only plain, unquantised Llama checkpoints are converted to GGUF")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, model, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(model.glob("*.safetensors")):
        tensors: Any = mx.load(str(file))
        for name, tensor in tensors.items():
            values = np.array(tensor.astype(mx.float32))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp rotates neighbours, where the checkpoint pairs a head's two halves.
                halves = values.reshape(-1, 2, head_size // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            kind = gguf.GGMLQuantizationType[dtype.upper() if values.ndim == 2 else "F32"]
            renamed = names[name.removesuffix(".weight")] + ".weight"
            writer.add_tensor(renamed, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
