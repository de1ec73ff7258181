"""`balance` and `zigzag`: other orders of the same step."""

import itertools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from rows import write_jsonl

from oneshape import ConfigError, Pipeline, collators, tools
from oneshape.batches.arrangement import Arrangement, row_tiles
from oneshape.planning.balance import deal, waited_for
from oneshape.sharding.jax import JaxLoader, batch_mask, packed_loss

LENGTH = 4096


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("long"), np.random.default_rng(0)
    for name, count, mean in (("short", 350, 5.5), ("long", 30, 7.7)):
        lengths = draw.lognormal(mean, 0.6, count).astype(int) + 2
        write_jsonl(folder / f"{name}.jsonl", [{"input_ids": draw.integers(1, 9, n).tolist()} for n in lengths])
    sources = [str(folder / "short.jsonl"), str(folder / "long.jsonl")]
    keys = {"sources": sources, "cache": str(folder / "cache"), "collator": {"length": LENGTH}, "batch_size": 16}
    return Pipeline.from_config(keys, overflow="split")


def counted(segment_ids):
    """The tiles of 512 in which a query meets a key, from the ids themselves."""
    blocks = [[set(block) for block in row.reshape(-1, 512).tolist()] for row in segment_ids.reshape(-1, LENGTH)]
    return np.array([sum(bool(a & b) for a, b in itertools.combinations_with_replacement(row, 2)) for row in blocks])


def test_the_plan_knows_the_tiles_of_each_row(pipe):
    assert not pipe[len(pipe) - 1]["row_mask"].all()
    for step, batch in enumerate(pipe):
        assert row_tiles(pipe._schedule, step).tolist() == counted(batch["segment_ids"]).tolist()


@pytest.mark.parametrize("microbatches", [None, 2])
def test_a_balanced_step_has_the_same_rows_and_position_and_waits_less(pipe, microbatches):
    loader = JaxLoader(pipe, Mesh(jax.devices()[:4], ("data",)), P("data"), microbatches=microbatches, balance=True)
    hands, waited = np.arange(16).reshape(microbatches or 1, 4, -1), np.zeros(2)
    for step, batch in enumerate(loader):
        assert sorted(loader.row_order) == list(range(16))
        for key, array in pipe[step].items():
            np.testing.assert_array_equal(np.reshape(batch[key], array.shape), array[loader.row_order])
        assert (loader.state_dict(), loader.loss_tokens) == (pipe.position(step + 1), pipe.loss_tokens(step))
        waited += [waited_for(counted(np.asarray(each["segment_ids"])), hands) for each in (batch, pipe[step])]
    assert waited[0] < waited[1]
    if not microbatches:
        found = tools.inspect(pipe, devices=4).to_json()["attention"]
        assert found["busiest_balanced"] / found["busiest"] == pytest.approx(waited[0] / waited[1])
        assert found["tiles"] == pytest.approx(np.mean([counted(each["segment_ids"]) for each in pipe]) / 36)
    loader.load_state_dict(pipe.position(1))
    ids = np.reshape(next(iter(loader))["input_ids"], (16, -1))
    assert loader.row_order.tolist() != list(range(16))
    np.testing.assert_array_equal(ids, pipe[1]["input_ids"][loader.row_order])


def test_a_host_reads_only_the_examples_of_the_rows_that_it_is_dealt():
    read, lengths = [], np.random.default_rng(0).integers(100, LENGTH, 40)

    class Examples(list):
        def __getitem__(self, index):
            read.append(index)
            return {"input_ids": np.full(lengths[index], index + 1)}

    whole = Pipeline.from_source(
        Examples(lengths), collators.get("causal_lm", length=LENGTH), batch_size=8, sizes=lengths
    )
    read.clear()
    ids = whole._arranged(Arrangement(np.arange(8).reshape(1, 4, 2))).shard(1, 4)[0]["input_ids"]
    assert sorted(read) == (np.unique(ids[ids > 0]) - 1).tolist()


@given(st.lists(st.integers(64, 2080), min_size=9, max_size=9))
def test_a_deal_is_near_the_best_there_is(costs):
    costs, rows = np.array(costs), set(range(9))
    splits = ((a, b) for a in itertools.combinations(rows, 3) for b in itertools.combinations(rows - set(a), 3))
    best = min(max(sum(costs[[*each]]) for each in (a, b, rows - {*a, *b})) for a, b in splits)
    hands = deal(costs, 1, 3)
    assert sorted(hands.ravel()) == list(range(9))
    assert best <= waited_for(costs, hands) <= 1.1 * best


def test_in_rows_of_32k_the_busiest_of_8_devices_is_within_5_percent_of_the_least_possible():
    script = Path(__file__).parents[2] / "benchmarks" / "tiles.py"
    printed = subprocess.check_output([sys.executable, script, "--rows", "32768", "--steps", "8"], text=True)
    rows = [[float(cell) for cell in line.split("|")[4:7]] for line in printed.splitlines()[4:]]
    assert len(rows) == 2 and all(dealt < plain and 1 <= over_least < 1.05 for plain, dealt, over_least in rows)


def test_zigzag_moves_every_array_of_tokens_alike_and_keeps_the_loss_under_shard_map():
    draw = np.random.default_rng(0)
    examples = [{"input_ids": draw.integers(1, 9, n), "old": draw.random(n)} for n in draw.integers(2, 30, 5)]
    examples = [each | {"loss_weights": draw.random(len(each["old"]))} for each in examples]
    collator = collators.get("causal_lm", length=32, token_fields=["old"], loss_weights=True)
    pipe, mesh = (
        Pipeline.from_source(examples, collator, batch_size=4),
        Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("d", "c")),
    )
    loader, plain = JaxLoader(pipe, mesh, P("d", "c"), zigzag=True, balance=True), pipe[0]
    batch = next(iter(loader))
    plain = {key: array[loader.row_order] for key, array in plain.items()}
    places = np.arange(32).reshape(8, 4)[[0, 7, 1, 6, 2, 5, 3, 4]].ravel()
    assert np.asarray(batch["places"]).tolist() == [places.tolist()] * 4
    for key, array in plain.items():
        np.testing.assert_array_equal(batch[key], array[:, places] if array.ndim > 1 else array)
    np.testing.assert_array_equal(batch_mask(batch, window=5), batch_mask(plain, window=5)[..., places, :][..., places])

    logits = draw.normal(size=(4, 32, 9)).astype(np.float32)
    specs = (P("d", "c"), {key: each.sharding.spec for key, each in loader.spec.items()})
    loss = jax.shard_map(
        lambda *each: jax.lax.pmean(packed_loss(*each), ("d", "c")), mesh=mesh, in_specs=specs, out_specs=P()
    )
    assert jax.jit(loss)(logits[:, places], batch) == pytest.approx(float(packed_loss(logits, plain)), rel=1e-5)


def test_zigzag_refuses_rows_that_it_cannot_cut():
    mesh, examples = Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("d", "c")), [{"input_ids": [1, 2], "labels": [1, 2]}]
    for collator, reason in (
        (collators.get("causal_lm", length=6), "6 tokens does not divide into 4 parts"),
        (collators.get("seq2seq", length=8, target_length=8), "not one sequence of tokens"),
    ):
        with pytest.raises(ConfigError, match=reason):
            JaxLoader(Pipeline.from_source(examples, collator, batch_size=1), mesh, P("d", "c"), zigzag=True)
