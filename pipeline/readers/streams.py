"""A file as one stream of bytes, whatever its compression; and as UTF-8, whatever its encoding.

Compressed files are read member by member, because the libraries' own file readers lose data in silence: bz2 and lzma
take a damaged member after the first for the end of the file, and zstandard takes a file that is cut for a whole one.
"""

import bz2
import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError, located
from oneshape.fs import storage
from oneshape.readers.chunk import InputFile, LostRecordsError, damaged

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".tgz", ".zlib", ".zz")
_BEGINNINGS = {
    # pzstd begins with a frame that is to be skipped.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh.(1AY&SY|\x17rE8P\x90)", re.DOTALL),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_HEAD, _BLOCK, _SECTOR, _SMALLEST_MEMBER = 2**16, 2**18, 512, 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}
# Without the bytes that text does hold: white space, the escape of colours, and DOS's end mark.
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
_WIDE_TEXT = re.compile(rb"(?:[^\0][\0-\x06\x0e]){8}|(?:[^\0].\0\0){4}", re.DOTALL)
_ONE_WIDE_WORD = re.compile(rb"(?:[^\n \x80-\xff]{2})++")
_NOT_TEXT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"PAR1\x15": "Parquet. Set format: parquet",
    b"\x93NUMPY": "a NumPy array. Set format: npy",
}


def compression(head: bytes) -> str | None:
    """The compression that a file's first bytes show. Its name may lie: browsers unpack `.gz` and keep the name."""
    return next((kind for kind, beginning in _BEGINNINGS.items() if beginning.match(head)), None)


def is_named_compressed(file: InputFile) -> bool:
    """Whether its name says that it is compressed."""
    return re.sub(r"-\d+-of-\d+$", "", str(file).lower()).endswith(COMPRESSED_SUFFIXES)


def decompressed(file: InputFile, stored: BinaryIO, kind: str) -> BinaryIO:
    """The contents of all members. Reading raises DataError where they are cut short or fail their checksum."""
    return io.BufferedReader(_Joined(_blocks(file, stored, kind)), _BLOCK)


def head(file: InputFile, options: ReadOptions) -> bytes:
    """The first bytes as they are stored."""
    return storage.read_head(file.path, options.storage_options, file.size, _HEAD)


def plain_start(file: InputFile, options: ReadOptions) -> int | None:
    """Where the text begins if it is stored just as `open_text` gives it, so that any range can be read on its own."""
    if _packing(file, first := head(file, options), options):
        return None
    encoding, start, cr_only = _text_form(file, first, options)
    return start if encoding == "utf-8" and not cr_only else None


@contextmanager
def open_bytes(file: InputFile, options: ReadOptions) -> Iterator[Any]:
    """The file, decompressed and buffered."""
    with storage.open_file(file.path, options.storage_options, file.size) as stored:
        kind = _packing(file, stored.read(_HEAD), options)
        stored.seek(0)
        yield decompressed(file, stored, kind) if kind else stored


@contextmanager
def open_text(file: InputFile, options: ReadOptions) -> Iterator[BinaryIO]:
    """The file as UTF-8 with no byte-order mark and an LF in each line end. Bytes that are no text stay invalid."""
    with open_bytes(file, options) as stream:
        encoding, start, cr_only = _text_form(file, stream.peek(_HEAD)[:_HEAD], options)
        stream.read(start)
        if encoding == "utf-8" and not cr_only:
            yield stream
            return
        # What cannot be decoded becomes a lone surrogate, which is invalid UTF-8 and so fails just its own record.
        errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with io.TextIOWrapper(stream, encoding, errors, newline=None if cr_only else "") as text:
            blocks = iter(lambda: text.read(_BLOCK).encode(errors="surrogatepass"), b"")
            try:
                yield io.BufferedReader(_Joined(blocks))
            except UnicodeError as error:
                raise DataError(f"{file}: {_not_throughout(encoding, error)}") from None


def recoded(data: bytes, options: ReadOptions) -> bytes:
    """The whole of a small text, such as a member of an archive, as UTF-8."""
    encoding, start = _encoding(data, options.encoding)
    try:
        return data[start:] if encoding == "utf-8" else data[start:].decode(encoding).encode()
    except UnicodeError as error:
        raise _not_throughout(encoding, error) from None


def decode_text(raw: bytes) -> str:
    """UTF-8 as a string."""
    if b"\0" in raw and bytes(16) in raw:
        before = raw[: raw.index(bytes(16))][-40:].decode(errors="ignore")
        raise LostRecordsError(f"found a run of zero bytes after {before!r}, where text was lost. Copy the file again.")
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


def zeroed(file: InputFile, start: int, end: int) -> DataError:
    """The error for zeros where members could have been."""
    return DataError(
        f"{file} has {end - start:,} zero bytes from byte {start:,} on, which no block size explains, so they may have "
        "overwritten records. Copy it again. If it was joined from padded parts, name those parts in `path`."
    )


