import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import assert_same_batches, config_of, from_list, numbered, real_rows, segments_of, write_jsonl

import oneshape
from oneshape import Pipeline

EXAMPLES = numbered([3, 1, 2, 2, 7, 11, 4, 8] * 3)
PACKINGS = ["whole", "concat", "none"]


def through_json(value):
    return json.loads(json.dumps(value))


def on_hosts(pipe, count):
    for parts in zip(*(pipe.shard(index, count) for index in range(count)), strict=True):
        yield {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_step_resumes_on_any_number_of_hosts(tmp_path, packing):
    config = config_of(tmp_path, EXAMPLES, packing=packing, overflow="split", epochs=2, epoch_end="pad")
    pipe = Pipeline.from_config(config)
    batches = list(pipe)
    for step in range(len(pipe) + 1):
        position = through_json(pipe.shard(1, 2).position(step))
        assert position == pipe.position(step)
        assert (position["step"], position["epoch"]) == (step, step // (len(pipe) // 2))
        for hosts in (1, 4):
            assert_same_batches(on_hosts(Pipeline.from_config(config).resume(position), hosts), batches[step:])


@pytest.mark.parametrize("packing", PACKINGS)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6)), max_size=5))
def test_another_batch_size_goes_on_at_the_next_unread_row(packing, legs):
    def make(batch_size):
        return from_list(EXAMPLES, batch_size=batch_size, packing=packing, overflow="split", epochs=3)

    position, batches = make(1).position(0), []
    for batch_size, steps in [*legs, (5, 10**6)]:
        pipe = make(batch_size).resume(through_json(position))
        steps = min(steps, len(pipe))
        batches += [pipe[step] for step in range(steps)]
        position = pipe.position(steps)
    assert real_rows(batches) == real_rows(make(4))
    assert (position["step"], position["epoch"]) == (len(batches), 3)


@pytest.mark.parametrize("packing", PACKINGS)
def test_moving_and_dividing_the_files_and_raising_epochs_is_no_change(tmp_path, packing):
    rules = {"packing": packing, "overflow": "split", "epoch_end": "pad"}
    first = Pipeline.from_config(config_of(tmp_path / "old", EXAMPLES, **rules))
    position = first.position(len(first))
    shutil.rmtree(tmp_path / "old")
    config = config_of(tmp_path / "new", [], epochs=2, **rules)
    paths = [
        write_jsonl(tmp_path / "new" / name, part)
        for name, part in (("1.jsonl", EXAMPLES[:5]), ("2.jsonl", EXAMPLES[5:]))
    ]
    longer = Pipeline.from_config(config, sources=[{"path": paths}])
    assert_same_batches(longer.resume(position), list(longer)[len(first) :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"packing": "none"}, "data.jsonl: packing was whole and is now none"),
        ({"overflow": "drop"}, "overflow was split and is now drop"),
        ({"collator": {"length": 9}}, "collator.length was 8 and is now 9"),
        ({"collator": {"length": 8, "max_segments": 2}}, "max_segments was the default and is now 2"),
        ({"validation": {"holdout": 0.2}}, "holdout was the default and is now 0.2"),
    ],
)
def test_other_options_are_refused_by_name(tmp_path, change, message):
    config = config_of(tmp_path, EXAMPLES, overflow="split")
    with pytest.raises(oneshape.PositionError, match=message):
        Pipeline.from_config(config, **change).resume(Pipeline.from_config(config).position(1))


def test_other_data_of_the_same_sizes_is_refused(tmp_path):
    position = Pipeline.from_config(config_of(tmp_path, numbered([2, 3]))).position(0)
    with pytest.raises(oneshape.PositionError, match="data was 2 examples"):
        Pipeline.from_config(config_of(tmp_path, numbered([2, 3], first=1))).resume(position)
    with pytest.raises(oneshape.PositionError, match="data was 2 examples"):
        from_list(numbered([2, 3], first=1)).resume(from_list(numbered([2, 3])).position(0))


def test_another_tokenizer_is_named_as_the_cause(tmp_path):
    config = config_of(tmp_path, [{"text": "some words"}])
    position = Pipeline.from_config(config, tokenizer="bytes").position(0)
    with pytest.raises(oneshape.PositionError, match="tokenizer was"):
        Pipeline.from_config(config, tokenizer="openai-community/gpt2").resume(position)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: {"next_index": 3}, "not what a loader's"),
        (lambda p: p | {"format": 99}, "Upgrade"),
        (lambda p: p | {"rows": -1}, "rows"),
    ],
)
def test_what_is_no_position_is_refused(spoil, message):
    pipe = from_list(numbered([2, 3]))
    with pytest.raises(oneshape.PositionError, match=message):
        pipe.resume(spoil(pipe.position(1)))


