"""Random-weight vision checkpoints, pictures for them, and stock mlx-vlm's answers.

Tokens are those of tiny_models.py. Greedy text never ends, and depends on every pixel.
"""

import functools
import json
from itertools import takewhile

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm import utils as vlm
from mlx_vlm.generate.ar import generate_step
from PIL import Image

from tests import tiny_models
from tests.host import user
from tests.unpatched import unpatched

MARKS = {
    "idefics": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "gemma": ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<|video|>"],
    "pixtral": ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[UNUSED]"],
}
SOFT, START, END, VIDEO = range(tiny_models.IMAGE_ID, tiny_models.IMAGE_ID + 4)
IDS = {"eos_token_id": tiny_models.EOS_ID, "pad_token_id": tiny_models.PAD_ID}
TEXT = IDS | {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VIDEO + 1,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
ROPE = {"type": "default", "mrope_section": [2, 3, 3]}
RECURRENT = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": ROPE | {"rope_theta": 10000, "partial_rotary_factor": 1.0},
}


def _idefics(kind):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    config = {"scale_factor": 2, "vision_config": TOWER | {"model_type": "idefics3_vision"}}
    files = {
        "processor_config": {"image_seq_len": 16},
        "preprocessor_config": {"image_processor_type": "Idefics3ImageProcessor", **sizes},
    }
    return "idefics", "<image>", config, files


def _qwen(kind):
    tower = TOWER | {"model_type": kind, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
    text = TEXT | (EXPERTS if "moe" in kind else {}) | {"model_type": kind, "rope_scaling": ROPE}
    if kind == "qwen2_vl":
        tower |= {"embed_dim": 32, "hidden_size": 64}
    elif kind == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    elif kind.startswith("qwen3_vl"):
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 64}
    else:
        text |= RECURRENT | {"num_hidden_layers": 4}
    config = {"text_config": text, "vision_config": tower, "video_token_id": VIDEO}
    config |= {"vision_start_token_id": START, "vision_end_token_id": END}
    sizes = {"patch_size": 4, "merge_size": 2, "min_pixels": 64, "max_pixels": 1 << 16}
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    return "qwen", placeholder, text | config, {"preprocessor_config": sizes}


