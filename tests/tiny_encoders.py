"""Random-weight encoders of each family, laid out as sentence-transformers publishes them.

fixtures/encoders.json holds what sentence-transformers computes for them. To make it again:

    python -m tests.tiny_encoders DIR
    python tests/record_encoders.py DIR  # Where sentence-transformers is installed.
"""

import json
import random
import sys
import zlib
from importlib import import_module
from pathlib import Path

import numpy as np
from mlx.utils import tree_flatten
from safetensors.numpy import save_file
from tokenizers import processors

from tests import tiny_models

WIDTH, LENGTH, ROWS = 64, 1200, 288
_rng = random.Random(0)
# The longest passes both the length of the models and that of a recorded pass.
TEXTS = ["".join(_rng.choices("abcdefg hi", k=count)) for count in (1, 9, 40, 0, 150, 530, 1500)]
QUERY = "which one?"

_SIZES = {
    "vocab_size": ROWS,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "max_position_embeddings": LENGTH + 2,
    "pad_token_id": 1,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 48, "rms_norm_eps": 1e-6, "rope_theta": 5000.0}
_LAYERS = ["sliding_attention", "full_attention"]
# For each type: its class in transformers, its package in mlx-vlm, and what its config adds.
_TYPES = {
    "bert": ("Bert", "bert", {"type_vocab_size": 2}),
    "xlm-roberta": ("XLMRoberta", "xlm_roberta", {"type_vocab_size": 1, "layer_norm_eps": 1e-5}),
    "modernbert": (
        "ModernBert",
        "modernbert",
        {
            "local_attention": 16,
            "classifier_pooling": "mean",
            "layer_types": _LAYERS[::-1],
            "rope_parameters": {
                name: {"rope_type": "default", "rope_theta": theta}
                for name, theta in zip(_LAYERS, (300.0, 9000.0), strict=True)
            },
        },
    ),
    "qwen3": ("Qwen3", "qwen3_embedding", _DECODER | {"tie_word_embeddings": True}),
    "gemma3_text": (
        "Gemma3Text",
        "gemma3_embedding",
        _DECODER
        | {
            "use_bidirectional_attention": True,
            "sliding_window": 20,
            "layer_types": _LAYERS,
            "query_pre_attn_scalar": 48,
            "rope_local_base_freq": 200.0,
        },
    ),
}
_ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_IDENTITY = "torch.nn.modules.linear.Identity"


def _pooling(**config):
    return "Pooling", {"word_embedding_dimension": WIDTH, **config}


def _dense(inputs, outputs, bias=False, activation=_IDENTITY, **more):
    config = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return "Dense", config | {"activation_function": activation} | more


_NORMALIZE = "Normalize", None
# For each: its type, its head, and the modules that follow the model.
KINDS = {
    "bert": ("bert", "Model", [_pooling(pooling_mode=_ALL_MODES, include_prompt=False)]),
    "xlm-roberta": (
        "xlm-roberta",
        "Model",
        [
            _pooling(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False),
            _dense(WIDTH, 40, True, "torch.nn.modules.activation.Tanh"),
            _NORMALIZE,
        ],
    ),
    "modernbert": ("modernbert", "Model", [_pooling(pooling_mode_mean_tokens=True), _NORMALIZE]),
    "qwen3": ("qwen3", "ForCausalLM", [_pooling(pooling_mode="lasttoken"), _NORMALIZE]),
    "gemma3": (
        "gemma3_text",
        "Model",
        [_pooling(pooling_mode="mean"), _dense(WIDTH, 256), _dense(256, WIDTH), _NORMALIZE],
    ),
    "bert-reranker": ("bert", "ForSequenceClassification", []),
    "xlm-roberta-reranker": ("xlm-roberta", "ForSequenceClassification", []),
    "modernbert-reranker": ("modernbert", "ForSequenceClassification", []),
    "staged-reranker": (
        "modernbert",
        "Model",
        [
            _pooling(pooling_mode="cls"),
            _dense(WIDTH, WIDTH, activation="torch.nn.modules.activation.GELU"),
            ("LayerNorm", {"dimension": WIDTH}),
            _dense(WIDTH, 1, True, module_output_name="scores"),
        ],
    ),
    "qwen3-reranker": ("qwen3", "ForCausalLM", []),
}


def _save(shapes, folder):
    def tensor(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) == 1:
            return noise / 4 + ("norm.weight" in name.lower())
        return noise if "embed" in name else 1.5 * noise / shape[1] ** 0.5

    weights = {name: tensor(name, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _write(path, content):
    path.write_text(json.dumps(content))


def _shapes(model_type, head, config):
    """By the names that transformers gives the tensors."""
    package = import_module(f"mlx_vlm.models.{_TYPES[model_type][1]}")
    classifies = head == "ForSequenceClassification"
    kind = package.SequenceClassificationModel if classifies else package.Model
    parameters = tree_flatten(kind(package.ModelConfig.from_dict(config)).parameters())
    base = {"bert": "bert.", "xlm-roberta": "roberta."}.get(model_type, "model.")
    return {
        (base * (head != "Model") * (not name.startswith(("classifier", "head"))))
        + name.removeprefix("model."): array.shape
        for name, array in parameters
        if not name.startswith("dense.")
    }


def _tokenizer(model_type, folder):
    tokenizer = tiny_models._tokenizer(vision=False)
    tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    tokenizer.add_tokens(["yes", "no"])
    single, pair = {
        "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "xlm-roberta": ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
        "qwen3": ("$A [SEP]", None),
    }.get(model_type, ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]"))
    marks = [(text, tokenizer.token_to_id(text)) for text in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    config = {"tokenizer_class": "TokenizersBackend", "model_input_names": names}
    named = {"pad_token": tokenizer.id_to_token(1), "sep_token": "[SEP]", "cls_token": "[CLS]"}
    _write(folder / "tokenizer_config.json", config | named | {"model_max_length": LENGTH})


def build(kind, parent, **changes):
    """The folder is named for its kind, since nothing else marks Qwen3's reranker."""
    (model_type, head, modules), folder = KINDS[kind], Path(parent) / kind
    folder.mkdir()
    name, _, own = _TYPES[model_type]
    config = {"model_type": model_type, "architectures": [name + head], **_SIZES, **own}
    config |= {"id2label": {"0": "LABEL_0"}} | changes
    _write(folder / "config.json", config)
    _save(_shapes(model_type, head, config), folder)
    _tokenizer(model_type, folder)
    if not modules:
        return folder
    listed = [("", "Transformer")]
    for index, (module, settings) in enumerate(modules, 1):
        listed.append((f"{index}_{module}", module))
        if settings:
            (place := folder / listed[-1][0]).mkdir()
            _write(place / "config.json", settings)
        if module == "Dense":
            shape = settings["out_features"], settings["in_features"]
            bias = {"linear.bias": shape[:1]} if settings["bias"] else {}
            _save({"linear.weight": shape} | bias, place)
        elif module == "LayerNorm":
            _save({"norm.weight": (WIDTH,), "norm.bias": (WIDTH,)}, place)
    entries = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{module}"}
        for n, (path, module) in enumerate(listed)
    ]
    _write(folder / "modules.json", entries)
    prompts = {"prompts": {"query": "find: ", "usual": "> "}, "default_prompt_name": "usual"}
    described = {"model_type": "CrossEncoder"} if "reranker" in kind else prompts
    _write(folder / "config_sentence_transformers.json", described)
    return folder


if __name__ == "__main__":
    for each in KINDS:
        build(each, sys.argv[1])
    _write(Path(sys.argv[1], "inputs.json"), {"texts": TEXTS, "query": QUERY})
