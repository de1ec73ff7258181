"""A digest of a sequence of examples that does not depend on how they were cut into shards or files."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

_PRIME = 2**89 - 1
_BASE = 0x1B873593CC9E2D51F3A5


class Digest(NamedTuple):
    """A polynomial in the examples' hashes, so that the digests of two runs of examples combine into that of both."""

    value: int = 0
    examples: int = 0

    def then(self, other: "Digest") -> "Digest":
        """The digest of these examples followed by the other's."""
        value = (self.value * pow(_BASE, other.examples, _PRIME) + other.value) % _PRIME
        return Digest(value, self.examples + other.examples)

    def add(self, example: Mapping[str, Any]) -> "Digest":
        """The digest with one more example."""
        state = xxhash.xxh3_64()
        _feed(state, example)
        return Digest((self.value * _BASE + state.intdigest()) % _PRIME, self.examples + 1)

    def __str__(self) -> str:
        return f"{self.examples} examples ({self.value:023x})"


def _feed(state: xxhash.xxh3_64, value: Any) -> None:
    """Hashes arrays, numbers, bytes and their containers. Text never reaches a batch, and may be a path."""
    if isinstance(value, np.ndarray):
        state.update(f"{value.dtype.str}{value.shape}".encode())
        state.update(value.tobytes())
    elif isinstance(value, Mapping):
        for key in sorted(value):
            state.update(str(key).encode())
            _feed(state, value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            _feed(state, item)
    elif isinstance(value, bytes):
        state.update(value)
    elif isinstance(value, int | float | np.number):
        state.update(f"{value};".encode())
