import collections
import itertools
import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import assert_same_batches, from_list, numbered, real_rows, segments_of, tokens_of, write_jsonl
from steered import Lab, in_order, name_of, saved

from oneshape import ConfigError, DataError, Pipeline, PositionError, StepSource, tools
from oneshape.sharding.loaders.agreement import pipeline_facts

FULL = numbered([8] * 21)
LENGTHS = [3, 1, 2, 19, 7, 11, 4, 8, 5, 30] * 3


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, a=LENGTHS, b=LENGTHS[:17], c=[8] * 9)


def names_of(batches):
    return "".join(name_of(row[0][0]) for row in real_rows(batches))


def test_a_batch_runs_on_into_the_next_epoch():
    padded, joined = (from_list(FULL, epochs=3, **keys) for keys in ({"epoch_end": "pad"}, {}))
    assert real_rows(joined) == real_rows(padded)
    assert [batch["row_mask"].sum() for batch in joined] == [4] * 15 + [3]
    assert [joined.position(step)["epoch"] for step in (5, 6, 16)] == [0, 1, 3]
    assert real_rows(joined.resume(saved(padded, 7))) == real_rows(list(padded)[7:])
    assert from_list(FULL, epochs=None, epoch_end="continue")[10**12]["row_mask"].all()
    assert "1 of 4 rows are real" in str(padded.report())
    assert not (joined.report().warnings or from_list(FULL).report().warnings)


@given(
    st.dictionaries(st.integers(0, 14), st.integers(1, 5), max_size=3),
    st.sampled_from(["pad", "continue"]),
    st.integers(0, 18),
)
def test_skips_leave_out_whole_batches_and_the_steps_count_on(skips, end, cut):
    def make(entries):
        return from_list(FULL, epochs=3, epoch_end=end, skip=[{"step": at, "batches": n} for at, n in entries.items()])

    expected = list(make({}))
    for step in sorted(skips):
        del expected[step : step + skips[step]]
    pipe = make(skips)
    assert_same_batches(pipe, expected)
    assert [pipe.loss_tokens(step) for step in range(len(pipe))] == [(b["labels"] != -100).sum() for b in expected]
    # The skips from the position on are added on resume, and those before it need not be listed any longer.
    cut = min(cut, len(pipe))
    position = saved(make({step: count for step, count in skips.items() if step < cut}), cut)
    for later in (pipe, make({step: count for step, count in skips.items() if step >= cut})):
        assert_same_batches(later.resume(position), expected[cut:])
        assert later.resume(position).position(len(pipe) - cut) == pipe.position(len(pipe))
    assert len(position["skipped"]) == sum(step < cut for step in skips)


def test_a_skip_is_kept_at_another_batch_size_and_cannot_be_added_to_the_past():
    skip = [{"step": 1, "batches": 2}]
    pipe = from_list(FULL, skip=skip)
    assert real_rows(from_list(FULL, batch_size=3, skip=skip).resume(saved(pipe, 2))) == real_rows(list(pipe)[2:])
    assert pipe.report().skipped_rows == 8
    with pytest.raises(PositionError, match=r"left out none there. Resume from a checkpoint at or before step 1"):
        pipe.resume(saved(from_list(FULL), 2))


def test_a_budget_ends_the_run_and_may_be_raised(lab):
    short, long = (lab("c", max_tokens=tokens, epoch_end="continue") for tokens in (200, 1e3))
    assert (len(short), len(long), len(tokens_of(long))) == (7, 32, 1024)
    assert_same_batches([*short, *long.resume(saved(short, 7))], long)
    assert len(short.resume(saved(long, 20))) == 0
    assert len(lab("c", max_tokens=2**50, epoch_end="continue")) == 2**45


def test_a_budget_counts_real_tokens_through_skips_and_changes(lab):
    assert len(tokens_of(lab("ab", packing="none", max_tokens=5000))) == pytest.approx(5000, abs=60)
    keys = {"max_tokens": 3000, "skip": [{"step": 3, "batches": 9}], "packing": "concat", "allow_changes": ["length"]}
    before = lab("ab", **keys)
    after = lab("ab", 32, **keys).resume(saved(before, 30))
    assert 2990 <= len(tokens_of(before)) < 3040
    assert 2970 <= len(tokens_of([*list(before)[:30], *after])) < 3000 + 4 * 32 + 30


def test_a_budget_that_is_out_of_reach_is_said(lab, caplog):
    assert len(lab("c", max_tokens=200, epochs=1)) == 3
    assert "ends after 72 tokens, short of max_tokens: 200" in caplog.text


