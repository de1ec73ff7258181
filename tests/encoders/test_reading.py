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


def test_the_report_counts_layouts_and_what_went_unused_at_every_start(tmp_path, caplog):
    records = [
        {"messages": [CHAT[0] | {"name": "Ann"}, CHAT[1]], "id": 1, "url": "u", "stars": 2},
        {"messages": CHAT, "id": 2, "url": "u", "stars": 2, "context": "A passage.", "prompt": "A prime?"},
        {"text": "a", "id": None, "url": "u", "stars": 2},
    ]
    collator = {"length": 64, "max_segments": 2, "example_fields": ["stars"]}
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "oneshape"):
            pipe = pipeline_of(tmp_path, records, {"keep_columns": ["url"]}, collator=collator)
        (warning,) = caplog.messages
        assert "in 1 of 3 records, the column 'context' is not used" in warning
        for line in ("read as: messages (2), text (1)", "columns: id (2), context (1), prompt (1)", "keys: name (1)"):
            assert line in str(pipe.report())


@pytest.mark.parametrize(
    ("record", "column", "quiet"),
    [
        ({"prompt": "q", "question": "other", "completion": "a"}, "question", {"prompt": "prompt"}),
        ({"prompt": "q", "input": "i", "context": "other", "completion": "a"}, "context", {"input": "input"}),
        ({"text": "t", "system": "other"}, "system", {"system": None}),
        ({"text": "t", "image": "a.png"}, "image", {"images": None}),
        ({"messages": CHAT, "response": "other"}, "response", {"completion": None}),
        ({"messages": CHAT, "rejected_response": "other"}, "rejected_response", {"rejected": None}),
    ],
)
def test_a_known_column_that_has_no_place_is_named(record, column, quiet):
    assert f"the column {column!r} is not used" in str(encode(record).notes)
    assert "is not used" not in str(encode(record, columns=quiet).notes)


def test_a_message_key_that_the_template_ignores_is_named_if_it_seems_to_matter():
    notes = str(encode({"messages": [CHAT[0], CHAT[1] | {"tool_plan": "Look.", "time": 3}]}).notes)
    assert "write the key 'tool_plan'" in notes and "write the key 'time'" not in notes


def test_a_column_of_reasoning_is_named_unless_it_is_kept(tmp_path):
    records = [{"prompt": "q", "completion": "a", "reasoning": "why"}]
    assert "'reasoning' is not used" in reading_of(pipeline_of(tmp_path, records)).warnings[0]
    assert not reading_of(pipeline_of(tmp_path, records, {"keep_columns": ["reasoning"]})).warnings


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
def test_layouts_that_need_no_columns(record):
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
def test_preference_layouts_that_need_no_columns(record):
    encoded = encode(record, collator=PAIRS)
    assert encoded.key == encode({"prompt": CHAT[:1], "chosen": "Seven.", "rejected": "Nine."}, collator=PAIRS).key
    assert "is not used" not in str(encoded.notes)


def test_the_tools_of_openais_preference_files_are_listed():
    record = {"input": {"messages": CHAT[:1], "tools": TOOLS}, "preferred_output": "a", "non_preferred_output": "b"}
    assert "High water." in written(encode(record, collator=PAIRS), side="chosen_")


@pytest.mark.parametrize("answer", [json.dumps(CHAT), json.dumps(CHAT[1:]), json.dumps(CHAT[1])])
@pytest.mark.parametrize("prompt", [{"instruction": "Write JSON"}, {"prompt": "Write JSON"}, {"prompt": [user("q")]}])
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


def test_a_column_that_only_distant_records_have_is_refused(tmp_path):
    records = [{"query": "r", "response": "b"}] * 600 + [{"system": "s", "query": "q", "response": "a"}]
    with pytest.raises(DataError, match=r"lack it\. Set as_chat: true"):
        pipeline_of(tmp_path, records)
    assert reading_of(pipeline_of(tmp_path, records, {"as_chat": True})).layouts == {
        "prompt and completion in the chat template": 601
    }


def test_a_named_column_must_be_in_some_record(tmp_path):
    records, columns = [{"ask": "q", "reply": "a"}], {"prompt": "ask", "completion": "reply", "system": "rules"}
    with pytest.raises(ConfigError, match="no record has the column 'rules'"):
        pipeline_of(tmp_path, records, {"columns": columns})
    assert len(texts(pipeline_of(tmp_path, [*records, records[0] | {"rules": "s"}], {"columns": columns}))) == 2


def test_columns_takes_a_dotted_path(tmp_path):
    inner = {"ask": "q", "answers": {"text": ["a", "b"]}, "system": "s"}
    records = [{"input": inner}, {"input": json.dumps(inner)}, {"input.ask": "q", "input.answers.text.0": "a"}]
    pipe = pipeline_of(tmp_path, records, {"columns": {"prompt": "input.ask", "completion": "input.answers.text.0"}})
    assert texts(pipe) == ["qa<eos>"] * 3
    assert reading_of(pipe).unused_columns == {"input.answers.text.1": 2, "input.system": 2}
    assert "'input.system' is not used" in reading_of(pipe).warnings[0]


def test_a_template_date_may_be_a_date(tmp_path):
    tokenizer = {"name": "bytes", "chat_template": "{{ strftime_now('%Y') }}{{ messages[0].content }}"}
    source = {"template_date": datetime.date(2031, 3, 2), "generation_prompt": True}
    assert texts(pipeline_of(tmp_path, [{"messages": CHAT}], source, tokenizer=tokenizer)) == ["2031A prime?"]
