import pytest

import oneshape


@pytest.mark.parametrize(
    ("train", "validation", "warns"),
    [
        ("data/*.jsonl", "data/val.jsonl", True),
        ("data/**", "data/../data/val.jsonl", True),
        ("data/**", "link.jsonl", True),
        ("data/train.jsonl", "data/val.jsonl", False),
        ("data/train.jsonl", "missing.jsonl", False),
    ],
)
def test_a_validation_file_that_training_reads_too_is_named(tmp_path, monkeypatch, caplog, train, validation, warns):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("train", "val"):
        (tmp_path / "data" / f"{name}.jsonl").write_text(f'{{"text": "{name}"}}\n')
    (tmp_path / "link.jsonl").symlink_to("data/val.jsonl")
    config = {"sources": [train], "validation": {"sources": [validation]}, "tokenizer": "bytes"}
    oneshape.Pipeline.from_config(config, collator={"length": 8}, batch_size=1)
    assert ("val.jsonl is a validation file" in caplog.text) == warns
