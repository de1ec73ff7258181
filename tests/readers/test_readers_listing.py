"""Which files a path stands for, on this machine and at a URL."""

import http.server
import os
import re
import threading
import uuid

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reader_support import NAMES, batches, jsonl, megatron, pipeline, read, saved, write

from oneshape import Pipeline, readers
from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs import storage
from oneshape.readers.listing import find_files

RECORDS = [{"text": f"document {n}", "id": str(n)} for n in range(30)]


def listed(base, *paths, **options):
    return [file.path.removeprefix(f"{base}/") for file in readers.list_files(paths, str(base), ReadOptions(**options))]


def folder_of(folder, *names):
    for name in names:
        saved(folder / name, jsonl([{"text": name}]))
    return folder


def test_order_does_not_depend_on_the_listing(tmp_path, monkeypatch):
    names = ["B.jsonl", "a/z.jsonl", "a-1.jsonl", "a.jsonl.gz", "b.jsonl"]
    folder_of(tmp_path, *names)
    walk = storage.walk
    assert listed(tmp_path, ".") == listed(tmp_path, "**/*") == names
    monkeypatch.setattr(storage, "walk", lambda *arguments: dict(reversed(walk(*arguments).items())))
    assert listed(tmp_path, ".") == names
    assert listed(tmp_path, "b.jsonl", "B.jsonl") == ["b.jsonl", "B.jsonl"]


def test_what_is_never_data_is_left_out_quietly(tmp_path, caplog):
    folder_of(tmp_path, "README_zh.md", "CITATION.bib", "Makefile", "requirements.txt", "croissant.json", "load.js")
    others = ["README.md", ".git/a.json", ".ipynb_checkpoints/a.jsonl", "._a.jsonl", "_SUCCESS", "run.yaml", "i/1.jpg"]
    folder_of(tmp_path, "a.jsonl", "dataset_info.json", "LICENSE", *others)
    assert listed(tmp_path, ".") == listed(tmp_path, "*") == ["a.jsonl"]
    assert not caplog.records


@pytest.mark.parametrize("cache", [".oneshape", "cache"])
def test_the_cache_may_lie_among_the_data(tmp_path, cache, caplog):
    write(tmp_path, "a.jsonl", RECORDS)
    config = saved(tmp_path / "c.yaml", f"{{sources: [.], tokenizer: bytes, batch_size: 2, cache: {cache}}}")
    first, second = (batches(Pipeline.from_config(config, collator={"length": 32})) for _ in range(2))
    assert first == second and (tmp_path / cache).is_dir() and not caplog.records


def test_work_files_and_indexes_are_not_data(tmp_path):
    work = ["_temporary/0/a.jsonl", "beam-temp-x/a.jsonl", "a.jsonl.bak", "a.jsonl.idx.npy", "a.idx", "_committed_12"]
    data = ["_posts/a.jsonl", "a.jsonl", "changelog.jsonl", "incomplete_sentences.jsonl"]
    folder_of(tmp_path, *data, *work, "README.txt", "SHA256SUMS", "cache-0123456789abcdef.arrow")
    assert listed(tmp_path, ".") == listed(tmp_path, "**/*.jsonl") == data
    assert listed(tmp_path, "_temporary/0", "README.txt") == ["_temporary/0/a.jsonl", "README.txt"]


