"""The disk cache: large reads, made once, within a bound, and never a wrong byte."""

import collections
import errno
import gc
import json
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import gcs_emulator
import numpy as np
import pytest
from reader_support import megatron
from store_support import blob, blob_store, documents, jsonl, load, payloads_of, store_of, trained_on

from oneshape import Pipeline
from oneshape.core.errors import ConfigError, StoreError
from oneshape.prepare import stores
from oneshape.store import copies, disk_cache
from oneshape.store.copies import recent

TOKENS = "column.input_ids.npy"
STEPS = range(0, 200, 20)


def upload(gcs, folder, url):
    for path in folder.rglob("*"):
        if path.is_file():
            gcs.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())


class Corpus:
    """A store on disk, and pipelines over copies of it in buckets."""

    def __init__(self, gcs, folder, count, seed=0):
        megatron(folder / "data.bin", [[ids] for ids in documents(count, seed, longest=1000)])
        self.keys = {"collator": {"length": 1024}, "batch_size": 4, "epochs": None}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stores, "SMALLEST_SHARD", 3 * 2**20)
            self.local = load(folder / "data.bin", folder, **self.keys)
        (self.store,) = (folder / "stores").iterdir()
        self.gcs = gcs
        self.url = self.uploaded()
        self.token_bytes = sum(path.stat().st_size for path in self.store.glob(f"*.{TOKENS}"))

    def uploaded(self):
        upload(self.gcs, self.store, url := f"{self.gcs.new_bucket()}/store")
        return url

    def config(self, url=None, **keys):
        return {"sources": [url or self.url], "storage_options": self.gcs.options} | self.keys | keys

    def open(self, url=None, **keys):
        """As in a process that has just started."""
        pipe = Pipeline.from_config(self.config(url, **keys))
        recent.clear()
        self.gcs.reset()
        return pipe

    def check(self, pipe, steps=STEPS):
        for step in steps:
            np.testing.assert_equal(pipe[step], self.local[step])


@pytest.fixture(scope="module")
def corpus(emulator, tmp_path_factory):
    """A shard with two chunks of tokens, and one with less than a chunk."""
    made = Corpus(emulator, tmp_path_factory.mktemp("corpus"), 4000)
    assert sorted(path.stat().st_size // copies.CHUNK for path in made.store.glob(f"*.{TOKENS}")) == [0, 1]
    return made


@pytest.fixture(scope="module")
def other(emulator, tmp_path_factory):
    return Corpus(emulator, tmp_path_factory.mktemp("other"), 300, seed=1)


def reads(gcs, suffix=".npy"):
    return [request for request in gcs.requests if request.kind == "read" and request.url.endswith(suffix)]


def large_reads(gcs):
    return sum(size > 2**16 for size in gcs.sent)


def kept(folder):
    return sorted(folder.glob("*-*-*"), key=lambda path: path.stat().st_size)


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in kept(folder))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_store_that_fits_is_fetched_once_in_large_reads_and_never_after_a_restart(gcs, corpus, caplog):
    corpus.check(corpus.open(), range(200))
    assert len(set(gcs.requests)) == len(gcs.requests) < 20 and large_reads(gcs) == 3
    assert corpus.token_bytes <= sum(gcs.sent) < 1.05 * corpus.token_bytes
    restarted = corpus.open()
    corpus.check(restarted, range(1000, 1020))
    corpus.check(pickle.loads(pickle.dumps(restarted)), range(2000, 2020))
    assert not gcs.requests and not warnings(caplog)


def test_a_size_of_zero_touches_no_disk_and_no_size_changes_a_position(gcs, corpus, disk_cache_folder):
    corpus.check(off := corpus.open(disk_cache_gb=0), STEPS[:3])
    assert not large_reads(gcs) and not disk_cache_folder.parent.exists()
    assert off.position(5) == corpus.open(disk_cache_gb=3).position(5) == corpus.open().position(5)
    with pytest.raises(ConfigError, match="disk_cache_gb"):
        corpus.open(disk_cache_gb=-1)


def test_a_store_that_does_not_fit_costs_one_small_read_an_example(gcs, corpus, caplog, disk_cache_folder):
    corpus.check(corpus.open(disk_cache_gb=0))
    without = len(gcs.requests)
    corpus.check(pipe := corpus.open(disk_cache_gb=0.003))
    assert not large_reads(gcs) and len(gcs.requests) < without and on_disk(disk_cache_folder) < 200_000
    (warning,) = warnings(caplog)
    assert TOKENS in warning and "disk_cache_gb" in warning
    recent.clear()
    gcs.reset()
    examples = pipe[1]["segment_ids"].max(axis=1).sum()
    assert 0 < len(reads(gcs, TOKENS)) == len(gcs.requests) <= examples


