"""Preparing under SIGKILL, a full disk and company."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import store_faults
from store_support import (
    SHARD_BYTES,
    configuration,
    documents,
    files_in,
    jsonl,
    load,
    prepare_both,
    python,
    small_shards,  # noqa: F401
    trained_on,
    write_inputs,
)

from oneshape.core.errors import StoreError

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture(scope="module")
def aftermath(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    write_inputs(folder)
    return folder, [json.loads(line) for line in python(store_faults.__file__, folder).splitlines()]


def finish(folder, cache):
    """Prepares again, and returns how many files of finished shards were kept."""
    finished = [path for note in cache.glob("stores/*/0*.json") for path in note.parent.glob(f"{note.stem}.*")]
    before = [(path.stat().st_ino, path.stat().st_mtime_ns) for path in finished]
    prepare_both(folder, cache)
    assert files_in(cache) == files_in(folder / "unbroken")
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in finished] == before
    return len(finished)


def test_a_run_that_was_killed_at_any_point_is_finished_by_the_next(aftermath):
    folder, _ = aftermath
    caches = list(folder.glob("killed-*"))
    assert len(caches) == len(files_in(folder / "unbroken")) + 1
    assert len(list(folder.glob("killed-*/stores/**/.*.partial"))) >= len(caches) - 1
    assert len({finish(folder, cache) for cache in caches}) == 6  # From none to all five shards.


def test_a_full_disk_is_reported_and_the_next_run_finishes(aftermath):
    folder, lines = aftermath
    errors = {line["room"]: line["error"] for line in lines if "room" in line}
    assert len(errors) == 8
    assert not list(folder.glob("full-*/**/.*.partial"))
    for room, error in errors.items():
        assert f"cannot write to {folder}/full-{room}/stores/" in error
        assert "File too large" in error and "finished shards are kept" in error
    kept = [finish(folder, folder / f"full-{room}") for room in errors]
    assert kept[0] == 0 < kept[-1]


def test_hosts_that_start_together_write_each_file_once(aftermath):
    folder, lines = aftermath
    assert files_in(folder / "together") == files_in(folder / "unbroken")
    assert sorted(line["wrote"] for line in lines if "wrote" in line) == sorted(files_in(folder / "unbroken"))
    expected = load(folder / "tokens.jsonl", folder / "unbroken")[1]["input_ids"].sum()
    assert [line["batch"] for line in lines if "batch" in line] == [expected] * 4


UNGUARDED_SCRIPT = f"""
import json, sys
import loky, oneshape, psutil
from oneshape.prepare import stores
from oneshape.prepare import workers

print("started")
stores.SMALLEST_SHARD, workers._WORTH_PROCESSES, loky.cpu_count = {SHARD_BYTES}, 0, lambda: 2
pipe = oneshape.Pipeline.from_config(json.loads(sys.argv[1]))
print(json.dumps(pipe.position(3)))
print(psutil.Process().cpu_times().children_user > 0)
"""


def test_a_script_with_no_main_guard_writes_the_same_store_on_several_processes(tmp_path):
    for host in ("one", "several"):
        (tmp_path / host).mkdir()
        (tmp_path / host / "data.jsonl").write_text(jsonl({"text": str(ids)} for ids in documents(300)))
    (tmp_path / "train.py").write_text(UNGUARDED_SCRIPT)
    pipe = load(tmp_path / "one/data.jsonl", tmp_path / "one", tokenizer="bytes")
    config = configuration(tmp_path / "several/data.jsonl", tmp_path / "several", tokenizer="bytes")
    started, position, had_children = python(tmp_path / "train.py", json.dumps(config)).splitlines()
    assert (started, had_children) == ("started", "True")
    assert files_in(tmp_path / "several", origins=False) == files_in(tmp_path / "one", origins=False)
    assert pipe.resume(json.loads(position)).position(0) == pipe.position(3)


@contextmanager
def read_only(folder):
    """Permissions do not bind root, which therefore acts as nobody meanwhile."""
    paths, user = [folder, *folder.rglob("*")], os.geteuid()
    for path in paths:
        path.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        for path in paths:
            path.chmod(0o755)


def test_a_read_only_cache_serves_its_store_for_any_row_length():
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), documents(90)
        (folder / "data.jsonl").write_text(jsonl(rows))
        (folder / "other.jsonl").write_text(jsonl(rows[1:]))
        load(folder / "data.jsonl", folder / "cache")
        writable = load(folder / "data.jsonl", folder / "elsewhere", collator={"length": 48})
        assert trained_on(writable) == sorted(rows)
        before = files_in(folder / "cache")
        with read_only(folder):
            assert trained_on(load(folder / "data.jsonl", folder / "cache")) == sorted(rows)
            pipe = load(folder / "data.jsonl", folder / "cache", collator={"length": 48})
            assert trained_on(pipe) == sorted(rows)
            assert pipe.position(2) == writable.position(2)
            with pytest.raises(StoreError, match=r"cannot write to .*Permission denied.*set `cache`"):
                load(folder / "other.jsonl", folder / "cache")
        assert files_in(folder / "cache") == before


LONG_RUN = """
import json, sys
import oneshape, psutil

pipe = oneshape.Pipeline.from_config(json.loads(sys.argv[1]))
dataset = pipe.dataset()
for step in range(105_001):
    dataset[step]
    if step in (5_000, 105_000):
        print(psutil.Process().memory_info().rss, sys.getallocatedblocks())
"""


def test_memory_is_steady_over_100_000_steps(tmp_path):
    (tmp_path / "data.jsonl").write_text(jsonl(documents(200)))
    config = configuration(tmp_path / "data.jsonl", tmp_path, batch_size=2, epochs=None)
    early, late = (map(int, line.split()) for line in python("-c", LONG_RUN, json.dumps(config)).splitlines())
    resident, objects = (after - before for before, after in zip(early, late, strict=True))
    assert resident < 2**20  # Ten bytes a step.
    assert objects < 2000
