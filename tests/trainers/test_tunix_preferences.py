"""Pairs in Tunix's DPOTrainer, prompts in its GRPOLearner, and the manual's recipes."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import tunix
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from trainer_data import write
from transformers import PreTrainedTokenizerFast
from tunix_support import history, make_mesh, make_model, pipeline

import oneshape
from oneshape.adapters.tunix import train
from oneshape.testing import Compilations

ROOT = Path(__file__).parent.parent.parent
PAIRS = [{"prompt": f"{'x' * n}?", "chosen": "yes" * (1 + n % 2), "rejected": "n" + "o" * n} for n in range(1, 8)]
PADDED = {"name": "oneshape.collators.families.padded_pairs:PaddedPairs"}
PADDED |= {"max_prompt_length": 12, "max_response_length": 12}


@pytest.fixture(scope="module")
def tokenizer():
    """One token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")
    made.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    return made


def dpo_trainer(mesh=None, tokenizer=None, **options):
    config = tunix.DPOTrainingConfig(eval_every_n_steps=100, max_prompt_length=12, max_response_length=12, **options)
    reference = None if options.get("algorithm") == "orpo" else make_model(mesh=mesh, seed=1)
    return tunix.DPOTrainer(make_model(mesh=mesh), reference, optax.adam(0.01), config, tokenizer)


def pairs(folder, tokenizer, **keys):
    source = {"path": write(folder / "pairs.jsonl", PAIRS), "as_chat": False}
    config = {"sources": [source], "tokenizer": tokenizer, "collator": PADDED}
    return pipeline(config, cache=str(folder / "cache"), **keys)


@pytest.mark.parametrize("algorithm", ["dpo", "orpo"])
def test_pairs_with_filler_have_the_loss_of_the_strings_that_tunix_encodes_itself(algorithm, tokenizer, tmp_path):
    stock, ours = (dpo_trainer(tokenizer=tokenizer, algorithm=algorithm, label_smoothing=0.1) for _ in range(2))
    strings = {f"{side}_responses": [pair[side] + "<end>" for pair in PAIRS] for side in ("chosen", "rejected")}
    stock.train([{"prompts": [pair["prompt"] for pair in PAIRS], **strings}])
    train(ours, pairs(tmp_path, tokenizer, batch_size=10))
    metrics = ["loss", "grad_norm", "rewards/accuracy", "log_probs/chosen"] + ["odds_ratio"] * (algorithm == "orpo")
    for metric in metrics:
        assert history(ours, metric) == pytest.approx(history(stock, metric), rel=1e-4)


class Compiled:
    """Training hooks that note the compilations so far, as each step starts."""

    def __init__(self, compilations):
        self.compilations, self.counts = compilations, []

    def on_train_step_start(self, trainer):
        self.counts.append(self.compilations.count)

    def __getattr__(self, name):
        return lambda *_, **__: None


def test_dpo_resumes_exactly_and_compiles_nothing_after_its_start(tokenizer, tmp_path):
    pipe, mesh = pairs(tmp_path, tokenizer, batch_size=2, epochs=2, epoch_end="pad"), make_mesh()

    def run(**options):
        with mesh, Compilations() as compilations:
            trainer = dpo_trainer(mesh, **options)
            trainer.with_training_hooks(Compiled(compilations))
            train(trainer, pipe)
        return trainer

    saved = {"checkpoint_root_directory": str(tmp_path / "saved")}
    unbroken = run()
    assert history(run(max_steps=3, **saved)) + history(run(**saved)) == pytest.approx(history(unbroken), rel=1e-5)
    assert len(history(unbroken)) == 8
    assert len(set(unbroken.training_hooks.counts[2:])) == 1, unbroken.training_hooks.counts


def test_dpo_refuses_other_lengths_and_packed_pairs(tokenizer, tmp_path):
    with pytest.raises(oneshape.ConfigError, match="max_prompt_length=12 contradicts the collator's 16"):
        train(dpo_trainer(), pairs(tmp_path, tokenizer, batch_size=2, collator=PADDED | {"max_prompt_length": 16}))
    with pytest.raises(oneshape.ConfigError, match="this trainer needs padded_pairs"):
        train(dpo_trainer(), pairs(tmp_path, tokenizer, batch_size=2, collator={"name": "preference", "length": 64}))


def engine_of(tokenizer, **options):
    mesh = make_mesh()
    training = tunix.RLTrainingConfig(actor_optimizer=optax.adam(0.01), eval_every_n_steps=100, **options)
    cluster = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys((tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT), mesh),
        training_config=training,
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=32, max_tokens_to_generate=4, kv_cache_size=64, return_logprobs=True
        ),
    )
    actor, reference = make_model(mesh=mesh), make_model(mesh=mesh)
    return tunix.RLEngine(actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=cluster)


def prompts(folder, tokenizer, source=(), split="train", **keys):
    records = [{"question": "q" * n, "answer": str(n), "tests": list(range(n % 3))} for n in range(1, 11)]
    path = write(folder / "prompts.jsonl", records)
    source = {"as_chat": True, "generation_prompt": True, "keep_columns": ["answer", "tests"], **dict(source)}
    config = {"sources": [{"path": path, **source}], "tokenizer": tokenizer, "collator": {"length": 32}}
    return pipeline(config | {"packing": "none", "batch_size": 4, "cache": str(folder / "cache")}, split, **keys)


