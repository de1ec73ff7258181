import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, T5Config, T5ForConditionalGeneration

from oneshape import Pipeline, collators
from oneshape.core.errors import DataError
from oneshape.sharding.xla import model_inputs, packed_loss

X = -100
tokens = st.lists(st.integers(0, 5), min_size=1, max_size=6)


def llama(**options):
    return collators.get("llama", **{"length": 5, "pad_id": 2} | options)


def row(example, **options):
    return {key: array[0].tolist() for key, array in llama(**options).batch_fn(1)([example]).items()}


@pytest.fixture(scope="module")
def stock_collator(smollm):
    tokenizer = copy.copy(smollm)
    tokenizer.padding_side = "left"
    return DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=6, return_tensors="np")


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32).eval()


@given(pairs=st.lists(st.tuples(tokens, tokens), min_size=1, max_size=3), seq2seq=st.booleans())
def test_arrays_equal_transformers_collator(stock_collator, pairs, seq2seq):
    examples = [{"input_ids": ids, "labels": target if seq2seq else ids} for ids, target in pairs]
    expected = stock_collator(copy.deepcopy(examples))
    collator = llama(length=6, pad_id=stock_collator.tokenizer.pad_token_id, target_length=6 if seq2seq else None)
    batch = collator.batch_fn(len(examples))(examples)
    if not seq2seq:
        expected["labels"][np.arange(len(pairs)), expected["attention_mask"].argmax(1)] = X
    for key in ("input_ids", "attention_mask", "labels"):
        np.testing.assert_array_equal(batch[key], expected[key])
    np.testing.assert_array_equal(batch["position_ids"], np.maximum(expected["attention_mask"].cumsum(1) - 1, 0))
    assert sum(collator.loss_tokens(collator.convert(e)) for e in examples) == (batch["labels"] != X).sum()


def test_eos_is_learnt_and_padding_is_not_when_they_are_one_token():
    assert row({"input_ids": [5, 0, 2]})["labels"] == [X, X, X, 0, 2]


@pytest.mark.parametrize("ids", [[2, 7, 8], [2, 2, 2]])
def test_real_tokens_equal_to_the_pad_id_are_attended(ids):
    found = row({"input_ids": ids})
    assert found["attention_mask"] == found["segment_ids"] == [0, 0, 1, 1, 1]
    assert found["position_ids"] == [0, 0, 0, 1, 2]


def test_a_long_target_does_not_widen_the_inputs():
    found = row({"input_ids": [7], "labels": [3, 4, 5, 6]}, length=2, target_length=5)
    assert (found["input_ids"], found["labels"]) == ([2, 7], [X, 3, 4, 5, 6])


def test_padding_that_an_example_brings_moves_to_the_left():
    example = {"input_ids": [7, 8, 2, 2], "attention_mask": [1, 1, 0, 0], "labels": [7, 8, X, X]}
    found = row({key: torch.tensor(value) for key, value in example.items()})
    assert (found["input_ids"], found["labels"]) == ([2, 2, 2, 7, 8], [X, X, X, X, 8])


@pytest.mark.parametrize(
    ("example", "prompt", "target"),
    [
        ({"input_ids": [5, 6]}, [5, 6], []),
        ({"input_ids": [5, 6], "labels": [X, X]}, [5, 6], []),
        ({"input_ids": [5, 6, 7], "labels": [X, 9, 7]}, [5, 6, 7], [9, 7]),
        ({"input_ids": [5, 6, 7], "labels": [5, 6, 7]}, [5, 6, 7], [5, 6, 7]),
        ({"input_ids": [2, 6, 7], "labels": [X, 6, 7], "attention_mask": [0, 1, 1]}, [6, 7], [6, 7]),
        ({"input_ids": [3, 4, 5, 6, 7, 8], "labels": [X, 4, X, 6, 7, X]}, [3, 4, 5], [6, 7]),
    ],
)
def test_seq2seq_finds_the_prompt_and_the_target(example, prompt, target):
    collator = llama(target_length=3)
    once = collator.convert(example | {"id": "first"})
    for found in (once, collator.convert(once)):
        assert (found["input_ids"].tolist(), found["labels"].tolist(), found["id"]) == (prompt, target, "first")


