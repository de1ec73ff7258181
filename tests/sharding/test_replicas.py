"""Two gloo ranks under DDP: the loss that they average, and the check that their loaders make."""

import os
import subprocess
import sys

import pytest
import torch
from test_xla_loader import COLLATOR, documents, pipeline, torch_loader
from torch.nn import functional
from torch.utils import data
from xla_process import in_forks, in_xla_process

from oneshape import Pipeline, collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError
from oneshape.sharding.loaders import agreement
from oneshape.sharding.xla import XlaLoader, packed_loss


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def bigram():
    torch.manual_seed(0)
    return torch.nn.Embedding(32, 32)


def assert_trains_as_one_replica(source, wholes, parts=1, shift=1):
    alone, model = bigram(), torch.nn.parallel.DistributedDataParallel(bigram())
    for batch, whole in zip(XlaLoader(source, "cpu"), map(to_tensors, wholes), strict=True):
        for part in range(parts):
            rows = {key: array[part::parts] for key, array in batch.items()}
            (packed_loss(model(rows["input_ids"]), rows) / parts).backward()
        logits, labels = alone(whole["input_ids"]).roll(shift, 1), whole["labels"]
        functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)


def refusal(loader):
    try:
        list(loader)
    except ConfigError as error:
        return str(error)
    return ""


def rank_of_two(rank, store):
    early, examples = XlaLoader(pipeline(), "cpu"), documents(7)
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    pipe = pipeline(11)
    assert_trains_as_one_replica(pipe, pipe, parts=2)
    if rank == 0:
        # Neither a loader nor a loss waits for ever for a rank that does not evaluate.
        agreement.WAIT_SECONDS = 0.1
        for options in ({}, {"num_replicas": 1}):
            for batch in XlaLoader(pipeline(5), "cpu", **options):
                packed_loss(bigram()(batch["input_ids"]), batch)
        with torch.no_grad():
            for batch in XlaLoader(torch_loader(examples), "cpu"):
                packed_loss(bigram()(batch["input_ids"]), batch)
        agreement.WAIT_SECONDS = 30
    torch.distributed.barrier()

    # No plan has these counts.
    assert_trains_as_one_replica(
        torch_loader(examples),
        (
            COLLATOR.batch_fn(4)([examples[index] for index in indices])
            for indices in torch.tensor(list(data.DistributedSampler(examples, 1, 0))).split(4)
        ),
    )
    masking = collators.get("masked_lm", length=8, rate=0.5, mask_id=31, vocab_size=32, special_ids=[])
    masked = Pipeline.from_source(documents(11), masking, batch_size=4)
    assert_trains_as_one_replica(masked, masked, shift=0)
    by_hand = to_tensors(pipe.shard(rank, 2)[0])
    with pytest.raises(ConfigError, match="how many the other replicas have"):
        packed_loss(bigram()(by_hand["input_ids"]), by_hand)

    stale = Pipeline.from_source([*examples, {"input_ids": [rank, 9]}], COLLATOR, batch_size=4)
    assert "source 0 " in refusal(XlaLoader(stale, "cpu"))
    restored = XlaLoader(pipe, "cpu")
    assert not refusal(restored)
    restored.load_state_dict(pipe.position(rank * len(pipe)))
    assert f"current step: 0 on rank 0; {len(pipe)} on rank 1" in refusal(restored)
    assert "each has rank 1" in refusal(XlaLoader(pipe, "cpu", rank=1, num_replicas=2))
    assert "each has rank 0" in refusal(XlaLoader(torch_loader(examples, 2, 0), "cpu"))
    assert "each has the first batch" in refusal(XlaLoader(data.DataLoader(Stream(), 2), "cpu"))
    assert "made for 1 replica(s), but the job has 2" in refusal(early)
    with pytest.raises(ConfigError, match="sharded again"):
        XlaLoader(pipe.shard(rank, 2), "cpu")


@in_xla_process()
def test_two_ranks_train_on_the_global_loss_and_compare_their_data(tmp_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    in_forks(rank_of_two, [(rank, tmp_path / "store") for rank in range(2)])


def test_loaders_that_are_given_their_ranks_need_no_job():
    def loss(**ranks):
        batch = next(iter(XlaLoader(pipeline(), "cpu", **ranks)))
        return packed_loss(bigram()(batch["input_ids"]), batch)

    torch.testing.assert_close(sum(loss(rank=rank, num_replicas=4) for rank in range(4)) / 4, loss())


@pytest.mark.xla
@pytest.mark.parametrize(
    ("imports", "given", "expected"),
    [("oneshape, jax", "", "false"), ("jax, oneshape", "", "false"), ("oneshape", "true", "true")],
)
def test_no_order_of_imports_turns_on_the_launch_barrier(imports, given, expected):
    flag = "--xla_tpu_use_enhanced_launch_barrier="
    # jax then sets its variables as on a TPU host, and asks no server.
    host = {"JAX_FORCE_TPU_INIT": "1", "TPU_SKIP_MDS_QUERY": "1", "LIBTPU_INIT_ARGS": given and flag + given}
    script = f"import os, {imports}; print(os.environ['LIBTPU_INIT_ARGS'])"
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | host, text=True)
    assert found.split() == [flag + expected]
