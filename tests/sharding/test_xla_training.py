import importlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml
from test_xla_loader import pipeline
from xla_process import call_in_xla_process, in_forks, in_xla_process

from oneshape.core.errors import PositionError

ROOT = Path(__file__).parents[2]


def example(name):
    sys.path.insert(0, str(ROOT / "examples"))
    return importlib.import_module(name)


def trainer(folder, pipe=None, dropout=0.0, model=None, **options):
    from test_xla_model import tiny
    from transformers import TrainingArguments

    from oneshape.sharding.xla import PackedTrainer

    # Plain SGD without clipping, since anything that rescales the gradients would hide a wrong denominator.
    plain = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    defaults = {"num_train_epochs": 1, "gradient_accumulation_steps": 3, "save_steps": 1, "disable_tqdm": True}
    args = TrainingArguments(folder, **plain, **defaults | options)
    return PackedTrainer(
        pipe=pipeline() if pipe is None else pipe,
        eval_pipe=pipeline(13, epochs=1),
        model=model or tiny("llama", num_hidden_layers=1, attention_dropout=dropout),
        args=args,
    )


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return [parameter.detach().cpu().numpy() for parameter in trainer.model.parameters()], trainer.evaluate()[
        "eval_loss"
    ]


def trained_unpacked():
    """The weights after the same steps, and the validation loss, from transformers' loss on each document alone."""
    from test_xla_model import tiny

    pipe, model = pipeline(), tiny("llama", num_hidden_layers=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert len(pipe) % 3, "the last optimiser step is to be a short one"

    def loss(pipe, steps):
        rows = [row for step in steps for row in pipe.examples(step)]
        documents = [torch.tensor([list(example["input_ids"])]).long() for row in rows for example in row]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents)
        return total / sum(ids.numel() - 1 for ids in documents)

    for first in range(0, len(pipe), 3):
        loss(pipe, range(first, min(first + 3, len(pipe)))).backward()
        optimizer.step()
        optimizer.zero_grad()
    validation = pipeline(13, epochs=1)
    return [parameter.detach().numpy() for parameter in model.parameters()], loss(
        validation, range(len(validation))
    ).item()


