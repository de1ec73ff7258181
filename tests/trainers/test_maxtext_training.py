"""MaxText itself trains on the batches. Its own pipeline, or a job that was never stopped, is the oracle."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from maxtext_support import UNCACHED, arguments, metrics, stock
from trainer_data import chats_config, documents, ids_config, write

import oneshape
from oneshape.adapters.maxtext import train

LOSS, TOKENS, GRADIENT = "learning/loss", "learning/total_weights", "learning/raw_grad_norm"


def position(folder, step, run_name="run"):
    return json.loads((folder / run_name / "checkpoints" / str(step) / "iter" / "process_0.json").read_text())


def row_tokens(config, **keys):
    """The tokens with a loss in each row of the run."""
    pipe = oneshape.Pipeline.from_config(config, collator={"length": 64}, batch_size=1, **keys)
    return [int((batch["labels"] != -100).sum()) for batch in pipe]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The first step of MaxText on its own pipeline, with each of 12 documents in a row of its own."""
    folder = tmp_path_factory.mktemp("unpacked")
    pq.write_table(pa.table({"text": documents(12)}), folder / "ids.parquet")
    own = {"dataset_type": "grain", "grain_file_type": "parquet", "grain_train_files": folder / "ids.parquet"}
    own |= {"tokenize_train_data": False, "grain_worker_count": 0, "packing": False, "per_device_batch_size": 6}
    stock("pre_train.train", arguments(folder, **own))
    return {key: metrics(folder, key) for key in (LOSS, TOKENS, GRADIENT)}


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_batch_size": 2},
        {"gradient_accumulation_steps": 2},
        {"per_device_batch_size": 0.5, "gradient_accumulation_steps": 4, "ici_tensor_parallelism": 2},
        {"per_device_batch_size": 2, "ici_context_parallelism": 2, "context_parallel_load_balance": False},
    ],
    ids=["plain", "accumulation", "half a row a device", "context parallelism"],
)
def test_four_packed_rows_have_the_loss_and_gradient_of_maxtexts_twelve_unpacked(unpacked, settings, tmp_path):
    train(ids_config(tmp_path, 12, batch_size=4), arguments(tmp_path, **settings))
    assert unpacked[TOKENS] == [sum(len(ids) - 1 for ids in documents(12))]
    for key, expected in unpacked.items():
        assert metrics(tmp_path, key) == pytest.approx(expected, rel=2e-5)


def test_packed_chats_train_on_the_answers_as_if_each_stood_alone(tmp_path):
    answers = ["Yes.", "No.", "Perhaps.", "7"]
    config = chats_config(tmp_path, answers)
    train(config, arguments(tmp_path, "packed"))
    train(config, arguments(tmp_path, "alone", packing=False, per_device_batch_size=2))
    assert metrics(tmp_path, TOKENS, "packed") == [sum(len(answer) + 1 for answer in answers)]
    for key in (LOSS, GRADIENT):
        assert metrics(tmp_path, key, "packed") == pytest.approx(metrics(tmp_path, key, "alone"), rel=2e-5)


def test_every_evaluation_sees_each_example_once(tmp_path):
    held = documents(17, seed=1)
    source = write(tmp_path / "held.jsonl", [{"input_ids": ids} for ids in held])
    config = ids_config(tmp_path, 40, validation={"sources": [source]})
    assert len(row_tokens(config, split="validation")) % 4, "the last batch should have filler"
    train(config, arguments(tmp_path, steps=3, eval_interval=2, eval_per_device_batch_size=2))
    # MaxText empties its file as each evaluation begins, so this is the second one.
    assert metrics(tmp_path, "eval/total_weights")[-1] == sum(len(ids) - 1 for ids in held)