@pytest.mark.parametrize(
    ("names", "finding"),
    [
        (["a.jsonl", "b.csv"], r"several formats: csv \(b.csv\), jsonl \(a.jsonl\)"),
        (["a.jsonl", "a.jsonl.gz"], "two copies of one file"),
        (["a.jsonl", "a.jsonl.1", "part-3"], "found a.jsonl.1, part-3 beside a.jsonl"),
        (["a.jsonl", ".b.jsonl"], "found .b.jsonl beside a.jsonl"),
        (["a.txt", "b.md"], "found b.md beside a.txt"),
        (["a.jsonl", "b.jsonl.part"], "b.jsonl.part is still being written"),
        (["a.jsonl", "b.jsonl.lz4"], "b.jsonl.lz4 is packed otherwise"),
        (["index.json", "shard.00000.mds.zstd"], "MDS, which oneshape does not read.*LocalDataset"),
        (["a.zarr/.zarray", "a.zarr/0"], "is Zarr"),
        (["1.jpg", "1.txt"], "captions of the media files"),
        (["a-0-of-1.jsonl", "a-0-of-2.jsonl", "a-1-of-2.jsonl"], "two copies of one file"),
        (["a-00-of-03.json.gz", "a-02-of-03.json.gz"], "has 2 of 3 shards, and lacks .*/a-01-of-03.json.gz"),
        (["a.jsonl-2-of-3", "a.jsonl-3-of-3"], "lacks .*/a.jsonl-1-of-3"),
        (["part-0"], "found no data file, only part-0"),
    ],
)
def test_a_folder_in_doubt_is_an_error(tmp_path, names, finding):
    with pytest.raises(DataError, match=finding):
        listed(folder_of(tmp_path, *names), ".")
    assert listed(tmp_path, *names, format="jsonl") == names


@pytest.mark.parametrize(
    ("name", "told"),
    {"avro": "Avro", "orc": "ORC", "xlsx": "Excel", "h5": "HDF5", "pkl": "pickle", "lance": "Lance"}.items(),
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, told):
    folder_of(tmp_path, f"a.{name}")
    for path in (".", "*", f"a.{name}"):
        with pytest.raises(DataError, match=rf"a.{name} is .*{told}.*which oneshape does not read. \w+"):
            listed(tmp_path, path)


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"),
        ("web.chunk.00.jsonl", "web.val.jsonl"),
        ("a.jsonl", "gsm8kTest.jsonl"),
        ("0.jsonl", "dev/0.jsonl"),
        ("train/0.jsonl", "train/valid_0.jsonl"),
        ("split=train/0.jsonl", "split=validation/0.jsonl"),
        ("Stories-train.txt", "Stories-valid.txt"),
        ("corpus.txt", "val.txt"),
        ("corpus_train.txt", "wiki_test.txt"),
        ("a.jsonl", "held_out.jsonl"),
        ("a.jsonl", "testdata.jsonl"),
        ("a.jsonl", "val_data.jsonl"),
        ("clean.jsonl", "dev_clean.jsonl"),
        ("train.jsonl", "dev_matched.jsonl"),
        ("train/train-0.jsonl", "test/train-0.jsonl"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
    ],
)
def test_no_folder_or_pattern_mixes_splits(tmp_path, trained, held_out):
    base = folder_of(tmp_path / "test", trained, held_out)
    for path in (".", "**", "**/*.*"):
        with pytest.raises(DataError, match=rf"named for evaluation \({held_out}\) beside other data \({trained}\)"):
            listed(base, path)
    assert listed(base, "**", split="train") == [trained]
    assert set(listed(base, "**", split="all")) == set(listed(base, trained, held_out)) == {trained, held_out}


def test_a_split_that_is_asked_for_is_read(tmp_path):
    folder_of(tmp_path, "dev_tools/test.jsonl", "dev_tools/train.jsonl", "math/test.jsonl", "math/val.jsonl")
    assert listed(tmp_path, "*/test*") == ["dev_tools/test.jsonl", "math/test.jsonl"]
    assert listed(tmp_path, "math") == ["math/test.jsonl", "math/val.jsonl"]
    assert listed(tmp_path, "math/*", split="validation") == ["math/val.jsonl"]
    assert listed(tmp_path, "dev_tools/*", split="train") == ["dev_tools/train.jsonl"]
    with pytest.raises(DataError, match="named for evaluation"):
        listed(tmp_path, "dev*/*")
    with pytest.raises(ConfigError, match=r"no file of .* is named as 'trian'"):
        listed(tmp_path, "**", split="trian")


def test_a_split_is_picked_by_its_own_word(tmp_path):
    names = {"dev": "a/dev-0.jsonl", "test": "test/example_holdout_0.jsonl", "validation": "validation/0.jsonl"}
    folder_of(tmp_path, *names.values())
    assert {split: listed(tmp_path, "**", split=split) for split in names} == {k: [v] for k, v in names.items()}


