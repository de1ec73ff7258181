"""Readers turn a source's files into records."""

import glob
import os
from collections.abc import Iterator, Sequence

from oneshape.collators.errors import DataError
from oneshape.readers import jsonl
from oneshape.readers.chunk import Chunk, InputFile
from oneshape.readers.jsonl import decode_record
from oneshape.readers.options import ReadOptions

__all__ = ["chunks", "content_paths", "decode_record", "list_files", "place"]


def list_files(paths: Sequence[str], base: str, options: ReadOptions) -> list[InputFile]:
    """The files that a source names, in an order that does not depend on the machine. Paths are relative to `base`."""
    files = []
    for given in paths:
        path = os.path.normpath(os.path.join(base, os.path.expanduser(given)))
        pattern = os.path.join(glob.escape(path), "**", "*.jsonl") if os.path.isdir(path) else path
        found = [path] if os.path.isfile(path) else sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        if not found:
            raise DataError(f"found no file at {path}. Paths are relative to the configuration file.")
        files += [InputFile(name, os.path.getsize(name), "jsonl") for name in found]
    return files


def content_paths(file: InputFile) -> list[str]:
    """Every file whose bytes decide this one's records."""
    return [file.path]


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """The file in chunks of about `target` bytes, the same on every machine."""
    return jsonl.chunks(file, target)


def place(file: InputFile, number: int) -> str:
    """A record's place, for messages."""
    return f"{file.path}, line {number}"
