"""What all formats have in common: a file is cut into chunks, and any process can read a chunk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from oneshape.core.errors import DataError

MAX_CARRIED = 2**25
"""A file that can only be read from its start is read by one process, and chunks carry up to this much of it."""


@dataclass(frozen=True)
class InputFile:
    """One file of a source.

    Attributes:
        label: What stands in messages for a path that would tell the user nothing, or that holds a secret.
        columns: The values that the names of its folders give to each of its records.
        eos_id: The token that ends its documents, if nothing else in the file does.
        pad_id: The token that fills its rows, if it has no mask to say so.
    """

    path: str
    size: int
    format: str
    label: str = ""
    columns: tuple[tuple[str, str | None], ...] = ()
    eos_id: int | None = None
    pad_id: int | None = None

    def __str__(self) -> str:
        return self.label or self.path

    @property
    def form(self) -> Any:
        """All that decides its records, besides its bytes and the source's keys."""
        more = [self.columns, self.eos_id, self.pad_id]
        return self.format if more == [(), None, None] else [self.format, *more]


class LostRecordsError(DataError):
    """Damage that was met within a record, but that may have overwritten others, so that it cannot be skipped."""


class Record(NamedTuple):
    """A line, row or item of a chunk, numbered from 1 within the chunk.

    The value is an error where the record is broken, and None where there is nothing, such as a blank line. A chunk's
    last record must bear the number of its last line, since the next chunk of the file counts on from there.
    """

    number: int
    value: dict[str, Any] | DataError | None


@dataclass(frozen=True)
class Chunk:
    """A part of a file that holds whole records, of roughly `size` bytes.

    It is pickled to reach the process that reads it, so `read` is a `functools.partial` of a module's function.
    """

    file: InputFile
    size: int
    read: Callable[[], Iterator[Record]]

    def __iter__(self) -> Iterator[Record]:
        with reading(self.file):
            if not (columns := dict(self.file.columns)):
                yield from self.read()
                return
            for number, value in self.read():
                yield Record(number, columns | value if isinstance(value, dict) else value)


def attempt(number: int, decode: Callable[..., dict[str, Any] | None], *arguments: Any) -> Record:
    """The record that `decode` gives, or its error."""
    try:
        return Record(number, decode(*arguments))
    except LostRecordsError:
        raise
    except DataError as error:
        return Record(number, DataError(str(error)))


def too_large(limit: int, way_out: str = "") -> DataError:
    """The error for a record past `max_record_bytes`."""
    return DataError(
        f"found a record of more than {limit:,} bytes. {way_out or 'Split it'}, or raise max_record_bytes."
    )


def damaged(file: InputFile, finding: object) -> DataError:
    """The error for a file that is broken as a whole. It is raised, so `on_error: skip` cannot hide the loss."""
    return DataError(
        f"{file} cannot be read as {file.format}: {' '.join(str(finding).split()).rstrip('.')}. "
        "If it is damaged or incomplete, copy it again; if it is in another format, set `format`."
    )


@contextmanager
def reading(file: InputFile | str) -> Iterator[None]:
    """Turns a failure of the disk or the network, or damage, into an error that names the file."""
    try:
        yield
    except LostRecordsError as error:
        raise DataError(f"{file}: {error}") from None
    except OSError as error:
        raise DataError(f"cannot read {file}: {error.strerror or error}.") from None