def test_truncation_keeps_the_chosen_end_and_never_only_the_prompt():
    example = llama().convert({"input_ids": [3, 4, 5, 6, 7], "labels": [X, X, X, 6, 7]})
    assert llama(length=3).truncate(example) is None
    assert llama(length=4).truncate(example)["labels"].tolist() == [X, X, X, 6]
    assert llama(length=3, truncation_side="left").truncate(example)["labels"].tolist() == [X, 6, 7]
    seq2seq = llama(length=2, target_length=1, truncation_side="left")
    shorter = seq2seq.truncate(seq2seq.convert(example))
    assert (shorter["input_ids"].tolist(), shorter["labels"].tolist()) == ([4, 5], [6])


def test_a_truncated_prompt_keeps_the_opening_of_its_answer():
    ids = [3, 4, 5, 6, 7]
    for options, labels in [({}, [X] * 5), ({"target_length": 2}, None), ({"target_length": 2}, [8, 9])]:
        collator = llama(length=3, **options)
        batch = Pipeline.from_source(
            [{"input_ids": ids, "labels": labels}], collator, batch_size=1, overflow="truncate"
        )
        assert batch[0]["input_ids"].tolist() == [[5, 6, 7]]


def test_the_overflow_rule_names_a_long_target():
    examples = [{"input_ids": [1], "labels": [3] * n} for n in (1, 4, 2)]
    with pytest.raises(DataError, match="example 1: found 4 target_tokens, but a row holds 3"):
        Pipeline.from_source(examples, llama(target_length=3), batch_size=4)
    (batch,) = Pipeline.from_source(examples, llama(target_length=3), batch_size=4, overflow="truncate")
    assert sorted((batch["labels"] != X).sum(1)) == [0, 1, 2, 3]


def test_images_are_refused_rather_than_lost():
    with pytest.raises(DataError, match="pixel_values"):
        row({"input_ids": [1], "pixel_values": np.ones((1, 3, 2, 2))})


@torch.no_grad()
def test_real_model_generates_as_it_does_one_by_one(smollm, model):
    prompts = [smollm(text)["input_ids"] for text in ("One, two,", "The capital of France is the city of")]
    batch = llama(length=12, pad_id=smollm.pad_token_id).collate_fn(3)([{"input_ids": ids} for ids in prompts])
    greedy = {"max_new_tokens": 3, "do_sample": False}
    together = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **greedy)
    for ids, found in zip(prompts, together, strict=False):
        alone = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **greedy)
        assert found[12:].tolist() == alone[0, len(ids) :].tolist()


@torch.no_grad()
def test_real_model_has_the_unpadded_loss(smollm, model):
    ids = smollm("Padding changes nothing.")["input_ids"]
    batch = llama(length=10, pad_id=smollm.pad_token_id).collate_fn(2)([{"input_ids": ids}])
    expected = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss
    stock = model(**{key: batch[key] for key in ("input_ids", "attention_mask", "position_ids", "labels")}).loss
    torch.testing.assert_close(stock, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(packed_loss(model(**model_inputs(batch, model)).logits, batch), stock, atol=1e-4, rtol=0)


@torch.no_grad()
def test_right_padded_targets_give_an_encoder_decoder_its_unpadded_loss():
    torch.manual_seed(0)
    config = T5Config(vocab_size=10, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    t5 = T5ForConditionalGeneration(config).eval()
    example = {"input_ids": [3, 4, 5], "labels": [6, 1]}
    batch = llama(pad_id=0, target_length=4, target_padding_side="right").collate_fn(1)([example])
    found = t5(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss
    torch.testing.assert_close(found, t5(**{key: torch.tensor([ids]) for key, ids in example.items()}).loss)
