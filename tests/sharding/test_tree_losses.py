"""The masks and losses of trees, against each of their sequences alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from random_trees import LENGTH, SLOTS, VOCABULARY, collator, draw_rows, draw_tree, filled, sequences_of, tree_pipeline
from scipy import special
from test_split_rows import at, mapped

from oneshape import collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import DataError
from oneshape.demo.model import Transformer
from oneshape.sharding import jax as on_jax
from oneshape.sharding import xla
from oneshape.testing import Compilations, assert_packing_is_invisible

TABLE = np.random.default_rng(0).normal(size=(VOCABULARY, VOCABULARY)).astype(np.float32)
ZIGZAG = np.arange(LENGTH).reshape(4, -1)[[0, 3, 1, 2]].ravel()
SHORT = 16


def log_probs(sequence):
    """Those of a bigram model, at the labels."""
    ids, labels = map(np.array, (sequence["input_ids"], sequence["labels"]))
    return special.log_softmax(TABLE, -1)[ids[:-1], ids[1:]][labels[1:] >= 0]


def bigram(function, batch, *more, **options):
    return function(jnp.asarray(TABLE)[batch["input_ids"]], batch, *more, **options)


def on_torch(function, batch, *more, **options):
    return function(torch.tensor(TABLE[batch["input_ids"]]), to_tensors(batch), *more, **options).numpy()


def by_slot(rows, value):
    """`value(sequence)` at each one's slot."""
    found = np.zeros((len(rows), SLOTS, *np.shape(value(rows[0][0][0]))), np.float32)
    for index, row in enumerate(rows):
        for slot, sequence in enumerate(sequences_of([row])):
            found[index, slot] = value(sequence)
    return found


@pytest.fixture(scope="module")
def flax_model():
    """The parameters, and a function from them, the ids, the positions and a mask to the logits."""
    make = partial(Transformer, vocabulary=VOCABULARY, length=LENGTH, width=8, layers=2)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
    random = np.random.default_rng(0)

    def forward(params, ids, positions, masks):
        model = nnx.merge(graph, params)
        x = model.tokens(ids) + model.positions(positions)
        for block, mask in zip(model.blocks, masks, strict=True):
            qkv = block.qkv(block.attention_norm(x)).reshape(*x.shape[:2], 3, block.heads, -1)
            x = x + block.mix(jax.nn.dot_product_attention(*jax.numpy.unstack(qkv, axis=2), mask=mask).reshape(x.shape))
        return model.head(model.norm(x))

    return jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype(np.float32), shapes), forward


def test_a_flax_model_has_the_loss_and_gradients_of_each_sequence_alone_and_compiles_once(flax_model):
    params, forward = flax_model

    @jax.jit
    @jax.value_and_grad
    def shared(params, batch):
        masks = on_jax.batch_mask(batch, window=3), on_jax.batch_mask(batch)
        return on_jax.packed_loss(forward(params, batch["input_ids"], batch["position_ids"], masks), batch)

    @jax.jit
    @jax.value_and_grad
    def alone(params, ids, labels):
        causal = np.tri(SHORT, dtype=bool)
        logits = forward(params, ids, np.arange(SHORT), (causal & ~np.tri(SHORT, k=-3, dtype=bool), causal))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        return losses.mean(where=labels[:, 1:] >= 0)

    compilations = Compilations()
    for rows in map(draw_rows, range(20)):
        ids, labels = np.zeros((12, SHORT), np.int32), np.full((12, SHORT), -100, np.int32)
        for row, each in enumerate(sequences_of(rows)):
            ids[row, : len(each["labels"])], labels[row, : len(each["labels"])] = each["input_ids"], each["labels"]
        with compilations:
            found = shared(params, filled(rows))
        jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-5), found, alone(params, ids, labels))
    assert compilations.count == 1


