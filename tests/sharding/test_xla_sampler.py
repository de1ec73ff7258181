import json
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from oneshape import collators
from oneshape.core.errors import ConfigError, DataError, PositionError
from oneshape.sharding.xla import DistributedSampler, MarkFiller

sizes, worlds, seeds = st.integers(1, 40), st.integers(1, 7), st.integers(0, 99)


def samplers(size, world, state=None, **options):
    made = [DistributedSampler(range(size), world, rank, **options) for rank in range(world)]
    for sampler in made if state else ():
        sampler.load_state_dict(json.loads(json.dumps(state)))
    return made


def real(size, indices):
    return [example for example in MarkFiller(range(size)).__getitems__(list(indices)) if example is not None]


@given(sizes, worlds, seeds, st.integers(0, 3), st.booleans(), st.booleans())
def test_the_order_is_torchs(size, world, seed, epoch, shuffle, drop_last):
    options = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last and size >= world}
    for ours in samplers(size, world, **options):
        theirs = data.DistributedSampler(range(size), world, ours.rank, **options)
        ours.set_epoch(epoch)
        theirs.set_epoch(epoch)
        assert list(ours) == list(ours) == list(theirs)
        assert len(ours) == len(theirs)


def test_the_order_is_torchs_in_a_large_epoch():
    assert list(DistributedSampler(range(140_001), 2, 1)) == list(data.DistributedSampler(range(140_001), 2, 1))


@given(sizes, worlds, seeds, st.booleans())
def test_head_and_resumed_tail_are_the_unbroken_order(size, world, seed, drop_last):
    options = {"seed": seed, "drop_last": drop_last and size >= world}
    saved = samplers(size, world, **options)[-1]
    saved.set_epoch(3)
    # The whole epoch has been handed out, as under a deep prefetch.
    unbroken = list(saved)
    for cut in range(len(unbroken) + 1):
        resumed = samplers(size, world, saved.state_dict(cut), **options)[-1]
        resumed.set_epoch(3)
        assert unbroken[:cut] + list(resumed) == unbroken
        assert list(resumed) == unbroken


@given(sizes, st.lists(st.tuples(worlds, st.integers(0, 5)), max_size=3), worlds, seeds)
def test_each_example_comes_once_however_the_ranks_change(size, legs, last_world, seed):
    state, seen = None, []
    for world, turns in [*legs, (last_world, size)]:
        ranks = samplers(size, world, state, seed=seed)
        taken = [list(islice(sampler, turns)) for sampler in ranks]
        assert len({len(indices) for indices in taken}) == 1
        seen += real(size, (index for turn in zip(*taken, strict=True) for index in turn))
        state = ranks[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in ranks)
    assert seen == list(data.DistributedSampler(range(size), 1, 0, seed=seed))


def test_a_state_from_two_ranks_resumes_on_one():
    state = samplers(16, 2, shuffle=False)[0].state_dict(consumed=4)
    [sampler] = samplers(16, 1, state, shuffle=False)
    assert next(iter(data.DataLoader(range(16), batch_size=4, sampler=sampler))).tolist() == [8, 9, 10, 11]


def test_a_save_at_the_end_of_an_epoch_loses_none():
    [saved] = samplers(6, 1)
    list(saved)
    [resumed] = samplers(6, 1, saved.state_dict())
    for sampler in (saved, resumed):
        sampler.set_epoch(1)
    assert list(resumed) == list(saved)
    assert sorted(resumed) == list(range(6))


def test_evaluation_is_not_skewed_by_repeats():
    scores = MarkFiller([1, 0, 0, 0, 0])
    ranks = [[scores[index] for index in sampler] for sampler in samplers(5, 2, shuffle=False)]
    assert ranks == [[1, 0, 0], [0, 0, None]]


@pytest.mark.parametrize(("size", "world", "steps"), [(10, 2, 3), (7, 2, 2), (2, 4, 1)])
def test_every_rank_takes_equal_steps_of_one_shape(size, world, steps):
    dataset = MarkFiller([{"input_ids": [index] * (1 + index % 3)} for index in range(size)])
    collate = collators.get("causal_lm", length=4).collate_fn(2)
    seen = []
    for sampler in samplers(size, world):
        batches = list(data.DataLoader(dataset, batch_size=2, sampler=sampler, collate_fn=collate))
        assert [batch["input_ids"].shape for batch in batches] == [(2, 4)] * steps
        seen += [index for batch in batches for index in batch["input_ids"][batch["row_mask"], 0].tolist()]
        assert all((batch["labels"][~batch["row_mask"]] == -100).all() for batch in batches)
    assert sorted(seen) == list(range(size))


def test_a_dataset_that_reads_batches_is_asked_for_the_real_examples_only():
    subset = data.Subset(torch.arange(10, 20), [4, 3, 2])
    assert MarkFiller(subset).__getitems__(list(samplers(3, 2, shuffle=False)[1])) == [13, None]


def test_an_iterator_that_is_never_read_keeps_the_state():
    [sampler] = samplers(5, 1, samplers(5, 1, shuffle=False)[0].state_dict(3), shuffle=False)
    iter(sampler)
    assert list(sampler) == [3, 4]


def test_a_state_of_another_order_is_refused():
    state = samplers(5, 1)[0].state_dict()
    with pytest.raises(PositionError, match="examples was 5 and is now 6; seed was 0 and is now 1"):
        samplers(6, 1, state, seed=1)
    with pytest.raises(PositionError, match="consumed 9 of 5"):
        samplers(5, 1, state | {"consumed": 9})
    with pytest.raises(PositionError, match="not what a sampler's state_dict"):
        samplers(5, 1, {"step": 3})


def test_bad_arguments_are_refused():
    with pytest.raises(ConfigError, match="rank: found 2, expected 0 to 1"):
        DistributedSampler(range(5), 2, 2)
    with pytest.raises(ConfigError, match="drop all 1 examples"):
        DistributedSampler(range(1), 2, 0, drop_last=True)
    with pytest.raises(DataError, match="empty"):
        DistributedSampler([], 1)
