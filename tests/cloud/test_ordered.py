"""`prepare` copies the rows of a store that exceeds the disk cache in the order of training."""

import numpy as np
import pytest
import yaml
from store_support import documents, jsonl, small_shards  # noqa: F401

from oneshape import Pipeline, StoreError, cli
from oneshape.store.copies import recent
from oneshape.tables import ordering

pytestmark = pytest.mark.usefixtures("small_shards")
MASKED = {"name": "masked_lm", "length": 128, "mask_id": 1, "vocab_size": 100_000, "special_ids": [1]}
FIELDS = {"length": 128, "max_segments": 9}
FIELDS |= {"example_fields": ["score"], "token_fields": {"tags": {"dtype": "float32", "shape": 2}}}
KINDS = {
    "whole": {},
    "concat": {"packing": "concat"},
    "pieces": {"collator": {"length": 32}, "overflow": "split", "validation": {"holdout": 0.1}},
    "masked": {"collator": MASKED},
    "fields": {"collator": FIELDS},
    "mixed": {"sources": [{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 3}]},
}


@pytest.fixture
def prepared(gcs, tmp_path, monkeypatch):
    """Prepares a configuration in a bucket, and gives its file and the same pipeline on a local disk."""
    monkeypatch.setattr(ordering, "PART", 4000)
    rows = documents(600, longest=40)
    (tmp_path / "b.jsonl").write_text(jsonl({"input_ids": [70_000, *ids], "labels": [-100, *ids]} for ids in rows[:90]))

    def prepare(*arguments, **keys):
        more = lambda ids: {"score": len(ids) / 3, "tags": [[each, 0.5] for each in ids]}  # noqa: E731
        records = ({"input_ids": ids} | (more(ids) if keys == KINDS["fields"] else {}) for ids in rows)
        (tmp_path / "a.jsonl").write_text(jsonl(records))
        config = {"sources": ["a.jsonl"], "collator": {"length": 128}, "batch_size": 16, "epochs": 2} | keys
        config |= {"cache": gcs.new_bucket(), "storage_options": gcs.options, "disk_cache_gb": 0}
        (path := tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        assert cli.main(["prepare", str(path), "--workers", "1", *arguments]) == 0
        return path, Pipeline.from_config(path, cache="local")

    return prepare


def reads(gcs, work):
    """The names of the files that some work asks for."""
    recent.clear()
    gcs.reset()
    work()
    return [str(request) for request in gcs.requests]


def same(pipe, local):
    assert len(pipe) == len(local)
    for step in range(len(pipe)):
        np.testing.assert_equal(pipe[step], local[step])


@pytest.mark.parametrize("kind", KINDS)
def test_the_batches_are_the_same_for_any_hosts_and_the_store_is_not_read(gcs, prepared, kind):
    path, local = prepared(**KINDS[kind])
    pipe = Pipeline.from_config(path)
    for host in (lambda each: each, lambda each: each.shard(1, 4), lambda each: each.select([9, 2, 2, 3])):
        asked = reads(gcs, lambda: same(host(pipe), host(local)))  # noqa: B023
        assert asked and not [name for name in asked if "column." in name or "input_ids" in name]
    assert [[e.name for e in row] for row in pipe.examples(1)] == [[e.name for e in row] for row in local.examples(1)]


def test_a_cold_host_makes_under_a_tenth_of_a_request_for_an_example(gcs, prepared, monkeypatch):
    monkeypatch.setattr(ordering, "PART", 2**20)
    path, local = prepared()
    host = Pipeline.from_config(path).shard(1, 2)
    examples = sum(batch["segment_ids"].max(1).sum() for batch in local.shard(1, 2))
    assert len(reads(gcs, lambda: list(host))) < examples / 10


def test_what_is_not_copied_comes_from_the_store(gcs, prepared):
    path, local = prepared("--passes", "1", allow_changes=["length"])
    pipe = Pipeline.from_config(path)
    assert any("column." in name for name in reads(gcs, lambda: same(pipe, local)))
    for keys in ({"seed": 1}, {"batch_size": 6}):
        same(Pipeline.from_config(path, **keys), Pipeline.from_config(path, cache="local", **keys))
    longer = (Pipeline.from_config(path, collator={"length": 256}, **keys) for keys in ({}, {"cache": "local"}))
    position = next(longer).position(1), next(longer).position(1)
    same(pipe.resume(position[0]), local.resume(position[1]))


def test_a_damaged_row_reaches_no_batch_and_the_cache_command_keeps_the_copy(gcs, prepared, capsys):
    path, _ = prepared()
    assert cli.main(["cache", str(path), "--prune", "--yes"]) == 0
    assert "used    the rows of pass 1, in the order of training" in capsys.readouterr().out
    source = Pipeline.from_config(path)._schedule.sources[0]
    folder = source.ordered(0, source.key(0)).folder
    assert {name.partition(".")[2] for name in folder.names()} == {"json", "rows", "ends.npy"}
    data = bytearray(folder.read("000000.rows"))
    data[100] ^= 1
    gcs.put(folder.file("000000.rows"), bytes(data))
    with pytest.raises(StoreError, match=r"000000\.rows is damaged: a row fails its checksum"):
        Pipeline.from_config(path)[0]
    assert cli.main(["verify", str(path)]) == 1 and "000000.rows is damaged" in "".join(capsys.readouterr())
