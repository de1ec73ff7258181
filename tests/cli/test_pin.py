"""What `prepare --pin` and `inspect --html` write, and what they leave alone."""

import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from oneshape import Pipeline, cli
from oneshape.cli.prepare import _Dumper
from oneshape.config import _Loader

CONFIG = {"tokenizer": "bytes", "collator": {"length": 32}, "batch_size": 2}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text('{"text": "a", "commit": "12e4567"}\n{"text": "b", "commit": "1"}\n')
    source = {"path": "data.jsonl", "name": "1e5", "where": {"commit": "12e4567"}}
    Path("run.yaml").write_text(json.dumps(CONFIG | {"sources": [source]}))


@pytest.mark.parametrize("command", ["prepare run.yaml --pin", "inspect run.yaml --html"])
@pytest.mark.parametrize("target", ["data.jsonl", "other.yaml", "link", "hard", "run.yaml"])
def test_no_file_of_the_users_is_overwritten(project, command, target):
    Path("other.yaml").write_text(yaml.safe_dump(CONFIG | {"sources": ["data.jsonl"]}))
    os.symlink("data.jsonl", "link")
    os.link("data.jsonl", "hard")
    before = Path(target).read_bytes()
    assert cli.main([*command.split(), target]) == 1
    assert Path(target).read_bytes() == before


def test_its_own_file_is_replaced_until_the_user_edits_it(project):
    for _ in range(2):
        assert cli.main(["prepare", "run.yaml", "--pin", "pinned.yaml"]) == 0
        assert cli.main(["inspect", "pinned.yaml", "--html", "page.html"]) == 0
    (source,) = Pipeline.from_config("pinned.yaml").report().sources
    assert (source.name, source.examples) == ("1e5", 1)
    Path("pinned.yaml").write_text(edited := Path("pinned.yaml").read_text() + "seed: 5\n")
    assert cli.main(["prepare", "run.yaml", "--pin", "pinned.yaml"]) == 1
    assert Path("pinned.yaml").read_text() == edited


TEXT = st.text("01e.-+_:xo ~<=\n\x85\u2028é", max_size=6) | st.sampled_from(["no", "null", "2025-01-01", ".inf"])
VALUES = TEXT | st.floats(allow_nan=False) | st.integers() | st.booleans() | st.none() | st.dates()


@given(st.dictionaries(TEXT, VALUES | st.lists(VALUES, max_size=2), max_size=3))
@example({"1e5": "a\x85b", "a": 1e17})
def test_every_value_keeps_its_type(values):
    assert repr(yaml.load(yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True), _Loader)) == repr(
        values
    )
