import csv
import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from store_support import store_of

import oneshape

NAMES = ("text", "lang", "score", "clean", "day")
ROWS = [
    dict(zip(NAMES, row, strict=True))
    for row in [
        ("a", "en", 3.0, True, datetime.date(2022, 5, 1)),
        ("b", "de", 4.5, False, datetime.date(2023, 1, 1)),
        ("c", "no", 10.0, True, datetime.date(2024, 2, 2)),
        ("d", None, None, None, None),
    ]
]
CONFIG = {"tokenizer": "bytes", "collator": {"length": 8}, "batch_size": 1}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in ROWS))
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([NAMES, *(row.values() for row in ROWS)])


def kept(path, where, **keys):
    pipe = oneshape.Pipeline.from_config(CONFIG, sources=[{"path": path, "where": where}], **keys)
    letters = sorted(chr(token) for batch in pipe for token in batch["input_ids"].ravel() if 97 <= token < 123)
    return "".join(letters), store_of(pipe)


@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet", "a.csv"])
def test_every_format_keeps_the_same_records(path):
    for where, expected in [
        ({"lang": "en"}, "a"),
        ({"lang": ["de", None]}, "bd"),
        ({"lang": False}, "c"),
        ({"score": 3}, "a"),
        ({"score": {"min": 4.5}}, "bc"),
        ({"score": {"min": 3, "max": 9}, "clean": True}, "a"),
        ({"clean": False}, "b"),
        ({"day": {"max": datetime.date(2023, 1, 1)}}, "ab"),
    ]:
        letters, store = kept(path, where)
        assert (letters, store.filtered, store.skipped) == (expected, 4 - len(expected), 0), where


def test_a_nested_column_and_the_places_of_what_is_kept(tmp_path):
    (tmp_path / "n.jsonl").write_text('{"text": "a"}\n{"text": "b", "meta": {"n": 1}}\n{"text": "c", "meta": 1}\n')
    letters, store = kept("n.jsonl", {"meta.n": 1})
    assert letters == "b" and store.place(0).endswith("n.jsonl, line 2")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"language": "en"}, "where.language: no record has this column"),
        ({"language": None}, "where.language: no record has this column"),
        ({"lang": "fr"}, "leaves out 4 records"),
        ({"lang": {"min": 1}}, "line 1: where.lang: found 'en', expected a number"),
        ({"score": {"above": 1}}, "expected min, max or both"),
        ({"score": {"min": 2, "max": 1}}, "min is above max"),
        ({"score": []}, "empty list"),
        ({"score": len}, "expected text, a number"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(where, message):
    with pytest.raises(oneshape.OneshapeError, match=message):
        kept("a.jsonl", where)


@pytest.mark.parametrize(
    ("train", "validation", "overlap"),
    [
        ({"lang": "en"}, {"lang": ["de", "no"]}, False),
        ({"score": {"max": 4}}, {"score": {"min": 4.5}}, False),
        ({"score": {"max": 4}}, {"score": 10}, False),
        ({"score": {"max": 4.5}}, {"score": {"min": 4.5}}, True),
        ({"lang": "en"}, {"clean": True}, True),
        ({}, {"lang": "de"}, True),
    ],
)
def test_filters_that_exclude_each_other_may_share_a_file(train, validation, overlap):
    keys = {"validation": {"sources": [{"path": "a.jsonl", "where": validation}]}}
    if overlap:
        with pytest.raises(oneshape.DataError, match="never trained on"):
            kept("a.jsonl", train, **keys)
    else:
        assert kept("a.jsonl", train, **keys)[0] == "a"
