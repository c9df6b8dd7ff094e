"""The architectures whose images go through the engine. Any other runs alone.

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
    "mistral3": Family(),
}


def family_of(config: dict[str, Any]) -> Family | None:
    # Gemma 4 attends both ways only when the whole prompt is in one pass.
    at_once = (config.get("text_config") or {}).get("use_bidirectional_attention") == "vision"
    return None if at_once or "model_file" in config else _FAMILIES.get(config["model_type"])
