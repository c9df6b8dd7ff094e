"""The keywords that each call takes. They keep the names that protocol.md gives them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from mlx_driver.client.messages import Image
from mlx_driver.client.tools import AnyTool
from mlx_driver.utils.protocol.events import Progress

AnyPath = str | os.PathLike[str]
Size = int | str  # Bytes, or text such as "512M".


class LoadOptions(TypedDict, total=False):
    """The driver's command-line flags, then what only a client has."""

    revision: str | None
    subfolder: str | None
    adapter: AnyPath | None
    dtype: Literal["float32", "bfloat16", "float16"] | None
    device: Literal["cpu", "gpu"] | None
    backend: Literal["auto", "lm", "vlm", "optiq"]
    text_only: bool
    trust_remote_code: bool
    stock_ops: bool
    drafter: AnyPath | None
    draft_block_size: int | None
    kv_bits: int | None
    memory: Size | None
    cache_memory: Size | None
    cache_dir: AnyPath | None
    cache_disk: Size
    shards: int | None
    hostfile: AnyPath | None
    env: Mapping[str, str] | None
    on_progress: Callable[[Progress], object] | None
    on_log: Callable[[str], object] | None


class CallOptions(TypedDict, total=False):
    timeout: float | None
    on_progress: Callable[[Progress], object] | None


class PromptOptions(CallOptions, total=False):
    """What shapes a prompt."""

    tools: Sequence[AnyTool] | None
    images: Sequence[Image] | None
    max_image_size: int | None
    reasoning_effort: str | None
    template_args: Mapping[str, Any] | None


class PrefillOptions(PromptOptions, total=False):
    cache_path: AnyPath | None
    base_cache_path: AnyPath | None
    trim_to_tokens: int | None


class GenerateOptions(PromptOptions, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    prompt_logprobs: int | None
    response_format: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    verbatim: bool | None
    stream_tool_calls: bool | None
    max_reasoning_tokens: int | None
    overflow: Literal["error", "drop_oldest"] | None
    num_beams: int | None
    n: int | None
    length_penalty: float | None
    early_stopping: bool | None
    speculate: bool | None
    primer: str | None
    cache_path: AnyPath | None
    cache_trim_tokens: int | None


class CompleteOptions(GenerateOptions, total=False):
    suffix: str | None


class RerankOptions(CallOptions, total=False):
    truncate: bool | None


class EmbedOptions(RerankOptions, total=False):
    prompt_name: str | None
    dimensions: int | None
