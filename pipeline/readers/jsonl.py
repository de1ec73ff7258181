"""JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from oneshape.collators.errors import DataError
from oneshape.readers.chunk import InputFile, Record


@dataclass(frozen=True)
class Lines:
    """The lines that begin within a range of bytes."""

    path: str
    start: int
    size: int

    def __iter__(self) -> Iterator[Record]:
        with open(self.path, "rb") as file:
            if self.start:
                file.seek(self.start - 1)
                file.readline()
            at, number = file.tell(), 0
            while at < self.start + self.size and (line := file.readline()):
                at, number = at + len(line), number + 1
                try:
                    yield Record(number, decode_record(line) if line.strip() else None)
                except DataError as error:
                    yield Record(number, error)


def chunks(file: InputFile, target: int) -> Iterator[Lines]:
    """Ranges of `target` bytes."""
    for start in range(0, file.size, target):
        yield Lines(file.path, start, min(target, file.size - start))


def decode_record(raw: bytes) -> dict[str, Any]:
    """One serialised record."""
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise DataError(f"found broken JSON ({error.msg}, column {error.colno}), expected one object a line.") from None
    if not isinstance(value, dict):
        raise DataError(f"found a JSON {type(value).__name__}, expected an object.")
    return value
