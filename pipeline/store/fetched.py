"""What this process has lately fetched from object stores. All stores and plans share one bound."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable

_ENTRY_OVERHEAD = 300


class Recent:
    """Keeps the most recently used values, up to `limit` bytes. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.clear()

    def clear(self) -> None:
        """Starts empty, and with a new lock, since a forked process may inherit one that is held."""
        self._values: OrderedDict[Hashable, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    def get(self, key: Hashable) -> bytes | None:
        """The value, if it is still here."""
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: Hashable, value: bytes) -> None:
        """Adds or replaces a value."""
        with self._lock:
            if (old := self._values.pop(key, None)) is not None:
                self.size -= len(old) + _ENTRY_OVERHEAD
            self._values[key] = value
            self.size += len(value) + _ENTRY_OVERHEAD
            while self.size > self.limit:
                self.size -= len(self._values.popitem(last=False)[1]) + _ENTRY_OVERHEAD


recent = Recent(2**27)
os.register_at_fork(after_in_child=recent.clear)
