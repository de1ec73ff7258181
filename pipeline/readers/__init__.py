"""Readers turn a source's files into records."""

import importlib
from collections.abc import Iterator
from functools import partial

from oneshape.config.files import ReadOptions
from oneshape.readers import megatron
from oneshape.readers.array_record import decode_record
from oneshape.readers.chunk import Chunk, InputFile, Record, reading
from oneshape.readers.listing import list_files
from oneshape.readers.names import format_of
from oneshape.readers.streams import is_named_compressed

__all__ = ["chunks", "content_paths", "decode_record", "format_of", "is_stream", "list_files", "place", "unpacked_size"]

_FORMATS = {
    "jsonl": ("lines", "line"),
    "json": ("json_array", "record"),
    "csv": ("csv", "line"),
    "tsv": ("csv", "line"),
    "text": ("text", "line"),
    "parquet": ("parquet", "row"),
    "arrow": ("arrow", "row"),
    "array_record": ("array_record", "record"),
    "tfrecord": ("tfrecord", "record"),
    "npy": ("npy", "document"),
    "megatron": ("megatron", "document"),
    "webdataset": ("webdataset", "sample"),
}
"""The module of each format, which is imported when a file needs it, and what its records' numbers count."""


def content_paths(file: InputFile) -> list[str]:
    """Every file whose bytes decide this one's records."""
    return [file.path, megatron.index_path(file.path)] if file.format == "megatron" else [file.path]


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """The file in chunks of about `target` bytes, the same on every machine.

    Where the file is broken as a whole, this or a chunk raises DataError.
    """
    # A small file is left unopened for the process that reads it, so that many are decompressed side by side.
    # ArrayRecord is not, since it may have a warning to give, which every process would repeat.
    if _is_small(file, target) and file.format != "array_record":
        yield Chunk(file, file.size, partial(_read_whole, file, options))
    else:
        yield from _cut(file, options, target)


def is_stream(file: InputFile, target: int) -> bool:
    """Whether it is compressed and has several chunks, which can only be cut by reading all of it."""
    return is_named_compressed(file) and not _is_small(file, target)


def unpacked_size(file: InputFile) -> int:
    """A rough guess at its bytes once it is decompressed."""
    return file.size * (4 if file.format == "parquet" or is_named_compressed(file) else 1)


def place(file: InputFile, number: int) -> str:
    """A record's place, for messages."""
    return f"{file}, {_FORMATS[file.format][1]} {number}"


def _is_small(file: InputFile, target: int) -> bool:
    return unpacked_size(file) <= target


def _cut(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    module = importlib.import_module(f"{__name__}.{_FORMATS[file.format][0]}")
    with reading(file):
        yield from module.chunks(file, options, target)


def _read_whole(file: InputFile, options: ReadOptions) -> Iterator[Record]:
    before = 0
    for chunk in _cut(file, options, 2**24):
        number = 0
        for number, value in chunk:
            yield Record(before + number, value)
        before += number
