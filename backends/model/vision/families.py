"""The architectures that are known to take their images one at a time. Any other is probed.

For these, an image's embeddings depend on nothing but the image, take the place of its tokens one
for one, and leave no state in the model. Nothing in mlx-vlm declares that, so each entry is
compared with mlx-vlm in tests/test_vision_families.py.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    tiled: bool = False  # The tower sees each tile by itself, and each has its run of tokens.
    bidirectional: bool = False  # An image's tokens attend to each other.
    needs_mask: bool = False  # The model lets them do so only in a pass over the whole prompt.


_FAMILIES = {
    "idefics3": Family(tiled=True),
    "smolvlm": Family(tiled=True),
    "gemma3": Family(bidirectional=True),
    "qwen2_vl": Family(),
    "qwen2_5_vl": Family(),
    "qwen3_vl": Family(),
    "qwen3_vl_moe": Family(),
    "qwen3_5": Family(),
    "qwen3_5_moe": Family(),
    "gemma4": Family(),
    "gemma4_unified": Family(),
    "mistral3": Family(),
}


def family_of(config: dict[str, Any]) -> Family | None:
    family = None if "model_file" in config else _FAMILIES.get(config["model_type"])
    # Unlike the other Gemma 4 models, the unified one attends both ways unless it says otherwise.
    default = "vision" if config.get("model_type") == "gemma4_unified" else None
    both_ways = (config.get("text_config") or {}).get("use_bidirectional_attention", default)
    return (
        Family(bidirectional=True, needs_mask=True) if family and both_ways == "vision" else family
    )
