"""Which files a path stands for, on this machine and at a URL."""

import http.server
import os
import re
import threading
import uuid

import fsspec
import pytest
from reader_support import NAMES, batches, jsonl, megatron, pipeline, read, saved, write

from oneshape import Pipeline, readers
from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs import storage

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


def test_what_might_be_data_is_named_in_one_warning(tmp_path, caplog):
    folder_of(tmp_path, "a.txt", ".b.txt", "README.txt", "c.txt.bak")
    assert listed(tmp_path, ".") == ["a.txt"]
    (warning,) = caplog.messages
    assert "not reading .b.txt, README.txt, c.txt.bak" in warning
    assert listed(tmp_path, ".b.txt", "README.txt", ".b*") == [".b.txt", "README.txt", ".b.txt"]


@pytest.mark.parametrize(
    ("names", "finding"),
    [
        (["a.jsonl", "b.csv"], r"several formats: csv \(b.csv\), jsonl \(a.jsonl\)"),
        (["a.jsonl", "a.jsonl.gz"], "two copies of one file"),
        (["train.jsonl", "test.jsonl"], r"to train on \(train.jsonl\) and to evaluate on \(test.jsonl\)"),
        (["part-0"], "found no data file .* only part-0"),
    ],
)
def test_a_folder_in_doubt_is_an_error(tmp_path, names, finding):
    with pytest.raises(DataError, match=finding):
        listed(folder_of(tmp_path, *names), ".")
    assert listed(tmp_path, *names, format="jsonl") == names


def test_format_picks_files_or_names_their_format(tmp_path):
    assert listed(folder_of(tmp_path / "a", "a.jsonl", "b.csv"), ".", format="csv") == ["b.csv"]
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
