"""What a store holds, and when it is used again."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import example, given, settings
from hypothesis import strategies as st
from store_support import (
    BlobEncoder,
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

from oneshape import cli
from oneshape.core.errors import DataError
from oneshape.prepare import contents

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data.jsonl"


def stores(cache):
    return len(list(cache.glob("stores/*/manifest.json")))


def test_a_changed_input_is_noticed_although_its_size_and_time_are_the_same(data, tmp_path, monkeypatch):
    # Without this, the digest of a file that is so new would not be remembered in the first place.
    monkeypatch.setattr(contents, "CLOCK_GRAIN_NS", -(10**12))
    data.write_text(jsonl([[1, 2, 3]]))
    before = data.stat()
    assert trained_on(load(data, tmp_path)) == [[1, 2, 3]]
    assert list(tmp_path.glob("inputs/*.json"))
    while data.stat().st_ctime_ns == before.st_ctime_ns:
        data.write_text(jsonl([[1, 2, 4]]))
        os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert trained_on(load(data, tmp_path)) == [[1, 2, 4]]


@pytest.mark.parametrize(("kind", "read_again"), [("fuse.gcsfuse", False), ("fuse.sshfs", True), ("ext4", True)])
def test_a_bucket_that_is_mounted_anew_is_not_read_again(data, tmp_path, monkeypatch, kind, read_again):
    monkeypatch.setattr(contents, "CLOCK_GRAIN_NS", -(10**12))
    data.write_text(jsonl([[1, 2, 3]]))
    device = f"{os.major(data.stat().st_dev)}:{os.minor(data.stat().st_dev)}"
    (tmp_path / "mounts").write_text(f"90 24 {device} / /my\\040data rw shared:1 - {kind} bucket rw,user_id=0\n")
    monkeypatch.setattr(contents, "MOUNT_TABLE", tmp_path / "mounts")
    load(data, tmp_path)
    # The same bytes and modification time, with another inode and change time.
    changed = data.stat().st_ctime_ns
    while data.stat().st_ctime_ns == changed:
        os.replace(shutil.copy2(data, tmp_path / "copy"), data)
    read, read_all = [], contents._read_all
    monkeypatch.setattr(contents, "_read_all", lambda paths, options: read.extend(paths) or read_all(paths, options))
    load(data, tmp_path)
    assert bool(read) == read_again
    data.write_text(jsonl([[1, 2, 4]]))
    assert trained_on(load(data, tmp_path)) == [[1, 2, 4]]


def test_a_fuse_mount_of_no_stated_type_is_known_without_its_inodes(data, tmp_path, monkeypatch):
    data.write_text("")
    device = f"{os.major(data.stat().st_dev)}:{os.minor(data.stat().st_dev)}"
    (tmp_path / "mounts").write_text(f"90 24 {device} / /data rw - fuse bucket rw\n")
    monkeypatch.setattr(contents, "MOUNT_TABLE", tmp_path / "mounts")
    [signature] = contents.signatures([str(data)], {}).values()
    assert (signature.inode, signature.changed) == (0, data.stat().st_ctime_ns)


def test_another_tokenizer_or_option_gets_another_store(data, tmp_path):
    data.write_text(jsonl([{"text": "abc", "title": "xyz"}]))
    titles = [{"path": str(data), "columns": {"text": "title"}}]
    choices = [{"tokenizer": "bytes"}, {"tokenizer": "text8"}, {"tokenizer": "bytes", "sources": titles}]
    shared = [trained_on(load(data, tmp_path, **keys)) for keys in choices]
    assert stores(tmp_path) == len(set(map(str, shared))) == 3
    assert shared == [trained_on(load(data, tmp_path / str(n), **keys)) for n, keys in enumerate(choices)]


def test_a_moved_file_and_another_row_length_use_the_same_store(data, tmp_path):
    data.write_text(jsonl(documents(90)))
    load(data, tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("stores/*/*.*")}
    pipe = load(shutil.move(data, tmp_path / "moved.jsonl"), tmp_path, collator={"length": 40}, seed=1, batch_size=2)
    assert trained_on(pipe) == sorted(documents(90))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("stores/*/*.*")} == written
    assert store_of(pipe).place(89).endswith("moved.jsonl, line 90")


def test_shards_of_an_input_that_changed_midway_are_not_kept(data, tmp_path, monkeypatch):
    def records(size):
        return jsonl({"size": size, "note": "." * 2000} for _ in range(6))

    def encode_and_change(self, *arguments):
        data.write_text(records(2))
        os.utime(data, (0, 0))
        return encode(self, *arguments)

    data.write_text(records(1))
    encode = BlobEncoder.encode
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"data\.jsonl changed while"):
        patch.setattr(BlobEncoder, "encode", encode_and_change)
        blob_store(data, tmp_path)
    data.write_text(records(1))
    assert payloads_of(blob_store(data, tmp_path)) == [blob(1)] * 6


def test_a_file_that_a_record_names_is_an_input_too(data, tmp_path):
    data.write_text(jsonl([{"file": str(tmp_path / "image")}]))
    for content in (b"one", b"two"):
        (tmp_path / "image").write_bytes(content)
        assert payloads_of(blob_store(data, tmp_path)) == [content]


@pytest.fixture
def broken(tmp_path):
    """Three files with blank lines, and two broken lines in the second, far into its shards."""
    (tmp_path / "in").mkdir()
    for name in "abc":
        lines = jsonl(documents(200, seed=ord(name))).replace("\n", "\n\n").splitlines(keepends=True)
        if name == "b":
            lines[301], lines[399] = "{oops\n", '{"input_ids": "text"}\n'
        (tmp_path / "in" / f"{name}.jsonl").write_text("".join(lines))
    return tmp_path / "in"


def test_a_broken_line_in_a_later_shard_is_named_on_every_run(broken, tmp_path):
    for _ in range(2):
        with pytest.raises(DataError, match=r"in/b\.jsonl, line 302: .*on_error: skip"):
            load(broken, tmp_path)
    assert len(list(tmp_path.glob("stores/*/0*.json"))) > 8


def test_skipped_records_are_counted_and_listed(broken, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(configuration(broken, tmp_path, on_error="skip")))
    assert cli.main(["prepare", str(tmp_path / "config.yaml")]) == 0
    listed = [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("skipped ")]
    assert listed == [f"skipped {broken}/b.jsonl, line {line}" for line in (302, 400)]
    pipe = load(broken, tmp_path, on_error="skip")
    assert store_of(pipe).skipped == 2
    assert trained_on(pipe) == sorted(ids for name in "abc" for ids in documents(200, seed=ord(name)))
    with pytest.raises(DataError, match=r"in/b\.jsonl, line 302: "):
        load(broken, tmp_path)


@pytest.mark.parametrize(("text", "finding"), [("", "no example"), ("\n \n", "no example"), ("{\n", "line 1")])
def test_an_empty_source_is_an_error(data, tmp_path, text, finding):
    data.write_text(text)
    with pytest.raises(DataError, match=finding):
        load(data, tmp_path, on_error="skip")


def test_large_ids_widen_only_their_own_shard_and_numpy_opens_every_file(data, tmp_path):
    rows = documents(150)
    rows[0][0], rows[70][0], rows[70][1] = 65_535, 65_536, 2**31 - 1
    data.write_text(jsonl(rows))
    pipe = load(data, tmp_path)
    assert trained_on(pipe) == trained_on(pickle.loads(pickle.dumps(pipe))) == sorted(rows)
    arrays = {path.name: np.load(path, allow_pickle=False) for path in sorted(tmp_path.glob("stores/**/*.npy"))}
    tokens = [array for name, array in arrays.items() if "column.input_ids" in name]
    assert sorted(array.dtype.itemsize for array in tokens) == [2] * (len(tokens) - 1) + [4]
    assert np.concatenate(tokens).tolist() == [token for ids in rows for token in ids]


def test_a_column_may_begin_in_a_later_shard(data, tmp_path):
    data.write_text(jsonl([*documents(90), {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}]))
    pipe = load(data, tmp_path)
    labelled = sum(len(ids) - 1 for ids in documents(90)) + 1
    assert sum((batch["labels"] != -100).sum() for batch in pipe) == labelled
    assert sum(map(pipe.loss_tokens, range(len(pipe)))) == labelled


def test_hosts_with_separate_caches_agree(data, tmp_path):
    data.write_text(jsonl(documents(150)))
    (tmp_path / "second").mkdir()
    first, second = load(data, tmp_path / "first"), load(shutil.copy(data, tmp_path / "second"), tmp_path / "second")
    assert files_in(tmp_path / "first", origins=False) == files_in(tmp_path / "second", origins=False)
    assert second.resume(first.position(5)).position(0) == second.position(5)


# With a first payload of about 65,420 bytes, the second record's header meets the end of the file's first block.
@settings(max_examples=30)
@example([65_419, 5])
@example([65_420, 5])
@given(st.lists(st.integers(0, 130) | st.integers(65_370, 65_430) | st.integers(0, 200_000), min_size=1, max_size=5))
def test_payloads_read_back_by_range_as_array_record_reads_them(tmp_path_factory, sizes):
    folder, sizes = tmp_path_factory.mktemp("blobs"), [*sizes, 1]
    (folder / "data.jsonl").write_text(jsonl({"size": size} for size in sizes))
    store = blob_store(folder / "data.jsonl", folder)
    reader = ArrayRecordReader(str(Path(store.folder.path, "000000.array_record")))
    assert payloads_of(store) == [record[:-8] for record in reader.read_all()] == [blob(size) for size in sizes]
    reader.close()
