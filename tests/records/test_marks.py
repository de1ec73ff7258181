"""Marks that say what is to be learned, in every place where data has them."""

import numpy as np
import pytest
from encoders_support import assistant, encode, learned, pipeline_of, user
from hypothesis import given
from hypothesis import strategies as st
from records_support import checked

import oneshape
from oneshape import DataError, collators


def chat(first, **columns):
    return {"messages": [user("q"), first, user("r"), assistant("Seven.")], **columns}


def part(text, **marks):
    return {"type": "text", "text": text, **marks}


@pytest.mark.parametrize(
    "key", ["loss", "Train", "training", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"]
)
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1.0), ("false", "1")])
def test_a_mark_on_a_message(key, off, on):
    assert learned(encode(chat(assistant("Nine.", **{key: off})))) == ["Seven.<eos>"]
    assert learned(encode(chat(assistant("Nine.", **{key: on})))) == ["Nine.<eos>", "Seven.<eos>"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat(assistant("Nine.", masked=True)), []),
        (chat(assistant("Nine."), loss_mask=[0, 0, 0, 1]), []),
        (chat(assistant("Nine."), train=[False, True]), []),
        (chat(assistant("Nine."), loss=2.5), ["Nine.<eos>"]),
        (chat(assistant("Nine."), loss_mask="[false, true]"), []),
        (chat(assistant("Nine."), loss_mask=np.array([0, 1, 0, 1])), ["Nine.<eos>"]),
        (chat(assistant([part("Nine.", weight=0)])), []),
        (chat(assistant([part("Nine.", train=False), part("Two.")])), ["Two.<eos>"]),
        (chat(assistant([part("Nine."), part("Two.", loss=True)], loss=False)), ["Two.<eos>"]),
        (
            chat(assistant("Nine.Two.", train_detail=[{"begin_offset": 0, "end_offset": 4, "train": False}])),
            ["Two.<eos>"],
        ),
        (chat(assistant("abc", train_detail=[{"begin_offset": 1, "end_offset": 1, "train": True}])), ["b", "<eos>"]),
    ],
)
def test_marks_on_parts_and_in_columns(record, expected):
    assert learned(encode(record)) == [*expected, "Seven.<eos>"]


@given(st.lists(st.tuples(st.text("ab:é", min_size=1, max_size=3), st.sampled_from([0, 1, 2])), min_size=1, max_size=5))
def test_each_part_has_its_own_weight(pieces):
    encoded = encode(chat(assistant([part(text, weight=weight) for text, weight in pieces])))
    expected = [weight for text, weight in pieces for _ in text.encode()]
    weights = encoded.weights.get("loss_weights", 1) * (encoded.columns["labels"] != -100)
    assert weights[len("?user:\nq\nassistant:\n") :][: len(expected)].tolist() == expected


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (chat(assistant("a", mask=True)), {}, "the key 'mask'"),
        (chat(assistant("a", weight=0.1)), {}, "loss_weights: true"),
        ({"text": "a", "weight": 0.5}, {}, "loss_weights: true"),
        (chat(assistant("a"), weight=2), {}, "loss_weights: true"),
        ({"text": "a", "train": False}, {}, "'train' marks what"),
        (chat(assistant("a", loss_scale="react")), {}, "expected 0 for no loss"),
        (chat(assistant("a"), loss_mask=[1, 0, 1]), {}, "each of the 4 messages or 2 answers"),
        (chat(assistant("a", loss=False)), {"loss_on": "all"}, "treats all alike"),
        (chat(assistant("", tool_calls=[{"name": "f", "arguments": {}, "loss": False}])), {}, "on one tool call"),
        (chat(assistant("a"), train=False), {}, "'train' marks what"),
        ({"prompt": "q", "completion": "a", "loss_mask": 0}, {}, "'loss_mask' marks what"),
        ({"input_ids": [1, 2], "action_mask": [0, 1]}, {}, "loss_mask: action_mask"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, 4]}, {}, "shifted"),
        ({"input_ids": [1, 2, 3, 4], "cu_seqlens": [0, 2, 4]}, {}, "cu_seqlens"),
        ({"instruction": "q", "output": "a", "label": 0}, {}, "undesirable"),
        ({"instruction": "q", "output": "a", "kto_tag": -1}, {}, "undesirable"),
        ({"instruction": "q", "output": "a", "label": 1, "is_correct": False}, {}, "undesirable"),
        (chat(assistant("a"), label=False), {}, "undesirable"),
        ({"prompt": "q", "completion": "a", "kto_tag": "False"}, {}, "undesirable"),
        (
            {"prompt": "q", "chosen": [assistant([part("a", weight=0), part("b")])], "rejected": "c"},
            {"collator": {"name": "preference"}},
            "whole answers",
        ),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(record, options, message):
    with pytest.raises(DataError, match=message):
        checked(record, **options)


