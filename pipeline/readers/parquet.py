"""Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from oneshape.config.files import ReadOptions
from oneshape.fs import storage
from oneshape.readers import arrow
from oneshape.readers.chunk import Chunk, InputFile, Record, damaged


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Runs of row groups. A group can only be read from its start, so the chunks of a huge one carry their rows."""
    with _opened(file, options) as parquet:
        groups: list[int] = []
        size = stored = 0
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if groups and size + group.total_byte_size > target:
                yield Chunk(file, stored, partial(_read, file, options, groups))
                groups, size, stored = [], 0, 0
            if group.total_byte_size > 2 * target:
                row_bytes = _row_bytes(group)
                batches = ((batch, row_bytes) for batch in _batches(file, parquet, index))
                # Repeated values take next to nothing in the file, and must not take much more in a chunk.
                yield from arrow.carried(file, batches, target, options.max_record_bytes, "lz4")
            else:
                groups.append(index)
                size += group.total_byte_size
                stored += sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if groups:
            yield Chunk(file, stored, partial(_read, file, options, groups))


def _read(file: InputFile, options: ReadOptions, groups: list[int]) -> Iterator[Record]:
    with _opened(file, options) as parquet:
        batches = (batch for index in groups for batch in _batches(file, parquet, index))
        yield from arrow.records(file, batches, options.max_record_bytes)


@contextmanager
def _opened(file: InputFile, options: ReadOptions) -> Iterator[pq.ParquetFile]:
    with storage.open_file(file.path, options.storage_options, file.size) as stream, arrow.reporting(file):
        # Without a buffer size, a column of a group is read whole.
        yield pq.ParquetFile(stream, buffer_size=2**22, pre_buffer=False, page_checksum_verification=True)


def _batches(file: InputFile, parquet: pq.ParquetFile, index: int) -> Iterator[pa.RecordBatch]:
    group, rows = parquet.metadata.row_group(index), 0
    if group.num_rows:
        count = max(1, min(arrow.ROWS_AT_ONCE, 2**22 // _row_bytes(group)))
        for batch in parquet.iter_batches(count, row_groups=[index], use_threads=False):
            rows += batch.num_rows
            yield batch
    if rows != group.num_rows:
        raise damaged(file, f"row group {index} has {rows:,} rows, but the footer says {group.num_rows:,}")


def _row_bytes(group: pq.RowGroupMetaData) -> int:
    return max(1, group.total_byte_size // max(1, group.num_rows))