def test_copies_in_use_stay_and_the_longest_unused_make_room(gcs, corpus, disk_cache_folder):
    """There is room for two of three stores."""
    urls, size = [corpus.uploaded() for _ in range(3)], 2.5 * corpus.token_bytes / 1e9
    pipes = [corpus.open(url, disk_cache_gb=size) for url in urls]
    for step in STEPS:
        for pipe in pipes:
            corpus.check(pipe, [step])
    assert large_reads(gcs) == 6 and on_disk(disk_cache_folder) <= size * 1e9
    del pipes, pipe
    gc.collect()
    for url, fetched in ((urls[0], 0), (urls[2], 3), (urls[0], 0), (urls[1], 3)):
        corpus.check(corpus.open(url, disk_cache_gb=size))
        assert large_reads(gcs) == fetched and on_disk(disk_cache_folder) <= size * 1e9
        gc.collect()
        # A file's time is no finer than the kernel's tick.
        time.sleep(0.02)


HOST = """
import json, sys, zlib, oneshape
pipes = [oneshape.Pipeline.from_config(config) for config in json.loads(sys.argv[1])]
print(flush=True)
input()
print(zlib.crc32(b"".join(pipe[step]["input_ids"] for pipe in pipes for step in range(0, 200, 20))), flush=True)
input()
"""


def start(*configs):
    command = [sys.executable, "-c", HOST, json.dumps(configs)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def test_processes_share_each_fetch_and_one_bound_and_outlive_one_that_is_killed(gcs, corpus, disk_cache_folder):
    """Three processes want two stores in different orders, and there is room for one."""
    size, asked, killed = 1.5 * corpus.token_bytes / 1e9, threading.Event(), threading.Event()
    first, second = (corpus.config(corpus.uploaded(), disk_cache_gb=size) for _ in range(2))

    def hold_back(request):
        if request.url.endswith(TOKENS) and not asked.is_set():
            asked.set()
            killed.wait(60)
        # Slow answers see to it that the processes want a chunk at the same time.
        time.sleep(0.3 * (request.url.endswith(TOKENS) and request.range.startswith("bytes=0-")))

    with start(first) as victim, start(first, second) as one, start(second, first) as two:
        try:
            assert [host.stdout.readline() for host in (victim, one, two)] == ["\n"] * 3
            gcs.fault = hold_back
            victim.stdin.write("\n")
            assert asked.wait(60)
            victim.kill()
            victim.wait()
            before = len(gcs.requests)
            killed.set()
            for host in (one, two):
                host.stdin.write("\n")
            expected = zlib.crc32(b"".join(corpus.local[step]["input_ids"] for step in [*STEPS, *STEPS]))
            assert [int(host.stdout.readline()) for host in (one, two)] == [expected] * 2
            cached = [r for r in gcs.requests[before:] if r.url.startswith(first["sources"][0])]
            assert max(collections.Counter(cached).values()) == 1
            # They have finished but still have the stores open, so this process cannot take their room.
            corpus.check(corpus.open(disk_cache_gb=size))
            assert not large_reads(gcs) and corpus.token_bytes < on_disk(disk_cache_folder) <= size * 1e9
        finally:
            for host in (victim, one, two):
                host.kill()
    corpus.check(corpus.open(disk_cache_gb=size))
    assert large_reads(gcs) == 3


def test_threads_share_each_fetch(gcs, corpus):
    pipe = corpus.open()
    gcs.fault = lambda request: time.sleep(0.02)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda step: corpus.check(pipe, [step]), STEPS))
    assert len(set(gcs.requests)) == len(gcs.requests)


def test_a_process_forked_during_a_fetch_reads_its_result(gcs, other):
    pipe, asked, forked = other.open(), threading.Event(), threading.Event()
    expected = other.local[0]["input_ids"]
    gcs.fault = lambda request: (asked.set(), forked.wait(60), None)[2] if request.url.endswith(TOKENS) else None
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(other.check, pipe, [0])
        assert asked.wait(60)
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                os._exit(int((pipe[0]["input_ids"] != expected).any()))
            finally:
                os._exit(2)
        time.sleep(0.2)
        forked.set()
        reading.result()
    assert os.waitpid(child, 0)[1] == 0 and len(reads(gcs, TOKENS)) == 1


