"""JSON Lines."""

from collections.abc import Iterator
from typing import Any

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.readers import lines
from oneshape.readers.chunk import FileChunk, InputFile
from oneshape.readers.json_value import decode_object


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[FileChunk]:
    """Whole lines of about `target` bytes."""
    return lines.chunks(file, options, target, _decode)


def _decode(line: bytes) -> dict[str, Any]:
    try:
        return decode_object(line)
    except DataError as error:
        if line.lstrip().startswith(b"[") or line.strip() == b"{":
            raise DataError(f"{error} If the file does not have one record a line, set format: json.") from None
        raise
