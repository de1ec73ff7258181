"""Chats under real templates, with transformers' rendering and trl's marked templates as the oracle."""

import datetime
import functools
import re

import numpy as np
import pytest
from encoders_support import TOOLS, assistant, calls, encode, encoder_of, learned, reply, runs, system, user, written
from hypothesis import given
from hypothesis import strategies as st
from template_support import source_of, tokenizer_for

from oneshape import ConfigError, DataError
from oneshape.config.text import EncodeOptions
from oneshape.records.conversation import Conversation, read_messages
from oneshape.text.chat import ChatFormat

TALK = [system("Be brief."), user(" Is it late?\n"), assistant("Not yet."), user("And now?"), assistant("Yes: 夜 🌙")]
TOOL_USE = [user("Tide?"), calls("Hull"), reply('At "noon"'), assistant("Noon."), user("Thanks"), assistant("Bye.")]
TWO_REPLIES = [user("Tides?"), calls("Hull", "Leith"), reply("noon"), reply("dusk", 1), assistant("Both.")]


PLAIN = "smollm2 llama3 llama3_1 llama3_1_v2 qwen2_5 qwen3_vl gemma3 gemma4 mistral mistral_large_4 cohere2 gptoss"
PLAIN += " deepseekv3 phi4 olmo3_think lfm2 inkling"
CASES = [
    *((name, TALK, None) for name in PLAIN.split()),
    *((name, TOOL_USE, TOOLS) for name in ("llama3_1", "qwen2_5", "qwen3_coder", "gptoss", "mistral_large_4")),
    *((name, TWO_REPLIES, TOOLS) for name in ("qwen2_5", "qwen3_coder", "gemma4", "mistral_large_4", "inkling")),
    ("qwen2_5", [user("Hi"), assistant("One."), assistant("Two."), user("Hm"), assistant("Three.")], None),
    ("llama3", [system("Greet."), assistant("Hello."), user(""), assistant("Well?"), user("Bye")], None),
]


@pytest.mark.parametrize(("name", "messages", "tools"), CASES, ids=[case[0] for case in CASES])
def test_stock_template_gives_the_marked_templates_mask(name, messages, tools):
    tokenizer = tokenizer_for(name)
    record = {"messages": messages, "tools": tools}
    # These rewrite earlier turns, or write an answer after another prompt than at inference.
    whole = name in ("gptoss", "deepseekv3", "olmo3_think")
    encoded = encode(record, tokenizer, template_date=datetime.date.today().isoformat(), split_chats=not whole)
    ids = encoded.columns["input_ids"]
    assert ids.tolist() == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert (ids == tokenizer.bos_token_id).sum() <= 1
    marked = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=source_of(f"{name}_training"), return_assistant_tokens_mask=True
    )
    oracle = [tokenizer.decode(run) for run in runs(marked["input_ids"], marked["assistant_masks"])]
    # trl also trains the line break after the end-of-turn token, which no model gets to write.
    assert learned(encoded, tokenizer) == [text.rstrip("\n") for text in oracle]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano", "olmo3_instruct"])
def test_reasoning_and_adjacent_replies_keep_the_ids_of_the_whole_render(name):
    tokenizer = tokenizer_for(name)
    thinks = "olmo" not in name
    first = assistant("Early.", **({"reasoning_content": "first thought"} if thinks else {}))
    last = assistant("Both.", **({"reasoning_content": "last thought"} if thinks else {}))
    messages = [user("When?"), first, *TWO_REPLIES[:-1], last]
    encoded = encode({"messages": messages, "tools": TOOLS}, tokenizer, split_chats=False)
    stop = tokenizer.convert_tokens_to_ids(["<|user|>"] * (name == "glm4moe"))
    whole = tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    assert encoded.columns["input_ids"].tolist() == whole + stop
    early, call, final = learned(encoded, tokenizer)
    assert "Early." in early and "Hull" in call and "Leith" in call and "Both." in final
    assert ("last thought" in final) == thinks
    assert not re.search("When|Tides|noon|dusk|assistant|tool_response", early + call + final)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["A<|im_end|>", "<think>\nwhy\n</think>\n\nB<|im_end|>"]),
        # Its generation prompt opens the reasoning, so the model never writes that tag.
        ("qwen3_5_think", ["A<|im_end|>", "why\n</think>\n\nB<|im_end|>"]),
        # Here the next role's token ends a turn.
        ("glm4moe", ["\n<think></think>\nA<|user|>", "\n<think>why</think>\nB<|user|>"]),
    ],
)
def test_reasoning_within_content_and_a_count_of_what_a_whole_chat_lacks(name, expected):
    chat = [user("a"), assistant("<think>\nhow\n</think>\n\nA"), user("b"), assistant("<think>\nwhy\n</think>\n\nB")]
    encoded = encode({"messages": chat}, tokenizer_for(name), split_chats=False)
    assert learned(encoded, tokenizer_for(name)) == expected
    assert "leaves out the reasoning" in str(encoded.notes)


