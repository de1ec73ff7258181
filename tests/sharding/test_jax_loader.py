"""JaxLoader on eight devices of one process."""

import json
import multiprocessing
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from itertools import islice

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_support import documents, pipeline, plain, steps, watched

import oneshape
from oneshape.collators import ArraySpec, Collator
from oneshape.core.errors import ConfigError, DataError, PositionError
from oneshape.sharding.jax import JaxLoader, check_hosts_agree, count_loss_tokens, packed_loss
from oneshape.testing import Compilations

AXES = ("data", "fsdp", "context")


def mesh_of(*shape, axis_type=AxisType.Auto):
    """A mesh whose devices are in no useful order."""
    devices = np.array(jax.devices())[[5, 0, 3, 6, 1, 7, 2, 4]][: np.prod(shape)]
    return Mesh(devices.reshape(shape), AXES[: len(shape)], axis_types=(axis_type,) * len(shape))


def load(pipe, devices=2, **options):
    return JaxLoader(pipe, mesh_of(devices), P("data"), **options)


def full_rows(count):
    return [{"input_ids": [number] * 8} for number in range(count)]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture(scope="module")
def pipe():
    """Two epochs of four steps, each of which ends in filler."""
    pipe = pipeline(documents(52), epoch_end="pad", epochs=2)
    assert len(pipe) == 8
    assert not pipe[3]["row_mask"].all()
    return pipe


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("partition_spec", "microbatches"),
    [
        (P(), None),
        (P("data"), None),
        (P(("context", "data", "fsdp")), None),
        (P(None, "context"), 1),
        (P(("fsdp", "data"), "context"), 2),
        (P("fsdp", ("context", "data")), 4),
    ],
)
def test_every_mesh_gives_the_global_batches(pipe, axis_type, partition_spec, microbatches):
    loader = JaxLoader(pipe, mesh_of(2, 2, 2, axis_type=axis_type), partition_spec, microbatches=microbatches)
    leading = (8,) if microbatches is None else (microbatches, 8 // microbatches)
    with Compilations() as compilations:
        batches = list(loader)
    assert compilations.count == 0
    assert len(batches) == len(loader) == len(pipe)
    for step, batch in enumerate(batches):
        assert batch.keys() == pipe.spec.keys()
        for key, expected in pipe[step].items():
            expected = expected.reshape(*leading, *expected.shape[1:])
            entries = [None] * (len(leading) - 1) + list(partition_spec)
            sharding = NamedSharding(mesh_of(2, 2, 2, axis_type=axis_type), P(*entries[: expected.ndim]))
            assert batch[key].sharding.is_equivalent_to(sharding, expected.ndim)
            assert (batch[key].shape, batch[key].dtype) == (loader.spec[key].shape, loader.spec[key].dtype)
            for shard in batch[key].addressable_shards:
                assert np.array_equal(shard.data, expected[shard.index])


@dataclass(frozen=True)
class Mixed(Collator):
    """Arrays of every rank, one of which has its tokens on its last axis."""

    @property
    def row_spec(self):
        return {
            "weight": ArraySpec((), np.float64),
            "id": ArraySpec((), np.int64),
            "mask": ArraySpec((8, 8), bool),
            "positions": ArraySpec((3, 8), np.int32, sequence_axis=1),
        }

    @property
    def budget(self):
        return {"segments": 1}

    def convert(self, example):
        return example

    def size(self, example):
        return {"segments": 1}

    def write(self, row, examples):
        row["id"][...] = examples[0]["id"]


def test_arrays_of_every_rank_are_split_and_only_a_sequence_axis_by_context():
    pipe = oneshape.Pipeline.from_source([{"id": 7}], Mixed(), batch_size=4)
    loader = JaxLoader(pipe, mesh_of(2, 1, 4), P("data", "context"))
    (batch,) = loader
    shapes = {key: array.addressable_shards[0].data.shape for key, array in batch.items()}
    assert shapes == {"weight": (2,), "id": (2,), "mask": (2, 8, 8), "positions": (2, 3, 2), "row_mask": (2,)}
    assert all(batch[key].dtype == loader.spec[key].dtype for key in batch)


def test_an_integer_that_jax_would_wrap_round_is_refused():
    with pytest.raises(DataError, match="'id' holds 4294967296, which does not fit int32"):
        list(load(oneshape.Pipeline.from_source([{"id": 2**32}], Mixed(), batch_size=4)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_step_compiles_once_ahead_of_time_and_accumulates_over_microbatches(pipe, axis_type):
    mesh = mesh_of(2, 2, 2, axis_type=axis_type)
    loader = JaxLoader(pipe, mesh, P(("data", "fsdp"), "context"), microbatches=2)

    def loss_of(batch, loss_tokens=None):
        return packed_loss(jax.numpy.sin(batch["input_ids"][..., None] * np.arange(53)), batch, loss_tokens=loss_tokens)

    @jax.jit
    def step(batch, loss_tokens):
        return jax.lax.map(lambda part: loss_of(part, loss_tokens), batch).sum(), count_loss_tokens(batch)

    with jax.set_mesh(mesh), Compilations() as compilations:
        compiled = step.lower(loader.spec, 0).compile()
        results = [(*jax.device_get(compiled(batch, loader.loss_tokens)), loader.loss_tokens) for batch in loader]
    assert compilations.count == 1
    whole = jax.jit(loss_of)
    for index, (loss, counted, planned) in enumerate(results):
        assert loss == pytest.approx(float(whole(pipe[index])), rel=1e-5)
        assert counted == planned


def test_the_last_batch_has_the_shape_of_the_others():
    step = jax.jit(lambda batch: batch["row_mask"].sum())
    with Compilations() as compilations:
        valid = [int(step(batch)) for batch in load(pipeline(full_rows(10), batch_size=4))]
    assert valid == [4, 4, 2]
    assert compilations.count == 1


def test_devices_that_would_run_dry_take_the_same_steps():
    examples = [{"input_ids": [1] * size} for size in (4, 4, 4, 4, 1, 1, 1, 1)]
    batches = list(load(pipeline(examples, length=4, batch_size=2)))
    assert [batch["row_mask"].tolist() for batch in batches] == [[True, True], [True, True], [True, False]]


def test_evaluation_sees_each_example_once_every_time():
    loader = load(pipeline([{"input_ids": [score]} for score in (1, 0, 0, 0, 0)], batch_size=2, packing="none"))
    for _ in range(2):
        batches = plain(loader)
        scores = [ids[0] for b in batches for ids, real in zip(b["input_ids"], b["row_mask"], strict=True) if real]
        assert len(batches) == 3
        assert np.mean(scores) == 1 / 5


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"prefetch": 1, "thread_count": 3}, {"prefetch": 20}])
def test_a_loop_continues_after_a_break(pipe, options):
    loader = load(pipe, **options)
    assert plain([*islice(loader, 3), *islice(loader, 1), *loader]) == steps(pipe)
    assert loader.step == 8


