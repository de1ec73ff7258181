"""Every value of a record is used, or known to be harmless, or an error."""

import json
import re

import pytest
import yaml
from encoders_support import TOOLS, assistant, learned, system, user, written
from hypothesis import given, settings
from hypothesis import strategies as st
from records_support import PAIRS, THINKER, checked

from oneshape import DataError
from oneshape.records.notes import UNREAD, EmptyError
from oneshape.records.unused import UnreadError, beside_media

Q, A, WORSE = "Why does the tide turn twice a day?", "The moon raises two bulges, so 2.", "Because of the wind."
PROSE = "The porter keeps the key."
CHAT, QA = [user(Q), assistant(A)], {"question": Q, "answer": A}
IDS = {"input_ids": [5, 6, 7, 8]}


def family(record):
    return PAIRS if "chosen" in record else None


@pytest.mark.parametrize(
    "record",
    [
        {"text": A, "title": PROSE, "tags": ["sea", "moon"], "meta": {"spans": [[0, 9]]}, "label": 0, "from": "a@b.c"},
        {"text": A, "prompt": "Write a page about the tides.", "seed_data": "web", "weight": 2, "image": None},
        {"id": "7", "response": A},
        {"messages": [{"role": "pretrain", "content": A}]},
        {
            "instruction": Q,
            "input": "At sea.",
            "output": A,
            "text": f"Do it.\n### Task:\n{Q}\n### Input:\nAt sea.\n{A}",
        },
        {"instruction": Q, "input": "", "output": A, "prompt": f"### Instruction:\n{Q}\n\n### Output:\n{A}"},
        {"prompt": f"{Q} ", "completion": A, "text": f"{Q} {A}"},
        {"instruction": json.dumps([f"{Q}\n"]), "output": A, "text": f"Task: {json.dumps([Q + chr(10)])} {A}"},
        {"messages": CHAT, "task": "View and Manage Security Camera Feeds", "stop": ["END", "STOP"]},
        {"input": Q, "output": [assistant(A, phase="final_answer")], "reasoning": {"effort": "low"}},
        {"contents": [{"parts": [{"text": Q}]}, assistant(A)], "safetySettings": [{"threshold": "BLOCK_NONE"}]},
        {"text": f"{Q} {A}", "response": A, "target": 1},
        {"messages": CHAT, "tool_choice": "auto", "parallel_tool_calls": False, "sold": 3},
        {"problem": Q, "solution": A, "messages": CHAT, "source": "cn_k12"},
        {"problem": Q, "solution": A, "answer": "two", "level": "Level 5", "type": "Counting & Probability"},
        {"instruction": Q, "response": A, "conversations": CHAT, "gen_config": {"top_p": 1.0}, "uuid": "0e-1f"},
        QA | {"added": "Mon, 3 Jan 2022 10:00:00 GMT", "license": "Creative Commons Attribution 4.0", "lang": ["en"]},
        QA
        | {
            "meta": '{"set": "web", "lang": "en", "by": "me", "split": "train"}',
            "url": "https://example.org/" + "a" * 300,
        },
        QA | {"subject": "高等数学", "num_choices": 0, "reasoning": "off", "is_correct": True, "label": 2, "weight": 1},
        {"conversation": CHAT, "turn": 1, "moderation": [{"flagged": False, "scores": {"hate": 0.1}}], "hash": [3, 9]},
        {"conversations": [{"from": "human", "value": Q, "weight": None}, {"from": "gpt", "value": A, "weight": 1.0}]},
        {"messages": [user(Q) | {"name": "", "timestamp": 5}, assistant(A, id="m1", model="x", refusal=None)]},
        {"prompt": Q, "chosen": CHAT, "rejected": [user(Q), assistant(WORSE)], "messages": CHAT, "score_chosen": 8.0},
        {"system": "", "question": Q, "chosen": A, "rejected": WORSE, "chosen_model": "large-2", "label": 0},
    ],
)
def test_an_ordinary_record_needs_no_setting(record):
    side = "chosen_" if family(record) else ""
    assert A in written(checked(record, collator=family(record)), side=side)


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"question": Q, "choices": ["LEEK", "PLUM"], "answer": 1}, ["choices"]),
        ({"question": Q, "choices": {"text": ["LEEK", "PLUM"], "label": ["A", "B"]}, "answer": "B"}, ["choices"]),
        ({"question": Q, "Options": [30, 40], "answer": 1}, ["Options"]),
        ({"question": Q, "choices": {"A": 30, "B": 40}, "answer": "B"}, ["choices"]),
        ({"question": Q, "picks": "['LEEK', 'PLUM']", "answer": 1}, ["picks"]),
        ({"question": Q, "picks": {"A": "LEEK", "B": "PLUM"}, "answer": "B"}, ["picks"]),
        ({"question": Q, "A": "LEEK", "B": 40, "answer": "B"}, ["A", "B"]),
        ({"question": Q, "option1": "LEEK", "opb": "PLUM", "answer": "2"}, ["opb", "option1"]),
        (QA | {"passage": PROSE, "the notes": {"more": PROSE}}, ["passage", "the notes"]),
        (QA | {"passage": [PROSE.encode()]}, ["passage"]),
        (QA | {"passage": "门房保管着大楼所有房间的钥匙"}, ["passage"]),
        (QA | {"text": f"{A} {PROSE}"}, ["text"]),
        (QA | {"rationale": "Gravity"}, ["rationale"]),
        ({"prompt": "q", "answer": "a", "solution": "b"}, ["answer"]),
        ({"prompt": "q", "question": "other", "completion": "a"}, ["question"]),
        ({"messages": CHAT, "context": "A passage"}, ["context"]),
        ({"messages": CHAT, "problem": Q, "solution": WORSE}, ["solution"]),
        ({"messages": CHAT, "rejected_response": "Nine"}, ["rejected_response"]),
        ({"messages": CHAT, "turn_mask": [1, 0]}, ["turn_mask"]),
        ({"prompt": {"messages": CHAT[:1], "system": "Shout", "n": 1}, "completion": A}, ["prompt.system"]),
        ({"messages": [user(Q) | {"name": "Ann"}, assistant(A, mask=False)]}, ["messages.mask", "messages.name"]),
        ({"messages": [user(Q), assistant("", function_calls="tide()")]}, ["messages.function_calls"]),
        ({"messages": [user([{"type": "text", "text": Q, "hint": "x"}]), assistant(A)]}, ["messages.hint"]),
        ({"messages": [user(Q), assistant(A, tool_calls=[{"name": "f", "args": {}, "why": "x"}])]}, ["messages.why"]),
        ({"role": "prompter", "text": Q, "replies": [{"role": "assistant", "text": A}]}, ["replies", "role"]),
        ({"text": Q, "response": A}, ["response"]),
        ({"text": A} | IDS, ["input_ids"]),
        (IDS | {"answer_start_idx": 2, "turns": "[0, 0, 1, 1]"}, ["answer_start_idx", "turns"]),
        (IDS | {"token_type_ids": [0, 0, 1, 1], "bounds": [[0, 2], [2, 4]]}, ["bounds", "token_type_ids"]),
    ],
)
def test_what_is_left_over_is_named_with_a_line_that_leaves_it_out(record, names):
    with pytest.raises(UnreadError) as caught:
        checked(record)
    assert sorted(caught.value.places) == names
    line = yaml.safe_load(str(caught.value).rpartition("To leave it out, set ")[2].removesuffix("."))
    assert len(checked(record, **line).columns["input_ids"])


