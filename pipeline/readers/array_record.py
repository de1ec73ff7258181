"""ArrayRecord files of JSON or tf.Example records."""

import codecs
import functools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers.chunk import FileChunk, InputFile, Record, attempt, damaged, too_large
from oneshape.readers.json_value import decode_object

logger = logging.getLogger("oneshape")


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[FileChunk]:
    """Ranges of records. Of a URL, whoever reads a chunk fetches only the index and that chunk's bytes."""
    index = None
    if storage.is_url(file.path):
        from oneshape.readers.array_record_index import Index

        index = Index(file, options.storage_options)
        # Tiny records have a large index, which is not to be fetched more than the records themselves.
        target = max(target, file.size - index.footer - 2**17)
    with _opened(file, options, index.frame if index else []) as reader:
        count = reader.num_records()
        found = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
    if found and int(found[1]) != 1:
        _warn_of_group_size(os.path.dirname(str(file)), int(found[1]))
    step = max(1, count * target // file.size)
    for start in range(0, count, step):
        end = min(start + step, count)
        needed = [*index.frame, index.span(start, end)] if index else []
        yield FileChunk(
            file, file.size * (end - start) // count, partial(_read_range, file, options, needed, start, end)
        )


def decode_record(raw: bytes) -> dict[str, Any]:
    """One serialised record: a JSON object or a tf.Example."""
    # A tf.Example begins with the byte of a line end, and one of 125 bytes goes on with that of a brace.
    looks_like_json = re.match(rb"\s*[{\[]", raw.removeprefix(codecs.BOM_UTF8)) is not None
    if raw.startswith(b"\n") or not looks_like_json:
        from oneshape.readers import tf_example

        try:
            return tf_example.decode(raw)
        except DataError:
            if not looks_like_json:
                raise
    return decode_object(raw)


@functools.cache
def _warn_of_group_size(folder: str, group_size: int) -> None:
    """Once for all the files of a folder."""
    logger.warning(
        "%s has ArrayRecord files with group_size:%d. oneshape reads them in order and loses nothing by it, but random "
        "access, as in Grain's ArrayRecordDataSource, decodes a whole group for each record. For that, write them with "
        "group_size:1.",
        folder,
        group_size,
    )


@contextmanager
def _opened(file: InputFile, options: ReadOptions, needed: list[tuple[int, int]]) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    with storage.local_copy(file.path, options.storage_options, file.size, needed) as path:
        reader = None
        try:
            reader = ArrayRecordReader(path, "readahead_buffer_size:0")
            if not reader.ok():
                # Closing is what raises the reason.
                reader.close()
                raise damaged(file, "it has no index")
            yield reader
        except RuntimeError as error:
            raise damaged(file, str(error).replace(path, str(file))) from None
        finally:
            with suppress(RuntimeError):
                if reader is not None and reader.is_open():
                    reader.close()


def _read_range(
    file: InputFile, options: ReadOptions, needed: list[tuple[int, int]], start: int, end: int
) -> Iterator[Record]:
    with _opened(file, options, needed) as reader:
        step = max(1, reader.num_records() * 2**22 // file.size)
        pieces = (reader.read(at, min(at + step, end)) for at in range(start, end, step))
        yield from _decoded((raw for piece in pieces for raw in piece), options.max_record_bytes)


def _decoded(records: Iterable[bytes], limit: int) -> Iterator[Record]:
    for number, raw in enumerate(records, 1):
        yield Record(number, too_large(limit)) if len(raw) > limit else attempt(number, decode_record, raw)
