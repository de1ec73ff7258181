"""gzip, zstd, bzip2 and xz, member by member.

The libraries' own file readers lose data in silence: bz2 and lzma take a damaged member after the first for the end
of the file, and zstandard takes a file that is cut short for a whole one.
"""

import bz2
import logging
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

from oneshape.readers.chunk import InputFile, damaged

logger = logging.getLogger("oneshape")

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".tgz")
_BEGINNINGS = {
    # pzstd begins with a frame that is to be skipped.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh.(1AY&SY|\x17rE8P\x90)", re.DOTALL),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_BLOCK, _SECTOR, _SMALLEST_MEMBER = 2**18, 512, 20


def compression(head: bytes) -> str | None:
    """The compression that a file's first bytes show. Its name may lie: browsers unpack `.gz` and keep the name."""
    return next((kind for kind, beginning in _BEGINNINGS.items() if beginning.match(head)), None)


def is_cut_beginning(data: bytes) -> bool:
    """Whether a compressed file may have been cut down to these bytes, or to none."""
    return any(whole.startswith(data) for whole in (b"\x28\xb5\x2f", b"\x1f", b"BZh91AY&S", b"\xfd7zXZ"))


def decompressed(file: InputFile, stored: BinaryIO, kind: str) -> Generator[bytes, None, None]:
    """The contents of all members. Zeros may pad a member; anything else after it must be another member."""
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


def warn_of_zeros(file: InputFile, start: int, end: int) -> None:
    """For zeros where members could have been."""
    logger.warning(
        "%s has %s zero bytes from byte %s on, where a member could be. They are read as padding. If they are "
        "damage, records are missing: copy the file again.",
        file,
        f"{end - start:,}",
        f"{start:,}",
    )


def _check_padding(file: InputFile, start: int, end: int) -> None:
    if end - start >= _SMALLEST_MEMBER and end % _SECTOR and (end - start) % _SECTOR:
        warn_of_zeros(file, start, end)


def _library(kind: str) -> tuple[Any, type[Exception]]:
    """What makes the decompressor of one member, and what that raises."""
    if kind == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj, zstandard.ZstdError
    if kind == "gzip":
        return lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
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
        data = member.unconsumed_tail if kind == "gzip" else b""