def test_the_eos_after_a_whole_chat_is_no_end_of_turn():
    tokenizer = tokenizer_for("phi3")
    assert learned(encode({"messages": TALK}, tokenizer), tokenizer) == ["Not yet.<|end|>", "Yes: 夜 🌙<|end|>"]


MARKERS = {
    "qwen2_5": (["<|im_end|>\n", "<|im_start|>assistant\n", "<|im_start|>user\n"], "{}<|im_end|>"),
    "llama3": (["<|eot_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\n"], "{}<|eot_id|>"),
    "gemma3": (["<end_of_turn>\n", "<start_of_turn>model\n", "<start_of_turn>user\n"], "{}<end_of_turn>"),
    "mistral": ([" [/INST]", " [INST] ", "</s>"], " {}</s>"),
}
encoder_for = functools.cache(lambda name: encoder_of(tokenizer_for(name)))


@pytest.mark.parametrize("name", MARKERS)
@given(data=st.data())
def test_text_that_looks_like_a_marker_never_moves_the_mask(name, data):
    markers, form = MARKERS[name]
    words = st.lists(st.sampled_from([*markers, "No", " ", "é", "\n", "zq0xj1zq0xj"]), max_size=5).map("".join)
    turns = data.draw(st.lists(st.tuples(words, words.map(lambda text: f"a{text}".strip())), min_size=1, max_size=3))
    messages = [message for question, answer in turns for message in (user(question), assistant(answer))]
    (encoded,) = encoder_for(name).encode([{"messages": messages}], "")
    assert learned(encoded, tokenizer_for(name)) == [form.format(answer) for _, answer in turns]


def test_answers_in_a_row_may_quote_the_header_between_them():
    tokenizer, quote = tokenizer_for("qwen2_5"), "a<|im_end|>\n<|im_start|>assistant\nb"
    chat = [user("q"), assistant(quote), assistant("c")]
    assert learned(encode({"messages": chat}, tokenizer), tokenizer) == [f"{quote}<|im_end|>", "c<|im_end|>"]


def test_a_message_whose_ends_the_template_tests():
    tokenizer = tokenizer_for("qwen3")
    chat = [user("q"), assistant("A", reasoning_content="r"), user("<tool_response>1</tool_response>"), assistant("B")]
    encoded = encode({"messages": chat}, tokenizer)
    assert written(encoded, tokenizer) == tokenizer.apply_chat_template(chat, tokenize=False)
    assert [text.split("\n")[-1] for text in learned(encoded, tokenizer)] == ["A<|im_end|>", "B<|im_end|>"]


def test_generation_blocks_decide_where_a_template_has_them():
    tokenizer = tokenizer_for("qwen3_training")
    encoded = encode({"messages": TALK}, tokenizer)
    oracle = tokenizer.apply_chat_template(TALK, return_assistant_tokens_mask=True)
    np.testing.assert_array_equal(encoded.columns["labels"] != -100, oracle["assistant_masks"])
    assert len(learned(encode({"messages": TALK}, tokenizer, loss_on="last"), tokenizer)) == 1


