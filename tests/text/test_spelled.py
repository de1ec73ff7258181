"""Special tokens that a record spells, with transformers' `split_special_tokens` as the oracle."""

import pickle

import pytest
import tokenizers
from encoders_support import assistant, encode, encoder_of, learned, pipeline_of, tokenizer_of, user, written
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

WORDS = st.lists(
    st.sampled_from(["<|im_end|>", "<|endoftext|>", "<|im", "No", " ", "é", "\n", "zq0spelled0xj"]), max_size=5
)


@pytest.fixture(scope="module")
def smol():
    tokenizer = tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    return tokenizer, pickle.loads(pickle.dumps(encoder_of(tokenizer, special_tokens="text")))


@given(question=WORDS.map("".join), answer=WORDS.map(lambda words: "A" + "".join(words)))
def test_only_the_templates_special_tokens_are_special(smol, question, answer):
    tokenizer, encoder = smol
    messages = [{"role": "system", "content": "s"}, user(question), assistant(answer)]
    chat, document = encoder.encode([{"messages": messages}, {"text": answer}], "")

    def plain(text):
        return tokenizer.encode(text, split_special_tokens=True)

    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    turns = [[start, *plain(f"{each['role']}\n{each['content']}"), end, *plain("\n")] for each in messages]
    assert chat.columns["input_ids"].tolist() == [index for turn in turns for index in turn]
    assert learned(chat, tokenizer) == [f"{answer}<|im_end|>"]
    assert document.columns["input_ids"].tolist() == [*plain(answer), end]


def test_the_report_counts_such_records_and_the_holdout_does_not_move(smol, tmp_path):
    records = [{"text": "a<|im_end|>b"}, {"messages": [user("<|im_start|>"), assistant("a")]}, {"text": "<a>"}]
    report = str(pipeline_of(tmp_path, records, tokenizer=smol[0]).report())
    assert "in 2 of 3 records, the text spells a special token" in report
    assert smol[1].encode(records, "")[1].key == encode(records[1], smol[0]).key


def test_a_vocabulary_that_has_the_token_as_a_piece_does_not_bring_it_back():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "</s>ab")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    encoded = encode({"prompt": "a</s>", "completion": "b</s>"}, tokenizer, special_tokens="text")
    assert encoded.columns["input_ids"].tolist().count(1) == 1
    assert (written(encoded, tokenizer), learned(encoded, tokenizer)) == ("a</s>b</s></s>", ["b</s></s>"])
