import collections
import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import assert_same_batches, config_of, from_list, numbered, real_rows, segments_of, tokens_of
from scipy import stats

import oneshape
from oneshape.core.spec import spec_mismatch
from oneshape.planning import concat
from oneshape.planning.permutation import derive, permutation, permute, permute_all

PACKINGS = ["whole", "concat", "none"]


@given(st.integers(1, 600), st.integers(0, 2**63 - 1))
def test_a_permutation_hits_every_index_once(count, key):
    assert sorted(permutation(count, key).tolist()) == list(range(count))


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_small_permutations_are_equally_likely(count):
    seen = collections.Counter(tuple(permutation(count, derive(0, key))) for key in range(6000))
    assert stats.chisquare([seen[order] for order in itertools.permutations(range(count))]).pvalue > 1e-3


@given(st.lists(st.tuples(st.integers(0, 2**40), st.integers(1, 40) | st.integers(1, 2**40), st.integers(-1, 9))))
def test_permuting_many_at_once_is_permuting_each(triples):
    indices, counts, keys = np.array([(i % n, n, key) for i, n, key in triples], np.int64).reshape(-1, 3).T.copy()
    assert permute_all(indices, counts, keys).tolist() == list(map(permute, indices, counts, keys))


def test_neighbours_end_up_far_apart():
    order = permutation(100_000, derive(1, 1))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01
    assert 0 <= permute(10**15 - 1, 10**15, 5) < 10**15


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop", "error"])
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=25),
    length=st.integers(2, 12),
    batch_size=st.integers(1, 5),
    max_segments=st.none() | st.integers(1, 3),
    shuffle=st.booleans(),
)
def test_every_token_comes_once_an_epoch(packing, overflow, lengths, length, batch_size, max_segments, shuffle):
    lengths = [min(n, length) for n in lengths] if overflow == "error" else [*lengths, 1]
    examples = numbered(lengths)
    collator = oneshape.collators.get("causal_lm", length=length, max_segments=max_segments)
    options = {"packing": packing, "overflow": overflow, "shuffle": shuffle, "epochs": 2, "epoch_end": "pad"}
    pipe = oneshape.Pipeline.from_source(examples, collator, batch_size=batch_size, **options)
    whole = [example["input_ids"] for example in examples]
    kept = {"truncate": [ids[:length] for ids in whole], "drop": [ids for ids in whole if len(ids) <= length]}
    kept = kept.get(overflow, whole)
    batches, steps = list(pipe), pipe.report().steps_per_epoch
    assert len(batches) == len(pipe) == 2 * steps
    for epoch in (batches[:steps], batches[steps:]):
        assert tokens_of(epoch) == [token for ids in kept for token in ids]
        assert all(batch["row_mask"].all() for batch in epoch[:-1]) and epoch[-1]["row_mask"][0]
        rows = real_rows(epoch)
        assert max(map(len, rows)) <= (1 if packing == "none" else max_segments or length)
        if packing != "concat":
            pieces = [tuple(ids[at : at + length]) for ids in kept for at in range(0, len(ids), length)]
            assert sorted(segments_of(epoch)) == pieces
        else:
            assert all(segment == tuple(range(segment[0], segment[-1] + 1)) for segment in segments_of(epoch))
            assert sum(sum(map(len, row)) < length and len(row) != max_segments for row in rows) <= 1
    for step, batch in enumerate(batches):
        assert spec_mismatch(batch, pipe.spec) is None
        assert pipe.loss_tokens(step) == (batch["labels"] != -100).sum()
    (report,), over = pipe.report().sources, sum(n > length for n in lengths)
    assert report.used["tokens"] == sum(map(len, kept)) == sum(lengths) - report.lost["tokens"]
    assert (report.split, report.truncated, report.dropped) == tuple(
        over * (overflow == r) for r in ("split", "truncate", "drop")
    )
    assert report.lower_bound <= report.rows == len(real_rows(batches[:steps]))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("options", [{}, {"layout": "t5x"}, {"wrap": True, "bos_id": 1, "eos_id": 2}])
def test_a_store_gives_the_batches_and_loss_tokens_of_a_list(tmp_path, packing, overflow, options):
    random = np.random.default_rng(0)
    examples = numbered(random.integers(1, 20, 40))
    for example in examples[5::2]:
        example["labels"] = [token if random.random() < 0.3 else -100 for token in example["input_ids"]]
    rules, options = {"packing": packing, "overflow": overflow, "epochs": 2}, {"length": 8, **options}
    stored = oneshape.Pipeline.from_config(config_of(tmp_path, examples, collator=options, **rules))
    listed = oneshape.Pipeline.from_source(examples, stored.collator, batch_size=4, **rules)
    assert_same_batches(stored, listed)
    for step, batch in enumerate(stored):
        trained = batch["labels"] != -100 if "labels" in batch else batch["decoder_loss_weights"]
        assert stored.loss_tokens(step) == listed.loss_tokens(step) == trained.sum()


