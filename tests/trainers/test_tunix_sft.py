"""Packed rows in Tunix's PeftTrainer. The oracle is the same trainer on padded examples, with Tunix's own masks."""

import jax
import numpy as np
import optax
import pytest
import tunix
from random_trees import tree_pipeline
from trainer_data import documents, ids_config, write
from tunix.sft import peft_trainer, utils
from tunix_support import MODELS, history, make_mesh, make_model, pipeline

import oneshape
from oneshape.adapters.tunix import train

ROWS = {"collator": {"length": 64}, "batch_size": 2}


def trainer_of(name="llama3", mesh=None, **options):
    config = tunix.TrainingConfig(**{"eval_every_n_steps": 100} | options)
    return tunix.PeftTrainer(make_model(name, mesh), optax.adam(0.01), config)


def padded(examples, weights=None):
    """Each example in a row of its own, with a loss from its third token on."""
    tokens = np.array([ids + [0] * (32 - len(ids)) for ids in examples])
    real = tokens != 0
    mask = real & (np.arange(32) >= 2)
    return {
        "input_tokens": tokens,
        "input_mask": mask if weights is None else mask * np.array(weights, "f")[:, None],
        "positions": utils.build_positions_from_mask(real),
        "attention_mask": utils.make_causal_attn_mask(real),
    }


def answers_config(folder, examples, **columns):
    records = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in examples]
    records = [record | {key: values[n] for key, values in columns.items()} for n, record in enumerate(records)]
    return {"sources": [write(folder / "answers.jsonl", records)], "cache": str(folder / "cache")}


@pytest.mark.parametrize("name", MODELS)
def test_packed_rows_have_the_loss_and_gradient_of_padded_examples(name, tmp_path):
    stock, ours = trainer_of(name), trainer_of(name)
    stock.train([padded(documents(12))])
    train(ours, pipeline(answers_config(tmp_path, documents(12)), **ROWS | {"batch_size": 5}))
    for metric in ("loss", "grad_norm"):
        assert history(ours, metric) == pytest.approx(history(stock, metric), rel=1e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "qwen3p5"])
def test_trees_have_the_loss_and_gradient_of_their_sequences(name):
    stock, ours, (pipe, sequences) = trainer_of(name), trainer_of(name), tree_pipeline(8, 6)
    mask = np.array([each["labels"] + [-100] * (32 - len(each["labels"])) for each in sequences]) >= 0
    stock.train([padded([each["input_ids"] for each in sequences]) | {"input_mask": mask}])
    train(ours, pipe)
    for metric in ("loss", "grad_norm"):
        assert history(ours, metric) == pytest.approx(history(stock, metric), rel=1e-5)


def segmented_loss(model, input_tokens, input_mask, positions, attention_mask, segment_ids=None):
    return jax.numpy.zeros(())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trainer_of("qwen3p5"), "Qwen3p5 has recurrent layers"),
        (
            lambda: tunix.PeftTrainer(
                make_model("qwen3", use_flash_attention=True), optax.sgd(1), tunix.TrainingConfig(eval_every_n_steps=1)
            ),
            "flash",
        ),
        (lambda: trainer_of().with_loss_fn(segmented_loss), "loss takes segment_ids"),
        (
            lambda: tunix.DPOTrainer(
                make_model(), make_model(), optax.sgd(1), tunix.DPOTrainingConfig(eval_every_n_steps=1)
            ),
            "DPO runs each side",
        ),
    ],
)
def test_what_cannot_take_a_tree_is_refused(make, message):
    with pytest.raises(oneshape.ConfigError, match=message):
        train(make(), tree_pipeline(2)[0])


def test_an_update_that_the_data_does_not_fill_is_applied_and_evaluation_sees_each_example_once(tmp_path):
    stock = trainer_of()
    stock.train([padded(documents(12))], [padded(documents(12))])
    pipe = pipeline(answers_config(tmp_path, documents(12)), **ROWS)
    with (mesh := make_mesh()):
        ours = trainer_of(mesh=mesh, gradient_accumulation_steps=len(pipe) + 1, eval_every_n_steps=1)
        train(ours, pipe, pipe)
    assert history(ours) == pytest.approx(history(stock), rel=1e-4)
    before, after = history(ours, mode="eval")
    assert [before] == pytest.approx(history(stock, mode="eval"), rel=1e-4)
    assert after < before


