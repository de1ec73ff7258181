"""Text files as people save them."""

import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reader_support import jsonl, numbered, read, saved, table_text

from oneshape.core.errors import ConfigError, DataError

RECORDS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": 'café, "ça"; va', "completion": " two\nlines"},
    {"prompt": "a\u2028b\x85c", "completion": "😀"},
]
CLEAN = {"a.jsonl": jsonl(RECORDS), "a.json": json.dumps(RECORDS, indent=1), "a.csv": table_text(RECORDS)}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n\n",
    "no last line end": lambda text: text.rstrip("\n"),
    "gzip under the plain name": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("target", [7, 2**21])
def test_the_way_a_file_is_saved_does_not_matter(tmp_path, way, target):
    for name, text in CLEAN.items():
        assert read(saved(tmp_path / name, SAVED_AS[way](text)), target) == RECORDS
    path = saved(tmp_path / "a.txt", SAVED_AS[way](" one\ntwo\u2028é \n\nthree\n"))
    for document, texts in {
        "file": [" one\ntwo\u2028é \n\nthree"],
        "paragraph": [" one\ntwo\u2028é ", "three"],
        "line": [" one", "two\u2028é ", "three"],
    }.items():
        assert read(path, target, document=document) == [{"text": text} for text in texts]


@pytest.mark.parametrize("target", [3, 2**21])
def test_another_encoding_is_named_and_never_guessed(tmp_path, target):
    path = saved(tmp_path / "a.csv", "text\nplain\ncafé\n".encode("cp1252") + b"\x81\n")
    assert numbered(path, target)[1] == (
        "line 3",
        "found the byte 0xe9 after 'caf', expected UTF-8. Name the file's encoding, as in `encoding: cp1252`.",
    )
    *good, bad = read(path, target, encoding="cp1252")
    assert good == [{"text": "plain"}, {"text": "café"}] and "encoding" in bad


@pytest.mark.parametrize("ending", ["\r", "\r\n", "\r\r\n"])
def test_rows_may_end_otherwise_than_the_lines_within_cells(tmp_path, ending):
    text = table_text(RECORDS, lineterminator="$\n").replace("$\n", ending)
    assert read(saved(tmp_path / "a.csv", text)) == RECORDS


def test_joined_files_read_as_one(tmp_path):
    for name in ("a.jsonl", "a.csv"):
        assert read(saved(tmp_path / name, CLEAN[name].encode("utf-8-sig") * 2)) == RECORDS * 2


@pytest.mark.parametrize("text", ['{"text": "a", "x": NaN, "y": -Infinity}', '[{"text": "a", "x": NaN},]'])
def test_nan_in_a_field(tmp_path, text):
    (record,) = read(saved(tmp_path / "a.json", text))
    assert record["text"] == "a" and record["x"] != record["x"]


@pytest.mark.parametrize(
    "text",
    [
        "prompt;completion\n1,5;b\n",
        'prompt, completion\n"1,5", b\n',
        "prompt|completion\n1,5|b\n",
        "sep=;\nprompt;completion\n1,5;b\n",
        'Our prompts\n\nprompt,completion\n"1,5",b\n',
        'Text\nprompt,completion\n"1,5",b\n',
        "Exported on Monday, by hand;\n;\nprompt;completion\n1,5;b\n",
        'Exported on Monday, by hand\nprompt,completion\n"1,5",b\n',
        ',prompt,completion,,\n0,"1,5",b,,\n,,,,\n',
        ' prompt ,completion\n"1,5",b,\n',
    ],
)
def test_tables_as_spreadsheets_write_them(tmp_path, text):
    assert numbered(saved(tmp_path / "a.csv", text)) == [
        (f"line {text[: text.index('1,5')].count(chr(10)) + 1}", {"prompt": "1,5", "completion": "b"})
    ]


def test_two_lines_in_a_cell_beside_the_index_of_pandas(tmp_path):
    assert read(saved(tmp_path / "a.csv", ',text,n\n0,"a\nb",2\n')) == [{"text": "a\nb", "n": "2"}]


def test_text_in_a_column_with_no_name_is_kept(tmp_path):
    assert read(saved(tmp_path / "a.csv", ",text,\n0,a,more\n")) == [{"text": "a", "Unnamed: 2": "more"}]


@given(header=st.text('ab"\\{}[],: ', max_size=12), indent=st.sampled_from([None, 0, 2]), target=st.integers(1, 99))
def test_records_under_one_key(tmp_path, header, indent, target):
    whole = {"info": {header: [header]}, "rows": RECORDS, "count": 3, "errors": [], "description": header}
    path = saved(tmp_path / "a.json", json.dumps(whole, indent=indent))
    assert read(path, target) == read(path, target, records_key="rows") == RECORDS


def test_records_under_a_nested_key_or_the_name_of_a_column(tmp_path):
    def records(value, **options):
        return read(saved(tmp_path / "a.json", json.dumps(value, indent=1)), 9, **options)

    nested = {"status": "ok", "result": {"total": 3, "page": {"items": RECORDS}}}
    assert records(nested) == records(nested, records_key="result.page.items") == RECORDS
    assert records({"documents": RECORDS}) == RECORDS
    chats = [{"messages": [{"role": "user", "content": "a"}]}] * 2
    assert records({"conversations": chats}) == records({"conversations": [chats[0]["messages"]] * 2}) == chats
    with pytest.raises(DataError, match=r"more under 'source_texts'.*`records_key: a.b`"):
        records({"a": {"b": RECORDS}, "source_texts": ["x"]})
    post = {"body": "A first post", "replies": RECORDS}
    assert records(post, transform="posts:flatten") == [post]


