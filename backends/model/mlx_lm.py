"""Text models, as mlx-lm defines them."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.libraries import lm_module
from mlx_driver.backends.model.base import Segment


class TextBackend:
    name = "mlx-lm"
    takes_positions = False

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def make_cache(self) -> list[Any]:
        return list(lm_module("models.cache").make_prompt_cache(self.model))

    def text_positions(self, segment: Segment) -> range:
        return range(segment.start, segment.start + len(segment.tokens))

    def inputs(self, segments: list[Segment], shape: tuple[int, int]) -> dict[str, Any]:
        return {}

    def __call__(self, tokens: mx.array, cache: list[Any], inputs: dict[str, Any]) -> mx.array:
        logits: mx.array = self.model(tokens, cache=cache)
        return logits
