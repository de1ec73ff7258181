"""The emulator keeps the service's rules, as the real gcsfs sees them."""

import socket

import gcs_emulator
import gcsfs
import pytest
from gcs_emulator import Request


@pytest.fixture
def fs(gcs):
    return gcsfs.GCSFileSystem(**gcs.options, use_listings_cache=False)


def test_it_refuses_to_start_where_there_is_another_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(gcs_emulator, "_is_up", lambda name: True)
    with pytest.raises(SystemExit, match=r"eth0.*make test-cloud"):
        gcs_emulator.Emulator()


def test_writes_honour_generations(gcs, fs):
    url = f"{gcs.new_bucket()}/a"
    fs.pipe_file(url, b"one", mode="create")
    first = fs.info(url)["generation"]
    with pytest.raises(FileExistsError):
        fs.pipe_file(url, b"two", mode="create")
    fs.pipe_file(url, b"three", if_generation_match=int(first))
    with pytest.raises(OSError, match="generation is not"):
        fs.pipe_file(url, b"four", if_generation_match=int(first))
    assert fs.cat_file(url) == b"three"


def test_a_name_takes_one_write_at_a_time_and_gcsfs_tries_six_times(gcs, fs):
    url, gcs.write_interval = f"{gcs.new_bucket()}/a", 1000
    fs.pipe_file(url, b"one")
    with pytest.raises(gcsfs.retry.HttpError, match=r"rate limit.*429"):
        fs.pipe_file(url, b"two")
    assert gcs.requests == [Request("write", url)] * 7 and gcs.get(url) == b"one"


def test_an_upload_in_parts_is_read_by_range(gcs, fs):
    url, data = f"{gcs.new_bucket()}/a b/c", bytes(range(256)) * 3000
    fs.pipe_file(url, data, chunksize=2**18, consistency="md5")
    assert gcs.counts() == {"write": 4}
    assert [fs.cat_file(url, 5, 9), fs.cat_file(url, -3), fs.cat_file(url)] == [data[5:9], data[-3:], data]
    assert gcs.sent == [4, 3, len(data)]


def test_a_listing_has_pages_of_a_thousand(gcs, fs):
    url = gcs.new_bucket()
    names = [f"{url[5:]}/in/{number:04d}" for number in range(2001)]
    for name in names:
        gcs.put(f"gs://{name}", b"")
    assert fs.find(url) == names and gcs.counts() == {"list": 3}
    assert fs.ls(url) == [f"{url[5:]}/in"]


@pytest.mark.parametrize("fault", [429, 503, "cut"])
def test_gcsfs_repeats_a_read_that_fails(gcs, fs, fault):
    gcs.put(url := f"{gcs.new_bucket()}/a", b"data")
    gcs.fault = lambda request: fault if len(gcs.requests) == 1 else None
    assert fs.cat_file(url) == b"data" and gcs.counts() == {"read": 2}
