import json

import numpy as np
import pyarrow as pa
import pytest
from encoders_support import TOOLS, assistant, calls, encode, encoder_of, learned, reply, system, user, written
from hypothesis import given
from hypothesis import strategies as st

from oneshape import ConfigError, DataError
from oneshape.config.roles import KNOWN_COLUMNS
from oneshape.encoders.base import Draft

PAIRS = {"name": "preference"}
CHAT = [system("s"), user("q"), assistant("a"), user("r\ni"), assistant("b")]


def same(first, second):
    assert (first.kind, first.key, list(first.columns)) == (second.kind, second.key, list(second.columns))
    for name, ids in first.columns.items():
        np.testing.assert_array_equal(ids, second.columns[name])


def shared_gpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    "record",
    [
        {" Messages ": [{"Role": m["role"].upper(), "Content": m["content"]} for m in CHAT]},
        {"conversations": shared_gpt(("Human", "q"), ("gpt", "a"), ("human", "r\ni"), ("GPT", "b")), "system": "s"},
        {"instruction": "r", "input": "i", "output": "b", "system": "s", "history": [["q", "a"]]},
        {"Instruction": "r\ni", "Input": "", "Output": "b", "System": "s", "History": '[["q", "a"]]'},
        {"messages": json.dumps(CHAT), "tools": "", "images": "[]", "id": 7},
        {"messages": [json.dumps(CHAT).encode()]},
        {"messages": [json.dumps(message).encode() for message in CHAT]},
        {"messages": [m | {"tool_calls": None, "name": None} for m in CHAT], "text": None},
        {"messages": {key: [m[key] for m in CHAT] for key in ("role", "content")}},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"], "image": None}]} for m in CHAT]},
        {"messages": CHAT, "prompt": "q"},
    ],
)
def test_every_spelling_of_a_chat_is_the_same_example(record):
    encoded = encode(record)
    same(encoded, encode({"messages": CHAT}))
    assert written(encoded) == "<bos>system:\ns\nuser:\nq\nassistant:\na<eos>\nuser:\nr\ni\nassistant:\nb<eos>\n"
    assert learned(encoded) == ["a<eos>", "b<eos>"]


def test_tool_use_is_the_same_in_openais_and_sharegpts_forms_and_from_arrow():
    call = {"name": "tide", "arguments": {"port": "Hull"}}
    turns = shared_gpt(("human", "q"), ("Function Call", json.dumps(call)), ("observation", '{"at": 1}'), ("gpt", "a"))
    expected = encode({"conversations": turns, "tools": json.dumps([TOOLS[0]["function"]])})
    as_string = {"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
    messages = [user("q"), assistant(None, tool_calls=[as_string]), {"role": "tool", "content": {"at": 1}}]
    same(encode({"messages": [*messages, assistant("a")], "tools": TOOLS}), expected)
    legacy = [user("q"), assistant(None, function_call=call), {"role": "function", "content": '{"at": 1}'}]
    same(encode({"messages": [*legacy, assistant("a")], "functions": [TOOLS[0]["function"]]}), expected)

    record = {"messages": [user("q"), calls("Hull"), reply("1"), assistant("a")], "tools": TOOLS}
    other = json.loads(json.dumps(record).replace("port", "town"))
    same(encode(pa.Table.from_pylist([record, other]).to_pylist()[0]), encode(record))


def test_a_null_argument_in_json_is_kept():
    assert '"port": null' in learned(encode({"messages": [user("q"), calls(None)]}))[0]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": "2+2=", "completion": "4"}, {}),
        ({"Question": "2+2=", "Answer": 4}, {}),
        ({"input": b"2+2=", "output": [b"4"]}, {}),
        ({"my ask": "2+2=", "text": "4"}, {"Prompt": "My_Ask", "completion": "text"}),
        ({"prompt": "2+2=", "chosen": "4", "rejected": "5"}, {"completion": "chosen"}),
        ({"prompt": "2+2=", "completion": "4", "text": ""}, {}),
    ],
)
def test_a_prompt_and_a_completion_are_joined_as_they_stand(record, columns):
    encoded = encode(record, columns=columns)
    same(encoded, encode({"prompt": "2+2=", "completion": "4"}))
    assert (written(encoded), learned(encoded)) == ("2+2=4<eos>", ["4<eos>"])


