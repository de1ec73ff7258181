import collections
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import assert_same_batches, numbered, real_rows, segments_of, tokens_of, write_jsonl

import oneshape
from oneshape.schedule.mixture import Mixture, Stage

SOURCES = {"a": numbered([8] * 30), "b": numbered([2] * 40, first=100), "c": numbered([4] * 14, first=200)}


@pytest.fixture
def mixed(tmp_path):
    def make(weights, **keys):
        sources = [
            {"path": write_jsonl(tmp_path / f"{name}.jsonl", SOURCES[name]), "name": name, "weight": weight}
            for name, weight in weights.items()
        ]
        config = {"sources": sources, "collator": {"length": 8}, "batch_size": 4, "cache": tmp_path / "cache"}
        return oneshape.Pipeline.from_config(config | keys)

    return make


def source_of(segment):
    return "abc"[segment[0] // 100_001]


quotas = st.lists(st.integers(0, 9) | st.integers(2**33, 2**34), min_size=4, max_size=4).filter(any).map(tuple)


@given(quotas, quotas, st.integers(1, 40), st.sampled_from([0, 10**15]))
def test_each_sources_rows_come_in_order_and_in_proportion(first, second, change, start):
    mixture = Mixture(Stage(0, first))
    mixture.follow(Stage(change, second), {})
    found = mixture.locate(np.arange(start, start + 90))
    assert (sum(rows >= 0 for rows in found.values()) == 1).all()
    for source, (before, after) in enumerate(zip(mixture.consumed(start), mixture.consumed(start + 90), strict=True)):
        assert [row for row in found.get(source, []) if row >= 0] == list(range(before, after))
    for count, quota in zip(mixture.consumed(change), first, strict=True):
        assert abs(count - change * quota / sum(first)) <= (1 if quota else 0)


@pytest.mark.parametrize("packing", ["whole", "concat", "none"])
def test_without_weights_an_epoch_is_every_example_once(mixed, packing):
    pipe = mixed(dict.fromkeys("abc"), packing=packing, epochs=2, epoch_end="pad")
    batches = list(pipe)
    everything = sorted(token for examples in SOURCES.values() for e in examples for token in e["input_ids"])
    assert tokens_of(batches[: len(pipe) // 2]) == tokens_of(batches[len(pipe) // 2 :]) == everything
    assert [source.repeats for source in pipe.report().sources] == [2, 2, 2]
    assert [pipe.loss_tokens(step) for step in range(len(pipe))] == [(b["labels"] != -100).sum() for b in batches]


@pytest.mark.parametrize(("by", "measure"), [("tokens", len), ("examples", lambda segment: 1)])
def test_every_stretch_of_steps_follows_the_weights(mixed, by, measure):
    pipe = mixed({"a": 1, "b": 3, "c": 0}, mix={"by": by}, batch_size=40, epochs=None)
    for step in (0, 7, 10**9):
        amounts = collections.Counter()
        for segment in segments_of([pipe[step]]):
            amounts[source_of(segment)] += measure(segment)
        assert amounts["b"] / amounts.total() == pytest.approx(0.75, abs=0.025)
        assert "c" not in amounts


def test_a_source_is_used_up_before_it_repeats_and_the_report_says_how_often(mixed):
    pipe = mixed({"a": 1, "b": 3}, mix={"epoch_rows": 41}, epochs=2)
    assert len(pipe) == 21
    drawn = [segment for segment in segments_of(pipe) if source_of(segment) == "b"]
    assert all(len(set(drawn[at : at + 40])) == 40 for at in range(0, 240, 40))
    assert pipe.report().sources[1].repeats == len(drawn) / 40


def test_a_schedule_counts_rows_whatever_the_batch_size(mixed):
    mix = {"schedule": [{"start_row": 10, "weights": {"a": 0, "c": 1}}, {"start_row": 21, "weights": {"b": 1}}]}
    rows, others = (real_rows(mixed({"c": 0, "b": 0, "a": 1}, mix=mix, batch_size=size, epochs=2)) for size in (4, 7))
    assert rows == others
    names = "".join(source_of(row[0]) for row in rows)
    assert names[:21] == "a" * 10 + "c" * 11
    assert names[21:41].count("b") == names[21:41].count("c") == 10


@pytest.mark.parametrize("packing", ["whole", "concat", "none"])
def test_what_starts_in_the_future_is_no_change(mixed, packing):
    before = mixed({"a": None, "b": None}, packing=packing)
    mix = {"schedule": [{"start_row": 20, "weights": {"a": 1, "b": 1, "c": 5}}]}
    after = mixed({"c": 0, "a": None, "b": None}, mix=mix, epochs=3, packing=packing)
    assert_same_batches(itertools.islice(after, 5), itertools.islice(before, 5))
    for step in (0, 2, 5):
        assert_same_batches(after.resume(before.position(step)), list(after)[step:])
    with pytest.raises(oneshape.PositionError, match=r"c: is new, with 14 examples"):
        after.resume(before.position(6))


def test_changed_weights_are_refused(mixed):
    with pytest.raises(oneshape.PositionError, match=r"a: .* 50.00% of the rows from row 0, and now gives it 25.00%"):
        mixed({"a": 1, "b": 3}).resume(mixed({"a": 1, "b": 1}).position(2))
    assert len(mixed({"a": 2, "b": 2}).resume(mixed({"a": 1, "b": 1}).position(2))) == 8


def test_shards_of_a_mixture_make_up_the_batch(mixed):
    pipe = mixed({"a": 1, "b": 2, "c": 3})
    shards = zip(*(pipe.shard(index, 4) for index in range(4)), strict=True)
    assert_same_batches(
        ({key: np.concatenate([part[key] for part in parts]) for key in pipe.spec} for parts in shards), pipe
    )


@pytest.mark.parametrize(
    ("weights", "schedule", "message"),
    [
        ({"a": 0, "b": 0}, [], "every weight is 0 from row 0"),
        ({"a": None, "b": 0.25}, [], "a has no weight, but other sources have one"),
        ({"a": None, "b": 0}, [{"start_row": 5, "weights": {"b": 1}}], "a has no weight from row 5 on"),
        ({"a": -1}, [], "weight: found -1"),
        ({"a": 1}, [{"start_row": 5, "weights": {"aa": 1}}], "Did you mean 'a'"),
        ({"a": 1}, [{"start_row": 5, "weights": {}}] * 2, "expected more than 5"),
    ],
)
def test_a_wrong_mixture_is_refused(mixed, weights, schedule, message):
    with pytest.raises(oneshape.ConfigError, match=message):
        mixed(weights, mix={"schedule": schedule})


@given(st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(0, 400), min_size=5, max_size=5)), max_size=200))
def test_each_source_stays_within_two_rows_of_its_share_over_any_stages(stages):
    mixture, start, shares = Mixture(Stage(0, (1,) * 6)), 0, np.zeros(6)
    for rows, parts in stages:
        mixture.follow(Stage(start, (1, *parts)), {})
        start, shares = start + rows, shares + rows * np.array([1, *parts]) / (1 + sum(parts))
        assert np.abs(mixture.consumed(start) - shares).max() <= 2


def test_a_position_stays_small_and_a_small_weight_holds_over_a_thousand_stages(mixed):
    stages = [{"start_row": 8 * n, "weights": {"a": 0.995 + n % 7 / 1e5}} for n in range(1, 1001)]
    pipe = mixed({"a": 0.995, "c": 0.005}, mix={"schedule": stages}, epochs=None, epoch_end="continue")
    position = pipe.position(2003)
    assert len(json.dumps(position)) < 3000
    assert abs(position["sources"][1]["rows"] - 40) <= 1
    assert_same_batches([pipe.resume(position)[9]], [pipe[2012]])
    stages[3]["weights"]["a"] = 0.9
    with pytest.raises(oneshape.PositionError, match=r"(?s)stages that the run has passed.*\[weights\]"):
        mixed({"a": 0.995, "c": 0.005}, mix={"schedule": stages}, epochs=None).resume(position)