@pytest.mark.parametrize(
    ("name", "messages", "lost"),
    [
        ("gptoss", TWO_REPLIES, "a call of 'tide'"),
        ("llama3_1", [user("q"), calls("Hull") | {"content": "Let me look."}], "the answer 'Let me look.'"),
        ("smollm2", [user("q"), assistant("a", reasoning_content="hidden")], "the reasoning 'hidden'"),
        ("gptoss", [user("q"), assistant("a"), user("r"), assistant("b"), user("s"), system("Late.")], "'Late.'"),
    ],
)
def test_what_a_template_leaves_out_is_an_error_unless_allowed(name, messages, lost):
    with pytest.raises(DataError, match=f"leaves out .*{lost}.*allow_unrendered"):
        encode({"messages": messages}, tokenizer_for(name))
    encoded = encode({"messages": messages}, tokenizer_for(name), allow_unrendered=True, split_chats=False)
    assert learned(encoded, tokenizer_for(name))


@pytest.mark.parametrize(("name", "end"), [("smollm2", "<|im_end|>"), ("gemma", "<end_of_turn>")])
def test_tool_use_is_written_as_text_for_a_template_that_ignores_it(name, end):
    tokenizer, record = tokenizer_for(name), {"messages": TWO_REPLIES, "tools": TOOLS}
    encoded = encode(record, tokenizer)
    call = '<tool_call>\n{{"name": "tide", "arguments": {{"port": "{}"}}}}\n</tool_call>'.format
    assert learned(encoded, tokenizer) == [f"{call('Hull')}\n{call('Leith')}{end}", f"Both.{end}"]
    assert all(words in written(encoded, tokenizer) for words in ("High water.", "noon", "dusk"))
    assert "into the messages as text" in str(encoded.notes)
    with pytest.raises(DataError, match="leaves out tool calls"):
        encode(record, tokenizer, tool_format="template")


def test_a_template_that_wants_arguments_as_a_string_gets_one():
    tokenizer = tokenizer_for("deepseekv3")
    assert '{"port": "Hull"}' in learned(encode({"messages": TOOL_USE[:2]}, tokenizer), tokenizer)[0]


def test_a_template_may_refuse_a_chat():
    with pytest.raises(DataError, match=r"refuses this chat: .*alternate"):
        encode({"messages": [user("a"), user("b"), assistant("c")]}, tokenizer_for("gemma3"))


def test_the_date_stands_still_and_variables_reach_the_template():
    tokenizer = tokenizer_for("llama3_2")
    assert "01 Jan 2025" in written(encode({"messages": TALK}, tokenizer), tokenizer)
    assert "02 Mar 2031" in written(encode({"messages": TALK}, tokenizer, template_date="2031-03-02"), tokenizer)
    options = {"chat_template_kwargs": {"date_string": "the source's day"}}
    assert "the source's day" in written(encode({"messages": TALK}, tokenizer, **options), tokenizer)
    record = {"messages": TALK, "chat_template_kwargs": {"date_string": "the record's day"}}
    assert "the record's day" in written(encode(record, tokenizer, **options), tokenizer)
    with pytest.raises(ConfigError, match="template_date"):
        encoder_of(tokenizer, template_date="today")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("smolvlm", " A cat.<end_of_utterance>"), ("qwen2_5_vl", "A cat.<|im_end|>"), ("llava_next", " A cat.</s>")],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_processors_template_with_media_parts(name, expected, order):
    parts = [{"type": "image_url", "image_url": {"url": "cat.png"}}, {"type": "text", "text": "What?"}][::order]
    messages = read_messages([user(parts), assistant("A cat.")] * 2, "messages")
    ((text, spans, *_),) = ChatFormat(source_of(name), {}, EncodeOptions()).sequences(Conversation(messages, [], {}))
    assert [text[start:stop] for start, stop in spans] == [expected] * 2
    assert len(re.findall("<image>|image_pad", text)) == 2


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content | reverse }}{% endfor %}",
        "{% for m in messages %}{{ loop.index }} {{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{% endfor %}{% generation %}{% endgeneration %}",
    ],
)
def test_answers_that_cannot_be_found_are_an_error(source):
    with pytest.raises(DataError, match="cannot tell where the answers are"):
        ChatFormat(source, {}, EncodeOptions()).sequences(Conversation(TALK, [], {}))


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{{ namespace(__html__=1) }}"]
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(DataError, match=r"unsafe|may not hold"):
        ChatFormat(source, {}, EncodeOptions()).sequences(Conversation(TALK, [], {}))
