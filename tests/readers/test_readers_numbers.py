"""A number reaches the text as it was typed, and is still a number."""

import copy
import json
import pickle
from decimal import Decimal

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from reader_support import arrow, batches, pipeline, read, saved

from oneshape.readers.values import decode_object

NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)


@given(typed=NUMBERS.filter(lambda typed: typed != "-0"), filler=st.sampled_from(["", "words " * 200]))
@example(typed="1.10", filler="words " * 200)
@example(typed="0.5", filler="words " * 200)
def test_every_spelling_is_kept_at_any_depth(typed, filler):
    for shape, find in {
        '"a": %s': lambda record: record["a"],
        '"b": {"a": 1.1}, "a" : %s': lambda record: record["a"],
        '"b": 1.1, "\\u0061": %s': lambda record: record["a"],
        '"a": [{"b": [1, %s]}]': lambda record: record["a"][0]["b"][1],
        '"a": %s, "b": NaN': lambda record: record["a"],
    }.items():
        number = find(decode_object(f'{{"text": "{filler}", {shape % typed}}}'.encode()))
        for same in (number, pickle.loads(pickle.dumps(number)), copy.deepcopy(number)):
            assert str(same) == f"{same}" == typed
            assert same == json.loads(typed) == json.loads(json.dumps(same))


def test_numbers_are_still_numbers():
    record = decode_object(b'{"a": 1.10, "b": 1.5, "ids": [%s12345678901234567890123]}' % (b"7, " * 100))
    assert msgpack.unpackb(msgpack.packb(record["a"])) == 1.1 and np.array([record["a"]]).dtype == np.float64
    assert type(record["b"]) is float and record["ids"] == [7] * 100 + [12345678901234567890123]


@pytest.mark.parametrize(
    ("typed", "kind"),
    [
        ("1.10", pa.decimal128(5, 2)),
        ("0.000000010", pa.decimal128(12, 9)),
        ("12345678901234567890123", pa.decimal128(30, 0)),
        ("1." + "3" * 60, pa.decimal256(70, 60)),
        ("18446744073709551615", pa.uint64()),
        ("0.1", pa.float32()),
        ("0.1", pa.float16()),
        ("0.1", pa.float64()),
    ],
    ids=str,
)
def test_numbers_of_arrow_and_parquet(tmp_path, typed, kind):
    value = Decimal(typed) if pa.types.is_decimal(kind) else json.loads(typed)
    column = pa.array([value, None]).cast(kind) if pa.types.is_floating(kind) else pa.array([value, None], kind)
    table = pa.table({"a": column, "b": pa.StructArray.from_arrays([column], ["c"])})
    pq.write_table(table, tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", saved(tmp_path / "a.arrow", arrow(table))):
        first, second = read(path)
        assert str(first["a"]) == str(first["b"]["c"]) == typed and second == {"a": None, "b": {"c": None}}
        assert np.float32(json.loads(json.dumps(first["a"]))) == np.float32(float(column[0].as_py()))


def test_an_answer_is_trained_on_as_typed(tmp_path):
    answers = ["1.10", "1e5", "12345678901234567890123", "0.12345678901234567890123"]
    numbers, texts = (
        saved(tmp_path / name, "".join(f'{{"prompt": "?", "completion": {quote}{a}{quote}}}\n' for a in answers))
        for name, quote in (("numbers.jsonl", ""), ("texts.jsonl", '"'))
    )
    assert batches(pipeline(numbers)) == batches(pipeline(texts))
