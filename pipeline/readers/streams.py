"""A file as one stream of bytes, whatever its compression; and as UTF-8, whatever its encoding."""

import bz2
import codecs
import functools
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from oneshape.collators.errors import DataError
from oneshape.config.reading import ReadOptions
from oneshape.readers import storage
from oneshape.readers.chunk import InputFile, damaged

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".tgz")
_HEAD, _BLOCK = 2**16, 2**18
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"PAR1\x15": "Parquet. Set format: parquet",
}


def compression(head: bytes) -> str | None:
    """The compression that a file's first bytes show. Its name may lie: browsers unpack `.gz` and keep the name."""
    # pzstd begins with a frame that is to be skipped.
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return "zstd"
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    return "xz" if head.startswith(b"\xfd7zXZ\x00") else None


def head(file: InputFile, options: ReadOptions) -> bytes:
    """The first bytes as they are stored."""
    return storage.read_head(file.path, options.storage_options, file.size, _HEAD)


def plain_start(file: InputFile, options: ReadOptions) -> int | None:
    """Where the text begins if it is stored just as `open_text` gives it, so that any range can be read on its own."""
    first = head(file, options)
    encoding, start = _encoding(file, first, options)
    plain = compression(first) is None and encoding == "utf-8" and not _ends_lines_with_cr(file, first)
    return start if plain else None


@contextmanager
def open_bytes(file: InputFile, options: ReadOptions) -> Iterator[BinaryIO]:
    """The file, decompressed. Reading it raises DataError where it is cut short or fails its checksum."""
    with storage.open_file(file.path, options.storage_options, file.size) as stored:
        kind = compression(stored.read(10))
        stored.seek(0)
        if kind is None:
            yield stored
        else:
            with io.BufferedReader(_Joined(_decompressed(file, stored, kind)), _BLOCK) as stream:
                yield stream


@contextmanager
def open_text(file: InputFile, options: ReadOptions) -> Iterator[BinaryIO]:
    """The file as UTF-8 with no byte-order mark and an LF in each line end. Bytes that are no text stay invalid."""
    with open_bytes(file, options) as stream, io.BufferedReader(_Joined(_as_utf8(file, stream, options))) as text:
        yield text


def decode_text(raw: bytes) -> str:
    """UTF-8 as a string."""
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        before = raw[max(0, error.start - 20) : error.start].decode(errors="ignore")
        raise DataError(
            f"found the byte 0x{raw[error.start]:02x} after {before!r}, expected UTF-8. "
            "Name the file's encoding, as in `encoding: cp1252`."
        ) from None


def _decompressed(file: InputFile, stored: BinaryIO, kind: str) -> Generator[bytes, None, None]:
    if kind == "zstd":
        yield from _unzstd(file, stored)
        return
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    try:
        with openers[kind](stored) as stream:
            yield from iter(functools.partial(stream.read, _HEAD), b"")
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise damaged(file, f"its {kind} compression is broken ({error})") from None


def _unzstd(file: InputFile, stored: BinaryIO) -> Iterator[bytes]:
    """zstandard's own reader takes a file that is cut short for a whole one, so the frames are followed here."""
    import zstandard

    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    try:
        # Input is fed in small pieces, since nothing else bounds the output.
        while data := stored.read(2**12):
            while data:
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except zstandard.ZstdError as error:
        raise damaged(file, f"its zstd compression is broken ({error})") from None
    if frame is not None:
        raise damaged(file, "its zstd compression ends too early")


def _encoding(file: InputFile, first: bytes, options: ReadOptions) -> tuple[str, int]:
    """The encoding, and the bytes of its mark."""
    for start, finding in _NOT_TEXT.items():
        if first.startswith(start):
            raise DataError(f"{file} is {finding}.")
    for mark, encoding in _MARKS.items():
        if first.startswith(mark):
            return encoding, len(mark)
    if options.encoding:
        return codecs.lookup(options.encoding).name, 0
    # Without a mark, UTF-16 shows in the zero byte beside each ASCII character.
    even, odd = first[0:64:2], first[1:64:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding, 0
    return "utf-8", 0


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
