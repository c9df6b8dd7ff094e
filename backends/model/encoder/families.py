"""mlx-vlm's encoders, run on texts that lie end to end.

Their own calls take a padded batch. Here each token is a row, with its own position, and their
layers are handed the pass's attention where they expect a mask.
"""

from abc import ABC, abstractmethod
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_driver.backends.device.packed import Tokens
from mlx_driver.backends.model.encoder.recipe import BIDIRECTIONAL

Config = dict[str, Any]


def _rope(config: Config, layers: str | None = None) -> Config:
    """transformers 5 moved what mlx-vlm reads into `rope_parameters`."""
    parameters = config.get("rope_parameters") or {}
    return dict(parameters.get(layers) or {}) if layers else dict(parameters)


class Family(nn.Module, ABC):
    attention_file: str | None  # The module of mlx-vlm whose layers call for attention.
    first_position = 0

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model = model

    @staticmethod
    def configured(config: Config) -> Config:
        """`config` in the terms that mlx-vlm's classes read."""
        return config

    @abstractmethod
    def __call__(self, tokens: Tokens) -> mx.array:
        """The last hidden states, as [tokens, 1, width]."""

    def classify(self, pooled: mx.array) -> Any:
        return self.model.classifier(self.model.pooler(pooled[:, None]))


class Bert(Family):
    attention_file = "bert.bert"

    def __call__(self, tokens: Tokens) -> Any:
        tables = self.model.embeddings
        h = tables.word_embeddings(tokens.ids) + tables.token_type_embeddings(tokens.types)
        h = tables.LayerNorm(h + tables.position_embeddings(tokens.positions))
        return self.model.encoder(h, tokens.attend)


class XlmRoberta(Bert):
    attention_file = "xlm_roberta.xlm_roberta"

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__(model, config)
        self.first_position = model.embeddings.padding_idx + 1

    def classify(self, pooled: mx.array) -> Any:
        return self.model.classifier(pooled[:, None])


class ModernBert(Family):
    attention_file = None

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__(model, config)
        if (activation := config.get("hidden_activation", "gelu")) != "gelu":
            raise ValueError(f"hidden_activation must be gelu, not {activation!r}")
        # mlx-vlm has the approximation with tanh, and the models were trained with the exact one.
        for module in model.modules():
            if "act" in module:
                module.act = nn.GELU()

    @staticmethod
    def configured(config: Config) -> Config:
        kinds = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
        bases = {
            key: x for key, kind in kinds.items() if (x := _rope(config, kind).get("rope_theta"))
        }
        return config | bases | _period(config, "global_attn_every_n_layers", 0)

    def __call__(self, tokens: Tokens) -> Any:
        model = self.model
        h = model.embeddings(tokens.ids)
        for layer in model.layers:
            own, count = layer.attn, layer.attn.num_heads
            heads = own.Wqkv(layer.attn_norm(h)).reshape(h.shape[0], 3 * count, 1, own.head_dim)
            rotated = own.rotary_emb(heads[:, : 2 * count], offset=tokens.offsets)
            seen = tokens.attend(
                *(rotated[:, :count], rotated[:, count:], heads[:, 2 * count :], own.scale),
                window=model.local_attention // 2 + 1 if own.local else None,
            )
            h = h + own.Wo(seen.reshape(h.shape[0], 1, -1))
            h = h + layer.mlp(layer.mlp_norm(h))
        return model.final_norm(h)

    def classify(self, pooled: mx.array) -> Any:
        return self.model.classifier(self.model.head(pooled))


def _period(config: Config, key: str, shift: int) -> Config:
    """mlx-vlm knows only how often a layer is global, where configs may list each layer's type."""
    if not (kinds := config.get("layer_types")):
        return {}
    for period in range(1, len(kinds) + 2):
        if all((x == "full_attention") == ((n + shift) % period == 0) for n, x in enumerate(kinds)):
            return {key: period}
    raise ValueError("layer_types must repeat with one full_attention layer in each period")


def _uncached(tokens: Tokens) -> Any:
    """Layers of language models take their positions from a cache."""
    return SimpleNamespace(offset=tokens.offsets, update_and_fetch=lambda k, v: (k, v))


class Qwen3(Family):
    attention_file = "qwen3.language"

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__(model, config)
        self._causal = config.get("is_causal", True) and not config.get(BIDIRECTIONAL)

    @staticmethod
    def configured(config: Config) -> Config:
        rope = _rope(config)
        return config | ({"rope_theta": rope["rope_theta"], "rope_scaling": rope} if rope else {})

    def __call__(self, tokens: Tokens) -> Any:
        model, attend = self.model.model, partial(tokens.attend, causal=self._causal)
        h, cache = model.embed_tokens(tokens.ids), _uncached(tokens)
        for layer in model.layers:
            h = layer(h, attend, cache)
        return model.norm(h)

    def classify(self, pooled: mx.array) -> Any:
        return self.model.score(pooled)


class Gemma3(Family):
    attention_file = "gemma3.language"

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__(model, config)
        self._causal, window = not config.get(BIDIRECTIONAL), model.model.window_size
        self._window = window if self._causal else window // 2 + 1
        # transformers rounds it to the type of the weights.
        dtype = model.model.norm.weight.dtype
        self._scale = mx.array(config["hidden_size"] ** 0.5).astype(dtype).item()

    @staticmethod
    def configured(config: Config) -> Config:
        full, sliding = _rope(config, "full_attention"), _rope(config, "sliding_attention")
        bases = {
            "rope_global_base_freq": full.get("rope_theta", config.get("rope_theta")),
            "rope_local_base_freq": sliding.get("rope_theta"),
            "rope_scaling": full,
        }
        given = {key: value for key, value in bases.items() if value}
        return config | given | _period(config, "sliding_window_pattern", 1)

    def __call__(self, tokens: Tokens) -> Any:
        model, cache = self.model.model, _uncached(tokens)
        h = model.embed_tokens(tokens.ids) * self._scale
        for layer in model.layers:
            window = self._window if layer.self_attn.is_sliding else None
            h = layer(h, partial(tokens.attend, window=window, causal=self._causal), cache)
        return model.norm(h)


CLASSES: dict[str, type[Family]] = {
    "bert": Bert,
    "xlm_roberta": XlmRoberta,
    "modernbert": ModernBert,
    "qwen3_embedding": Qwen3,
    "gemma3_embedding": Gemma3,
}
