"""Drafts from one of mlx-vlm's drafters, which read the target's hidden states.

Hidden states exist only for the positions that the target computes. So the drafter takes them as
they come, and its own state is cached by the same keys as the target's. Where the target resumes
past what the drafter has, as it does from a file, the drafter starts there without the text before.
Either way only the drafts are affected.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.speculation.choosing import Chooser, Vocabulary
from mlx_driver.backends.engine.speculation.proposer import Offer, Proposer
from mlx_driver.backends.engine.speculation.record import TrackRecord
from mlx_driver.backends.engine.speculation.store import Store
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.drafters.kinds import Drafter, Work
from mlx_driver.backends.prefix_cache.prefix import SPAN, Keys

BACKLOG = 64  # The most hidden states that wait while the drafter is not in use.
BRIDGED = 8  # So many missing hidden states are made up from the next, to keep the text before.
STARTS = 64  # How many late starts are remembered.


@dataclass
class _Shadow:
    """The drafter's side of one sequence. Its first entry is that of position `start`."""

    start: int
    state: State
    published: int = 0
    waiting: list[mx.array] = field(default_factory=list)  # Hidden states past the state's end.

    @property
    def known(self) -> int:
        """The first position whose hidden state it lacks."""
        return self.start + self.state.length + sum(map(len, self.waiting))


def _keys(sequence: Sequence, start: int, stop: int) -> Keys:
    """Of the entries for positions [start, stop). The first also stands for where they begin."""
    keys = sequence.keys(stop + 1)
    keys[start + 1 : start + 2] ^= keys[start] << 20 ^ start << 40
    return keys[start + 1 :]


