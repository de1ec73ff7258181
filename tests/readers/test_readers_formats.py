"""Every format gives the same records and batches, however it is cut."""

import gzip
import json
import logging
import re
import subprocess
import sys
import tracemalloc
import zlib

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reader_support import (
    NAMES,
    array_record,
    arrow,
    batches,
    jsonl,
    megatron,
    npy,
    numbered,
    parquet,
    pipeline,
    read,
    saved,
    tar,
    tfrecord,
    write,
)

from oneshape import readers
from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.readers import tf_example
from oneshape.readers.listing import find_files

TEXTS = ["007", "NA", 'a "quote", a comma', "two\nlines", "tab\there", "line\u2028separator", "é😀", "}],[{\\"]
RECORDS = [
    {"text": text, "id": str(index)} for index, text in enumerate(TEXTS + [f"doc {n}" * n for n in range(1, 20)])
]
AWKWARD = st.text('ab ,;\t\n"\\[]{}é\u2028\x85😀', max_size=12)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return batches(pipeline(write(tmp_path_factory.mktemp("expected"), "a.jsonl", RECORDS)))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_batches(tmp_path, name, expected):
    path = write(tmp_path, name, RECORDS)
    assert read(path) == RECORDS
    assert len(expected) > 2
    assert batches(pipeline(path)) == expected


def test_datasets_give_the_same_batches(tmp_path, expected, hub_cache):
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda record: {"text": "a cache beside the data"})
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "two")
    saved(tmp_path / "repository/train.parquet", parquet(RECORDS))
    saved(tmp_path / "repository/test.parquet", parquet(RECORDS[:1]))
    assert batches(pipeline(tmp_path / "one")) == expected
    for name in ("two", "repository"):
        assert batches(pipeline(tmp_path / name, {"split": "train"})) == expected
        assert read(tmp_path / name, split="test") == RECORDS[:1]
        with pytest.raises(ConfigError, match=r"has the splits train, test. Name one in `split`"):
            read(tmp_path / name, format="datasets")
        with pytest.raises((ConfigError, DataError), match=r"trian.*train"):
            read(tmp_path / name, split="trian")
    assert read(tmp_path / "repository", split="train[2:5]+test") == RECORDS[2:5] + RECORDS[:1]


def test_a_dataset_script_never_runs(tmp_path, hub_cache):
    saved(tmp_path / "own/own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(DataError, match="datasets cannot load"):
        read(tmp_path / "own", split="train")
    assert not (tmp_path / "ran").exists()


def test_plain_text_gives_the_same_batches(tmp_path):
    texts = [f"document {n}" * n for n in range(1, 12)]
    wanted = batches(pipeline(saved(tmp_path / "a.jsonl", jsonl({"text": text} for text in texts))))
    for index, text in enumerate(texts):
        saved(tmp_path / f"files/{index:02}.txt", text + "\n")
    assert batches(pipeline(tmp_path / "files")) == wanted
    assert batches(pipeline(saved(tmp_path / "a.txt", "\n".join(texts)), {"document": "line"})) == wanted
    assert batches(pipeline(saved(tmp_path / "b.txt", "\n\n".join(texts)), {"document": "paragraph"})) == wanted


def test_token_ids_give_the_same_batches(tmp_path):
    records = [{"input_ids": list(range(65500, 65500 + n))} for n in range(1, 30)]
    paths = [write(tmp_path, name, records) for name in ("a.jsonl", "a.parquet", "file.arrow", "tf.array_record")]
    for name, dtype in (("short.bin", "<u2"), ("long.bin", "<i4")):
        paths.append(megatron(tmp_path / name, [[record["input_ids"]] for record in records], dtype))
    first, *others = (batches(pipeline(path, tokenizer=None)) for path in paths)
    assert first and others == [first] * 5


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith((".bz2", ".xz"))])
@settings(max_examples=12)
@given(texts=st.lists(AWKWARD, min_size=1, max_size=9), target=st.integers(1, 120))
def test_any_chunk_size_gives_the_same_records_and_numbers(tmp_path, name, texts, target):
    records = [{"text": text, "id": str(index)} for index, text in enumerate(texts)]
    path = write(tmp_path, name, records)
    found = numbered(path, target, quoting=True)
    assert [value for _, value in found] == records
    assert found == numbered(path, quoting=True)


