import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.masking_utils import packed_sequence_mask_function

import oneshape
from oneshape import Pipeline, collators
from oneshape.core.errors import DataError
from oneshape.demo.samples import SAMPLES

BOS, EOS, MARKER, CODES = 1, 2, 9, [20, 21, 22, 23]


def unidisc(**options):
    return collators.get("unidisc", **{"length": 9, "bos_id": BOS, "eos_id": EOS, "image_token_id": MARKER} | options)


def sample(*ids, **fields):
    return {"input_ids": list(ids), "modality": [int(token >= 20) for token in ids]} | fields


def row(example, **options):
    return {key: array[0].tolist() for key, array in unidisc(**options).batch_fn(1)([example]).items()}


def cut(example, length, **options):
    collator = unidisc(length=length, **options)
    shorter = collator.truncate(collator.convert(example))
    return shorter and shorter["input_ids"].tolist()


def test_the_worked_example():
    collator = unidisc()
    first, second = map(collator.convert, (sample(1, 5, 6, 2), sample(1, 7, 9, *CODES, 2)))
    batch = collator.fill([[first, collator.truncate(second, length=5)]])
    assert {key: array[0].tolist() for key, array in batch.items()} == {
        "input_ids": [1, 5, 6, 2, 1, 7, 2, 0, 0],
        "sample_ids": [0, 0, 0, 0, 1, 1, 1, -1, -1],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0, 0],
        "modality": [0, 0, 0, 0, 0, 0, 0, -1, -1],
        "attention_mask": [1, 1, 1, 1, 1, 1, 1, 0, 0],
        "row_mask": True,
    }


@pytest.mark.parametrize("marker", [MARKER, None])
@pytest.mark.parametrize(
    ("example", "length", "expected"),
    [
        pytest.param(sample(1, 7, 9, *CODES, 2), 7, [1, 7, 9, *CODES], id="a complete image stays"),
        pytest.param(sample(1, 7, 9, *CODES, 2), 3, [1, 7, 2], id="no marker dangles"),
        pytest.param(sample(1, 7, 2, 9, *CODES), 6, [1, 7, 2], id="no second EOS"),
        pytest.param(sample(9, 20, 21, 9, *CODES), 6, [9, 20, 21, 2], id="an earlier image stays"),
        pytest.param(sample(*CODES), 3, None, id="nothing but a cut image"),
        pytest.param(sample(1, 9, *CODES), 5, None, id="nothing but BOS"),
        pytest.param(sample(1, 5, 6, 7, 2), 3, [1, 5, 6], id="cut text gets no EOS"),
        pytest.param(sample(20, 21, 22, 23, sample_ids=[0, 0, 1, 1]), 3, [20, 21], id="images of two samples"),
    ],
)
def test_the_tail_rule(example, length, expected, marker):
    assert cut(example, length, image_token_id=marker) == expected


def test_a_word_before_an_unmarked_image_stays():
    assert cut(sample(1, 7, *CODES), 4) == [1, 7, 2]


@given(st.integers(0, 1000), st.integers(1, 30))
def test_no_cut_ends_inside_an_image(seed, length):
    collator = collators.get("unidisc", **SAMPLES["unidisc"].options | {"length": length})
    example = collator.convert(SAMPLES["unidisc"].example(np.random.default_rng(seed)))
    if shorter := collator.truncate(example):
        ids, modality = shorter["input_ids"], shorter["modality"]
        assert len(ids) <= length and ids[:-1].tolist() == example["input_ids"][: len(ids) - 1].tolist()
        images = [len(list(run)) for kind, run in itertools.groupby(modality) if kind]
        assert images == [9] * np.count_nonzero(ids == collator.image_token_id)
    else:
        assert length == 1


def test_documents_inside_an_example_stay_apart():
    collator = unidisc()
    example = collator.convert(sample(5, 6, 7, 0, sample_ids=[4, 4, 2, -1], write_flag=True, dataset_idx=3))
    batch = collator.fill([[example, example]])
    assert batch["sample_ids"][0].tolist() == [0, 0, 1, 2, 2, 3, -1, -1, -1]
    assert batch["position_ids"][0].tolist() == [0, 1, 0, 0, 1, 0, 0, 0, 0]
    assert collator.size(example) == {"tokens": 3, "segments": 2}
    assert cut(example, 9, max_segments=1) == [5, 6]


def test_a_padded_caption_keeps_its_image_and_padding_takes_no_room():
    example = sample(1, 2, 2, 2, 9, *CODES, 2, attention_mask=[1, 1, 0, 0, 1, 1, 1, 1, 1, 1])
    assert row(example, length=8, pad_id=EOS)["input_ids"] == [1, 2, 9, *CODES, 2]


def test_examples_far_longer_than_a_row_end_the_run_with_an_answer():
    examples = [sample(*[5] * 100)] * 2
    with pytest.raises(DataError, match="example 0: found 100 tokens"):
        Pipeline.from_source(examples, unidisc(), batch_size=1)
    assert len(Pipeline.from_source(examples, unidisc(), batch_size=1, overflow="truncate")) == 2


def test_packing_holds_every_example_once_and_changes_none():
    examples = [sample(1, 10 + n, *[9, 20, 21] * (n % 2), 2) for n in range(8)]
    examples = [{key: torch.tensor(value) for key, value in example.items()} for example in examples]
    before = copy.deepcopy(examples)
    for options, packing, rows in (({}, "whole", 4), ({}, "none", 8), ({"max_segments": 1}, "whole", 8)):
        pipe = Pipeline.from_source(examples, unidisc(**options), batch_size=2, packing=packing)
        # Shards stand for hosts and workers: none draws an example that another has.
        batches = [batch for index in range(2) for batch in pipe.shard(index, 2)]
        found = [
            batch["input_ids"][batch["sample_ids"] == number].tolist()
            for batch in batches
            for number in range(batch["sample_ids"].max() + 1)
        ]
        assert sorted(found) == [example["input_ids"].tolist() for example in examples] and len(batches) == rows
    torch.testing.assert_close(examples, before)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": [1]}, "no 'modality'"),
        (sample(1, 2, modality=[0]), "each of the 2 tokens"),
        (sample(1, 2, modality=[0, 2]), "0 for text"),
        (sample(1, 2, attention_mask=[0, 0]), "no token but padding"),
        (sample(1, 2, 3, sample_ids=[0, 1, 0]), "in one piece"),
    ],
)
def test_malformed_examples_are_explained(example, message):
    with pytest.raises(DataError, match=message):
        row(example)


def test_the_documented_mask_is_bidirectional_within_a_sample():
    from oneshape.sharding.jax import attention_mask

    examples = [{"input_ids": [1, 5, 9, 20, 21, 2], "modality": [0, 0, 0, 1, 1, 0]}]
    examples.append({"input_ids": [1, 6, 2], "modality": [0, 0, 0]})
    batch = oneshape.Pipeline.from_source(examples, oneshape.collators.get("unidisc", length=12), batch_size=1)[0]
    samples = torch.from_numpy(batch["sample_ids"])
    assert samples.max() > 0 and samples.min() < 0
    rows, places = torch.arange(len(samples)), torch.arange(samples.shape[1])
    expected = packed_sequence_mask_function(samples)(rows[:, None, None, None], 0, places[:, None], places)
    np.testing.assert_array_equal(attention_mask(batch["segment_ids"], causal=False), expected, strict=True)