@pytest.mark.parametrize(
    "record",
    [QA | {"passage": PROSE}, QA | {"text": PROSE}, QA | {"cot": PROSE}, {"messages": CHAT, "rules": PROSE}],
)
def test_the_line_that_uses_a_column_puts_it_into_the_example(record):
    with pytest.raises(UnreadError) as caught:
        checked(record, THINKER)
    line = yaml.safe_load(re.search(r"To use it, set (columns: \{.*?\})", str(caught.value))[1])
    assert PROSE in written(checked(record, THINKER, **line), THINKER)


@pytest.mark.parametrize("source", [{"keep_columns": ("passage",)}, {"where": {"passage": PROSE}}])
def test_a_column_that_is_kept_or_filtered_by_is_used(source):
    assert PROSE not in written(checked(QA | {"passage": PROSE}, **source))


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("record", [QA, {"messages": CHAT}, {"messages": CHAT[:1], "answer": A}])
def test_a_column_of_reasoning_is_the_answers_if_the_template_has_a_place(record, name):
    assert learned(checked(record | {name: PROSE}, THINKER), THINKER) == [f"<think>{PROSE}</think>{A}<eos>"]
    assert learned(checked(record | {name: "off"}, THINKER), THINKER) == [f"{A}<eos>"]
    assert learned(checked(record | {name: PROSE}, THINKER, keep_columns=(name,)), THINKER) == [f"{A}<eos>"]
    with pytest.raises(UnreadError, match=name):
        checked(record | {name: PROSE})


