"""Every value beside the token ids of an example in memory is used, harmless or an error."""

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oneshape
from oneshape import DataError, Pipeline, collators

IDS, X = [11, 12, 13, 14], -100
ROUTES = {
    "batch_fn": lambda examples, collator: [collator.batch_fn(4)(examples)],
    "measured": lambda examples, collator: Pipeline.from_source(examples, collator, batch_size=4),
    "declared": lambda examples, collator: Pipeline.from_source(
        examples, collator, batch_size=4, sizes=[4] * len(examples)
    ),
    "stream": lambda examples, collator: oneshape.PackIterDataset(
        grain.MapDataset.source(examples), collator, batch_size=4
    ),
}
routes = pytest.mark.parametrize("route", ROUTES)
families = pytest.mark.parametrize("name", ["causal_lm", "llama", "supervised"])


def learned(route, name, *examples):
    batches = ROUTES[route](list(examples), collators.get(name, length=4))
    return sorted(label for batch in batches for label in batch["labels"].ravel().tolist() if label != X)


@routes
@families
def test_a_weight_of_zero_has_no_loss(route, name):
    examples = [
        {"input_ids": IDS, "weight": 0},
        {"input_ids": IDS, "labels": IDS, "weight": 1, "loss_weights": [1, 0, 1, 0]},
    ]
    assert learned(route, name, *examples) == [13]


@routes
@families
@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"weight": 2}, "loss_weights: true"),
        ({"loss_weights": [1, 0.5, 1, 1]}, "loss_weights: true"),
        ({"labels": [12, 13, 14, 15]}, "look shifted"),
        ({"labels": [X, 0, 1, 0]}, "token_fields"),
        ({"token_mask": np.array([False, False, True, True])}, "'token_mask' beside"),
        ({"answer_start_idx": np.int64(2)}, "'answer_start_idx' beside"),
        ({"prompt_len": 2}, "'prompt_len' beside"),
        ({"cu_seqlens": [0, 2, 4]}, "'cu_seqlens' beside"),
        ({"position_ids": [0, 1, 0, 1]}, "several documents"),
    ],
)
def test_what_would_change_the_loss_is_refused(route, name, beside, message):
    with pytest.raises(DataError, match=message):
        learned(route, name, {"input_ids": IDS, **beside})


@routes
@families
def test_ids_classes_and_what_a_tokenizer_adds_are_harmless(route, name):
    beside = {"id": 2, "idx": 1, "label": 1, "length": 4, "score": 0.5, "weight": "2 kg", "token_type_ids": [0] * 4}
    assert learned(route, name, {"input_ids": IDS, **beside}) == IDS[1:]


def test_the_length_of_padded_ids_is_no_place_in_them():
    example = {"input_ids": IDS, "attention_mask": [1, 1, 1, 0], "num_tokens": 3}
    assert learned("batch_fn", "causal_lm", example) == [12, 13]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([X, 0, 1, 2, 3])), min_size=1, max_size=4))
def test_a_label_is_its_own_token_or_an_error(tokens):
    example = dict(zip(("input_ids", "labels"), map(list, zip(*tokens, strict=True)), strict=True))
    if all(label in (X, token) for token, label in tokens):
        assert learned("measured", "causal_lm", example) == sorted(label for _, label in tokens[1:] if label != X)
    else:
        with pytest.raises(DataError, match="its own token"):
            learned("measured", "causal_lm", example)


@pytest.mark.parametrize(("shifted", "labels"), [(False, [12, 13, 14, X]), (True, [X, 12, 13, 14])])
def test_vita_refuses_labels_that_are_not_as_it_is_told(shifted, labels):
    collator = collators.get("vita", length=4, max_images=0, shifted_labels=shifted)
    with pytest.raises(DataError, match="shifted_labels"):
        collator.batch_fn(1)([{"input_ids": IDS, "labels": labels}])


def test_a_target_that_the_decoder_reads_loses_no_label_to_a_weight():
    collator = collators.get("seq2seq", length=4, target_length=2)
    with pytest.raises(DataError, match="loss_weights: true"):
        collator.batch_fn(1)([{"input_ids": IDS, "labels": [5, 6], "loss_weights": [0, 1]}])