def rewarded(engine, pipe, validation=None, **options):
    """The numbers of the prompts that the reward function saw, and the compilations before each of its calls."""
    seen, counts = [], []

    def reward(prompts, completions, answer, tests):
        for prompt, number, cases in zip(prompts, map(int, answer), tests, strict=True):
            assert (prompt, cases) == (f"u:{'q' * number}<end>a:", list(range(number % 3)))
        seen.extend(map(int, answer[::2]))
        counts.append(compilations.count)
        return np.arange(len(completions), dtype=float).tolist()

    with Compilations() as compilations:
        train(tunix.GRPOLearner(engine, tunix.GRPOConfig(num_generations=2, **options), reward), pipe, validation)
    return seen, counts


def order_of(pipe):
    return [int(example["answer"]) for step in range(len(pipe)) for row in pipe.examples(step) for example in row]


def test_grpo_gets_every_prompt_with_its_columns_and_resumes_at_the_next(tokenizer, tmp_path):
    pipe = prompts(tmp_path, tokenizer, epochs=3)
    options = {"mini_batch_size": 4, "train_micro_batch_size": 2, "checkpoint_root_directory": str(tmp_path / "saved")}
    # With two iterations for each batch, Tunix's own resume would skip twice as many prompts as it has trained on.
    first, _ = rewarded(engine_of(tokenizer, max_steps=6, **options), pipe, num_iterations=2)
    rest, counts = rewarded(engine_of(tokenizer, max_steps=100, **options), pipe, num_iterations=2)
    assert len(first) == 12
    assert first + rest == order_of(pipe) + order_of(pipe)[:2]
    assert len(set(counts[4:])) == 1, counts
    longer = prompts(tmp_path, tokenizer, epochs=4)
    more, _ = rewarded(engine_of(tokenizer, max_steps=18, **options), longer, num_iterations=2)
    assert more == order_of(longer)[30:34]


def test_grpo_refuses_a_prompt_that_tunix_would_encode_otherwise(tokenizer, tmp_path):
    other = copy.deepcopy(tokenizer)
    other.add_tokens(["qq"])
    with pytest.raises(oneshape.DataError, match="Tunix encodes the prompt 'u:qq"):
        rewarded(engine_of(other, max_steps=1), prompts(tmp_path, tokenizer))


def test_grpo_evaluates_on_each_prompt_of_the_validation_split(tokenizer, tmp_path):
    splits = [prompts(tmp_path, tokenizer, split=name, validation={"holdout": 0.3}) for name in ("train", "validation")]
    seen, _ = rewarded(engine_of(tokenizer, max_steps=1), *splits)
    assert sorted(seen) == sorted(order_of(splits[0])[:4] + order_of(splits[1]))


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ({"generation_prompt": False}, {}, "Set `generation_prompt: true`"),
        ({}, {"packing": "whole"}, "Set `packing: none`"),
        ({}, {"collator": {"length": 33}}, "found 33, expected at most 32"),
        ({}, {"collator": {"length": 32, "loss_weights": True}}, "loss_weights"),
    ],
)
def test_grpo_refuses_what_is_not_one_prompt_a_row(source, keys, message, tokenizer, tmp_path):
    with pytest.raises(oneshape.ConfigError, match=message):
        rewarded(engine_of(tokenizer, max_steps=1), prompts(tmp_path, tokenizer, source, **keys))


def test_the_states_that_a_release_saved_resume_at_the_same_examples(tokenizer, tmp_path):
    frozen = json.loads((ROOT / "tests" / "released" / "format-1-tunix" / "states.json").read_text())

    def save(trainer, case):
        step, metadata = case["metadata"]["oneshape"]["step"], case["metadata"]
        trainer.checkpoint_manager.save(step, trainer.model, trainer.optimizer, force=True, custom_metadata=metadata)
        trainer.checkpoint_manager.close()

    saved = {"checkpoint_root_directory": str(tmp_path / "dpo")}
    save(dpo_trainer(**saved), frozen["dpo"])
    trainer, seen = dpo_trainer(**saved), []
    prepare = trainer._prepare_inputs
    trainer._prepare_inputs = lambda batch: seen.extend(batch["prompt_mask"].sum(1).tolist()) or prepare(batch)
    train(trainer, pairs(tmp_path, tokenizer, batch_size=2))
    assert seen == frozen["dpo"]["prompt_lengths"]

    saved = {"checkpoint_root_directory": str(tmp_path / "grpo"), "max_steps": 4}
    save(engine_of(tokenizer, **saved).actor_trainer, frozen["grpo"])
    answers, _ = rewarded(engine_of(tokenizer, **saved), prompts(tmp_path, tokenizer, epochs=3))
    assert answers == frozen["grpo"]["answers"]


def test_the_recipes_of_the_manual_train(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs" / "data", "configs/data")
    tokenizer.save_pretrained("tokenizer")
    mesh, engine = make_mesh(), engine_of(tokenizer, max_steps=2)
    given = {"mesh": mesh, "model": make_model(mesh=mesh), "reference": make_model(mesh=mesh), "engine": engine}
    given["tokenizer"] = str(tmp_path / "tokenizer")
    *supervised, reinforced = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "tunix.md").read_text())
    for code in supervised:
        exec(code, given)
        assert given["trainer"].train_steps > 0
    exec(reinforced, given)
    assert engine.actor_trainer.train_steps == 2
