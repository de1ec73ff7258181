import json

import pytest

import oneshape

PARTS = {"a": [{"text": "a1", "n": 1}, {"text": "a2", "n": 2}], "val": [{"text": "v1", "n": 1}, {"text": "v2", "n": 2}]}


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, records in PARTS.items():
        (tmp_path / f"table/part={name}").mkdir(parents=True)
        for path in (f"data/{name}.jsonl", f"table/part={name}/0.jsonl"):
            (tmp_path / path).write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "both.json").write_text(json.dumps(PARTS))
    (tmp_path / "link.jsonl").symlink_to("data/val.jsonl")

    def texts(train, validation, split="train", **more):
        config = {"sources": [train], "validation": {"sources": [validation], **more}, "tokenizer": "bytes"}
        pipe = oneshape.Pipeline.from_config(config, split, collator={"length": 64}, batch_size=1)
        rows = [row for step in range(len(pipe)) for row in pipe.examples(step)]
        return sorted(pipe.tokenizer.decode(example["input_ids"][:-1]) for row in rows for example in row)

    return texts


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("data/*.jsonl", "data/val.jsonl"),
        ("data", "data/../data/v*"),
        ({"path": ["data/a.jsonl", "data/val.jsonl"]}, "link.jsonl"),
        ("table", {"path": "table", "where": {"part": "val"}}),
        ({"path": "both.json", "records_key": "a"}, {"path": "both.json", "records_key": "val"}),
    ],
)
def test_a_validation_file_is_never_trained_on(texts, train, validation):
    assert texts(train, validation) == ["a1", "a2"]
    assert texts(train, validation, "validation") == ["v1", "v2"]


def test_a_holdout_is_taken_from_what_is_left(texts):
    parts = [texts("data", "link.jsonl", split, holdout=0.1) for split in ("train", "validation")]
    assert sorted(parts[0] + parts[1]) == ["a1", "a2", "v1", "v2"]


def test_a_shared_file_needs_conditions_that_keep_its_records_apart(texts):
    validation = {"path": "link.jsonl", "where": {"n": 2}}
    assert texts({"path": "data/val.jsonl", "where": {"n": 1}}, validation) == ["v1"]
    with pytest.raises(oneshape.DataError, match=r"has only files of validation.sources"):
        texts("data/val.jsonl", validation)
    with open("one.json", "w") as file:
        json.dump({"data": PARTS["a"]}, file)
    with pytest.raises(oneshape.DataError, match=r"has only files of validation.sources"):
        texts("one.json", {"path": "one.json", "records_key": "data"})
    with pytest.raises(oneshape.DataError, match=r"found no file at .*missing.jsonl"):
        texts("data/a.jsonl", "missing.jsonl")
