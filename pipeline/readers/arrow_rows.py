"""Arrow's record batches as records, and as chunks that carry them. Parquet is read through this too."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from oneshape.core.errors import DataError
from oneshape.readers.arrow_struct import Struct
from oneshape.readers.chunk import MAX_CARRIED, FileChunk, InputFile, Record, damaged, too_large
from oneshape.readers.json_value import decode_value
from oneshape.readers.typed_numbers import TypedFloat, typed_float

ROWS_AT_ONCE = 256


@contextmanager
def reporting(file: InputFile) -> Iterator[None]:
    """Turns Arrow's errors into one that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file, error) from None


def carried(
    file: InputFile, batches: Iterable[tuple[pa.RecordBatch, int]], target: int, limit: int, codec: str | None = None
) -> Iterator[FileChunk]:
    """Chunks of batches, each given with the bytes that one of its rows counts for."""
    step, size, writer = min(target, MAX_CARRIED), 0, None

    def finished(writer: pa.RecordBatchStreamWriter, sink: pa.BufferOutputStream) -> FileChunk:
        writer.close()
        return FileChunk(file, size, partial(_read_carried, file, sink.getvalue().to_pybytes(), limit))

    for batch, row_bytes in batches:
        while batch.num_rows:
            if writer is None:
                sink = pa.BufferOutputStream()
                writer = pa.ipc.new_stream(
                    sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
                )
            count = min(batch.num_rows, -(-(step - size) // row_bytes))
            writer.write_batch(batch.slice(0, count))
            batch, size = batch.slice(count), size + count * row_bytes
            if size >= step:
                yield finished(writer, sink)
                size, writer = 0, None
    if writer is not None:
        yield finished(writer, sink)


def records(file: InputFile, batches: Iterable[pa.RecordBatch], limit: int) -> Iterator[Record]:
    """The rows, numbered from 1."""
    number = 0
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise DataError(f"{file}: found the column {max(names, key=names.count)!r} twice. Rename one.")
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            for value in _rows(batch.slice(start, ROWS_AT_ONCE), limit):
                number += 1
                yield Record(number, value)


def _read_carried(file: InputFile, data: bytes, limit: int) -> Iterator[Record]:
    with reporting(file):
        yield from records(file, pa.ipc.open_stream(data), limit)


def _rows(batch: pa.RecordBatch, limit: int) -> list[dict[str, Any] | DataError]:
    try:
        batch.validate(full=True)
        if batch.get_total_buffer_size() > limit and _bytes_of(batch) > limit:
            raise too_large(limit)
        names = batch.schema.names
        return [dict(zip(names, row, strict=True)) for row in zip(*map(_values, batch.columns), strict=True)]
    except (ValueError, OverflowError) as error:
        if batch.num_rows > 1:
            half = batch.num_rows // 2
            return _rows(batch.slice(0, half), limit) + _rows(batch.slice(half), limit)
        reason = str(error) if isinstance(error, DataError) else f"found a value that is invalid ({error}). Mend it."
        return [DataError(reason)]


def _bytes_of(batch: pa.RecordBatch) -> int:
    """The bytes of a slice. A dictionary or a view counts the buffers that all rows share, and so is left out."""
    shared = ("dictionary<", "_view")
    return sum(column.nbytes for column in batch.columns if not any(word in str(column.type) for word in shared))


def _values(column: pa.Array) -> list[Any]:
    kind = column.type
    if _is_list(kind) and not column.null_count:
        items = column.flatten()
        if (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)) and not items.null_count:
            # A copy, so that a record does not keep the whole batch alive.
            numbers, ends = items.to_numpy().copy(), column.value_lengths().to_numpy().cumsum().tolist()
            return [numbers[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    if getattr(kind, "unit", None) == "ns":
        # Python's own times stop at microseconds, and pyarrow would import pandas or fail.
        return column.cast(pa.int64()).to_pylist()
    restore = _restorer(kind)
    values = column.to_pylist()
    return values if restore is None else [restore(value) for value in values]


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _restorer(kind: pa.DataType, nested: bool = False) -> Callable[[Any], Any] | None:
    """What turns a value's maps and JSON cells into dicts and its numbers into those typed, or None if it has none.

    `datasets` stores objects whose keys vary, such as tool calls, in Arrow's JSON type. A struct that is
    `nested` in another becomes a `Struct` if it has nulls.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: None if text is None else decode_value(text.encode())
    if pa.types.is_dictionary(kind):
        return _restorer(kind.value_type, nested)
    if pa.types.is_decimal(kind):
        parse = typed_float if kind.scale > 0 else int
        return lambda number: None if number is None else parse(format(number, "f"))
    # Widened to 64 bits, 0.1 would read 0.10000000149011612.
    if pa.types.is_float32(kind):
        return lambda number: None if number is None else float(str(np.float32(number)))
    if pa.types.is_float16(kind):
        return lambda number: None if number is None else TypedFloat(repr(float(str(np.float16(number)))), number)
    if pa.types.is_map(kind):
        inner = _restorer(kind.item_type, True) or (lambda value: value)
        return lambda pairs: None if pairs is None else {key: inner(value) for key, value in pairs}
    if _is_list(kind) and not pa.types.is_floating(kind.value_type) and (each := _restorer(kind.value_type, nested)):
        return lambda items: None if items is None else [each(item) for item in items]
    if not pa.types.is_struct(kind):
        return None
    fields = {field.name: one for field in kind if (one := _restorer(field.type, True))}

    def restore(row: dict[str, Any] | None) -> dict[str, Any] | None:
        if row is None:
            return None
        row |= {name: one(row[name]) for name, one in fields.items()}
        return Struct(row) if nested and None in row.values() else row

    return restore if fields or nested else None
