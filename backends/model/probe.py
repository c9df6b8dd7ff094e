"""Tries each shortcut on a few tokens, against the model with its own caches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.device.ops import Ops
from mlx_driver.backends.kv.pool import StatePool
from mlx_driver.backends.model.base import Backend, Feed, allocate
from mlx_driver.backends.model.compiled import CompiledSteps
from mlx_driver.backends.model.forward import Forward, Mode, leaves
from mlx_driver.backends.model.fusion import fuse
from mlx_driver.backends.model.head import Head
from mlx_driver.utils import log

_TOKENS = [11, 40, 73, 97, 58]

# A trial gives logits, and the positions in _TOKENS that they are those of.
Trial = Callable[[Forward, StatePool], tuple[list[Any], list[int]]]


def run(forward: Forward, feeds: list[Feed]) -> Any:
    """One pass over states of a pool that no engine uses."""
    storages = [table.pool.storage for table in feeds[0].state.tables]
    logits = forward(allocate(feeds), storages, batches=len(feeds) > 1)
    return None if logits is None else logits[: sum(feed.outputs for feed in feeds)]


def _alone(forward: Forward, pool: StatePool) -> tuple[list[Any], list[int]]:
    state = pool.new_state()
    parts = Feed(state, _TOKENS[:3], 2), Feed(state, _TOKENS[3:], 2)
    return [run(forward, [feed]) for feed in parts], [1, 2, 3, 4]


def _one_token(forward: Forward, pool: StatePool) -> tuple[list[Any], list[int]]:
    run(forward, [Feed(state := pool.new_state(), _TOKENS[:3], 0)])
    return [run(forward, [Feed(state, _TOKENS[3:4], 1)])], [3]


def _together(forward: Forward, pool: StatePool) -> tuple[list[Any], list[int]]:
    # Three rows of two tokens: in a square, offsets could broadcast along the wrong axis.
    states = [pool.new_state() for _ in range(3)]
    run(forward, [Feed(state, _TOKENS[:1], 0) for state in states])
    run(forward, [Feed(states[2], _TOKENS[1:3], 0)])
    feeds = [Feed(state, _TOKENS[1:3], 1) for state in states[:2]]
    return [run(forward, [*feeds, Feed(states[2], _TOKENS[3:], 2)])], [2, 2, 3, 4]


def _repeated(forward: Forward, pool: StatePool) -> tuple[list[Any], list[int]]:
    """The later steps reuse the first one's graph, at other positions."""
    states = [pool.new_state(), pool.new_state()]
    for count, state in enumerate(states, 1):
        run(forward, [Feed(state, _TOKENS[:count], 0)])
    logits = [
        run(forward, [Feed(state, [_TOKENS[state.length]], 1) for state in states])
        for _ in range(3)
    ]
    if forward.mode.packs:
        return logits, [1, 2, 2, 3, 3, 4]
    # A draft is then a row of several tokens, for which a model may take another path.
    states = [pool.new_state(), pool.new_state()]
    run(forward, [Feed(state, _TOKENS[:1], 0) for state in states])
    logits.append(run(forward, [Feed(state, _TOKENS[1:3], 2) for state in states]))
    return logits, [1, 2, 2, 3, 3, 4, 1, 2, 1, 2]


def _rewound(count: int, forward: Forward, pool: StatePool) -> tuple[list[Any], list[int]]:
    """Each of so many sequences takes back another part of a draft."""
    states = [pool.new_state() for _ in range(count)]
    run(forward, [Feed(state, _TOKENS[:1], 0) for state in states])
    savepoints = [state.savepoint() for state in states]
    run(forward, [Feed(state, [*_TOKENS[1:3], 5], 3, records=True) for state in states])
    for kept, state, savepoint in zip((3, 2), states, savepoints, strict=False):
        state.rewind(kept, savepoint)
    logits = run(forward, [Feed(state, [_TOKENS[state.length]], 1) for state in states])
    return [logits], [3, 2][:count]


def _centred(logits: list[Any]) -> NDArray[np.float32]:
    # Some models bar tokens with infinite logits.
    rows = np.nan_to_num(np.concatenate([np.array(x) for x in logits]), neginf=0)
    # Most of the rounding at 16 bits shifts a whole row, which changes no probability.
    centred: NDArray[np.float32] = rows - rows.mean(axis=-1, keepdims=True)
    return centred


def agree(found: list[Any], expected: list[Any]) -> bool:
    """Rounding at 16 bits stays well under this bound; a wrong position or mask does not."""
    rows = _centred(expected)
    return bool(np.std(_centred(found) - rows) <= 0.05 * np.std(rows))


