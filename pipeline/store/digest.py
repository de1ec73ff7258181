"""A digest of a sequence of examples that does not depend on how they were cut into shards or files."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.core.examples import Examples, starts_of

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

    def extend(self, hashes: Sequence[int]) -> "Digest":
        """The digest with the examples that have these hashes too."""
        value = self.value
        for each in hashes:
            value = (value * _BASE + each) % _PRIME
        return Digest(value, self.examples + len(hashes))

    def __str__(self) -> str:
        return f"{self.examples} examples ({self.value:023x})"


def example_hash(example: Mapping[str, Any]) -> int:
    """The 64-bit hash of an example."""
    state = xxhash.xxh3_64()
    _feed(state.update, example)
    return state.intdigest()


def example_hashes(examples: Examples) -> list[int]:
    """`example_hash` of each example. Columns must hold a flat int32 array for every one."""
    if examples.items is not None:
        return [example_hash(example) for example in examples.items]
    parts = []
    for key in sorted(examples.columns):
        column = examples.tokens(key)
        lengths, data = column.lengths.tolist(), column.values.tobytes()
        headers = {length: f"{key}<i4({length},)".encode() for length in set(lengths)}
        bounds = itertools.pairwise((4 * starts_of(column.lengths)).tolist())
        parts.append([headers[length] + data[a:b] for length, (a, b) in zip(lengths, bounds, strict=True)])
    return list(map(xxhash.xxh3_64_intdigest, parts[0] if len(parts) == 1 else map(b"".join, zip(*parts, strict=True))))


def _feed(update: Callable[[Any], None], value: Any) -> None:
    """Hashes arrays, numbers, bytes and their containers. Text never reaches a batch, and may be a path."""
    if isinstance(value, np.ndarray):
        update(_header(value.dtype, value.shape))
        update(value.tobytes())
    elif type(value) is dict or isinstance(value, Mapping):
        for key in sorted(value):
            update(str(key).encode())
            if (item := value[key]) is not None:
                _feed(update, item)
    elif isinstance(value, list | tuple):
        for item in value:
            _feed(update, item)
    elif isinstance(value, bytes):
        update(value)
    elif isinstance(value, int | float | np.number):
        update(f"{value};".encode())


@functools.lru_cache(2**14)
def _header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return f"{dtype.str}{shape}".encode()
