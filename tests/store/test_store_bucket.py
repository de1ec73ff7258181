"""Inputs and stores in an object store."""

import json
import pickle
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import store_s3
import yaml
from reader_support import megatron
from store_support import (
    blob,
    blob_store,
    configuration,
    documents,
    files_in,
    jsonl,
    load,
    payloads_of,
    small_shards,  # noqa: F401
    store_of,
    trained_on,
)

from oneshape import Pipeline, cli
from oneshape.core.errors import StoreError
from oneshape.fs import bucket, lease, storage
from oneshape.fs.bucket import folder_at
from oneshape.store import array_file, copies
from oneshape.store.copies import recent
from oneshape.store.remote_array import open_array


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in store_s3.ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setattr(storage, "RETRY_WAITS", (0.01, 0.01, 0.01))
        patch.setattr(lease, "PAUSE", 0.02)
        with store_s3.running() as proxy:
            yield proxy


@pytest.fixture
def s3(server):
    server.reset()
    recent.clear()
    return server


@pytest.fixture(scope="module")
def corpus(server, tmp_path_factory):
    """Two million tokens in an object store and on disk, and a way to open either."""
    folder, url = tmp_path_factory.mktemp("corpus"), server.new_bucket()
    (folder / "data.jsonl").write_text(jsonl({"text": str(ids)} for ids in documents(4000, longest=160)))
    keys = {"tokenizer": "bytes", "collator": {"length": 1024}, "batch_size": 32, "storage_options": server.options}

    def open_in(cache):
        # These tests are of small reads. tests/cloud has those of the disk cache.
        return load(folder / "data.jsonl", cache, disk_cache_gb=0, **keys)

    return open_in(folder), open_in(url), folder


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for key in batch:
        np.testing.assert_array_equal(batch[key], expected[key])


def assert_same_files(s3, url, local):
    expected = files_in(local)
    listed = re.findall(r"<Key>(stores/.*?)</Key>", s3.get(url).decode())
    assert {name: s3.get(f"{url}/{name}") for name in listed} == expected


def test_a_store_in_a_bucket_is_the_local_one_byte_for_byte(s3, corpus):
    local, remote, folder = corpus
    assert_same_files(s3, store_of(remote).folder.path.partition("/stores")[0], folder)
    assert remote.position(3) == local.position(3)
    assert_same(pickle.loads(pickle.dumps(remote.shard(1, 8)))[-1], local.shard(1, 8)[-1])
    assert store_s3.SECRET not in repr(store_of(remote).folder)
    store_of(remote).verify()


def test_a_host_fetches_its_own_rows_and_no_more(s3, corpus):
    local, remote, _ = corpus
    remote.select([0])[0]
    recent.clear()
    s3.reset()
    assert_same(batch := remote.shard(3, 8)[7], local.shard(3, 8)[7])
    # An example has a block in the plan, and up to two of ends and of tokens; and each file a page of checksums.
    examples, files = batch["segment_ids"].max(axis=1).sum(), len({request.path for request in s3.requests})
    assert 2 * np.count_nonzero(batch["segment_ids"]) < sum(s3.sent) <= (5 * examples + files) * 4096 < 300_000
    assert all(request.range for request in s3.requests if request.method == "GET")
    s3.reset()
    remote.shard(3, 8)[7]
    assert not s3.requests


def expect_together(s3, suffix, count):
    """Holds back ranges of such files until `count` are asked for at once. Returns the event that they were."""
    waiting, met = [], threading.Event()

    def hold(request):
        if request.range and request.path.endswith(suffix):
            waiting.append(request)
            if len(waiting) >= count:
                met.set()
            if not met.wait(20):
                waiting.clear()
                return 403

    s3.fault = hold
    return met


def test_the_tokens_of_a_batch_are_fetched_side_by_side(s3, corpus):
    local, remote, _ = corpus
    met = expect_together(s3, "column.input_ids.npy", 12)
    assert_same(remote.shard(0, 4)[2], local.shard(0, 4)[2])
    assert met.is_set()


def test_the_cache_is_bounded(s3, corpus, monkeypatch):
    local, remote, _ = corpus
    monkeypatch.setattr(copies, "RECENT", 20_000)
    recent.clear()
    assert_same(remote.shard(0, 8)[1], local.shard(0, 8)[1])
    assert sum(s3.sent) > 20_000 >= sum(map(len, recent._values.values())) > 0


@pytest.mark.parametrize("fault", [502, "cut", "flip"])
def test_a_read_that_fails_once_is_repeated(s3, corpus, fault):
    local, remote, _ = corpus
    s3.fault = lambda request: fault if request.range and s3.requests.count(request) == 1 else None
    assert_same(remote.select([5])[4], local.select([5])[4])
    assert len(s3.requests) > len(set(s3.requests))