def test_the_check_of_a_model_finds_a_mask_or_a_window_that_is_not_the_trees(flax_model):
    params, forward, (pipe, _) = *flax_model, tree_pipeline(6)
    forward, near = jax.jit(forward), ~np.tri(LENGTH, k=-3, dtype=bool)

    def model(mask):
        return lambda batch: forward(params, batch["input_ids"], batch["position_ids"], [mask(batch)] * 2)

    assert_packing_is_invisible(model(partial(on_jax.batch_mask, window=3)), pipe)
    for wrong in (lambda batch: on_jax.attention_mask(batch["sequence_ids"]), lambda b: on_jax.batch_mask(b) & near):
        with pytest.raises(AssertionError, match="masked by batch_mask"):
            assert_packing_is_invisible(model(wrong), pipe)


def test_the_values_of_tokens_and_of_sequences_hold_in_any_order_of_the_places():
    @jax.jit
    def values(batch, slots):
        pooled = [bigram(on_jax.pool_examples, batch, by, slots=SLOTS) for by in ("first", "last", "mean")]
        tokens, spread = bigram(on_jax.token_log_probs, batch), on_jax.spread_examples(slots, batch)
        return tokens, spread, bigram(on_jax.example_log_probs, batch, slots=SLOTS), *pooled

    def torch_values(batch, slots):
        pooled = [on_torch(xla.pool_examples, batch, by, slots=SLOTS) for by in ("first", "last", "mean")]
        tokens, spread = on_torch(xla.token_log_probs, batch), xla.spread_examples(slots, to_tensors(batch)).numpy()
        return tokens, spread, on_torch(xla.example_log_probs, batch, slots=SLOTS), *pooled

    for seed in range(20):
        rows, order = draw_rows(seed), np.random.default_rng(seed).permutation(LENGTH)
        batch, each = filled(rows), list(map(log_probs, sequences_of(rows)))
        trained, counts = batch["labels"] >= 0, list(map(len, each))
        assert xla.count_loss_tokens(to_tensors(at(batch, order))) == sum(counts)
        ways = (lambda states: states[0], lambda states: states[-1], lambda states: states.mean(0))
        expected = [by_slot(rows, lambda one: log_probs(one).sum())]
        expected += [by_slot(rows, lambda one, way=way: way(TABLE[one["input_ids"]])) for way in ways]
        for function in (values, torch_values):
            tokens, spread, *found = map(
                np.asarray, function(at(batch, order), by_slot(rows, lambda one: len(log_probs(one))))
            )
            tokens, spread = tokens[:, order.argsort()], spread[:, order.argsort()]
            np.testing.assert_allclose(tokens[trained], np.concatenate(each), atol=1e-5)
            np.testing.assert_array_equal(spread[trained], np.repeat(counts, counts))
            assert not tokens[~trained].any()
            assert not spread[batch["sequence_ids"] == 0].any()
            jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.parametrize(("context", "check_vma"), [("context", True), ("context", False), (None, False)])
def test_within_shard_map_the_loss_and_each_tokens_value_are_those_of_whole_rows(context, check_vma):
    def values(batch):
        # The factor tells at which token a value stands.
        placed = (bigram(on_jax.token_log_probs, batch) * batch["input_ids"]).sum()
        return jnp.stack([bigram(on_jax.packed_loss, batch), placed])

    step = mapped(values, filled(draw_rows(0)), (2, 4), context, check_vma)
    for rows in map(draw_rows, range(10)):
        batch, each = filled(rows), np.concatenate(list(map(log_probs, sequences_of(rows))))
        expected = [-each.mean(), (each * batch["labels"][batch["labels"] >= 0]).sum() / (8 if context else 2)]
        np.testing.assert_allclose([step(batch), step(at(batch, ZIGZAG))], [expected] * 2, rtol=1e-5)


