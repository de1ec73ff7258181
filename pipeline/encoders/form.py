"""What each form of record provides: chats, speech, captioned clips and processed examples."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from oneshape.collators.base import Example


class Draft(NamedTuple):
    """An example before it is measured. The first three are as in `Encoded`."""

    kind: str
    key: int
    columns: dict[str, np.ndarray]
    stored: Any
    """What becomes its payload."""
    stand_in: Example
    """A converted example of the same sizes, with zeros where nothing has been decoded."""


class Form(Protocol):
    """Reads the records of one form. A method that finds a record wrong raises DataError."""

    identity: dict[str, Any]
    """All that decides its output besides the records, the collator and the source's keys."""

    def references(self, record: Mapping[str, Any]) -> list[Any]:
        """Whatever the record says of each of its files, for `MediaFiles`."""

    def read(self, record: Mapping[str, Any], path: str) -> Draft:
        """What is stored of a record of the file at `path`."""

    def example(self, columns: dict[str, np.ndarray], stored: Any) -> Example:
        """The example for the collator, with its media decoded."""


def zeros(*shape: int) -> np.ndarray:
    """An array that takes no memory, whatever its shape."""
    return np.broadcast_to(np.float32(0), shape)
