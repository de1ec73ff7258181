"""Token ids in NumPy's format. A record is a row of a matrix, or in a flat array, a document with its EOS."""

from collections.abc import Iterator
from functools import partial
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, damaged, too_large

_LONGEST_WITHOUT_EOS = 2**16


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their tokens."""
    limit = options.max_record_bytes
    with streams.open_bytes(file, options) as stream:
        dtype, left, width = _header(file, stream)
        if width is None and file.eos_id is None:
            raise DataError(f"{file} is one flat array. Name the token that ends each of its documents in `eos_id`.")
        step, held, seen = max(1, min(target, MAX_CARRIED) // dtype.itemsize), np.empty(0, dtype), False
        while left:
            # Doubling keeps the time linear where a document is far larger than a chunk.
            count = min(left, max(step, len(held)))
            if len(data := stream.read(count * dtype.itemsize)) < count * dtype.itemsize:
                raise damaged(file, "it ends before its array does")
            held, left = np.concatenate([held, np.frombuffer(data, dtype)]), left - count
            ends = np.arange(width, len(held) + 1, width) if width else np.flatnonzero(held == file.eos_id) + 1
            seen = seen or bool(len(ends))
            if not (seen or left or options.eos_id is not None or len(held) <= _LONGEST_WITHOUT_EOS):
                raise DataError(
                    f"{file} has no token {file.eos_id}, the tokenizer's EOS, between its documents. Name the token "
                    f"that ends them in `eos_id`, or set eos_id: {file.eos_id} to read it as one document."
                )
            if not left and len(held) not in ends[-1:]:
                ends = np.append(ends, len(held))
            if len(ends):
                done, held = held[: ends[-1]], held[ends[-1] :]
                yield Chunk(file, done.nbytes, partial(_read, file, done, ends, bool(width), limit))
            if held.nbytes > limit:
                raise DataError(f"{file}: {too_large(limit, 'Name the token that ends its documents in `eos_id`')}")
        if stream.read(1):
            raise damaged(file, "more follows its array")


def _header(file: InputFile, stream: BinaryIO) -> tuple[np.dtype, int, int | None]:
    """The type of the tokens, their number, and how many make a row if there are rows."""
    formats = np.lib.format
    try:
        read = formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except DataError:
        raise
    except (ValueError, SyntaxError, TokenError):
        raise DataError(
            f"{file} has no header of NumPy's, so the type of its numbers is unknown. If it holds bare token ids, "
            "give it one: `numpy.save(new, numpy.memmap(old, dtype, 'r'))`."
        ) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise DataError(
            f"{file}: found an array of {dtype} with the shape {shape}, expected token ids: integers in one or two "
            "dimensions. Write anything else as the columns of Parquet."
        )
    if by_columns and len(shape) == 2:
        raise DataError(f"{file} is stored column by column. Save `numpy.ascontiguousarray` of it.")
    return (dtype, shape[0] * shape[1], max(1, shape[1])) if len(shape) == 2 else (dtype, shape[0], None)


def _read(file: InputFile, tokens: np.ndarray, ends: np.ndarray, rows: bool, limit: int) -> Iterator[Record]:
    for number, ids in enumerate(np.split(tokens, ends[:-1]), 1):
        if ids.nbytes > limit:
            yield Record(number, too_large(limit))
            continue
        ids = _unpadded(ids, file.eos_id, file.pad_id) if rows else ids
        # An EOS that ends nothing pads the array, or opens it. Like a blank line, it is no record.
        yield Record(number, None if len(ids) < 2 and (ids == file.eos_id).all() else {"input_ids": ids})


def _unpadded(row: np.ndarray, eos_id: int | None, pad_id: int | None) -> np.ndarray:
    """A matrix has no mask. Padding is the tokenizer's pad token at either end, or a run of one token after an EOS."""
    if pad_id != eos_id and pad_id in (row[0], row[-1]):
        real = np.flatnonzero(row != pad_id)
        return row[real[0] : real[-1] + 1] if len(real) else row[:0]
    run = int(np.flatnonzero(row != row[-1]).max(initial=-1)) + 1
    if row[-1] == eos_id:
        return row[: run + 1]
    return row[:run] if run and row[run - 1] == eos_id and (len(row) - run > 1 or row[-1] == 0) else row
