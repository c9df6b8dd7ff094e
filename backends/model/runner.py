"""Runs a model over many sequences' states at once, in the fastest way that the model allows."""

import copy
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_driver.backends.device.ops import Ops, Pass
from mlx_driver.backends.kv.lane import Lane
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.attention import Batch, View
from mlx_driver.backends.model.base import Backend, Feed
from mlx_driver.backends.model.fusion import fuse
from mlx_driver.backends.model.head import Head
from mlx_driver.utils import log
from mlx_driver.utils.errors import DriverError

_PROBE = [11, 40, 73, 97, 58]


class Mode(NamedTuple):
    lanes: bool  # Attention layers keep their state in lanes rather than in their own caches.
    handles: bool  # They attend through MLX's attention, so they can be given handles.
    picks: bool  # The output head can be given some of the tokens only.


_MODES = [
    Mode(True, True, True),
    Mode(True, False, True),
    Mode(True, True, False),
    Mode(True, False, False),
    Mode(False, False, True),
]
_STOCK = Mode(False, False, False)


class _Row(list[Any]):
    """One sequence's arrays in a cell, and the batch that they are a row of."""

    batch: list[Any]
    place: tuple[int, int]  # Which row, of how many.


def _leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        yield from _leaves(cache.caches) if type(cache).__name__ == "CacheList" else [cache]


def _rebuild(cache: Any, leaves: Iterator[Any]) -> Any:
    if type(cache).__name__ != "CacheList":
        return next(leaves)
    return type(cache)(*(_rebuild(inner, leaves) for inner in cache.caches))


