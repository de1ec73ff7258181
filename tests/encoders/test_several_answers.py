"""Records with several answers, and the trees that a record's sequences become in a store."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from template_support import tokenizer_for

from oneshape import DataError, Pipeline, tools
from oneshape.collators.trees import unshared

ASKED = {"question": "Which is a fruit?", "choices": ["leek", "plum", "kale"]}
CHOOSING = {"max_answers": 4, "share_prefixes": True}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pipeline(records, source=None, tokenizer="bytes", keys=None, **collator):
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    config = {"sources": [{"path": "a.jsonl", **(source or {})}], "tokenizer": tokenizer, "batch_size": 2}
    return Pipeline.from_config(config | (keys or {}), collator={"length": 256} | collator)


def sequences(batches, key="labels"):
    """The ids and the labels of every sequence, whether or not it stands in a tree."""
    found = []
    for batch in (unshared(each) if "subtree_ends" in each else each for each in batches):
        for ids, labels, segments in zip(batch["input_ids"], batch[key], batch["segment_ids"], strict=True):
            found += [
                (ids[segments == n].tolist(), labels[segments == n].tolist()) for n in range(1, segments.max() + 1)
            ]
    return found


def learned(pipe, key="labels"):
    return [pipe.tokenizer.decode([each for each in labels if each >= 0]) for _, labels in sequences(pipe, key)]


def tokens(pipe):
    return pipe.report().sources[0].used["tokens"]


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("as_messages", [False, True])
def test_each_completion_is_trained_as_a_record_of_its_own_would_be(smollm, share, as_messages):
    prompt, answers = "Name a colour.", ["Red.", "A deep <|im_end|> blue.", "Red."]
    if as_messages:
        prompt, answers = (
            [{"role": "user", "content": prompt}],
            [[{"role": "assistant", "content": a}] for a in answers],
        )
    alone = pipeline([{"prompt": prompt, "completion": each} for each in answers], tokenizer=smollm)
    expected = sorted(sequences(alone))
    pipe = pipeline([{"prompt": prompt, "completions": answers}], tokenizer=smollm, share_prefixes=share)
    assert sorted(sequences(pipe)) == expected
    assert tokens(pipe) < tokens(alone) / 2 if share else tokens(pipe) == tokens(alone)
    assert tools.verify(pipe)


@pytest.mark.parametrize("only", ["42", "[1, 2]", '{"a": 1}'])
def test_a_single_completion_is_text_whatever_it_looks_like(only):
    assert learned(pipeline([{"prompt": "Say it.", "completions": [only]}])) == [f"{only}<eos>"]


@pytest.mark.parametrize(
    "record",
    [
        *(ASKED | {"answer": each} for each in (1, "1", "B", "b", "(B)", "plum", 1.0)),
        ASKED | {"label": "1"},
        ASKED | {"answer": "B", "answer_index": 1},
        {"question": "Which is a fruit?", "options": ASKED["choices"], "gold": 1},
        ASKED | {"choices": {"text": ASKED["choices"], "label": ["1", "2", "3"]}, "answerKey": "2"},
    ],
)
def test_only_the_right_choice_is_learned_and_all_are_scored(record):
    pipe = pipeline([record], **CHOOSING)
    assert learned(pipe) == ["", "plum<eos>", ""]
    assert learned(pipe, "answer_labels") == ["leek<eos>", "plum<eos>", "kale<eos>"]
    assert pipe[0]["right_answer"][0, 0] == 1 and pipe.loss_tokens(0) == 5


def test_choices_without_an_answer_are_scored_and_not_learned():
    pipe = pipeline([ASKED], **CHOOSING)
    assert learned(pipe) == [""] * 3 and pipe[0]["right_answer"].max() == -1
    assert pipe[0]["answer_mask"][0, 0].tolist() == [True, True, True, False]


def test_a_csv_file_gives_the_same_choices():
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([[*ASKED, "answer"], [ASKED["question"], json.dumps(ASKED["choices"]), 1]])
    np.testing.assert_equal(
        pipeline([], {"path": "a.csv"}, **CHOOSING)[0], pipeline([ASKED | {"answer": 1}], **CHOOSING)[0]
    )


def test_a_number_is_a_place_among_choices_that_are_numbers():
    record = {"question": "What is 1+1?", "choices": ["2", "0", "1"]}
    assert learned(pipeline([record | {"answer": 0}], **CHOOSING))[0] == "2<eos>"
    with pytest.raises(DataError, match=r"line 1.*text of choice 1 and the place of choice 0"):
        pipeline([record | {"answer": "0"}], **CHOOSING)
    named = {"columns": {"right_answer": "answer"}}
    assert learned(pipeline([record | {"answer": "0"}], named, **CHOOSING))[0] == "2<eos>"


def test_choices_are_scored_from_one_place_where_a_token_reaches_into_the_prompt(gpt2):
    pipe = pipeline([{"question": "The sky is ", "choices": ["blue", "7"]}], tokenizer=gpt2, **CHOOSING)
    assert learned(pipe, "answer_labels") == [" blue<|endoftext|>", " 7<|endoftext|>"]
    pipe = pipeline([{"question": "It is un", "choices": ["der", "!"]}], {"as_chat": False}, gpt2, **CHOOSING)
    assert learned(pipe, "answer_labels") == [" under<|endoftext|>", " un!<|endoftext|>"]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (ASKED, {}, "max_answers"),
        (ASKED | {"answer": 1}, {"share_prefixes": True}, "max_answers"),
        (ASKED | {"answer": 3}, CHOOSING, "from 0 to 2"),
        (ASKED, {"max_answers": 2}, "found 3 answers, but max_answers is 2"),
        ({"prompt": "Solve.", "completions": ["One.", "Two."], "labels": [True, False]}, {}, "'labels'"),
        ({"prompt": "Solve.", "completions": ["One.", "Two."], "rewards": [0.5, 0]}, {}, "'rewards'"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_an_error_that_names_the_record(record, options, message):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 1.*{message}"):
        pipeline([record], **options)


@pytest.mark.parametrize("share", [False, True])
def test_each_answer_may_have_its_own_weight(share):
    record = {"prompt": "Say it.", "completions": ["a", "b", "c"], "weight": [2, 0, 0.5]}
    pipe = pipeline([record], loss_weights=True, share_prefixes=share)
    batch = pipe[0]
    weights = {c: batch["loss_weights"][batch["labels"] == pipe.tokenizer.encode(c, False)[0]].sum() for c in "abc"}
    assert weights == {"a": 2, "b": 0, "c": 0.5}


def reasoning_chats(count):
    def turn(number, index):
        said = {"content": f"It is {number + index}.", "reasoning_content": f"I add {number} and {index}."}
        return [{"role": "user", "content": f"What is {number} plus {index}? " * 3}, {"role": "assistant", **said}]

    return [{"messages": [each for at in range(1 + n % 4) for each in turn(n, at)], "id": n} for n in range(count)]


@pytest.mark.parametrize("length", [1024, 400], ids=["whole", "divided"])
def test_the_turns_of_a_chat_are_one_tree_which_resumes(length):
    chats, keys = reasoning_chats(12), {"tokenizer": tokenizer_for("qwen3"), "source": {"keep_columns": ["id"]}}
    apart, pipe = (pipeline(chats, length=length, share_prefixes=share, **keys) for share in (False, True))
    assert sorted(sequences(pipe)) == sorted(sequences(apart))
    assert (apart.report().sources[0].examples, pipe.report().sources[0].examples) == (30, 12)
    assert tokens(pipe) < 0.85 * tokens(apart)
    assert sum(map(pipe.loss_tokens, range(len(pipe)))) == sum(map(apart.loss_tokens, range(len(apart))))
    assert {each["id"] for step in range(len(pipe)) for row in pipe.examples(step) for each in row} == {*range(12)}
    longer = pipeline(chats, length=500, share_prefixes=True, keys={"allow_changes": ["length"]}, **keys)
    assert sorted(sequences([pipe[0]]) + sequences(longer.resume(pipe.position(1)))) == sorted(sequences(apart))
    assert tools.verify(pipe) and "I add" in str(tools.show(pipe))


def test_examples_may_be_appended_to_a_source_of_trees():
    records = [{"prompt": f"Count to {n}.", "completions": ["1", "1 2"]} for n in range(40)]
    first = pipeline(records[:30], share_prefixes=True)
    rest = pipeline(records, share_prefixes=True, keys={"allow_changes": ["sources"]}).resume(first.position(1))
    assert sorted(sequences([first[0]]) + sequences(rest)) == sorted(sequences(pipeline(records)))


def test_what_a_transform_makes_of_one_record_is_one_tree_for_each_prompt():
    Path("parts.py").write_text(
        "def each(record):\n"
        "    return [{'prompt': asked, 'completion': f'No. {n}'} for asked in record['asked'] for n in range(300)]"
    )
    records, source = [{"asked": ["Who are you?", "Why?"]}, {"asked": ["Why?"]}], {"transform": "parts:each"}
    pipe = pipeline(records, source, share_prefixes=True)
    assert pipe.report().sources[0].examples == 3
    assert sorted(sequences(pipe)) == sorted(sequences(pipeline(records, source)))


@pytest.mark.parametrize("name", ["preference", "causal_lm"])
def test_inspect_says_what_sharing_would_save(name):
    answers = {"chosen": "Yes.", "rejected": "No."} if name == "preference" else {"completions": ["Yes.", "No."]}
    records = [{"prompt": f"Is {n} a number?" + " Think." * (n % 9), **answers} for n in range(200)]
    apart, shared = (pipeline(records, name=name, share_prefixes=share) for share in (False, True))
    rows = [each.report().rows_per_epoch for each in (apart, shared)]
    assert f"would save {rows[0] - rows[1]} of the {rows[0]} rows" in str(tools.inspect(apart))
    assert "would save" not in str(tools.inspect(shared))
    long = [
        {
            "prompt": "Go on.",
            **{key: cell * 30 if isinstance(cell, str) else [c * 30 for c in cell] for key, cell in answers.items()},
        }
    ]
    assert "would save" not in str(tools.inspect(pipeline(long * 50, {"as_chat": False}, name=name, length=2048)))