def test_a_folder_with_a_split_goes_to_datasets_if_that_can_read_it(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    saved(tmp_path / "a/train.jsonl", jsonl(RECORDS))
    saved(tmp_path / "a/test.jsonl", jsonl(RECORDS[5:]))
    assert read(tmp_path / "a", format="jsonl", split="train[:2]") == RECORDS[:2]
    names = ["a-test.tfrecord-00000-of-00001", "a-train.tfrecord-00000-of-00001"]
    assert listed(folder_of(tmp_path / "b", *names, "features.json", "metadata.json"), ".", split="train") == names[1:]
    for number, other in enumerate(["holdout.jsonl", "a.val.jsonl", "_temporary/0/a.jsonl"]):
        assert listed(folder_of(tmp_path / str(number), "a.jsonl", other), ".", split="train") == ["a.jsonl"]
    with pytest.raises(DataError, match="has 2 of 3 shards"):
        listed(folder_of(tmp_path / "d", "train-0-of-3.jsonl", "train-2-of-3.jsonl"), ".", split="train")
    withheld = {storage.identity(str(folder_of(tmp_path / "c", "0.jsonl", "1.jsonl") / "1.jsonl"), {})}
    (file,) = find_files(["c"], str(tmp_path), ReadOptions(split="train"), withheld).files
    assert file.path.endswith("c/0.jsonl")
    with pytest.raises(DataError, match=r"datasets would also load .*1.jsonl"):
        find_files(["c"], str(tmp_path), ReadOptions(format="datasets"), withheld)


@pytest.mark.parametrize(
    "names",
    [
        ["contest.jsonl", "latest.jsonl", "value.jsonl"],
        ["dev_forum.jsonl", "news.jsonl", "val_kilmer.jsonl"],
        ["Turing_test.txt", "a.txt"],
        ["a.py", "test/test_a.py"],
    ],
)
def test_words_that_mark_no_split(tmp_path, names):
    folder_of(tmp_path, *names)
    for split in (None, "train"):
        assert listed(tmp_path, "**", format="text" if names[0] == "a.py" else None, split=split) == names


def test_some_shards_may_be_meant(tmp_path):
    some = ["a-0-of-3.jsonl", "a-1-of-3.jsonl", "b-0-of-4.jsonl", "b-1-of-4.jsonl"]
    assert listed(folder_of(tmp_path, *some), "a-[01]*", "b*") == some
    with pytest.raises(DataError, match="lacks"):
        listed(tmp_path, "**/*.jsonl")


def test_only_what_databricks_has_committed_is_read(tmp_path):
    old, new, failed = (f"part-00000-tid-{job}-f3-0-c000.jsonl" for job in (1, 2, 3))
    folder_of(tmp_path, old, new, failed, "_started_1", "_started_2", "_started_3")
    saved(tmp_path / "_committed_1", jsonl([{"added": [old], "removed": []}]))
    saved(tmp_path / "_committed_2", jsonl([{"added": [new], "removed": [old]}]))
    assert listed(tmp_path, ".") == listed(tmp_path, "*.jsonl") == listed(tmp_path, ".", split="train") == [new]


def test_saved_datasets_follow_the_rule_of_splits(tmp_path):
    for name, split in (("a/one", "train"), ("a/two", "test"), ("b/train", None), ("b/val", None)):
        datasets.Dataset.from_list([{"text": name}], split=split).save_to_disk(tmp_path / name)
    for path, trained in (("a", "a/one"), ("b", "b/train"), ("b/*", "b/train")):
        with pytest.raises(DataError, match="named for evaluation"):
            read(tmp_path / path)
        assert read(tmp_path / path, split="train") == [{"text": trained}]
    assert read(tmp_path / "a/two") == read(tmp_path / "a/two", split="test") == [{"text": "a/two"}]
    datasets.DatasetDict(test=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "c")
    assert read(tmp_path / "c") == RECORDS
    with pytest.raises(ConfigError, match="has the splits test"):
        find_files(["c"], str(tmp_path), ReadOptions(), withheld=())


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_a_log_is_not_read_as_files(tmp_path, bucket, log, kind):
    folder_of(tmp_path / "t", "data/lang=en/0.parquet", log)
    fsspec.filesystem("memory").put(f"{tmp_path}/", bucket, recursive=True)
    for root in (tmp_path, bucket):
        for path, options in (("t", {}), ("t", {"split": "train"}), ("t/**/*.parquet", {}), ("t/data/lang=en", {})):
            with pytest.raises(DataError, match=f"a table of {kind}"):
                listed("", f"{root}/{path}", **options)


@pytest.mark.parametrize(
    "names",
    [
        ["a_inputs_document.bin", "a_targets_document.bin"],
        ["token_ids_0.npy", "labels_mask_0.npy"],
        ["inputs/0.npy", "labels/0.npy"],
        ["0.npy", "0_mask.npy"],
        ["a.source.txt", "a.target.txt"],
    ],
)
def test_parallel_files_are_not_read_as_unrelated(tmp_path, names):
    folder_of(tmp_path, *names, *(name.replace(".bin", ".idx") for name in names))
    for paths in (["."], names):
        with pytest.raises(DataError, match="look like parallel files"):
            listed(tmp_path, *paths)


def test_titles_that_look_parallel_by_chance(tmp_path):
    assert len(listed(folder_of(tmp_path, "Loss.txt", "Mask.txt", *(f"{n}.txt" for n in range(20))), ".")) == 22


def test_the_names_of_partitions_are_columns(tmp_path):
    base = tmp_path / "lr=0.1"
    table = pa.table({"text": ["a", "b", "c"], "split": ["train", "test", "train"], "topic": ["x/y z", "x", None]})
    pq.write_to_dataset(table, base / "d", partition_cols=["split", "topic"])
    assert sorted(read(base / "d/**", 1, split="all"), key=lambda record: record["text"]) == table.to_pylist()
    pipe = pipeline(base / "d", {"where": {"split": "train", "topic": "x/y z"}})
    assert batches(pipe) == batches(pipeline(saved(tmp_path / "a.jsonl", '{"text": "a"}')))
    assert readers.list_files([saved(base / "a.jsonl", "").name], str(base), ReadOptions())[0].columns == ()


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("https://me:SECRET@host:8/a b.jsonl?sig=SECRET#SECRET", "https://host:8/a b.jsonl"),
        ("HTTP://SECRET@host/a@b.jsonl#SECRET", "HTTP://host/a@b.jsonl"),
        ("s3://KEY:SE/CR@ET@bucket/a?.jsonl", "s3://bucket/a?.jsonl"),
        ("sftp://me@work.org:SECRET@host/a#1.txt", "sftp://host/a#1.txt"),
        ("abfs://box@account/a.csv?sv=1&sig=SECRET", "abfs://box@account/a.csv"),
        ("zip://*.csv::simplecache::https://[::1]:8/a.zip?SECRET", "zip://*.csv::simplecache::https://[::1]:8/a.zip"),
        ("https://h/a?s=SECRET, b?.txt, ftp://me:SECRET@h/c", "https://h/a, b?.txt, ftp://h/c"),
        ("http://host:80/a@b?to=SECRET@x", "http://host:80/a@b"),
        ("a\nb.txt", "a\\nb.txt"),
    ],
)
def test_a_path_is_shown_without_its_secrets(path, wanted):
    assert storage.shown(path) == wanted
    message = storage.without_secrets(f"403, url='{path.replace('a b', 'a%20b')}', key hidden", {"keys": ["hidden"]})
    assert "SECRET" not in message and "hidden" not in message