def test_a_lasting_failure_names_the_file_but_no_option(s3, corpus):
    _, remote, _ = corpus
    s3.fault = lambda request: 502
    with pytest.raises(StoreError, match=r"cannot read s3://\S+\.npy: .*storage_options") as caught:
        remote.select([0])[0]
    assert store_s3.SECRET not in str(caught.value)
    wrong = s3.options | {"client_kwargs": {"endpoint_url": f"{store_s3.SECRET} is no address", "region_name": "x"}}
    with pytest.raises(ValueError, match=r"s3://bucket.*Invalid endpoint") as caught:
        folder_at("s3://bucket", "", wrong).read("manifest.json")
    assert store_s3.SECRET not in str(caught.value)


def test_ranges_across_blocks_pages_and_files_of_different_widths(s3):
    folder, random = folder_at(s3.new_bucket(), "", s3.options), np.random.default_rng(0)
    arrays = [random.integers(0, 2**16, 5000), random.integers(-(2**40), 2**40, 300_000), np.array([-1, 70_000])]
    infos = [array_file.write_array(folder, f"{n}.npy", array) for n, array in enumerate(arrays)]
    # The first block ends at element 1,984 of the first file, and the first page of checksums at 262,128 of the second.
    wanted = [(0, 1983, 2), (0, 1984, 1), (1, 262_000, 900), (2, 0, 2), (0, 7, 0), (1, 299_999, 1), (0, 0, 5000)]
    found = open_array(folder, ["0.npy", "1.npy", "2.npy"], infos).gather(*np.array(wanted).T)
    np.testing.assert_array_equal(found, np.concatenate([arrays[f][start : start + n] for f, start, n in wanted]))


@pytest.fixture
def small(tmp_path, small_shards):  # noqa: F811
    (tmp_path / "data.jsonl").write_text(jsonl(documents(50)))
    return tmp_path / "data.jsonl"


def test_damaged_objects_are_named_and_the_way_out_keeps_the_rest(s3, small):
    url = s3.new_bucket()
    pipe = load(small, url, storage_options=s3.options, disk_cache_gb=0)
    first, second = (store_of(pipe).folder.file(f"00000{n}.column.input_ids.npy") for n in (0, 1))
    sound = s3.get(first)
    for data in (None, sound[:200], s3.get(second), sound[:300] + bytes([sound[300] ^ 1]) + sound[301:]):
        s3.put(first, data) if data else s3.delete(first)
        recent.clear()
        with pytest.raises(StoreError, match=re.escape(f"{first} is damaged")) as caught:
            trained_on(pipe)
    s3.delete(re.search(r"Delete (\S+) and", str(caught.value))[1])
    s3.reset()
    assert trained_on(load(small, url, storage_options=s3.options)) == sorted(documents(50))
    written = {request.path.rpartition("/")[2][:6] for request in s3.requests if request.method == "PUT"}
    assert "000000" in written and "000001" not in written


def test_payloads_are_fetched_by_range_side_by_side_and_checked(s3, tmp_path):
    sizes = [40_000 + n for n in range(20)]
    (tmp_path / "data.jsonl").write_text(jsonl({"size": size} for size in sizes))
    store = blob_store(tmp_path / "data.jsonl", s3.new_bucket(), s3.options)
    s3.reset()
    met = expect_together(s3, ".array_record", 3)
    store.prefetch(np.array([1, 8, 19]))
    requests = len(s3.requests)
    assert [store.payloads.read(0, n) for n in (1, 8, 19)] == [blob(sizes[n]) for n in (1, 8, 19)]
    assert met.is_set() and len(s3.requests) == requests and 120_000 < sum(s3.sent) < 122_000
    path = store.folder.file("000000.array_record")
    s3.put(path, s3.get(path).replace(blob(sizes[0])[:8], bytes(8)))
    with pytest.raises(StoreError, match=re.escape(f"{path} is damaged: record 0")):
        payloads_of(store)


def test_an_input_is_known_by_its_tag_without_a_download(s3, tmp_path):
    url = s3.new_bucket()

    def train(name, rows):
        s3.put(f"{url}/{name}/a.jsonl", jsonl(rows).encode())
        s3.reset()
        assert trained_on(load(f"{url}/{name}/*.jsonl", tmp_path, storage_options=s3.options)) == rows
        return any(request.method == "GET" and request.path.endswith("/a.jsonl") for request in s3.requests)

    assert train("here", [[1, 2, 3]])
    assert not train("moved", [[1, 2, 3]])
    assert train("here", [[1, 2, 4]])
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not re.search(rb"dummy|127\.0\.0\.1", written)


def test_a_web_address_whose_tag_says_too_little_is_read(s3, tmp_path, monkeypatch):
    url, direct = s3.new_bucket(), s3.direct

    def as_a_web_server(method, path, body=None, headers=None):
        status, headers, data = direct(method, path, body)
        return status, [(name, '"5f3a-1b"' if name == "ETag" else value) for name, value in headers], data

    monkeypatch.setattr(s3, "direct", as_a_web_server)
    for rows in ([[1, 2, 3]], [[1, 2, 4]]):
        s3.put(f"{url}/a.jsonl", jsonl(rows).encode())
        assert trained_on(load(f"{url.replace('s3:/', s3.url)}/a.jsonl", tmp_path)) == rows


