from pathlib import Path

import pytest
from rows import config_of, numbered, segments_of, write_jsonl

import oneshape
from oneshape import tools
from oneshape.cli import main
from oneshape.config import load_config
from oneshape.readers import list_files

CONFIGS = Path(__file__).parent.parent / "configs"
YAML = "sources: [data/a.jsonl]\ncollator: {name: causal_lm, length: 8}\nbatch_size: 2\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batchsize": 2}, "unknown key 'batchsize'. Did you mean 'batch_size'"),
        ({"sources": [{"pth": "a"}]}, r"sources\[0\]: unknown key 'pth'. Did you mean 'path'"),
        ({"sources": [{}]}, "'path' is missing"),
        ({"sources": []}, "at least one"),
        ({"collator": {"lenght": 8}}, "collator: unknown key 'lenght'. Did you mean 'length'"),
        ({"collator": {"name": "casual_lm"}}, "Did you mean 'causal_lm'"),
        ({"collator": {"length": 8, "layout": "MaxText"}}, "collator.layout: .* Did you mean 'maxtext'"),
        ({"collator": {"length": 8, "pad_id": 300}, "tokenizer": "bytes"}, "pad_id: found 300, .* 259 tokens"),
        ({"collator": {"name": ["causal_lm"]}}, "unknown collator"),
        ({"batch_size": 10**12}, "batch_size: found 1000000000000"),
        ({"packing": "hole"}, "Did you mean 'whole'"),
        ({"batch_size": 0}, "batch_size: found 0, expected a whole number from 1 to"),
        ({"batch_size": True}, "batch_size: found True"),
        ({"batch_size": 2.5}, "batch_size: found 2.5"),
        ({"shuffle": "no"}, "expected true or false"),
        ({"validation": {}}, "expected holdout or sources"),
        ({"validation": {"holdout": 5}}, "from 0 to 1"),
        ({"split": "validation"}, "no validation split"),
        ({"split": "valid"}, "Did you mean 'validation'"),
    ],
)
def test_a_mistake_is_named_with_its_cure(tmp_path, change, message):
    with pytest.raises(oneshape.ConfigError, match=message):
        oneshape.Pipeline.from_config(config_of(tmp_path, numbered([2])), **change)


def test_paths_are_relative_to_the_file(tmp_path):
    write_jsonl(tmp_path / "data" / "a.jsonl", numbered([2, 3, 4, 5]))
    (tmp_path / "c.yaml").write_text(YAML + "tokenizer: none\nvalidation: {holdout: 1e-9}\n")
    assert len(segments_of(oneshape.Pipeline.from_config(tmp_path / "c.yaml"))) == 4
    assert (tmp_path / ".oneshape").is_dir()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the configuration"),
        ("seed: 2024-13-01", "not valid YAML"),
        ("", "expected a mapping"),
        ("sources: [a\n", "not valid YAML"),
        (YAML + "batch_size: 4\n", "line 4: the key 'batch_size' stands twice"),
        (YAML, "a.jsonl"),
    ],
)
def test_the_command_line_prints_one_message(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "c.yaml").write_text(text)
    assert main(["prepare", str(tmp_path / "c.yaml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_prepare_prints_the_report_and_every_skipped_record(tmp_path, capsys):
    write_jsonl(tmp_path / "data" / "a.jsonl", [{"input_ids": [-1]}, *numbered([4, 4, 9]), {"input_ids": [0.5]}])
    (tmp_path / "c.yaml").write_text(YAML + "on_error: skip\noverflow: drop\n")
    assert main(["prepare", str(tmp_path / "c.yaml")]) == 0
    out = capsys.readouterr().out
    assert "100.00% of tokens" in out
    assert "1 dropped, 2 skipped; lost to overflow: 9 tokens" in out
    assert [line.split(": ")[0].split()[-1] for line in out.splitlines() if line.startswith("skipped")] == ["1", "5"]


def test_a_dict_may_hold_the_tokenizer_itself(tmp_path, gpt2):
    pipe = oneshape.Pipeline.from_config(config_of(tmp_path, [{"text": "some words"}], tokenizer=gpt2))
    assert segments_of(pipe) == [(*gpt2.encode("some words"), gpt2.eos_token_id)]
    with pytest.raises(oneshape.ConfigError, match="tokenizer: found 5"):
        oneshape.Pipeline.from_config(config_of(tmp_path, [{"text": "some words"}], tokenizer=5))


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_configuration_loads_and_gives_batches(path, tmp_path):
    config = load_config(path)
    assert all(list_files(source.paths, config.base, source) for source in config.sources_of("train"))
    # Those named for a media family are filled by the tests of media, which build the processors that they need.
    if config.collator["name"] in ("causal_lm", "llama", "preference", "padded_pairs", "masked_lm", "seq2seq"):
        assert tools.verify(oneshape.Pipeline.from_config(path, cache=tmp_path), steps=2)
    else:
        assert config.collator["name"] == path.stem in oneshape.collators.names()
