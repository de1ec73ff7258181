"""Losses, masks and values for each example in both frameworks, against each example alone."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special
from stock_models import assert_same_training, build
from vision_rows import tiny
from xla_process import in_xla_process

from oneshape import ConfigError, DataError, Pipeline, collators
from oneshape.collators.base import to_tensors
from oneshape.collators.parts import Composite, Tokens
from oneshape.sharding import jax as on_jax
from oneshape.sharding import xla
from oneshape.testing import assert_packing_is_invisible

EOS = 2
_rng = np.random.default_rng(0)
TEXTS = [[1, *_rng.integers(16, 32, size).tolist(), EOS] for size in (3, 9, 5, 14, 7, 4, 11)]
DOCUMENTS = [{"input_ids": ids, "number": number} for number, ids in enumerate(TEXTS)]
PAIRS = [each | {"labels": other[1:6]} for each, other in zip(DOCUMENTS, TEXTS[::-1], strict=True)]
MASKED = {"mask_id": 3, "vocab_size": 64, "special_ids": [0, 1, EOS], "rate": 0.4}
SPANS = {"target_length": 24, "eos_id": EOS, "span_corruption": {"sentinels": [63, 62, 61], "density": 0.4}}
CASES = {
    "masked": ("bert", "masked_lm", MASKED, DOCUMENTS),
    "masked, roberta": ("roberta", "masked_lm", MASKED | {"special_ids": [0, 1, EOS, 20]}, DOCUMENTS),
    "seq2seq": ("t5", "seq2seq", {"target_length": 16}, PAIRS),
    "seq2seq, t5x": ("t5", "seq2seq", {"target_length": 16, "layout": "t5x"}, PAIRS),
    "spans": ("t5", "seq2seq", SPANS, DOCUMENTS),
    "fim": ("llama", "causal_lm", {"eos_id": EOS, "bos_id": 1, "fim": {"markers": [4, 5, 6]}}, DOCUMENTS),
}
SEGMENTS = ("segment_ids", "encoder_segment_ids")
frameworks = pytest.mark.parametrize("framework", ["jax", "torch"])


def pipeline(case, **options):
    _, family, own, examples = CASES[case]
    collator = collators.get(family, length=32, max_segments=4, example_fields={"number": "int32"}, **own)
    return Pipeline.from_source(examples, collator, **{"batch_size": 4} | options)


def call(framework, name, *arguments, **options):
    """A helper on NumPy arrays."""
    if framework == "jax":
        return jax.tree.map(np.asarray, jax.jit(lambda *arrays: getattr(on_jax, name)(*arrays, **options))(*arguments))
    tensors = [to_tensors(each) if isinstance(each, dict) else torch.from_numpy(each) for each in arguments]
    return jax.tree.map(np.asarray, getattr(xla, name)(*tensors, **options))


def alone(batch):
    """The slot of each example, and its ids and labels as a stock model takes them."""
    ids, segments = (batch.get(a, batch.get(b)) for a, b in [("input_ids", "encoder_input_tokens"), SEGMENTS])
    labels, of_labels = (
        batch.get("labels", batch.get("decoder_target_tokens")),
        batch.get("decoder_segment_ids", segments),
    )
    for row, slot in zip(*np.nonzero(batch["example_mask"]), strict=True):
        own = {"input_ids": ids[row][segments[row] == slot + 1], "labels": labels[row][of_labels[row] == slot + 1]}
        yield (row, slot), {key: torch.tensor(values).long()[None] for key, values in own.items()}


@pytest.mark.parametrize(("case", "attention"), [*((case, None) for case in CASES), ("spans", "eager")])
def test_the_loss_and_each_log_probability_are_the_stock_models_on_each_example_alone(case, attention):
    # In float32, rounding can put an input of T5's ReLU on either side of 0, which changes the gradients.
    model, pipe = build(CASES[case][0], attention).double(), pipeline(case)
    (batch,) = pipe
    assert batch["example_mask"].sum(1).max() > 1 and not batch["row_mask"].all()
    sums, counts = torch.zeros(4, 4), np.zeros((4, 4))
    for slot, inputs in alone(batch):
        counts[slot] = (inputs["labels"] >= 0).sum()
        sums[slot] = model(**inputs).loss * counts[slot] if counts[slot] else 0
    logits = xla.packed_forward(model, to_tensors(batch)).logits
    assert_same_training(model, xla.packed_loss(logits, to_tensors(batch)), sums.sum() / pipe.loss_tokens(0))
    logits, sums = logits.detach().float().numpy(), sums.detach().numpy()
    assert call("jax", "packed_loss", logits, batch) == pytest.approx(sums.sum() / counts.sum(), rel=1e-5)
    for framework in ("jax", "torch"):
        np.testing.assert_allclose(call(framework, "example_log_probs", logits, batch), -sums, rtol=1e-4)
        means = call(framework, "example_log_probs", logits, batch, average=True)
        np.testing.assert_allclose(means, -sums / counts.clip(1), rtol=1e-4)
    assert_packing_is_invisible(model, pipe)


@pytest.mark.parametrize("case", ["seq2seq", "seq2seq, t5x"])
def test_the_masks_are_the_same_in_jax_and_leave_no_softmax_empty(case):
    batch = pipeline(case)[0]
    # The encoder then has no padding for the decoder's to see.
    encoder = batch[SEGMENTS["t5x" in case]]
    encoder[0] = np.maximum.accumulate(encoder[0])
    masks = call("jax", "seq2seq_masks", batch)
    np.testing.assert_equal(masks, call("torch", "seq2seq_masks", batch))
    assert [mask.shape[2:] for mask in masks] == [(32, 32), (16, 16), (16, 32)]
    assert all(mask.any(-1).all() for mask in masks)


def test_a_wrong_start_token_or_cross_mask_is_found():
    model, pipe = build("t5"), pipeline("seq2seq")

    def leaking(model, batch):
        return xla.packed_forward(model, batch | {"segment_ids": batch["segment_ids"].roll(1, -1)})

    with pytest.raises(AssertionError, match="outputs differ"):
        assert_packing_is_invisible(model, pipe, forward=leaking)
    with pytest.raises(AssertionError, match="outputs differ"):
        assert_packing_is_invisible(build("t5", decoder_start_token_id=1), pipe)
    assert_packing_is_invisible(build("t5", head="TextEncoding"), pipeline("masked"))


def test_a_model_that_does_not_fit_the_objective_is_refused():
    for model, case, message in [
        (build("llama"), "masked", "is causal, but the batch is of masked_lm"),
        (build("bert", is_decoder=True), "masked", "is causal, but the batch is of masked_lm"),
        (build("llama"), "seq2seq, t5x", "would miss one side"),
        (build("bert"), "seq2seq", "would miss one side"),
        (build("t5"), "masked", "Use the collator seq2seq"),
    ]:
        with pytest.raises(ConfigError, match=message):
            xla.packed_forward(model, to_tensors(pipeline(case)[0]))


@frameworks
@pytest.mark.parametrize(("case", "encoder"), [("masked", False), ("seq2seq", True), ("seq2seq", False)])
def test_pooling_and_sums_take_each_examples_own_tokens_and_no_padding(framework, case, encoder):
    batch = pipeline(case)[0]
    segments = batch["decoder_segment_ids" if case == "seq2seq" and not encoder else "segment_ids"]
    states = np.where(segments[..., None] > 0, _rng.standard_normal((*segments.shape, 3), np.float32), np.nan)
    for by, pool in {"first": lambda x: x[0], "last": lambda x: x[-1], "mean": lambda x: x.mean(0)}.items():
        expected = np.zeros((4, 4, 3))
        for row, slot in zip(*np.nonzero(batch["example_mask"]), strict=True):
            expected[row, slot] = pool(states[row, segments[row] == slot + 1])
        found = call(framework, "pool_examples", states, batch, by=by, encoder=encoder)
        np.testing.assert_allclose(found, expected, atol=1e-6)
    if not encoder:
        lengths = (segments[:, None] == np.arange(1, 5)[:, None]).sum(-1)
        sums = call(framework, "example_sums", states[..., 0], batch)
        np.testing.assert_allclose(sums, expected[..., 0] * lengths, atol=1e-5)


@frameworks
def test_too_few_slots_give_nan_and_none_an_error(framework):
    batch = {"segment_ids": np.array([[1, 2, 3], [1, 1, 0]], np.int32)}
    ones = np.ones((2, 3), np.float32)
    np.testing.assert_equal(call(framework, "example_sums", ones, batch, slots=2), [[np.nan] * 2, [2, 0]])
    pooled = call(framework, "pool_examples", ones[..., None], batch, by="last", slots=2)
    np.testing.assert_equal(pooled[..., 0], [[np.nan] * 2, [1, 0]])
    with pytest.raises(DataError, match="pass that number as slots"):
        call(framework, "example_sums", ones, batch)
    with pytest.raises(ConfigError, match="Did you mean 'first'"):
        call(framework, "pool_examples", ones[..., None], batch, by="frist", slots=3)
    with pytest.raises(DataError, match=r"states: found the shape \[2\]"):
        call(framework, "pool_examples", ones, batch, by="mean", slots=3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_helpers_work_on_a_mesh_that_splits_the_tokens(kind):
    mesh, batch = jax.make_mesh((4, 2), ("data", "tokens"), axis_types=(kind, kind)), pipeline("seq2seq")[0]
    batch["logits"] = _rng.standard_normal((4, 16, 32), np.float32)

    def helpers(batch):
        pooled = [on_jax.pool_examples(batch["logits"], batch, by) for by in ("last", "mean")]
        return pooled, on_jax.example_log_probs(batch["logits"], batch), on_jax.seq2seq_masks(batch)

    split = {key: ("data", "tokens") if array.shape[1:2] > (4,) else ("data",) for key, array in batch.items()}
    placed = jax.device_put(batch, {key: NamedSharding(mesh, PartitionSpec(*axes)) for key, axes in split.items()})
    expected = jax.jit(helpers)(batch)
    with jax.set_mesh(mesh):
        found = jax.jit(helpers)(placed)
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-5), found, expected)


@frameworks
@pytest.mark.parametrize("shifted", [False, True])
def test_vitas_labels_are_shifted_exactly_once(framework, shifted):
    ids = [20, 21, 21, 23, 24]
    labels = [-100, 21, 23, 24, -100] if shifted else [-100, -100, 21, 23, 24]
    collator = tiny("vita", length=6, shifted_labels=shifted, loss_weights=True)
    example = {"input_ids": ids, "labels": labels, "loss_weights": np.roll([1, 1, 2, 3, 4], -shifted)}
    logits = _rng.standard_normal((2, 6, 25), np.float32)
    expected = -special.log_softmax(logits[0], -1)[[1, 2, 3], ids[2:]] @ [2, 3, 4] / 3
    assert call(framework, "packed_loss", logits, collator.batch_fn(2)([example])) == pytest.approx(expected, 1e-5)


@dataclass(frozen=True, kw_only=True)
class Shifted(Composite):
    parts = ()

    @property
    def tokens(self):
        return Tokens(length=self.length, shifted_labels=True)


@frameworks
def test_a_users_shifted_labels_are_not_shifted_again(framework):
    examples = [{"input_ids": [20, 21, 22], "labels": [3, -100, 22]}, {"input_ids": [23, 24], "labels": [24, 5]}]
    pipe = Pipeline.from_source(examples, Shifted(length=6), batch_size=2, shuffle=False)
    batch, logits = pipe[0], _rng.standard_normal((2, 6, 25), np.float32)
    assert {key: (array.shape, array.dtype) for key, array in batch.items()} == {
        key: (spec.shape, spec.dtype) for key, spec in pipe.spec.items()
    }
    expected = -special.log_softmax(logits[0], -1)[[0, 2, 3, 4], [3, 22, 24, 5]].mean()
    assert call(framework, "packed_loss", logits, batch) == pytest.approx(expected, 1e-5)
    assert call(framework, "count_loss_tokens", batch) == pipe.loss_tokens(0) == 4
    assert pipe.collator.to_upstream(batch)["labels"].tolist() == [[3, -100, 22], [24, 5, -100]]


@frameworks
def test_shifted_labels_that_do_not_look_so_are_not_shifted_again(framework):
    make = tiny("vita", length=4, shifted_labels=True).batch_fn(1)
    batch = make([{"input_ids": [20, 21, 22], "labels": [-100, -100, 23]}])
    logits = _rng.standard_normal((1, 4, 25), np.float32)
    assert call(framework, "packed_loss", logits, batch) == pytest.approx(-special.log_softmax(logits[0, 2])[23], 1e-5)


@in_xla_process()
def test_a_step_with_the_helpers_compiles_once_and_reads_nothing_back():
    import torch_xla
    from torch_xla.debug import metrics

    for case in ("masked", "spans"):
        model, losses = build(CASES[case][0]).train(), []

        def loss_of(batch, model=model):
            logits = xla.packed_forward(model, batch).logits
            pooled = sum(xla.pool_examples(logits, batch, by).mean() for by in ("first", "last", "mean"))
            return xla.packed_loss(logits, batch) + xla.example_log_probs(logits, batch).mean() + pooled

        batches = list(map(to_tensors, pipeline(case, batch_size=2, epochs=2)))
        expected = [loss_of(batch).item() for batch in batches]
        model.to(torch_xla.device()).tie_weights()
        torch_xla.sync()
        metrics.clear_all()
        for batch in batches:
            model.zero_grad()
            losses.append(loss_of({key: tensor.to(torch_xla.device()) for key, tensor in batch.items()}))
            losses[-1].backward()
            torch_xla.sync()
        assert metrics.counter_value("UncachedCompile") == 1, case
        assert metrics.metric_data("TransferFromDeviceTime") is None and not metrics.executed_fallback_ops(), case
        assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-4), case
