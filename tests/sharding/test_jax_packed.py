"""The mask and the loss of packed rows, against the same examples run one by one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from oneshape import collators
from oneshape.core.errors import ConfigError, DataError
from oneshape.demo.model import Transformer
from oneshape.sharding.jax import attention_mask, count_loss_tokens, packed_loss

EOS, VOCABULARY, LENGTH = 2, 11, 8
INPUTS = {
    "transformers": ("input_ids", "position_ids", "segment_ids"),
    "maxtext": ("inputs", "inputs_position", "inputs_segmentation"),
    "t5x": ("decoder_input_tokens", "decoder_positions", "decoder_segment_ids"),
}
ROWS = [
    [{"input_ids": [5, 0, EOS]}, {"input_ids": [7, 8, 9, EOS], "labels": [-100, -100, 9, EOS]}],
    [{"input_ids": [EOS]}, {"input_ids": [3, EOS]}, {"input_ids": [10, 4, 4, 1, EOS]}],
    [],
]


def packed(rows, layout="transformers", length=LENGTH):
    collator = collators.get("causal_lm", length=length, layout=layout, pad_id=EOS)
    return collator.fill([[collator.convert(example) for example in row] for row in rows])


@pytest.fixture(scope="module")
def model():
    """The parameters, a function from them and the inputs to logits, and its transpose."""
    make = partial(Transformer, vocabulary=VOCABULARY, length=LENGTH, width=8, layers=1)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)

    def forward(params, *inputs):
        return nnx.merge(graph, params)(dict(zip(INPUTS["transformers"], inputs, strict=True)))

    def backward(params, inputs, cotangent):
        return jax.vjp(lambda params: forward(params, *inputs), params)[1](cotangent)[0]

    return params, jax.jit(forward), jax.jit(backward)


loss_and_slope = jax.jit(jax.value_and_grad(packed_loss))


@pytest.mark.parametrize("layout", INPUTS)
def test_packed_loss_and_gradients_are_those_of_the_examples_one_by_one(model, layout):
    params, forward, backward = model
    batch = packed(ROWS, layout)
    inputs = tuple(batch[key] for key in INPUTS[layout])
    loss, slope = loss_and_slope(forward(params, *inputs), batch)

    # One example a row, laid out without the collator. Attention is causal, so what follows it has no effect.
    examples = [example for row in ROWS for example in row]
    ids, targets = np.zeros((len(examples), LENGTH), np.int32), np.full((len(examples), LENGTH), -100)
    for row, example in enumerate(examples):
        start = [0] if layout == "t5x" else []
        tokens, labels = start + example["input_ids"], start + example.get("labels", example["input_ids"])
        ids[row, : len(tokens) - 1], targets[row, : len(tokens) - 1] = tokens[:-1], labels[1:]
    alone = ids, np.indices(ids.shape, np.int32)[1], np.ones_like(ids)
    expected, expected_slope = jax.jit(jax.value_and_grad(plain_loss))(forward(params, *alone), targets)

    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
    jax.tree.map(close, backward(params, inputs, slope), backward(params, alone, expected_slope))
    assert jax.jit(count_loss_tokens)(batch) == np.count_nonzero(targets >= 0)


def plain_loss(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0)).mean(where=targets >= 0)


def test_editing_one_example_leaves_the_logits_of_its_neighbour_unchanged(model):
    params, forward, _ = model
    batches = [packed([[{"input_ids": first}, {"input_ids": [4, 5]}], [], []]) for first in ([1, 2, 3], [9, 9, 9])]
    before, after = (np.asarray(forward(params, *map(batch.get, INPUTS["transformers"]))) for batch in batches)
    np.testing.assert_array_equal(before[0, 3:5], after[0, 3:5])
    assert not np.allclose(before[0, :3], after[0, :3])


@pytest.mark.parametrize("layout", INPUTS)
def test_filler_gives_no_loss_and_no_gradient_whatever_the_logits(layout):
    loss, slope = loss_and_slope(np.full((3, LENGTH, VOCABULARY), np.nan, np.float32), packed([[], [], []], layout))
    assert loss == 0
    assert not np.asarray(slope).any()


def test_microbatches_add_up_to_one_large_batch():
    # One token with a loss of 4, then three with a loss of 0.
    first, second = packed([[{"input_ids": [0, 1]}]], length=4), packed([[{"input_ids": [0, 1, 1, 1]}]], length=4)
    wrong, right = np.tile([np.log(np.expm1(4)), 0], (1, 4, 1)), np.tile([-99.0, 0], (1, 4, 1))
    loss = jax.jit(packed_loss)
    assert loss(wrong, first, loss_tokens=4) + loss(right, second, loss_tokens=4) == pytest.approx(1)
    assert loss(wrong, packed([[]], length=4), loss_tokens=0) == 0


def test_the_loss_of_bfloat16_logits_is_computed_in_float32():
    loss = jax.jit(packed_loss)(np.zeros((3, LENGTH, VOCABULARY), jnp.bfloat16), packed(ROWS))
    assert loss.dtype == np.float32
    assert loss == pytest.approx(np.log(VOCABULARY))


def test_a_target_beyond_the_vocabulary_is_not_passed_over():
    batch = packed([[{"input_ids": [1, VOCABULARY]}], [], []])
    assert np.isnan(loss_and_slope(np.zeros((3, LENGTH, VOCABULARY), np.float32), batch)[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "100000 110000 111000 000100 000010 000011"),
        ({"causal": False}, "111000 111000 111000 000100 000011 000011"),
        ({"window": 2}, "100000 110000 011000 000100 000010 000011"),
        ({"causal": False, "window": 2}, "110000 111000 011000 000100 000011 000011"),
    ],
)
def test_attention_mask(options, expected):
    mask = np.asarray(jax.jit(partial(attention_mask, **options))(np.array([[1, 1, 1, 2, 0, 0]])))
    assert mask.dtype == bool
    assert mask.astype(int).tolist() == [[[[int(bit) for bit in row] for row in expected.split()]]]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_rows_the_sequence_and_the_vocabulary_may_all_be_split(axis_type):
    mesh = jax.make_mesh((2, 2, 2), ("data", "context", "model"), axis_types=(axis_type,) * 3)
    batch = {key: array for key, array in packed(ROWS[:2]).items() if key != "row_mask"}
    logits = np.random.default_rng(0).normal(size=(2, LENGTH, 12)).astype(np.float32)

    @jax.jit
    def step(logits, batch):
        return jax.value_and_grad(packed_loss)(logits, batch), attention_mask(batch["segment_ids"])

    expected = step(logits, batch)
    logits = jax.device_put(logits, NamedSharding(mesh, P("data", "context", "model")))
    batch = jax.device_put(batch, NamedSharding(mesh, P("data", "context")))
    with jax.set_mesh(mesh):
        found = step(logits, batch)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def test_segment_ids_go_straight_into_splash_attention():
    rows = [[{"input_ids": [1] * size} for size in (100, 90, 30)], []]
    segment_ids = packed(rows, length=256)["segment_ids"]
    q, k, v = np.random.default_rng(0).normal(0, 0.3, (3, 2, 1, 256, 128)).astype(np.float32)
    causal = splash.MultiHeadMask([splash.CausalMask((256, 256))])
    kernel = splash.make_splash_mha_single_device(causal, interpret=True)

    @jax.jit
    def both(q, k, v, ids):
        heads_last = (x.swapaxes(1, 2) for x in (q, k, v))
        dense = jax.nn.dot_product_attention(*heads_last, mask=attention_mask(ids), scale=1).swapaxes(1, 2)
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(ids, ids)), dense

    np.testing.assert_allclose(*both(q, k, v, segment_ids), atol=1e-5)


def test_wrong_arguments_are_refused():
    batch = packed(ROWS)
    with pytest.raises(DataError, match=r"found the shape \[3, 7, 11\], expected \[3, 8\]"):
        jax.eval_shape(packed_loss, np.zeros((3, 7, 11)), batch)
    with pytest.raises(ConfigError, match=r"found the keys \['input_ids'\], expected labels"):
        packed_loss(np.zeros((3, 8, 11)), {"input_ids": batch["input_ids"]})
    with pytest.raises(DataError, match="expected integers"):
        jax.eval_shape(attention_mask, batch["segment_ids"] > 0)
    with pytest.raises(ConfigError, match="window: found 0"):
        jax.eval_shape(partial(attention_mask, window=0), batch["segment_ids"])