@given(st.lists(st.integers(1, 30), min_size=6, max_size=60), st.none() | st.integers(1, 4), st.booleans())
def test_concat_keeps_every_token_when_blocks_hold_many_examples(lengths, max_segments, shuffle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(concat, "_MOST_BLOCKS", 5)
        collator = oneshape.collators.get("causal_lm", length=7, max_segments=max_segments)
        examples = numbered(lengths)
        pipe = oneshape.Pipeline.from_source(
            examples, collator, batch_size=3, packing="concat", shuffle=shuffle, epochs=2
        )
    assert tokens_of(pipe) == sorted(2 * [token for example in examples for token in example["input_ids"]])


def test_a_long_document_is_split_into_full_pieces_and_a_rest():
    assert sorted(map(len, segments_of(from_list(numbered([10]), length=4, overflow="split")))) == [2, 4, 4]


def test_too_long_is_an_error_by_default_with_the_count_and_the_ways_out():
    with pytest.raises(
        oneshape.DataError, match=r"example 1: found 9 tokens.* 2 of 3 .* largest has 12.*truncate or drop"
    ):
        from_list(numbered([3, 9, 12]))


def test_truncation_that_leaves_nothing_to_learn_is_a_drop():
    unanswered = {"input_ids": [1] * 10, "labels": [-100] * 9 + [1]}
    (report,) = from_list([unanswered, *numbered([10])], overflow="truncate").report().sources
    assert (report.truncated, report.dropped, report.lost) == (1, 1, {"tokens": 12})
    with pytest.raises(oneshape.DataError, match="nothing is left to train on"):
        from_list([unanswered], overflow="truncate")


@pytest.mark.parametrize("packing", PACKINGS)
def test_without_shuffling_the_order_of_the_data_is_kept(packing):
    segments = segments_of(from_list(numbered([2, 6, 8, 3, 5]), packing=packing, shuffle=False))
    assert segments == sorted(segments)


@pytest.mark.parametrize("packing", PACKINGS)
def test_an_epoch_depends_on_the_seed_and_its_number_alone(packing):
    examples = numbered([1, 2, 3, 4, 5] * 8)
    one, many = (from_list(examples, packing=packing, epochs=epochs, epoch_end="pad") for epochs in (1, None))
    assert_same_batches(itertools.islice(many, len(one)), one)
    assert real_rows(itertools.islice(many, len(one), 2 * len(one))) != real_rows(one)
    assert real_rows(from_list(examples, packing=packing, seed=1)) != real_rows(one)
    assert len(many) == sys.maxsize
    far = 10**12 * len(one)
    assert tokens_of(many[step] for step in range(far, far + len(one))) == tokens_of(one)


@pytest.mark.parametrize("packing", ["whole", "concat"])
def test_row_mates_change_between_epochs(packing):
    pipe = from_list(numbered(np.random.default_rng(0).integers(5, 25, 2000)), 64, 16, packing=packing, epochs=2)
    batches = list(pipe)
    first, second = (
        {pair for row in real_rows(epoch) for pair in itertools.combinations(sorted(s[0] // 1000 for s in row), 2)}
        for epoch in (batches[: len(batches) // 2], batches[len(batches) // 2 :])
    )
    assert len(first & second) < 0.05 * len(first)


def test_a_steps_mix_of_lengths_is_close_to_a_random_draws():
    """Steps are compared with as many tokens' worth of examples drawn at random, by their distance from the whole."""
    random = np.random.default_rng(0)
    lengths = np.minimum(np.ceil(random.lognormal(4, 0.9, 40_000)), 512).astype(int)
    plan = oneshape.pack(lengths, 512)
    order = permutation(len(plan), derive(0, 0))
    steps = [np.concatenate([lengths[plan[row]] for row in order[at : at + 32]]) for at in range(0, 32 * 150, 32)]
    shuffled = random.permutation(lengths)
    draws = np.split(shuffled, np.searchsorted(np.cumsum(shuffled), np.arange(1, 151) * 32 * 512))[:-1]

    def shares(sizes):
        return np.histogram(sizes, [1, 32, 64, 128, 256, 513], weights=sizes)[0] / sizes.sum()

    planned, drawn = (np.mean([abs(shares(s) - shares(lengths)).sum() / 2 for s in group]) for group in (steps, draws))
    assert planned < 2 * drawn


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), max_size=30))
def test_pack_places_every_example_once_under_every_budget(sizes):
    plan = oneshape.pack(
        {"tokens": [s[0] for s in sizes], "patches": [s[1] for s in sizes]}, {"patches": 4, "tokens": 9}
    )
    assert sorted(index for row in plan for index in row) == list(range(len(sizes)))
    assert all((np.array(sizes)[row].sum(axis=0) <= [9, 4]).all() for row in plan)
    assert plan.lower_bound <= len(plan) == len(oneshape.pack([s[::-1] for s in sizes], [4, 9]))


def test_pack_beats_first_fit():
    assert sorted(row.tolist() for row in oneshape.pack([5, 6, 2, 3], 8)) == [[0, 3], [1, 2]]


@pytest.mark.parametrize(
    ("sizes", "budget", "message"),
    [([1, 9], 8, "example 1: found 9"), ([1, 0], 8, "example 1"), ([1.5], 8, "whole number"), ([1], 0, "at least 1")],
)
def test_pack_refuses_what_it_cannot_place(sizes, budget, message):
    with pytest.raises(oneshape.OneshapeError, match=message):
        oneshape.pack(sizes, budget)


@pytest.mark.parametrize("packing", PACKINGS)
@given(st.integers(1, 4), st.lists(st.integers(0, 39), max_size=6))
def test_the_order_of_reading_changes_no_batch(packing, stride, jumps):
    def make():
        return from_list(numbered([1, 2, 3, 4, 5] * 3), packing=packing, epochs=20, epoch_end="pad").shard(1, 2)

    steps, pipe = [*range(0, 20, stride), *jumps, *range(20, 40, stride)], make()
    fresh = make()
    assert_same_batches((pipe[step] for step in steps), (fresh.select([0, 1])[step] for step in steps))
