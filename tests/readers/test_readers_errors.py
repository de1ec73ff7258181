"""Bad records are reported at their place, and a broken file never passes for a shorter one."""

import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reader_support import COMPRESS, NAMES, array_record, arrow, jsonl, megatron, numbered, pipeline, read, saved, write

from oneshape.config.files import MAX_NESTING
from oneshape.core.errors import DataError

RECORDS = [{"text": f"document {n} " * 3, "id": str(n)} for n in range(12)]
GOOD = {"text": "a"}


@pytest.mark.parametrize(
    ("line", "finding"),
    [
        (b'{"text": "a"', "broken JSON at column 13"),
        (b'{"text": "a"} {"text": "b"}', "Extra data"),
        (b'"a"', "found a JSON string"),
        (b'[{"text": "a"}]', "set format: json"),
        (b'{"text": "\xff"}', "the byte 0xff"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"a": ' + b"9" * 5000 + b"}", "thousands of digits"),
        (b'{"a": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "nested more than 128 deep"),
        (b'{"a": ' + b"[" * 9000, "nested more than 128 deep"),
        (b'{"text": "' + b"a" * 30_000 + b'"}', "more than 10,000 bytes"),
    ],
    ids=range(10),
)
def test_a_bad_line_has_its_number_and_spares_the_others(tmp_path, line, finding):
    data = b'{"text": "a"}\n\n' * 20 + line + b'\n{"text": "a"}\n'
    for path in (saved(tmp_path / "a.jsonl", data), saved(tmp_path / "a.jsonl.gz", gzip.compress(data))):
        for target in (100, 2**21):
            *before, (place, error), after = numbered(path, target, max_record_bytes=10_000)
            assert (len(before), place, after) == (20, "line 41", ("line 42", GOOD))
            assert finding in error


def test_nesting_up_to_the_limit_passes(tmp_path):
    line = '{"a": ' + "[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1) + ', "b": [[]]}'
    assert read(saved(tmp_path / "a.jsonl", line)) == [json.loads(line)]


@pytest.mark.parametrize("target", [1, 30, 2**21])
def test_bad_records_of_several_lines(tmp_path, target):
    path = saved(tmp_path / "a.json", '[\n{"text": "a"},\n{\n"text": oops\n},\n7,\n{"text": "a"}\n]')
    first, broken, number, last = numbered(path, target)
    assert (first, last) == (("record 1", GOOD), ("record 4", GOOD))
    assert broken[0] == "record 2" and "broken JSON at line 4" in broken[1]
    assert number[0] == "record 3" and "JSON number" in number[1]
    path = saved(tmp_path / "a.csv", 'Title\ntext,id\n"a\nb",1\n\n"c\nd",2,3\nshort\ne,4\n')
    found = numbered(path, target)
    assert [place for place, _ in found] == ["line 3", "line 6", "line 8", "line 9"]
    assert "found 3 cells, expected 2" in found[1][1] and "has 2 lines" in found[1][1]
    assert "found 1 cells" in found[2][1]


@pytest.mark.parametrize("target", [1, 2**21])
def test_bad_records_of_binary_formats(tmp_path, target):
    texts = pa.array([b"a", b"\xff", b"a"]).view(pa.string())
    for path, place in (
        (saved(tmp_path / "a.arrow", arrow(pa.table({"text": texts}))), "row 2"),
        (array_record(tmp_path / "a.array_record", [b'{"text": "a"}', b"\xff", b'{"text": "a"}']), "record 2"),
    ):
        first, bad, last = numbered(path, target)
        assert (first[1], bad[0], last[1]) == (GOOD, place, GOOD) and bad[1].startswith("found a")


@pytest.mark.parametrize("name", [name for name in NAMES if "json.gz" not in name])
def test_every_format_has_the_size_limit(tmp_path, name):
    path = write(tmp_path, name, [GOOD, {"text": "a" * 5000}, GOOD])
    try:
        first, error, last = read(path, max_record_bytes=2000)
        assert first == last == GOOD
    except DataError as raised:
        assert name.endswith((".json", ".csv", ".tsv", ".csv.zst"))
        error = str(raised)
    assert "more than 2,000 bytes" in error


@pytest.mark.parametrize("target", [5, 2**21])
def test_the_size_limit_of_documents(tmp_path, target):
    path = saved(tmp_path / "a.txt", "a\n\n" + "long\n" * 50 + "\na\n")
    first, (place, error), last = numbered(path, target, document="paragraph", max_record_bytes=100)
    assert (first, place, last) == (("line 1", GOOD), "line 3", ("line 54", GOOD)) and "document: line" in error
    assert "line or paragraph" in read(path, target, max_record_bytes=100)[0]
    error, last = read(megatron(tmp_path / "a.bin", [[range(51)], [[7]]]), target, max_record_bytes=100)
    assert "more than 100 bytes" in error and last == {"input_ids": [7]}


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in ("a.jsonl", "lines.json", "objects.json", "a.csv", "a.tsv")]
)
@settings(max_examples=12)
@given(share=st.floats(0.02, 0.999), aligned=st.booleans(), target=st.sampled_from([200, 2**21]))
def test_a_file_that_is_cut_short_is_an_error(tmp_path, name, share, aligned, target):
    path = write(tmp_path, name, RECORDS)
    data = path.read_bytes()
    length, block = int(len(data) * share), 512 if name == "a.tar" else 8
    saved(path, data[: max(10, length // block * block if aligned else length)])
    try:
        found = read(path, target)
    except DataError as error:
        assert str(path) in str(error)
    else:
        # Only padding was lost; or the cut fell between two records of a format that does not mark its end.
        assert (found, name) in ((RECORDS, "a.tar"), (RECORDS[: len(found)], "a.tfrecord"))
        assert name == "a.tar" or path.read_bytes() == write(tmp_path / "part", name, found).read_bytes()


def test_an_arrow_stream_cut_between_batches_is_an_error(tmp_path):
    with pytest.raises(DataError, match="lacks the mark that ends a stream"):
        read(saved(tmp_path / "a.arrow", arrow(RECORDS[:3])[:-8]))
    with pytest.raises(DataError, match="its stream ends at byte"):
        read(saved(tmp_path / "a.arrow", arrow(RECORDS) * 2))


@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_frame_of_a_compressed_file_is_read(tmp_path, suffix):
    frame = COMPRESS[suffix](jsonl(RECORDS).encode())
    assert read(saved(tmp_path / f"a.jsonl.{suffix}", frame * 3)) == RECORDS * 3


@pytest.mark.parametrize(
    ("name", "data", "finding"),
    [
        ("a.json", '[{"a": 1},\n{"a": "x},\n{"a": 3}]', "record 2: found a string that does not end .* line 2"),
        ("a.json", '[{"a": 1},\n{"a": 2,\n{"a": 3}]', "record 2: found a bracket"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "more after the end of the array"),
        ("a.json", '[{"a": 1},', "the file ends before its JSON does"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: the file ends within this row"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", '{"a": 1}'.encode("utf-16")[:-1], "not utf-16-le throughout"),
        *[(f"a.{kind}", data, "cannot be read as") for kind in ("parquet", "arrow", "tar") for data in ("", "x" * 999)],
        ("a.array_record", "", "cannot be read as array_record"),
    ],
    ids=range(15),
)
def test_a_broken_file_is_one_error_that_names_it(tmp_path, name, data, finding):
    for target in (4, 2**21):
        with pytest.raises(DataError, match=f"{name}.*{finding}"):
            read(saved(tmp_path / name, data), target)


def test_megatron_files_must_agree(tmp_path):
    path = megatron(tmp_path / "a.bin", [[[1, 2]], [[3]], [[4]]])
    index = (tmp_path / "a.idx").read_bytes()
    for broken, finding in (
        (index[:-1], "ends too early"),
        (b"X" + index[1:], "does not begin with"),
        (index[:34] + b"\x01" + index[35:], "lengths and offsets"),
    ):
        saved(tmp_path / "a.idx", broken)
        with pytest.raises(DataError, match=finding):
            read(path)
    saved(tmp_path / "a.idx", index)
    with pytest.raises(DataError, match=r"has 6 bytes, but its .idx describes 8"):
        read(saved(path, path.read_bytes()[:-2]))
    with pytest.raises(DataError, match=r"pair of NAME.bin and NAME.idx"):
        read(saved(tmp_path / "alone.bin", b"\0\0"))


def test_skipping_counts_bad_records_but_hides_no_broken_file(tmp_path):
    data = gzip.compress(f"{jsonl(RECORDS)}\noops\n{jsonl(RECORDS)}".encode())
    path = saved(tmp_path / "a.jsonl.gz", data)
    with pytest.raises(DataError, match=r"a.jsonl.gz, line 14: found broken JSON"):
        pipeline(path)
    assert len(pipeline(path, on_error="skip"))
    with pytest.raises(DataError, match=r"a.jsonl.gz cannot be read as jsonl: its gzip compression is broken"):
        pipeline(saved(path, data[:-9]), on_error="skip")