def test_a_position_resumes_in_a_new_loader_on_another_mesh_at_every_step(pipe):
    loader = load(pipe)
    states = [loader.state_dict()] + [loader.state_dict() for _ in loader]
    expected = steps(pipe)
    for step, state in enumerate(states):
        resumed = load(pipeline(documents(52), epoch_end="pad", epochs=2), devices=(1, 4, 8)[step % 3])
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert (resumed.step, len(resumed), resumed.state_dict()) == (step, 8, state)
        assert plain(resumed) == expected[step:]
        assert resumed.state_dict() == states[-1]
        assert plain(resumed) == expected


def test_another_batch_size_resumes_at_the_next_unread_row():
    first = load(pipeline(full_rows(16), batch_size=4, shuffle=False))
    list(islice(first, 2))
    second = load(pipeline(full_rows(16), batch_size=2, shuffle=False), devices=1)
    second.load_state_dict(first.state_dict())
    assert [ids[0] for batch in plain(second) for ids in batch["input_ids"]] == list(range(8, 16))
    assert second.step == len(second) == 6


def test_a_position_loaded_in_the_middle_of_a_loop_takes_effect(pipe):
    loader = load(pipe)
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(pipe.position(6))
    assert plain(batches) == steps(pipe)[6:]


def test_the_position_is_the_one_consumed_and_reading_ahead_is_bounded():
    pipe, source = watched(full_rows(200), batch_size=2, shuffle=False)
    source.read.clear()
    with load(pipe, prefetch=4) as loader:
        batches = iter(loader)
        list(islice(batches, 3))
        assert eventually(lambda: len(source.read) >= 2 * (3 + 4))
        state = loader.state_dict()
    assert len(source.read) == 2 * (3 + 4)
    resumed = load(pipe)
    resumed.load_state_dict(state)
    assert plain(islice(resumed, 1)) == plain([pipe[3]])