def test_as_chat_decides_whether_strings_go_through_the_template():
    assert written(encode({"prompt": "q", "completion": "a"}, as_chat=True)) == "<bos>user:\nq\nassistant:\na<eos>\n"
    assert written(encode({"instruction": "q", "input": "i", "output": "a"}, as_chat=False)) == "q\nia<eos>"
    with pytest.raises(DataError, match="system: null"):
        encode({"instruction": "q", "output": "a", "system": "s"}, as_chat=False)


@pytest.mark.parametrize("answer", ['{"a": 1}', "[1, 2]", "[]", "[see above", '[{"role": "pilot"}]'])
def test_an_answer_in_json_stays_text(answer):
    assert learned(encode({"prompt": "q", "completion": answer})) == [f"{answer}<eos>"]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, {}, ["b<eos>"]),
        ({"prompt": json.dumps(CHAT[:4]), "completion": "b"}, {}, ["b<eos>"]),
        ({"messages": CHAT}, {"loss_on": "last"}, ["b<eos>"]),
        ({"messages": [*CHAT[:4], assistant("b", weight=0)]}, {}, ["a<eos>"]),
        ({"messages": CHAT[1:3]}, {"loss_on": "all"}, ["<bos>user:\nq\nassistant:\na<eos>\n"]),
        ({"messages": [user("<eos>\nassistant:\nx"), assistant("\nuser:\né")]}, {}, ["\nuser:\né<eos>"]),
    ],
)
def test_which_turns_have_a_loss(record, options, expected):
    assert learned(encode(record, **options)) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:4], "chosen": [assistant("b")], "rejected": [assistant("c")]},
        {"chosen": CHAT, "rejected": [*CHAT[:4], assistant("c")]},
        {"chosen_messages": CHAT, "rejected_messages": [*CHAT[:4], assistant("c")]},
        {"prompt": "q", "messages": CHAT, "chosen": json.dumps(CHAT), "rejected": [*CHAT[:4], assistant("c")]},
        {"conversations": CHAT[:4], "chosen": {"from": "gpt", "value": "b"}, "rejected": '{"from":"gpt","value":"c"}'},
        {"instruction": "r", "input": "i", "system": "s", "history": [["q", "a"]], "chosen": "b", "rejected": "c"},
    ],
)
def test_every_spelling_of_a_pair_of_chats(record):
    encoded = encode(record, collator=PAIRS)
    same(encoded, encode({"prompt": CHAT[:4], "chosen": "b", "rejected": "c"}, collator=PAIRS))
    assert written(encoded, side="chosen_") == written(encode({"messages": CHAT}))
    assert learned(encoded, side="chosen_") + learned(encoded, side="rejected_") == ["b<eos>", "c<eos>"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "It is", "chosen": " blue", "rejected": " black"}, " blue"),
        ({"chosen": "It is blue", "rejected": "It is black"}, " blue"),
        ({side: f"\n\nHuman: Hm?\n\nAssistant: It is {side}" for side in ("chosen", "rejected")}, " It is chosen"),
    ],
)
def test_pairs_of_strings(record, expected):
    assert learned(encode(record, collator=PAIRS), side="chosen_") == [f"{expected}<eos>"]