def trainer_rank(rank, world_size, folder, checkpoint, fsdp=False):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    os.environ |= {"LOCAL_WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    store = f"file://{folder}.store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    if fsdp:
        from transformers import AutoModelForCausalLM
        from transformers.distributed import DistributedConfig

        model = AutoModelForCausalLM.from_pretrained(fsdp, distributed_config=DistributedConfig(fsdp_size=world_size))
        mine = trainer(folder, model=model, use_cpu=True, ddp_backend="gloo", save_strategy="no")
        mine.train()
        weights = [each.full_tensor().detach().numpy() for each in model.parameters()]
        return weights, mine.evaluate()["eval_loss"]
    mine = trainer(folder, use_cpu=True, ddp_backend="gloo")
    assert mine.args.world_size == world_size
    assert next(iter(mine.get_train_dataloader()))["input_ids"].shape == (4 // world_size, 8)
    return trained(mine, checkpoint)


# accelerate reads USE_TORCH_XLA once, when it is imported.
@in_xla_process(fresh=True)
def test_the_trainer_on_two_ranks_equals_unpacked_training_and_resumes_on_four(tmp_path):
    # XLA's CPU backend has no working collective between replicas, and gloo has.
    os.environ["USE_TORCH_XLA"] = "0"
    example("trainer")  # The ranks then share its imports.
    checkpoint = str(tmp_path / "two" / "checkpoint-1")
    two = in_forks(trainer_rank, [(rank, 2, tmp_path / "two", None) for rank in range(2)])
    four = in_forks(trainer_rank, [(rank, 4, tmp_path / "four", checkpoint) for rank in range(4)])
    importlib.import_module("test_xla_model").tiny("llama", num_hidden_layers=1).save_pretrained(
        start := tmp_path / "start"
    )
    sharded = in_forks(trainer_rank, [(rank, 2, tmp_path / "fsdp", None, start) for rank in range(2)])
    expected = trained_unpacked()
    for weights in two + four + sharded:
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-5)

    with pytest.raises(PositionError, match="seed"):
        trainer(tmp_path, pipeline(seed=1), use_cpu=True).train(checkpoint)
    with pytest.raises(ValueError, match=r"trained with .*'batch_size': 4"):
        trainer(tmp_path / "two", pipeline(batch_size=2), use_cpu=True).train(True)
    for options in ({"num_train_epochs": 3}, {"max_steps": 99}):
        with pytest.raises(ValueError, match="would repeat"):
            trainer(tmp_path, use_cpu=True, **options)


@in_xla_process()
def test_the_trainer_on_xla_equals_unpacked_training_across_a_resume(tmp_path):
    first = trainer(tmp_path, max_steps=1)
    assert first.args.device.type == "xla"
    first.train()
    torch.testing.assert_close(trained(trainer(tmp_path), True), trained_unpacked(), rtol=1e-5, atol=1e-5)

    whole = trained(trainer(tmp_path / "dropout", dropout=0.5))
    resumed = trained(trainer(tmp_path / "resumed", dropout=0.5), str(tmp_path / "dropout" / "checkpoint-1"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def with_fsdp(folder, checkpoint):
    import torch_xla
    import torch_xla.runtime as xr

    xr.use_spmd()
    config = {"xla": True, "xla_fsdp_v2": True, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
    mine = trainer(folder, fsdp=True, fsdp_config=config)
    found = trained(mine, checkpoint)
    sharding = torch_xla._XLAC._get_xla_sharding_spec(mine.model.lm_head.weight)
    assert f"devices=[{xr.global_runtime_device_count()}," in sharding
    return found


@pytest.mark.xla
def test_the_trainer_with_fsdp_on_four_devices_equals_unpacked_training_and_resumes_on_two(tmp_path):
    four = call_in_xla_process(with_fsdp, 4, folder=tmp_path / "four", checkpoint=None)
    two = call_in_xla_process(with_fsdp, 2, folder=tmp_path / "two", checkpoint=str(tmp_path / "four" / "checkpoint-1"))
    torch.testing.assert_close([four, two], [call_in_xla_process(trained_unpacked)] * 2, rtol=1e-5, atol=1e-5)


def compilations(folder, packed):
    import torch_xla.debug.metrics as metrics
    from test_xla_model import tiny
    from transformers import Trainer, TrainingArguments

    from oneshape.sharding.xla import PackedTrainer

    steps = {"max_steps": 6, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    args = TrainingArguments(folder, per_device_train_batch_size=4, optim="adamw_torch", disable_tqdm=True, **steps)
    given = {"model": tiny("llama", num_hidden_layers=1), "args": args}
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1, 20, (48, 8))]
    if packed:
        PackedTrainer(pipe=pipeline(epochs=9), eval_pipe=pipeline(epochs=1), **given).train()
    else:
        Trainer(train_dataset=rows, eval_dataset=rows, **given).train()
    return metrics.metric_data("CompileTime")[0]


@pytest.mark.xla
def test_the_trainer_compiles_no_more_than_the_stock_one_does_on_one_shape(tmp_path):
    stock, packed = (call_in_xla_process(compilations, folder=tmp_path, packed=each) for each in (False, True))
    print(f"compilations: stock {stock}, packed {packed}")
    assert 0 < packed <= stock


@in_xla_process()
def test_the_example_learns_and_compiles_once(tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "torch_xla.yaml").read_text())
    assert (ROOT / "configs" / config["sources"][0]["path"]).is_file()
    lines = (json.dumps({"text": "the cat sat on the mat. " * (1 + index % 4)}) for index in range(43))
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    small = {"tokenizer": "bytes", "collator": {"name": "causal_lm", "length": 64}, "cache": str(tmp_path / "cache")}
    overrides = small | {"sources": [{"path": str(tmp_path / "text.jsonl")}]}
    with open(tmp_path / "output", "w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    example("train_torch_xla").train(0, ROOT / "configs" / "torch_xla.yaml", overrides)
    sys.stdout.flush()
    output = (tmp_path / "output").read_text()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 0.3, output
    assert re.search(r"step (\d+)/\1 .*\ncompilations: 1\n$", output), output


@in_xla_process()
def test_the_smolvlm_example_trains_the_vision_tower_from_files_and_compiles_once(tmp_path):
    from stock_models import DECODER, TOWER, build
    from transformers import AutoModelForImageTextToText, AutoProcessor

    os.chdir(tmp_path)
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    text = DECODER | {"model_type": "llama", "vocab_size": len(processor.tokenizer), "hidden_size": 8}
    sizes = {"text_config": text, "vision_config": TOWER | {"image_size": 512, "patch_size": 64}, "scale_factor": 1}
    before = build("idefics3", image_token_id=processor.image_token_id, **sizes)
    for part in (before, processor):
        part.save_pretrained("tiny")
    with open("output", "w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    example("train_smolvlm").train(0, str(ROOT / "configs" / "data" / "image_chats.jsonl"), "tuned", "tiny", 2)
    sys.stdout.flush()
    assert re.search(r"step 4/4 .*\ncompilations: 1\n$", output := Path("output").read_text()), output
    towers = [model.model.vision_model for model in (before, AutoModelForImageTextToText.from_pretrained("tuned"))]
    assert not torch.allclose(*(tower.embeddings.patch_embedding.weight for tower in towers), atol=1e-5, rtol=0)


@in_xla_process()
def test_a_model_from_a_plain_from_pretrained_trains(tmp_path):
    from test_xla_model import tiny
    from transformers import AutoModelForCausalLM, TrainingArguments

    from oneshape.sharding.xla import PackedTrainer, packed_forward

    saved = tiny("llama", num_hidden_layers=1, tie_word_embeddings=True)
    saved.save_pretrained(tmp_path / "saved")
    args = TrainingArguments(tmp_path, max_steps=1, optim="sgd", learning_rate=1.0, disable_tqdm=True)
    packed = PackedTrainer(pipe=pipeline(), model=AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), args=args)
    assert args.device.type == "xla" and packed.train().training_loss > 0
    assert packed.model.lm_head.weight is packed.model.get_input_embeddings().weight
    assert not torch.allclose(packed.model.lm_head.weight.cpu(), saved.lm_head.weight)
    with pytest.raises(ValueError, match="has made them two"):
        packed_forward(saved.to(args.device).train(), next(iter(packed.get_train_dataloader())))
