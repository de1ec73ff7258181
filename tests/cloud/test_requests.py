"""How many requests a start and a step make."""

import logging

import numpy as np
import pytest
import yaml
from PIL import Image
from store_support import configuration, documents, jsonl, load, small_shards, store_of  # noqa: F401

from oneshape import Pipeline, cli
from oneshape.store import copies
from oneshape.store.copies import recent

HOSTS, STEPS = 32, range(4)
KINDS = {
    "whole": {},
    "concat": {"packing": "concat"},
    "labels": {"overflow": "truncate"},
    "masked": {
        "collator": {"name": "masked_lm", "length": 128, "mask_id": 1, "vocab_size": 10_000, "special_ids": [1]}
    },
}


@pytest.fixture(scope="module")
def corpora(emulator, tmp_path_factory):
    """Opens a pipeline of some kind, on disk or in a bucket."""
    folder, url, rows = tmp_path_factory.mktemp("corpora"), emulator.new_bucket(), documents(10_000, longest=40)
    (folder / "plain.jsonl").write_text(jsonl(rows))
    rows = [ids * 9 if not number % 20 else ids for number, ids in enumerate(rows[:5000])]
    (folder / "labels.jsonl").write_text(jsonl({"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in rows))

    def opened(kind, remote, **keys):
        keys |= {"collator": {"length": 128}, "batch_size": 2 * HOSTS, "storage_options": emulator.options}
        path = folder / ("labels.jsonl" if kind == "labels" else "plain.jsonl")
        pipe = load(path, url if remote else folder, **keys | KINDS[kind])
        recent.clear()
        emulator.reset()
        return pipe

    return opened


@pytest.mark.parametrize("size", [0, None], ids=["off", "on"])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_tokens_makes_no_more_requests_than_a_hosts_own_rows(gcs, corpora, kind, size, tmp_path, monkeypatch):
    """Each of the two starts with nothing at hand, as where workers fill the rows."""
    local, requests = corpora(kind, remote=False), {}
    for name in ("__getitem__", "loss_tokens"):
        monkeypatch.setenv("ONESHAPE_DISK_CACHE_DIR", str(tmp_path / name))
        host = corpora(kind, remote=True, disk_cache_gb=size).shard(3, HOSTS)
        for step in STEPS:
            np.testing.assert_equal(getattr(host, name)(step), getattr(local.shard(3, HOSTS), name)(step))
        requests[name] = len(gcs.requests)
    assert 0 < requests["loss_tokens"] <= requests["__getitem__"]
    gcs.reset()
    recent.clear()
    assert host.loss_tokens(12) == local.loss_tokens(12) and not gcs.requests


def test_lengths_that_fit_nowhere_are_read_in_small_requests_with_a_warning(gcs, corpora, monkeypatch, caplog):
    monkeypatch.setattr(copies, "MEMORY", 0)
    monkeypatch.setattr(copies, "_memory", copies._Memory())
    expected, host = corpora("whole", False).loss_tokens(0), corpora("whole", True, disk_cache_gb=0).shard(0, HOSTS)
    assert host.loss_tokens(0) == expected
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "count_loss_tokens(batch)" in warning


def test_a_pinned_start_does_not_grow_with_files_or_shards(gcs, tmp_path, small_shards):  # noqa: F811
    counts, shards = [], []
    for files in (1, 12):
        url, paths = gcs.new_bucket(), [str(tmp_path / name) for name in ("run.yaml", "pinned.yaml")]
        for number in range(files):
            gcs.put(f"{url}/in/{number}.jsonl", jsonl(documents(15, number)).encode())
        gcs.put(f"{url}/held.jsonl", jsonl(documents(3, 99)).encode())
        keys = {"validation": {"sources": [f"{url}/held.jsonl"]}, "storage_options": gcs.options}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(configuration(f"{url}/in/*.jsonl", f"{url}/cache", **keys)))
        assert cli.main(["prepare", paths[0], "--pin", paths[1], "--workers", "1"]) == 0
        gcs.reset()
        pipe = Pipeline.from_config(paths[1])
        pipe.resume(pipe.position(1))
        assert all(request.url.startswith(f"{url}/cache/stores/") for request in gcs.requests)
        counts.append(gcs.counts())
        shards.append(len(store_of(pipe).manifest["shards"]))
    # Training opens the validation set too, to leave out copies of its examples.
    assert shards[1] >= 4 * shards[0] and counts[0] == counts[1] and counts[0].total() <= 12


def test_media_in_a_bucket_is_checked_without_a_download_and_replaced_media_is_used(gcs, tmp_path):
    url = gcs.new_bucket()
    gcs.put(f"{url}/data.jsonl", jsonl([{"image": "a.png", "caption": "a colour"}]).encode())
    collator = {"name": "open_sora_plan", "max_frames": 1, "max_height": 16, "max_width": 16, "prompt_length": 16}
    for colour, mean in (("black", -1), ("white", 1)):
        Image.new("RGB", (16, 16), colour).save(tmp_path / "a.png")
        gcs.put(f"{url}/a.png", (tmp_path / "a.png").read_bytes())
        for _ in range(2):
            gcs.reset()
            pipe = load(
                f"{url}/data.jsonl", tmp_path, collator=collator, tokenizer="bytes", storage_options=gcs.options
            )
            assert pipe[0]["video"][0].mean() == mean
        assert not gcs.counts()["read"]
