"""The losses of rows that are reordered, or split among devices, against each example alone."""

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy import special

from oneshape import collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding import jax as on_jax
from oneshape.sharding import xla

LENGTH, AXES = 16, ("data", "context")
TABLE = np.random.default_rng(0).normal(size=(9, 9)).astype(np.float32)
ZIGZAG = np.arange(LENGTH).reshape(4, -1)[[0, 3, 1, 2]].ravel()


def drawn(seed):
    """A batch whose last row is filler, and its mean loss."""
    random, rows, total, count = np.random.default_rng(seed), [], 0, 0
    for _ in range(3):
        rows.append([])
        for ids in np.split(random.integers(1, 9, random.integers(12, LENGTH + 1)), [random.integers(1, 8)]):
            labels, weights = np.where(random.random(len(ids)) < 0.7, ids, -100), random.uniform(0.5, 2, len(ids))
            rows[-1].append({"input_ids": ids, "labels": labels, "loss_weights": weights})
            total -= (special.log_softmax(TABLE, -1)[ids[:-1], ids[1:]] * weights[1:])[labels[1:] >= 0].sum()
            count += (labels[1:] >= 0).sum()
    return collators.get("causal_lm", length=LENGTH, loss_weights=True).fill(converted([*rows, []])), total / count


def converted(rows):
    convert = collators.get("causal_lm", length=LENGTH, loss_weights=True).convert
    return [list(map(convert, row)) for row in rows]


def at(batch, places):
    return {key: array[:, places] if array.ndim > 1 else array for key, array in batch.items()}


def loss_of(batch):
    return on_jax.packed_loss(jax.numpy.asarray(TABLE)[batch["input_ids"]], batch)


def mapped(function, batch, shape, context="context", check_vma=True):
    mesh = Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), AXES)
    specs = {key: P(*("data", context)[: array.ndim]) for key, array in batch.items()}
    mean = lambda batch: jax.lax.pmean(function(batch), AXES if context else "data")  # noqa: E731
    return jax.jit(jax.shard_map(mean, mesh=mesh, in_specs=(specs,), out_specs=P(), check_vma=check_vma))


def test_any_order_of_the_places_gives_the_same_values():
    jitted = jax.jit(loss_of)
    for seed in range(20):
        batch, expected = drawn(seed)
        moved = at(batch, np.random.default_rng(seed).permutation(LENGTH))
        assert jitted(moved) == pytest.approx(expected, rel=1e-5)
        moved, batch = ((torch.tensor(TABLE[each["input_ids"]]), to_tensors(each)) for each in (moved, batch))
        assert xla.packed_loss(*moved).item() == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(xla.example_log_probs(*moved, slots=2), xla.example_log_probs(*batch, slots=2))
        for by in ("first", "last"):
            torch.testing.assert_close(xla.pool_examples(*moved, by, slots=2), xla.pool_examples(*batch, by, slots=2))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("context", ["context", None])
def test_the_mean_over_the_devices_of_shard_map_is_the_global_loss(context, check_vma):
    step = mapped(loss_of, drawn(0)[0], (2, 4), context, check_vma)
    for batch, expected in map(drawn, range(10)):
        assert [step(batch), step(at(batch, ZIGZAG))] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="the older pmap does not show its axis")
def test_pmap_may_split_the_rows_or_the_sequence():
    batch, expected = drawn(0)
    del batch["row_mask"]
    for axis in (0, 1):
        pieces = {key: np.stack(np.split(array, 4, axis)) for key, array in batch.items()}
        assert jax.pmap(loss_of)(pieces).mean() == pytest.approx(expected, rel=1e-5)


def test_what_a_piece_of_a_row_cannot_give_is_refused():
    batch = collators.get("causal_lm", length=LENGTH).batch_fn(2)([{"input_ids": [1] * LENGTH}] * 2)
    piece = at(batch, slice(8, None))
    with pytest.raises(DataError, match="a piece of a row"):
        loss_of(piece)
    with pytest.raises(DataError, match="a piece of a row"):
        xla.packed_loss(torch.zeros(2, 8, 9), to_tensors(piece))
    assert np.isnan(jax.jit(loss_of)(piece))

    def lengths(batch):
        return on_jax.example_sums(batch["labels"] >= 0, batch, slots=1).mean()

    with pytest.raises(ConfigError, match=r"each example, and the mesh axes \('context',\)"):
        mapped(lengths, batch, (2, 2))(batch)
    assert np.isnan(mapped(lengths, batch, (2, 2), check_vma=False)(batch))
    assert mapped(lengths, batch, (2, 2), None, check_vma=False)(batch) == LENGTH - 1
    del batch["position_ids"]
    with pytest.raises(ConfigError, match="has no positions"):
        mapped(loss_of, batch, (2, 2))(batch)
