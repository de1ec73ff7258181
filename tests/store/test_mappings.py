"""A process maps a bounded number of files, however many its sources have."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from reader_support import megatron
from store_support import configuration, documents, jsonl

from oneshape import Pipeline, StoreError
from oneshape.fs.folder import Folder
from oneshape.prepare import stores
from oneshape.store import sharded_array
from oneshape.store.array_file import write_array
from oneshape.store.sharded_array import ShardedArray


def mapped_below(folder):
    return sum(str(folder) in line for line in Path("/proc/self/maps").read_text().splitlines())


def allow(monkeypatch, kept):
    gc.collect()
    monkeypatch.setattr(sharded_array, "KEPT_MAPPINGS", len(sharded_array._sizes) + kept)
    monkeypatch.setattr(sharded_array, "PASSING_MAPPINGS", 3)


@pytest.fixture
def column(tmp_path):
    random, folder = np.random.default_rng(0), Folder(str(tmp_path))
    parts = [random.integers(0, 2 ** (8 + 14 * (n % 3)), 3000) for n in range(20)]
    names = [f"{n}.npy" for n in range(20)]
    return parts, ShardedArray(folder, names, [write_array(folder, *each) for each in zip(names, parts, strict=True)])


@pytest.mark.parametrize("kept", [0, 7])
def test_threads_read_the_right_values_past_the_budget(column, tmp_path, monkeypatch, kept):
    parts, array = column
    allow(monkeypatch, kept)

    def read(seed):
        file, start, count = np.random.default_rng(seed).integers(0, [[20], [2000], [seed % 5 * 200 + 2]], (3, 25))
        expected = np.concatenate([parts[f][s : s + n] for f, s, n in zip(file, start, count, strict=True)])
        np.testing.assert_array_equal(array.gather(file, start, count), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read, range(100)))
    assert mapped_below(tmp_path) <= kept + 3 * bool(kept)


def test_damage_is_found_past_the_budget(column, tmp_path, monkeypatch):
    allow(monkeypatch, 0)
    raw = bytearray((tmp_path / "17.npy").read_bytes())
    raw[200] ^= 1
    (tmp_path / "17.npy").write_bytes(raw)
    with pytest.raises(StoreError, match=r"17\.npy is damaged"):
        np.asarray(column[1])
    assert not mapped_below(tmp_path)


def test_a_mixture_with_its_plans_and_files_in_place_keeps_to_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "SMALLEST_SHARD", 1024)
    for n in range(3):
        (tmp_path / f"{n}.jsonl").write_text(jsonl(documents(40, n)))
    megatron(tmp_path / "tokens.bin", [[ids] for ids in documents(40, 9)])
    sources = [str(tmp_path / f"{n}.jsonl") for n in range(3)] + [{"path": f"{tmp_path}/tokens.bin", "in_place": True}]
    config = configuration("", tmp_path, sources=sources)
    expected = list(pipe := Pipeline.from_config(config))
    assert mapped_below(tmp_path) > 30
    del pipe
    allow(monkeypatch, 5)
    np.testing.assert_equal(list(pipe := Pipeline.from_config(config)), expected)
    assert mapped_below(tmp_path) == 5 < len(pipe)
