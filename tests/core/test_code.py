"""An edit of a user's code makes a new store, and nothing else does."""

import importlib
import sys

import pytest
from rows import config_of

from oneshape import ConfigError, Pipeline
from oneshape.collators.registry import family
from oneshape.core.code import code_digest

FAMILY = """
from dataclasses import dataclass
import numpy as np
from oneshape.collators.parts import Composite
{before}

@dataclass(frozen=True, kw_only=True)
class Last(Composite):
    parts = ()

    def convert(self, example):
        labels = np.array(example["input_ids"])
        labels[:-{count}] = -100
        return super().convert({{**example, "labels": labels}})
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes modules, and gives the pipeline that a new process would make with them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    config = config_of(tmp_path, [{"input_ids": list(range(1, 30))}], collator={"name": "edited:Last", "length": 32})

    def load(keys=(), **modules):
        for name, code in modules.items():
            (tmp_path / f"{name}.py").write_text(code)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return Pipeline.from_config(config | dict(keys))

    yield load
    for name in ("edited", "counts"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("before", "count"),
    [
        ("", "{n}"),
        ("from counts import last", "last()"),
        ("from counts import N", "N"),
        ("import counts\nTWICE = 2 * counts.N", "TWICE // 2"),
        ("import counts", "counts.N"),
        ("import counts", "counts.last()"),
    ],
)
def test_the_loss_tokens_follow_an_edit_of_a_collator_or_of_what_it_uses(load, before, count):
    for n in (20, 2):
        pipe = load(edited=FAMILY.format(before=before, count=count.format(n=n)), counts=f"N = {n}\nlast = lambda: N")
        assert pipe.loss_tokens(0) == (pipe[0]["labels"] != -100).sum() == n


def test_a_store_that_is_named_is_refused_after_an_edit(load, tmp_path):
    load(edited=FAMILY.format(before="", count=20))
    (store,) = (tmp_path / "cache/stores").iterdir()
    assert load({"sources": [str(store)]}).loss_tokens(0) == 20
    with pytest.raises(ConfigError, match="other code of the collator"):
        load({"sources": [str(store)]}, edited=FAMILY.format(before="", count=2))


def script_digest(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return code_digest(names["Last"])


def test_of_a_script_only_what_the_class_reaches_counts():
    def digest(before):
        return script_digest(FAMILY.format(before=before, count="SIZES['last']"))

    assert digest("SIZES = {'last': 2}") == digest("SIZES = {'last': 2}\nRATE = 0.1") != digest("SIZES = {'last': 3}")


def test_the_built_in_families_have_no_digest():
    assert code_digest(family("llama"), family("qwen2vl")) is None


SETTINGS = """
@dataclass
class Settings:
    last: int
    rank: int

    def count(self):
        return self.last
"""


@pytest.mark.parametrize(
    ("before", "count"),
    [
        ("import argparse\nargs = argparse.Namespace(last={n}, rank={rank})", "args.last"),
        (SETTINGS + "settings = Settings({n}, {rank})", "settings.count()"),
        ("import functools\nlast = functools.partial(max, {n})", "last(0)"),
        ("from oneshape.collators import ArraySpec\nSPEC = ArraySpec(({n},), 'int32')", "len(SPEC.shape)"),
        ("LOOP = [{n}]\nLOOP.append(LOOP)", "LOOP[0]"),
    ],
)
def test_a_value_that_a_script_uses_counts_and_one_beside_it_does_not(before, count):
    def digest(n, rank):
        return script_digest(FAMILY.format(before=before.format(n=n, rank=rank), count=count))

    assert digest(2, 0) == digest(2, 1) != digest(3, 0)


def test_two_classes_or_functions_of_one_file_differ(load):
    more = "class Other(Last): pass\nfirst = lambda: 1\nsecond = lambda: 2\n"
    load(edited=FAMILY.format(before="", count=2) + more)
    module = sys.modules["edited"]
    assert len({code_digest(each) for each in (module.Last, module.Other, module.first, module.second)}) == 4


def test_an_installed_package_has_one_digest_in_any_folder_and_follows_an_edit_of_a_helper(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def digest(folder, n, unused=""):
        (package := tmp_path / folder / "mine").mkdir(parents=True)
        code = FAMILY.format(before="import os\nHERE = __file__", count="N + 0 * len(HERE)")
        code = code.replace("        labels = np", "        from .counts import N\n        labels = np")
        for name, text in {"__init__": "", "family": code, "counts": f"N = {n}", "train": unused}.items():
            (package / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(package.parent)
        try:
            return code_digest(importlib.import_module("mine.family").Last)
        finally:
            for name in ("mine", "mine.family"):
                del sys.modules[name]

    assert digest("here", 2) == digest("a/site-packages", 2, "RATE = 1") != digest("b/site-packages", 3)
