"""A user's subclass gives what its methods say, and does no work for each example unless they ask for it."""

import itertools
import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from rows import assert_same_batches

import oneshape
from oneshape.collators import ArraySpec, Collator, Limit, family
from oneshape.collators.parts import Composite, Slots, Values
from oneshape.core.examples import Examples


@dataclass(frozen=True, kw_only=True)
class Classified(Composite):
    max_segments: int = 4

    @property
    def parts(self):
        return [Values(key="label", count=self.max_segments, value=ArraySpec((), np.int32), mask="example_mask")]


PARENTS = {name: family(name) for name in ("causal_lm", "llama", "preference")} | {"composite": Classified}
parents = pytest.mark.parametrize("parent", PARENTS.values(), ids=PARENTS)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(kind, keep=(), **keys):
        texts = [{"text": "x" * (3 + n % 7), "label": n % 3, "note": f"n{n}"} for n in range(12)]
        pairs = [{"prompt": "Q ", "chosen": "a" * (1 + n % 4), "rejected": "b", "note": f"n{n}"} for n in range(12)]
        records = pairs if issubclass(kind, PARENTS["preference"]) else texts
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        monkeypatch.setattr(sys.modules[__name__], kind.__name__, kind, raising=False)
        source = {"path": str(tmp_path / "a.jsonl"), "keep_columns": list(keep)}
        collator = {"name": f"{__name__}:{kind.__name__}", "length": keys.pop("length", 32)}
        config = {"sources": [source], "tokenizer": "bytes", "collator": collator, "batch_size": 5, "shuffle": False}
        return oneshape.Pipeline.from_config(config | {"cache": str(tmp_path / "cache")} | keys)

    return run


@parents
def test_overrides_that_only_call_their_parent_do_no_work_for_each_example(parent, run, monkeypatch):
    class Idle(parent):
        def convert(self, example):
            return super().convert(example)

        def write(self, row, examples):
            super().write(row, examples)

        def fill(self, rows):
            return super().fill(rows)

    expected, pipe = list(run(parent)), run(Idle)
    monkeypatch.setattr(Idle, "convert", None)
    monkeypatch.setattr(Examples, "each", None)
    assert_same_batches(pipe, expected)


@parents
def test_a_write_is_obeyed_and_sees_kept_columns(parent, run):
    class Reversed(parent):
        @property
        def row_spec(self):
            return super().row_spec | {"first": ArraySpec((), np.int32, pad=-1), "idle": ArraySpec((), bool, pad=True)}

        def write(self, row, examples):
            examples.reverse()
            row["first"][...] = int(examples[0]["note"][1:])
            super().write(row, examples)

    plain, pipe = run(parent, ["note"]), run(Reversed, ["note"])
    rows = [row[::-1] for row in plain.examples(0)]
    first = [int(row[0]["note"][1:]) if row else -1 for row in rows]
    np.testing.assert_equal(pipe[0], plain.collator.fill(rows) | {"first": first, "idle": [True] * 5})


@parents
def test_a_write_may_call_its_parent_for_some_rows_and_change_them(parent, run):
    class Some(parent):
        def write(self, row, examples):
            if next(turns) % 3 == 1:
                row["input_ids"][0] = 7
            elif next(calls):
                super().write(row, examples)
                row["position_ids"][0] = len(examples)

    turns, calls, plain = itertools.count(), itertools.cycle([True, False]), run(parent, packing="none")
    expected = {key: array.copy() for key, array in plain[0].items()}
    for key in expected.keys() - {"row_mask"}:
        expected[key][[1, 2, 4]] = plain.spec[key].empty()[0]
    expected["input_ids"][[1, 4], 0], expected["position_ids"][[0, 3], 0] = 7, 1
    np.testing.assert_equal(run(Some, packing="none")[0], expected)


@pytest.mark.parametrize("name", ["causal_lm", "llama", "composite"])
def test_a_convert_is_obeyed_and_its_write_sees_what_it_added(name, run):
    class Ones(PARENTS[name]):
        def convert(self, example):
            converted = super().convert({**example, "input_ids": [1] * (self.length // 8), "labels": None})
            return {**converted, "was": example.get("was", len(example["input_ids"]))}

        def write(self, row, examples):
            super().write(row, examples)
            row["position_ids"][0] = sum(example["was"] for example in examples)

    for length in (16, 32):
        batches, plain = list(run(Ones, length=length)), list(run(PARENTS[name]))
        assert sum((batch["input_ids"] == 1).sum() for batch in batches) == 12 * length // 8
        assert sum(b["position_ids"][:, 0].sum() for b in batches) == sum((b["segment_ids"] > 0).sum() for b in plain)


def test_a_truncate_is_obeyed_where_the_parent_cuts_anywhere(run):
    class Tail(PARENTS["causal_lm"]):
        def truncate(self, example):
            return {"input_ids": example["input_ids"][-self.length :]}

    pipe = run(Tail, length=4, overflow="truncate")
    assert {row[-1] for batch in pipe for row in batch["input_ids"][batch["row_mask"]]} == {pipe.tokenizer.eos_token_id}


def test_limits_are_declared_or_set_a_budget():
    @dataclass(frozen=True, kw_only=True)
    class Clouds(Classified):
        clouds: int = 3
        max_norm: int = 7
        points: Limit = 5

        @property
        def parts(self):
            return [Slots(key="clouds", mask="mask", unit="clouds", count=self.clouds, shape=(self.points,))]

    @dataclass(frozen=True)
    class Scratch(Collator):
        width: int
        cap: int | None = None
        row_spec = property(lambda self: {"tokens": ArraySpec((self.width,), np.int32)})
        budget = property(lambda self: {"tokens": self.width - 1, "segments": self.cap or 99})
        convert = size = write = None

    assert set(Clouds(length=8).needs.limits) == {"length", "max_segments", "clouds", "points"}
    assert Scratch(8).needs.limits == ("width", "cap")


def test_a_family_from_scratch_has_its_loss_tokens_counted_from_its_labels():
    class Scratch(Collator):
        row_spec = property(lambda self: {"labels": ArraySpec((4,), np.int32, pad=-100)})
        budget = property(lambda self: {"segments": 1})

        def convert(self, example):
            return {"labels": np.array(example["labels"], np.int32)}

        def size(self, example):
            return {"segments": 1}

        def write(self, row, examples):
            row["labels"][: len(examples[0]["labels"])] = examples[0]["labels"]

    pipe = oneshape.Pipeline.from_source([{"labels": [5, 6, 7]}, {"labels": [-100, -100, 7]}], Scratch(), batch_size=2)
    assert pipe.loss_tokens(0) == 3