@given(
    documents=st.lists(st.lists(st.lists(st.integers(0, 2**16 - 1), max_size=4), max_size=3)), target=st.integers(1, 40)
)
def test_megatron_joins_the_sequences_of_a_document(tmp_path, documents, target):
    joined = [[token for sequence in document for token in sequence] for document in documents]
    wanted = [(f"document {n}", {"input_ids": ids}) for n, ids in enumerate(joined, 1) if ids]
    assert numbered(megatron(tmp_path / "a.bin", documents), target) == wanted


@pytest.mark.parametrize("name", NAMES)
def test_one_large_file_is_cut_into_small_chunks(tmp_path, name):
    texts = [bytes(row).hex() for row in np.random.default_rng(0).integers(0, 256, (200, 250), np.uint8)]
    options = ReadOptions()
    (file,) = readers.list_files([str(write(tmp_path, name, [{"text": text} for text in texts]))], "", options)
    counts = [sum(value is not None for _, value in chunk) for chunk in readers.chunks(file, options, 5000)]
    assert sum(counts) == 200
    assert max(counts) <= 20


def test_a_parquet_file_of_eight_rows_serves_four_hosts(tmp_path):
    path = saved(tmp_path / "a.parquet", parquet([{"input_ids": [n, n]} for n in range(1, 9)]))
    pipe = pipeline(path, tokenizer=None, packing="none", batch_size=8)
    hosts = [[batch["input_ids"][:, 0].tolist() for batch in pipe.shard(host, 4)] for host in range(4)]
    assert np.shape(hosts) == (4, 1, 2)
    assert sorted(np.ravel(hosts)) == list(range(1, 9))
    assert [batch["input_ids"][:, 0].tolist() for batch in pipe.shard(3, 4).data_loader(worker_count=2)] == hosts[3]


def test_more_epochs_of_parquet_leave_the_first_as_it_was(tmp_path, expected):
    found = batches(pipeline(write(tmp_path, "groups.parquet", RECORDS), epochs=10, epoch_end="pad"))
    assert found[: len(expected)] == expected
    assert found[len(expected) : 2 * len(expected)] != expected


def test_a_group_size_above_one_gives_the_same_batches_and_one_warning(tmp_path, caplog):
    raws = [json.dumps({"text": f"record {n}"}).encode() for n in range(1000)]
    found = {}
    for size in (1, 1000):
        (folder := tmp_path / str(size)).mkdir()
        array_record(folder / "a.array_record", raws[:600], size)
        array_record(folder / "b.array_record", raws[600:], size)
        with caplog.at_level(logging.WARNING, "oneshape"):
            found[size] = batches(pipeline(folder))
        assert len(caplog.records) == (size > 1)
    assert found[1] == found[1000]
    assert "group_size:1000" in caplog.text


def test_tf_example_matches_the_wire_format():
    # Worked out from example.proto: an entry is a key (field 1) and a feature (2), which holds one of three lists.
    ids = b"\n\x03ids\x12\x11\x1a\x0f\n\x0d\x01\xac\x02" + b"\xff" * 9 + b"\x01"
    score, text = b"\n\x05score\x12\x08\x12\x06\n\x04\x00\x00\x00\x3f", b"\n\x04text\x12\x06\n\x04\n\x02hi"
    features = b"".join(b"\n" + bytes([len(entry)]) + entry for entry in (ids, score, text))
    raw = b"\n" + bytes([len(features)]) + features
    assert tf_example.encode({"text": "hi", "ids": np.array([1, 300, -1]), "score": 0.5}) == raw
    decoded = readers.decode_record(raw)
    assert (decoded["text"], decoded["ids"].tolist(), decoded["score"].tolist()) == ("hi", [1, 300, -1], [0.5])
    assert readers.decode_record(b"\n\x0d\n\x0b\n\x01a\x12\x06\x1a\x04\x08\x01\x08\x02")["a"].tolist() == [1, 2]


@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.lists(AWKWARD, min_size=2))
def test_tf_example_round_trip(ids, texts):
    decoded = tf_example.decode(tf_example.encode({"ids": ids, "texts": texts, "image": b"\xff\xd8"}))
    assert (decoded["ids"].tolist(), decoded["texts"], decoded["image"]) == (ids, texts, b"\xff\xd8")


