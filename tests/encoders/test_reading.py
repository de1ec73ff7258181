"""Whatever bears on what is learned is used or named, and a file has one reading."""

import csv
import datetime
import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from encoders_support import TOOLS, assistant, encode, learned, pipeline_of, user, written

from oneshape import ConfigError, DataError

CHAT = [user("A prime?"), assistant("Seven.")]
PAIRS = {"name": "preference"}


def reading_of(pipe):
    return pipe.report().sources[0].reading


def texts(pipe):
    examples = [example for step in range(len(pipe)) for row in pipe.examples(step) for example in row]
    return sorted(pipe.tokenizer.decode(example["input_ids"]) for example in examples)


def test_the_report_counts_the_types_what_went_unused_and_what_was_left_out(tmp_path, caplog):
    records = [
        {"messages": [CHAT[0] | {"time": 3}, CHAT[1]], "id": 1, "url": "u", "stars": 2},
        {"messages": CHAT, "id": 2, "url": "u", "stars": 2, "prompt": "A prime?"},
        {"text": "a", "id": None, "url": "u", "stars": 2},
        {"text": "", "stars": 2},
        {"text": "b", "weight": 0},
    ]
    collator = {"length": 64, "max_segments": 2, "example_fields": ["stars"]}
    with caplog.at_level(logging.WARNING, "oneshape"):
        pipe = pipeline_of(tmp_path, records, {"keep_columns": ["url"]}, collator=collator)
    assert not caplog.messages and len(texts(pipe)) == 3
    assert reading_of(pipe).lines() == [
        "read as: messages (2), text (1)",
        "unused columns: id (2), prompt (1)",
        "unused message keys: time (1)",
        "1 more records have no content, and are left out.",
        "1 more records have the weight 0, and are left out.",
    ]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_one_error_lists_all_that_a_source_leaves_unread(on_error, tmp_path):
    plain = {"messages": CHAT}
    records = [plain, plain | {"rules": "Name only small primes."}, *[plain] * 600]
    records.append({"messages": [CHAT[0] | {"name": "Ann"}, CHAT[1]]})
    with pytest.raises(DataError, match=r"data.jsonl.* 2\b.*system: rules.*\{rules: null, messages.name: null\}"):
        pipeline_of(tmp_path, records, {"on_error": on_error})


def test_a_message_among_plain_documents_is_found(tmp_path):
    records = [{"text": "a", "role": "editor"}, {"text": "b", "role": "prompter"}]
    with pytest.raises(DataError, match="'role'"):
        pipeline_of(tmp_path, records)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("q")], "context": "i", "completion": "a"},
        {"messages": [user("q\ni")], "response": "a"},
        {"messages": [user([{"type": "text", "value": "q\ni"}]), assistant([{"type": "text", "content": "a"}])]},
        {"contents": [{"role": "user", "parts": [{"text": "q\ni"}]}, {"role": "model", "parts": [{"text": "a"}]}]},
        {"instruction": None, "input": "q\ni", "output": "a"},
    ],
)
def test_records_that_need_no_columns(record):
    assert written(encode(record)) == "<bos>user:\nq\ni\nassistant:\na<eos>\n"


def test_contents_beside_a_text_is_no_chat():
    assert written(encode({"text": "t", "contents": "c"})) == "t<eos>"


@pytest.mark.parametrize(
    "record",
    [
        {"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": [assistant("Nine.")]},
        {"messages": CHAT, "rejected_response": "Nine."},
        {"messages": json.dumps(CHAT), "rejected_messages": json.dumps([CHAT[0], assistant("Nine.")])},
        {"system": "", "query": "A prime?", "response": "Seven.", "rejected_response": "Nine."},
        {"prompt": "A prime?", "chosen": json.dumps(CHAT), "rejected": json.dumps([CHAT[0], assistant("Nine.")])},
    ],
)
def test_pairs_that_need_no_columns(record):
    encoded = encode(record, collator=PAIRS)
    assert encoded.key == encode({"prompt": CHAT[:1], "chosen": "Seven.", "rejected": "Nine."}, collator=PAIRS).key
    assert "unread:" not in str(encoded.notes)


def test_the_tools_of_openais_preference_files_are_listed():
    record = {"input": {"messages": CHAT[:1], "tools": TOOLS}, "preferred_output": "a", "non_preferred_output": "b"}
    assert "High water." in written(encode(record, collator=PAIRS), side="chosen_")


@pytest.mark.parametrize("answer", [json.dumps(CHAT), json.dumps(CHAT[1:]), json.dumps(CHAT[1])])
@pytest.mark.parametrize("prompt", [{"instruction": "Write JSON"}, {"prompt": [user("q")]}])
def test_an_answer_that_looks_like_a_chat_stays_text(prompt, answer):
    assert learned(encode(prompt | {"output": answer})) == [f"{answer}<eos>"]


def test_two_answers_that_look_like_chats_stay_text():
    sides = {"chosen": json.dumps(CHAT), "rejected": json.dumps([CHAT[0], assistant("Nine.")])}
    encoded = encode({"instruction": "Write a dialogue.", **sides}, collator=PAIRS)
    assert learned(encoded, side="chosen_") == [sides["chosen"] + "<eos>"]


def test_a_file_is_read_alike_in_every_format(tmp_path):
    records = [{"system": "s", "query": "q", "response": "a"}, {"query": "r", "response": "b"}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "data.parquet")
    with open(tmp_path / "data.csv", "w") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    for name in ("data.jsonl", "data.parquet", "data.csv"):
        assert texts(pipeline_of(tmp_path, records[::-1], {"path": str(tmp_path / name)})) == [
            "<bos>system:\ns\nuser:\nq\nassistant:\na<eos>\n",
            "<bos>user:\nr\nassistant:\nb<eos>\n",
        ]


def test_a_named_column_must_be_in_some_record(tmp_path):
    records, columns = [{"ask": "q", "reply": "a"}], {"prompt": "ask", "completion": "reply", "system": "rules"}
    with pytest.raises(ConfigError, match="no record has the column 'rules'"):
        pipeline_of(tmp_path, records, {"columns": columns})
    assert len(texts(pipeline_of(tmp_path, [*records, records[0] | {"rules": "s"}], {"columns": columns}))) == 2


def test_columns_takes_a_dotted_path(tmp_path):
    inner = {"ask": "q ", "answers": {"text": ["a", "b"]}, "id": 1}
    records = [{"input": inner}, {"input": json.dumps(inner)}, {"input.ask": "q ", "input.answers.text.0": "a"}]
    records.append({"input": {"ask": "q ", "answers": {"text": ["a"]}}})
    source = {"columns": {"prompt": "input.ask", "completion": "input.answers.text.0"}}
    pipe = pipeline_of(tmp_path, records, source)
    assert texts(pipe) == ["q a<eos>"] * 4
    assert reading_of(pipe).unused_columns == {"input.id": 2}
    with pytest.raises(DataError, match=r"input\.system: null"):
        pipeline_of(tmp_path, [{"input": inner | {"system": "Shout"}}], source)


def test_a_template_date_may_be_a_date(tmp_path):
    tokenizer = {"name": "bytes", "chat_template": "{{ strftime_now('%Y') }}{{ messages[0].content }}"}
    source = {"template_date": datetime.date(2031, 3, 2), "generation_prompt": True}
    assert texts(pipeline_of(tmp_path, [{"messages": CHAT}], source, tokenizer=tokenizer)) == ["2031A prime?"]
