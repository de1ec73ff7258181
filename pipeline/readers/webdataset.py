"""WebDataset's tar shards. Neighbouring members whose names agree up to the first dot are one record.

007.json  007.txt  007.jpg   ->   {**fields of 007.json, "text": ..., "files": {"007.jpg": b"..."}, "__key__": "007"}
"""

import io
import itertools
import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError, located
from oneshape.fs import storage
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, attempt, damaged, too_large
from oneshape.readers.names import format_of
from oneshape.readers.text import decode_document
from oneshape.readers.values import decode_object

_END_MARK, _REMEMBERED = 2 * tarfile.BLOCKSIZE, 2**16


class _Member(NamedTuple):
    """`data` is None where the chunk's reader can seek to `offset`."""

    name: str
    offset: int
    size: int
    data: bytes | None


class _CheckedInfo(tarfile.TarInfo):
    """tarfile takes a broken header for the end of the archive."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        # Zeros that fill less than a block are padding, not a header that was cut short.
        return super().frombuf(buf if len(buf) == tarfile.BLOCKSIZE or any(buf) else b"", encoding, errors)

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Runs of samples, which carry their bytes if walking the headers has to read those anyway."""
    carry = storage.is_url(file.path) or streams.compression(streams.head(file, options)) is not None
    step, size = min(target, MAX_CARRIED) if carry else target, 0
    samples: list[list[_Member]] = []
    seen: dict[str, set[str]] = {}
    with streams.open_bytes(file, options) as stream:
        members = _members(file, stream, carry, options.max_record_bytes)
        for key, group in itertools.groupby(members, lambda member: _split(member.name)[0]):
            samples.append(list(group))
            # Joined archives may use a key again, but not for other kinds of members.
            kinds = {_split(member.name)[1] for member in samples[-1]}
            if kinds.isdisjoint(seen.get(key, kinds)):
                raise DataError(f"{file}: the members of the sample {key} lie apart. Pack it with tar's --sort=name.")
            if len(seen) < _REMEMBERED:
                seen[key] = kinds
            size += sum(member.size + tarfile.BLOCKSIZE for member in samples[-1])
            if size >= step:
                yield Chunk(file, size, partial(_read, file, options, samples, carry))
                samples, size = [], 0
    if samples:
        yield Chunk(file, size, partial(_read, file, options, samples, carry))


def _members(file: InputFile, stream: BinaryIO, carry: bool, limit: int) -> Iterator[_Member]:
    try:
        # Reading on past the end mark takes in archives that were joined with `cat`, and reaches gzip's checksum.
        mode: Any = "r|" if carry else "r:"
        with tarfile.open(fileobj=stream, mode=mode, ignore_zeros=True, tarinfo=_CheckedInfo) as archive:
            begin, end, key, held = 0, 0, None, 0
            while (info := archive.next()) is not None:
                if info.offset > end and not archive.pax_headers:
                    if not _is_padding(end - begin, info.offset - begin):
                        raise streams.zeroed(file, end, info.offset)
                    begin = info.offset
                end, name = archive.offset, posixpath.normpath(info.name)
                archive.members.clear()  # type: ignore[attr-defined]
                if info.isdir() or posixpath.basename(name).startswith("."):
                    continue
                if not info.isreg() or info.issparse():
                    raise DataError(f"{file}: {name} is a link or a special file. Pack it with tar's --dereference.")
                key, held = _split(name)[0], info.size + (held if _split(name)[0] == key else 0)
                content = archive.extractfile(info) if carry and held <= limit else None
                yield _Member(name, info.offset_data, info.size, content.read() if content else None)
            if archive.offset == end:
                raise damaged(file, "it lacks the mark that ends an archive")
            if archive.offset > end + _END_MARK + tarfile.RECORDSIZE and not _is_padding(
                end - begin, archive.offset - begin
            ):
                raise streams.zeroed(file, end, archive.offset)
    except tarfile.TarError as error:
        raise damaged(file, error) from None


def _is_padding(members: int, whole: int) -> bool:
    """Whether tar, with its usual block or a larger one, pads members of so many bytes to an archive of so many."""
    blocks = (tarfile.RECORDSIZE, *(2**power for power in range(15, 25)))
    return any(whole == -(-(members + _END_MARK) // block) * block for block in blocks)


def _read(file: InputFile, options: ReadOptions, samples: list[list[_Member]], carried: bool) -> Iterator[Record]:
    with ExitStack() as stack:
        stream = None if carried else stack.enter_context(storage.open_file(file.path, options.storage_options))
        for number, members in enumerate(samples, 1):
            if sum(member.size for member in members) > options.max_record_bytes:
                yield Record(number, too_large(options.max_record_bytes))
            else:
                contents = [(member.name, _content(member, stream)) for member in members]
                yield attempt(number, _decode, contents, options)


def _content(member: _Member, stream: BinaryIO | None) -> bytes:
    if stream is None:
        return member.data or b""
    stream.seek(member.offset)
    return stream.read(member.size)


def _decode(members: list[tuple[str, bytes]], options: ReadOptions) -> dict[str, Any]:
    members = list(_unpacked(members, options.max_record_bytes))
    if len(dict(members)) < len(members):
        raise DataError(f"found a member twice among {[name for name, _ in members]}. Keep one.")
    fields: dict[str, Any] = {}
    own: dict[str, Any] = {"__key__": _split(members[0][0])[0]}
    for name, data in members:
        suffix = _split(name)[1]
        with located(name):
            if suffix == "json":
                fields = decode_object(streams.recoded(data, options), 1)
            elif suffix == "txt" or suffix.endswith(".txt"):
                document = decode_document(streams.recoded(data, options))
                own["text" if suffix == "txt" else suffix] = document["text"] if document else ""
            elif len(members) == 1 and format_of(name) in ("jsonl", "csv", "tsv", "parquet", "arrow"):
                raise DataError("found a file of many records, expected one sample's member. Unpack the archive.")
            else:
                own.setdefault("files", {})[name] = data
    # A field of the JSON that a member displaces can still be named in `columns`.
    return {f"json.{name}" if name in own else name: value for name, value in fields.items()} | own


def _unpacked(members: list[tuple[str, bytes]], limit: int) -> Iterator[tuple[str, bytes]]:
    """The members, with `007.txt` in place of `007.txt.gz`."""
    left = limit
    for name, data in members:
        if streams.is_named_compressed(member := InputFile(name, len(data), "a member")):
            if (kind := streams.compression(data)) is None:
                raise DataError(f"{name} is not compressed as its name says. Pack it again.")
            name, data = (
                posixpath.splitext(name)[0],
                streams.decompressed(member, io.BytesIO(data), kind).read(left + 1),
            )
        if (left := left - len(data)) < 0:
            raise too_large(limit)
        yield name, data


def _split(name: str) -> tuple[str, str]:
    """The sample's key, and the member's suffix."""
    folder, base = posixpath.split(name)
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix.lower()
