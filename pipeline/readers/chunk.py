"""What all formats have in common: a file is cut into chunks, and any process can read a chunk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from oneshape.collators.errors import DataError


@dataclass(frozen=True)
class InputFile:
    """One file of a source."""

    path: str
    size: int
    format: str


class Record(NamedTuple):
    """A line, row or item of a chunk, numbered from 1 within the chunk.

    The value is an error where the record is broken, and None where there is nothing, such as a blank line. A chunk's
    last record must bear the number of its last line, since the next chunk of the file counts on from there.
    """

    number: int
    value: dict[str, Any] | DataError | None


class Chunk(Protocol):
    """A part of a file that holds whole records. It is pickled to reach the process that reads it."""

    @property
    def size(self) -> int:
        """Roughly its bytes. Small chunks of different files are grouped into one shard by this."""

    def __iter__(self) -> Iterator[Record]: ...
