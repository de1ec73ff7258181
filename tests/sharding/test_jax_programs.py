"""The demo, the Flax example and the benchmark of waiting, each run as a user would, on less data."""

import json
import re
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

from oneshape.demo import text
from oneshape.testing import Compilations

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def quick_compilation():
    """These runs are far shorter than the time that XLA would spend on optimising them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]


def test_the_counter_sees_every_new_shape():
    double = jax.jit(lambda x: 2 * x)
    with Compilations() as compilations:
        for size in (1, 2, 1):
            double(np.zeros(size))
    double(np.zeros(3))
    assert compilations.count == 2


def test_the_demo_learns_with_one_compilation(monkeypatch, capsys):
    monkeypatch.setattr(text, "_TEXT_BYTES", 20_000)
    text.run()
    output = capsys.readouterr().out
    assert losses(output)[-1] < 0.8 * losses(output)[0]
    assert float(re.search(r"fill: (\d+\.\d)%", output)[1]) > 90
    assert output.endswith("compilations: 1\n")


def test_the_example_trains_and_resumes(tmp_path, monkeypatch, capsys):
    config = yaml.safe_load((ROOT / "configs/flax.yaml").read_text())
    assert (ROOT / "configs" / config["sources"][0]["path"]).is_file()
    config["tokenizer"], config["collator"]["length"] = "bytes", 24
    config["epochs"] = 3
    monkeypatch.chdir(tmp_path)
    Path("configs").mkdir()
    Path("configs/flax.yaml").write_text(yaml.safe_dump(config))
    Path("mine.jsonl").write_text(
        "".join(json.dumps({"text": f"It is {hour} by the clock."}) + "\n" for hour in range(12))
    )
    main = runpy.run_path(str(ROOT / "examples/train_flax.py"))["main"]
    arguments = ["configs/flax.yaml", "mine.jsonl", "--checkpoints", "saved", "--save-every", "3"]

    main(arguments)
    first = capsys.readouterr().out
    assert losses(first)[-1] < losses(first)[0]
    assert "step 5/5" in first
    assert first.endswith("compilations: 1\n")

    shutil.rmtree("saved/5")
    main(arguments)
    assert capsys.readouterr().out.splitlines() == ["resuming after step 3", *first.splitlines()[-2:]]


def test_the_benchmark_of_waiting_runs(capsys):
    main = runpy.run_path(str(ROOT / "benchmarks/waiting.py"))["main"]
    main(["--framework", "jax", "--steps", "3", "--rows", "8", "--length", "16"])
    labels = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert labels == ["JAX, already on the device", "`JaxLoader`", "`JaxLoader(prefetch=0)`"]