class Probe:
    def __init__(self, backend: Backend, ops: Ops) -> None:
        self.verdicts: dict[str, bool] = {}  # By the names that `stats` gives the shortcuts.
        self._ops = ops
        self._model = backend.model
        unpaged = tuple(None for _ in leaves(backend.make_cache()))
        self._stock = Forward(backend, ops, Mode(unpaged, False, False), None)
        # Cut as the trials cut it: at 16 bits, other cuts round differently and pick other experts.
        state = self._stock.new_pool().new_state()
        parts = Feed(state, _TOKENS[:3], 3), Feed(state, _TOKENS[3:], 2)
        self._expected = _centred([run(self._stock, [feed]) for feed in parts])
        self.vocab_size: int = self._expected.shape[-1]
        assert state.recurrent
        self.caches = state.recurrent.caches  # The model's own, after those tokens.
        self.build = partial(Forward, backend, ops, head=Head(backend.model, self.vocab_size, ops))
        self.forward = self._fastest()

    def fuses(self) -> None:
        groups = fuse(self._model) if self._ops.fuses else []
        if groups and not self._judge("fused projections", self.forward, _one_token):
            for group in groups:
                group.enabled = False

    def batches(self) -> bool:
        return self._judge("batching", self.forward, _together)

    def rewinds(self) -> bool:
        return self._judge("recorded states", self.forward, partial(_rewound, 1 + self.batches()))

    def compiles(self) -> bool:
        if "compiled steps" in self.verdicts or not self.batches():
            return self.verdicts.get("compiled steps", False)
        forward = self.build(self.forward.mode)
        forward.compiled = CompiledSteps(seen_before=0)
        return self._judge("compiled steps", forward, _repeated)

    def is_causal(self) -> bool:
        """Whether a token's state is free of later tokens, without which no prefix is reusable."""
        if "cached text" not in self.verdicts:
            state = self._stock.new_pool().new_state()
            found = _centred([run(self._stock, [Feed(state, [*_TOKENS[:2], 5], 3)])])[:2]
            # The shapes are the same, so rounding plays next to no part.
            differs = np.std(found - self._expected[:2]) > 1e-3 * np.std(found)
            self.record("cached text", "its tokens attend to later ones" if differs else None)
        return self.verdicts["cached text"]

    def record(self, name: str, failure: str | None) -> bool:
        self.verdicts[name] = failure is None
        if failure:
            log.note(f"not using {name} with this model: {failure:.200}")
        return failure is None

    def _judge(self, name: str, forward: Forward, trial: Trial) -> bool:
        if name not in self.verdicts:
            self.record(name, self._failure(forward, trial))
        return self.verdicts[name]

    def _paged(self, cache: Any) -> tuple[Layout, int | None] | None:
        if type(cache).__name__ not in ("KVCache", "RotatingKVCache") or getattr(
            cache, "keep", False
        ):
            return None
        keys, values = cache.keys, cache.values
        if keys is None or keys.shape[:3] != values.shape[:3]:
            raise ValueError("a layer does not keep one key and one value for each token")
        dims = keys.shape[3], values.shape[3]
        layout = Layout(keys.shape[1], dims, self._ops.kv_dtype(keys.dtype))
        return layout, getattr(cache, "max_size", None)

    def _fastest(self) -> Forward:
        stock, failures = self._stock.mode, {}
        try:
            paged = tuple(map(self._paged, self.caches))
        except Exception as error:
            paged, failures["KV blocks"] = stock.paged, str(error)
        modes = [
            Mode(paged, handles, picks) for picks in (True, False) for handles in (True, False)
        ]
        chosen = self._stock
        for mode in [*modes, replace(stock, picks=True)]:
            forward = self.build(mode)
            forward.views = []
            failure = self._failure(forward, _alone)
            if failure is None and any(view.writes != 1 for view in forward.views):
                failure = "a layer does not keep one key for each token"
            if failure is None:
                chosen = self.build(_widened(forward))
                break
            for name in _shortcuts(mode):
                failures.setdefault(name, failure)
        for name in dict.fromkeys([*_shortcuts(modes[0]), *failures]):
            self.record(name, None if name in _shortcuts(chosen.mode) else failures[name])
        return chosen

    def _failure(self, forward: Forward, trial: Trial) -> str | None:
        try:
            logits, positions = trial(forward, forward.new_pool())
            if not agree(logits, [self._expected[positions]]):
                return "the logits differ"
        except Exception as error:  # A model may object to a shortcut in any way.
            return f"{type(error).__name__}: {error}"
        return None


def _shortcuts(mode: Mode) -> list[str]:
    paged = any(mode.paged)
    used = {
        "KV blocks": paged,
        "block attention": paged and mode.handles,
        "picked logits": mode.picks,
    }
    return [name for name, is_used in used.items() if is_used]


def _widened(forward: Forward) -> Mode:
    """The mask says what a layer attends to. PLaMo 3's cache in mlx-lm is one position short."""
    mode = forward.mode
    wider: dict[int | None, int | None] = {}
    for view, (_, window) in zip(forward.views or (), filter(None, mode.paged), strict=False):
        if window and (view.asked or 0) > window:
            wider[window] = view.asked
    return replace(mode, paged=tuple(x and (x[0], wider.get(x[1], x[1])) for x in mode.paged))
