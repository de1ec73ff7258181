"""Inputs at gs://: how they are found, known and read."""

import gzip
import json
import random

import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from reader_support import megatron, read, write
from store_support import BlobEncoder, blob_store, documents, jsonl, load, store_of, trained_on

from oneshape import readers
from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs import storage
from oneshape.readers.listing import list_files


@pytest.mark.parametrize(
    ("suffix", "path"),
    [
        (".jsonl", "in"),
        (".jsonl", "in/*.jsonl"),
        (".jsonl", "in/{00..29}.jsonl"),
        (".json", "in/{00..29}.json"),
        (".bin", "in/*.bin"),
        (".bin", "in/{00..29}.bin"),
        (".bin", "in/{00..29}"),
    ],
)
def test_a_warm_start_makes_no_request_per_file(gcs, tmp_path, suffix, path):
    url, rows = gcs.new_bucket(), documents(60)
    for number in range(30):
        own = rows[2 * number :][:2]
        if suffix == ".bin":
            megatron(tmp_path / "a.bin", [[ids] for ids in own])
            gcs.put(f"{url}/in/{number:02d}.idx", (tmp_path / "a.idx").read_bytes())
        data = (tmp_path / "a.bin").read_bytes() if suffix == ".bin" else jsonl(own).encode()
        gcs.put(f"{url}/in/{number:02d}{suffix}", data)
    cold = load(f"{url}/{path}", tmp_path, storage_options=gcs.options)
    gcs.reset()
    warm = load(f"{url}/{path}", tmp_path, storage_options=gcs.options)
    assert len(gcs.requests) <= 5 and not gcs.counts()["read"], gcs.requests
    assert store_of(warm).folder == store_of(cold).folder and trained_on(warm) == sorted(rows)


def test_a_listing_answers_as_asking_for_each_name_does(gcs):
    url, chance = gcs.new_bucket(), random.Random(0)

    def name():
        parts = ["".join(chance.choices("a0_-é!", k=chance.randint(1, 3))) for _ in range(chance.choice([1, 2, 2, 2]))]
        return "/".join(parts)

    def brief(info):
        return info and (info["type"], info["size"], info.get("md5Hash"), info.get("generation"))

    for number in range(4500):
        gcs.put(f"{url}/n{name()}", bytes(number % 7))
    urls = [f"{url}/n{name()}" for _ in range(250)]
    together = {each: brief(info) for each, info in storage.infos(urls, gcs.options).items()}
    assert 1 < len(gcs.requests) < 12
    assert {found and found[0] for found in together.values()} == {None, "file", "directory"}
    assert together == {each: brief(storage.infos([each], gcs.options)[each]) for each in urls}
    fs = storage.filesystem(url, gcs.options)[0]
    assert together == {each: brief(fs.info(each)) if fs.exists(each) else None for each in urls}


def test_a_few_names_in_a_large_bucket_do_not_list_all_of_it(gcs):
    url = gcs.new_bucket()
    for number in range(12_000):
        gcs.put(f"{url}/{number:05d}.jsonl", b"{}")
    names = [f"{url}/{number:05d}.jsonl" for number in range(0, 12_000, 1500)]
    assert [file.path for file in list_files(names, "", ReadOptions(storage_options=gcs.options))] == names
    assert gcs.counts() == {"list": 3, "stat": 5}


def test_named_files_are_read_without_the_right_to_list(gcs):
    url = gcs.new_bucket()
    for number in range(5):
        gcs.put(f"{url}/{number}.jsonl", jsonl([{"n": number}]).encode())
    gcs.fault = lambda request: 403 if request.kind == "list" else None
    assert read(f"{url}/{{0..4}}.jsonl", storage_options=gcs.options) == [{"n": number} for number in range(5)]


def test_a_copy_of_a_composite_object_has_the_same_store_and_a_changed_one_does_not(gcs, tmp_path):
    def store(url, rows):
        gcs.put(url, jsonl(rows).encode(), composite=True)
        pipe = load(url, tmp_path, storage_options=gcs.options)
        assert trained_on(pipe) == rows
        return store_of(pipe).folder

    here, there = (f"{gcs.new_bucket()}/a.jsonl" for _ in range(2))
    assert store(here, [[1, 2, 3]]) == store(there, [[1, 2, 3]]) != store(here, [[1, 2, 4]])


def test_composite_objects_that_records_name_are_known_by_their_content(gcs, tmp_path, monkeypatch):
    video = f"{gcs.new_bucket()}/a.mp4"
    (tmp_path / "a.jsonl").write_text(jsonl([{"size": 5}]))
    monkeypatch.setattr(BlobEncoder, "referenced_files", lambda *_: [video])

    def store(content):
        gcs.put(video, content, composite=True)
        return blob_store(tmp_path / "a.jsonl", tmp_path / "cache").folder.name

    assert store(b"one") == store(b"one") != store(b"two")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json"])