def test_explicit_mesh_axes_may_split_the_rows_and_the_sequence():
    made, trees = collator(max_answers=4), [tree for row in draw_rows(0) for tree in row]
    batch = made.fill([[made.convert({"sequences": tree})] for tree in trees])

    @jax.jit
    def values(logits, batch):
        answers = on_jax.answer_log_probs(logits, batch, eos=False)
        spread = on_jax.spread_examples(answers[..., 0].clip(min=-99), batch)
        pooled = on_jax.pool_examples(logits, batch, "mean", slots=SLOTS)
        return on_jax.batch_mask(batch, window=3), on_jax.token_log_probs(logits, batch), answers, spread, pooled

    mesh = jax.make_mesh((2, 2), ("data", "context"), (AxisType.Explicit,) * 2)
    arguments = TABLE[batch["input_ids"]], batch
    expected = jax.device_get(values(*arguments))
    place = lambda array: NamedSharding(mesh, P("data", "context") if LENGTH in array.shape else P("data"))  # noqa: E731
    with jax.set_mesh(mesh):
        found = values(*jax.device_put(arguments, jax.tree.map(place, arguments)))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), jax.device_get(found), expected)


def test_what_a_piece_of_a_tree_cannot_give_is_refused():
    chains = [
        {"input_ids": [1] * 30, "labels": [-100] * 20 + [1] * 10},
        {"input_ids": [1] * 20 + [2] * 9, "labels": [-100] * 20 + [2] * 9},
    ]
    batch = filled([[chains]] * 2)
    holed = at(batch, np.delete(np.arange(LENGTH), 25))
    with pytest.raises(DataError, match="a piece of a row"):
        on_torch(xla.packed_loss, holed)
    assert np.isnan(jax.jit(partial(bigram, on_jax.token_log_probs))(holed)).all()
    for places in (ZIGZAG, slice(24), slice(24, None)):
        with pytest.raises(DataError, match="cut into pieces or reordered"):
            xla.batch_mask(to_tensors(at(batch, places)))
    with pytest.raises(DataError, match="cut into pieces or reordered"):
        mapped(lambda batch: on_jax.batch_mask(batch).mean(), batch, (2, 2))(batch)


@pytest.mark.parametrize("share", [True, False])
def test_answers_come_in_their_records_order_with_or_without_their_last_token(share):
    made, random = collator(max_answers=4, share_prefixes=share, length=96), np.random.default_rng(0)
    rows = [[draw_tree(random, 3), draw_tree(random, 2)], [draw_tree(random, 1), draw_tree(random, 4)], []]
    batch = made.fill([[made.convert({"sequences": tree, "right_answer": 0}) for tree in row] for row in rows])
    for eos, average in ((True, False), (False, False), (False, True)):
        expected = np.full((3, SLOTS, 4), -np.inf)
        for index, row in enumerate(rows):
            for slot, tree in zip((0, *map(len, row)), row, strict=False):
                kept = [log_probs(answer)[: None if eos else -1] for answer in tree]
                expected[index, slot, : len(tree)] = [
                    each.sum() / (max(len(each), 1) if average else 1) for each in kept
                ]
        options = {"eos": eos, "average": average}
        np.testing.assert_allclose(on_torch(xla.answer_log_probs, batch, **options), expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(partial(bigram, on_jax.answer_log_probs, **options))(batch), expected, atol=1e-5)
    with pytest.raises(DataError, match="Set the collator's max_answers"):
        on_torch(xla.answer_log_probs, filled(draw_rows(0)))


@pytest.mark.parametrize(
    ("layout", "key"),
    [("transformers", "segment_ids"), ("maxtext", "inputs_segmentation"), ("t5x", "decoder_segment_ids")],
)
def test_the_same_calls_serve_a_batch_without_trees(layout, key):
    made = collators.get("causal_lm", length=8, layout=layout)
    batch = to_tensors(made.fill([[made.convert({"input_ids": ids}) for ids in ([1, 2, 3, 4], [5, 6])]]))
    assert torch.equal(xla.batch_mask(batch, window=2), xla.attention_mask(batch[key], window=2))
    logits = torch.tensor(TABLE[None, :8])
    torch.testing.assert_close(-xla.token_log_probs(logits, batch).sum(), xla.packed_loss(logits, batch, loss_tokens=1))
    assert torch.equal(xla.spread_examples([[10, 20]], batch), 10.0 * batch[key])
    assert xla.spread_examples([[10]], batch).isnan().any()
