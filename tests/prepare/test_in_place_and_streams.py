"""Megatron's files where they lie, and large compressed files."""

import gzip
import pickle
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from reader_support import megatron
from store_support import (
    configuration,
    documents,
    files_in,
    jsonl,
    load,
    small_shards,  # noqa: F401
    store_of,
    trained_on,
)

from oneshape import DataError, OneshapeError, StoreError
from oneshape.assemble import Assembler
from oneshape.config import load_config
from oneshape.prepare import workers
from oneshape.prepare.job import Outcome, Task
from oneshape.prepare.workers import Pool, in_order

pytestmark = pytest.mark.usefixtures("small_shards")


def in_place(folder, cache="index", **keys):
    return load("", folder / cache, sources=[{"path": folder / "*.bin", "in_place": True}], **keys)


@pytest.fixture
def tokens(tmp_path):
    megatron(tmp_path / "a.bin", [[ids[:1], ids[1:]] for ids in documents(600, longest=150)] + [[]])
    megatron(tmp_path / "b.bin", [[], *([[70_000, *ids]] for ids in documents(9))], "<i4")
    megatron(tmp_path / "c.bin", [[ids] for ids in documents(3, seed=1)])
    return tmp_path


@pytest.mark.parametrize("keys", [{"packing": "concat"}, {"overflow": "split", "validation": {"holdout": 0.2}}])
def test_files_in_place_give_the_batches_and_take_the_positions_of_a_copy(tokens, keys):
    copied, indexed = load(tokens / "*.bin", tokens / "copy", **keys), in_place(tokens, **keys)
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(indexed.dataset()))), list(copied))
    np.testing.assert_equal(list(indexed.resume(copied.position(3))), list(copied)[3:])
    assert not [name for name in files_in(tokens / "index") if "column" in name]
    assert store_of(indexed).place(605) == store_of(copied).place(605)


def test_a_file_that_changes_in_place_is_found_by_verify_and_at_the_next_start(tokens):
    first = in_place(tokens, packing="concat")
    store_of(first).verify()
    (tokens / "c.bin").write_bytes((tokens / "c.bin").read_bytes()[::-1])
    with pytest.raises(StoreError, match=r"c\.bin has changed"):
        store_of(first).verify()
    assert store_of(in_place(tokens, packing="concat")).folder != store_of(first).folder
    (tokens / "c.bin").write_bytes(b"")
    with pytest.raises(StoreError, match=r"c\.bin has changed"):
        list(first)


def test_what_cannot_be_read_in_place_is_refused(tokens):
    (tokens / "a.jsonl").write_text(jsonl(documents(2)))
    index = store_of(in_place(tokens, packing="concat")).folder.path
    for keys, message in [
        ({"sources": [{"path": tokens / "a.jsonl", "in_place": True}]}, "expected Megatron's"),
        ({"sources": [index]}, "only the index"),
    ]:
        with pytest.raises(OneshapeError, match=message):
            load("", tokens / "cache", **keys)
    with pytest.raises(OneshapeError, match="does not go with the collator llama"):
        in_place(tokens, collator={"name": "llama", "length": 256})
    with pytest.raises(DataError, match=r"document 1: .*token id.*unset in_place"):
        in_place(tokens, tokenizer="bytes", on_error="skip")


def done(value):
    future = Future()
    future.set_result(value)
    return future


def test_compressed_files_give_one_store_whoever_unpacks_them(tmp_path):
    parts = [documents(300, seed) for seed in range(3)]
    for number, part in enumerate(parts):
        (tmp_path / f"{2 * number}.jsonl.gz").write_bytes(gzip.compress(jsonl([*part, {"input_ids": "?"}]).encode()))
        (tmp_path / f"{2 * number + 1}.jsonl").write_text(jsonl([[number, number]]))
    streams = {}
    for width in (2, 16):

        @contextmanager
        def workers(job, size, width=width):
            def submit(task):
                streams[width] = streams.get(width, 0) + bool(task.stream)
                return done(job(pickle.loads(pickle.dumps(task))))

            yield Pool(submit, width)

        config = load_config(configuration(tmp_path / "*.jsonl*", tmp_path / f".{width}", on_error="skip"))
        store = Assembler(config, workers).table(config.sources[0]).store
    assert streams == {2: 3, 16: 0} and files_in(tmp_path / ".2") == files_in(tmp_path / ".16")
    assert [place.rpartition("/")[2] for place, _ in store.skips()] == [f"{n}.jsonl.gz, line 301" for n in (0, 2, 4)]
    pipe = load(tmp_path / "*.jsonl*", tmp_path / ".2", on_error="skip")
    assert trained_on(pipe) == sorted([*parts[0], *parts[1], *parts[2], [0, 0], [1, 1], [2, 2]])
    with pytest.raises(DataError, match=r"0\.jsonl\.gz, line 301"):
        load(tmp_path / "*.jsonl*", tmp_path / ".stopping")


def outcome_of(number, payload=0):
    return Outcome([{"number": number, "arrays": {}, "payload": ["", payload, ""]}])


@pytest.mark.parametrize(("guessed", "needed", "first", "later"), [(100, 100, 5, 5), (250, 50, 2, 10), (1, 1, 12, 12)])
def test_no_more_shards_are_under_way_than_the_temporary_folder_has_room_for(
    monkeypatch, guessed, needed, first, later
):
    monkeypatch.setattr(workers.shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    widths, futures = [], []

    def finish_one(running, return_when):
        widths.append(len(running))
        (future := min(running, key=futures.index)).set_result(outcome_of(futures.index(future), needed))
        return {future}, running - {future}

    def tasks():
        yield from (Task(number, [], {}) for number in range(40))
        while running := {future for future in futures if not future.done()}:
            finish_one(running, None)

    monkeypatch.setattr(workers, "wait", finish_one)
    pool = Pool(lambda task: futures.append(Future()) or futures[-1], 12)
    assert [outcome.shards[0]["number"] for _, outcome in in_order(pool, tasks(), guessed)] == list(range(40))
    assert (widths[0], max(widths)) == (first, later)


def test_a_slow_task_holds_up_no_other():
    slow = Future()

    def submit(task):
        if task.shard == 9:
            slow.set_result(outcome_of(0))
        return slow if task.shard == 0 else done(outcome_of(task.shard))

    outcomes = in_order(Pool(submit, 2), (Task(number, [], {}) for number in range(10)))
    assert [outcome.shards[0]["number"] for _, outcome in outcomes] == list(range(10))
