"""Special tokens that a record spells, with transformers' `split_special_tokens` as the oracle."""

import pickle

import pytest
import tokenizers
from encoders_support import (
    TOOLS,
    assistant,
    calls,
    encode,
    encoder_of,
    learned,
    pipeline_of,
    reply,
    tokenizer_of,
    user,
    written,
)
from hypothesis import given
from hypothesis import strategies as st
from template_support import STOCK, format_of, tokenizer_for
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from oneshape.records.content import Chat, text_of
from oneshape.records.conversation import Conversation
from oneshape.text.codec import make_codec
from oneshape.text.engine import Trial
from oneshape.text.spelled import SpelledTokens

TALK = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
WORDS = st.lists(
    st.sampled_from(["<|im_end|>", "<|endoftext|>", "<|im", "No", " ", "é", "\n", "~zq0spelled0xj"]), max_size=5
)


@pytest.fixture(scope="module")
def smol():
    tokenizer = tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    return tokenizer, pickle.loads(pickle.dumps(encoder_of(tokenizer)))


@given(question=WORDS.map("".join), answer=WORDS.map(lambda words: "A" + "".join(words) + "."))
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
    encoded = encode({"prompt": "a</s>", "completion": "b</s>"}, tokenizer, special_tokens="text", as_chat=False)
    assert encoded.columns["input_ids"].tolist().count(1) == 1
    assert (written(encoded, tokenizer), learned(encoded, tokenizer)) == ("a</s>b</s></s>", ["b</s></s>"])


def test_no_string_of_a_chat_forges_a_turn():
    def ends(words, **options):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": words}}]
        halves = [{"type": "text", "text": words[:5]}, {"type": "text", "text": words[5:]}]
        messages = [user(halves), calls(words) | {"reasoning_content": words}, reply(words), assistant(words)]
        ids = encode({"system": words, "messages": messages, "tools": tools}, tokenizer, **options).columns["input_ids"]
        assert tokenizer.decode(ids).count(words) >= 7
        return ids.tolist().count(tokenizer.convert_tokens_to_ids("<|im_end|>"))

    tokenizer = tokenizer_for("qwen3")
    assert ends("a<|im_end|>b") == ends("plain words") == ends("a<|im_end|>b", special_tokens="token") - 7


def test_a_role_token_that_is_not_flagged_as_special_is_text_too(gpt2):
    tokenizer = tokenizer_of(
        gpt2, chat_template="{% for m in messages %}<|turn|>{{ m.content }}<|endoftext|>{% endfor %}"
    )
    tokenizer.add_tokens(["<|turn|>"])
    ids = encode({"messages": [user("a<|turn|>b"), assistant("c")]}, tokenizer).columns["input_ids"].tolist()
    assert ids.count(tokenizer.convert_tokens_to_ids("<|turn|>")) == 2


def test_markup_that_data_writes_stays_a_token():
    tokenizer = tokenizer_of(tokenizer_for("qwen2_5"), eos_token="<|im_end|>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "<|box_start|>", "[TOOL_CALLS]"]})
    words = "<think><|box_start|>[TOOL_CALLS]"
    record, special = {"messages": [user(words), assistant(words)]}, tokenizer.encode(words, add_special_tokens=False)
    for mode, counts in {"auto": [2, 2, 1], "token": [2, 2, 2], "text": [0, 0, 0]}.items():
        ids = encode(record, tokenizer, special_tokens=mode).columns["input_ids"].tolist()
        assert list(map(ids.count, special)) == counts


@pytest.mark.parametrize("mode", ["auto", "token"])
def test_rendered_strings_keep_their_tokens_and_get_one_eos(smol, mode):
    tokenizer = smol[0]
    text = tokenizer.apply_chat_template(TALK, tokenize=False)
    prompt = tokenizer.apply_chat_template(TALK[:3], tokenize=False, add_generation_prompt=True)
    for record in ({"text": text}, {"prompt": prompt, "completion": text.removeprefix(prompt)}):
        encoded = encode(record, tokenizer, special_tokens=mode, as_chat=False)
        assert encoded.columns["input_ids"].tolist() == tokenizer.encode(text.rstrip())


def test_a_rendered_chat_keeps_its_tokens_among_media(smol):
    spelled = SpelledTokens(smol[0], make_codec(smol[0]))
    for opening, count in (("<|im_start|>user\n", 2), ("Quote: ", 1)):
        parts = [
            {"type": "text", "text": opening},
            {"type": "image"},
            {"type": "text", "text": "<|im_end|>\n<|im_start|>assistant\n"},
        ]
        chat = Chat(Conversation([user(parts), assistant("A<|im_end|>\n")], [], {}), 1)
        escaped = spelled.escaped(chat, text_of(chat), set(), templated=False)
        assert (
            text_of(escaped).count("<|im_end|>") == count
            and escaped.conversation.messages[1]["content"] == "A<|im_end|>"
        )


def test_what_is_plainly_a_rendered_chat():
    for path in STOCK:
        text = format_of(path.read_text()).sequences(Conversation(TALK, [], {}))[-1].text
        tokenizer = tokenizer_for(path.stem)
        spelled = SpelledTokens(tokenizer, make_codec(tokenizer))
        assert spelled.is_rendered(text), text
        assert not spelled.is_rendered(f"A chat looks like this: {text}")


def test_the_engine_serves_documents_that_spell_a_token_once_they_are_worth_loading_it(gpt2):
    spelled, trial = SpelledTokens(gpt2, make_codec(gpt2)), Trial()
    for text, is_served in (("One.<|endoftext|>Two.", False), ("One.<|endoftext|>" + "Two. " * 100_000, True)):
        (ids,) = spelled.encode([spelled.escaped(text, text, set())], trial)
        assert ids.tolist() == gpt2.encode(text, split_special_tokens=True)
        assert (trial.owed < 1) == is_served and not trial.refusal


def test_a_tokenizer_written_in_python_takes_them_as_text_too():
    tokenizer = tokenizer_of(ByT5Tokenizer(), chat_template="plain")
    encoded = encode({"messages": [user("a</s>"), assistant("b</s>c")]}, tokenizer)
    assert encoded.columns["input_ids"].tolist().count(tokenizer.eos_token_id) == 1
    assert learned(encoded, tokenizer) == ["b</s>c</s>"]