class Assistant(Proposer):
    def __init__(self, drafter: Drafter, store: Store, vocab_size: int, block: int | None) -> None:
        """As in mlx-vlm, a `block` counts the token that is known already."""
        self._drafter, self._store, self._vocab_size = drafter, store, vocab_size
        self._vocabulary = Vocabulary(drafter.ops, vocab_size, drafter.token_ids)
        length = block and max(block - 1, 1)
        self._record = TrackRecord(drafter.longest, length, drafter.chains, drafter.mode.batches)
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()
        self._starts: deque[int] = deque(maxlen=STARTS)
        self._displaced = False  # The target needed its memory, until a request has ended.

    def taps(self, row: Row) -> bool:
        return not self._displaced and (self._drafter.has_state or row.chooses)

    def observe(self, row: Row, stop: int) -> None:
        sequence, hidden = row.sequence, row.hidden[: stop - row.start]
        if self._displaced:
            return
        if not self._drafter.has_state:
            state = self._drafter.pool.new_state()
            self._shadows[sequence] = _Shadow(stop - 1, state, waiting=[hidden[-1:]])
            return
        shadow = self._shadows.get(sequence)
        if shadow is None or shadow.known < row.start - BRIDGED:
            shadow = self._shadows[sequence] = self._find(sequence, row.start)
        if (missing := row.start - shadow.known) > 0:
            shadow.waiting += [hidden[:1]] * missing
        if (known := shadow.known) < stop:
            shadow.waiting.append(hidden[known - row.start :])
        # Requests that share this prompt go on from it as soon as the target's cache has it.
        if row.reads_prompt or shadow.known - shadow.start - shadow.state.length > BACKLOG:
            self._catch_up(sequence, shadow, len(sequence.tokens) - 2)
            self._publish(sequence, shadow, resumes=row.reads_prompt and row.chooses)
        elif shadow.state.length - shadow.published >= SPAN:
            self._publish(sequence, shadow, resumes=False)

    def offer(self, sequence: Sequence, pending: int) -> Offer:
        offer, shadow = self._record.offer(sequence), self._shadows.get(sequence)
        if pending:
            return Offer([]) if self._displaced else offer
        last = len(sequence.tokens) - 1
        # Tokens that a grammar forced have no hidden states yet.
        ready = shadow and shadow.waiting and shadow.known == last
        return offer if ready and (self._drafter.has_state or sequence.unfed == 1) else Offer([])

    def propose(self, asks: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for sequence, length in asks.items():  # A backlog is no part of a draft's time.
            if sum(map(len, (shadow := self._shadows[sequence]).waiting)) > length + 4:
                self._catch_up(sequence, shadow, len(sequence.tokens) - 2)
        drafts: dict[Sequence, list[int]] = {}
        for group in [list(asks)] if self._drafter.mode.batches else [[each] for each in asks]:
            started, count = time.perf_counter(), max(asks[each] for each in group)
            works = [self._take(each, self._shadows[each], len(each.tokens) - 1) for each in group]
            if not self._store.make_room((x.state, len(x.tokens) + count) for x in works):
                for sequence in group:
                    del self._shadows[sequence]
                continue
            chooser = Chooser(self._vocabulary, group)
            tokens = np.array(self._drafter.draft(works, count, chooser)).tolist()
            self._record.timed(time.perf_counter() - started, count)
            drafts |= {each: own[: asks[each]] for each, own in zip(group, tokens, strict=True)}
        self._record.drafted(drafts)
        return drafts

    def finish(self, sequence: Sequence) -> None:
        self._displaced = False
        if (shadow := self._shadows.pop(sequence, None)) and self._drafter.has_state:
            self._catch_up(sequence, shadow, len(sequence.tokens) - 1)
            self._publish(sequence, shadow, resumes=True)
            del shadow
            self._store.budget.trim()

    def reset(self) -> None:
        self._shadows.clear()
        self._store.clear()

    def nbytes(self) -> int:
        own = sum(self._drafter.footprint.recurrent(x.state.length) for x in self._shadows.values())
        return self._store.nbytes + own

    def shed(self) -> None:
        self.reset()
        self._displaced = True

    def _find(self, sequence: Sequence, position: int) -> _Shadow:
        """The cached state that goes on nearest to `position`, or else a new one from there."""
        stop = len(sequence.tokens) - 2  # The last entry is left to draft from.
        for start in [0, *sorted(each for each in self._starts if each < min(position, stop))]:
            state = self._store.tree.find(_keys(sequence, start, max(stop, 0)))
            if start + state.length >= position - BRIDGED:
                return _Shadow(start, state, state.length)
        if position not in self._starts:
            self._starts.append(position)
        return _Shadow(position, self._drafter.pool.new_state())

    def _take(self, sequence: Sequence, shadow: _Shadow, stop: int) -> Work:
        """The waiting entries of the positions before `stop`."""
        hidden, first = mx.concatenate(shadow.waiting), shadow.start + shadow.state.length
        count = min(len(hidden), stop - first)
        shadow.waiting = [hidden[count:]] if count < len(hidden) else []
        # An image's token may lie past the embedding.
        tokens = [
            min(x, self._vocab_size - 1) for x in sequence.tokens[first + 1 : first + 1 + count]
        ]
        return Work(shadow.state, tokens, hidden[:count], sequence.state)

    def _catch_up(self, sequence: Sequence, shadow: _Shadow, stop: int) -> None:
        if not shadow.waiting or stop <= shadow.start + shadow.state.length:
            return
        work = self._take(sequence, shadow, stop)
        if self._store.make_room([(work.state, len(work.tokens))]):
            self._drafter.add(work)
        else:  # It goes on without the text so far.
            shadow.start += shadow.state.length + len(work.tokens)
            shadow.state, shadow.published = self._drafter.pool.new_state(), 0
            self._starts.append(shadow.start)

    def _publish(self, sequence: Sequence, shadow: _Shadow, resumes: bool) -> None:
        if length := shadow.state.length:
            keys = _keys(sequence, shadow.start, shadow.start + length)
            self._store.publish(keys, shadow.state, resumes)
            shadow.published = length
