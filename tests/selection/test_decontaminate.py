"""Copies of a benchmark that are planted among other documents, with boilerplate that both have."""

import random
import textwrap
from pathlib import Path

import pytest
import yaml
from rows import write_jsonl
from transformers import AutoTokenizer

from oneshape import ConfigError, DataError, Pipeline
from oneshape.cli import main
from oneshape.selection import contamination

_DRAW = random.Random(0)
WORDS = ["".join(_DRAW.choices("abcdefghijklmnopqrstuvwxyzé", k=_DRAW.randint(2, 8))) for _ in range(3000)]


def prose(count):
    return " ".join(_DRAW.choices(WORDS, k=count)) + "."


INSTRUCTION, LICENCE, NUMBERS = prose(25), prose(30), " ".join(map(str, range(40)))
QUESTIONS = [prose(count) for count in (9, 14, 20, 30, 45, 12, 25, 16)]
BENCHMARK = [{"id": n, "task": INSTRUCTION, "question": text, "answer": prose(3)} for n, text in enumerate(QUESTIONS)]
BENCHMARK += [{"question": f"{LICENCE} {prose(20)}"}, {"question": f"Sum up {NUMBERS}"}, {"question": "Why?"}]
BENCHMARK += [{"question": "Which is wet?", "choices": ["The Rhine", "The Sahara", "The Atacama"]}]
BENCHMARK += [{"question": "小明有五个苹果他吃了两个请问还剩下几个苹果"}]
PLANTED = [
    QUESTIONS[0],
    QUESTIONS[1].upper(),
    "\n\t".join(textwrap.wrap(QUESTIONS[2].replace(" ", "  "), 20)),
    f"{prose(200)} “{QUESTIONS[3].title()}” {prose(200)}",
    f"{prose(50)} {' '.join(QUESTIONS[4].split()[10:25])} {prose(50)}",
    f"{prose(30)} {QUESTIONS[5]}",
    *(f"{prose(20)} {QUESTIONS[6]}" for _ in range(30)),
    "Which is wet?\n- the Rhine\n- the Sahara\n- the Atacama",
]
CLEAN = [prose(60) for _ in range(20)] + [f"{each} {prose(30)}" for each in (INSTRUCTION, LICENCE) for _ in range(15)]
CLEAN += [INSTRUCTION, NUMBERS, "Why?", " ".join(QUESTIONS[7].split()[:10])]
# By chance, the same word follows the boilerplate.
CLEAN += [f"{INSTRUCTION} {QUESTIONS[2].split()[0]} {prose(30)}"]
CLEAN += [" ".join([*BENCHMARK[8]["question"].split()[:32], prose(30)])]
CONFIG = {"sources": ["a.jsonl"], "collator": {"length": 4096}, "batch_size": 2, "decontaminate": ["test.jsonl"]}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("test.jsonl"), BENCHMARK)
    write_jsonl(Path("a.jsonl"), [{"text": text} for text in CLEAN + PLANTED])


def records(pipe):
    return sorted({each.name.record for step in range(len(pipe)) for row in pipe.examples(step) for each in row})


@pytest.mark.parametrize(
    "name", ["bytes", "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_every_copy_is_left_out_and_no_boilerplate(name):
    pipe = Pipeline.from_config(CONFIG, tokenizer=name if name == "bytes" else AutoTokenizer.from_pretrained(name))
    assert records(pipe) == list(range(1, len(CLEAN) + 1))
    (report,) = pipe.report().sources
    assert (report.contaminated, report.left_out) == ({"test.jsonl": len(PLANTED)}, {"decontaminate": len(PLANTED)})


def test_chats_and_text_without_spaces_are_searched_and_validation_is_not(smollm):
    asked = ["你好。题目是" + BENCHMARK[-1]["question"], QUESTIONS[2], prose(20)]
    write_jsonl(Path("a.jsonl"), [{"prompt": each, "completion": "No."} for each in asked])
    config = CONFIG | {"tokenizer": smollm, "validation": {"sources": [{"path": "b.jsonl"}]}}
    write_jsonl(Path("b.jsonl"), [{"text": QUESTIONS[1]}])
    assert records(Pipeline.from_config(config)) == [3] and records(Pipeline.from_config(config, "validation")) == [1]


def test_workers_find_the_same_in_many_shards_and_a_pinned_start_reads_the_result(monkeypatch, capsys):
    monkeypatch.setattr("oneshape.prepare.stores.SMALLEST_SHARD", 2000)
    monkeypatch.setattr(contamination, "_TASK_VALUES", 2000)
    Path("other.txt").write_text(CLEAN[0] + "\n")
    Path("a.yaml").write_text(
        yaml.safe_dump(CONFIG | {"tokenizer": "bytes", "decontaminate": ["test.jsonl", "other.txt"]})
    )
    assert main(["prepare", "a.yaml", "--workers", "2", "--pin", "pinned.yaml"]) == 0
    assert f"{len(PLANTED)} examples share words with test.jsonl" in capsys.readouterr().out
    Path("a.jsonl").unlink()
    with monkeypatch.context() as patch:
        patch.delattr(contamination, "_Index")
        assert records(Pipeline.from_config("pinned.yaml")) == list(range(2, len(CLEAN) + 1))
    assert main(["contamination", "pinned.yaml"]) == 0
    printed = capsys.readouterr().out
    assert (
        f"a.jsonl, line {len(CLEAN) + 5} shares words with test.jsonl, line 5:\n  {QUESTIONS[4].split()[10]} "
        in printed
    )
    assert "a.jsonl, line 1 shares words with other.txt, line 1" in printed and "2 records are too short" in printed


def test_what_could_find_nothing_is_an_error():
    write_jsonl(Path("ids.jsonl"), [{"input_ids": [1, 2]}])
    with pytest.raises(ConfigError, match="no tokenizer is set"):
        Pipeline.from_config(CONFIG, sources=["ids.jsonl"])
    with pytest.raises(DataError, match="has no record with 8 words"):
        Pipeline.from_config(CONFIG, tokenizer="bytes", decontaminate="ids.jsonl")
