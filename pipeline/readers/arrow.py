"""Arrow's file and stream formats, and its record batches as records. Parquet is read through this too."""

import itertools
import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, damaged, too_large
from oneshape.readers.values import Struct, TypedFloat, decode_value, typed_float

ROWS_AT_ONCE, BYTES_AT_ONCE = 256, 2**23
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their rows, which costs the one process that cuts them no more than a copy."""
    with storage.open_file(file.path, options.storage_options, file.size) as stream, reporting(file):
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(max(0, file.size - len(_END_OF_STREAM)))
        # Arrow takes a stream that was cut between two batches for a whole one.
        if is_stream and stream.read() != _END_OF_STREAM:
            raise damaged(file, "it lacks the mark that ends a stream")
        stream.seek(0)
        # A whole table may be one batch. Mapped, only the part of it that is being copied takes memory.
        mapped = None if storage.is_url(file.path) else mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        source = stream if mapped is None else pa.BufferReader(pa.py_buffer(mapped))
        for part in carried(file, _weighed_batches(file, source, is_stream), target, options.max_record_bytes):
            if mapped is not None:
                mapped.madvise(mmap.MADV_DONTNEED)
            yield part


@contextmanager
def reporting(file: InputFile) -> Iterator[None]:
    """Turns Arrow's errors into one that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file, error) from None


def carried(
    file: InputFile, batches: Iterable[tuple[pa.RecordBatch, int]], target: int, limit: int, codec: str | None = None
) -> Iterator[Chunk]:
    """Chunks of batches, each given with the bytes that one of its rows counts for."""
    step, size, writer = min(target, MAX_CARRIED), 0, None

    def finished(writer: pa.RecordBatchStreamWriter, sink: pa.BufferOutputStream) -> Chunk:
        writer.close()
        return Chunk(file, size, partial(_read_carried, file, sink.getvalue().to_pybytes(), limit))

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
    numbers = itertools.count(1)
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise DataError(f"{file}: found the column {max(names, key=names.count)!r} twice. Rename one.")
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            for rows in _rows(batch.slice(start, ROWS_AT_ONCE), limit):
                yield from map(Record, itertools.islice(numbers, len(rows)), rows)


def _weighed_batches(file: InputFile, source: pa.NativeFile, is_stream: bool) -> Iterator[tuple[pa.RecordBatch, int]]:
    reader = pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch.validate()
        yield batch, max(1, batch.get_total_buffer_size() // max(1, batch.num_rows))
    if is_stream and source.tell() < file.size:
        raise damaged(file, f"its stream ends at byte {source.tell():,} of {file.size:,}")


def _read_carried(file: InputFile, data: bytes, limit: int) -> Iterator[Record]:
    with reporting(file):
        yield from records(file, pa.ipc.open_stream(data), limit)


def leaves(column: pa.Array) -> Iterator[pa.Array]:
    """The arrays of plain values, or of dictionaries, within a column of any nesting."""
    if isinstance(column, pa.ExtensionArray):
        yield from leaves(column.storage)
    elif isinstance(column, pa.MapArray):
        yield from leaves(pa.ListArray.from_arrays(column.offsets, column.values))
    elif isinstance(column, pa.StructArray):
        yield from (leaf for field in column.flatten() for leaf in leaves(field))
    else:
        yield from leaves(column.flatten()) if _is_list(column.type) else [column]


def lengths(values: pa.Array) -> np.ndarray:
    """The bytes of each value of an array of plain values."""
    if str(values.type) in ("string_view", "binary_view"):
        return np.frombuffer(values.buffers()[1], np.int32)[4 * values.offset :: 4][: len(values)]
    if str(values.type).removeprefix("large_") in ("string", "binary"):
        return pc.binary_length(values).fill_null(0).to_numpy()
    return np.full(len(values), values.nbytes // max(1, len(values)))


def _rows(batch: pa.RecordBatch, limit: int) -> Iterator[list[Any]]:
    """The rows, a few megabytes at a time. Halving the batch also finds a row that is bad."""
    try:
        batch.validate(full=True)
        most = limit if batch.num_rows == 1 else min(limit, BYTES_AT_ONCE)
        may_be_large = batch.get_total_buffer_size() > most or re.search("dictionary<|_view", str(batch.schema.types))
        if may_be_large and sum(_bytes_of(leaf) for column in batch.columns for leaf in leaves(column)) > most:
            raise too_large(limit)
        names, columns = batch.schema.names, list(map(_values, batch.columns))
    except (ValueError, OverflowError) as error:
        if half := batch.num_rows // 2:
            yield from _rows(batch.slice(0, half), limit)
            yield from _rows(batch.slice(half), limit)
        else:
            invalid = f"found a value that is invalid ({error}). Mend it."
            yield [DataError(str(error) if isinstance(error, DataError) else invalid)]
    else:
        yield [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _bytes_of(leaf: pa.Array) -> int:
    """The bytes of a slice once each of its values is a copy, which those of a dictionary or a view are not."""
    if isinstance(leaf, pa.DictionaryArray):
        return int(lengths(leaf.dictionary)[leaf.indices.drop_null().to_numpy()].sum())
    return int(lengths(leaf).sum()) if str(leaf.type).endswith("_view") else leaf.nbytes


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
