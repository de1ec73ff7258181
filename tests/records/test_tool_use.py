"""Tool use is the same example in every form, and its numbers and nulls stay as they were typed."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from encoders_support import SCHEMA, TOOLS, assistant, encode, learned, pipeline_of, system, user, written

from oneshape import DataError
from oneshape.readers.values import loads

HULL, LEITH = {"port": "Hull"}, {"port": "Leith"}


def call(arguments, name="tide", key="arguments"):
    return {"name": name, key: arguments}


def say(role, content):
    return {"role": role, "content": content}


def chat(*middle, **columns):
    return {"messages": [system("s"), user("q"), *middle, assistant("a")], "tools": TOOLS} | columns


REPLIES = [say("tool", '{"at": 1}'), say("tool", '{"at": 2}')]
USUAL = [assistant("Hm.", tool_calls=[call(HULL), call(LEITH)]), *REPLIES]
GEMINI = {
    "systemInstruction": {"parts": [{"text": "s"}]},
    "contents": [
        {"role": "user", "parts": [{"text": "q"}]},
        {"role": "model", "parts": [{"text": "Hm."}, *({"functionCall": call(x, key="args")} for x in (HULL, LEITH))]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": at}}} for at in (1, 2)]},
        {"role": "model", "parts": [{"text": "a"}]},
    ],
    "tools": [{"functionDeclarations": [TOOLS[0]["function"]]}],
}


@pytest.mark.parametrize(
    "record",
    [
        chat(assistant("Hm."), *(say("tool_call", json.dumps(call(x))) for x in (HULL, LEITH)), *REPLIES),
        chat(assistant("Hm.", tool_calls=[call(HULL, key="args"), call(json.dumps(json.dumps(LEITH)))]), *REPLIES),
        chat(*USUAL, tools=None, tool_defs=TOOLS),
        {"messages": [system("s") | {"tools": json.dumps(TOOLS)}, user("q"), *USUAL, assistant("a")]},
        chat(
            assistant("Hm."),
            *({"type": "function_call", "call_id": "c", **call(json.dumps(x))} for x in (HULL, LEITH)),
            *({"type": "function_call_output", "call_id": "c", "output": each["content"]} for each in REPLIES),
        ),
        chat(
            assistant(["Hm.", *({"type": "tool_use", **call(x, key="input")} for x in (HULL, LEITH))]),
            user([{"type": "tool_result", "content": each["content"]} for each in REPLIES]),
            tools=[{"name": "tide", "description": "High water.", "input_schema": SCHEMA}],
        ),
        GEMINI,
        pa.Table.from_pylist([GEMINI]).to_pylist()[0],
        {key: json.dumps(value) for key, value in GEMINI.items()},
    ],
)
def test_every_form_of_tool_use_is_the_same_example(record):
    encoded, expected = encode(record), encode(chat(*USUAL))
    assert (written(encoded), learned(encoded)) == (written(expected), learned(expected))
    assert len(learned(encoded)) == 2 and "High water." in written(encoded)


def test_arguments_under_an_unknown_name_are_refused():
    with pytest.raises(DataError, match="a name and arguments"):
        encode(chat(assistant("", tool_calls=[call(HULL, key="payload")])))


def test_a_result_with_a_key_type_is_kept_whole():
    result = {"type": "text", "text": "2 m", "sender": "lighthouse"}
    assert json.dumps(result) in written(encode(chat(USUAL[0], say("tool", result))))


def test_numbers_stay_as_they_were_typed():
    typed = '{"a": 1.10, "b": [1e400, 0.12345678901234567890123], "c": 123456789012345678901234567890, "typed": "1.50"}'
    record = chat(assistant("", tool_calls=[call(typed)]), say("tool", loads(typed)))
    assert written(encode(record)).count(typed) == 2


@pytest.mark.parametrize("layout", ["messages", "completion", "pair"])
def test_parquet_loses_its_padding_and_json_keeps_its_nulls(layout, tmp_path):
    def records(*arguments):
        for each in arguments:
            answer = [assistant("", tool_calls=[call(each)]), say("tool", "2 m"), assistant("a")]
            yield {
                "messages": {"messages": [user("q"), *answer]},
                "completion": {"prompt": [user("q")], "completion": answer},
                "pair": {"chosen": [user("q"), *answer, user("r"), assistant("y")]}
                | {"rejected": [user("q"), *answer, user("r"), assistant("n")]},
            }[layout]

    def texts(rows, **source):
        collator = {"name": "preference" if layout == "pair" else "causal_lm", "length": 600}
        pipe = pipeline_of(tmp_path, rows, source, collator=collator, packing="none")
        return [pipe.tokenizer.decode(batch["input_ids"].ravel()) for batch in pipe]

    rows = list(records(HULL, {"knots": {"most": 3}}, {"knots": {"least": 1}}))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data.parquet")
    assert texts([], path=str(tmp_path / "data.parquet")) == texts(rows)
    assert '"arguments": {"owner": null}' in texts(list(records({"owner": None})))[0]


def test_the_schema_tells_padding_from_a_null_that_is_meant():
    record = chat(assistant("", tool_calls=[call({"port": None, "knots": None})]), REPLIES[0])
    assert '"arguments": {"port": null}' in learned(encode(record))[0]
    with pytest.raises(DataError, match="null arguments port, knots"):
        encode(record | {"tools": None})
