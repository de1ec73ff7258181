"""Nothing goes wrong in MaxText without a word, or with an exit status of 0."""

import importlib.metadata
import shutil

import pytest
import yaml
from maxtext_support import arguments, metrics
from trainer_data import chats_config, documents, ids_config, write

import oneshape
from oneshape.adapters.maxtext import train
from oneshape.cli import main

CONTRADICTIONS = [
    ({"batch_size": 8}, {}, "per_device_batch_size=1, which gives 2 rows .* batch_size is 8"),
    ({"collator": {"length": 32}}, {}, "max_target_length=64 .* collator.length is 32"),
    ({"collator": {"layout": "t5x"}}, {}, "collator.layout is t5x"),
    ({"collator": {"max_segments": 3}}, {"max_segments_per_seq": 2}, "max_segments_per_seq=2 .* is 3"),
    ({"collator": {"name": "preference"}}, {}, "collator.name: found preference"),
    ({"collator": {"loss_weights": True}}, {}, "found loss_weights in its batches"),
    ({"collator": {"share_prefixes": True}}, {}, "share_prefixes: MaxText masks its attention by segment ids alone"),
    ({"epochs": None}, {"num_epoch": 1}, "num_epoch=1 .* epochs is null"),
    ({"seed": 1}, {"data_shuffle_seed": 2}, "data_shuffle_seed=2 .* seed is 1"),
    ({"packing": "whole"}, {"packing": False}, "packing=False .* packing is whole"),
    ({}, {"add_bos": False}, "add_bos=False .* is not set"),
    ({}, {"use_sft": True}, "sft_train_on_completion_only=False .* is answers"),
    ({"validation": {"holdout": 0.5, "batch_size": 4}}, {"eval_interval": 1}, "validation.batch_size is 4"),
    ({}, {"eval_interval": 1}, "there is no validation split"),
    ({"tokenizer": "bytes"}, {"vocab_size": 128}, "bytes has 2.. tokens, but MaxText's vocab_size=128"),
    ({"tokenizer": "bytes"}, {"tokenizer_path": "tokenizer.llama2"}, "llama2 gives ids another meaning than bytes"),
    ({"tokenizer": "bytes"}, {"tokenizer_path": "/none"}, "/none cannot be compared with bytes"),
    ({}, {"steps": 100}, "the data ends after 3 steps"),
    ({}, {"grain_train_files": "other.array_record"}, "grain_train_files=other.array_record: "),
    ({}, {"dataset_type": "synthetic"}, "dataset_type=synthetic: "),
    ({}, {"expansion_factor_real_data": 2}, "expansion_factor_real_data=2.0 is not supported"),
    ({}, {"reuse_example_batch": 1}, "reuse_example_batch=1 is not supported"),
    ({"collator": {"name": "gemma3"}}, {}, "use_multimodal=False contradicts .* collator.name is gemma3"),
    ({}, {"add_eos": False}, "add_eos=False is not supported"),
]


@pytest.mark.parametrize(("keys", "settings", "message"), CONTRADICTIONS)
def test_a_contradiction_is_an_error_before_the_first_step(keys, settings, message, tmp_path):
    with pytest.raises(oneshape.ConfigError, match=message):
        train(ids_config(tmp_path, 20, **keys), arguments(tmp_path, **settings))
    assert not (tmp_path / "run.jsonl").exists()


@pytest.mark.parametrize(
    ("own", "settings", "message"),
    [
        ({"packing": "whole"}, {"packing": False}, "packing=False .* packing of held is whole"),
        ({"overflow": "drop"}, {"use_truncation": False}, "use_truncation=False .* overflow of held is drop"),
    ],
)
@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_sources_own_key_may_not_contradict_maxtext(own, settings, message, split, tmp_path):
    config = ids_config(tmp_path, 20)
    sources = {"sources": [{"path": write(tmp_path / "held.jsonl", [{"input_ids": [1, 2]}]), "name": "held", **own}]}
    with pytest.raises(oneshape.ConfigError, match=message):
        train(
            config | (sources if split == "train" else {"validation": sources}),
            arguments(tmp_path, eval_interval=1, **settings),
        )


def test_tokenizer_path_must_have_the_same_vocabulary_if_it_is_given_or_the_weights_are(tmp_path):
    from maxtext.configs import pyconfig
    from maxtext.utils.globals import HF_IDS, MAXTEXT_ASSETS_ROOT

    from oneshape.adapters.maxtext.settings import Data

    def check(tokenizer, *named):
        named = ["", *named, "hardware=cpu", "skip_jax_distributed_system=true", "jax_cache_dir=", "run_name=a"]
        data = Data(chats_config(tmp_path, ["a"]) | {"tokenizer": tokenizer}, named)
        data.model_tokenizers = HF_IDS
        return data.training(pyconfig.initialize(named))

    copy = str(shutil.copy(f"{MAXTEXT_ASSETS_ROOT}/tokenizers/tokenizer.llama2", tmp_path / "copy.model"))
    own = {"name": copy, "chat_template": "plain"}
    assert check(own, "tokenizer_path=tokenizer.llama2") and check(own, "model_name=qwen3-0.6b")
    (tmp_path / "own.yml").write_text("base_config: base.yml\ntokenizer_path: tokenizer.mistral-v1\n")
    with pytest.raises(oneshape.ConfigError, match="mistral-v1 gives ids another meaning"):
        check(own, str(tmp_path / "own.yml"))
    with pytest.raises(oneshape.ConfigError, match=r"tokenizer_path=Qwen/Qwen3-0\.6B"):
        check(own, "model_name=qwen3-0.6b", "load_parameters_path=/weights")