def test_format_picks_files_or_names_their_format(tmp_path):
    assert listed(folder_of(tmp_path / "a", "a.jsonl", "b.csv"), ".", format="csv") == ["b.csv"]
    assert listed(folder_of(tmp_path / "d", "a.jsonl", "a.jsonl.1"), ".", format="jsonl") == ["a.jsonl", "a.jsonl.1"]
    assert listed(folder_of(tmp_path / "b", "part-0", "README", "run.py"), ".", format="jsonl") == ["part-0"]
    assert listed(folder_of(tmp_path / "c", "a.md", "b.py"), "*.md", format="text") == ["a.md"]
    with pytest.raises(DataError, match="Set `format`"):
        listed(tmp_path, "b/part-0")


def test_patterns_and_names_that_look_like_them(tmp_path):
    base = folder_of(tmp_path / "run[1]", "s-08.jsonl", "s-09.jsonl", "s-10.jsonl", "t[0].jsonl")
    assert listed(base, "s-0*") == listed(base, "s-{08..09}.jsonl") == listed(base, "s-0{8,9}.jsonl")
    assert listed(base, "s-0*", "t[0].jsonl") == ["s-08.jsonl", "s-09.jsonl", "t[0].jsonl"]
    with pytest.raises(DataError, match=r"found no file at .*s-11.jsonl"):
        listed(base, "s-{08..11}.jsonl")
    with pytest.raises(ConfigError, match="for a Hugging Face dataset"):
        listed(base, "s-08.jsonl", split="train")


