"""Small models of mlx-lm's architectures, built in memory with random weights."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

# Every architecture takes the fields that it knows.
CONFIG = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "model_dim", "hidden_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["intermediate_size", "ffn_hidden_size", "intermediate_size_mlp"], 128),
    **dict.fromkeys(["max_position_embeddings", "n_ctx", "n_positions"], 512),
    **dict.fromkeys(["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"], 1e-5),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "kv_lora_rank"], 32),
    **dict.fromkeys(["linear_conv_kernel_dim", "conv_kernel", "linear_num_value_heads"], 4),
    **dict.fromkeys(["num_experts_per_tok", "linear_num_key_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["full_attention_interval", "sliding_window_pattern"], 2),
    **dict.fromkeys(["head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["decoder_sparse_step", "n_shared_experts", "n_group", "topk_group"], 1),
    **dict.fromkeys(["tie_word_embeddings", "use_bias", "attention_bias", "mlp_bias"], False),
    **dict.fromkeys(["norm_topk_prob", "use_conv_bias"], True),
    **dict.fromkeys(["rope_theta", "rotary_emb_base"], 10000.0),
    **dict.fromkeys(["partial_rotary_factor", "rotary_pct", "logit_scale"], 0.5),
    "vocab_size": 99,
    "sliding_window": 16,
    "q_lora_rank": 32,
    "state_size": 16,
    "n_groups": 2,
    "time_step_limit": (0.0, 100.0),
    "time_step_rank": 4,
    "mlp_only_layers": [],
    "rope_scaling": None,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
}


def build(name, kind="float32", widened=False, **changes):
    """`widened` holds the same values in float32, so that stock MLX computes in float32 too."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(CONFIG | {"model_type": name} | changes))
    rng = np.random.default_rng(0)

    def jitter(x):
        real = mx.issubdtype(x.dtype, mx.floating)
        return x + mx.array(rng.normal(0, 0.05, x.shape), mx.float32) if real else x

    model.update(tree_map(jitter, model.parameters()))
    model.set_dtype(getattr(mx, kind, mx.bfloat16))
    if kind == "4bit":
        nn.quantize(
            model,
            32,
            class_predicate=lambda _, m: (
                hasattr(m, "to_quantized") and m.weight.shape[-1] % 32 == 0
            ),
        )
    if widened:
        model.set_dtype(mx.float32)
    model.eval()
    mx.eval(model.parameters())
    return model


TOKENS = list(range(3, 40))


def stock_logits(model, tokens=TOKENS):
    return np.array(model(mx.array([tokens]), cache=make_prompt_cache(model))[0])


def error(got, expected):
    return np.abs(got - expected).max() / expected.std()
