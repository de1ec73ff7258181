"""The adapters where no trainer is installed. tests/trainers/ has the tests that run one."""

import sys

import pytest

import oneshape
from oneshape.adapters import tunix
from oneshape.cli import main


def test_the_command_says_that_maxtext_is_missing_once_the_configuration_is_sound(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "maxtext", None)
    for text, message in (("source: [a]", "Did you mean 'sources'"), ("sources: [a]", "MaxText is not installed")):
        (tmp_path / "a.yaml").write_text(text)
        assert main(["maxtext", str(tmp_path / "a.yaml"), "steps=1"]) == 1
        assert message in capsys.readouterr().err


def test_tunix_needs_a_whole_pipeline_and_to_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "tunix", None)
    collator = oneshape.collators.get("causal_lm", length=4)
    pipe = oneshape.Pipeline.from_source([{"input_ids": [1, 2]}], collator, batch_size=2)
    for given, message in (([], "found a list"), (pipe.shard(0, 2), "found a shard"), (pipe, "Tunix is not installed")):
        with pytest.raises(oneshape.ConfigError, match=message):
            tunix.train(None, given)
