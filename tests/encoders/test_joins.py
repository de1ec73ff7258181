"""How a prompt and an answer that are strings are put together."""

import pytest
from encoders_support import assistant, encode, learned, pipeline_of, user, written

from oneshape import tools
from oneshape.prepare import stores

ASK, ANSWER = "Tom has 3 pens and buys 4", "7 pens"
RENDERED = "<|im_start|>user\nHow many?<|im_end|>\n<|im_start|>assistant\n"
PAIRS = {"name": "preference"}


def texts(pipe):
    return [pipe.tokenizer.decode(e["input_ids"]) for step in range(len(pipe)) for r in pipe.examples(step) for e in r]


@pytest.mark.parametrize("names", [("question", "answer"), ("prompt", "completion"), ("instruction", "output")])
def test_a_question_goes_through_the_template_or_gets_a_line_break(smollm, gpt2, names):
    record = dict(zip(names, (ASK, ANSWER), strict=True))
    assert written(encode(record, smollm), smollm) == smollm.apply_chat_template(
        [user(ASK), assistant(ANSWER)], tokenize=False
    )
    assert written(plain := encode(record, gpt2), gpt2) == f"{ASK}\n{ANSWER}<|endoftext|>"
    assert learned(plain, gpt2) == [f"{ANSWER}<|endoftext|>"]
    assert written(encode(record)) == f"<bos>user:\n{ASK}\nassistant:\n{ANSWER}<eos>\n"


def test_so_do_pairs_and_prompts_for_generation(smollm, gpt2):
    pair = {"prompt": ASK, "chosen": ANSWER, "rejected": "1 pen"}
    opened = smollm.apply_chat_template([user(ASK)], tokenize=False, add_generation_prompt=True)
    for tokenizer, prompt in ((smollm, opened), (gpt2, f"{ASK}\n")):
        assert written(encode(pair, tokenizer, PAIRS), tokenizer, "rejected_").startswith(f"{prompt}1 pen")
        assert written(encode({"question": ASK}, tokenizer, generation_prompt=True), tokenizer) == prompt


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("The sky is", " blue"),
        ("def one():\n", "    return 1"),
        ("Q: Why?\nA:", "So."),
        (RENDERED, "Seven."),
        (RENDERED + "There a", "re 7."),
        ("Be brief. <|user|>Hi<|assistant|>", "Yes."),
    ],
)
def test_a_continuation_stays_as_it_is_unless_as_chat_says_otherwise(smollm, prompt, completion):
    record = {"prompt": prompt, "completion": completion}
    assert encode(record, smollm).columns["input_ids"].tolist() == smollm.encode(f"{prompt}{completion}<|im_end|>")
    assert written(encode(record, smollm, as_chat=True), smollm).startswith("<|im_start|>system")


def test_as_chat_false_glues_and_so_do_small_examples_of_bytes(smollm):
    glued = encode({"question": ASK, "answer": ANSWER}, smollm, as_chat=False)
    assert written(glued, smollm) == f"{ASK}{ANSWER}<|im_end|>"
    assert written(encode({"prompt": "2+2=", "completion": "4"})) == "2+2=4<eos>"
    assert written(encode({"prompt": "Hi", "completion": "Hello"})) == "<bos>user:\nHi\nassistant:\nHello<eos>\n"


def test_a_question_that_quotes_a_dialogue_is_a_question():
    record = {"prompt": "User: It broke.\nAssistant: Sorry.\nWhat comes next?", "completion": "A refund."}
    assert written(encode(record)).endswith("next?\nassistant:\nA refund.<eos>\n")


def test_a_question_with_stray_white_space_is_still_a_question():
    assert "user:" in written(encode({"question": "How many pens are there? ", "answer": ANSWER}))


@pytest.mark.parametrize("shard", [200, 2**21])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("bare", "decision"), [(12, "in the chat template"), (4, "joined as they stand")])
def test_all_records_decide_whatever_their_order_and_the_shards(tmp_path, monkeypatch, shard, order, bare, decision):
    monkeypatch.setattr(stores, "SMALLEST_SHARD", shard)
    records = [{"prompt": f"it is now {n}", "completion": "x" if n < bare else " x"} for n in range(48)][::order]
    pipe = pipeline_of(tmp_path, records, packing="none")
    chat, plain = "<bos>user:\n{}\nassistant:\n{}<eos>\n", "{}{}<eos>"
    expected = [chat.format(*record.values()) if bare == 12 else plain.format(*record.values()) for record in records]
    # Among continuations, a word that would be glued gets a line break.
    assert texts(pipe) == [text if bare == 12 or " x" in text else text.replace("x", "\nx") for text in expected]
    assert f"prompt and completion {decision} (4" in str(tools.inspect(pipe))


def test_one_record_with_a_system_prompt_makes_all_chats(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "SMALLEST_SHARD", 200)
    records = [{"prompt": "it is", "completion": " x"}] * 30 + [{"system": "s", "prompt": "q", "completion": "a"}]
    assert all("user:\n" in text for text in texts(pipeline_of(tmp_path, records, packing="none")))
