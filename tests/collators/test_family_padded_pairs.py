import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import oneshape
from oneshape.collators.families.padded_pairs import PaddedPairs

NAME = "oneshape.collators.families.padded_pairs:PaddedPairs"
FAMILY = PaddedPairs(max_prompt_length=4, max_response_length=3, pad_id=1)


def tokens(most):
    return st.lists(st.integers(0, 3), min_size=1, max_size=most)


def pair(prompt, chosen, rejected):
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def pipeline(folder, records, **keys):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    collator = {"name": NAME, "max_prompt_length": 64, "max_response_length": 64}
    config = {"sources": [str(folder / "pairs.jsonl")], "tokenizer": "bytes", "collator": collator, "batch_size": 2}
    return oneshape.Pipeline.from_config(config, cache=str(folder / "cache"), **keys)


@given(tokens(4), tokens(3), tokens(3))
def test_the_prompt_is_padded_on_the_left_and_the_answers_on_the_right(prompt, chosen, rejected):
    batch = FAMILY.batch_fn(2)([pair(prompt, chosen, rejected)])
    for index, answer in enumerate((chosen, rejected)):
        left, real, right = 4 - len(prompt), len(prompt + answer), 3 - len(answer)
        assert batch["input_ids"][0, index].tolist() == [1] * left + prompt + answer + [1] * right
        assert batch["labels"][0, index].tolist() == [-100] * 4 + answer + [-100] * right
        assert batch["segment_ids"][0, index].tolist() == [0] * left + [1] * real + [0] * right
        assert batch["position_ids"][0, index].tolist() == [0] * left + list(range(real)) + [0] * right
    assert batch["pair_mask"].tolist() == [[True], [False]]


def test_truncation_cuts_answers_and_drops_a_long_prompt_or_answers_that_become_the_same():
    examples = [pair([5], [6, 7, 8, 9], [7]), pair([5] * 5, [6], [7]), pair([5], [6, 6, 6, 7], [6, 6, 6, 8])]
    pipe = oneshape.Pipeline.from_source(examples, FAMILY, batch_size=2, overflow="truncate")
    (batch,) = pipe
    assert batch["row_mask"].tolist() == [True, False]
    assert batch["input_ids"][0].tolist() == [[1, 1, 1, 5, 6, 7, 8], [1, 1, 1, 5, 7, 1, 1]]
    assert pipe.loss_tokens(0) == 4


def test_an_answer_to_a_chat_is_the_tokens_that_preference_trains(tmp_path):
    records = [{"prompt": [{"role": "user", "content": "Hi"}], "chosen": "Hello.", "rejected": "Go."}]
    pipe = pipeline(tmp_path, records)
    packed = pipeline(tmp_path, records, collator={"name": "preference", "length": 128})[0]
    for index in (0, 1):
        own, real = packed["segment_ids"] == index + 1, pipe[0]["segment_ids"][0, index] == 1
        ids, answer = pipe[0]["input_ids"][0, index, real].tolist(), pipe[0]["input_ids"][0, index, 64:][real[64:]]
        assert answer.tolist() == packed["labels"][own & (packed["labels"] != -100)].tolist()
        assert ids == packed["input_ids"][own].tolist()[: len(ids)]


def test_an_answer_of_several_turns_is_refused(tmp_path):
    def chat(*texts):
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]

    with pytest.raises(oneshape.DataError, match="chosen: found tokens with no loss inside the answer"):
        pipeline(tmp_path, [{"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "e")}])
