"""Writes an ArrayRecord file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from array_record.python.array_record_module import ArrayRecordWriter


@contextmanager
def writing_records(path: str, options: str) -> Iterator[Callable[[bytes], None]]:
    """Gives the function that adds a record. A full disk is an OSError, as it is for any other file."""

    def call(method: Callable[..., None], *arguments: bytes) -> None:
        try:
            method(*arguments)
        except RuntimeError as error:
            raise OSError(str(error).partition(";")[0]) from error

    writer = ArrayRecordWriter(path, options)
    try:
        yield lambda record: call(writer.write, record)
    except BaseException:
        with suppress(RuntimeError):
            writer.close()
        raise
    call(writer.close)
