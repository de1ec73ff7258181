"""Arrow's file and stream formats. `datasets` saves the second."""

import mmap
from collections.abc import Iterator

import pyarrow as pa

from oneshape.config.files import ReadOptions
from oneshape.fs import storage
from oneshape.readers import arrow_rows
from oneshape.readers.chunk import FileChunk, InputFile, damaged

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[FileChunk]:
    """Chunks that carry their rows, which costs the one process that cuts them no more than a copy."""
    with storage.open_file(file.path, options.storage_options, file.size) as stream, arrow_rows.reporting(file):
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(max(0, file.size - len(_END_OF_STREAM)))
        # Arrow takes a stream that was cut between two batches for a whole one.
        if is_stream and stream.read() != _END_OF_STREAM:
            raise damaged(file, "it lacks the mark that ends a stream")
        stream.seek(0)
        # A whole table may be one batch. Mapped, only the part of it that is being copied takes memory.
        mapped = None if storage.is_url(file.path) else mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        source = stream if mapped is None else pa.BufferReader(pa.py_buffer(mapped))
        batches = _stream_batches(file, source) if is_stream else _file_batches(source)
        for part in arrow_rows.carried(file, map(_weighed, batches), target, options.max_record_bytes):
            if mapped is not None:
                mapped.madvise(mmap.MADV_DONTNEED)
            yield part


def _file_batches(source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(source)
    return map(reader.get_batch, range(reader.num_record_batches))


def _stream_batches(file: InputFile, source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    yield from pa.ipc.open_stream(source)
    if source.tell() < file.size:
        raise damaged(file, f"its stream ends at byte {source.tell():,} of {file.size:,}")


def _weighed(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    batch.validate()
    return batch, max(1, batch.get_total_buffer_size() // max(1, batch.num_rows))
