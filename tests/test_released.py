"""What an earlier version stored must open whole and resume to the same batches.

Each folder in `released/` was written once, by the version that introduced its format, and must never be written again.
For a new format, copy the configurations and data to a new folder, and pass that folder to this file as a script.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import oneshape
from oneshape import tools

RUNS = sorted(Path(__file__).with_name("released").glob("*/*.yaml"))
STEP = 3


def digests(pipe):
    return [
        hashlib.sha256(json.dumps({key: batch[key].tolist() for key in sorted(batch)}).encode()).hexdigest()[:16]
        for batch in pipe
    ]


def stored_files(folder):
    return {path: path.read_bytes() for path in (folder / "cache" / "stores").rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("keep_cache", [True, False], ids=["from its store", "prepared again"])
@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.stem}")
def test_a_saved_position_resumes_to_the_same_batches(run, keep_cache, tmp_path):
    folder = shutil.copytree(run.parent, tmp_path / "run", ignore=None if keep_cache else lambda *_: ["cache"])
    before, saved = stored_files(folder), json.loads(run.with_suffix(".json").read_text())
    pipe = oneshape.Pipeline.from_config(folder / run.name)
    assert len(saved["batches"]) > STEP
    assert digests(pipe) == saved["batches"]
    assert digests(pipe.resume(saved["position"])) == saved["batches"][STEP:]
    if keep_cache:
        assert stored_files(folder) == before, "the store or its plan was not used"
        assert tools.verify(pipe, steps=2)


def write(folder):
    for run in sorted(folder.glob("*.yaml")):
        pipe = oneshape.Pipeline.from_config(run)
        with run.with_suffix(".json").open("x") as file:
            print(json.dumps({"position": pipe.position(STEP), "batches": digests(pipe)}, indent=1), file=file)
    for path in (folder / "cache").iterdir():
        if path.name != "stores":
            shutil.rmtree(path)
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