def test_loss_weights_multiply_the_loss_of_each_token(tmp_path):
    examples, weights = documents(6), [0.5, 1, 2, 3, 1, 0.25]
    stock, ours = trainer_of(), trainer_of()
    stock.train([batch := padded(examples, weights)])
    config = answers_config(tmp_path, examples, weight=weights)
    train(ours, pipeline(config, collator={"length": 64, "loss_weights": True}, batch_size=4))
    # Tunix would divide by the sum of the weights.
    mean = batch["input_mask"].sum() / np.count_nonzero(batch["input_mask"])
    assert history(ours) == pytest.approx([history(stock)[0] * mean], rel=1e-4)


def test_a_loss_of_your_own_gets_the_arrays_that_it_names_and_is_traced_once(tmp_path):
    traced = []

    def loss(model, input_tokens, input_mask, positions, attention_mask, segment_ids):
        traced.append(segment_ids.shape)
        return peft_trainer._default_loss_fn(model, input_tokens, input_mask, positions, attention_mask)

    pipe = pipeline(ids_config(tmp_path, 16), **ROWS, epochs=2, epoch_end="pad")
    assert not pipe[len(pipe) - 1]["row_mask"].all()
    with (mesh := make_mesh()):
        trainer = trainer_of("qwen3", mesh).with_loss_fn(loss)
        train(trainer, pipe)
    assert traced == [(2, 64)]
    assert trainer.train_steps == len(pipe)


def test_a_resumed_job_has_the_losses_of_one_that_never_stopped(tmp_path):
    pipe, mesh = pipeline(ids_config(tmp_path, 30), **ROWS, epochs=3), make_mesh()

    def losses(pipe, **options):
        with mesh:
            trainer = trainer_of(mesh=mesh, gradient_accumulation_steps=2, **options)
            train(trainer, pipe)
        return history(trainer)

    saved = {"checkpoint_root_directory": str(tmp_path / "saved")}
    resumed = losses(pipe, max_steps=2, **saved)
    # Someone who also restores a position of their own does not skip twice.
    resumed += losses(pipe.resume(pipe.position(4)), max_steps=5, **saved)
    assert resumed == pytest.approx(losses(pipe, max_steps=5), rel=1e-5)
    assert len(set(resumed)) == 5
    with pytest.raises(oneshape.PositionError, match="seed was 0 and is now 1"):
        losses(pipeline(ids_config(tmp_path, 30), **ROWS, seed=1), **saved)


def test_a_checkpoint_with_no_position_is_refused(tmp_path):
    trainer_of(checkpoint_root_directory=str(tmp_path / "saved")).train([padded(documents(12))])
    with pytest.raises(oneshape.PositionError, match="at step 1, but has restored no position"):
        train(trainer_of(checkpoint_root_directory=str(tmp_path / "saved")), pipeline(ids_config(tmp_path, 4), **ROWS))


def plain_loss(model, input_tokens, input_mask, positions, attention_mask):
    return jax.numpy.zeros(())


@pytest.mark.parametrize(
    ("make", "collator", "message"),
    [
        (trainer_of, {"layout": "maxtext"}, "needs causal_lm, in its default layout"),
        (lambda: trainer_of().with_loss_fn(plain_loss), {"loss_weights": True}, "found loss_weights in its batches"),
        (lambda: trainer_of("qwen3").with_loss_fn(plain_loss), {}, "no parameter segment_ids"),
        (lambda: trainer_of().with_gen_model_input_fn(dict), {}, "has a gen_model_input_fn"),
        (make_model, {}, "found a Llama3, expected Tunix's PeftTrainer"),
    ],
)
def test_what_would_train_on_the_wrong_thing_is_refused(make, collator, message, tmp_path):
    with pytest.raises(oneshape.ConfigError, match=message):
        train(make(), pipeline(ids_config(tmp_path, 4), collator={"length": 64} | collator, batch_size=2))
