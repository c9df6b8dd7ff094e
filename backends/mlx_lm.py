"""Text models, as mlx-lm defines them."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.base import Feed
from mlx_driver.backends.libraries import lm_module


class TextBackend:
    name = "mlx-lm"
    takes_positions = False

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def make_cache(self) -> list[Any]:
        return list(lm_module("models.cache").make_prompt_cache(self.model))

    def __call__(self, tokens: mx.array, cache: list[Any], feeds: list[Feed]) -> mx.array:
        logits: mx.array = self.model(tokens, cache=cache)
        return logits
