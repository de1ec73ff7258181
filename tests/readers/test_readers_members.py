"""Files of several members are read whole, or say what is wrong."""

import random

import pytest
import zstandard
from reader_support import COMPRESS, jsonl, read, saved, shard

from oneshape.core.errors import DataError

PARTS = [[{"text": f"document {n}"} for n in range(start, start + 5)] for start in (0, 5, 10)]
ALL = [record for part in PARTS for record in part]
CHECKED = COMPRESS | {"zst": zstandard.ZstdCompressor(write_checksum=True).compress}


def members(suffix):
    return [CHECKED[suffix](jsonl(part).encode()) for part in PARTS]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("count", [1, 4, 512, 2**17])
def test_padding_is_passed_over(tmp_path, caplog, suffix, count):
    a, b, c = members(suffix)
    data = a + bytes(count) + CHECKED[suffix](b"") + b + c + bytes(count)
    assert read(saved(tmp_path / f"a.jsonl.{suffix}", data)) == ALL
    assert not caplog.messages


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
def test_a_member_that_became_zeros_is_named(tmp_path, caplog, suffix):
    a, b, c = members(suffix)
    assert read(saved(tmp_path / f"a.jsonl.{suffix}", a + bytes(len(b)) + c)) == PARTS[0] + PARTS[2]
    assert f"has {len(b)} zero bytes from byte {len(a)} on" in caplog.text


@pytest.mark.parametrize("name", ["a.tar", "a.tar.xz"])
def test_archives_that_are_joined_padded_or_damaged(tmp_path, caplog, name):
    def records(data):
        return read(saved(tmp_path / name, COMPRESS["xz"](data) if name.endswith("xz") else data))

    whole = shard(ALL)
    assert records(b"".join(map(shard, PARTS)) + bytes(7)) == ALL
    assert not caplog.messages
    for broken in (whole[:1024] + bytes(512) + whole[1536:], whole[:1030] + b"?" + whole[1031:], whole + b"more"):
        with pytest.raises(DataError, match="cannot be read as webdataset"):
            records(broken)
    assert records(whole[:4096] + bytes(4096) + whole[8192:]) == ALL[:4] + ALL[8:]
    assert "4,096 zero bytes from byte 4,096 on" in caplog.text
    assert records(whole[:2048].ljust(len(whole), b"\0")) == ALL[:2]
    assert "zero bytes from byte 2,048 on" in caplog.text