def test_what_is_no_plain_wrapper(tmp_path):
    def records(value, **options):
        return read(saved(tmp_path / "a.json", value if isinstance(value, str) else json.dumps(value)), **options)

    chat = [{"role": "user", "content": "a"}]
    assert records({"id": 1, "messages": chat}) == [{"id": 1, "messages": chat}]
    assert records({"turns": chat}, columns={"messages": "turns"}) == [{"turns": chat}]
    assert records(json.dumps({"rows": chat}, indent=1) * 2) == [{"rows": chat}] * 2
    assert records('{"rows": [\n{"text": "a"},\n{"text": oops}\n]}')[1].startswith("found broken JSON at line 3")
    long = [{"text": 'a\\"' * 2**18}] * 2
    assert records({"rows": long}) == long
    for other in ({"test": chat}, {"scores": [1, 2, 3]}, {"prefix": "Translate this: "}):
        with pytest.raises(DataError, match=f"and more under '{next(iter(other))}'.*`records_key: train`"):
            records({"train": RECORDS} | other)
        assert records({"train": RECORDS} | other, records_key="train") == RECORDS
    with pytest.raises(DataError, match="Did you mean 'train'"):
        records({"train": RECORDS}, records_key="trian")
    with pytest.raises(DataError, match="the file ends before its JSON does"):
        records(json.dumps({"rows": RECORDS})[:-1])


@pytest.mark.parametrize(("key", "value"), [("messages", [{"role": "user", "content": "a"}]), ("input_ids", [1, 2])])
def test_a_bare_list_is_a_record(tmp_path, key, value):
    for name, text in (
        ("a.jsonl", jsonl([value] * 2)),
        ("a.json", jsonl([value] * 2)),
        ("a.json", json.dumps([value] * 2)),
    ):
        assert read(saved(tmp_path / name, text)) == [{key: value}] * 2


def test_the_header_is_found_by_the_names_in_columns(tmp_path):
    path = saved(tmp_path / "a.csv", "Umfrage\nFrage;Antwort\ninput;output\n")
    assert read(path, columns={"prompt": "frage", "completion": "antwort"}) == [{"Frage": "input", "Antwort": "output"}]


def test_a_header_in_doubt_is_asked_for(tmp_path):
    path = saved(tmp_path / "a.csv", "body,kind\nhello,text\nbye,code\n")
    with pytest.raises(DataError, match=r"may be line 1, .* or line 2, .* `header: 2`"):
        read(path)
    assert read(path, header=1) == [{"body": "hello", "kind": "text"}, {"body": "bye", "kind": "code"}]
    assert numbered(path, header=("text", "b"))[0] == ("line 1", {"text": "body", "b": "kind"})
    with pytest.raises(DataError, match="no row that begins at line 9"):
        read(path, header=9)
    with pytest.raises(DataError, match=r"line 1: found the column 'text' twice"):
        read(saved(path, "text,text\na,b\n"))


def test_quotes_may_be_ordinary_characters(tmp_path):
    path = saved(tmp_path / "a.tsv", 'text\tid\na 5" disk\t1\n"Hi," she said\t2\n')
    disk, speech = read(path)
    assert disk == {"text": 'a 5" disk', "id": "1"} and "quoting: false" in speech
    assert read(path, quoting=False) == [disk, {"text": '"Hi," she said', "id": "2"}]


def test_a_cell_may_be_longer_than_the_head_that_is_searched(tmp_path):
    records = [{"text": "line\n" * 300_000}, {"text": "short"}]
    found = numbered(saved(tmp_path / "a.csv", table_text(records)), 1000)
    assert found == [("line 2", records[0]), ("line 300003", records[1])]


@given(body=st.text('a,"\n ', max_size=40), target=st.integers(1, 20))
def test_rows_end_where_the_csv_module_ends_them(tmp_path, body, target):
    reader, wanted, line = csv.reader(io.StringIO(body), strict=True), [], 2
    try:
        for cells in reader:
            wanted += [(f"line {line}", cells)] if "".join(cells).strip() else []
            line = reader.line_num + 2
    except csv.Error:
        try:
            found = read(saved(tmp_path / "a.csv", f"text,b\n{body}"), target)
        except DataError as error:
            found = [str(error)]
        assert any("quoting: false" in value for value in found)
        return
    found = numbered(saved(tmp_path / "a.csv", f"text,b\n{body}"), target)
    assert [place for place, _ in found] == [place for place, _ in wanted]
    for (_, value), (_, cells) in zip(found, wanted, strict=True):
        assert len(cells) != 2 if isinstance(value, str) else list(value.values()) == cells[:2]


@given(text=st.text("a \n", max_size=40), target=st.integers(1, 12), packed=st.booleans())
def test_lines_and_paragraphs_at_any_chunk_size(tmp_path, text, target, packed):
    path = saved(tmp_path / "a.txt", gzip.compress(text.encode()) if packed else text)
    for document, pattern in (("line", r"^.*a.*"), ("paragraph", r"^.*a.*(\n.*a.*)*")):
        matches = re.finditer(pattern, text, re.MULTILINE)
        wanted = [(f"line {text.count(chr(10), 0, match.start()) + 1}", {"text": match[0]}) for match in matches]
        assert numbered(path, target, document=document) == wanted


@pytest.mark.parametrize("options", [{"delimiter": "ab"}, {"encoding": "klingon"}, {"encoding": "hex"}, {"header": ()}])
def test_wrong_options(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))}: found"):
        read("a.csv", **options)
