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


def test_of_a_script_only_what_the_class_reaches_counts():
    def digest(before):
        names = {"__name__": "__main__"}
        exec(FAMILY.format(before=before, count="SIZES['last']"), names)
        return code_digest(names["Last"])

    assert digest("SIZES = {'last': 2}") == digest("SIZES = {'last': 2}\nRATE = 0.1") != digest("SIZES = {'last': 3}")


def test_the_built_in_families_have_no_digest():
    assert code_digest(family("llama"), family("qwen2vl")) is None
