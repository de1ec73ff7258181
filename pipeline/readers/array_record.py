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

from oneshape.collators.errors import DataError
from oneshape.config.reading import ReadOptions
from oneshape.readers import storage
from oneshape.readers.chunk import MAX_CARRIED, InputFile, Part, Record, attempt, damaged, too_large
from oneshape.readers.json_value import decode_object

logger = logging.getLogger("oneshape")


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Part]:
    """Ranges of records. The library reads only local files, so a URL is downloaded and its chunks carry records."""
    limit, remote = options.max_record_bytes, storage.is_url(file.path)
    with storage.local_copy(file.path, options.storage_options, file.size) as path, _opened(file, path) as reader:
        count = reader.num_records()
        found = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
        if found and int(found[1]) != 1:
            _warn_of_group_size(os.path.dirname(str(file)), int(found[1]))
        # A quarter, since records are several times larger than they are in the file.
        step = max(1, count * (min(target, MAX_CARRIED // 4) if remote else target) // file.size)
        for start in range(0, count, step):
            end = min(start + step, count)
            if remote:
                read = partial(_decoded, reader.read(start, end), limit)
            else:
                read = partial(_read_range, file, start, end, limit)
            yield Part(file, file.size * (end - start) // count, read)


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
def _opened(file: InputFile, path: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = None
    try:
        reader = ArrayRecordReader(path, "readahead_buffer_size:0")
        if not reader.ok():
            # Closing is what raises the reason.
            reader.close()
            raise damaged(file, "it has no index")
        yield reader
    except RuntimeError as error:
        raise damaged(file, error) from None
    finally:
        with suppress(RuntimeError):
            if reader is not None and reader.is_open():
                reader.close()


def _read_range(file: InputFile, start: int, end: int, limit: int) -> Iterator[Record]:
    with _opened(file, file.path) as reader:
        step = max(1, reader.num_records() * 2**22 // file.size)
        pieces = (reader.read(at, min(at + step, end)) for at in range(start, end, step))
        yield from _decoded((raw for piece in pieces for raw in piece), limit)


def _decoded(records: Iterable[bytes], limit: int) -> Iterator[Record]:
    for number, raw in enumerate(records, 1):
        yield Record(number, too_large(limit)) if len(raw) > limit else attempt(number, decode_record, raw)
