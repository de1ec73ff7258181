"""What an encoder is, and what it hands to the store."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from oneshape.collators.base import Example
from oneshape.collators.errors import DataError


class Encoded(NamedTuple):
    """One example as it is stored."""

    kind: str
    """The layout of its record. Only `text` is split by default, and only `text` and `tokens` may be cut at all."""
    key: int
    """A 63-bit hash of the record's content, whatever the file format and tokenizer. It decides the holdout."""
    columns: dict[str, np.ndarray]
    """Flat arrays of integers that fit int32, such as `input_ids`. An empty one reads back as absent."""
    payload: bytes | None = None
    """Anything else, such as compressed media."""
    sizes: dict[str, int] | None = None
    """Its size against each budget, and its `loss_tokens`. If None, the collator measures the restored example."""


class Encoder(Protocol):
    """Turns the records of one source into examples. It is pickled to reach the processes that prepare and load.

    One whose records name other files also has `referenced_files(record, path)`, which lists them, and
    `records_at_once`, which bounds how many it is given together.
    """

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides its output besides the records and the source's keys, such as the tokenizer."""

    def encode(self, records: Sequence[dict[str, Any]], path: str) -> list[Encoded | DataError]:
        """One result for each of these records of the file at `path`."""

    def restore(self, columns: dict[str, np.ndarray], payload: bytes | None) -> Example:
        """The example for the collator, when a row is filled."""