def test_every_setting_that_the_adapter_names_is_one_of_maxtexts():
    from maxtext.configs import pyconfig

    from oneshape.adapters.maxtext import settings

    stock = pyconfig.initialize(["", "hardware=cpu", "skip_jax_distributed_system=true", "jax_cache_dir="])
    defaults = {name: default for name, (default, _) in settings._REFUSED.items()}
    defaults |= {name: default for name, default, *_ in settings._SHARED}
    assert {name: getattr(stock, name) for name in defaults} == defaults


def test_maxtexts_settings_supply_what_the_configuration_leaves_out(tmp_path):
    settings = {"num_epoch": 2, "data_shuffle_seed": 5, "max_segments_per_seq": 2}
    config = ids_config(tmp_path, 8)
    pipe = oneshape.Pipeline.from_config(
        config, collator={"length": 64, "max_segments": 2}, batch_size=2, epochs=2, seed=5
    )
    train(config, arguments(tmp_path, steps=len(pipe), **settings))
    assert metrics(tmp_path, "learning/total_weights") == [pipe.loss_tokens(step) for step in range(len(pipe))]


def test_an_error_in_a_later_batch_fails_the_command(tmp_path, capsys):
    source = write(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in [*documents(4), [1, 320]]])
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"sources": [source], "packing": "none", "shuffle": False}))
    assert main(["maxtext", str(tmp_path / "a.yaml"), *arguments(tmp_path, steps=3)]) == 1
    assert "oneshape: step 2 of the data: found the token 320" in capsys.readouterr().err
    assert len(metrics(tmp_path, "learning/loss")) == 2


def test_a_job_that_maxtext_stops_early_fails_unless_it_has_reached_its_target(tmp_path, monkeypatch):
    from maxtext.common import checkpointing

    config = ids_config(tmp_path, 40, validation={"holdout": 0.2})
    train(config, arguments(tmp_path, "target", steps=4, eval_interval=1, target_eval_loss=100))
    monkeypatch.setattr(checkpointing, "reached_preemption", lambda _, step: step == 1)
    with pytest.raises(oneshape.OneshapeError, match=r"stopped after 2 of 4 steps: .*SIGTERM"):
        train(config, arguments(tmp_path, steps=4, enable_checkpointing=True, eval_interval=1, target_eval_loss=0.01))
    # After a preemption in its last step, MaxText does not save the last checkpoint.
    with pytest.raises(oneshape.OneshapeError, match="stopped after 2 of 2 steps"):
        train(config, arguments(tmp_path, "last", steps=2, enable_checkpointing=True))


def test_a_checkpoint_of_other_data_is_refused(tmp_path, caplog):
    config, resume = ids_config(tmp_path, 20), arguments(tmp_path, steps=2, enable_checkpointing=True)
    train(config, arguments(tmp_path, enable_checkpointing=True))
    with pytest.raises(oneshape.PositionError, match="seed was 0 and is now 1"):
        train(config | {"seed": 1}, resume)

    saved = tmp_path / "run" / "checkpoints" / "0"
    branch = {"enable_checkpointing": True, "load_full_state_path": saved / "items"}
    train(config, arguments(tmp_path, "branch", steps=2, **branch))
    pipe = oneshape.Pipeline.from_config(config, collator={"length": 64}, batch_size=2)
    assert metrics(tmp_path, "learning/total_weights", "branch") == [pipe.loss_tokens(1)] != [pipe.loss_tokens(0)]

    (saved / "iter" / "process_0.json").rename(saved / "iter" / "process_0-of-1.json")
    with pytest.raises(oneshape.PositionError, match="trained with another input pipeline"):
        train(config, resume)
    shutil.rmtree(saved / "iter")
    with pytest.raises(oneshape.PositionError, match="trained with another input pipeline"):
        train(config, resume)

    train(config, arguments(tmp_path, "next", steps=2, **branch))
    assert "step 1 begins the data" in caplog.text
    assert metrics(tmp_path, "learning/total_weights", "next") == metrics(tmp_path, "learning/total_weights")


def test_another_version_gets_a_warning_and_a_missing_seam_an_error(tmp_path, monkeypatch, caplog):
    from maxtext.input_pipeline import input_pipeline_interface
    from maxtext.utils import train_utils

    stock, version = input_pipeline_interface.create_data_iterator, importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9" if name == "maxtext" else version(name))
    monkeypatch.delattr(train_utils, "create_rampup_manager")
    with pytest.raises(oneshape.ConfigError, match=r"lacks maxtext\.utils\.train_utils\.create_rampup_manager"):
        train(chats_config(tmp_path, ["a"]), arguments(tmp_path))
    assert f"tested with MaxText {version('maxtext')}, but this is MaxText 9.9" in caplog.text
    assert input_pipeline_interface.create_data_iterator is stock