def test_reasoning_beside_a_score_may_be_a_judges():
    with pytest.raises(UnreadError, match="reasoning: reasoning"):
        checked(QA | {"reasoning": PROSE, "score": 3}, THINKER)


def test_a_prompt_for_generation_needs_none_of_its_answers():
    record = {"problem": Q, "solution": A, "answer": "two", "reasoning": PROSE}
    assert Q in written(checked(record, generation_prompt=True))
    with pytest.raises(UnreadError, match="choices"):
        checked(record | {"choices": ["LEEK", "PLUM"]}, generation_prompt=True)


def test_what_a_tokenizer_adds_beside_ids_is_harmless():
    added = {"token_type_ids": [0] * 4, "special_tokens_mask": [1, 0, 0, 1], "length": 4, "id": 2, "score": 2.5}
    assert checked(IDS | added | {"text": PROSE}, None).columns["input_ids"].tolist() == IDS["input_ids"]


def test_beside_media_only_what_picks_a_part_of_the_file_is_unread():
    record = {"audio": "a.wav", "offset": 2.5, "start": 0, "meta": {"endTime": 3}, "duration": 9, "about": PROSE}
    unread = {note for note in beside_media(record, ["audio"]) if note.startswith(UNREAD)}
    assert unread == {UNREAD + "offset", UNREAD + "meta"}


def test_documents_and_a_system_message_reach_the_template():
    record = {"messages": CHAT, "documents": [{"title": "Rules", "text": PROSE}, "More."], "system_message": "Shout"}
    assert written(checked(record, THINKER), THINKER).startswith(f"[Rules|{PROSE}]\n[|More.]\nsystem:\nShout")


@pytest.mark.parametrize(
    "record",
    [
        {"text": " \n", "title": PROSE},
        {"text": None, "id": 3},
        {"id": "Total", "instruction": "", "output": "", "score": "7", "system": "Be brief."},
        {"id": 3, "question": None, "answer": ""},
        {"messages": []},
        {"messages": [system("Be brief."), user(""), assistant(" ")]},
        {"input_ids": []},
        {"text": A, "weight": "0"},
        {"messages": [user(Q), assistant(A, weight=0)]},
        {},
    ],
)
def test_a_record_with_nothing_to_learn_is_empty(record):
    with pytest.raises(EmptyError):
        checked(record)


def test_a_record_is_not_empty_if_its_text_has_another_name():
    with pytest.raises(DataError, match="'dialog'") as caught:
        checked({"instruction": "", "output": "", "dialog": PROSE})
    assert not isinstance(caught.value, EmptyError)


def test_an_empty_cell_does_not_change_the_type_of_a_record():
    assert written(checked({"text": A, "prompt": "", "completion": ""})) == f"{A}<eos>"
    assert learned(checked({"instruction": Q, "output": "", "text": f"### Task:\n{Q}"})) == ["<eos>"]


CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
REPLY = {"role": "tool", "tool_call_id": "c", "content": "2 m"}
TEXT = [{"type": "text", "text": Q}]
RECORDS = [
    {"text": A, "meta": {"lang": "en"}},
    IDS,
    QA | {"meta": {"lang": "en"}},
    {"instruction": Q, "input": "Hull", "output": A, "system": "Shout", "history": [["Hi.", "Hello."]]},
    {"prompt": {"messages": [user(TEXT)]}, "chosen": [assistant(A)], "rejected": WORSE},
    {"chosen": CHAT, "rejected": [user(Q), assistant(WORSE)], "prompt": Q},
    {"messages": [user(TEXT), assistant("", tool_calls=[CALL]), REPLY, assistant(A, thinking="Hm")], "tools": TOOLS},
    {"conversation": [{"system": "Shout", "human": Q, "assistant": A}]},
    {
        "system": TEXT,
        "messages": [
            user(Q),
            assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "name": "tide", "input": {}}]),
            user([{"type": "tool_result", "content": TEXT}]),
            assistant([{"type": "redacted_thinking"}, *TEXT]),
        ],
    },
    {
        "systemInstruction": {"parts": [{"text": "Shout"}]},
        "contents": [
            {"role": "user", "parts": [{"text": Q}]},
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": "2 m"}}}]},
            {"role": "model", "parts": [{"text": A}]},
        ],
        "tools": [{"functionDeclarations": [TOOLS[0]["function"]]}],
    },
    {
        "input": [{"type": "message", "role": "user", "content": TEXT}],
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "2 m"},
            {"type": "message", "role": "assistant", "content": TEXT},
        ],
    },
    {
        "messages": [
            user(Q),
            assistant([{"type": "text", "text": "Hm"}], channel="analysis"),
            assistant([{"type": "text", "text": "{}"}], channel="commentary", recipient="functions.tide"),
            {"author": {"role": "tool", "name": "functions.tide"}, "content": "2 m", "recipient": "assistant"},
            assistant(A, channel="final"),
        ]
    },
    {"messages": [user(Q), assistant(A, tool_calls=[CALL], tool_responses=[{"name": "tide", "response": {"a": 1}}])]},
]
MARK = "Here is the marked string"
NAMES = ["remark", "name", "text", "content", "value", "thinking", "refusal", "input", "output", "summary", "context"]


def places(value, path=()):
    """The path of each object, and of each string that is free text."""
    if isinstance(value, dict):
        yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))
    elif value in (Q, A, WORSE, "Hm", "Hull", "Shout", "2 m", "Hi.", "en"):
        yield path


@pytest.mark.parametrize("record", RECORDS)
@settings(max_examples=25, derandomize=True)
@given(st.data())
def test_a_planted_string_is_in_the_example_or_metadata_or_named_in_an_error(record, data):
    planted = holder = {"record": json.loads(json.dumps(record))}
    *steps, last = path = ("record", *data.draw(st.sampled_from([*places(record)])))
    for step in steps:
        holder = holder[step]
    if isinstance(holder[last], str):
        holder[last] += f" {MARK}."
    else:
        path += (name := data.draw(st.sampled_from([name for name in NAMES if name not in holder[last]])),)
        holder[last][name] = f"{MARK}."
    try:
        draft = checked(planted["record"], THINKER, family(record))
    except DataError as error:
        # It names the key, the column or the message; or the value whose place the planted one took.
        names = [step.lower().removesuffix("instruction") for step in (path[1], path[-1]) if isinstance(step, str)]
        names += ["input_ids", "response", "summary"] if path[-1] in ("text", "content", "value") else []
        names += ["answer"] if path[1:] == ("output",) else []
        assert any(name in str(error) for name in names) or (path[1].startswith("con") and "messages[" in str(error))
        return
    sides = [name.removesuffix("input_ids") for name in draft.columns if name.endswith("input_ids")]
    metadata = draft.kind in ("text", "tokens") and path[1] != "text"
    assert metadata or any(MARK in written(draft, THINKER, side) for side in sides)


@pytest.mark.parametrize("record", RECORDS)
def test_those_records_are_read_as_they_stand(record):
    assert not any(note.startswith(UNREAD) for note in checked(record, THINKER, family(record)).notes)
