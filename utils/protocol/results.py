"""The results of the methods that do not stream."""

from msgspec import Struct

from mlx_driver.utils.protocol.requests import Message


class RenderResult(Struct):
    formatted_prompt: str | None
    error: str | None = None


class FormatTestResult(Struct):
    formatted_prompt: str | None
    template_applied: bool
    model_specific_processing: list[Message] | None
    error: str | None = None


class TokenizeResult(Struct):
    token_ids: list[int]
    token_count: int
    error: str | None = None


class CachePrefillResult(Struct, omit_defaults=True, kw_only=True):
    cache_path: str | None = None
    token_count: int
    cached_tokens: int
    prefix_offsets: list[int] | None = None
    prefix_hashes: list[str] | None = None


class EmbedResult(Struct):
    embeddings: list[list[float]]
    prompt_tokens: int


class RerankResult(Struct):
    """The model's raw scores, in the documents' order."""

    scores: list[float]
    prompt_tokens: int


class ContinuationScore(Struct):
    """`greedy` says whether each token of the continuation was the likeliest."""

    logprob: float
    token_count: int
    greedy: bool


class ScoreResult(Struct):
    scores: list[ContinuationScore]


class MemoryStats(Struct):
    """In bytes. `active` is the state of the requests that are running."""

    weights: int
    active: int
    limit: int
    process: int


class TierStats(Struct):
    entries: int
    bytes: int
    limit: int


class CacheStats(Struct):
    memory: TierStats
    disk: TierStats | None
    hits: int
    misses: int
    cached_tokens: int


class QueueStats(Struct):
    running: int
    waiting: int


class EngineStats(Struct):
    """`failed` are the shortcuts that did not pass their probe. Some are probed on first use."""

    device: str
    attention: str
    shortcuts: list[str]
    failed: list[str]


class StatsResult(Struct):
    """`computed_tokens` counts every token that has gone through the model."""

    memory: MemoryStats
    cache: CacheStats
    queue: QueueStats
    steps: int
    computed_tokens: int
    engine: EngineStats
