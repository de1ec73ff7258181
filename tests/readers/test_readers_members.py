"""Files of several members are read whole, or say what is wrong."""

import random

import pytest
import zstandard
from reader_support import COMPRESS, jsonl, read, saved, shard, table_text, tar

from oneshape.core.errors import DataError

PARTS = [[{"text": f"document {n}"} for n in range(start, start + 5)] for start in (0, 5, 10)]
ALL = [record for part in PARTS for record in part]
CHECKED = COMPRESS | {"zst": zstandard.ZstdCompressor(write_checksum=True).compress}


def members(suffix):
    return [CHECKED[suffix](jsonl(part).encode()) for part in PARTS]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("count", [1, 4, 512, 2**17])
def test_padding_is_passed_over(tmp_path, suffix, count):
    a, b, c = members(suffix)
    data = a + bytes(count) + CHECKED[suffix](b"") + b + c + bytes(count)
    assert read(saved(tmp_path / f"a.jsonl.{suffix}", data)) == ALL


@pytest.mark.parametrize("suffix", COMPRESS)
def test_no_flipped_bit_and_no_cut_within_a_member_loses_records(tmp_path, suffix):
    a, b, c = members(suffix)
    whole, path = a + b + c, tmp_path / f"a.jsonl.{suffix}"
    for at in range(len(whole)):
        try:
            found = read(saved(path, whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]))
        except DataError as error:
            assert path.name in str(error)
        else:
            assert found == ALL
        if at not in (len(a), len(a + b)):
            with pytest.raises(DataError, match=path.name):
                read(saved(path, whole[:at]))
    with pytest.raises(DataError, match="compression is broken"):
        read(saved(path, whole + jsonl(ALL).encode()))


@pytest.mark.parametrize("suffix", COMPRESS)
def test_members_larger_than_a_block(tmp_path, suffix):
    records = [{"text": "a" * 2**20}, {"text": random.Random(0).randbytes(2**17).hex()}]
    assert read(saved(tmp_path / f"a.jsonl.{suffix}", COMPRESS[suffix](jsonl(records).encode()) * 2)) == records * 2


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_member_that_became_zeros_is_an_error(tmp_path, suffix):
    parts = members(suffix)
    for lost in range(3):
        data = b"".join(bytes(len(part)) if number == lost else part for number, part in enumerate(parts))
        with pytest.raises(DataError, match=f"has {len(parts[lost])} zero bytes from" if lost else "begins neither"):
            read(saved(tmp_path / f"a.jsonl.{suffix}", data))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_zeros_within_text_cannot_be_skipped(tmp_path, name):
    data = (table_text(ALL * 99) if name == "a.csv" else jsonl(ALL * 99)).encode()
    with pytest.raises(DataError, match=f"^[^:]*{name}: found a run of zero bytes"):
        read(saved(tmp_path / name, data[:8192] + bytes(512) + data[8704:]), 999, document="line")


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_members_of_an_archive(tmp_path, suffix):
    pack = COMPRESS[suffix]
    parts = {"0.txt": pack(b"one"), "0.json": pack(b'{"n": 1}'), "0.jpg": pack(b"\xff")}
    parts |= {"1.txt": pack(b"two")[:-3], "2.txt": pack(b"a" * 10**5), "3.jsonl": pack(b"{}")}
    path = saved(tmp_path / "a.tar", tar((f"{name}.{suffix}", data) for name, data in parts.items()))
    good, cut, large, many = read(path, max_record_bytes=999)
    assert good == {"text": "one", "n": 1, "files": {"0.jpg": b"\xff"}}
    assert "compression is broken" in cut and "more than 999 bytes" in large and "Unpack the archive" in many


def test_the_members_of_a_sample_must_not_lie_apart(tmp_path):
    with pytest.raises(DataError, match="the members of the sample 0 lie apart"):
        read(saved(tmp_path / "a.tar", tar([("0.txt", b"a"), ("1.txt", b"b"), ("0.jpg", b"")])))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.xz"])
def test_archives_that_are_joined_padded_or_damaged(tmp_path, name):
    def records(data):
        return read(saved(tmp_path / name, COMPRESS["xz"](data) if name.endswith("xz") else data))

    whole = shard(ALL)
    assert records(b"".join(map(shard, PARTS)) + bytes(7)) == ALL
    for broken in (whole[:1024] + bytes(512) + whole[1536:], whole[:1030] + b"?" + whole[1031:], whole + b"more"):
        with pytest.raises(DataError, match="cannot be read as webdataset"):
            records(broken)
    assert records(whole.ljust(2**17, b"\0") * 2) == ALL * 2
    with pytest.raises(DataError, match="4,096 zero bytes from byte 4,096 on"):
        records(whole[:4096] + bytes(4096) + whole[8192:])
    with pytest.raises(DataError, match="zero bytes from byte 2,048 on"):
        records(whole[:2048].ljust(len(whole), b"\0"))
