"""PackedTrainer and the loader without torch_xla, held against stock models on each example."""

import copy
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from random_trees import tree_pipeline
from rows import write_jsonl
from stock_models import build, data, loss_alone, pipeline, stock_inputs
from torch.nn import functional
from vision_rows import draw, tiny

from oneshape import Pipeline, collators
from oneshape.core.errors import ConfigError, PositionError
from oneshape.sharding import xla

BETA = 0.5


def trainer(folder, model, pipe, settings=None, **arguments):
    from transformers import TrainingArguments

    plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    one_step = {"num_train_epochs": 1, "gradient_accumulation_steps": len(pipe), "save_strategy": "no"}
    args = TrainingArguments(folder, disable_tqdm=True, **plain | one_step | (settings or {}))
    return xla.PackedTrainer(pipe=pipe, model=model, args=args, **arguments)


def assert_takes_the_step(trainer, loss):
    """`loss` is of the trainer's own model, so its gradient is taken first."""
    trained = [each for each in trainer.model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    expected = [(each - gradient).detach() for each, gradient in zip(trained, gradients, strict=True)]
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(trained, expected, atol=5e-5, rtol=1e-4)


def log_probs(model, pairs):
    """`[pairs, 2]`, from the stock loss of each side alone."""

    def side(pair, name):
        example = {
            key.removeprefix(name): value for key, value in pair.items() if key.startswith((name, "p", "im", "v"))
        }
        inputs = stock_inputs(model, example)
        return -model(**inputs).loss * (inputs["labels"] >= 0).sum()

    return torch.stack([torch.stack([side(pair, "chosen_"), side(pair, "rejected_")]) for pair in pairs])


def margins(model, pairs, reference):
    rewards = BETA * (log_probs(model, pairs) - reference.detach())
    return rewards[:, 0] - rewards[:, 1]


def media(folder):
    for name in ("qwen3_vl", "paligemma", "whisper"):
        model, pipe = build(name), pipeline(name, 10, batch_size=1)
        assert len(pipe) > 1
        packed, expected = trainer(folder, model, pipe, eval_pipe={"held": pipe}), loss_alone(model, data(name, 10)[1])
        assert packed.evaluate()["eval_held_loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert_takes_the_step(packed, expected)


def loss_weights(folder):
    model, (_, examples) = build("llama"), data("llama")
    weighted = [one | {"weight": number + 1, "stars": 1} for number, one in enumerate(examples)]
    counts = [len(one["labels"]) - 1 for one in examples]
    total = sum((number + 1) * counts[number] * loss_alone(model, [one]) for number, one in enumerate(examples))
    pipe = Pipeline.from_source(
        weighted,
        collators.get("causal_lm", length=32, max_segments=4, loss_weights=True, example_fields={"stars": "int32"}),
        batch_size=1,
    )
    assert_takes_the_step(trainer(folder, model, pipe), total / sum(counts))


def objectives(folder):
    model, (_, examples) = build("t5"), data("t5")
    assert_takes_the_step(trainer(folder, model, pipeline("t5", batch_size=1)), loss_alone(model, examples))
    # Every token is chosen and kept, so that the stock loss needs no noise.
    model, (_, examples), ids = build("bert"), data("bert"), {"mask_id": 1, "vocab_size": 64, "special_ids": []}
    kept = collators.get("masked_lm", length=32, rate=1, mask_share=0, replace_share=0, **ids)
    inputs = [stock_inputs(model, one) for one in examples]
    total = sum(model(**one).loss * one["labels"].numel() for one in inputs)
    pipe = Pipeline.from_source(examples, kept, batch_size=1)
    assert_takes_the_step(trainer(folder, model, pipe), total / sum(one["labels"].numel() for one in inputs))
    shifted = Pipeline.from_source(examples, collators.get("causal_lm", length=32, layout="maxtext"), batch_size=1)
    with pytest.raises(ConfigError, match="would see the next token"):
        trainer(folder, model, shifted)


def experts(folder):
    model, (_, examples) = build("mixtral", router_aux_loss_coef=0.5), data("mixtral")
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one["input_ids"]) for one in examples], batch_first=True)
    expected = model(ids, attention_mask=ids > 0, labels=ids.masked_fill(ids == 0, -100)).loss
    assert_takes_the_step(trainer(folder, model, pipeline("mixtral")), expected)


