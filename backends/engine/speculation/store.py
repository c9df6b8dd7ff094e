"""Where a drafting model's state lives: its own pool, prefix cache and share of the memory."""

from collections.abc import Iterable

from mlx_driver.backends.device.memory import Memory
from mlx_driver.backends.engine.budget import Owner, cache_and_budget
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.prefix import Keys

TYPICAL_LENGTH = 4096


def share_of(drafter: Owner, target: Owner) -> float:
    """The part of the memory for state that lets the drafter hold as many tokens as the target."""
    own, other = (
        each.pool.bytes_for(TYPICAL_LENGTH) + each.footprint.recurrent(TYPICAL_LENGTH)
        for each in (drafter, target)
    )
    return own / (own + other)


class Store:
    def __init__(self, owner: Owner, memory: Memory, share: float, cache_limit: int | None) -> None:
        self._pool = owner.pool
        self.tree, self.budget = cache_and_budget(owner, memory, share, cache_limit)

    @property
    def nbytes(self) -> int:
        return self._pool.allocated_bytes + self.tree.own_bytes

    def make_room(self, growths: Iterable[tuple[State, int]], force: bool = False) -> bool:
        """For each state to grow by so many positions."""
        needs = zip(*(state.needs(count) for state, count in growths), strict=True)
        return self.budget.make_room([sum(each) for each in needs], force)

    def publish(self, keys: Keys, state: State, resumes: bool) -> None:
        """With `resumes`, a later prompt is likely to go on from the state's end."""
        saved = state.recurrent.snapshot() if state.recurrent and resumes else {}
        self.tree.store(keys[: state.length], state, {state.length: saved} if resumes else {})
        state.slide(state.length)

    def clear(self) -> None:
        """No earlier state may be used afterwards."""
        self.tree.clear()
        self._pool.reset()
