import json
import os
import re
import socket
import threading

import numpy as np
import pytest
import torch
from test_xla_loader import documents, ids, pipeline, torch_loader, whole
from torch.utils import data
from xla_process import in_forks, in_xla_process

from oneshape import Pipeline, collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError
from oneshape.sharding.loaders.xla_placement import host_rows, widen
from oneshape.sharding.xla import (
    DistributedSampler,
    XlaLoader,
    attention_mask,
    check_hosts_agree,
    model_inputs,
    packed_loss,
)

# The replicas are threads of one process.
STEP_ENDS, BUILDING = threading.Barrier(4, timeout=120), threading.Lock()


def compilations():
    import torch_xla.debug.metrics as metrics

    return metrics.counter_value("UncachedCompile") or 0


class Bigram(torch.nn.Module):
    """The least model that uses the mask. It compiles in a fraction of a transformer's time."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(32, 32, generator=torch.Generator().manual_seed(0)))

    def forward(self, batch):
        return attention_mask(batch["segment_ids"])[:, 0].float() @ self.table[batch["input_ids"].long()]


def train(batches, forward, model, loss_tokens, sync=lambda: None):
    """The rows, the loss and the compilations so far, for each step."""
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        loss = packed_loss(forward(batch), batch, loss_tokens=loss_tokens())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sync()
        steps.append((batch["input_ids"].tolist(), loss.item(), compilations()))
    return tuple(map(list, zip(*steps, strict=True)))


def replica(index, folder):
    import torch_xla

    def sync():
        torch_xla.sync(wait=True)
        STEP_ENDS.wait()

    model, loader = Bigram().to(torch_xla.device()), XlaLoader(pipeline(20, batch_size=8), "xla")
    check_hosts_agree(loader)
    rows, _, compiled = train(loader, model, model, lambda: None, sync)
    with BUILDING:
        with pytest.raises(ConfigError, match="each of the 4 replicas the whole dataset"):
            XlaLoader(data.DataLoader(range(8)))
        with pytest.raises(ConfigError, match="6 rows does not divide among 4"):
            XlaLoader(pipeline(batch_size=6))
    for loader_of_others, message in [
        (XlaLoader(pipeline(seed=int(index == 2))), "seed: 1 on replica 2; 0 on replicas 0, 1, 3"),
        (XlaLoader(pipeline(), rank=0, num_replicas=4), "all 4 replicas would read the same data: each has rank 0"),
    ]:
        try:
            next(iter(loader_of_others))
        except ConfigError as error:
            assert message in str(error)
        else:
            raise AssertionError(message)
    own = [row[0] for batch in ids(XlaLoader(torch_loader(documents(8)))) for row in batch]
    shared = ids(XlaLoader(pipeline(), rank=index // 2, num_replicas=2))
    found = {"rows": rows, "compiled": compiled, "own": own, "shared": shared, "state": loader.state_dict()}
    (folder / f"{index}.json").write_text(json.dumps(found))


@in_xla_process(devices=4)
def test_four_replicas_share_out_each_batch_and_compile_only_in_the_first_step(tmp_path):
    import torch_xla

    # As on a TPU, where the replicas meet in a store beside this port.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ |= {"TPU_PROCESS_ADDRESSES": f"127.0.0.1:{probe.getsockname()[1] - 100}", "CLOUD_TPU_TASK_ID": "0"}
    torch_xla.launch(replica, args=(tmp_path,), start_method="fork")
    replicas = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(4)]
    pipe = pipeline(20, batch_size=8)
    assert not pipe[len(pipe) - 1]["row_mask"][-2:].any(), "one replica's last batch is to be filler alone"
    assert np.concatenate([found["rows"] for found in replicas], axis=1).tolist() == whole(pipe)
    for index, found in enumerate(replicas):
        assert found["compiled"][0] == found["compiled"][-1] > 0
        assert found["state"] == pipe.position(len(pipe))
        assert found["own"] == list(data.DistributedSampler(range(8), 4, index))
        assert found["shared"] == [rows[index // 2 * 2 :][:2] for rows in whole(pipeline())]


@in_xla_process(devices=4)
def test_spmd_trains_a_stock_model_as_the_host_does_and_compiles_once():
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr
    from test_xla_model import tiny

    xr.use_spmd()
    pipe, device = pipeline(batch_size=8), torch_xla.device()
    host, model = tiny("llama", num_hidden_layers=1), tiny("llama", num_hidden_layers=1).to(device)
    for parameter in model.parameters():
        xs.mark_sharding(parameter, xs.get_1d_mesh("data"), (None,) * parameter.ndim)
    loader = XlaLoader(pipe, device)
    check_hosts_agree(loader)
    torch_xla.sync()
    before = compilations()
    losses, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        optimizer.zero_grad()
        loss = packed_loss(model(**model_inputs(batch, model)).logits, batch, loss_tokens=loader.loss_tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    assert compilations() == before + 1
    # Under SPMD, torch_xla cannot run a backward pass once one has run on the host. So this comes second.
    batches = map(to_tensors, pipe)
    _, expected, _ = train(batches, lambda batch: host(**model_inputs(batch, host)).logits, host, lambda: None)
    np.testing.assert_allclose([loss.item() for loss in losses], expected, rtol=1e-4)


def shards(tensor):
    import torch_xla.distributed.spmd as xs

    return [shard.data for shard in xs.XLAShardedTensor(tensor).local_shards]


def piece_columns(shard):
    return slice(None) if shard.indices is Ellipsis else shard.indices[1]


@in_xla_process(devices=4)
def test_spmd_puts_each_row_of_every_key_where_the_mesh_says():
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    pipe, names = pipeline(batch_size=8), ("data", "model")
    line, square = xs.Mesh([2, 0, 3, 1], (4,), names[:1]), xs.Mesh([0, 1, 2, 3], (2, 2), names)
    for mesh, spec, first_rows, shape in [
        (None, None, [0, 2, 4, 6], (2, 8)),
        (line, ("data",), [2, 6, 0, 4], (2, 8)),
        (square, (("model", "data"),), [0, 4, 2, 6], (2, 8)),
        (square, ("data",), [0, 0, 4, 4], (4, 8)),
        (square, ("model", "data"), [0, 4, 0, 4], (4, 4)),
        (xs.Mesh([0, 1, 2, 3], (2, 2, 1)), (0, 1), [0, 0, 4, 4], (4, 4)),
        (xs.Mesh([0, 1, 2, 3], (4, 1), names), None, [0, 2, 4, 6], (2, 8)),
        (square, (None,), [0, 0, 0, 0], (8, 8)),
    ]:
        batches = list(XlaLoader(pipe, mesh=mesh, partition_spec=spec))
        assert ids(batches) == whole(pipe)
        for key, tensor in batches[0].items():
            assert {piece.shape for piece in shards(tensor)} == {shape[: tensor.ndim]}, (spec, key)
        assert batches[-1]["row_mask"].tolist() == pipe[len(pipe) - 1]["row_mask"].tolist()
        for first, piece in zip(first_rows, xs.XLAShardedTensor(batches[0]["input_ids"]).local_shards, strict=True):
            assert piece.data.tolist() == pipe[0]["input_ids"][first : first + shape[0], piece_columns(piece)].tolist()

    own = {"tokens": torch.ones(8, 3), "mask": torch.ones(8, 3, 3), "weight": torch.arange(8), "scale": torch.tensor(2)}
    [batch] = XlaLoader(data.DataLoader([own], None))
    assert [shards(tensor)[1].shape for tensor in batch.values()] == [(2, 3), (2, 3, 3), (2,), ()]
    assert batch["weight"].tolist() == list(range(8))
    assert len(DistributedSampler(range(8))) == 8

    odd = Pipeline.from_source(documents(4), collators.get("causal_lm", length=7), batch_size=4)
    for source, options, message in [
        (pipeline(batch_size=6), {}, "6 rows does not divide among 4"),
        (data.DataLoader(range(12), 6), {}, "6 rows does not divide among 4"),
        (odd, {"mesh": square, "partition_spec": names}, "7 tokens a row"),
        (pipe, {"mesh": square}, "several axes"),
        (pipe, {"partition_spec": ("date",)}, "Did you mean 'data'"),
        (pipe, {"partition_spec": "data"}, "such as"),
        (pipe, {"partition_spec": ("data", "data")}, "twice"),
        (pipe, {"rank": 0, "num_replicas": 2}, "the mesh decides"),
    ]:
        with pytest.raises(ConfigError, match=message):
            XlaLoader(source, **options)


@in_xla_process()
def test_spmd_runs_on_one_device():
    import torch_xla.runtime as xr

    xr.use_spmd()
    check_hosts_agree(pipeline())
    assert ids(XlaLoader(pipeline())) == whole(pipeline())
    assert [batch.tolist() for batch in XlaLoader(data.DataLoader(range(4), 2))] == [[0, 1], [2, 3]]


@in_xla_process(devices=8)
def test_two_hosts_of_four_devices_fill_only_their_rows():
    """torch_xla's CPU runtime has one host, so each half of its devices stands for one."""
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    from oneshape.sharding.loaders.xla_placement import Spmd

    def hosts(order, shape, batch_size=8):
        spmd = Spmd(xs.Mesh(order, shape, ("data", "model")), ("data",))
        held = spmd.device_rows(batch_size, torch_xla.device())
        return [host_rows(held[:4]), host_rows(held[4:])]

    xr.use_spmd()
    assert hosts(range(8), (8, 1)) == hosts(range(8), (4, 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert hosts([7, 0, 6, 1, 5, 2, 4, 3], (8, 1)) == [[1, 3, 5, 7], [6, 4, 2, 0]]
    assert hosts([0, 1, 4, 5, 2, 3, 6, 7], (2, 4)) == [list(range(8))] * 2
    with pytest.raises(ConfigError, match="6 rows does not divide among 8"):
        hosts(range(8), (8, 1), batch_size=6)
    pipe, rows = pipeline(batch_size=8), [6, 7, 2, 3]
    for key, array in widen(pipe.select(rows)[0], rows, pipe.spec).items():
        np.testing.assert_array_equal(array[rows], pipe[0][key][rows])


@in_xla_process(devices=16)
def test_a_stale_host_is_found_where_a_hosts_devices_are_not_neighbours():
    """The CPU runtime has one host. So the hosts take turns, and each fills the rows of its chips in a 4 x 4 slice."""
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    xr.use_spmd()
    chips, send, sent = [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]], xm.send_cpu_data_to_device, {}

    def check(host, pipe):
        def send_with_the_others(rows, *where):
            sent.update(zip(chips[host], rows, strict=True))
            return send(torch.stack([sent.get(chip, rows[0]) for chip in range(16)]), *where)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(xr, "process_index", lambda: host)
            patch.setattr(xr, "addressable_runtime_device_count", lambda: 4)
            patch.setattr(xm, "send_cpu_data_to_device", send_with_the_others)
            check_hosts_agree(pipe)

    for host in range(4):
        check(host, pipeline())
    for stale in range(4):
        others = ", ".join(str(host) for host in range(4) if host != stale)
        with pytest.raises(ConfigError, match=f"seed: 1 on host {stale}; 0 on hosts {others}"):
            check(stale, pipeline(seed=1))
        check(stale, pipeline())


@in_xla_process()
def test_no_count_of_loss_tokens_compiles_again():
    import torch_xla

    device, pipe = torch_xla.device(), pipeline()
    model, counts = Bigram().to(device), iter([5, 1, 0, 0.1, 2, -100, 1e6])
    batches = list(XlaLoader(pipe, device))[:7]
    _, losses, compiled = train(batches, model, model, lambda: next(counts), torch_xla.sync)
    assert compiled == [1] * 7
    assert np.isfinite(losses).all()


def checking_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    odd = rank == 1
    behind = pipeline().resume(pipeline().position(1 if odd else 2))
    other = Pipeline.from_source(documents(30 + odd), collators.get("causal_lm", length=8), batch_size=4)
    messages = []
    for subject in (
        pipeline(),
        pipeline(seed=rank),
        pipeline(batch_size=4 + odd),
        other,
        behind,
        XlaLoader(torch_loader(documents(6 + 6 * odd))),
    ):
        try:
            messages.append(check_hosts_agree(subject))
        except ConfigError as error:
            messages.append(str(error))
    return messages, DistributedSampler(range(6)).rank


@in_xla_process()
def test_every_host_learns_which_hosts_differ(tmp_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = in_forks(checking_rank, [(rank, tmp_path / "store") for rank in range(3)])
    for rank, ((same, seed, size, other, behind, own), sampler_rank) in enumerate(results):
        assert (same, sampler_rank) == (None, rank)
        assert "seed: 0 on rank 0; 1 on rank 1; 2 on rank 2" in seed
        assert "row_mask: bool[5] on rank 1; bool[4] on ranks 0, 2" in size
        assert "source 0 examples: 31 on rank 1; 30 on ranks 0, 2" in other and "row_mask" not in other
        assert "current step: 1 on rank 1; 2 on ranks 0, 2" in behind
        assert re.search(r"steps: \d+ on rank 1; \d+ on ranks 0, 2", own)
