"""A forward pass over whole texts that lie end to end, with MLX's own operations.

Every layer but attention takes the tokens as they are. For attention, short texts of like lengths
are gathered into a few batches, and a long text goes a block of its queries at a time.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device import buckets

QUERIES = 512  # The most of one text in a call, so that scores grow no faster than its length.
LEAST_BUCKET = 32


class Attend(Protocol):
    def __call__(
        self, q: Any, k: Any, v: Any, scale: float, window: int | None = None, causal: bool = False
    ) -> Any:
        """All are [tokens, heads, 1, dim]. A token sees those of its text nearer than `window`."""


class Packed(NamedTuple):
    """All that differs between two passes."""

    ids: list[int]
    positions: NDArray[Any]
    types: NDArray[Any]
    bounds: list[int]  # Each text's start, and then the end.


class Tokens(NamedTuple):
    """A pass as the model sees it."""

    ids: Any  # These three are [tokens, 1].
    positions: Any
    types: Any
    offsets: Any  # The positions again, as [tokens].
    attend: Attend


Model = Callable[[Tokens], mx.array]


def tokens_of(work: Packed, attend: Attend) -> Tokens:
    ids, positions, types = (mx.array(np.array(x, np.int32)[:, None]) for x in work[:3])
    return Tokens(ids, positions, types, positions[:, 0], attend)


class TextPasses:
    """A device with faster ways overrides these."""

    chunk = 4096  # Tokens in a pass.

    def __init__(self, fixed_shapes: bool = False) -> None:
        self._fixed_shapes = fixed_shapes

    def prepare(self, model: nn.Module) -> None:
        """Lay the model's weights out as this device would have them."""

    def score_bytes(self, tokens: int) -> int:
        """The most that one head's attention takes in a pass."""
        return 2 * 4 * tokens * min(tokens, QUERIES)

    def run(self, model: Model, work: Packed) -> NDArray[np.float32]:
        """The model's result for each token, which is valid until the next pass."""
        states = model(tokens_of(work, _Attention(work.bounds, self._fixed_shapes)))
        return np.asarray(states.astype(mx.float32)).reshape(len(work.ids), -1)


class _Call:
    """Queries [start, stop) of some texts, against the keys that they can see."""

    def __init__(self, texts: NDArray[np.int32], start: int, stop: int, width: int) -> None:
        """`texts` has each one's first token and length. Keys are padded to `width`."""
        self._firsts, self._lengths = texts[:, :1], texts[:, 1:]
        self._start, self._stop, self._width = start, stop, width
        self.tokens = self._places(start, stop)
        self._queries = mx.array(self.tokens)
        self._keys: dict[tuple[int | None, bool], tuple[mx.array, mx.array | None]] = {}

    def _places(self, start: int, stop: int) -> Any:
        """Padding repeats a text's last token, so no text is ever read for another."""
        return self._firsts + np.minimum(np.arange(start, stop, dtype=np.int32), self._lengths - 1)

    def _seen(self, window: int | None, causal: bool) -> tuple[mx.array, mx.array | None]:
        reach = window - 1 if window else self._width
        low, high = max(self._start - reach, 0), min(self._stop + reach * (not causal), self._width)
        keys, lengths = mx.arange(low, high), mx.array(self._lengths)[:, None, :, None]
        mask = keys < lengths if self._lengths.min() < high else None
        if causal or window:
            behind = mx.minimum(mx.arange(self._start, self._stop)[:, None], lengths - 1) - keys
            near = (behind <= reach) & (behind >= (0 if causal else -reach))
            mask = near if mask is None else mask & near
        return mx.array(self._places(low, high)), mask

    def __call__(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None, causal: bool
    ) -> mx.array:
        if (window, causal) not in self._keys:
            self._keys[window, causal] = self._seen(window, causal)
        keys, mask = self._keys[window, causal]
        q, k, v = (x.swapaxes(1, 2) for x in (q[self._queries], k[keys], v[keys]))
        result = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
        return result.swapaxes(1, 2).flatten(0, 1)


class _Attention:
    def __init__(self, bounds: list[int], fixed_shapes: bool) -> None:
        """With `fixed_shapes`, a shape that MLX has not seen costs far more than any padding."""
        self._calls: list[_Call] = []
        batches = defaultdict(list)
        for start, stop in pairwise(bounds):
            length = stop - start
            alone = start if length > QUERIES else None
            batches[buckets.coarse(length, LEAST_BUCKET), alone].append((start, length))
        for (bucket, _), own in batches.items():
            if fixed_shapes:
                own += own[-1:] * (buckets.coarse(len(own), 1) - len(own))
            texts, longest = np.array(own, np.int32), max(length for _, length in own)
            width = bucket if fixed_shapes else longest
            for start in range(0, longest, QUERIES):
                self._calls.append(_Call(texts, start, min(start + QUERIES, width), width))
        computed = np.concatenate([call.tokens.ravel() for call in self._calls])
        self._order = mx.array(np.unique(computed, return_index=True)[1].astype(np.int32))

    def __call__(
        self, q: Any, k: Any, v: Any, scale: float, window: int | None = None, causal: bool = False
    ) -> mx.array:
        q, k, v = (x.squeeze(2) for x in (q, k, v))
        results = [call(q, k, v, scale, window, causal) for call in self._calls]
        return mx.concatenate(results)[self._order][:, :, None]
