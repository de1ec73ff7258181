"""JSON Lines."""

from collections.abc import Iterator
from typing import Any

from oneshape.collators.errors import DataError
from oneshape.config.reading import ReadOptions
from oneshape.readers import lines
from oneshape.readers.chunk import InputFile, Part
from oneshape.readers.json_value import decode_object


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Part]:
    """Whole lines of about `target` bytes."""
    return lines.chunks(file, options, target, _decode)


def _decode(line: bytes) -> dict[str, Any]:
    try:
        return decode_object(line)
    except DataError as error:
        if line.lstrip().startswith(b"[") or line.strip() == b"{":
            raise DataError(f"{error} If the file does not have one record a line, set format: json.") from None
        raise