def test_a_run_without_end():
    pipe = pipeline(documents(20), epochs=None)
    loader = load(pipe)
    loader.load_state_dict(pipe.position(10**9))
    assert plain(islice(loader, 1)) == plain([pipe[10**9]])
    assert (loader.step, len(loader)) == (10**9 + 1, sys.maxsize)
    check_hosts_agree(loader)


def test_the_position_of_another_pipeline_is_refused_and_changes_nothing(pipe):
    loader = load(pipeline(documents(52), epoch_end="pad", epochs=2, seed=1))
    with pytest.raises(PositionError, match="seed"):
        loader.load_state_dict(pipe.position(2))
    assert loader.step == 0


def test_loss_tokens_needs_a_batch(pipe):
    with pytest.raises(RuntimeError, match="Read it in the loop"):
        _ = load(pipe).loss_tokens


def failing():
    """Five batches, of which the third cannot be read."""
    return watched(full_rows(10), broken=5, batch_size=2, shuffle=False)[0]


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("oneshape", "grain"))]


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"thread_count": 4}])
def test_an_error_reaches_the_loop_at_its_own_step(options):
    before, loader, seen = reading_threads(), load(failing(), **options), []
    with pytest.raises(OSError, match="cannot read example 5; JAX has started: True"):
        seen.extend(loader)
    assert len(seen) == loader.step == 2
    assert set(reading_threads()) <= set(before)


def test_leaving_the_loop_or_closing_leaves_no_thread(pipe):
    before, loader = set(threading.enumerate()), load(pipe, thread_count=3)
    for _ in loader:
        assert set(threading.enumerate()) - before
        break
    assert set(threading.enumerate()) <= before
    with loader:
        batches = iter(loader)
        next(batches)
    assert set(threading.enumerate()) <= before


def test_workers_give_the_same_batches_and_errors_and_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipe = watched(full_rows(20), broken=11, batch_size=2, shuffle=False)[0]
    before = {*reading_threads(), *multiprocessing.active_children()}
    loader, seen = load(pipe, worker_count=2), []
    loader.load_state_dict(pipe.position(1))
    with pytest.raises(OSError, match="cannot read example 11; JAX has started: False"):
        for batch in loader:
            seen.append(batch)
            if loader.step == 3:
                assert len(set(multiprocessing.active_children()) - before) == 2
                assert list(tmp_path.glob("oneshape-*"))
    assert {*reading_threads(), *multiprocessing.active_children()} <= before
    assert not list(tmp_path.glob("oneshape-*"))
    assert plain(seen) == plain(pipe[step] for step in range(1, 5))


@pytest.mark.parametrize(
    ("shape", "partition_spec", "options", "message"),
    [
        ({"batch_size": 6}, P(AXES), {}, "found 6 rows, which do not divide into the 8 parts .* batch_size of 8"),
        ({"batch_size": 8}, P("data"), {"microbatches": 3}, "3 microbatches, each in the 2 parts .* 6 or 12"),
        ({"length": 9}, P("data", "context"), {}, "'input_ids' has a length of 9, .* 2 parts .* 8 or 10"),
        ({}, P("dta"), {}, "no axis 'dta'. Did you mean 'data'"),
        ({}, P("data", "data"), {}, "'data' twice"),
        ({}, P(None, "data", "context"), {"microbatches": 2}, "Leave out the axis of microbatches"),
        ({}, "data", {}, "found 'data', expected PartitionSpec"),
        ({}, P("data"), {"microbatches": 0}, "microbatches: found 0"),
        ({}, P("data"), {"worker_count": -1}, "worker_count: found -1"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(shape, partition_spec, options, message):
    with pytest.raises(ConfigError, match=message):
        JaxLoader(pipeline(documents(3), **shape), mesh_of(2, 2, 2), partition_spec, **options)


def test_a_shard_a_dataset_or_an_abstract_mesh_is_refused(pipe):
    with pytest.raises(ConfigError, match="found a shard with 4 of the batch's 8 rows"):
        load(pipe.shard(0, 2))
    with pytest.raises(ConfigError, match=r"expected a oneshape\.Pipeline"):
        load(pipe.dataset())
    with pytest.raises(ConfigError, match=r"expected a jax\.sharding\.Mesh"):
        JaxLoader(pipe, mesh_of(2).abstract_mesh, P("data"))
