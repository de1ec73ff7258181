"""A file as one stream of bytes, whatever its compression; and as UTF-8, whatever its encoding."""

import codecs
import io
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers.chunk import InputFile, damaged
from oneshape.readers.compression import COMPRESSED_SUFFIXES, compression, decompressed, is_cut_beginning
from oneshape.readers.encoding import control_count, encoding_of

_HEAD, _BLOCK = 2**16, 2**18
_WIDE_TEXT = re.compile(rb"(?:[^\0][\0-\x06\x0e]){8}|(?:[^\0].\0\0){4}", re.DOTALL)
_NOT_TEXT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"PAR1\x15": "Parquet. Set format: parquet",
}


def head(file: InputFile, options: ReadOptions) -> bytes:
    """The first bytes as they are stored."""
    return storage.read_head(file.path, options.storage_options, file.size, _HEAD)


def plain_start(file: InputFile, options: ReadOptions) -> int | None:
    """Where the text begins if it is stored just as `open_text` gives it, so that any range can be read on its own."""
    first = head(file, options)
    if compression(first):
        return None
    _require_unpacked(file, first, options)
    encoding, start = _encoding(file, first, options)
    return start if encoding == "utf-8" and not _ends_lines_with_cr(file, first) else None


@contextmanager
def open_bytes(file: InputFile, options: ReadOptions) -> Iterator[BinaryIO]:
    """The file, decompressed. Reading it raises DataError where it is cut short or fails its checksum."""
    with storage.open_file(file.path, options.storage_options, file.size) as stored:
        kind = compression(first := stored.read(2**10))
        stored.seek(0)
        if kind is None:
            _require_unpacked(file, first, options)
            yield stored
        else:
            with io.BufferedReader(_Joined(decompressed(file, stored, kind)), _BLOCK) as stream:
                yield stream


@contextmanager
def open_text(file: InputFile, options: ReadOptions) -> Iterator[BinaryIO]:
    """The file as UTF-8 with no byte-order mark and an LF in each line end. Bytes that are no text stay invalid."""
    with open_bytes(file, options) as stream, io.BufferedReader(_Joined(_as_utf8(file, stream, options))) as text:
        yield text


def recoded(data: bytes, options: ReadOptions) -> bytes:
    """The whole of a small text, such as a member of an archive, as UTF-8."""
    encoding, start = encoding_of(data, options.encoding)
    try:
        return data[start:] if encoding == "utf-8" else data[start:].decode(encoding).encode()
    except UnicodeError as error:
        raise DataError(f"it is not {encoding} throughout ({error}). Save it as UTF-8.") from None


def decode_text(raw: bytes) -> str:
    """UTF-8 as a string."""
    if b"\0" in raw and (found := _WIDE_TEXT.search(raw)):
        raise DataError(
            f"found {bytes(found[0])!r}, which looks like UTF-16 or UTF-32, expected UTF-8. Save the whole file in one "
            "encoding, and name that, as in `encoding: utf-16-le`."
        )
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        before = raw[max(0, error.start - 20) : error.start].decode(errors="ignore")
        raise DataError(
            f"found the byte 0x{raw[error.start]:02x} after {before!r}, expected UTF-8. "
            "Name the file's encoding, as in `encoding: cp1252`."
        ) from None


def _require_unpacked(file: InputFile, first: bytes, options: ReadOptions) -> None:
    """A file that is named as compressed and does not begin so was either unpacked, or lost its first bytes."""
    if str(file).lower().endswith(COMPRESSED_SUFFIXES) and file.format != "webdataset":
        first = first[: 2**10]
        wide = encoding_of(first, options.encoding)[0].startswith(("utf-16", "utf-32"))
        binary = 32 * control_count(first) > len(first) and not wide
        if binary or is_cut_beginning(first):
            raise damaged(file, "it begins neither as a compressed file nor as text")


def _encoding(file: InputFile, first: bytes, options: ReadOptions) -> tuple[str, int]:
    """The encoding, and the bytes of its mark."""
    for start, finding in _NOT_TEXT.items():
        if first.startswith(start):
            raise DataError(f"{file} is {finding}.")
    return encoding_of(first, options.encoding)


def _ends_lines_with_cr(file: InputFile, first: bytes) -> bool:
    """Excel for the Mac ends rows with CR, yet may break lines within a cell with LF."""
    if file.format in ("csv", "tsv"):
        return re.match(rb"[^\r\n]*+\r++[^\n]", first) is not None
    return b"\r" in first[:-1] and b"\n" not in first


def _as_utf8(file: InputFile, stream: BinaryIO, options: ReadOptions) -> Generator[bytes, None, None]:
    first = stream.read(_HEAD)
    encoding, start = _encoding(file, first, options)
    # What cannot be decoded becomes a lone surrogate, which is invalid UTF-8 and so fails just its own record.
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)(errors)
    block, cr_only, after_cr = first[start:], None, False
    while block:
        following = stream.read(_BLOCK)
        if decoder:
            try:
                block = decoder.decode(block, final=not following).encode(errors="surrogatepass")
            except UnicodeError as error:
                raise damaged(file, f"it is not {encoding} throughout ({error})") from None
        cr_only = _ends_lines_with_cr(file, block) if cr_only is None else cr_only
        if cr_only:
            block, after_cr = block.removeprefix(b"\n") if after_cr else block, block.endswith(b"\r")
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield block
        block = following


class _Joined(io.RawIOBase):
    """Blocks of bytes as a file."""

    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (block := next(self._blocks, None)) is None:
                return 0
            self._rest = memoryview(block)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._blocks.close()
        super().close()
