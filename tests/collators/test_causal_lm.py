import copy

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oneshape
from oneshape import collators
from oneshape.collators.parts import token_kernels
from oneshape.core.spec import spec_mismatch

X = -100
LAYOUTS = ["transformers", "maxtext", "t5x"]


def one_row(*examples, **options):
    collator = collators.get("causal_lm", **options)
    batch = collator.fill([[collator.convert(e if isinstance(e, dict) else {"input_ids": e}) for e in examples]])
    assert spec_mismatch(batch, collator.spec(1)) is None
    return {key: array[0].tolist() for key, array in batch.items() if key != "row_mask"}


def test_transformers_layout():
    assert one_row([1, 2, 3], [4, 5], length=6, pad_id=9) == {
        "input_ids": [1, 2, 3, 4, 5, 9],
        "labels": [X, 2, 3, X, 5, X],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "segment_ids": [1, 1, 1, 2, 2, 0],
    }


def test_maxtext_layout():
    assert one_row([1, 2, 3], [4, 5], length=6, layout="maxtext") == {
        "inputs": [1, 2, 3, 4, 5, 0],
        "inputs_position": [0, 1, 2, 0, 1, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 0],
        "targets": [2, 3, 0, 5, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 0],
        "targets_segmentation": [1, 1, 0, 2, 0, 0],
    }


def test_t5x_layout():
    assert one_row({"input_ids": [1, 2, 3], "labels": [X, X, 3]}, [4, 5], length=6, layout="t5x") == {
        "decoder_input_tokens": [0, 1, 2, 0, 4, 0],
        "decoder_target_tokens": [1, 2, 3, 4, 5, 0],
        "decoder_loss_weights": [0, 0, 1, 1, 1, 0],
        "decoder_positions": [0, 1, 2, 0, 1, 0],
        "decoder_segment_ids": [1, 1, 1, 2, 2, 0],
    }


def test_a_wrapped_row_is_one_segment_between_bos_and_eos():
    assert one_row([1, 2], [3], length=6, wrap=True, bos_id=7, eos_id=8) == {
        "input_ids": [7, 1, 2, 3, 8, 0],
        "labels": [X, 1, 2, 3, 8, X],
        "position_ids": [0, 1, 2, 3, 4, 0],
        "segment_ids": [1, 1, 1, 1, 1, 0],
    }


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=4))
def test_eos_is_trained_when_it_is_the_pad_token_too(documents):
    documents = [[*document, 2] for document in documents]
    row = one_row(*documents, length=20, pad_id=2)
    assert [label for label in row["labels"] if label != X] == [token for d in documents for token in d[1:]]
    row = one_row(*documents, length=20, pad_id=2, layout="maxtext")
    trained = [token for token, segment in zip(row["targets"], row["targets_segmentation"], strict=True) if segment]
    assert trained == [token for document in documents for token in document[1:]]


def test_supplied_labels_are_kept_and_padding_is_removed():
    example = {"input_ids": [0, 1, 2, 3], "labels": [9, 1, X, 3], "attention_mask": [0, 1, 1, 1]}
    before = copy.deepcopy(example)
    assert one_row(example, length=4)["labels"] == [X, X, 3, X]
    assert example == before


def test_it_agrees_with_transformers_collator():
    from transformers import DataCollatorWithFlattening

    examples = [{"input_ids": [5, 6, 7]}, {"input_ids": [8]}, {"input_ids": [9, 10]}]
    expected = DataCollatorWithFlattening(return_tensors="np", return_seq_idx=True)(examples)
    row = one_row(*examples, length=6)
    for key in ("input_ids", "labels", "position_ids"):
        assert row[key] == expected[key][0].tolist()
    assert row["segment_ids"] == (expected["seq_idx"][0] + 1).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_filler_is_the_declared_padding(layout):
    collator = collators.get("llm_pretrain", length=4, pad_id=3, layout=layout)
    for key, array in collator.fill([[], []]).items():
        np.testing.assert_array_equal(array, collator.spec(2)[key].empty(), strict=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[[1]], [[1] * 3, [1] * 2]], "row 1 .* 5 tokens, but a row holds 4"),
        ([[[1]] * 3], "3 segments, but a row holds 2"),
    ],
)
def test_a_row_over_its_budget_is_refused(rows, message):
    collator = collators.get("causal_lm", length=4, max_segments=2)
    with pytest.raises(oneshape.DataError, match=message):
        collator.fill([[collator.convert({"input_ids": ids}) for ids in row] for row in rows])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"tokens": [1]}, "no 'input_ids'; it has 'tokens'"),
        ({"input_ids": []}, "no token"),
        ({"input_ids": [1, -1]}, r"input_ids\[1\] is -1"),
        ({"input_ids": [2**31]}, "2147483648"),
        ({"input_ids": [2**70]}, "expected numbers"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "flat list"),
        ({"input_ids": "12"}, "expected numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, "each of the 2 tokens"),
        ({"input_ids": [1], "labels": [-1]}, "-100 for no loss"),
    ],
)
def test_a_bad_example_is_named(example, message):
    with pytest.raises(oneshape.DataError, match=f"example 1 of the batch: .*{message}"):
        collators.get("causal_lm", length=4).batch_fn(2)([{"input_ids": [1]}, example])


def test_it_serves_as_grains_batch_fn_and_fills_the_last_batch():
    batch_fn = collators.get("causal_lm", length=4).batch_fn(2)
    batches = list(grain.MapDataset.source([{"input_ids": [1] * n} for n in (1, 2, 3)]).batch(2, batch_fn=batch_fn))
    assert [batch["row_mask"].tolist() for batch in batches] == [[True, True], [True, False]]
    assert [batch["segment_ids"].sum(axis=1).tolist() for batch in batches] == [[1, 2], [3, 0]]


@pytest.mark.xla
def test_it_serves_as_torchs_collate_fn():
    import torch

    examples = [{"input_ids": torch.tensor([1, 2, 3])}]
    collate_fn = collators.get("causal_lm", length=4).collate_fn(2)
    (batch,) = torch.utils.data.DataLoader(examples, batch_size=2, collate_fn=collate_fn)
    assert batch["labels"].dtype == torch.int64
    assert batch["labels"].tolist() == [[X, 2, 3, X], [X] * 4]


def test_the_kernel_releases_the_gil():
    assert token_kernels.fill_segments.targetoptions["nogil"]


@pytest.mark.xla
def test_bfloat16_arrays_become_bfloat16_tensors():
    import ml_dtypes
    import torch

    from oneshape.collators.base import to_tensors

    tensor = to_tensors({"pixels": np.array([1.5, -3], ml_dtypes.bfloat16)})["pixels"]
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -3])
