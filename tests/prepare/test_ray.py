"""`oneshape prepare --ray` on a real cluster that is confined to loopback."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from store_support import (
    SHARD_BYTES,
    configuration,
    documents,
    files_in,
    jsonl,
    load,
    small_shards,  # noqa: F401
    store_of,
)

from oneshape import Pipeline, cli

HEAD = """
import sys, ray

cluster = ray.init(
    "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=80 * 2**20
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""

PREPARE = f"""
import sys
from oneshape import Pipeline, cli
from oneshape.prepare import stores

stores.SMALLEST_SHARD = {SHARD_BYTES}
sys.exit(cli.main(["prepare", *sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def cluster():
    """The head's process, and a way to start `prepare` on it."""
    # The paths of Ray's sockets must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without a cluster's configuration, Ray asks the clouds' metadata servers where it is, even with statistics
        # off. It would also ask about TPUs if it counted any.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, this gives the node the address 127.0.0.1, where Ray would look for a route to the outside.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        pipes = {"stdout": subprocess.PIPE, "text": True, "env": environment}

        def prepare(config):
            command = [sys.executable, "-c", PREPARE, str(config), "--ray", address]
            return subprocess.Popen(command, stderr=subprocess.PIPE, **pipes)

        with subprocess.Popen([sys.executable, "-c", HEAD], stdin=subprocess.PIPE, **pipes) as process:
            head = psutil.Process(process.pid)
            try:
                address = process.stdout.readline().strip()
                assert address.startswith("127.0.0.1:")
                yield head, prepare
            finally:
                for part in [*head.children(recursive=True), head]:
                    with suppress(psutil.NoSuchProcess):
                        part.kill()


def configure(folder, text):
    (folder / "data.jsonl").write_text(text)
    (folder / "config.yaml").write_text(yaml.safe_dump(configuration(folder / "data.jsonl", folder / "cache")))
    return folder / "config.yaml"


def kill_the_busy_workers(head, driver, pipe):
    """Waits until a worker is stuck reading from a named pipe. Returns how many were killed."""
    killed = 0
    while not killed and driver.poll() is None:
        time.sleep(0.05)
        with suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb"):
            pipe.unlink()
            for worker in head.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if "".join(worker.cmdline()).startswith("ray::encode_shard"):
                        worker.kill()
                        killed += 1
    return killed


@pytest.mark.usefixtures("small_shards")
def test_a_cluster_that_loses_a_worker_writes_the_store_of_a_local_run(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (head, prepare), config = cluster, configure(tmp_path, jsonl(documents(1000)))
    store = tmp_path / "cache/stores" / store_of(load(tmp_path / "data.jsonl", tmp_path / "local")).folder.name
    # The worker that looks whether this shard is finished will wait here, in the middle of the run.
    store.mkdir(parents=True)
    os.mkfifo(store / "000012.json")
    with prepare(config) as driver:
        killed = kill_the_busy_workers(head, driver, store / "000012.json")
        output, errors = driver.communicate(timeout=500)
    assert driver.returncode == 0, errors
    assert killed and "train: " in output
    assert files_in(tmp_path / "cache") == files_in(tmp_path / "local")


def test_an_error_on_a_node_is_one_line(cluster, tmp_path):
    config = configure(tmp_path, "").with_name("gzip.yaml")
    (tmp_path / "data.jsonl.gz").write_bytes(b"\x1f\x8b\x08 not really")
    config.write_text(yaml.safe_dump(configuration(tmp_path / "data.jsonl.gz", tmp_path)))
    with cluster[1](config) as driver:
        _, errors = driver.communicate(timeout=500)
    assert driver.returncode == 1 and "Traceback" not in errors
    assert f"oneshape: {tmp_path}/data.jsonl.gz cannot be read" in errors


def test_a_transform_beside_the_configuration_runs_on_the_nodes(cluster, tmp_path):
    config, source = configure(tmp_path, jsonl([{"n": 1}, {"n": 0}])), {"path": "data.jsonl", "transform": "own:ids"}
    (tmp_path / "own.py").write_text("def ids(record):\n    return {'input_ids': [1, 2 // record['n']]}")
    config.write_text(yaml.safe_dump(configuration("", tmp_path, sources=[source])))
    with cluster[1](config) as driver:
        _, errors = driver.communicate(timeout=500)
    assert "data.jsonl, line 2: the transform own:ids raised ZeroDivisionError" in errors


def test_a_missing_ray_names_the_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "oneshape.prepare.cluster", raising=False)
    assert cli.main(["prepare", str(configure(tmp_path, "")), "--ray", "127.0.0.1:6379"]) == 1
    assert "pip install 'oneshape[ray]'" in capsys.readouterr().err


def test_a_cluster_decontaminates_and_copies_the_rows_in_order(cluster, tmp_path):
    question = "A ferry takes nine cars at a time, so how many trips do forty cars need in all?"
    texts = [f"Page {number}." for number in range(300)] + [f"Homework: {question}"]
    (tmp_path / "pages.jsonl").write_text(jsonl({"text": text} for text in texts))
    (tmp_path / "quiz.jsonl").write_text(jsonl([{"question": question}]))
    keys = {"sources": ["pages.jsonl"], "tokenizer": "bytes", "decontaminate": "quiz.jsonl", "batch_size": 4}
    # To oneshape, any URL is a bucket.
    keys |= {"collator": {"length": 128}, "cache": f"local://{tmp_path}/bucket", "disk_cache_gb": 0}
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(keys | {"storage_options": {"auto_mkdir": True}}))
    with cluster[1](config) as driver:
        _, errors = driver.communicate(timeout=500)
    assert driver.returncode == 0 and list(tmp_path.rglob("*.rows")), errors
    pipe = Pipeline.from_config(config)
    assert pipe.report().sources[0].left_out == {"decontaminate": 1}
    np.testing.assert_equal(list(pipe), list(Pipeline.from_config(config, cache="here")))