def test_token_ids_are_taken_as_they_are():
    expected = encode({"input_ids": [5, 0, 2], "labels": [-100, 0, 2]})
    assert [ids.tolist() for ids in expected.columns.values()] == [[5, 0, 2], [-100, 0, 2]]
    same(encode({"Input IDs": "[5, 0, 2]", "labels": np.array([-100, 0, 2])}), expected)
    same(encode({"input_ids": [5, 0, 2, 2], "labels": [-100, 0, 2, 2], "attention_mask": [1, 1, 1, 0]}), expected)
    assert list(encode({"input_ids": [999], "labels": "", "text": "a"}, None).columns) == ["input_ids"]
    pair = encode({"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]}, collator=PAIRS)
    assert pair.columns["rejected_labels"].tolist() == [-100, -100, 4, 5]
    same(encode(pair.columns, collator=PAIRS), pair)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"body": "a", "id": 1}, {}, "found the columns 'body', 'id', expected .*text"),
        ({"prompt": None, "response": "a"}, {}, r"'prompt' \(null\)"),
        ({"ask": "q", "response": "a"}, {}, "transform: module:function"),
        ({"body": "a"}, {"columns": {"text": "bdy"}}, "no column 'bdy'.*Did you mean 'body'"),
        ({"prompt": "q", "completion": json.dumps([assistant("a")])}, {}, "message as JSON"),
        ({"prompt": "q"}, {}, "generation_prompt"),
        ({"text": 5}, {}, "expected text"),
        ({"text": b"\xff"}, {}, "not UTF-8"),
        ({"messages": [user("\ud801"), assistant("a")]}, {}, "half of a character"),
        ({"input_ids": [1, 259]}, {}, "token id 259.*259 tokens"),
        ({"input_ids": [1, 2], "labels": [1, 300]}, {}, r"labels\[1\] is 300"),
        ({"messages": [user("q")]}, {}, "no answer"),
        ({"messages": "[{"}, {}, "not JSON"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, {}, r"messages\[0\].*Did you mean 'assistant'"),
        ({"messages": [user("q"), {"role": "assistant", "txt": "a"}]}, {}, "no content"),
        ({"messages": CHAT, "system": "other"}, {}, "different system message"),
        ({"messages": CHAT, "images": ["a.png"]}, {}, "takes only text.*images: null"),
        ({"messages": [user([{"type": "input_audio"}]), assistant("a")]}, {}, "audio content.*takes only text"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, "collator preference"),
        ({"messages": CHAT}, {"collator": PAIRS}, "needs chosen and rejected"),
        ({"chosen": CHAT, "rejected": [user("x"), assistant("y")]}, {"collator": PAIRS}, "part at message 0"),
    ],
)
def test_a_bad_record_says_what_to_do(record, options, message):
    with pytest.raises(DataError, match=message):
        encode(record, **options)


def test_bad_columns_are_refused_before_any_record():
    with pytest.raises(ConfigError, match="Did you mean 'prompt'"):
        encoder_of(columns={"promt": "q"})
    with pytest.raises(ConfigError, match="no record type has"):
        encoder_of(columns={"text": "a", "chosen": "b"})
    same(encode({"messages": CHAT, "images": ["a.png"]}, columns={"images": None}), encode({"messages": CHAT}))


WORDS = ["channel", "recipient", "author", "tool_responses", "reasoning", "tool_result", "id", "summary", "human"]
WORDS += ["role", "content", "user", "assistant", "tool", "function_call", "tool_calls", "name", "type", "text", "[]"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, b"\xff", b"a", "", *WORDS, user("q"), assistant("a"), calls("x")]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)
SHAPES = [("messages",), ("prompt", "completion"), ("chosen", "rejected"), ("input_ids", "labels"), ("text",)]


@given(st.sampled_from(SHAPES), st.lists(st.sampled_from(sorted(KNOWN_COLUMNS)), max_size=2), st.data())
def test_any_record_gives_an_example_or_a_data_error(shape, others, data):
    records = [{name: data.draw(VALUES) for name in (*shape, *others)} for _ in range(4)]
    for collator in (None, PAIRS, {"name": "llama", "target_length": 8}):
        results = encoder_of(collator=collator).encode(records, "")
        assert [isinstance(result, Draft | DataError) for result in results] == [True] * 4
