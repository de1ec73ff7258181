"""What an earlier version stored must open whole and resume to the same batches.

Each folder in `released/` was written once, by the version that introduced its format, and must never be written again.
For a new format, copy the configurations and data to a new folder, and pass that folder to this file as a script.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import grain
import numpy as np
import pytest
import yaml

import oneshape
from oneshape import tools

RELEASED = Path(__file__).with_name("released")
RUNS = sorted(RELEASED.glob("*/*.yaml"))
FAMILIES = RELEASED / "format-1-families"
STEP = 3


def digests(batches):
    exact = [{key: batch[key].tolist() for key in sorted(batch) if batch[key].dtype.kind != "f"} for batch in batches]
    return [hashlib.sha256(json.dumps(batch).encode()).hexdigest()[:16] for batch in exact]


def projections(batches):
    """Two weighted means of each float array. Decoders round differently on other CPUs, so no hash will do."""
    arrays = (
        np.nan_to_num(b[key].ravel(), neginf=-9) for b in batches for key in sorted(b) if b[key].dtype.kind == "f"
    )
    return [float(np.mean(array * wave(np.arange(array.size)))) for array in arrays for wave in (np.sqrt, np.cos)]


def stored_files(folder):
    return {path: path.read_bytes() for path in (folder / "cache" / "stores").rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("keep_cache", [True, False], ids=["from its store", "prepared again"])
@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.stem}")
def test_a_saved_position_resumes_to_the_same_batches(run, keep_cache, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(run.parent)
    folder = shutil.copytree(run.parent, tmp_path / "run", ignore=None if keep_cache else lambda *_: ["cache"])
    before, saved = stored_files(folder), json.loads(run.with_suffix(".json").read_text())
    pipe = oneshape.Pipeline.from_config(folder / run.name)
    batches = list(pipe)
    assert len(saved["batches"]) > STEP
    assert digests(batches) == saved["batches"]
    assert projections(batches) == pytest.approx(saved.get("floats", []), rel=1e-3, abs=1e-4)
    np.testing.assert_equal(list(pipe.resume(saved["position"])), batches[STEP:])
    if keep_cache:
        assert stored_files(folder) == before, "the store or its plan was not used"
        assert tools.verify(pipe, steps=2)


def test_a_tokenizer_that_the_release_did_not_use_does_not_hide_its_store(tmp_path):
    folder = shutil.copytree(FAMILIES, tmp_path / "run")
    before, saved = stored_files(folder), json.loads((folder / "bagel.json").read_text())
    collator = yaml.safe_load((folder / "bagel.yaml").read_text())["collator"] | {"pad_id": 0}
    pipe = oneshape.Pipeline.from_config(folder / "bagel.yaml", tokenizer="bytes", collator=collator)
    assert digests(pipe.resume(saved["position"])) == saved["batches"][STEP:]
    assert stored_files(folder) == before


def in_memory():
    """Pipelines over lists, and streams, by name. Their positions depend on no store."""
    lines = {name: (FAMILIES / f"{name}.jsonl").read_text().splitlines() for name in ("ids", "labelled", "id_pairs")}
    read = {name: list(map(json.loads, lines[name])) for name in lines}
    read["arrays"] = [{key: np.array(ids, np.int32) for key, ids in record.items()} for record in read["ids"]]
    read["bare"] = [{"input_ids": np.array(record["input_ids"])} for record in read["ids"]]
    for name, examples in read.items():
        for family in ["preference"] if name == "id_pairs" else ["causal_lm", "llama"]:
            collator = oneshape.collators.get(family, length=24 if family == "preference" else 10)
            keys = {"batch_size": 2, "overflow": "truncate", "seed": 7}
            pipe = oneshape.Pipeline.from_source(examples, collator, epochs=2, **keys)
            stream = oneshape.PackIterDataset(grain.MapDataset.source(examples * 2), collator, window_rows=5, **keys)
            yield f"{family} of {name}", pipe, iter(stream)


def test_positions_over_examples_in_memory_resume_to_the_same_batches():
    saved = json.loads((FAMILIES / "in_memory.json").read_text())
    for name, pipe, stream in in_memory():
        assert digests(pipe.resume(saved[name]["position"])) == saved[name]["batches"], name
        stream.set_state(saved[name]["state"])
        assert digests(stream) == saved[name]["streamed"], name


@pytest.mark.parametrize("keep_cache", [True, False], ids=["from its plans", "planned again"])
def test_a_steered_position_resumes_to_the_same_batches(keep_cache, tmp_path):
    """`steered.json` has positions after changes: each was resumed under a configuration, and run for two steps."""
    ignored = None if keep_cache else lambda *_: ["cache"]
    folder = shutil.copytree(RELEASED / "format-2", tmp_path / "run", ignore=ignored)
    before = stored_files(folder)
    for saved in json.loads((folder / "steered.json").read_text()):
        pipe = oneshape.Pipeline.from_config(folder / saved["config"]).resume(saved["position"])
        assert digests(pipe) == saved["batches"]
    assert not keep_cache or stored_files(folder) == before, "a plan was not used"


def write(folder):
    sys.path.insert(0, str(folder))
    for run in sorted(folder.glob("*.yaml")):
        pipe = oneshape.Pipeline.from_config(run)
        saved = {"position": pipe.position(STEP), "batches": digests(pipe), "floats": projections(pipe)}
        with run.with_suffix(".json").open("x") as file:
            print(json.dumps(saved, indent=1), file=file)
    for path in (folder / "cache").iterdir():
        if path.name != "stores":
            shutil.rmtree(path)
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