@pytest.mark.parametrize("value", [{"a": 1}, [[1], [2]], [[1], [2, 3]], None, ["a", 1], [2**63]])
def test_tf_example_refuses_what_it_cannot_hold(value):
    with pytest.raises(DataError, match=r"field: found .* only flat lists"):
        tf_example.encode({"field": value})


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_tfrecord_is_read_whole_or_not_at_all(tmp_path, pack):
    path, records = tmp_path / "a.tfrecord-00000-of-00001", RECORDS[:2]
    # The length of this record begins as gzip does.
    raw = json.dumps(records[0]).encode().ljust(0x8B1F)
    assert read(saved(path, pack(tfrecord([raw, tf_example.encode(records[1])])))) == records
    assert read(saved(path, pack(b""))) == []
    whole = tfrecord(map(tf_example.encode, records))
    for at in range(len(whole)):
        with pytest.raises(DataError, match="cannot be read as tfrecord"):
            read(saved(path, pack(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])))
    assert "tf.SequenceExample" in read(saved(path, tfrecord([tf_example.encode(records[0]) + b"\x12\x02\n\0"])))[0]


@given(ids=st.lists(st.integers(0, 3), max_size=30), target=st.integers(1, 40), dtype=st.sampled_from(["u2", ">i8"]))
def test_a_flat_array_is_cut_after_each_eos(tmp_path, ids, target, dtype):
    documents = re.findall("[1-3]+0?", "".join(map(str, ids)))
    path = saved(tmp_path / "a.npy", npy(np.array(ids, dtype)))
    assert read(path, target, eos_id=0) == [{"input_ids": list(map(int, document))} for document in documents]


@pytest.mark.parametrize("target", [1, 14, 2**21])
def test_a_matrix_is_read_by_rows_and_other_arrays_are_refused(tmp_path, target):
    rows = np.arange(12, dtype="u4").reshape(4, 3)
    assert read(saved(tmp_path / "a.npy.gz", gzip.compress(npy(rows))), target) == [
        {"input_ids": r} for r in rows.tolist()
    ]
    for data, finding in (
        (npy(rows)[:-1], "ends before its array"),
        (npy(rows) * 2, "more follows"),
        (npy(rows.T), "column by column"),
        (npy(rows / 2), "expected token ids"),
        (npy(rows.astype(object)), "expected token ids"),
        (npy(rows.ravel()), "`eos_id`"),
        (rows.tobytes(), "no header"),
    ):
        with pytest.raises(DataError, match=f"a.npy.*{finding}"):
            read(saved(tmp_path / "a.npy", data), target)


def test_the_rows_of_a_matrix_lose_their_padding(tmp_path):
    rows = {
        (1, 2, 9, 8, 8): [1, 2, 9],
        (8, 8, 1, 2, 3): [1, 2, 3],
        (1, 9, 9, 9, 9): [1, 9],
        (1, 2, 9, 7, 7): [1, 2, 9],
        (1, 2, 3, 9, 0): [1, 2, 3, 9],
        (1, 9, 3, 9, 4): [1, 9, 3, 9, 4],
        (1, 9, 3, 0, 0): [1, 9, 3, 0, 0],
        (8, 8, 8, 8, 8): None,
    }
    path, options = saved(tmp_path / "a.npy", npy(np.array(list(rows)))), ReadOptions()
    (file,) = find_files([str(path)], "", options, eos_id=9, pad_id=8).files
    records = [value for chunk in readers.chunks(file, options, 99) for _, value in chunk]
    assert [record and record["input_ids"].tolist() for record in records] == list(rows.values())


def test_a_flat_array_is_cut_at_the_tokenizers_eos(tmp_path):
    path = saved(tmp_path / "a.npy", npy(np.array([*b"one", 257, *b"two", 257], "u2")))
    texts = write(tmp_path, "a.jsonl", [{"text": "one"}, {"text": "two"}])
    assert batches(pipeline(path, shuffle=False)) == batches(pipeline(texts, shuffle=False))
    with pytest.raises(DataError, match="has no token 257"):
        pipeline(saved(path, npy(np.ones(10**5, "u2"))))


