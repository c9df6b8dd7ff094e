"""A mapping that forgets what was used longest ago, to stay within a size."""

import threading
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """Safe to share between threads. The newest entry is kept whatever its size."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._used = 0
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
            self._used -= size
            return value

    def put(self, key: bytes, value: Value, size: int) -> None:
        with self._lock:
            self.pop(key)
            while self._entries and self._used + size > self._budget:
                self.pop(next(iter(self._entries)))
            self._entries[key] = value, size
            self._used += size
