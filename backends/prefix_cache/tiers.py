"""Memory and the managed folder, as one place to find and to leave state."""

from collections.abc import Callable

from mlx_driver.backends.kv.state import State
from mlx_driver.backends.prefix_cache.disk import DiskTier
from mlx_driver.backends.prefix_cache.prefix import Checkpoint, Keys, Prefix
from mlx_driver.backends.prefix_cache.tree import MemoryTier


class Tiers:
    def __init__(
        self,
        new_state: Callable[[], State],
        memory: MemoryTier,
        disk: DiskTier | None = None,
    ) -> None:
        self.memory = memory
        self.disk = disk
        self.resumes_anywhere = not new_state().cells
        self.new_state = new_state

    def recall(self, keys: Keys) -> Prefix:
        """The longest prefix of `keys` that a model can resume from. It may be empty."""
        prefix = self._resumable(self.memory.held(keys))
        if self.disk and len(prefix.keys) < len(keys):
            return self.adopt(prefix, self.disk.find(keys, len(prefix.keys)))
        return prefix

    def _resumable(self, held: Prefix) -> Prefix:
        if self.resumes_anywhere:
            return held
        length = max(held.checkpoints, default=0)
        spans = [span for span in held.spans if span.start < length]
        return Prefix(held.keys[:length], spans, held.checkpoints)

    def adopt(self, known: Prefix, read: Prefix | None) -> Prefix:
        """Join a longer prefix from a file to the one from memory, and keep it in memory."""
        if read is None:
            return known
        joint = read.spans[0].start if read.spans else 0
        spans = [
            self.memory.cut(span, span.start, min(span.stop, joint))
            for span in known.spans
            if span.start < joint
        ]
        prefix = Prefix(read.keys, spans + read.spans, known.checkpoints | read.checkpoints)
        self.memory.store(prefix)
        return prefix

    def restore(self, prefix: Prefix, whole: bool = False) -> State:
        if not len(prefix.keys):
            return self.new_state()
        state, shared = self.memory.unpark(prefix.keys) or (self.new_state(), 0)
        state.restore(prefix, shared, whole)
        return state

    def publish(
        self, keys: Keys, state: State, since: int, checkpoint: bool = False
    ) -> dict[int, Checkpoint]:
        """Offer the tiers `state`, which they were last offered at `since` positions."""
        saved = {len(keys): state.checkpoint()} if checkpoint and state.cells else {}
        if not len(keys) or not (self.memory.budget or self.disk):
            return saved
        start = len(self.memory.held(keys).keys)
        # Eviction may have left a gap. Filling it for every chunk would take quadratic time.
        if start < since and not (checkpoint and start >= state.earliest):
            start = since
        new = Prefix(keys, state.spans(start), saved)
        self.memory.store(new)
        if self.disk:
            held = self.memory.held(keys)
            self.disk.store(Prefix(keys, held.spans, saved) if len(held.keys) == len(keys) else new)
        return saved

    def retire(self, keys: Keys, state: State, since: int) -> None:
        """Take over a state that its sequence has finished with."""
        self.publish(keys, state, since, checkpoint=True)
        self.memory.park(keys, state)

    def export(self, keys: Keys, state: State, checkpoints: dict[int, Checkpoint]) -> Prefix:
        """All of `state`, which has dropped nothing, in arrays that will not change."""
        held = self.memory.held(keys)
        return Prefix(
            keys, held.spans if len(held.keys) == len(keys) else state.spans(0), checkpoints
        )
