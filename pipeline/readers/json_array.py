"""A JSON array of records, or records that follow one another over any number of lines.

One process finds where the records begin and end, without parsing them; the chunks' readers parse.
"""

from collections.abc import Iterator
from functools import partial

import numba
import numpy as np

from oneshape.config.files import MAX_NESTING, ReadOptions
from oneshape.core.errors import DataError
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, attempt, too_large
from oneshape.readers.values import decode_object

_BEFORE, _IN_ARRAY, _AFTER_ARRAY, _NO_ARRAY = range(4)
_FINDINGS = (
    "",
    "a string that does not end on its line",
    "a bracket that closes nothing, or closes the other kind",
    "more after the end of the array (for one record a line, set format: jsonl)",
)
_LF, _SPACE, _QUOTE, _COMMA, _BACKSLASH, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'\n ",\\[]{}'


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their records' bytes."""
    step, limit = min(target, MAX_CARRIED), options.max_record_bytes
    data, line, stage, count = b"", 1, _BEFORE, 0
    with streams.open_text(file, options) as stream:
        while True:
            # Doubling keeps the time linear where a record is far larger than a chunk.
            more = stream.read(max(step, min(len(data), limit + 1 - len(data))))
            data += more
            found, used, line, stage, fault, fault_line = _scan(np.frombuffer(data, np.uint8), line, stage, not more)
            if spans := np.array(found, np.int64).reshape(-1, 3).tolist():
                yield Chunk(file, used, partial(_read, data[:used], spans, limit))
            data, count = data[used:], count + len(spans)
            # Past any of these, the bounds of records are unknown, so none can be skipped and counted.
            place = f"{file}, record {count + 1}"
            if fault:
                raise DataError(f"{place}: found {_FINDINGS[fault]}, at line {fault_line}. Mend the file.")
            if len(data) > limit:
                raise DataError(f"{place}, from line {line}: {too_large(limit, 'Look for a missing bracket')}")
            if not more:
                if data or stage == _IN_ARRAY:
                    raise DataError(f"{place}, from line {line}: the file ends before its JSON does. Copy it again.")
                return


def _read(data: bytes, spans: list[list[int]], limit: int) -> Iterator[Record]:
    for number, (start, end, line) in enumerate(spans, 1):
        if end - start > limit:
            yield Record(number, too_large(limit))
        else:
            yield attempt(number, decode_object, data[start:end], line)


@numba.njit(cache=True, nogil=True)
def _scan(data: np.ndarray, line: int, stage: int, last: bool) -> tuple[list[int], int, int, int, int, int]:
    """Scans bytes that begin between two records.

    Returns the start, end and first line of each whole record, end to end; the offset, line and stage to go on from;
    and the number of a finding with its line.
    """
    found = [0][:0]
    closers = np.zeros(2 * MAX_NESTING, np.uint8)
    start, first_line, depth, fault, at = -1, line, 0, 0, 0
    in_string = False
    while at < len(data) and not fault:
        byte = data[at]
        if in_string:
            if byte == _QUOTE:
                in_string = False
            elif byte == _BACKSLASH and at + 1 < len(data) and data[at + 1] != _LF:
                at += 1
            elif byte == _LF:
                fault = 1
        elif depth == 0 and (byte in (_COMMA, _LF) or (byte == _CLOSE_LIST and stage == _IN_ARRAY)):
            if start >= 0:
                found.extend([start, at, first_line])
                start = -1
            line += byte == _LF
            stage = _AFTER_ARRAY if byte == _CLOSE_LIST else stage
        elif byte <= _SPACE:
            line += byte == _LF
        elif stage == _BEFORE and byte == _OPEN_LIST:
            stage = _IN_ARRAY
        elif stage == _AFTER_ARRAY:
            fault = 3
        else:
            if start < 0:
                start, first_line = at, line
                stage = _NO_ARRAY if stage == _BEFORE else stage
            if byte == _QUOTE:
                in_string = True
            elif byte in (_OPEN_LIST, _OPEN_OBJECT):
                if depth < len(closers):
                    closers[depth] = _CLOSE_LIST if byte == _OPEN_LIST else _CLOSE_OBJECT
                depth += 1
            elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
                depth -= 1
                if depth < 0 or (depth < len(closers) and closers[depth] != byte):
                    fault = 2
                elif depth == 0:
                    found.extend([start, at + 1, first_line])
                    start = -1
        at += 1
    if start >= 0 and last and depth == 0 and not in_string and not fault:
        found.extend([start, at, first_line])
        start = -1
    if start < 0:
        return found, at, line, stage, fault, line
    return found, start, first_line, stage, fault, line
