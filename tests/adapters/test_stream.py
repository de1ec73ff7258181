"""`PackOperation` in a real `grain.DataLoader`, where a loader that was never stopped is the oracle, and streams."""

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import assert_same_batches, numbered, tokens_of

import oneshape

COLLATOR = oneshape.collators.get("causal_lm", length=8)


def transforms():
    """They are made in a function so that workers get them by value, and need not import this file."""

    class NotThree(grain.transforms.Filter):
        def filter(self, example):
            return len(example["input_ids"]) != 3

    class Shortened(grain.transforms.RandomMap):
        def random_map(self, example, rng):
            return {"input_ids": example["input_ids"][: rng.integers(1, 30)]}

    class Twice(grain.experimental.FlatMapTransform):
        max_fan_out = 2

        def flat_map(self, element):
            return [element, element]

    class Stamped(grain.transforms.RandomMap):
        def random_map(self, batch, rng):
            return batch | {"stamp": rng.integers(2**31, size=1)}

    return {"filter": NotThree(), "random": Shortened(), "flat": Twice(), "stamp": Stamped()}


def loader_of(lengths, before=(), after=(), shard=(0, 1), workers=0, epochs=1, **options):
    packer = oneshape.PackOperation(COLLATOR, **{"batch_size": 2, "overflow": "split", "window_rows": 3} | options)
    return grain.DataLoader(
        data_source=numbered(lengths),
        sampler=grain.samplers.IndexSampler(len(lengths), grain.sharding.ShardOptions(*shard), True, epochs, seed=1),
        operations=[*map(transforms().get, before), packer, *map(transforms().get, after)],
        worker_count=workers,
        read_options=grain.ReadOptions(0, 0),
    )


def unbroken(iterator):
    """Its batches, and its states before each and after the last."""
    batches, states = [], [iterator.get_state()]
    for batch in iterator:
        batches.append(copied(batch))
        states.append(iterator.get_state())
    return batches, states


def copied(batch):
    return {key: np.array(array) for key, array in batch.items()}


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=3, max_size=10),
    before=st.lists(st.sampled_from(["filter", "random"]), unique=True) | st.just(["filter", "flat"]),
    after=st.sampled_from([(), ("stamp",), ("flat",)]),
    shard=st.sampled_from([(0, 1), (1, 2), (2, 3)]),
    epochs=st.integers(1, 2),
    overflow=st.sampled_from(["split", "truncate", "drop"]),
    batch_size=st.integers(1, 3),
    window_rows=st.integers(1, 5),
)
def test_a_loader_resumes_to_the_same_batches_after_any_step(**options):
    if "flat" in options["before"]:
        # Grain gives the records of a flat map no random generator.
        options["after"] = ()
    loader = loader_of(**options)
    batches, states = unbroken(used := iter(loader))
    for step, state in enumerate(states):
        # Grain's flat map gives its last elements again if an iterator that has been used is restored to its end.
        fresh_only = step == len(batches) and "flat" in (*options["before"], *options["after"])
        for iterator in [iter(loader)] if fresh_only else [iter(loader), used]:
            iterator.set_state(state)
            assert_same_batches(list(iterator), batches[step:])


def test_workers_resume_to_the_same_batches_also_after_one_has_ended():
    lengths = [30, 1, 25, 2, 7, 1, 28, 3, 4, 2, 19, 1]
    loader = loader_of(lengths, ["filter"], ["stamp"], workers=2)
    batches, states = unbroken(iterator := iter(loader))
    assert tokens_of(batches) == [
        token for each in numbered(lengths) if len(ids := each["input_ids"]) != 3 for token in ids
    ]
    assert len({batch["stamp"].item() for batch in batches}) == len(batches) > 6
    iterator = iter(loader)
    # Workers that have not yet ended are not started again.
    for step in (3, *range(len(batches))):
        iterator.set_state(states[step])
        assert_same_batches([copied(next(iterator))], [batches[step]])
        assert iterator.get_state() == states[step + 1]
    assert list(iterator) == []


def test_the_state_of_a_loader_that_did_not_pack_resumes_at_its_next_example():
    def loader(operation):
        sampler = grain.samplers.SequentialSampler(9)
        return iter(grain.DataLoader(data_source=numbered([1] * 9), sampler=sampler, operations=[operation]))

    plain, packed = loader(grain.transforms.Batch(4)), loader(oneshape.PackOperation(COLLATOR, batch_size=1))
    next(plain)
    packed.set_state(plain.get_state())
    assert tokens_of(packed) == [each["input_ids"][0] for each in numbered([1] * 9)[4:]]


def test_what_cannot_resume_exactly_is_refused():
    iterator = iter(loader_of([8] * 6))
    next(iterator)
    with pytest.raises(oneshape.PositionError, match="window_rows"):
        iter(loader_of([8] * 6, window_rows=4)).set_state(iterator.get_state())
    (shorter := iter(loader_of([1] * 6))).set_state(iterator.get_state())
    with pytest.raises(oneshape.PositionError, match="2 rows into a window, but the stream now gives 1"):
        next(shorter)
    with pytest.raises(oneshape.ConfigError, match="List it in `operations` itself"):
        oneshape.PackOperation(COLLATOR, batch_size=1)(record for record in ())


def test_examples_with_no_weight_are_left_out_but_keep_their_numbers():
    source = [{"input_ids": [1] * length, "weight": weight} for length, weight in ((2, 0), (2, 1), (2, 0), (9, 1))]
    with pytest.raises(oneshape.DataError, match="example 3: found 9 tokens"):
        list(oneshape.PackIterDataset(grain.MapDataset.source(source), COLLATOR, batch_size=1))