def flip(path):
    data = np.fromfile(path, np.uint8)
    data[::1000] ^= 1
    data.tofile(path)


@pytest.mark.parametrize(
    "harm",
    [
        flip,
        lambda path: os.truncate(path, path.stat().st_size // 3),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.write_bytes(path.read_bytes()[4104:] + path.read_bytes()[:4104]),
        lambda path: shutil.copy(kept(path.parent)[0], path.parent / "ledger") and path.unlink(),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["flipped", "cut", "zeroed", "shifted", "deleted with the ledger spoilt", "folder deleted"],
)
def test_damage_under_a_running_job_is_mended(gcs, other, disk_cache_folder, harm):
    other.check(pipe := other.open())
    harm(kept(disk_cache_folder)[-1])
    other.check(pipe)
    assert len(reads(gcs, TOKENS)) == 2
    other.check(other.open())
    assert not reads(gcs, TOKENS)


def test_a_chunk_that_never_stays_is_not_fetched_for_every_example(gcs, other, disk_cache_folder):
    pipe = other.open()
    for step in STEPS[:6]:
        other.check(pipe, [step])
        os.truncate(max(disk_cache_folder.glob("*-*-*"), key=lambda path: int(path.name.rpartition("-")[2])), 0)
    assert large_reads(gcs) == 2


@pytest.mark.parametrize("size", [None, 0.003])
def test_what_is_harmed_on_the_way_is_not_kept(gcs, corpus, size):
    pipe = corpus.open(disk_cache_gb=size)
    gcs.fault = lambda request: "flip" if reads(gcs, request.url) == [request] else None
    corpus.check(pipe, STEPS[:6])
    gcs.reset()
    corpus.check(corpus.open(disk_cache_gb=size), STEPS[:6])
    # Where the tokens do not fit, one more request looks for a copy in the order of training.
    assert len(gcs.requests) == len(reads(gcs, TOKENS)) + bool(size) and bool(reads(gcs, TOKENS)) == bool(size)


def test_verify_reads_the_bucket_and_not_the_copy(gcs, other):
    other.check(pipe := other.open(url := other.uploaded()))
    name = f"{url}/000000.{TOKENS}"
    gcs.put(name, gcs.get(name)[:300] + b"??" + gcs.get(name)[302:])
    with pytest.raises(StoreError, match=f"{name} is damaged"):
        store_of(pipe).verify()


def test_another_store_under_the_same_url_is_not_mistaken_for_it(gcs, tmp_path):
    """The stores differ in one token, so that all their files have the same names and sizes."""
    url, made = f"{gcs.new_bucket()}/store", []
    for token in (7, 8, 9):
        (tmp_path / "data.jsonl").write_text(jsonl([[1, token, 3]]))
        made.append(tmp_path / store_of(load(tmp_path / "data.jsonl", tmp_path)).folder.path)
    for token, store in zip((7, 8), made, strict=False):
        upload(gcs, store, url)
        assert trained_on(load(url, tmp_path, storage_options=gcs.options)) == [[1, token, 3]]
    with gcs_emulator.running() as elsewhere:
        elsewhere.buckets.add(url.split("/")[2])
        upload(elsewhere, made[2], url)
        assert trained_on(load(url, tmp_path, storage_options=elsewhere.options)) == [[1, 9, 3]]


def test_payloads_are_fetched_once_and_a_harmed_chunk_is_replaced(gcs, tmp_path):
    sizes = [0, 3_000_000, *range(50_000, 50_030)]
    (tmp_path / "data.jsonl").write_text(jsonl({"size": size} for size in sizes))
    blob_store(tmp_path / "data.jsonl", tmp_path)
    upload(gcs, tmp_path, url := gcs.new_bucket())
    store = blob_store(tmp_path / "data.jsonl", url, gcs.options)
    gcs.reset()
    gcs.fault = lambda request: "flip" if reads(gcs, ".array_record") == [request] else None
    assert payloads_of(store.cached(None)) == list(map(blob, sizes))
    assert len(reads(gcs, ".array_record")) == 3 + 1
    store.cached(None).prefetch(np.arange(len(sizes)))
    gcs.reset()
    recent.clear()
    (restarted := store.cached(None)).prefetch(np.arange(len(sizes)))
    assert payloads_of(restarted) == list(map(blob, sizes)) and not gcs.requests


def test_megatron_files_are_fetched_once_and_again_if_they_were_overwritten(gcs, tmp_path, disk_cache_folder):
    url, rows = gcs.new_bucket(), documents(200)
    (tmp_path / "in").mkdir()
    megatron(tmp_path / "in" / "a.bin", [[ids] for ids in rows])
    upload(gcs, tmp_path / "in", url)

    def started():
        pipe = load("", tmp_path, sources=[{"path": f"{url}/a.bin", "in_place": True}], storage_options=gcs.options)
        gcs.reset()
        return pipe

    pipe, sound = started(), gcs.get(f"{url}/a.bin")
    gcs.put(f"{url}/a.bin", bytes(len(sound)))
    assert not pipe[0]["input_ids"].any()
    gcs.put(f"{url}/a.bin", sound)
    assert trained_on(started()) == sorted(rows) and len(reads(gcs, ".bin")) == 1
    assert trained_on(started()) == sorted(rows) and not reads(gcs, ".bin")
    flip(kept(disk_cache_folder)[-1])
    assert trained_on(started()) == sorted(rows) and len(reads(gcs, ".bin")) == 1


def assert_falls_back(gcs, corpus, caplog, reason, large=0):
    corpus.check(corpus.open(), STEPS[:5])
    (warning,) = warnings(caplog)
    assert reason in warning and disk_cache.FOLDER_VARIABLE in warning and large_reads(gcs) <= large


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_is_given_up_with_one_warning(gcs, other, caplog, monkeypatch, code):
    write = os.pwrite

    def failing(file, data, at):
        if len(data) > 2**16:
            return write(file, data[: 2**14], at) if not at else failing_now()
        return write(file, data, at)

    def failing_now():
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "pwrite", failing)
    assert_falls_back(gcs, other, caplog, os.strerror(code), large=1)


def test_a_folder_that_cannot_be_made_is_given_up(gcs, other, caplog, disk_cache_folder):
    disk_cache_folder.parent.write_text("")
    assert_falls_back(gcs, other, caplog, "Not a directory")


@pytest.mark.parametrize("kind", ["writable", "link", "owned"])
def test_a_folder_that_another_user_controls_is_not_used(gcs, other, caplog, disk_cache_folder, monkeypatch, kind):
    (theirs := disk_cache_folder.with_name("oneshape-4321")).mkdir(0o700, parents=True)
    if kind == "writable":
        theirs = theirs.rename(disk_cache_folder)
        theirs.chmod(0o777)
    elif kind == "link":
        disk_cache_folder.symlink_to(theirs)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert_falls_back(gcs, other, caplog, "another user")
    assert not list(theirs.iterdir())


def test_by_default_it_is_a_private_folder_in_the_users_cache(gcs, other, monkeypatch, tmp_path):
    monkeypatch.delenv(disk_cache.FOLDER_VARIABLE)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    other.check(other.open(), [0])
    (folder,) = tmp_path.glob(".cache/oneshape-*")
    assert kept(folder) and not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(
    ("free", "size", "fits"), [(2.6, None, True), (1.9, None, False), (1.9, 50, True), (1.4, 50, False)]
)
def test_it_takes_half_of_the_free_space_or_when_asked_all_but_a_reserve(gcs, other, monkeypatch, free, size, fits):
    monkeypatch.setattr(disk_cache, "LEFT_FREE", other.token_bytes // 2)
    monkeypatch.setattr(disk_cache.DiskCache, "_free", lambda self: int(free * other.token_bytes))
    other.check(other.open(disk_cache_gb=size), [0])
    assert large_reads(gcs) == fits


def test_it_stops_growing_when_others_fill_the_disk(gcs, other, caplog, monkeypatch):
    def fill(request):
        if request.url.endswith("ends.input_ids.npy"):
            monkeypatch.setattr(disk_cache.DiskCache, "_free", lambda self: disk_cache.LEFT_FREE - 1)

    pipe, gcs.fault = other.open(), fill
    other.check(pipe, STEPS[:3])
    assert not large_reads(gcs) and ["less than 1 GB free" in warning for warning in warnings(caplog)] == [True]


def test_many_sources_do_not_each_list_the_folder(gcs, other, monkeypatch):
    pipe, listed, entries = other.open(sources=[other.uploaded() for _ in range(8)]), [], disk_cache.DiskCache._entries
    gc.collect()
    monkeypatch.setattr(disk_cache.DiskCache, "_entries", lambda self: listed.append(self) or entries(self))
    pipe[0], pipe[1]
    assert large_reads(gcs) == 8 and len(listed) == 1
