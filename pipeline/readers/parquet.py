"""Parquet."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from oneshape.config.files import MAX_RECORD_BYTES, ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers import arrow
from oneshape.readers.chunk import Chunk, InputFile, Record, damaged, too_large

_MOST_AT_ONCE = 2**24
# In Thrift's compact form: the page's type, its two sizes, perhaps a checksum, and the number of its entries.
_DICTIONARY_HEADER = re.compile(rb"(?:\x15[\x80-\xff]*[\0-\x7f]){3,4}[\x3c\x4c]\x15([\x80-\xff]*[\0-\x7f])")
# Without a buffer size, a column of a group is read whole.
_parquet = partial(pq.ParquetFile, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True)


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Runs of row groups. A group can only be read from its start, so the chunks of a huge one carry their rows."""
    with _opened(file, options) as (parquet, stream):
        groups: list[int] = []
        size = stored = 0
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if groups and size + group.total_byte_size > target:
                yield Chunk(file, stored, partial(_read, file, options, groups))
                groups, size, stored = [], 0, 0
            if group.total_byte_size > 2 * target:
                batches = _batches(file, options, parquet, stream, index)
                # Repeated values take next to nothing in the file, and must not take much more in a chunk.
                weighed = (
                    (batch, max(_row_bytes(group), batch.get_total_buffer_size() // batch.num_rows // 8))
                    for batch in batches
                )
                yield from arrow.carried(file, weighed, target, options.max_record_bytes, "lz4")
            else:
                groups.append(index)
                size += group.total_byte_size
                stored += sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if groups:
            yield Chunk(file, stored, partial(_read, file, options, groups))


def _read(file: InputFile, options: ReadOptions, groups: list[int]) -> Iterator[Record]:
    with _opened(file, options) as (parquet, stream):
        batches = (batch for index in groups for batch in _batches(file, options, parquet, stream, index))
        yield from arrow.records(file, batches, options.max_record_bytes)


@contextmanager
def _opened(file: InputFile, options: ReadOptions) -> Iterator[tuple[pq.ParquetFile, BinaryIO]]:
    with storage.open_file(file.path, options.storage_options, file.size) as stream, arrow.reporting(file):
        yield _parquet(stream), stream


def _batches(
    file: InputFile, options: ReadOptions, parquet: pq.ParquetFile, stream: BinaryIO, index: int
) -> Iterator[pa.RecordBatch]:
    group, rows = parquet.metadata.row_group(index), 0
    if group.num_rows:
        limit = max(options.max_record_bytes, MAX_RECORD_BYTES)
        least, most = (_row_bytes(group),) * 2 if _row_bytes(group) > limit else _unpacked_row(parquet, stream, index)
        if least > limit:
            raise DataError(f"{file}, row group {index}: {too_large(limit)}")
        count = max(1, min(arrow.ROWS_AT_ONCE, 2**22 // _row_bytes(group), _MOST_AT_ONCE // most))
        for batch in parquet.iter_batches(count, row_groups=[index], use_threads=False):
            rows += batch.num_rows
            yield batch
    if rows != group.num_rows:
        raise damaged(file, f"row group {index} has {rows:,} rows, but the footer says {group.num_rows:,}")


def _unpacked_row(parquet: pq.ParquetFile, stream: BinaryIO, index: int) -> tuple[int, int]:
    """The fewest and the most bytes that a group's rows may take on average. The file holds a repeated value once."""
    group, least, most = parquet.metadata.row_group(index), 0, 0
    for column in map(group.column, range(group.num_columns)):
        shortest = longest = 0 if column.physical_type == "BYTE_ARRAY" else 4
        if not longest and any("DICTIONARY" in name or name == "DELTA_BYTE_ARRAY" for name in column.encodings):
            longest = column.total_uncompressed_size
            if any("DELTA" in name for name in column.encodings):
                # Arrow cannot give this encoding as a dictionary.
                longest = min(longest, _MOST_AT_ONCE // 8)
            elif longest * _repeats(stream, column) <= 2 * _MOST_AT_ONCE:
                longest = 0
            elif longest * arrow.ROWS_AT_ONCE > _MOST_AT_ONCE:
                paths = [column.path_in_schema]
                coded = _parquet(stream, metadata=parquet.metadata, read_dictionary=paths)
                for leaf in arrow.leaves(next(coded.iter_batches(8, [index], paths, use_threads=False))[0]):
                    if isinstance(leaf, pa.DictionaryArray) and len(sizes := arrow.lengths(leaf.dictionary)):
                        shortest, longest = int(sizes.min()), int(sizes.max())
        least, most = least + shortest * column.num_values, most + longest * column.num_values
    return least // group.num_rows, max(1, most // group.num_rows)


def _repeats(stream: BinaryIO, column: pq.ColumnChunkMetaData) -> int:
    """At most how many of a column's values repeat another. This spares most text a look at its whole dictionary."""
    if column.total_uncompressed_size * column.num_values <= _MOST_AT_ONCE or not column.has_dictionary_page:
        return column.num_values
    stream.seek(column.dictionary_page_offset)
    found = _DICTIONARY_HEADER.match(stream.read(32))
    entries = sum((byte & 127) << 7 * at for at, byte in enumerate(found[1])) // 2 if found else 0
    return column.num_values - entries


def _row_bytes(group: pq.RowGroupMetaData) -> int:
    return max(1, group.total_byte_size // max(1, group.num_rows))