@pytest.mark.parametrize("skip", [[], [{"step": 1, "batches": 3}]])
def test_a_stage_starts_at_a_token_and_may_drop_the_sources_that_it_leaves_out(tmp_path, skip):
    lab = Lab(tmp_path, a=[8] * 50, b=[8] * 50, c=[8] * 9)
    mix = {"schedule": [{"start_tokens": 160, "weights": {"c": 1}, "only": True}]}
    sources = {"a": {"weight": 1}, "b": {"weight": 1}, "c": {"weight": 0}}
    pipe = lab(sources, mix=mix, max_tokens=320, skip=skip, source_ids=True)
    assert names_of(pipe) == "ab" * 10 + "c" * 20
    assert np.concatenate([batch["source_ids"] for batch in pipe]).tolist() == [0, 1] * 10 + [2] * 20
    stages = [(s.first_step, s.steps, [(d.name, d.tokens) for d in s.sources]) for s in pipe.report().stages]
    assert stages == [(0, 5, [("a", 80), ("b", 80)]), (5, 5, [("c", 160)])]
    for step in range(len(pipe)):
        assert_same_batches(pipe.resume(saved(pipe, step)), list(pipe)[step:])


def test_after_its_passes_the_others_share_a_sources_weight(lab):
    def make(passes, **keys):
        return lab({"a": {"weight": 1}, "b": {"weight": 3}, "c": {"weight": 4, "max_passes": passes}}, **keys)

    pipe = make(2, epochs=None)
    batches = list(itertools.islice(pipe, 200))
    assert [token for token in tokens_of(batches) if name_of(token) == "c"] == sorted(2 * lab.tokens("c"))
    late = collections.Counter(map(name_of, in_order(batches[20:])))
    assert late["b"] / late.total() == pytest.approx(0.75, abs=0.01)
    assert len(pipe) == sys.maxsize and pipe.report().stages[0].sources[2].passes == 2
    assert len(make(3, epochs=9).resume(saved(pipe, 3)))
    with pytest.raises(PositionError, match="c: gave 18 rows, where weights and max_passes now give 27"):
        make(3).resume(saved(pipe, 50))


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=3))
def test_a_run_ends_when_all_its_sources_have_made_their_passes(tmp_path_factory, keys):
    lab = Lab(tmp_path_factory.getbasetemp() / "passes", a=LENGTHS, b=LENGTHS[:17], c=[8] * 9)
    sources = {
        name: {"weight": weight, "max_passes": passes} for name, (weight, passes) in zip("abc", keys, strict=False)
    }
    expected = sorted(token for name in sources for token in lab.tokens(name) * sources[name]["max_passes"])
    assert tokens_of(lab(sources, epochs=None, batch_size=32)) == expected


def test_max_passes_holds_through_a_change_and_lets_the_next_stage_begin(lab):
    sources = {"a": {"max_passes": 1}, "c": {"weight": 0, "max_passes": 2}}
    keys = {
        "mix": {"schedule": [{"start_row": 999, "weights": {"a": 1, "c": 1}}]},
        "epochs": None,
        "allow_changes": ["length"],
    }
    before = lab(sources, **keys)
    tokens = in_order([*list(before)[:3], *lab(sources, 16, **keys).resume(saved(before, 3))])
    assert sorted(tokens[:270]) == lab.tokens("a") and sorted(tokens[270:]) == sorted(2 * lab.tokens("c"))


def test_joined_text_mixes_with_whole_chats(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "x" * n} for n in range(1, 90)])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "q" * n, "completion": "a"} for n in range(1, 30)])
    config = {"tokenizer": "bytes", "collator": {"length": 64}, "batch_size": 1, "cache": tmp_path, "source_ids": True}
    pipe = Pipeline.from_config(config, sources=[{"path": text, "packing": "concat"}, chats])
    joined, whole = ([batch for batch in pipe if batch["source_ids"][0] == number] for number in (0, 1))
    assert sum(not batch["segment_ids"].all() for batch in joined) <= 1
    assert len(segments_of(whole)) == 29
    other = Pipeline.from_config(config, packing="concat", sources=[text, {"path": chats, "packing": "whole"}])
    assert_same_batches(other, pipe)


def test_a_smaller_take_is_part_of_a_larger_one_and_leaves_the_holdout_alone(tmp_path, caplog):
    lab = Lab(tmp_path, a=[2] * 400)

    def taken(take, split="train", **keys):
        return set(segments_of(lab({"a": {"take": take}}, 64, split, validation={"holdout": 0.25}, **keys)))

    assert taken(7) < taken(0.1) < taken(100, seed=5) < taken(0.5) < taken(1.0) == taken(None) == taken(999)
    assert (len(taken(7)), len(taken(100))) == (7, 100)
    assert len(taken(0.5)) / len(taken(None)) == pytest.approx(0.5, abs=0.08)
    assert taken(7, "validation") == taken(None, "validation")
    assert "take is 999, but there are only" in caplog.text
    assert len(list((tmp_path / "cache" / "stores").iterdir())) == 1


