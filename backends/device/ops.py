"""What the engine needs of a device, written with MLX's own operations for any of them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from mlx_driver.backends.device.attention import holds_scores
from mlx_driver.backends.device.layout import Layout, dtype_name
from mlx_driver.backends.device.packed import TextPasses
from mlx_driver.backends.device.portable import Planner, PortablePlanner, PortableStorage
from mlx_driver.backends.device.storage import Access, Storage

Function = TypeVar("Function", bound=Callable[..., Any])
_CERTAIN = float(1 << 31)  # A probability of 1, as a fixed-point number.
_INFINITY = 0x7F800000  # Its bits as a float32.


class Pass(NamedTuple):
    """All that differs between two forward passes. Sequences' tokens follow one another."""

    tokens: list[int]
    positions: list[int]
    lengths: list[int]  # Of each sequence's part.
    accesses: Sequence[Access]  # One for each storage.
    template: Sequence[Any]  # The model's empty recurrent caches, if it has any,
    recurrent: Sequence[Any]  # and each sequence's state, which has such `caches`.
    wanted: list[int]  # The tokens whose logits are read.
    mode: Hashable  # The runner's choice of shortcuts.
    taps: bool = False  # Whether the hidden states are read too.


# Gives logits and a list of hidden states from tokens, each row's position before and after them,
# the tokens wanted, and the recurrent caches.
Model = Callable[[Any, Any, Any, Any, Any], Any]


class Ops:
    """A device with faster ways overrides these."""

    name = "mlx"  # Part of a cache's fingerprint: other arithmetic gives other tensors.
    xp: Any = mx  # The array library that samples from logits.
    lazy = True  # Whether building the next step can overlap with evaluating this one.
    fuses = True  # Whether fewer, larger products are faster.
    compiles = True  # Whether steps of a few tokens a sequence are compiled.
    replays = False  # Whether `replay` may do a pass.
    fixed_shapes = False  # Whether a shape that MLX has not seen costs more than any padding.
    prefill_chunk = 2048
    shared_chunk = 256  # The prefill chunk while other replies are streaming.

    @property
    def attention(self) -> str:
        """How attention runs, as `stats` names it."""
        return "portable"

    def planner(self) -> Planner:
        return PortablePlanner(self.fixed_shapes)

    def storage(self, layouts: list[Layout]) -> Storage:
        return PortableStorage(layouts, self.planner())

    def kv_dtype(self, produced: mx.Dtype) -> str:
        """The type that keys and values are kept in, given the one that the model makes."""
        return dtype_name(produced)

    def holds_scores(self, dim: int) -> bool:
        """Whether a prefill's attention takes memory for every query and key, at this head size."""
        return holds_scores(dim)

    def replay(self, work: Pass, model: Model) -> Any:
        """Do the pass without running `model` each time, and give its results; or give None."""
        return None

    def will_replay(self, mode: Hashable, tokens: int, logits: int) -> bool:
        """Whether `replay` is sure to take such a pass, in which lengths may then differ."""
        return False

    def text_passes(self) -> TextPasses:
        """How an encoder's passes run."""
        return TextPasses(self.fixed_shapes)

    def fused(self, function: Function) -> Function:
        """`function` of arrays, with its elementwise operations joined where that is cheap."""
        return function

    def array(self, x: Any) -> mx.array:
        """One of a model's intermediate results as an MLX array that may be kept."""
        kept: mx.array = x
        return kept

    def logits(self, x: mx.array) -> Any:
        """A model's output as a float32 array of `xp`."""
        return x.astype(mx.float32)

    def pick(self, x: mx.array, tokens: Sequence[int]) -> mx.array:
        """The given tokens of hidden states [batch, length, dim], as [1, len(tokens), dim]."""
        return x.reshape(1, -1, x.shape[-1])[:, mx.array(list(tokens), mx.int32)]

    def top_k_floor(self, shifted: Any, counts: Any) -> Any:
        """The lowest of each row's `counts` highest logits. Each row's highest is 0."""
        return _select(shifted, mx.ones(shifted.shape, mx.uint32), (counts - 1).astype(mx.uint32))

    def top_p_floor(self, shifted: Any, shares: Any) -> Any:
        """The lowest logit that has at most `shares` of its row's probability above it."""
        amounts = mx.round(mx.softmax(shifted, axis=-1) * _CERTAIN).astype(mx.uint32)
        floors = _select(shifted, amounts, (shares * _CERTAIN).astype(mx.uint32))
        return mx.where(shares < 1, floors, -mx.inf)


def _select(shifted: mx.array, amounts: mx.array, quota: mx.array) -> mx.array:
    """Each row's first logit, from the top, at which the sum of `amounts` passes `quota`.

    Nothing is sorted. The bits of a non-negative float order as an integer's do, so two histograms
    find the logit, half of its bits at a time. No order of adding changes their integer sums.
    """
    rows, bits = len(shifted), mx.abs(shifted).view(mx.uint32)
    found, origin = mx.zeros((rows, 1), mx.uint32), mx.arange(rows, dtype=mx.uint32)[:, None]
    for shift, bins in ((16, 1 << 15), (0, 1 << 16)):
        index = bits >> shift & bins - 1
        if not shift:
            # The other tokens add nothing, each to a bin of its own so that none is contended.
            inside = bits >> 16 == found >> 16
            amounts = amounts * inside
            index = mx.where(inside, index, mx.arange(bits.shape[1], dtype=mx.uint32) % bins)
        sums = mx.zeros(rows * bins, mx.uint32).at[origin * bins + index].add(amounts)
        sums = sums.reshape(rows, bins)
        passed = mx.cumsum(sums, axis=-1) <= quota
        quota = quota - mx.sum(sums * passed, axis=-1, keepdims=True)
        found = found | mx.sum(passed[:, :-1], axis=-1, keepdims=True).astype(mx.uint32) << shift
    return -mx.minimum(found, _INFINITY).view(mx.float32)