class Runner:
    """No model is trusted by name: each shortcut is first tried against the model's own caches."""

    def __init__(self, backend: Backend, ops: Ops, kv_bits: int | None = None) -> None:
        self.ops = ops
        self.computed_tokens = 0
        self._backend = backend
        self._template = backend.make_cache()
        self._bits: int | None = None
        self._use(_STOCK)
        self._head: Head | None = None
        # Cut as the probe cuts it: at 16 bits, other cuts round differently and pick other experts.
        self._expected = self._read(self._in_two(self.new_state(), 3))
        self.width: int = self._expected.shape[-1]
        self._head = Head(backend.model, self.width, ops)
        for mode in _MODES:
            self._use(mode)
            if self._passes(self._probe_alone):
                break
        else:
            self._use(_STOCK)
        groups = fuse(backend.model) if ops.fuses else []
        if groups and not self._passes(self._probe_one_token):
            for group in groups:
                group.enabled = False
        self._batches: bool | None = None  # Probed when it first matters.
        if kv_bits and not any(self._is_lane):
            message = "--kv-bits needs attention layers with plain keys and values"
            raise DriverError(f"{message}, and this model has none", "load_failed")
        self._bits = kv_bits
        self.resumes_anywhere = all(self._is_lane)
        self._sample = self.new_state()
        self.forward([Feed(self._sample, _PROBE[:1], 0)])
        self.computed_tokens = 0

    @property
    def layout(self) -> str:
        """What decides the form of a state's arrays, besides the model and its settings."""
        return f"{self.ops.name} {self._is_lane}"

    def new_state(self) -> State:
        lanes, cells = [], []
        for cache, is_lane in zip(_leaves(self._template), self._is_lane, strict=True):
            if is_lane:
                lanes.append(Lane(getattr(cache, "max_size", None), self._bits))
            else:
                cells.append(copy.deepcopy(cache))
        return State(self.ops, lanes, cells)

    def state_bytes(self, length: int) -> int:
        """About what a state of `length` positions takes."""
        total = self._sample.nbytes
        growing = [(lane.window, lane.arrays) for lane in self._sample.lanes]
        for cell in self._sample.cells:
            if getattr(cell, "keys", None) is not None:
                window = getattr(cell, "max_size", None) or getattr(cell, "chunk_size", None)
                growing.append((window, [cell.keys, cell.values]))
        for window, arrays in growing:
            held = min(length, window + self.ops.prefill_chunk) if window else length
            total += held * sum(array.nbytes // array.shape[2] for array in arrays)
        return total

    def forward(self, feeds: list[Feed]) -> list[Any]:
        """Advance each state. Returns each feed's logits, [outputs, width], perhaps unevaluated."""
        if len(feeds) == 1:
            return self._run(feeds)
        if self._batches is None:
            computed, bits, self._bits = self.computed_tokens, self._bits, None
            self._batches = self._passes(self._probe_together)
            self.computed_tokens, self._bits = computed, bits
        groups: dict[Any, list[int]] = {}
        for index, feed in enumerate(feeds):
            groups.setdefault(self._pass_key(feed), []).append(index)
        results: dict[int, Any] = {}
        for indices in groups.values():
            results.update(zip(indices, self._run([feeds[i] for i in indices]), strict=True))
        return [results[index] for index in range(len(feeds))]

    def _pass_key(self, feed: Feed) -> Any:
        """Feeds with equal keys can share a forward pass."""
        if not self._batches or feed.holds_image:
            return id(feed)
        return None if self._packs else (len(feed.tokens), feed.state.length == 0)

    def _use(self, mode: Mode) -> None:
        self._mode = mode
        self._is_lane = [
            mode.lanes
            and type(cache).__name__ in ("KVCache", "RotatingKVCache")
            and not getattr(cache, "keep", 0)
            for cache in _leaves(self._template)
        ]
        # With nothing but attention, every token can be a row, so any widths share a pass.
        self._packs = mode.handles and all(self._is_lane)

    def _run(self, feeds: list[Feed]) -> list[Any]:
        ops, states = self.ops, [feed.state for feed in feeds]
        widths = [len(feed.tokens) for feed in feeds]
        starts = [state.length for state in states]
        positions = [at for a, n in zip(starts, widths, strict=True) for at in range(a, a + n)]
        if self._packs and len(feeds) > 1:
            starts = positions
        lanes = list(zip(*(state.lanes for state in states), strict=True))
        cells = [self._merge(own) for own in zip(*(s.cells for s in states), strict=True)]
        wanted = [
            at
            for feed, end in zip(feeds, accumulate(widths), strict=True)
            for at in range(end - feed.outputs, end)
        ]
        media = feeds[0].media if feeds[0].holds_image else None
        handles = self._mode.handles and not (media and media.bidirectional)

        def model(
            tokens: Any, before: Any, after: Any, widths: list[int], wanted: list[int]
        ) -> Any:
            batch = Batch(ops, widths, before, after, handles)
            views, each_cell = (View(batch, list(own)) for own in lanes), iter(cells)
            leaves = (next(views if is_lane else each_cell) for is_lane in self._is_lane)
            cache = [_rebuild(layer, leaves) for layer in self._template]
            return self._call(tokens, cache, feeds, wanted or [0])

        logits = None
        if isinstance(feeds[0].tokens, list):
            ids: Any = [token for feed in feeds for token in feed.tokens]
            if self._packs and not (media or self._backend.takes_positions):
                logits = ops.replay(Pass(ids, positions, widths, lanes, wanted, self._mode), model)
        else:
            ids = mx.concatenate([mx.array(feed.tokens) for feed in feeds])
        if logits is None:
            tokens = mx.asarray(ids, mx.int32).reshape(len(starts), -1)
            after = [start + tokens.shape[1] for start in starts]
            offsets = [x[0] if len(x) == 1 else mx.array(x, mx.int32) for x in (starts, after)]
            logits = model(tokens, offsets[0], offsets[1], widths, wanted)
        for state, width in zip(states, widths, strict=True):
            state.length += width
        self.computed_tokens += sum(widths)
        unread = [x for index, cell in enumerate(cells) for x in self._split(cell, states, index)]
        if not wanted:
            # Evaluating the state alone skips the head and the last layer's output.
            mx.eval(unread, [lane.arrays for state in states for lane in state.lanes])
        else:
            if not handles:  # The model may not have read them, and their graphs would only grow.
                unread += [lane.arrays for state in states for lane in state.lanes]
            if unread:
                mx.async_eval(unread)
        if len(feeds) == 1:
            return [logits]
        ends = accumulate(feed.outputs for feed in feeds)
        return [logits[end - feed.outputs : end] for feed, end in zip(feeds, ends, strict=True)]

    def _call(
        self, tokens: mx.array, cache: list[Any], feeds: list[Feed], wanted: list[int]
    ) -> Any:
        if self._head:
            self._head.wanted = wanted if self._mode.picks and len(wanted) < tokens.size else None
        try:
            logits = self._backend(tokens, cache, feeds)
        finally:
            if self._head:  # Others call the model too.
                self._head.wanted = None
        if logits.shape[0] * logits.shape[1] != len(wanted):
            logits = self.ops.pick(logits, wanted)
        return self.ops.logits(logits).reshape(len(wanted), -1)

    def _merge(self, cells: tuple[Any, ...]) -> Any:
        if len(cells) == 1:
            return cells[0]
        if type(cells[0]).__name__ != "ArraysCache":
            raise TypeError(f"{type(cells[0]).__name__} cannot join a batch")
        merged, first = copy.copy(cells[0]), cells[0].cache
        if all(
            type(own := cell.cache) is _Row
            and own.batch is first.batch
            and own.place == (row, len(cells))
            for row, cell in enumerate(cells)
        ):
            merged.cache = list(first.batch)  # The same batch as before needs no copying.
            return merged
        merged.cache = [
            None if rows[0] is None else mx.concatenate(list(rows))
            for rows in zip(*(cell.cache for cell in cells), strict=True)
        ]
        return merged

    def _split(self, cell: Any, states: list[State], index: int) -> list[Any]:
        """Hand each state its row of a cell. Returns the arrays that this leaves to evaluate."""
        if type(cell).__name__ != "ArraysCache":
            return [x for x in vars(cell).values() if isinstance(x, mx.array)]
        arrays = [None if x is None else self.ops.array(x) for x in cell.cache]
        for row, state in enumerate(states):
            own = _Row(x if x is None or len(states) == 1 else x[row : row + 1] for x in arrays)
            own.batch, own.place = arrays if len(states) > 1 else [], (row, len(states))
            state.cells[index].cache = own
        return [x for x in arrays if x is not None]

    def _in_two(self, state: State, outputs: int) -> list[Any]:
        parts = [Feed(state, _PROBE[:3], outputs), Feed(state, _PROBE[3:], 2)]
        return [self._run([feed])[0] for feed in parts]

    def _probe_alone(self) -> tuple[list[Any], list[int]]:
        logits = self._in_two(state := self.new_state(), 2)
        if any(lane.stop != state.length for lane in state.lanes):
            raise ValueError("a layer does not keep one key for each token")
        return logits, [1, 2, 3, 4]

    def _probe_one_token(self) -> tuple[list[Any], list[int]]:
        self._run([Feed(state := self.new_state(), _PROBE[:3], 0)])
        return self._run([Feed(state, _PROBE[3:4], 1)]), [3]

    def _probe_together(self) -> tuple[list[Any], list[int]]:
        # Three rows of two tokens: in a square, offsets could broadcast along the wrong axis.
        states = [self.new_state() for _ in range(3)]
        long = states[2]
        self._run([Feed(state, _PROBE[:1], 0) for state in states])
        self._run([Feed(long, _PROBE[1:3], 0)])
        feeds = [Feed(state, _PROBE[1:3], 1) for state in states[:2]]
        return self._run([*feeds, Feed(long, _PROBE[3:], 2)]), [2, 2, 3, 4]

    def _passes(self, probe: Callable[[], tuple[list[Any], list[int]]]) -> bool:
        try:
            logits, positions = probe()
            expected = self._expected[positions]
            # Rounding at 16 bits stays well under this; a wrong position or mask does not.
            if not np.std(self._read(logits) - expected) <= 0.05 * np.std(expected):
                raise ValueError("the logits differ")
            return True
        except Exception as error:  # A model may object to a shortcut in any way.
            log.debug(f"{probe.__name__} failed in {self._mode}: {error!r}")
            return False

    @staticmethod
    def _read(logits: list[Any]) -> Any:
        # Some models bar tokens with infinite logits.
        rows = np.nan_to_num(np.concatenate([np.array(x) for x in logits]), neginf=0)
        # Most of the rounding at 16 bits shifts a whole row, which changes no probability.
        return rows - rows.mean(axis=-1, keepdims=True)