@pytest.mark.parametrize("name", ["plain.parquet", "typed.parquet", "list.parquet", "delta.parquet", "a.arrow"])
def test_a_repeated_value_is_not_copied_for_many_rows_at_once(tmp_path, name):
    raw = pa.DictionaryArray.from_arrays([0] * 100 + [1] * 100, ["a", "x" * 2**19])
    table = pa.table({"raw": pa.ListArray.from_arrays(range(201), raw) if name.startswith("list") else raw})
    if name.endswith("arrow"):
        saved(tmp_path / name, arrow(table))
    else:
        delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if name.startswith("delta") else {}
        pq.write_table(table, tmp_path / name, store_schema=name.startswith("typed"), **delta)
    (file,) = readers.list_files([name], str(tmp_path), ReadOptions())
    tracemalloc.start()
    try:
        records = (record for chunk in readers.chunks(file, ReadOptions(), 2**21) for record in chunk)
        before = pa.total_allocated_bytes()
        held = [pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0] for _ in records]
    finally:
        tracemalloc.stop()
    assert len(held) == 200 and max(held) < 35 * 2**20


def test_a_row_that_unpacks_past_the_limit_is_refused_unread(tmp_path):
    raw = pa.ListArray.from_arrays([0, 10**4], pa.DictionaryArray.from_arrays([0] * 10**4, ["x" * 2**20]))
    pq.write_table(pa.table({"raw": raw}), tmp_path / "a.parquet", store_schema=False, write_statistics=False)
    with pytest.raises(DataError, match="row group 0: found a record of more than"):
        read(tmp_path / "a.parquet")
    assert "found a record of more than" in read(saved(tmp_path / "a.arrow", arrow(pa.table({"raw": raw}))))[0]


def test_json_and_tf_example_are_told_apart_where_they_begin_alike():
    raw = tf_example.encode({"text": "a" * 109})
    assert raw.startswith(b"\n{")
    assert readers.decode_record(raw) == {"text": "a" * 109}
    for length in range(100, 130):
        assert readers.decode_record(b'\n{"text": "%s"}' % (b"a" * length)) == {"text": "a" * length}
    with pytest.raises(DataError, match=r"expected a JSON object or a tf.Example"):
        readers.decode_record(b"just text")


@pytest.mark.parametrize("target", [1, 2**21])
def test_a_webdataset_sample_is_one_record(tmp_path, target):
    first = [("./d/0.json", b'{"id": 0, "text": "old"}'), ("./d/._0.jpg", b"mac"), ("./d/0.txt", b"a cat\n")]
    first += [("./d/0.jpg", b"\xff\xd8"), ("./d/0.left.PNG", b"\x89")]
    second = [("1.json", b"{"), ("2.wav", b"RIFF"), ("2.en.txt", b"hello")]
    cat, broken, sound = numbered(saved(tmp_path / "a.tar", tar(first) + tar(second)), target)
    files = {"d/0.jpg": b"\xff\xd8", "d/0.left.PNG": b"\x89"}
    assert cat == ("sample 1", {"id": 0, "json.text": "old", "text": "a cat", "files": files})
    assert broken[0] == "sample 2" and broken[1].startswith("1.json: found broken JSON")
    assert sound == ("sample 3", {"files": {"2.wav": b"RIFF"}, "en.txt": "hello"})


@pytest.mark.parametrize("target", [1, 2**21])
def test_arrow_values_come_as_they_are_stored(tmp_path, target):
    columns = {
        "image": pa.array([{"bytes": b"\xff\xd8", "path": None}, {"bytes": None, "path": "a.jpg"}]),
        "ids": pa.array([[1, 2], [3]], pa.large_list(pa.int32())),
        "holes": pa.array([[1, None], None]),
        "kind": pa.array(["a", "a"]).dictionary_encode(),
        "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        "calls": pa.ListArray.from_arrays([0, 1, 1], pa.array(['{"name": "f"}'], pa.json_())),
        "when": pa.array([1, 2], pa.timestamp("ns")),
    }
    wanted = [
        [{"bytes": b"\xff\xd8", "path": None}, [1, 2], [1, None], "a", {"a": 1}, [{"name": "f"}], 1],
        [{"bytes": None, "path": "a.jpg"}, [3], None, "a", None, [], 2],
    ]
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", saved(tmp_path / "a.arrow", arrow(pa.table(columns)))):
        assert read(path, target) == [dict(zip(columns, row, strict=True)) for row in wanted]


def test_a_format_imports_its_library_only_when_it_is_read():
    heavy = "{'pyarrow', 'datasets', 'zstandard', 'fsspec', 'oneshape.readers.tf_example'}"
    code = f"import sys, oneshape.readers; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