def test_a_token_of_weight_0_has_no_loss():
    assert checked({"input_ids": [5, 6, 7], "loss_weights": [0, 0, 1]}).columns["labels"].tolist() == [-100, -100, 7]
    padded = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "Loss Weights": "[0, 0, 1]"}
    assert checked(padded).columns["labels"].tolist() == [-100, 6]


def test_a_column_of_marks_may_be_named_ignored_or_carried(tmp_path):
    record = {"input_ids": [1, 2, 3], "action_mask": [0, 0, 1]}
    assert encode(record, columns={"loss_mask": "action_mask"}).columns["labels"].tolist() == [-100, -100, 3]
    assert "labels" not in encode(record, columns={"loss_mask": None}).columns
    pipe = pipeline_of(tmp_path, [record], collator={"length": 3, "token_fields": ["action_mask"]})
    assert pipe[0]["action_mask"].tolist() == [[0, 0, 1]]


def test_a_mark_that_asks_for_a_loss_on_a_question_is_refused():
    with pytest.raises(DataError, match="user message"):
        encode({"messages": [user("q") | {"train": True}, assistant("a")]})
    assert learned(encode({"messages": [user("q") | {"train": False}, assistant("a")]})) == ["a<eos>"]


def test_undesirable_answers_are_skipped_or_carry_their_label(tmp_path):
    records = [{"prompt": "q ", "completion": answer, "label": answer == "y"} for answer in "yn"]
    labels = pipeline_of(tmp_path, records, {"on_error": "skip"})[0]["labels"]
    assert labels[labels != -100].tolist() == [ord("y"), 257]
    collator = {"length": 8, "max_segments": 2, "example_fields": {"label": "bool"}}
    pipe = pipeline_of(tmp_path, records, collator=collator)
    assert pipe[0]["label"].tolist() == [[True, False]]
    assert not pipe.report().sources[0].reading.unused_columns


def routes(folder, record, name):
    yield lambda: pipeline_of(folder, [record], collator={"name": name, "length": 4})[0]
    collator = collators.get(name, length=4)
    yield lambda: oneshape.Pipeline.from_source([record], collator, batch_size=1)[0]
    arrays = {key: np.array(value, np.int32) for key, value in record.items()}
    yield lambda: oneshape.Pipeline.from_source([arrays], collator, batch_size=1)[0]


@pytest.mark.parametrize("name", ["causal_lm", "llama", "supervised"])
@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 0, 1, 1]},
        {"loss_mask": [0, 0, 1, 1], "position_ids": [0, 1, 2, 3]},
        {"assistant_masks": [1, 0, 1, 1], "completion_mask": [0, 1, 1, 1], "seq_lengths": [4]},
        {"assistant_masks": [0, 1, 1, 1], "labels": [5, -100, 7, 8]},
    ],
)
def test_masks_beside_ids_by_every_route(name, masks, tmp_path):
    for batch in routes(tmp_path, {"input_ids": [5, 6, 7, 8], **masks}, name):
        assert batch()["labels"].tolist() == [[-100, -100, 7, 8]]


@pytest.mark.parametrize(
    "bounds", [{"seq_lengths": [2, 2]}, {"attention_mask": [1, 1, 2, 2]}, {"segment_ids": [1, 1, 2, 2]}]
)
def test_several_documents_in_one_record_are_kept_apart_or_refused(bounds, tmp_path):
    record = {"input_ids": [5, 6, 7, 8], **bounds}
    for batch in routes(tmp_path, record, "supervised"):
        assert (batch()["segment_ids"].tolist(), batch()["labels"].tolist()) == ([[1, 1, 2, 2]], [[-100, 6, -100, 8]])
    for batch in routes(tmp_path, record, "causal_lm"):
        with pytest.raises(DataError, match="several documents"):
            batch()


def test_positions_that_start_again_are_several_documents():
    with pytest.raises(DataError, match="several documents"):
        encode({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]})


def test_masks_beside_the_ids_of_a_pair():
    record = {"chosen_input_ids": [1, 2, 3], "rejected_input_ids": [1, 2, 4]}
    record |= {"chosen_loss_mask": [0, 1, 1], "rejected_loss_mask": [0, 1, 1]}
    assert encode(record, collator={"name": "preference"}).columns["rejected_labels"].tolist() == [-100, 2, 4]