def test_hosts_take_equal_steps_even_with_no_row_of_their_own():
    pipe = from_list(numbered([4, 4, 4, 4, 1, 1, 1, 1]), length=4, batch_size=2)
    assert [[bool(batch["row_mask"][0]) for batch in pipe.shard(host, 2)] for host in (0, 1)] == [
        [True] * 3,
        [True, True, False],
    ]


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(oneshape.ConfigError, match=r"6 rows does not divide into 4 shards.* such as 8"):
        from_list(numbered([2]), batch_size=6).shard(0, 4)


def test_the_holdout_is_apart_from_training_and_stable_as_data_grows(tmp_path):
    def split(examples, name, **keys):
        config = config_of(tmp_path, examples, validation={"holdout": 0.25, "batch_size": 3}, epochs=2, **keys)
        return segments_of(Pipeline.from_config(config, split=name))

    examples = numbered([1, 2, 3, 4] * 100)
    train, held_out = split(examples, "train"), split(examples, "validation")
    assert sorted([*set(train), *held_out]) == [tuple(example["input_ids"]) for example in examples]
    assert 70 < len(held_out) < 130
    grown = split([*numbered([5] * 50, first=500), *examples[::-1]], "validation", seed=3)
    assert {segment for segment in grown if len(segment) < 5} == set(held_out)


def test_validation_with_sources_of_its_own_sees_each_example_once(tmp_path):
    own = write_jsonl(tmp_path / "own.jsonl", numbered([2], first=50))
    config = config_of(tmp_path, numbered([2, 3]), validation={"sources": [own]}, epochs=None)
    pipe = Pipeline.from_config(config, split="validation")
    assert [segments_of(pipe.shard(host, 4)) for host in range(4)] == [[(51000, 51001)], [], [], []]


def test_a_step_may_be_any_kind_of_integer():
    pipe = from_list(numbered([8] * 4), epochs=None)
    assert through_json(pipe.position(np.int32(2**30)))["rows"] == 2**32


def chats(prompts, answers):
    turns = (({"role": "user", "content": p}, {"role": "assistant", "content": a}) for p in prompts for a in answers)
    return [{"messages": list(each), "id": each[0]["content"]} for each in turns]


def ids_of(pipe):
    return [example["id"] for step in range(len(pipe)) for row in pipe.examples(step) for example in row]


def test_all_answers_to_a_prompt_fall_on_one_side_of_the_holdout(tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", chats([f"Q{n}" for n in range(100)], "abcd"))
    config = config_of(tmp_path, [], tokenizer="bytes", collator={"length": 256})

    def sides(**keys):
        keys = {"sources": [{"path": path, "keep_columns": ["id"]}], "validation": {"holdout": 0.2, **keys}}
        return [ids_of(Pipeline.from_config(config, split, **keys)) for split in ("train", "validation")]

    trained, held_out = sides()
    assert len(trained) + len(held_out) == 400 and held_out and not set(trained) & set(held_out)
    trained, held_out = sides(holdout_by="record")
    assert set(trained) & set(held_out)


def test_copies_of_validation_examples_are_left_out_and_counted_also_from_the_middle_of_a_run(tmp_path):
    examples = numbered([8] * 20)
    config = config_of(tmp_path, [*examples, examples[0]], batch_size=1)
    validation = {"sources": [write_jsonl(tmp_path / "sample.jsonl", [*examples[:5], *numbered([3], first=70)])]}
    before, pipe = Pipeline.from_config(config), Pipeline.from_config(config, validation=validation)
    kept = [tuple(example["input_ids"]) for example in examples[5:]]
    assert sorted(segments_of(pipe)) == kept
    assert pipe.report().sources[0].copies == 6 and "6 copies of validation examples" in str(pipe.report())
    assert sorted(segments_of(pipe.resume(before.position(9)))) == sorted(set(kept) - {*segments_of(list(before)[:9])})
    # The copies come back if that set is dropped.
    assert len(segments_of([*list(pipe)[:4], *before.resume(pipe.position(4))])) == 21


def test_concat_follows_the_seed_where_max_segments_closes_rows(tmp_path):
    examples = numbered([1, 1, 2, 9, 1, 5] * 20)
    config = config_of(tmp_path, examples, packing="concat", collator={"length": 8, "max_segments": 3})
    one, other = ({str(row) for row in real_rows(Pipeline.from_config(config, seed=seed))} for seed in (1, 2))
    assert len(one & other) < len(one) / 2
    collator = oneshape.collators.get("causal_lm", length=8, max_segments=3)
    in_memory = (Pipeline.from_source(examples, collator, batch_size=4, packing="concat", seed=seed) for seed in (1, 2))
    assert [{str(row) for row in real_rows(pipe)} for pipe in in_memory] == [one, other]
