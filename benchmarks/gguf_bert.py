"""Writes a BERT embedding model with mean pooling as the GGUF file that llama.cpp reads."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file


def write(model: Path, path: Path, dtype: str) -> None:
    config = json.loads((model / "config.json").read_text())
    writer, layers = gguf.GGUFWriter(path, "bert"), config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    words = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_token_list([_spelled(word) for word in sorted(words, key=words.get)])
    gguf.SpecialVocab(model).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    for name, values in load_file(model / "model.safetensors").items():
        if name.startswith(("pooler.", "embeddings.position_ids")):
            continue
        narrow = values.ndim == 2 and name.startswith("encoder.")
        kind = gguf.GGMLQuantizationType[dtype.upper() if narrow else "F32"]
        renamed = names.get_name(name, (".weight", ".bias")) or name
        writer.add_tensor(renamed, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _spelled(word: str) -> str:
    """llama.cpp marks the pieces that start a word, where BERT marks those that do not."""
    if word.startswith("[") and word.endswith("]"):
        return word
    return word[2:] if word.startswith("##") else f"▁{word}"