def pairs(folder):
    import peft

    for name, family in (("llama", "preference"), ("qwen2_vl", "qwen2vl_dpo")):
        model, reference, examples = build(name), build(name), draw(family, 7)
        reference.lm_head.weight.data *= 0.5
        pipe = Pipeline.from_source(examples, tiny(family, max_pairs=2), batch_size=3)
        assert len(pipe) > 1
        packed = trainer(folder, model, pipe, eval_pipe=pipe, ref_model=reference, beta=BETA)
        found = margins(model, examples, log_probs(reference, examples))
        metrics, expected = packed.evaluate(), -functional.logsigmoid(found).mean()
        assert metrics["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)
        assert metrics["eval_reward_accuracy"] == pytest.approx((found > 0).float().mean().item())
        assert_takes_the_step(packed, expected)

    # The reference is in the data, or the model without its adapters, or the model as it was given.
    examples = draw("preference", 7)
    start, given = log_probs(build("llama"), examples), -torch.arange(14.0).view(7, 2)
    fields = ("ref_chosen_logps", "ref_rejected_logps")
    scored = [one | dict(zip(fields, row, strict=True)) for one, row in zip(examples, given.tolist(), strict=True)]
    lora = peft.get_peft_model(build("llama"), peft.LoraConfig(init_lora_weights=False))
    for model, options, reference in [(build("llama"), fields, given), (lora, (), start), (build("llama"), (), start)]:
        pipe = Pipeline.from_source(scored, tiny("preference", pair_fields=options), batch_size=2)
        packed = trainer(folder, model, pipe, beta=BETA)
        assert_takes_the_step(packed, -functional.logsigmoid(margins(model, examples, reference)).mean())
        after = -functional.logsigmoid(margins(model, examples, reference)).mean()
        assert packed.evaluate(pipe)["eval_loss"] == pytest.approx(after.item(), rel=1e-3, abs=1e-5)

    model, weights = build("llama"), torch.arange(7.0)
    weighted = [one | {"weight": weight} for one, weight in zip(examples, weights.tolist(), strict=True)]
    pipe = Pipeline.from_source(weighted, tiny("preference", example_fields=["weight"]), batch_size=2)
    expected = -(weights * functional.logsigmoid(margins(model, examples, start))).mean()
    assert_takes_the_step(trainer(folder, model, pipe, beta=BETA), expected)
    with pytest.raises(ConfigError, match="list weight in example_fields"):
        trainer(folder, model, Pipeline.from_source(weighted, tiny("preference", loss_weights=True), batch_size=2))


def trees(folder):
    model, (pipe, sequences) = build("llama"), tree_pipeline(6, 2)
    assert_takes_the_step(trainer(folder, model, pipe), loss_alone(model, sequences))

    model, reference, examples = build("llama"), build("llama"), []
    reference.lm_head.weight.data *= 0.5
    for count in range(2, 8):
        prompt, answers = list(range(1, count)), {"chosen_": [20, count], "rejected_": [20, 30, 31][: count % 3 + 1]}
        examples.append({f"{side}input_ids": prompt + ids for side, ids in answers.items()})
        examples[-1] |= {f"{side}labels": [-100] * len(prompt) + ids for side, ids in answers.items()}
    sharing = collators.get("preference", length=32, max_pairs=3, share_prefixes=True)
    packed = trainer(
        folder, model, Pipeline.from_source(examples, sharing, batch_size=2), ref_model=reference, beta=BETA
    )
    assert_takes_the_step(
        packed, -functional.logsigmoid(margins(model, examples, log_probs(reference, examples))).mean()
    )


def refusals(folder):
    from transformers import Trainer
    from trl import DPOTrainer, SFTTrainer

    model, pipe = build("llama"), pipeline("llama")
    for bases in ((xla.PackedTrainer, DPOTrainer), (DPOTrainer, xla.PackedTrainer), (xla.PackedTrainer, SFTTrainer)):
        with pytest.raises(ConfigError, match=r"Mixed mixes PackedTrainer with (DPO|SFT)Trainer"):
            type("Mixed", bases, {})
    harmless = type("Logging", (Trainer,), {"log": lambda *_: None})
    own = type("Own", (xla.PackedTrainer, harmless), {"compute_loss": lambda *_, **__: 0})
    assert own(pipe=pipe, model=model, args=trainer(folder, model, pipe).args).pipe is pipe

    endless = pipeline("llama", epochs=None)
    for given, settings, arguments, message in [
        (pipe.shard(0, 2), {}, {}, "found a shard"),
        (endless, {"gradient_accumulation_steps": 1}, {}, "never end"),
        (pipe, {"label_smoothing_factor": 0.1}, {}, "does not serve label_smoothing_factor"),
        (pipe, {}, {"compute_loss_func": print}, "compute_loss_func, which PackedTrainer would not use"),
        (pipe, {}, {"data_collator": print}, "data_collator, which"),
        (pipe, {}, {"train_dataset": [1]}, "train_dataset, which"),
        (pipe, {}, {"ref_model": copy.deepcopy(model)}, "found a ref_model, but no pairs"),
        (pipe, {}, {"eval_pipe": endless}, "validation pipeline has no end"),
        (pipe, {}, {"eval_pipe": pipe, "compute_metrics": print}, "compute_metrics cannot read packed rows"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trainer(folder, model, given, settings, **arguments)
    with pytest.raises(ConfigError, match="BertForMaskedLM attends in both directions"):
        trainer(folder, build("bert"), pipe)
    with pytest.raises(PositionError, match=r"oneshape_position\.json is missing"):
        trainer(folder, model, pipe).train(str(folder))


def unpacked_validation(folder):
    model, examples = build("llama"), data("llama")[1][:1]
    packed = trainer(folder, model, pipeline("llama"), eval_dataset=examples)
    assert packed.evaluate()["eval_loss"] == pytest.approx(loss_alone(model, examples).item(), rel=1e-5)


def epochs(folder):
    """The Trainer's steps are the pipeline's, wherever its epochs end."""
    steps = []
    for epoch_end in ("pad", "continue"):
        model, pipe = build("llama"), pipeline("llama", batch_size=3, epochs=3, packing="none", epoch_end=epoch_end)
        packed = trainer(folder, model, pipe, {"gradient_accumulation_steps": 2})
        steps.append(packed.train().global_step)
        model = build("llama")
        assert_takes_the_step(trainer(folder, model, pipe), loss_alone(model, data("llama")[1]))
    assert steps == [5, 4]


def steered(folder):
    """A callback sets new weights, and a resume brings longer rows. The oracle is a loader that is treated alike."""
    from transformers import TrainerCallback

    class Steering(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 1:
                train_dataloader.set_weights({"a": 5}, step=3)

    def run(length):
        keys = {"collator": {"length": length}, "batch_size": 2, "epochs": 2, "allow_changes": ["length"]}
        return Pipeline.from_config(keys | {"sources": sources, "cache": str(folder / "cache")})

    sources = [{"path": str(folder / f"{name}.jsonl"), "name": name, "weight": 1} for name in "ab"]
    for first, name in ((1, "a"), (30, "b")):
        write_jsonl(folder / f"{name}.jsonl", [{"input_ids": [first + n] * (2 + n % 7)} for n in range(24)])
    seen, model, settings = [], build("llama"), {"gradient_accumulation_steps": 2, "save_strategy": "steps"}
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given["input_ids"].tolist()), with_kwargs=True)
    trainer(folder, model, run(8), settings | {"max_steps": 2}, callbacks=[Steering()]).train()
    trainer(folder, model, run(16), settings).train(True)

    first = run(8).with_weights({"a": 5}, step=3)
    expected = [first[step] for step in range(4)] + list(run(16).resume(first.position(4)))
    assert len(expected) > 8 and seen == [batch["input_ids"].tolist() for batch in expected]


def loader(folder):
    pipe = pipeline("llama", batch_size=2, epochs=3)
    first, second = xla.XlaLoader(pipe), xla.XlaLoader(pipe, "cpu")
    xla.check_hosts_agree(first)
    assert next(iter(first))["labels"].device.type == first.device.type
    second.load_state_dict(first.state_dict())
    assert [batch["labels"].tolist() for batch in second] == [batch["labels"].tolist() for batch in pipe][1:]

    collator, examples = data("llama")
    sampler = xla.DistributedSampler(examples)
    own = xla.XlaLoader(torch.utils.data.DataLoader(examples, 2, sampler=sampler, collate_fn=collator.collate_fn(2)))
    next(iter(own))
    assert own.state_dict()["consumed"] == 2 and sum(int(batch["row_mask"].sum()) for batch in own) == 5
    with pytest.raises(ConfigError, match="torch_xla is not installed"):
        xla.XlaLoader(pipe, "xla")


@pytest.fixture(scope="module")
def laptop():
    hide = "import sys; sys.modules['torch_xla'] = None"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=exec, initargs=(hide,)) as process:
        yield process


def run(check, folder):
    assert sys.modules["torch_xla"] is None
    try:
        check(folder)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure


@pytest.mark.parametrize(
    "check",
    [loader, steered, epochs, media, loss_weights, objectives, experts, pairs, trees, refusals, unpacked_validation],
)
def test_without_torch_xla(check, laptop, tmp_path):
    laptop.submit(run, check, tmp_path).result()