def test_links_and_pipes(tmp_path):
    folder_of(tmp_path, "data/a.jsonl", "elsewhere/b.jsonl")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    assert listed(tmp_path, "data") == ["data/a.jsonl", "data/more/b.jsonl"]
    (tmp_path / "data/gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(DataError, match=r"cannot read .*gone.jsonl"):
        listed(tmp_path, "data")
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(DataError, match="it is a pipe"):
        listed(tmp_path, "pipe.jsonl")


def test_a_megatron_pair_is_one_file_by_any_name(tmp_path):
    path = megatron(tmp_path / "a.bin", [[[1, 2]], [[3]]])
    assert [listed(tmp_path, name) for name in ("a", "a.bin", "a.idx", "a.*", "*.idx", ".")] == [["a.bin"]] * 6
    before = batches(pipeline(path, tokenizer=None))
    assert batches(pipeline(megatron(path, [[[1]], [[2, 3]]]), tokenizer=None)) != before


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_every_format_at_a_url(tmp_path, bucket):
    for name in NAMES:
        write(tmp_path, name, RECORDS)
    megatron(tmp_path / "a.bin", [[[1, 2]], [[3]]])
    fsspec.filesystem("memory").put(f"{tmp_path}/", bucket, recursive=True)
    for name in NAMES:
        assert read(f"{bucket}/{name}") == read(f"{bucket}/{name}", 200) == RECORDS
    assert read(f"{bucket}/a", 2) == [{"input_ids": [1, 2]}, {"input_ids": [3]}]


def test_folders_and_patterns_at_a_url(tmp_path, bucket):
    folder_of(tmp_path, "d/b.jsonl", "d/a/z.jsonl", "d/.oneshape/x.jsonl", "d/README.md", "e.jsonl")
    fsspec.filesystem("memory").put(f"{tmp_path}/", bucket, recursive=True)
    for path in ("d", "d/", "d/*", "d/**/*.jsonl", "?"):
        assert read(f"{bucket}/{path}") == [{"text": "d/a/z.jsonl"}, {"text": "d/b.jsonl"}]
    with pytest.raises(DataError, match="found no file at memory://"):
        read(f"{bucket}/*.csv")
    with pytest.raises(ConfigError, match=r"cannot open nowhere://a.jsonl"):
        read("nowhere://a.jsonl")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, body, status = self.server, self.server.body, 200
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.headers.get("Authorization") != "key":
            status, body = 403, b""
        elif not self.path.startswith("/a.jsonl"):
            status, body = 404, b""
        elif asked and server.failures:
            server.failures -= 1
            status, body = 503, b""
        elif asked and server.ranges:
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
            server.starts.append(int(asked[1]))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_WAITS", (0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.failures, server.ranges, server.starts = jsonl(RECORDS).encode(), 0, True, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_web_server_is_read_by_ranges_and_asked_again(server):
    url, key = f"{server.url}/a.jsonl?signature=secret", {"storage_options": {"headers": {"Authorization": "key"}}}
    server.failures = 2
    assert read(url, 300, **key) == RECORDS
    assert 599 in server.starts
    server.ranges = False
    assert read(url, 300, **key) == RECORDS
    server.failures = 3
    with pytest.raises(DataError, match=r"cannot read http://[\d.:]+/a.jsonl: HTTP status 503"):
        read(url, **key)
    with pytest.raises(DataError, match=r"a.jsonl: HTTP status 403. Check the URL and `storage_options`"):
        read(url)
    with pytest.raises(DataError, match="found no file at"):
        read(f"{server.url}/b.jsonl", **key)