def test_text_with_content_encoding_gzip_is_read(gcs, name, ranges):
    records, gcs.ranges_of_gzip = [{"text": random.Random(n).randbytes(500).hex()} for n in range(300)], ranges
    text = json.dumps(records) if name == "a.json" else jsonl(records)
    gcs.put(url := f"{gcs.new_bucket()}/{name}", gzip.compress(text.encode()), contentEncoding="gzip")
    assert read(url, storage_options=gcs.options) == read(url, 50_000, storage_options=gcs.options) == records


def array_record(gcs, tmp_path, records, options):
    writer = ArrayRecordWriter(str(tmp_path / "a.array_record"), options)
    for record in records:
        writer.write(json.dumps(record).encode())
    writer.close()
    gcs.put(url := f"{gcs.new_bucket()}/a.array_record", (tmp_path / "a.array_record").read_bytes())
    return url


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("group_size:1", 4000),
        ("group_size:1,uncompressed", 9000),
        ("group_size:7,brotli", 4000),
        ("group_size:7,snappy", 4000),
        ("group_size:50,transpose", 4001),
        ("group_size:100,pad_to_block_boundary:true", 4000),
    ],
)
def test_array_record_is_fetched_in_ranges_by_whoever_reads_them(gcs, tmp_path, options, count):
    records = [{"text": random.Random(n).randbytes(n % 900).hex()} for n in range(count)]
    url, reading = array_record(gcs, tmp_path, records, options), ReadOptions(storage_options=gcs.options)
    [file] = list_files([url], "", reading)
    chunks = list(readers.chunks(file, reading, file.size // 4))
    assert len(chunks) >= 4 and sum(gcs.sent) < file.size / 4
    gcs.reset()
    assert [value for chunk in chunks for _, value in chunk] == records
    assert gcs.counts() == {"read": 3 * len(chunks)} and sum(gcs.sent) < 1.6 * file.size


def test_an_empty_array_record_has_no_records_and_a_damaged_one_is_named(gcs, tmp_path):
    assert read(array_record(gcs, tmp_path, [], "group_size:1"), storage_options=gcs.options) == []
    url = array_record(gcs, tmp_path, [{"n": n} for n in range(40)], "group_size:1")
    sound, chance = gcs.get(url), random.Random(0)
    used = [at for at, byte in enumerate(sound) if byte]
    flipped = (sound[:at] + bytes([sound[at] ^ 255]) + sound[at + 1 :] for at in chance.sample(used[-700:], 100))
    for data in [b"{}", sound[:-1], sound[: 2**16] * 2, bytes(len(sound)), sound[:200] + bytes(9) + sound[209:]]:
        gcs.put(url, data)
        with pytest.raises(DataError, match=f"^{url} cannot be read as array_record"):
            read(url, storage_options=gcs.options)
    for data in flipped:
        gcs.put(url, data)
        try:
            assert read(url, storage_options=gcs.options) == [{"n": n} for n in range(40)]
        except DataError as error:
            assert str(error).startswith(f"{url} cannot be read as array_record") and "oneshape-" not in str(error)


def test_parquet_with_content_encoding_gzip_is_refused_with_the_way_out(gcs, tmp_path):
    data = write(tmp_path, "a.parquet", [{"text": "a"}]).read_bytes()
    gcs.put(url := f"{gcs.new_bucket()}/a.parquet", gzip.compress(data), contentEncoding="gzip")
    with pytest.raises(DataError, match=f"{url} is stored with Content-Encoding: gzip.*Upload it again"):
        read(url, storage_options=gcs.options)
    assert not gcs.counts()["read"]


@pytest.mark.parametrize(("status", "way_out"), [(403, "roles/storage.objectViewer"), (401, "gcloud auth")])
@pytest.mark.parametrize("kinds", [("list", "stat", "read"), ("read",)])
def test_a_refusal_is_one_error_and_is_not_repeated(gcs, tmp_path, caplog, status, way_out, kinds):
    gcs.put(url := f"{gcs.new_bucket()}/a.jsonl", jsonl([[1, 2]]).encode())
    gcs.fault = lambda request: status if request.kind in kinds else None
    said = rf"^cannot read {url}: Cloud Storage .*\({status}\): \w.* does not have storage.objects.get .*{way_out}"
    with pytest.raises(DataError, match=said) as caught:
        load(url, tmp_path, storage_options=gcs.options)
    assert "\n" not in str(caught.value) and not caplog.records
    assert sum(request.kind in kinds for request in gcs.requests) == 1


@pytest.mark.parametrize(("name", "reason"), [("absent.json", "no key file"), ("broken.json", "Expecting value")])
def test_a_key_file_that_cannot_be_used_is_not_taken_for_a_fault_of_the_input(gcs, tmp_path, name, reason):
    (tmp_path / "broken.json").write_text("")
    with pytest.raises(ConfigError, match=rf"cannot open gs://.*{reason}.*storage_options"):
        read(f"{gcs.new_bucket()}/a.jsonl", storage_options=gcs.options | {"token": str(tmp_path / name)})
    assert not gcs.requests
