import json
import multiprocessing
import subprocess
import sys
import threading
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from xla_process import call_in_xla_process, in_xla_process

from oneshape import Pipeline, collators
from oneshape.core.errors import ConfigError, DataError, PositionError
from oneshape.sharding.xla import DistributedSampler, MarkFiller, XlaLoader

COLLATOR = collators.get("causal_lm", length=8)
Pair = namedtuple("Pair", ["image", "name"])


def documents(count):
    return [{"input_ids": [index] * (2 + index % 5)} for index in range(count)]


def pipeline(count=30, batch_size=4, **options):
    return Pipeline.from_source(
        documents(count), COLLATOR, batch_size=batch_size, **{"epochs": 2, "epoch_end": "pad"} | options
    )


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def whole(pipe):
    return ids(pipe[step] for step in range(len(pipe)))


def through_json(state):
    return json.loads(json.dumps(state))


def torch_loader(dataset, num_replicas=None, rank=None, **options):
    sampler = DistributedSampler(dataset, num_replicas, rank)
    return data.DataLoader(MarkFiller(dataset), 2, sampler=sampler, collate_fn=COLLATOR.collate_fn(2), **options)


class Breaking(list):
    """A dataset in which one example cannot be read for now."""

    broken = None

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("the disk has gone")
        return super().__getitem__(index)


def test_the_sampler_and_the_helpers_need_no_torch_xla():
    script = """
import sys, torch
from oneshape.sharding.xla import DistributedSampler, attention_mask, packed_loss
assert sorted(DistributedSampler(range(3), num_replicas=1)) == [0, 1, 2]
assert attention_mask(torch.tensor([[1, 2]])).sum() == 2
assert packed_loss(torch.zeros(1, 2, 3), {"labels": torch.tensor([[-100, 1]])}, loss_tokens=1) > 1
assert not {"torch_xla", "transformers"} & set(sys.modules)
sys.modules["torch_xla"] = None  # as if it were not installed
assert len(DistributedSampler(range(3))) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.xla
def test_a_script_that_ends_in_the_middle_of_an_epoch_prints_no_traceback():
    script = """
import oneshape, torch
from oneshape.sharding.xla import XlaLoader
documents, collator = [{"input_ids": [1] * 8}] * 99, oneshape.collators.get("causal_lm", length=8)
pipe = oneshape.Pipeline.from_source(documents, collator, batch_size=1)
own = torch.utils.data.DataLoader(documents, 2, collate_fn=collator.collate_fn(2))
loops = [iter(XlaLoader(source, device)) for source in (pipe, own) for device in ("cpu", "xla")]
print([next(loop)["input_ids"].device.type for loop in loops])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "['cpu', 'xla', 'cpu', 'xla']" in result.stdout and "Traceback" not in result.stderr, result.stderr


@in_xla_process()
def test_batches_arrive_on_the_device_and_jax_stays_unstarted():
    import jax

    pipe = pipeline()
    loader = XlaLoader(pipe, "xla")
    for step, batch in enumerate(loader):
        assert {tensor.device.type for tensor in batch.values()} == {"xla"}
        assert (batch["input_ids"].dtype, batch["labels"].dtype) == (torch.int32, torch.int64)
        np.testing.assert_equal({key: tensor.cpu().numpy() for key, tensor in batch.items()}, pipe[step])
        assert loader.loss_tokens == (pipe[step]["labels"] != -100).sum()
    assert (loader.step, len(loader)) == (len(pipe), len(pipe))
    assert ids(loader) == ids(XlaLoader(pipe, thread_count=3)) == whole(pipe)
    with pytest.raises(RuntimeError, match="forbidden"):
        jax.devices()


@in_xla_process()
def test_every_step_is_ended_the_last_one_too():
    import torch_xla.core.xla_model as xm

    for source in (pipeline(), torch_loader(documents(5))):
        loader, ended = XlaLoader(source), []
        for step, _ in enumerate(loader):
            assert len(ended) == step
            xm.add_step_closure(ended.append, (step,))
        assert ended == list(range(len(loader)))


@in_xla_process()
def test_a_position_counts_consumed_batches_and_resumes_on_other_ranks():
    pipe = pipeline()
    expected, loader = whole(pipe), XlaLoader(pipe, rank=1, num_replicas=2, prefetch=50)
    states = [loader.state_dict()] + [loader.state_dict() for _ in loader]
    for cut, state in enumerate(states):
        assert state == pipe.position(cut)
        count = (1, 4)[cut % 2]
        ranks = [XlaLoader(pipeline(), rank=rank, num_replicas=count) for rank in range(count)]
        for rank in ranks:
            rank.load_state_dict(through_json(state))
        assert [np.concatenate(parts).tolist() for parts in zip(*map(ids, ranks), strict=True)] == expected[cut:]
    assert ids(XlaLoader(pipe, rank=1, num_replicas=2)) == [rows[2:] for rows in expected]
    with pytest.raises(PositionError, match="seed"):
        XlaLoader(pipeline(seed=1)).load_state_dict(states[2])


@pytest.mark.xla
def test_a_position_moves_between_the_frameworks():
    import jax
    from jax.sharding import PartitionSpec

    from oneshape.sharding.jax import JaxLoader

    expected, mesh = whole(pipeline()), jax.make_mesh((4,), ("data",))
    first, last = (JaxLoader(pipeline(), mesh, PartitionSpec("data")) for _ in range(2))
    head = ids(islice(first, 2))
    middle, state = call_in_xla_process(continue_on_xla, state=through_json(first.state_dict()))
    last.load_state_dict(state)
    assert head + middle + ids(last) == expected


