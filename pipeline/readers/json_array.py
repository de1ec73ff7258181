"""A JSON array of records, alone or under one key of an object; or records that follow one another.

One process finds where the records begin and end, without parsing them; the chunks' readers parse.
"""

import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np

from oneshape.config.files import MAX_NESTING, ReadOptions
from oneshape.config.roles import KNOWN_COLUMNS
from oneshape.core.errors import DataError, suggest
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, attempt, too_large
from oneshape.readers.values import decode_object, decode_value, folded

_BEFORE, _IN_ARRAY, _AFTER_ARRAY, _NO_ARRAY = range(4)
_FINDINGS = (
    "",
    "a string that does not end on its line",
    "a bracket that closes nothing, or closes the other kind",
    "more after the end of the array (for one record a line, set format: jsonl)",
)
_LF, _SPACE, _QUOTE, _COMMA, _BACKSLASH, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'\n ",\\[]{}'
_MOST_KEYS, _PREVIEW = 1000, 2**12
_KEY = re.compile(rb'\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
_ABOUT_THE_FILE = re.compile(
    r"version|info|meta|descr|licen|name|title|dataset|source|author|creat|date|note|comment|cit|canary|keyword|column"
    r"|schema|message$",
    re.IGNORECASE,
)


class _Entry(NamedTuple):
    """A key of the outermost object, the first bytes of its value, and where that begins and ends."""

    key: str
    head: bytes
    start: int
    end: int


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their records' bytes."""
    step, limit = min(target, MAX_CARRIED), options.max_record_bytes
    data, line, stage, count = b"", 1, _BEFORE, 0
    wrapped = _wrapped_records(file, options)
    left = wrapped.end - wrapped.start if wrapped else sys.maxsize
    with streams.open_text(file, options) as stream:
        for at in range(0, wrapped.start, step) if wrapped else ():
            line += stream.read(min(step, wrapped.start - at)).count(b"\n")  # type: ignore[union-attr]
        while True:
            # Doubling keeps the time linear where a record is far larger than a chunk.
            more = stream.read(min(left, max(step, min(len(data), limit + 1 - len(data)))))
            data, left = data + more, left - len(more)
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


def _wrapped_records(file: InputFile, options: ReadOptions) -> _Entry | None:
    """The list of records, if the file is one object that holds it and is not a record itself."""
    own = [name.partition(".")[0] for name in getattr(options, "columns", {}).values()]
    known = set() if options.records_key else {folded(name) for name in (*KNOWN_COLUMNS, *own)}
    with streams.open_text(file, options) as stream:
        entries = _entries(stream, known)
    if options.records_key is not None:
        lists = {entry.key: entry for entry in entries if entry.head.startswith(b"[")}
        if options.records_key not in lists:
            advice = suggest(options.records_key, lists) if lists else "Check that it is whole, or unset records_key."
            raise DataError(f"{file} is not one JSON object with a list under {options.records_key!r}. {advice}")
        return lists[options.records_key]
    lists = {entry.key: entry for entry in entries if re.match(rb"\[\s*(\{|\[\s*\{)", entry.head)}
    if not lists:
        return None
    records = max(lists.values(), key=lambda entry: entry.end - entry.start)
    # Other lists may be splits or labels, and prose may belong in front of every record.
    content = re.compile(rb'^\[\s*[^\s\]]|^(?:[^"]|"[^"\s]*+")*+"')
    others = [e.key for e in entries if e != records and content.search(e.head) and not _ABOUT_THE_FILE.search(e.key)]
    if others:
        raise DataError(
            f"{file} has records under {records.key!r}, and more under {', '.join(map(repr, others[:5]))}. Name the "
            f"list to read, as in `records_key: {records.key}`, which leaves out the rest."
        )
    return records


def _entries(stream: Any, known: set[str]) -> list[_Entry]:
    """The entries of a file that is one object. None are given for any other file, or if a key is `known`."""
    if not stream.peek().lstrip().startswith(b"{"):
        return []
    entries, state, at, start, head = [], np.zeros(3, np.int64), 0, -1, b""
    while block := stream.read(2**20):
        done = 0
        for mark in _bounds(np.frombuffer(block, np.uint8), state):
            head = (head + block[done : min(mark, done + _PREVIEW)])[:_PREVIEW]
            if start >= 0:
                try:
                    key = decode_value(found[1]) if (found := _KEY.match(head)) else None
                except DataError:
                    return []
                if not found or key is None or folded(key) in known or len(entries) == _MOST_KEYS:
                    return []
                entries.append(_Entry(key, head[found.end() :], start + found.end(), at + mark))
            done, start, head = mark + 1, at + mark + 1, b""
        if not state[0]:
            return [] if (block[done:] + stream.read(2**20)).strip() or stream.read(1) else entries
        head, at = (head + block[done : done + _PREVIEW])[:_PREVIEW], at + len(block)
    return []


@numba.njit(cache=True, nogil=True)
def _bounds(data: np.ndarray, state: np.ndarray) -> list[int]:
    """The offsets of the outermost object's braces and commas. `state` is the depth, and two flags about strings."""
    found = [0][:0]
    depth, in_string, escaped = state[0], state[1] > 0, state[2] > 0
    for at in range(len(data)):
        byte = data[at]
        if in_string:
            in_string, escaped = escaped or byte != _QUOTE, not escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            in_string = True
        elif byte in (_OPEN_LIST, _OPEN_OBJECT, _COMMA, _CLOSE_LIST, _CLOSE_OBJECT):
            before = depth
            depth += int(byte in (_OPEN_LIST, _OPEN_OBJECT)) - int(byte in (_CLOSE_LIST, _CLOSE_OBJECT))
            if max(before, depth) == 1:
                found.append(at)
            if depth == 0:
                break
    state[0], state[1], state[2] = depth, in_string, escaped
    return found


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
