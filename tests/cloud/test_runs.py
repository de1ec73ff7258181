"""Whole runs from gs://."""

import json
import os
from importlib.metadata import requires
from pathlib import Path

import gcs_emulator
import jax
import numpy as np
import pytest
from store_support import configuration, documents, jsonl, load, python

from oneshape import Pipeline
from oneshape.sharding.jax import packed_loss

VOCABULARY = 260


@jax.jit
def gradient(table, batch, loss_tokens):
    return jax.value_and_grad(lambda t: packed_loss(t[batch["input_ids"]], batch, loss_tokens=loss_tokens))(table)


def train(config, hosts, saved=None, steps=None):
    """Each host opens the run for itself and gives its rows. Returns the steps' rows and losses, and a checkpoint."""
    table, position = saved or (np.zeros((VOCABULARY,) * 2, np.float32), None)
    pipes = [Pipeline.from_config(config) for _ in range(hosts)]
    pipes = [pipe.resume(json.loads(position)) if position else pipe for pipe in pipes]
    shards, record = [pipe.shard(index, hosts) for index, pipe in enumerate(pipes)], []
    for step in range(steps or len(pipes[0])):
        parts = [shard[step] for shard in shards]
        batch = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        loss, change = gradient(table, batch, pipes[-1].loss_tokens(step))
        table = table - 20 * change
        record.append(({key: array.tolist() for key, array in batch.items()}, float(loss)))
    return record, (table, json.dumps(pipes[0].position(step + 1)))


def test_a_run_from_a_bucket_resumes_on_other_hosts_and_equals_the_local_one(gcs, tmp_path):
    url = gcs.new_bucket()
    for seed, name in enumerate(["web/0", "web/1", "web/2", "web/3", "code/0"]):
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text(jsonl({"text": str(ids)} for ids in documents(20, seed, longest=12)))
        gcs.put(f"{url}/{name}.jsonl", path.read_bytes(), composite=seed == 1)

    def config(root):
        sources = [{"path": f"{root}/web/{{0..3}}.jsonl", "name": "web"}, {"path": f"{root}/code", "name": "code"}]
        keys = {"tokenizer": "bytes", "collator": {"length": 80}, "batch_size": 8, "epochs": 2}
        return configuration("", f"{root}/cache", sources=sources, storage_options=gcs.options, **keys)

    local, (table, position) = train(config(tmp_path), 1)
    gcs.fault = lambda request: (429, 503)[len(gcs.requests) % 2] if len(gcs.requests) % 9 == 0 else None
    before, saved = train(config(url), 4, steps=5)
    gcs.requests.clear()
    after, (resumed_table, resumed_position) = train(config(url), 2, saved)
    assert before + after == local and len(after) > 5 and local[-2][1] < 0.7 * local[0][1]
    assert np.array_equal(resumed_table, table) and json.loads(resumed_position) == json.loads(position)
    assert set(gcs.counts()) <= {"list", "stat", "read"}


@pytest.mark.parametrize("zonal", [False, True])
def test_forked_workers_read_from_a_bucket(tmp_path, zonal):
    (tmp_path / "data.jsonl").write_text(jsonl(documents(60)))
    expected = [batch["input_ids"].tolist() for batch in load(tmp_path / "data.jsonl", tmp_path)]
    trusted = dict.fromkeys(["SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"], str(tmp_path / "emulator.pem"))
    with gcs_emulator.running(tmp_path / "emulator.pem") as gcs:
        url = gcs.new_bucket(zonal)
        gcs.put(f"{url}/data.jsonl", (tmp_path / "data.jsonl").read_bytes())
        config = configuration(f"{url}/data.jsonl", f"{url}/cache", storage_options=gcs.options, disk_cache_gb=0)
        program = Path(gcs_emulator.__file__).with_name("gcs_host.py")
        found = json.loads(python(program, json.dumps(config), env=os.environ | trusted))
    assert found["forked"] == found["parent"] == expected
    assert bool(gcs.grpc_connections) == zonal
    if zonal:
        assert "from a forked process" in found["prepared"][0] and "`spawn`" in found["prepared"][0]
    else:
        assert found["prepared"][0] > len(expected)


def test_the_package_declares_gcsfs_and_excludes_the_tokenizers_that_it_cannot_drive():
    declared = requires("oneshape")
    assert any(each.startswith("gcsfs") and 'extra == "gcs"' in each for each in declared)
    assert any(each.startswith("tokenizers") and "<1" in each for each in declared)
