"""`oneshape cache --prune` under a run that has been changed on resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import yaml

from oneshape import Pipeline, cli


def source(name, count):
    Path(f"{name}.jsonl").write_text(
        "".join(json.dumps({"text": f"{name}{n} " * (n % 7 + 1)}) + "\n" for n in range(count))
    )
    return f"{name}.jsonl"


def plans_after_changes():
    return {path for path in Path(".oneshape").glob("stores/*/plans/*/manifest.json") if '"legs"' in path.read_text()}


def test_a_steered_runs_plans_are_kept_and_whatever_is_removed_is_rebuilt_the_same(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    web, code = {"name": "web", "path": [source("a", 90)]}, {"name": "code", "path": source("b", 60)}
    config = {"sources": [web, code], "tokenizer": "bytes", "collator": {"length": 32}, "batch_size": 2}
    config |= {"packing": "concat", "allow_changes": ["length", "sources"]}
    position = Pipeline.from_config(config).position(5)
    config["collator"] = {"length": 48}
    position = Pipeline.from_config(config).resume(position).position(4)
    web["path"].append(source("c", 30))
    config |= {"sources": [web], "collator": {"length": 64}}
    position = Pipeline.from_config(config).resume(position).position(3)
    Path("run.yaml").write_text(yaml.safe_dump(config))

    def rest():
        """The batches that follow, as the run is and with the removed source back."""
        return [list(Pipeline.from_config(config, sources=each).resume(position)) for each in ([web], [web, code])]

    expected = rest()
    before = plans_after_changes()
    assert cli.main(["cache", "run.yaml", "--prune", "--yes"]) == 0
    assert "kept    packing: concat, 64 tokens, the rest of a pass after a change" in capsys.readouterr().out
    (store,) = Path(".oneshape/stores").iterdir()
    assert plans_after_changes() == {path for path in before if store in path.parents} != set()
    np.testing.assert_equal(rest(), expected)
    shutil.rmtree(".oneshape")
    np.testing.assert_equal(rest(), expected)
