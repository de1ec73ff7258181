"""What `oneshape cache --prune` removes, and what it keeps."""

import json
import os
import shutil
from pathlib import Path

import pytest
from store_support import jsonl, store_of

from oneshape import Pipeline, cli
from oneshape.fs.folder import Folder

RELEASED = Path(__file__).parents[1] / "released"
PRUNE = ["cache", "new.yaml", "--yes", "--prune"]


def prepared(name, records=None, **keys):
    """The store of a configuration of this name."""
    Path(f"{name}.jsonl").write_text(jsonl(records or [{"text": f"{name} {n}"} for n in range(9)]))
    config = {"sources": [f"{name}.jsonl"], "tokenizer": "bytes", "collator": {"length": 32}, "batch_size": 2}
    Path(f"{name}.yaml").write_text(json.dumps(config | keys))
    return Path(store_of(Pipeline.from_config(f"{name}.yaml")).folder.path)


def held(folder=".oneshape"):
    return sorted(str(path) for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return prepared("new")


def test_the_cache_is_listed_and_only_what_is_unused_is_removed_after_asking(capsys, monkeypatch):
    assert cli.main(["prepare", "new.yaml", "--pin", "pinned.yaml"]) == 0
    needed = held()
    Pipeline.from_config("new.yaml", collator={"length": 64})
    prepared("old")
    everything = held()
    assert cli.main(["cache"]) == 0
    listing = capsys.readouterr().out
    assert "9 examples of old.jsonl" in listing and "64 tokens" in listing and "2 store(s) and 3 plan(s)" in listing
    assert cli.main(["cache", "--prune", "--yes"]) == 1
    Path("next.yaml").write_text(Path("new.yaml").read_text().replace("32", "99"))
    assert cli.main(["cache", "new.yaml", "next.yaml", "--prune", "--yes"]) == 1
    assert "cannot tell what next.yaml uses" in capsys.readouterr().err
    monkeypatch.setattr("builtins.input", lambda question: "")
    assert cli.main(["cache", "new.yaml", "--prune"]) == 0 and held() == everything
    monkeypatch.setattr("builtins.input", lambda question: "y")
    with Folder(busy := f".oneshape/stores/{'0' * 24}").locked():
        assert cli.main(["cache", "--prune", "pinned.yaml"]) == 0
        assert held() == sorted([*needed, f"{busy}/.lock"])


@pytest.mark.parametrize("moved", ["store", "plan", "plans", "stores", "manifest"])
def test_no_link_is_followed(moved):
    store = prepared("old")
    parts = {"store": store, "plans": store / "plans", "stores": store.parent, "manifest": store / "manifest.json"}
    link = parts.get(moved) or next(store.glob("plans/*"))
    Path("archive").mkdir()
    os.symlink(os.path.abspath(shutil.move(link, "archive")), link)
    before = held("archive")
    assert cli.main(PRUNE) == 0
    assert held("archive") == before != []


@pytest.mark.parametrize("why", ["inputs", "media", "note", "older"])
def test_a_store_that_cannot_be_made_again_stays_unless_it_is_named(why, capsys, new):
    if why == "older":
        released = min(RELEASED.glob("format-1/**/stores/*"))
        store = Path(shutil.copytree(released, new.parent / released.name))
    elif why == "media":
        from PIL import Image

        Image.new("RGB", (16, 16)).save("a.png")
        collator = {"name": "open_sora_plan", "max_frames": 1, "max_height": 16, "max_width": 16, "prompt_length": 16}
        store = prepared("old", [{"image": "a.png", "caption": "a"}], collator=collator)
        assert cli.main(["cache", "new.yaml"]) == 0 and "orphan" not in capsys.readouterr().out
        os.remove("a.png")
    else:
        store = prepared("old")
        os.remove("old.jsonl" if why == "inputs" else store / "origin.json")
    before = held()
    assert cli.main(PRUNE) == 0 and held() == before
    (line,) = [line for line in capsys.readouterr().out.splitlines() if store.name in line]
    assert ("older" if why == "older" else "orphan") in line
    assert cli.main([*PRUNE, store.name, new.name]) == 1 and held() == before
    assert cli.main([*PRUNE, store.name]) == 0
    assert list(new.parent.iterdir()) == [new]