def test_ramp_up_follows_maxtexts_schedule_and_loses_no_row_across_a_resume(tmp_path):
    from maxtext.configs import pyconfig
    from maxtext.utils.rampup_batch import RampupBatchManager

    ramp = {"enable_rampup_batch_size": True, "per_device_batch_size": 3, "global_rampup_samples": 10}
    ramp |= {"per_device_batch_size_start": 1, "per_device_batch_size_increment": 1, "enable_checkpointing": True}
    config = ids_config(tmp_path, 120)
    for steps in (3, 7):
        train(config, arguments(tmp_path, steps=steps, **ramp))

    schedule, ends = RampupBatchManager(pyconfig.initialize(["", *arguments(tmp_path, **ramp)]), -1), [0]
    for _ in range(7):
        ends.append(ends[-1] + schedule.global_batch_size_current)
        schedule.update()
    assert ends == [0, 2, 4, 6, 10, 14, 20, 26]
    rows = row_tokens(config)
    assert metrics(tmp_path, TOKENS) == [sum(rows[ends[step] : ends[step + 1]]) for step in range(7)]
    assert [position(tmp_path, step)["rows"] for step in (2, 6)] == [6, 26]


def on_two_hosts(folder, configs, **settings):
    """The exit status and the log of each process of a job of two steps."""
    hosts = []
    for index, config in enumerate(configs):
        cluster = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1", "JAX_PROCESS_COUNT": "2", "PROCESSES_IN_JOB": "2"}
        cluster |= {"JOB_INDEX": "0", "JOB_COMPLETION_INDEX": str(index), "JAX_NUM_CPU_DEVICES": "1"}
        own = {"steps": 2, "skip_jax_distributed_system": False, "metrics_file": folder / f"host{index}.jsonl"}
        own |= UNCACHED
        command = [Path(sys.executable).with_name("oneshape"), "maxtext", config, *arguments(folder, **settings, **own)]
        with (folder / f"{index}.log").open("w") as log:
            hosts.append(subprocess.Popen(command, env=os.environ | cluster, stderr=log))
    try:
        return [(host.wait(timeout=600), (folder / f"{index}.log").read_text()) for index, host in enumerate(hosts)]
    finally:
        for host in hosts:
            host.kill()


def test_a_job_saved_on_two_processes_resumes_on_one_with_the_same_losses(tmp_path):
    config = ids_config(tmp_path, 30, epochs=2, epoch_end="pad")
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(config))
    shared = {"per_device_batch_size": 2, "enable_checkpointing": True, "async_checkpointing": True}
    assert 8 < len(row_tokens(config, epochs=1)) < 12, "an epoch should end with filler, after the resume"

    for status, log in on_two_hosts(tmp_path, [tmp_path / "data.yaml"] * 2, **shared):
        assert status == 0, log
    train(tmp_path / "data.yaml", arguments(tmp_path, steps=6, **shared))
    train(tmp_path / "data.yaml", arguments(tmp_path, "unbroken", steps=6, **shared))

    assert len(metrics(tmp_path, LOSS)) == 4
    for key in (LOSS, TOKENS):
        resumed = metrics(tmp_path, key, "host0") + metrics(tmp_path, key)
        assert resumed == pytest.approx(metrics(tmp_path, key, "unbroken"), rel=1e-5)
    assert position(tmp_path, 5) == position(tmp_path, 5, "unbroken")


def test_hosts_with_other_data_both_fail_before_the_first_step(tmp_path):
    for index, count in enumerate((30, 28)):
        (folder := tmp_path / str(index)).mkdir()
        (folder / "data.yaml").write_text(yaml.safe_dump(ids_config(folder, count)))
    for status, log in on_two_hosts(tmp_path, [tmp_path / name / "data.yaml" for name in "01"]):
        assert status == 1 and "oneshape: " in log and "host" in log.partition("oneshape: ")[2], log
    assert not list(tmp_path.glob("host*.jsonl"))


def test_the_launcher_of_the_manual_trains(tmp_path, monkeypatch):
    page = Path(__file__).parent.parent.parent / "docs" / "maxtext.md"
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page.read_text())
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(ids_config(tmp_path, 4)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["launcher.py", *arguments(tmp_path)])
    exec(code, {})
    assert metrics(tmp_path, TOKENS) == [sum(len(ids) - 1 for ids in documents(4))]
