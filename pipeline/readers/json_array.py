"""A JSON array of records, alone or under one key of an object; or records that follow one another.

One process finds where the records begin and end, without parsing them; the chunks' readers parse.
"""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import numba
import numpy as np

from oneshape.config.files import MAX_NESTING, ReadOptions
from oneshape.config.roles import KNOWN_COLUMNS
from oneshape.core.errors import DataError, suggest
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, attempt, too_large
from oneshape.readers.values import decode_object, folded

_BEFORE, _IN_ARRAY, _AFTER_ARRAY, _NO_ARRAY = range(4)
_FINDINGS = (
    "",
    "a string that does not end on its line",
    "a bracket that closes nothing, or closes the other kind",
    "more after the end of the array (for one record a line, set format: jsonl)",
)
_LF, _SPACE, _QUOTE, _COMMA, _BACKSLASH, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'\n ",\\[]{}'
_MOST_KEYS, _DEEPEST, _PREVIEW = 1000, 3, 2**12
_KEY = re.compile(rb'\s*("(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*+")\s*:\s*')
_RECORDS = re.compile(rb"\[\s*(\[\s*)?\{")
_CHATS = re.compile(rb'\[\s*(\[\s*\{|\{[^[]*"(messages|conversations?)"\s*:\s*\[)')
_CONTENT = re.compile(rb'\[\s*[^\s\]]|(?:[^"]|"[^"\s]*+")*+"')
_ABOUT_THE_FILE = re.compile(
    r"(.*[_ -])?(version|info|meta(_?data)?|desc(ription)?|licen[cs]e|name|title|dataset|author|creator|date|note"
    r"|citation|canary|keyword|column|feature|schema)s?|(date_)?created(_at)?|source|comment|message",
    re.IGNORECASE,
)


class _Entry(NamedTuple):
    """A key of an object, the first bytes of its value, and where that begins and ends."""

    key: str
    head: bytes
    start: int
    end: int


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their records' bytes."""
    step, limit = min(target, MAX_CARRIED), options.max_record_bytes
    data, line, stage, count = b"", 1, _BEFORE, 0
    wrapped = _under_key(file, options, options.records_key) if options.records_key else _wrapped(file, options)
    left = wrapped.end - wrapped.start if wrapped else sys.maxsize
    with streams.open_text(file, options) as stream:
        line += _skip(stream, wrapped.start if wrapped else 0)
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


def _under_key(file: InputFile, options: ReadOptions, key: str, start: int = 0) -> _Entry:
    """The list that `records_key` names. A dot leads into an object."""
    entries = {entry.key: entry for entry in _entries(file, options, start)}
    outer, _, rest = key.partition(".")
    if key not in entries and rest and outer in entries:
        return _under_key(file, options, rest, entries[outer].start)
    lists = [name for name, entry in entries.items() if entry.head.startswith(b"[")]
    if key not in lists:
        advice = suggest(key, lists) if lists else "Check that it is whole, or unset records_key."
        raise DataError(f"{file} is not one JSON object with a list under {options.records_key!r}. {advice}")
    return entries[key]


def _wrapped(file: InputFile, options: ReadOptions, start: int = 0, above: str = "") -> _Entry | None:
    """The list of records, if the file is one object that holds it, at any depth, and is not a record itself."""
    own = {folded(name.partition(".")[0]) for name in getattr(options, "columns", {}).values()}
    known, entries = set(map(folded, KNOWN_COLUMNS)) - {"documents"}, _entries(file, options, start)
    if any((name := folded(key)) in own or (name in known and not _CHATS.match(head)) for key, head, *_ in entries):
        return None
    found = [e for e in entries if _RECORDS.match(e.head)] or [e for e in entries if e.head.startswith(b"{")]
    if not found or above.count(".") > _DEEPEST:
        return None
    holder = max(found, key=lambda entry: entry.end - entry.start)
    key = above + holder.key
    records = (
        holder._replace(key=key) if _RECORDS.match(holder.head) else _wrapped(file, options, holder.start, f"{key}.")
    )
    # Other lists may be splits or labels, and prose may belong in front of every record.
    others = [e.key for e in entries if e != holder and _CONTENT.match(e.head) and not _ABOUT_THE_FILE.fullmatch(e.key)]
    if records and others:
        if getattr(options, "transform", None):
            return None
        raise DataError(
            f"{file} has records under {records.key!r}, and more under {', '.join(map(repr, others[:5]))}. Name the "
            f"list to read, as in `records_key: {records.key}`, which leaves out the rest."
        )
    return records


def _entries(file: InputFile, options: ReadOptions, at: int) -> list[_Entry]:
    """The entries of the object that begins at an offset. None are given unless the file is one whole object."""
    entries: list[_Entry] = []
    state, start, head, outermost = np.zeros(3, np.int64), -1, b"", not at
    with streams.open_text(file, options) as stream:
        _skip(stream, at)
        while (block := stream.read(2**20)) and (start >= 0 or block.lstrip().startswith(b"{")):
            done = 0
            for mark in _bounds(np.frombuffer(block, np.uint8), state):
                if start >= 0:
                    head = (head + block[done : min(mark, done + _PREVIEW)])[:_PREVIEW]
                    if not (found := _KEY.match(head)) or len(entries) == _MOST_KEYS:
                        return []
                    key = json.loads(found[1].decode(errors="replace"))
                    entries.append(_Entry(key, head[found.end() :], start + found.end(), at + mark))
                done, start, head = mark + 1, at + mark + 1, b""
            if not state[0]:
                return [] if outermost and ((block[done:] + stream.read(2**20)).strip() or stream.read(1)) else entries
            head, at = (head + block[done : done + _PREVIEW])[:_PREVIEW], at + len(block)
    return []


def _skip(stream: BinaryIO, count: int) -> int:
    """Moves on by so many bytes, and returns the line ends among them."""
    return sum(stream.read(min(2**20, count - at)).count(b"\n") for at in range(0, count, 2**20))


@numba.njit(cache=True, nogil=True)
def _bounds(data: np.ndarray, state: np.ndarray) -> list[int]:
    """The offsets of an object's own braces and commas. `state` is the depth, and two flags about strings."""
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
