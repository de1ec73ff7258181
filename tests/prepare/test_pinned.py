"""Stores that stand alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from store_support import jsonl

from oneshape import ConfigError, OneshapeError, Pipeline, StoreError, cli, tools

CONFIG = {
    "sources": [
        {"path": "data/a.jsonl", "weight": 1},
        {"path": "data/b.jsonl", "weight": 2, "where": {"keep": True}, "on_error": "skip"},
    ],
    "validation": {"sources": ["data/c.jsonl"], "batch_size": 1},
    "mix": {"schedule": [{"start_row": 4, "weights": {"data/a.jsonl": 3}}]},
    "tokenizer": {"name": "bytes", "chat_template": "own.jinja"},
    "collator": {"length": 32},
    "batch_size": 2,
    "seed": 5,
}


def saved(path, **keys):
    Path(path).write_text(yaml.safe_dump(CONFIG | keys))
    return path


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("own.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    for name in "abc":
        records = jsonl({"text": name * (n + 1), "keep": n % 3 > 0} for n in range(20))
        Path(f"data/{name}.jsonl").write_text(records + "broken\n" * (name == "b"))
    saved("run.yaml")


def store_path(config="pinned.yaml", source=0):
    return yaml.safe_load(Path(config).read_text())["sources"][source]["path"]


@pytest.mark.parametrize("target", ["pinned.yaml", "elsewhere/pinned.yaml"])
def test_a_pinned_configuration_needs_no_inputs_and_takes_the_same_positions(target, caplog):
    Path("elsewhere").mkdir()
    before = {split: Pipeline.from_config("run.yaml", split=split) for split in ("train", "validation")}
    assert cli.main(["prepare", "run.yaml", "--pin", target]) == 0
    shutil.rmtree("data")
    caplog.clear()
    for split, old in before.items():
        new = Pipeline.from_config(target, split=split)
        np.testing.assert_equal(list(new), list(old))
        assert new.position(2) == old.position(2)
        np.testing.assert_equal(list(new.resume(old.position(2))), list(old)[2:])
    assert "data/b.jsonl, line 21" in caplog.text and "not reading" not in caplog.text
    assert tools.verify(Pipeline.from_config(target, collator={"length": 48}), steps=2)
    assert cli.main(["prepare", target, "--pin", "again.yaml"]) == 0
    np.testing.assert_equal(list(Pipeline.from_config("again.yaml")), list(before["train"]))


@pytest.mark.parametrize(
    ("keys", "source", "message"),
    [
        ({"tokenizer": "text8"}, {}, "another tokenizer"),
        ({"tokenizer": None}, {}, "another tokenizer"),
        ({"collator": {"name": "llama", "length": 32}}, {}, "the collator causal_lm"),
        ({"collator": {"length": 32, "wrap": True}}, {}, "collator.wrap: false"),
        ({"collator": {"length": 32, "loss_weights": True}}, {}, "loss_weights unset"),
        ({}, {"add_bos": True}, "add_bos unset, where this configuration has True"),
        ({}, {"where": {"keep": True}}, "where unset"),
    ],
)
def test_a_store_that_does_not_suit_is_refused(keys, source, message):
    cli.main(["prepare", "run.yaml", "--pin", "pinned.yaml"])
    config = {"sources": [{"path": store_path(), **source}], "tokenizer": "bytes", "collator": {"length": 32}}
    with pytest.raises(ConfigError, match=f"was made with {message}"):
        Pipeline.from_config(config | keys, batch_size=1)


def test_a_store_of_chats_needs_its_template():
    Path("data/a.jsonl").write_text(jsonl([{"instruction": "a", "output": "b"}]))
    cli.main(["prepare", "run.yaml", "--pin", "pinned.yaml"])
    with pytest.raises(ConfigError, match="another chat template"):
        Pipeline.from_config("pinned.yaml", tokenizer="bytes")


def test_a_store_that_is_damaged_unfinished_or_in_a_list(capsys):
    assert cli.main(["prepare", "run.yaml", "--pin", "run.yaml"]) == 1 and "itself" in capsys.readouterr().err
    cli.main(["prepare", "run.yaml", "--pin", "pinned.yaml"])
    store = Path(store_path())
    with pytest.raises(ConfigError, match="source of its own"):
        Pipeline.from_config("pinned.yaml", sources=[{"path": [store, "data/a.jsonl"]}], mix={})
    (store / "000000.column.input_ids.npy").write_bytes(b"")
    with pytest.raises(StoreError, match="Copy it again"):
        list(Pipeline.from_config("pinned.yaml"))
    (store / "manifest.json").unlink()
    with pytest.raises(OneshapeError, match="not finished"):
        Pipeline.from_config("pinned.yaml")