def _gemma(kind):
    named = dict(zip(("image_token", "boi_token", "eoi_token"), MARKS["gemma"], strict=False))
    files = {"tokenizer_config": {"extra_special_tokens": named}}
    text = TEXT | {"sliding_window": 12, "sliding_window_pattern": 2}
    if kind == "gemma3":
        text |= {"model_type": "gemma3_text", "query_pre_attn_scalar": 16}
        text |= {"mm_tokens_per_image": 16}
        tower = TOWER | {"model_type": "siglip_vision_model"}
        files["processor_config"] = {"image_seq_length": 16}
        files["preprocessor_config"] = {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        }
        return "gemma", "<start_of_image>", {"text_config": text, "vision_config": tower}, files
    text |= {"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    text |= {"global_head_dim": 16, "hidden_size_per_layer_input": 16}
    text |= {"vocab_size_per_layer_input": VIDEO + 1}
    text |= {"use_bidirectional_attention": "vision" if kind == "gemma4_bidirectional" else None}
    pooling = {"patch_size": 4, "pooling_kernel_size": 2}
    tower = TOWER | pooling | {"num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 16}
    tower |= {"default_output_length": 20, "position_embedding_size": 128}
    files["processor_config"] = {"image_processor": pooling | {"max_soft_tokens": 20}}
    config = {"model_type": "gemma4", "text_config": text, "vision_config": tower}
    if kind == "gemma4_unified":
        del text["use_bidirectional_attention"]
        text |= {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}
        text |= {"num_kv_shared_layers": 0}
        tower = {"mm_embed_dim": 32, "output_proj_dims": 32}  # Its processor's sizes are fixed.
        config |= {"model_type": kind, "vision_config": tower}
    return "gemma", "<image_soft_token>", config | {"audio_config": None}, files


def _mistral(kind):
    text = TEXT | {"model_type": "mistral"}
    config = {
        "text_config": text,
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16},
    }
    sizes = {"patch_size": 4, "size": {"longest_edge": 32}}
    files = {"preprocessor_config": {"image_processor_type": "PixtralImageProcessor", **sizes}}
    return "pixtral", "[IMG]", config | {"spatial_merge_size": 2}, files


_RECIPES = {
    "idefics": _idefics,
    "smolvlm": _idefics,
    "qwen": _qwen,
    "gemma": _gemma,
    "mistral": _mistral,
}


def save(folder, config, files):
    """Write `config`, and weights for whatever mlx-vlm builds from it."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, content in (files | {"config": config}).items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    module, _ = vlm.get_model_and_args(config)
    config = json.loads(json.dumps({"text_config": {}, "vision_config": {}} | config))
    settings = module.ModelConfig.from_dict(config)
    settings = vlm.update_module_configs(settings, module, config, ["text", "vision", "perceiver"])
    mx.random.seed(0)  # Vectors keep their initial values.
    rng, weights = np.random.default_rng(0), {}
    for name, initial in sorted(tree_flatten(module.Model(settings).parameters())):
        if initial.ndim < 2:
            fixed = -4.0 if "A_log" in name else 1.0 if name.endswith("_gate") else None
            weights[name] = mx.full(initial.shape, fixed) if fixed else initial
            continue
        w = rng.standard_normal(initial.shape, dtype=np.float32)
        if "embed_tokens" not in name or "gemma" in config["model_type"]:
            w *= tiny_models.GAIN.get(f".{name}".split(".")[-2], 1.0) / w[0].size ** 0.5
        if name.endswith(("lm_head.weight", "embed_tokens.weight")):
            # Only printable tokens can win, whichever of the two is the head.
            quiet = np.ones(len(w), bool)
            quiet[tiny_models.PRINTABLE] = False
            w[quiet] *= 0.05
        weights[name] = mx.array(w)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def build(kind, folder, recipe=None):
    """A recipe gives the image's marks and placeholder, the config, and the other JSON files."""
    recipe = recipe or next(recipe for name, recipe in _RECIPES.items() if kind.startswith(name))
    marks, placeholder, config, files = recipe(kind)
    shared = {"model_type": kind, "image_token_id": SOFT, "image_token_index": SOFT}
    config = IDS | {"text_config": TEXT, "vocab_size": VIDEO + 1} | shared | config
    files["tokenizer_config"] = files.get("tokenizer_config", {}) | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    save(folder, config, files)
    tokenizer = tiny_models._tokenizer(vision=False)
    tokenizer.add_special_tokens(MARKS[marks] if isinstance(marks, str) else marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        tiny_models.TEMPLATE.replace("<image>", placeholder)
    )
    return folder


def picture(folder, seed, size=(48, 32)):
    """The path of a PNG of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path := folder / f"{seed}-{size[0]}x{size[1]}.png")
    return str(path)


def showing(*parts):
    """A user's message, in which each None is an image."""
    return user([{"type": "image"} if x is None else {"type": "text", "text": x} for x in parts])


@functools.cache
def _stock(model):
    network, processor = vlm.load(str(model), trust_remote_code=False)
    network.set_dtype(mx.float32)
    return network, processor


@unpatched
def stock(model, messages, images, count):
    """Stock mlx-vlm's prompt ids, greedy tokens and their log-probabilities."""
    network, processor = _stock(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    image_id = getattr(network.config, "image_token_index", None)
    inputs = vlm.prepare_inputs(processor, list(images), prompts=text, image_token_index=image_id)
    ids, pixels, mask = (
        inputs.pop(x, None) for x in ("input_ids", "pixel_values", "attention_mask")
    )
    for name in ("_position_ids", "_rope_deltas"):  # Stock would use those of the prompt before.
        if hasattr(network.language_model, name):
            setattr(network.language_model, name, None)
    steps = generate_step(ids, network, pixels, mask, max_tokens=count, temperature=0, **inputs)
    reply = takewhile(lambda step: not tokenizer.stopping_criteria(step[0]), steps)
    tokens, logprobs = zip(*((token, each[token].item()) for token, each in reply), strict=True)
    return ids[0].tolist(), list(tokens), list(logprobs)
