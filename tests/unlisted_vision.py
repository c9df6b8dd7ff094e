"""Recipes for tiny checkpoints of vision architectures that families.py does not list."""

from tests import tiny_vision
from tests.tiny_vision import END, ROPE, START, TEXT, TOWER, VIDEO

SQUARE = {"height": 32, "width": 32}
CLIP = TOWER | {"model_type": "clip_vision_model"}
SIGLIP = TOWER | {"model_type": "siglip_vision_model"}
QWEN2 = TEXT | {"model_type": "qwen2"}
GRID = {"patch_size": 4, "merge_size": 2, "min_pixels": 64, "max_pixels": 1 << 12}
PLAIN = ["<image>", "<unused1>", "<unused2>", "<unused3>"]


def _files(name, processor=None, **settings):
    files = {"preprocessor_config": {"image_processor_type": f"{name}ImageProcessor", **settings}}
    return files | ({"processor_config": processor} if processor else {})


def llava(kind):
    counts = {"patch_size": 4, "num_additional_image_tokens": 1}
    counts |= {"vision_feature_select_strategy": "default"}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
    config = {"vision_config": CLIP, "text_config": TEXT | {"model_type": "mistral"}} | grids
    if kind == "granite_vision":
        config |= {"vision_config": SIGLIP, "vision_feature_select_strategy": "full"}
        config |= {"text_config": TEXT | {"model_type": "granite"}}
        counts = {"patch_size": 4, "vision_feature_select_strategy": "full"}
    return PLAIN, "<image>", config, _files("LlavaNext", counts, **sizes, **grids)


def onevision(kind):
    grids = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32]]}
    config = {"vision_config": SIGLIP, "text_config": QWEN2, "video_token_index": VIDEO} | grids
    counts = {"num_image_tokens": 64, "vision_feature_select_strategy": "full"}
    files = _files("LlavaOnevision", counts, size=SQUARE, **grids)
    return [*PLAIN[:3], "<video>"], "<image>", config, files


def pixtral(kind):
    marks, placeholder, config, files = tiny_vision._mistral(kind)
    return marks, placeholder, config | {"spatial_merge_size": 1}, files


def paligemma(kind):
    config = {"vision_config": SIGLIP | {"projection_dim": 64}, "hidden_size": 64}
    config |= {"text_config": TEXT | {"model_type": "gemma"}}
    files = _files("Siglip", {"image_seq_length": 64}, size=SQUARE, image_seq_length=64)
    files["tokenizer_config"] = {"bos_token": "<unused1>"}
    return PLAIN, "<image>", config, files


def mllama(kind):
    tower = TOWER | {"num_global_layers": 1, "intermediate_layers_indices": [0]}
    text = TEXT | {"model_type": "mllama", "num_hidden_layers": 3, "cross_attention_layers": [1]}
    config = {"vision_config": tower | {"vision_output_dim": 64}, "text_config": text}
    files = _files("Mllama", size=SQUARE, max_image_tiles=4)
    files["tokenizer_config"] = {"bos_token": "<|begin_of_text|>"}
    return ["<|image|>", "<|begin_of_text|>", "<|python_tag|>", "<u>"], "<|image|>", config, files


def internvl(kind):
    tower = TOWER | {"model_type": "intern_vit_6b"}
    config = {"vision_config": tower, "text_config": QWEN2, "max_dynamic_patch": 2}
    return ["<IMG_CONTEXT>", "<img>", "</img>", "<image>"], "<image>", config, {}