def continue_on_xla(state):
    loader = XlaLoader(pipeline())
    loader.load_state_dict(state)
    return ids(islice(loader, 3)), through_json(loader.state_dict())


@in_xla_process()
def test_an_error_in_the_data_reaches_the_loop_at_its_step():
    examples = Breaking(documents(10))
    pipe = Pipeline.from_source(examples, COLLATOR, batch_size=2, packing="none", shuffle=False)
    sampler = DistributedSampler(examples, shuffle=False)
    sources = [
        data.DataLoader(examples, 2, sampler=sampler, collate_fn=COLLATOR.collate_fn(2), num_workers=workers)
        for workers in (0, 2)
    ]
    expected, threads = whole(pipe), set(threading.enumerate())
    for source in [pipe, *sources]:
        examples.broken, seen, loader = 5, [], XlaLoader(source)
        with pytest.raises(OSError, match="the disk has gone") as caught:
            for batch in loader:
                seen += ids([batch])
        assert seen == expected[:2]
        assert caught.value and not multiprocessing.active_children()
        assert source is sources[1] or set(threading.enumerate()) == threads
        examples.broken = None
        assert ids(loader) == expected[2:]


@in_xla_process()
def test_leaving_early_leaves_nothing_running_and_loses_no_batch():
    threads = set(threading.enumerate())
    for make in (lambda: pipeline(200), lambda: torch_loader(documents(60))):
        expected, loader = ids(XlaLoader(make())), XlaLoader(make())
        for _ in loader:
            assert set(threading.enumerate()) > threads
            break
        assert set(threading.enumerate()) == threads
        with loader:
            held = iter(loader)
            assert ids([next(held)]) == expected[1:2]
        assert set(threading.enumerate()) == threads
        assert ids(loader) == expected[2:]
    for _ in XlaLoader(torch_loader(documents(60), num_workers=2)):
        assert len(multiprocessing.active_children()) == 2
        break
    assert not multiprocessing.active_children()


@in_xla_process()
def test_a_data_loader_resumes_at_every_step_of_two_epochs():
    def run(loader, set_epoch):
        for epoch in range(loader.epoch, 2):
            if set_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                yield ids([batch]), through_json(loader.state_dict())

    def fresh(state=None, **options):
        loader = XlaLoader(torch_loader(documents(13), 2, 1, **options))
        if state:
            loader.load_state_dict(state)
        return loader

    unbroken = list(run(fresh(), set_epoch=False))
    for epoch in range(2):
        oracle = data.DistributedSampler(range(13), 2, 1)
        oracle.set_epoch(epoch)
        firsts = [row[0] for [rows], _ in unbroken[4 * epoch : 4 * epoch + 4] for row in rows]
        assert firsts[:6] == list(oracle)[:6]
    for cut, (_, state) in enumerate(unbroken, 1):
        assert list(run(fresh(state), set_epoch=cut % 2)) == unbroken[cut:]
    in_workers = fresh(unbroken[0][1], num_workers=2, persistent_workers=True)
    assert list(run(in_workers, set_epoch=True)) == unbroken[1:]
    # The repeat that evens out the ranks is still known for one in a worker.
    assert unbroken[3][0] == [[[0] * 8] * 2]


@in_xla_process()
def test_a_data_loader_keeps_its_structure_and_its_first_shape():
    def batch(length=3, dtype=np.int32, **more):
        return {"text": np.ones((2, length), dtype), "pairs": [Pair(torch.zeros(2, 1), ["a", "b"])], **more}

    def load(*batches):
        return list(XlaLoader(data.DataLoader(batches, None, collate_fn=lambda batch: batch)))

    _, second = load(batch(), batch(note="any"))
    assert second["text"].device.type == second["pairs"][0].image.device.type == "xla"
    assert (second["pairs"][0].name, second["note"]) == (["a", "b"], "any")
    for other, message in [
        (batch(4), r"batch 1 of this pass: 'text' is int32\[2, 4\], but was int32\[2, 3\]"),
        (batch(dtype=np.int64), r"'text' is int64\[2, 3\]"),
        (batch(pairs=[]), r"'pairs.0.0' is missing, but was float32\[2, 1\]"),
        (batch(extra=torch.tensor(1)), r"'extra' is int64\[\], but was missing"),
    ]:
        with pytest.raises(DataError, match=message):
            load(batch(), other)
    with pytest.raises(DataError, match=r"batch 2 of this pass: 'the batch' is int64\[1\], but was int64\[2\]"):
        list(XlaLoader(data.DataLoader(range(5), 2)))
    with pytest.raises(DataError, match="holds no tensor"):
        load(["only", "words"])


@in_xla_process()
def test_bad_arguments_are_refused_before_the_first_step():
    for source, options, message in [
        (pipeline(batch_size=6), {"rank": 0, "num_replicas": 4}, "6 rows does not divide among 4 replicas.*such as 8"),
        (pipeline(), {"rank": 1}, "rank: found 1, expected 0 to 0"),
        (pipeline(), {"partition_spec": ("data",)}, "use_spmd"),
        (pipeline(), {"prefetch": 0}, "prefetch"),
        (documents(3), {}, "found a list, expected a Pipeline or a torch DataLoader"),
        (torch_loader(documents(3)), {"worker_count": 2}, "num_workers"),
    ]:
        with pytest.raises(ConfigError, match=message):
            XlaLoader(source, **options)
    with pytest.raises(ConfigError, match="RandomSampler has no exact state"):
        XlaLoader(data.DataLoader(range(4), shuffle=True)).state_dict()
    with pytest.raises(ConfigError, match="in_order=False has no exact state"):
        XlaLoader(torch_loader(documents(3), in_order=False)).state_dict()
