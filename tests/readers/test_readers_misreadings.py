"""Files that could pass for something else: wide encodings without a mark, stray quotes, and repeats."""

import json
import os

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reader_support import jsonl, read, saved, table_text, tar

from oneshape import readers
from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXTS = [
    "Привет мир как дела",
    "Привет",
    "Καλημέρα κόσμε",
    "مرحبا بالعالم",
    "שלום עולם",
    "नमस्ते",
    "नमस्ते दुनिया",
    "สวัสดีชาวโลก",
    "今天天气很好。我们一起去公园散步吧",
    "你好世界",
    "これは日本語の文章です。",
    "안녕하세요 세계",
    "Xin chào thế giới",
    "😀😀 ok",
]


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_a_wide_encoding_needs_a_mark_or_its_name(tmp_path, encoding, text):
    records = [{"text": text}] * 2
    contents = {"a.jsonl": jsonl(records), "a.json": json.dumps(records), "a.csv": table_text(records)}
    for name, content in (contents | {"a.txt": f"{text}\n" * 2}).items():
        assert read(saved(tmp_path / name, f"\ufeff{content}".encode(encoding)), 9, document="line") == records
        path = saved(tmp_path / name, content.encode(encoding))
        assert read(path, document="line", encoding=encoding) == records
        for options in ({}, {"encoding": encoding[:6]}):
            with pytest.raises(DataError, match=f"{name}: .*`encoding: utf-(16|32)-le`"):
                read(path, **options)
    path = saved(tmp_path / "a.tar", tar([("0.txt", f"{text}\n".encode(encoding))]))
    assert read(path, encoding=encoding) == records[:1] and "`encoding: " in read(path)[0]


@pytest.mark.parametrize("text", ["Привет", "नमस्ते", "你好世界"])
def test_utf16_with_no_zero_byte_does_not_pass_for_utf8(tmp_path, text):
    with pytest.raises(DataError, match="`encoding: utf-16-le`"):
        read(saved(tmp_path / "a.txt", text.encode("utf-16-le")))


@pytest.mark.parametrize(
    "text", ["a bell\a rings", "\x1b[1mbold\x1b[0m", "Привет\x04 мир", "a\tb", "word " * 20 + "\0!"]
)
def test_utf8_with_a_control_character_stays_utf8(tmp_path, text):
    assert read(saved(tmp_path / "a.txt", text)) == [{"text": text}]
    assert read(saved(tmp_path / "a.txt", "a\0b\0"), encoding="utf-8") == [{"text": "a\0b\0"}]


@pytest.mark.parametrize(("text", "encoding"), [(TEXTS[0], "cp1251"), (TEXTS[8], "gbk"), (TEXTS[10], "shift_jis")])
def test_other_encodings_do_not_pass_for_utf16(tmp_path, text, encoding):
    assert "Name the file's encoding" in read(saved(tmp_path / "a.txt", text.encode(encoding)))[0]


@pytest.mark.parametrize("added", ["and some more", TEXTS[0] + "мирмир"])
def test_utf16_that_was_appended_to_utf8_is_a_bad_record(tmp_path, added):
    path = saved(tmp_path / "a.txt", b"the first line\n" * 500 + added.encode("utf-16-le"))
    assert "looks like UTF-16" in read(path)[0]


@pytest.mark.parametrize("target", [5, 2**21])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", 'id\ttext\n0\tok\n1\t"Hi\n2\tmore\n3\ta disk of 5"\n4\tok\n'),
        ("a.csv", 'text,id\r\nok,0\r\n"Hi,1\r\nmore,2\r\na disk of 5",3\r\n'),
        ("a.csv", 'id,text\n0,ok\n"1,5","\n2,more\n3,"\n'),
        ("a.csv", 'text\na 5" disk\n"Hi\nmore\nbye"\n'),
    ],
)
def test_stray_quotes_that_merge_rows_need_a_decision(tmp_path, name, text, target):
    with pytest.raises(DataError, match=f"{name}, line 3: a quote.* 3 such lines would be read as one row"):
        read(saved(tmp_path / name, text), target)
    assert len(read(tmp_path / name, target, quoting=False)) == text.count("\n") - 1
    assert len(read(tmp_path / name, target, quoting=True)) == text.count("\n") - 3


def test_two_lines_that_look_like_rows_in_a_file_that_quotes_well(tmp_path):
    first = {"text": "12,000 people\ncame", "id": "1"}
    for records in ([first, {"text": "Yes, they did.", "id": "2"}], [first | {"id": "1,5"}]):
        assert read(saved(tmp_path / "a.csv", table_text(records))) == records


@given(texts=st.lists(st.sampled_from(["One.\nTwo, three.", 'Say "hi"\n\nnow', "a,b", "plain"]), min_size=1))
def test_cells_of_several_lines_are_read(tmp_path, texts):
    for records in ([{"id": "1", "text": text} for text in texts], [{"text": text} for text in texts]):
        assert read(saved(tmp_path / "a.csv", table_text(records))) == records


@pytest.mark.parametrize("other", ["d/a.jsonl", "d/*.jsonl", "d", "d/../d/./a.jsonl", "soft", "hard.jsonl", "url"])
def test_a_file_that_is_matched_twice_is_read_once(tmp_path, other):
    path = saved(tmp_path / "d/a.jsonl", '{"text": "a"}')
    (tmp_path / "soft").symlink_to(path.parent)
    os.link(path, tmp_path / "hard.jsonl")
    saved(tmp_path / "copy.jsonl", path.read_bytes())
    assert len(readers.list_files(["d/a.jsonl", "copy.jsonl"], str(tmp_path), ReadOptions())) == 2
    paths = ["d/a.jsonl", path.as_uri() if other == "url" else other]
    assert [file.path for file in readers.list_files(paths, str(tmp_path), ReadOptions())] == [str(path)]


def test_a_url_that_is_matched_twice():
    fsspec.filesystem("memory").pipe({"/twice/a.jsonl": b"{}", "/twice/b.jsonl": b"{}"})
    assert len(readers.list_files(["memory://twice/*.jsonl", "memory:///twice/b.jsonl"], "", ReadOptions())) == 2