def glm(kind):
    tower = TOWER | {"model_type": kind, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
    text = TEXT | {"model_type": f"{kind}_text", "partial_rotary_factor": 1.0}
    text |= {"rope_scaling": ROPE, "rope_parameters": ROPE | {"rope_theta": 10000}}
    config = {"vision_config": tower, "text_config": text, "video_token_id": VIDEO}
    config |= {"vision_start_token_id": START, "vision_end_token_id": END}
    config |= {"image_start_token_id": START, "image_end_token_id": END}
    marks = ["<|image|>", "<|begin_of_image|>", "<|end_of_image|>", "<|video|>"]
    files = _files("Glm4v", size={"shortest_edge": 64, "longest_edge": 1 << 12}, **GRID)
    return marks, marks[1] + marks[0] + marks[2], config, files


def paddleocr(kind):
    text = TEXT | {"rope_scaling": ROPE, "model_type": kind, "hidden_size": 1024}
    config = text | {"text_config": text, "vision_config": TOWER | {"model_type": kind}}
    config |= {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": VIDEO}
    marks = ["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>", "<|video_pad|>"]
    return marks, marks[1] + marks[0] + marks[2], config, {"preprocessor_config": GRID}


def lfm2(kind):
    text = TEXT | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
    text |= {"block_dim": 64, "block_ff_dim": 128, "conv_dim": 64, "conv_dim_out": 64}
    config = {"text_config": text, "vision_config": TOWER | {"num_patches": 64}}
    sizes = {"encoder_patch_size": 4, "min_image_tokens": 4, "max_image_tokens": 16}
    sizes |= {"tile_size": 32, "max_num_patches": 64, "patch_size": 4, "downsample_factor": 2}
    marks = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    config |= sizes | {"projector_hidden_size": 64}
    return marks, "<image>", config, _files("Lfm2Vl", sizes, **sizes)


def aya(kind):
    text = TEXT | {"model_type": "cohere2", "sliding_window": 12, "sliding_window_pattern": 2}
    config = {"text_config": text, "vision_config": SIGLIP, "alignment_intermediate_size": 64}
    marks = ["<|IMG_PATCH|>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<image>"]
    counts = {"patch_size": 8, "img_size": 32, "downsample_factor": 1}
    return marks, "<image>", config, _files("GotOcr2", counts, size=SQUARE, max_patches=2)


def idefics2(kind):
    perceiver = {"model_type": kind, "resampler_n_latents": 8, "resampler_depth": 1}
    perceiver |= {"resampler_head_dim": 16, "resampler_n_heads": 4, "num_key_value_heads": 2}
    config = {"vision_config": TOWER | {"model_type": kind}, "perceiver_config": perceiver}
    sizes = {"size": {"shortest_edge": 32, "longest_edge": 32}, "do_image_splitting": False}
    return "idefics", "<image>", config, _files("Idefics2", {"image_seq_len": 8}, **sizes)


def llama4(kind):
    text = TEXT | {"model_type": "llama4_text", "num_hidden_layers": 4, "num_local_experts": 2}
    text |= {"intermediate_size_mlp": 64, "attention_chunk_size": 512, "num_experts_per_tok": 1}
    tower = TOWER | {"model_type": "llama4_vision_model", "image_size": 56, "patch_size": 14}
    tower |= {"initializer_range": 0.02, "norm_eps": 1e-5, "num_channels": 3, "rope_theta": 10000}
    tower |= {"pixel_shuffle_ratio": 0.5, "projector_dropout": 0, "vision_feature_layer": -1}
    tower |= {"intermediate_size": 128, "vision_feature_select_strategy": "default"}
    tower |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 64)
    marks = ["<|patch|>", "<|image_start|>", "<|image_end|>", "<|image|>"]
    files = {"preprocessor_config": {"size": {"height": 56, "width": 56}, "max_patches": 1}}
    return marks, "<|image|>", {"text_config": text, "vision_config": tower}, files


def bunny(kind):
    config = QWEN2 | {"model_type": "llava-qwen2", "mm_hidden_size": 32, "auto_map": {}}
    config |= {
        "vision_config": SIGLIP | {"image_size": 384, "patch_size": 14},
        "text_config": QWEN2,
    }
    return PLAIN, "<image>", config | {"image_token_index": -200, "image_token_id": -200}, {}


RECIPES = {
    "llava_next": llava,
    "granite_vision": llava,
    "llava_onevision": onevision,
    "pixtral": pixtral,
    "paligemma": paligemma,
    "mllama": mllama,
    "internvl_chat": internvl,
    "glm4v": glm,
    "glm_ocr": glm,
    "paddleocr_vl": paddleocr,
    "lfm2_vl": lfm2,
    "aya_vision": aya,
    "idefics2": idefics2,
    "llama4": llama4,
    "llava_bunny": bunny,
}


def build(kind, folder):
    return tiny_vision.build(kind, folder, RECIPES[kind])
