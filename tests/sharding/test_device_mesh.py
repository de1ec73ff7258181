"""Plain torch on gloo ranks, with a DeviceMesh. The oracle is one process that has the whole batches."""

import copy
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from rows import write_jsonl
from torch.nn import functional
from xla_process import in_forks

from oneshape import ConfigError, Pipeline
from oneshape.collators.base import to_tensors
from oneshape.sharding.xla import XlaLoader, packed_forward, packed_loss

STEPS, SAVED = 6, 4


def pipeline(folder, **collator):
    """Its second source comes in later, so a position has more entries then than at the start."""
    sources = [{"path": str(folder / f"{name}.jsonl"), "name": name, "weight": int(name == "a")} for name in "ab"]
    keys = {"collator": {"length": 16, **collator}, "batch_size": 4, "epochs": None, "cache": str(folder / "cache")}
    return Pipeline.from_config(keys | {"sources": sources})


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def join(folder, rank, ranks, names):
    from torch.distributed.device_mesh import DeviceMesh

    ranks, os.environ["GLOO_SOCKET_IFNAME"] = torch.tensor(ranks), "lo"
    store = f"file://{folder}/{'-'.join(names)}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks.numel())
    return DeviceMesh("cpu", ranks, mesh_dim_names=names)


def training_rank(folder, rank, ranks, names):
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch.distributed import checkpoint

    mesh, model, losses = join(folder, rank, ranks, names), llama(), []
    loader = XlaLoader(pipeline(folder), mesh=mesh, partition_spec=("data",))
    assert isinstance(loader, checkpoint.stateful.Stateful)
    state, counter = {"model": model, "data": loader}, CompileCounterWithBackend("aot_eager")
    loss_of = torch.compile(lambda b: packed_loss(packed_forward(model, b).logits, b), backend=counter, fullgraph=True)
    if (folder / "saved").exists():
        checkpoint.load(state, checkpoint_id=folder / "saved")
    else:
        loader.set_weights({"b": 1}, step=2)
    for batch in loader:
        (loss := loss_of(batch)).backward()
        for each in (loss := loss.detach(), *(parameter.grad for parameter in model.parameters())):
            torch.distributed.all_reduce(each)
            each /= mesh.size()
        losses.append(loss.item())
        descend(model)
        if loader.step == SAVED:
            checkpoint.save(state, checkpoint_id=folder / "saved")
        if loader.step in (SAVED, STEPS):
            return losses, counter.frame_count, batch["input_ids"].tolist()


def descend(model):
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()


def resumed(folder):
    pipe, model, expected = pipeline(folder).with_weights({"b": 1}, step=2), llama(), []
    four = in_forks(training_rank, [(folder, rank, [[2, 0], [1, 3]], ("data", "model")) for rank in range(4)])
    two = in_forks(training_rank, [(folder, rank, [1, 0], ("data",)) for rank in range(2)])
    for step in range(STEPS):
        alone = [torch.tensor([each["input_ids"].tolist()]) for row in pipe.examples(step) for each in row]
        loss = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone) / pipe.loss_tokens(step)
        loss.backward()
        descend(model)
        expected.append(loss.item())
    assert four[0][0] + two[0][0] == pytest.approx(expected, rel=1e-5)
    assert [each[1] for each in four + two] == [1] * 6
    halves = pipe[SAVED - 1]["input_ids"].reshape(2, 2, -1).tolist()
    assert [each[2] for each in four] == [halves[0], halves[1], halves[0], halves[1]]


def dtensor_rank(folder, rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Replicate

    mesh = join(folder, rank, [[0, 1], [2, 3]], ("data", "context"))
    pipe, options = pipeline(folder, layout="maxtext"), {"mesh": mesh, "partition_spec": ("data", "context")}
    with pytest.raises(ConfigError, match="layout: maxtext"):
        XlaLoader(pipeline(folder), **options)
    loader = XlaLoader(pipe, dtensor=True, zigzag=True, balance=True, **options)
    batch = next(iter(loader))
    whole = {key: array[loader.row_order] for key, array in to_tensors(pipe[0]).items()}
    assert torch.equal(batch["inputs"].full_tensor(), whole["inputs"].gather(1, batch["places"].full_tensor().long()))

    table = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = whole["targets"].masked_fill(whole["targets_segmentation"] == 0, -100).long()
    expected = functional.cross_entropy(table[whole["inputs"]].flatten(0, 1), labels.flatten())
    spread = DTensor.from_local(table.detach(), mesh, [Replicate()] * 2).requires_grad_()
    (loss := packed_loss(functional.embedding(batch["inputs"], spread), batch)).backward()
    torch.testing.assert_close((loss, spread.grad.full_tensor()), (expected, *torch.autograd.grad(expected, table)))
    pieces = next(iter(XlaLoader(pipe, zigzag=True, **options)))
    torch.distributed.all_reduce(total := packed_loss(table.detach()[pieces["inputs"]], pieces))
    torch.testing.assert_close(total / 4, expected)

    model, pipe = copy.deepcopy(alone := llama()), pipeline(folder)
    fully_shard(model, mesh=mesh)
    batch = next(iter(XlaLoader(pipe, mesh=mesh, partition_spec=(("data", "context"),), dtensor=True)))
    packed_loss(packed_forward(model, batch).logits, batch).backward()
    whole = to_tensors(pipe[0])
    packed_loss(packed_forward(alone, whole).logits, whole, loss_tokens=pipe.loss_tokens(0)).backward()
    torch.testing.assert_close(model.lm_head.weight.grad.full_tensor(), alone.lm_head.weight.grad)


def dtensors(folder):
    pipeline(folder), pipeline(folder, layout="maxtext"), llama()
    in_forks(dtensor_rank, [(folder, rank) for rank in range(4)])


@pytest.fixture(scope="module")
def plain_torch():
    start = "import os, sys; sys.modules['torch_xla'] = None; os.environ['OMP_NUM_THREADS'] = '1'"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=exec, initargs=(start,)) as process:
        yield process


def in_a_fork(check, folder):
    """A process that has run a backward pass cannot be forked."""
    assert sys.modules["torch_xla"] is None
    llama()
    in_forks(check, [(folder,)])


@pytest.mark.parametrize("check", [resumed, dtensors])
def test_on_a_device_mesh(check, plain_torch, tmp_path):
    for first, name in ((1, "a"), (30, "b")):
        write_jsonl(
            tmp_path / f"{name}.jsonl", [{"input_ids": [*range(first + n, first + n + 2 + n % 7)]} for n in range(24)]
        )
    plain_torch.submit(in_a_fork, check, tmp_path).result(timeout=300)
