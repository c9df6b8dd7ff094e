"""What is remembered of images, within a part of the memory budget."""

import threading
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

MOST_BYTES = 512 << 20
SHARE = 8  # The memos take at most so large a part of the memory that the weights leave.
_WHILE_LOADING = 256 << 20  # What is taken to be free until the weights have been counted.


class Memo(Generic[Value]):
    """Forgets what was used longest ago. The newest entry is kept whatever its size.

    Safe to share between threads.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self._entries: dict[bytes, tuple[Value, int]] = {}
        self._lock = threading.RLock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = entry = self._entries.pop(key)
            return entry[0]

    def pop(self, key: bytes) -> Value | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self.nbytes -= size
            return value

    def clear(self) -> None:
        with self._lock:
            self._entries, self.nbytes = {}, 0

    def put(self, key: bytes, value: Value, size: int) -> None:
        with self._lock:
            self.pop(key)
            while self._entries and self.nbytes + size > self.budget:
                self.pop(next(iter(self._entries)))
            self._entries[key] = value, size
            self.nbytes += size


class Memos:
    def __init__(self) -> None:
        self.layouts: Memo[Any] = Memo(0)  # An image's tokens and keys, by its file's content.
        self.inputs: Memo[dict[str, Any]] = Memo(0)  # A tower's, until their turn comes.
        self.embeddings: Memo[dict[str, Any]] = Memo(0)  # Only the engine's thread uses these.
        self.fit(_WHILE_LOADING)

    def fit(self, free: int) -> None:
        total = min(free // SHARE, MOST_BYTES)
        self.layouts.budget, self.inputs.budget = total // 8, total // 2
        self.embeddings.budget = 3 * total // 8

    def shed(self) -> None:
        for memo in (self.inputs, self.embeddings):
            memo.clear()

    def nbytes(self) -> int:
        return self.layouts.nbytes + self.inputs.nbytes + self.embeddings.nbytes