def test_each_validation_set_has_a_name(lab, caplog):
    keys = {"validation": {"holdout": 0.3, "sources": [lab.source("c")]}, "source_ids": True}
    keys |= {"max_tokens": 10, "skip": [{"step": 0, "batches": 1}]}
    sets = [lab("ab", split=f"validation/{name}", **keys) for name in "abc"]
    assert [set(names_of(pipe)) for pipe in sets] == [{"a"}, {"b"}, {"c"}]
    assert [pipe[0]["source_ids"][0] for pipe in sets] == [0, 1, 2]
    together = tokens_of(lab("ab", split="validation", **keys))
    assert together == tokens_of(itertools.chain(*sets))
    assert sorted(together + tokens_of(lab("ab", validation=keys["validation"]))) == lab.tokens("abc")
    assert "is a validation file" not in caplog.text
    with pytest.raises(ConfigError, match="Did you mean 'validation/c'"):
        lab("ab", split="validation/cc", **keys)
    with pytest.raises(ConfigError, match="several validation sets are called 'validation/c'"):
        lab("ac", split="validation/c", **keys)


@pytest.fixture
def steered(lab):
    """A run under every key, resumed after a change of its length and its sources."""
    keys = {
        "allow_changes": ["length", "sources"],
        "skip": [{"step": 1, "batches": 1}, {"step": 6, "batches": 2}],
        "mix": {"schedule": [{"start_tokens": 700, "weights": {"b": 1}, "only": True}]},
        "max_tokens": 1000,
        "epoch_end": "continue",
    }
    sources = {"a": {"weight": 2, "packing": "concat", "take": 25}, "b": {"weight": 1}}
    return lab({"c": {"weight": 1, "max_passes": 1}} | sources, 12, **keys).resume(saved(lab(sources, **keys), 3))


def test_find_show_and_verify_follow_a_steered_run(steered):
    places = collections.defaultdict(list)
    for step, batch in enumerate(steered):
        shown = tools.show(steered, 3 + step)
        assert shown.step == 3 + step
        for row, segments in enumerate(real_rows([batch])):
            assert [(each.source, each.start) for each in shown.rows[row]] == [
                (name_of(s[0]), s[0] % 1000) for s in segments
            ]
            for first, *_ in segments:
                places[name_of(first), (first // 1000 - 1) % 100 + 1].append((3 + step, row, first % 1000))
    left_out = 0
    for name, count in (("a", 30), ("b", 17), ("c", 9)):
        for line in range(1, count + 1):
            try:
                assert tools.find(steered, line, file=f"{name}0.jsonl", passes=9) == sorted(places[name, line])
            except DataError as error:
                left_out += "left out by take: 25" in str(error)
    assert left_out == 5
    assert (verification := tools.verify(steered)), str(verification)


def test_verify_finds_a_token_that_the_rest_of_a_pass_repeats(steered):
    plan = next(source.rest.plan for source in steered._schedule.sources if source.name == "a")
    plan.arrays["stretch_starts"] = np.zeros(len(plan.arrays["stretch_starts"]), np.int64)
    assert "coverage" in [check.name for check in tools.verify(steered, steps=1).checks if not check.passed]


def test_inspect_shows_the_stages_ahead(steered):
    inspection = tools.inspect(steered)
    stages = json.loads(json.dumps(inspection.to_json()))["stages"]
    assert [[draw["name"] for draw in stage["sources"]] for stage in stages] == [["c", "a", "b"], ["a", "b"], ["b"]]
    assert stages[0]["first_step"] == 3 and sum(stage["steps"] for stage in stages) == len(steered)
    assert sum(stage["tokens"] for stage in stages) == pytest.approx(len(tokens_of(steered)), abs=15)
    assert "stage 3" in str(inspection)
    assert inspection.to_html().count(' passes" style=') == 6


def test_hosts_and_grain_notice_other_steering(lab):
    keys = [{}, {"epoch_end": "pad"}, {"skip": [{"step": 2, "batches": 1}]}, {"skip": [{"step": 3, "batches": 1}]}]
    pipes = [lab("c", epochs=None, **each) for each in keys]
    assert len({repr(StepSource(pipe)) for pipe in pipes}) == 4
    assert len({str(pipeline_facts(pipe, pipe.position(0), len(pipe))) for pipe in pipes}) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"allow_changes": ["lenght"]}, "Did you mean 'length'"),
        ({"skip": [{"step": 1, "batches": 1}] * 2}, "two entries for step 1"),
        ({"mix": {"schedule": [{"weights": {}}]}}, "either start_row or start_tokens"),
        ({"mix": {"schedule": [{"start_row": 1, "weights": {}}, {"start_tokens": 9, "weights": {}}]}}, "one unit"),
        ({"mix": {"schedule": [{"start_tokens": 9, "weights": {}, "only": True}]}}, "every weight is 0 from token 9"),
    ],
)
def test_wrong_steering_is_refused(lab, keys, message):
    with pytest.raises(ConfigError, match=message):
        lab("a", **keys)