def _encoding(first: bytes, named: str | None) -> tuple[str, int]:
    """The encoding of text that begins so, and the bytes of its byte-order mark."""
    if mark := next(filter(first.startswith, _MARKS), None):
        return _MARKS[mark], len(mark)
    encoding, sample = codecs.lookup(named or "utf-8").name, first[: 2**12]
    if encoding in ("utf-16", "utf-32"):
        raise DataError(f"found no byte-order mark. Give the order too, as in `encoding: {encoding}-le`.")
    # UTF-16 and UTF-32 of many scripts are valid UTF-8, but full of control characters.
    controls = len(_CONTROL.findall(sample))
    one_word = _ONE_WIDE_WORD.fullmatch(sample) and (controls or 2 * sample.count(b"\t") >= len(sample))
    if named is None and (one_word or max(64 * sample.count(0), 4 * controls) > len(sample)):
        raise DataError(
            f"found control characters in {sample[:24]!r}, expected UTF-8 text or a byte-order mark. Name the "
            "encoding, as in `encoding: utf-16-le`, or set `encoding: utf-8` if they are meant."
        )
    return encoding, 0


def _not_throughout(encoding: str, error: UnicodeError) -> DataError:
    return DataError(f"it is not {encoding} throughout ({error}). Check `encoding`, or save it as UTF-8.")


def _text_form(file: InputFile, first: bytes, options: ReadOptions) -> tuple[str, int, bool]:
    """The encoding, the bytes of its mark, and whether CR alone ends the lines."""
    for beginning, finding in _NOT_TEXT.items():
        if first.startswith(beginning):
            raise DataError(f"{file} is {finding}.")
    with located(str(file)):
        encoding, start = _encoding(first, options.encoding)
    text = first[start:].decode(encoding, "replace")
    if file.format in ("csv", "tsv"):
        # Excel for the Mac ends rows with CR, yet may break lines within a cell with LF.
        return encoding, start, re.match(r"[^\r\n]*+\r++[^\n]", text) is not None
    return encoding, start, "\r" in text[:-1] and "\n" not in text


def _packing(file: InputFile, first: bytes, options: ReadOptions) -> str | None:
    """Its compression. A file that has one only in its name was either unpacked, or lost its first bytes."""
    kind, sample = compression(first), first[: 2**10]
    if kind is None and is_named_compressed(file) and file.format not in ("webdataset", "npy"):
        wide = first.startswith(tuple(_MARKS)) or re.match(r"(?i)utf.?(16|32)", options.encoding or "")
        # No compression needs more than ten bytes to be known by.
        if len(sample) < 10 or (32 * len(_CONTROL.findall(sample)) > len(sample) and not wide):
            raise damaged(file, "it begins neither as a compressed file nor as text")
    return kind


def _blocks(file: InputFile, stored: BinaryIO, kind: str) -> Iterator[bytes]:
    """Zeros may pad a member; anything else after it must be another member."""
    new, errors = _library(kind)
    # zstd is fed in small pieces, since nothing else bounds its output.
    step = 2**12 if kind == "zstd" else 2**16
    member, start = None, 0
    while data := stored.read(step):
        while data := data if member else data.lstrip(b"\0"):
            if member is None:
                end, start = start, stored.tell() - len(data)
                _check_padding(file, end, start)
                member = new()
            try:
                yield from _fed(member, kind, data)
            except errors as error:
                raise damaged(file, f"its {kind} compression is broken after byte {start:,} ({error})") from None
            data = member.unused_data if member.eof else b""
            if member.eof:
                member, start = None, stored.tell() - len(data)
    if member is not None:
        raise damaged(file, f"its {kind} compression is broken (it ends too early)")
    _check_padding(file, start, stored.tell())


def _check_padding(file: InputFile, start: int, end: int) -> None:
    if end - start >= _SMALLEST_MEMBER and end % _SECTOR and (end - start) % _SECTOR:
        raise zeroed(file, start, end)


def _library(kind: str) -> tuple[Any, type[Exception]]:
    """What makes the decompressor of one member, and what that raises."""
    if kind == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj, zstandard.ZstdError
    if kind in ("gzip", "zlib"):
        return lambda: zlib.decompressobj(16 * (kind == "gzip") + zlib.MAX_WBITS), zlib.error
    if kind == "xz":
        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError
    return bz2.BZ2Decompressor, OSError


def _fed(member: Any, kind: str, data: bytes) -> Iterator[bytes]:
    """All that a member gives for more of its bytes, a block at a time."""
    if kind == "zstd":
        yield member.decompress(data)
        return
    while not member.eof and (block := member.decompress(data, _BLOCK)):
        yield block
        data = member.unconsumed_tail if kind in ("gzip", "zlib") else b""


class _Joined(io.RawIOBase):
    """Blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (rest := self._rest or memoryview(next(self._blocks, b""))):
            count = min(len(buffer) - filled, len(rest))
            buffer[filled : filled + count], self._rest = rest[:count], rest[count:]
            filled += count
        return filled