@pytest.mark.parametrize("leases", [True, False])
def test_hosts_that_prepare_together_end_with_one_sound_store(s3, small, tmp_path, monkeypatch, leases):
    url, begun = s3.new_bucket(), threading.Event()
    if leases:
        # The second host arrives when the first has begun to write, and the lease does not lapse on a busy machine.
        monkeypatch.setattr(lease, "PATIENCE", 10**6)
        s3.fault = lambda request: begun.set() if request.path.endswith(".npy") else None
    else:
        begun.set()
        monkeypatch.setattr(bucket, "leased", lambda folder: nullcontext())

    def host(index):
        assert not index or begun.wait(100)
        return trained_on(load(small, url, storage_options=s3.options))

    with ThreadPoolExecutor(2) as hosts:
        assert list(hosts.map(host, range(2))) == [sorted(documents(50))] * 2
    load(small, tmp_path)
    assert_same_files(s3, url, tmp_path)
    shards = [r.path for r in s3.requests if r.method == "PUT" and r.path.endswith("input_ids.npy")]
    assert len(shards) == len(set(shards)) or not leases


def test_a_run_that_lost_the_service_is_finished_by_the_next(s3, small, tmp_path, monkeypatch):
    url, lost = s3.new_bucket(), threading.Event()
    monkeypatch.setattr(lease, "PATIENCE", 2)

    def outage(request):
        if request.method == "PUT" and "/000001." in request.path:
            lost.set()
        return 502 if lost.is_set() else None

    s3.fault = outage
    with pytest.raises(StoreError, match=r"cannot write to s3://.*finished shards are kept"):
        load(small, url, storage_options=s3.options)
    assert b"/.lease" in s3.get(url) and b"manifest" not in s3.get(url)
    s3.reset()
    # Now each upload fails only once.
    s3.fault = lambda request: 502 if request.method == "PUT" and s3.requests.count(request) == 1 else None
    load(small, url, storage_options=s3.options)
    assert not any(request.method == "PUT" and "/000000." in request.path for request in s3.requests)
    load(small, tmp_path)
    assert_same_files(s3, url, tmp_path)


def test_a_bucket_that_may_only_be_read_serves_any_row_length(s3, corpus):
    _, remote, folder = corpus
    keys = {"tokenizer": "bytes", "collator": {"length": 999}, "storage_options": s3.options}
    s3.fault = lambda request: 403 if request.method == "PUT" else None
    pipe = load(folder / "data.jsonl", store_of(remote).folder.path.partition("/stores")[0], **keys)
    assert_same(pipe[0], load(folder / "data.jsonl", folder / "again", **keys)[0])


def test_a_missing_bucket_is_named(s3, small):
    with pytest.raises(StoreError, match=r"cannot write to s3://absent/.*(no such bucket|NoSuchBucket)"):
        load(small, "s3://absent", storage_options=s3.options)


def test_an_export_to_a_bucket_replaces_nothing(s3, small, tmp_path):
    url, config = s3.new_bucket(), tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(configuration(small, tmp_path, storage_options=s3.options)))
    assert [cli.main(["export", str(config), to]) for to in (url, url, str(tmp_path / "out"))] == [0, 1, 0]
    for name in json.loads(s3.get(f"{url}/train.json"))["files"]:
        assert s3.get(f"{url}/{name}") == (tmp_path / "out" / name).read_bytes()


def test_a_store_at_a_url_stands_alone_and_can_be_pruned(s3, tmp_path, capsys):
    url, paths = s3.new_bucket(), [str(tmp_path / name) for name in ("run.yaml", "pinned.yaml")]
    for seed in (0, 1):
        (tmp_path / "data.jsonl").write_text(jsonl(documents(20, seed)))
        config = configuration(tmp_path / "data.jsonl", f"{url}/cache", storage_options=s3.options)
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        assert cli.main(["prepare", paths[0], "--pin", paths[1]]) == 0
    assert cli.main(["cache", paths[1], "--prune", "--yes"]) == 0
    (tmp_path / "data.jsonl").unlink()
    assert "Removed 1 store(s) and 1 plan(s)" in capsys.readouterr().out
    assert len(folder_at(f"{url}/cache/stores", "", s3.options).names()) == 1
    assert trained_on(Pipeline.from_config(paths[1])) == sorted(documents(20, 1))


def test_megatron_files_at_a_url_are_read_in_place(s3, tmp_path):
    url = s3.new_bucket()
    megatron(tmp_path / "a.bin", [[ids] for ids in documents(20)])
    for name in ("a.bin", "a.idx"):
        with folder_at(url, "", s3.options).writing(name) as path:
            shutil.copy(tmp_path / name, path)
    source = {"path": f"{url}/a.bin", "in_place": True, "storage_options": s3.options}
    pipe = load("", tmp_path / "cache", sources=[source])
    assert trained_on(pipe) == sorted(documents(20))
    store_of(pipe).verify()
