"""Small inputs for the tests of the store, and ways to compare what is made of them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oneshape
from oneshape.config import SourceConfig
from oneshape.core.examples import Ragged
from oneshape.fs.bucket import folder_at
from oneshape.prepare import stores
from oneshape.store.digest import example_hash
from oneshape.store.shard import Encoded

SHARD_BYTES = 4096


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(stores, "SMALLEST_SHARD", SHARD_BYTES)


def documents(count, seed=0, longest=30):
    random = np.random.default_rng(seed)
    return [random.integers(1000, 10_000, random.integers(2, longest)).tolist() for _ in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row if isinstance(row, dict) else {"input_ids": row}) + "\n" for row in rows)


def configuration(path, cache, **keys):
    return {"sources": [str(path)], "cache": str(cache), "collator": {"length": 64}, "batch_size": 4} | keys


def load(path, cache, **keys):
    return oneshape.Pipeline.from_config(configuration(path, cache, **keys))


def store_of(pipe):
    return pipe._schedule.sources[0].table.store


def trained_on(pipe):
    """The documents in a pipeline's batches, sorted."""
    return sorted(
        ids[segments == segment].tolist()
        for batch in pipe
        for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for segment in range(1, segments.max() + 1)
    )


def files_in(cache, origins=True):
    """The bytes of every file of the stores and their plans, hidden ones too. `origins` hold the inputs' paths."""
    paths, left_out = Path(cache).glob("stores/**/*"), [".lock"] if origins else [".lock", "origin.json"]
    return {str(p.relative_to(cache)): p.read_bytes() for p in paths if p.is_file() and p.name not in left_out}


def python(*arguments, **options):
    """The output of a new process, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def blob(size):
    return np.random.default_rng(size).bytes(size)


class BlobEncoder:
    """Gives a record `{"size": N}` a payload of N bytes. One that names a `file` has that file's bytes."""

    takes_files, records_at_once = True, 512

    @property
    def identity(self):
        return {"name": "blobs"}

    def referenced_files(self, record, path):
        return [record["file"]] if "file" in record else []

    def encode(self, records, path, trial, places):
        payloads = [Path(r["file"]).read_bytes() if "file" in r else blob(r["size"]) for r in records]
        numbers, hashes = np.zeros(len(records), np.int64), [example_hash({"payload": each}) for each in payloads]
        columns = {"input_ids": Ragged(np.tile([1, 2], len(records)), numbers + 2)}
        stored = [each or None for each in payloads]
        return Encoded(numbers, hashes, columns, {"tokens": numbers + 2}, stored, {"blob"}, {}), range(len(records)), {}


def blob_store(path, cache, storage_options=None):
    collator = oneshape.collators.get("causal_lm", length=8)
    folder = folder_at(str(cache), "", storage_options or {})
    return stores.prepare_store(SourceConfig(path=str(path)), BlobEncoder(), collator, base="", cache=folder)


def payloads_of(store):
    places = zip(*store.locate(np.arange(len(store))), strict=True)
    return [store.payloads.read(int(shard), int(index)) or b"" for shard, index in places]


def write_inputs(folder):
    """Three shards of tokens, and two of payloads."""
    (folder / "tokens.jsonl").write_text(jsonl(documents(90)))
    (folder / "blobs.jsonl").write_text(jsonl({"size": 500 + 700 * n, "note": "." * 700} for n in range(8)))


def prepare_both(folder, cache):
    return load(folder / "tokens.jsonl", cache), blob_store(folder / "blobs.jsonl", cache)
