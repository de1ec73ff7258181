"""Names, `exclude`, `deduplicate` and the later `where`, against sets that the tests keep themselves."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from rows import numbered, write_jsonl
from steered import Lab, in_order, on_hosts, saved

from oneshape import ConfigError, DataError, Pipeline, PositionError, tools
from oneshape.cli import main

CONFIG = {"collator": {"length": 16}, "batch_size": 2}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """Two files with the same name, of five examples each. Example n has the id `doc-n` and n + 1 tokens."""
    monkeypatch.chdir(tmp_path)
    records = [
        each | {"id": f"doc-{n}", "lang": "fr" if n % 3 else "en"} for n, each in enumerate(numbered(range(1, 11)))
    ]
    write_jsonl(tmp_path / "data/x/part.jsonl", records[:5])
    write_jsonl(tmp_path / "data/y/part.jsonl", records[5:])


def pipeline(split="train", top=None, **keys):
    source = {"path": "data", "name": "web", "keep_columns": ["id", "lang"]} | keys
    return Pipeline.from_config(CONFIG | {"sources": [source]} | (top or {}), split)


def examples(pipe):
    return [each for step in range(len(pipe)) for row in pipe.examples(step) for each in row]


def absent(pipe):
    return sorted({*range(10)} - {len(each["input_ids"]) - 1 for each in examples(pipe)})


def stores():
    return sorted(Path(".oneshape/stores").iterdir())


def test_examples_show_and_find_give_the_same_name():
    pipe = pipeline()
    names = {each["id"]: each.name for each in examples(pipe)}
    assert names["doc-6"] == ("web", "data/y/part.jsonl", 2)
    (place,) = tools.find(pipe, names["doc-6"])
    assert place.name == names["doc-6"] in [each.name for each in tools.show(pipe, place.step).rows[place.row]]
    listed = Pipeline.from_source(numbered([2, 3]), pipe.collator, batch_size=1)
    assert sorted(each.name for each in examples(listed)) == [("examples", "", 0), ("examples", "", 1)]


def write_csv(path, records):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


WRITERS = {
    "jsonl": lambda path, records: write_jsonl(Path(path), records),
    "json": lambda path, records: Path(path).write_text(json.dumps(records)),
    "csv": write_csv,
    "parquet": lambda path, records: parquet.write_table(pa.Table.from_pylist(records), path),
    "txt": lambda path, records: Path(path).write_text("".join(f"{each['id']}\r\n" for each in records)),
}
BY_ID = [{"id": name} for name in ("doc-6", "doc-99", "doc-1")]
BY_NAME = [
    {"file": file, "record": n} for file, n in (("data/y/part.jsonl", 2), ("z/part.jsonl", 1), ("x/part.jsonl", 2))
]


@pytest.mark.parametrize(("kind", "entries"), [*((k, BY_ID) for k in WRITERS), *((k, BY_NAME) for k in [*WRITERS][:4])])
def test_a_list_in_any_format_leaves_examples_out_of_the_same_store(kind, entries):
    assert absent(pipeline()) == []
    before = stores()
    WRITERS[kind](f"bad.{kind}", entries)
    pipe = pipeline(exclude=f"bad.{kind}")
    assert absent(pipe) == [1, 6] and stores() == before
    (report,) = pipe.report().sources
    assert (report.left_out, report.unmatched) == ({"exclude": 2}, {f"bad.{kind}": 1})
    assert "`exclude` leaves out 2 examples" in str(pipe.report()) and tools.verify(pipe)
    with pytest.raises(DataError, match="left out by `exclude`"):
        tools.find(pipe, 2, file="x/part.jsonl")


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ([{"id": "doc-99"}], DataError, "none of its 1 entries"),
        ([{"url": "a"}], ConfigError, r"keep_columns: \[url\]"),
        ([{"file": "part.jsonl", "record": 1}], DataError, "line 1: the file 'part.jsonl' may be"),
        ([BY_NAME[0], {"file": "x/part.jsonl", "record": "one"}], DataError, "line 2: record: found 'one'"),
        ([{"record": 1}], DataError, "found no file"),
        ([BY_ID[0], {"id": None}], DataError, "line 2: id: found None"),
    ],
)
def test_a_list_that_does_not_say_which_examples_is_an_error(entries, error, message):
    write_jsonl(Path("bad.jsonl"), entries)
    with pytest.raises(error, match=message):
        pipeline(exclude="bad.jsonl")


def test_excluding_brings_in_no_other_example_and_holds_for_the_holdout():
    top = {"validation": {"holdout": 0.3}}
    trained, held = (examples(pipeline(split, top, take=4)) for split in ("train", "validation"))
    write_jsonl(Path("bad.jsonl"), [trained[0].name._asdict(), held[0].name._asdict()])
    for split, before in (("train", trained), ("validation", held)):
        after = examples(pipeline(split, top, take=4, exclude="bad.jsonl"))
        assert {each.name for each in after} == {each.name for each in before[1:]}


def test_show_writes_a_list_that_several_sources_share_also_when_pinned(capsys):
    sources = [{"path": "data/x", "name": "x"}, {"path": "data/y", "name": "y"}, {"path": "data/y", "name": "again"}]
    Path("a.yaml").write_text(yaml.safe_dump(CONFIG | {"sources": sources}))
    assert main(["show", "a.yaml", "--step", "1", "--rows", "0", "--names", "bad.jsonl"]) == 0
    assert main(["show", "a.yaml", "--step", "0", "--rows", "0", "--names", "bad.jsonl"]) == 0
    assert main(["show", "a.yaml", "--step", "0", "--names", "data/x/part.jsonl"]) == 1
    whole = Pipeline.from_config("a.yaml")
    gone = {each.name for step in (0, 1) for each in whole.examples(step)[0]}
    expected = {each.name for each in examples(whole)} - gone
    Path("a.yaml").write_text(
        yaml.safe_dump(CONFIG | {"sources": [each | {"exclude": "bad.jsonl"} for each in sources]})
    )
    Path("job").mkdir()
    assert main(["prepare", "a.yaml", "--pin", "job/pinned.yaml"]) == 0
    shutil.rmtree("data")
    shutil.rmtree(".oneshape/selections")
    pinned = Pipeline.from_config("job/pinned.yaml")
    assert {each.name for each in examples(pinned)} == expected
    assert not any(source.unmatched for source in pinned.report().sources)


@pytest.mark.parametrize(
    ("where", "gone"),
    [
        ({"len(tokens)": {"min": 3, "max": 8}}, [0, 1, 8, 9]),
        ({"len(tokens)": {"not": [2, 5]}}, [1, 4]),
        ({"lang": {"not": "fr"}}, [1, 2, 4, 5, 7, 8]),
        ({"lang": "en", "len(tokens)": {"not": {"max": 4}}}, [0, 1, 2, 3, 4, 5, 7, 8]),
    ],
)
def test_where_knows_not_and_the_length_and_needs_no_new_store_for_what_one_keeps(where, gone):
    pipeline()
    (store,) = stores()
    assert absent(pipeline(path=str(store), where=where)) == gone and stores() == [store]
    assert absent(pipeline(where=where)) == gone
    assert len(stores()) == 1 + ("lang" in where)


def test_only_the_first_of_the_examples_with_the_same_tokens_and_loss_is_kept():
    plain, masked = {"input_ids": [1, 2, 3]}, {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}
    write_jsonl(Path("a.jsonl"), [plain, masked, plain | {"id": "other"}, {"input_ids": [1, 2]}, masked])
    write_jsonl(Path("b.jsonl"), [plain | {"labels": [-100, 2, 3]}, {"input_ids": [3, 2, 1]}, masked])
    config = CONFIG | {"sources": ["a.jsonl", "b.jsonl"], "deduplicate": True}
    pipe = Pipeline.from_config(config)
    assert sorted(each.name[1:] for each in examples(pipe)) == [*(("a.jsonl", n) for n in (1, 2, 4)), ("b.jsonl", 2)]
    assert [source.left_out for source in pipe.report().sources] == [{"deduplicate": 2}] * 2
    Path("bad.txt").write_text("a.jsonl:1\n")
    pipe = Pipeline.from_config(config, sources=[{"path": "a.jsonl", "exclude": "bad.txt"}, "b.jsonl"])
    assert len(examples(pipe)) == 3
    with pytest.raises(DataError, match="all are left out by deduplicate"):
        Pipeline.from_config(config, sources=["a.jsonl", {"path": "a.jsonl", "name": "again"}])


def test_sources_that_part_one_store_are_no_copies_of_each_other():
    sources = [
        {"path": "data", "name": str(n), "where": {"len(tokens)": w}} for n, w in enumerate(({"max": 4}, {"min": 4}))
    ]
    pipe = Pipeline.from_config(CONFIG | {"sources": sources, "deduplicate": True})
    assert absent(pipe) == [] and len(examples(pipe)) == 10


def test_pairs_are_copies_only_if_both_sides_are():
    pairs = [{"prompt_ids": [1], "chosen_ids": [a], "rejected_ids": [b]} for a, b in ((2, 3), (3, 2), (2, 4), (2, 3))]
    write_jsonl(Path("a.jsonl"), pairs)
    pipe = Pipeline.from_config(
        CONFIG, sources=["a.jsonl"], collator={"name": "preference", "length": 8}, deduplicate=True
    )
    assert sorted(each.name.record for each in examples(pipe)) == [1, 2, 3]


def test_a_list_may_grow_only_under_allow_changes_and_an_edited_one_needs_the_cache():
    write_jsonl(Path("bad.jsonl"), BY_ID[:1])
    position, top = saved(pipeline(exclude="bad.jsonl"), 1), {"allow_changes": ["sources"]}
    write_jsonl(Path("bad.jsonl"), BY_ID[::-1])
    with pytest.raises(PositionError, match=r"(?s)exclude left out 1 examples, and now leaves out 2.*\[sources\]"):
        pipeline(exclude="bad.jsonl").resume(position)
    assert 1 in absent(pipeline(top=top, exclude="bad.jsonl").resume(position))
    shutil.rmtree(".oneshape")
    with pytest.raises(PositionError, match="may be appended to"):
        pipeline(top=top, exclude="bad.jsonl").resume(position)


@settings(max_examples=25)
@given(st.data())
def test_a_pass_goes_on_with_exactly_its_unread_tokens_less_the_excluded_ones(data):
    lengths = st.lists(st.integers(2, 12), min_size=12, max_size=25)
    with tempfile.TemporaryDirectory() as folder:
        lab, listed = Lab(Path(folder), a=data.draw(lengths), b=data.draw(lengths)), Path(folder) / "bad.jsonl"
        lab.files["b"][0] += (copied := lab.files["a"][0][:2])
        keys = {
            "deduplicate": True,
            "allow_changes": ["sources", "length"],
            "packing": data.draw(st.sampled_from(["whole", "concat"])),
        }
        position, read, entries, gone = None, [], [], set()
        for turn in range(4):
            for name in data.draw(st.lists(st.sampled_from("ab"), min_size=1, max_size=2)):
                record = data.draw(st.integers(1, 12))
                entries.append({"source": name, "file": f"{name}0.jsonl", "record": record})
                gone |= {*lab.files[name][0][record - 1]["input_ids"]} - {*read}
            write_jsonl(listed, entries)
            if turn and data.draw(st.booleans()):
                lab.append("a", [5, 3])
            if data.draw(st.booleans()) and turn < 2:
                shutil.rmtree(Path(folder) / "cache", ignore_errors=True)
            sources = {name: {"exclude": str(listed)} for name in "ab"}
            pipe = lab(sources, data.draw(st.sampled_from([8, 12])), **keys)
            pipe = pipe.resume(position) if position else pipe
            steps = len(pipe) if turn == 3 else min(len(pipe), data.draw(st.integers(0, 1)))
            read += in_order(on_hosts(pipe, data.draw(st.sampled_from([1, 2, 4])), range(steps)))
            position = saved(pipe, steps)
        assert copied and sorted(read) == sorted({*lab.tokens("ab")} - gone)
