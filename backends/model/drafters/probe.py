"""Finds the fastest way to call a drafter that gives the drafts of its own caches."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_driver.backends.device.layout import Layout
from mlx_driver.backends.kv.recurrent import RecurrentState
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.base import Feed
from mlx_driver.backends.model.drafters.kinds import (
    Borrowing,
    Chained,
    Drafter,
    Mode,
    Parallel,
    Work,
)
from mlx_driver.backends.model.drafters.loading import Network
from mlx_driver.backends.model.forward import leaves
from mlx_driver.backends.model.probe import agree
from mlx_driver.backends.model.runner import Runner

_TOKENS = [11, 40, 73, 97, 58, 23, 66]
_PLAIN_CACHES = ("KVCache", "RotatingKVCache", "BufferedRotatingKVCache")


def tapped(runner: Runner) -> tuple[State, mx.array | None]:
    """The target's state after a few tokens, and their hidden states if it gives any."""
    state, computed = runner.new_state(), runner.computed_tokens
    hidden = runner.forward([Feed(state, _TOKENS[:-1], 1, taps=True)]).hidden.get(0)
    runner.computed_tokens = computed
    return state, hidden


def probed(network: Network, target: nn.Module, runner: Runner) -> Drafter:
    """The drafter, ready for use. Raises if it cannot draft for this target at all."""
    model, (state, hidden) = network.model, tapped(runner)
    if hidden is None:
        raise ValueError("the model does not return the hidden states that the drafter reads")
    kind = Parallel if network.kind == "dflash" else Chained if model.reset(target) else Borrowing
    drafter: Drafter = kind(model, target, runner.ops)
    trial = _Trial(drafter, hidden, state)
    (own, _), expected = trial.run(together=False)
    if not own.recurrent:
        return drafter

    failure: str | None = "it has a kind of cache that is not plain keys and values"
    paged = _paged(own.recurrent.caches, runner)
    modes = [Mode(paged, True, True), Mode(paged, True)] if kind is Chained else []
    for mode in [*modes, Mode(paged)] if paged else ():
        drafter.use(mode)
        try:
            found = trial.run(mode.batches)[1]
            failure = None if agree(found, expected) else "the drafts differ"
        except Exception as error:  # A drafter may object to a shortcut in any way.
            failure = f"{type(error).__name__}: {error}"
        if failure is None:
            break
    if not runner.probe.record("drafter's KV blocks", failure):
        drafter.use(Mode(), RecurrentState(list(leaves(own.recurrent.caches)), runner.ops.array))
    return drafter


def _paged(caches: list[Any], runner: Runner) -> tuple[tuple[Layout, int | None], ...] | None:
    if any(type(each).__name__ not in _PLAIN_CACHES or each.keys is None for each in caches):
        return None
    layers = []
    for cache in caches:
        keys, dims = cache.keys, (cache.keys.shape[3], cache.values.shape[3])
        layout = Layout(keys.shape[1], dims, runner.ops.kv_dtype(keys.dtype))
        layers.append((layout, getattr(cache, "max_size", None)))
    return tuple(layers)


class _Trial:
    """Two sequences of different lengths are each drafted for twice."""

    def __init__(self, drafter: Drafter, hidden: mx.array, target: State) -> None:
        self._drafter, self._hidden, self._target = drafter, hidden, target

    def run(self, together: bool) -> tuple[list[State], list[Any]]:
        """The states, and the logits of each one's last draft."""
        states = [self._drafter.pool.new_state() for _ in range(2)]
        self._drafter.add(self._work(states[0], 2))
        for _ in range(2):
            works = [self._work(state, 2) for state in states]
            scores = self._draft(works) if together else [self._draft([each])[0] for each in works]
        return states, scores

    def _work(self, state: State, count: int) -> Work:
        own = slice(state.length, state.length + count)
        return Work(state, _TOKENS[1:][own], self._hidden[own], self._target)

    def _draft(self, works: list[Work]) -> list[Any]:
        seen = []

        def choose(logits: mx.array) -> mx.array:
            seen.append(
                np.array(logits.astype(mx.float32)).reshape(len(works), -1, logits.shape[-1])
            )
            return mx.full(logits.shape[:-1], _TOKENS[0], mx.int32)

        drafts = np.array(self._drafter.draft(works, min(2, self._drafter.longest), choose))
        # DFlash 2 chooses by itself, so only its tokens can be compared.
        return list(
            np.concatenate(seen, axis=1) if seen else np.pad(drafts, [(0, 0), (0, 1)])[:, None]
        )
