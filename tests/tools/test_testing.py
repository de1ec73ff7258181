import jax
import numpy as np
import pytest
from flax import nnx
from rows import from_list
from xla_process import in_xla_process

import oneshape
from oneshape.demo.family import sample_pipeline
from oneshape.demo.model import Transformer
from oneshape.testing import assert_packing_is_invisible, guard_compilations


@pytest.fixture(scope="module")
def pipe():
    random = np.random.default_rng(0)
    return from_list(
        [{"input_ids": random.integers(0, 50, n)} for n in (3, 5, 4, 4, 2, 6, 7)], batch_size=2, shuffle=False
    )


@pytest.fixture(scope="module")
def model():
    graph, state = jax.jit(lambda: nnx.split(Transformer(vocabulary=50, length=8, width=32, rngs=nnx.Rngs(0))))()
    keys = ("input_ids", "position_ids", "segment_ids")
    return jax.jit(lambda *arrays: nnx.merge(graph, state)(dict(zip(keys, arrays, strict=True))))


def test_a_sound_model_passes_and_one_that_ignores_segments_or_positions_does_not(pipe, model):
    assert_packing_is_invisible(lambda b: model(b["input_ids"], b["position_ids"], b["segment_ids"]), pipe)
    with pytest.raises(AssertionError, match=r"step 0, row 0, example 1: .* segment_ids"):
        assert_packing_is_invisible(lambda b: model(b["input_ids"], b["position_ids"], b["segment_ids"] * 0), pipe)
    counting_on = np.tile(np.arange(8, dtype=np.int32), (2, 1))
    with pytest.raises(AssertionError, match="example 1"):
        assert_packing_is_invisible(lambda b: model(b["input_ids"], counting_on, b["segment_ids"]), pipe)


@pytest.mark.parametrize("name", ["preference", "qwen2vl", "qwen2vl_dpo", "videoalign", "unidisc", "bagel"])
def test_it_takes_pairs_and_media(name):
    def sum_of_segment(batch):
        same = batch["segment_ids"][..., :, None] == batch["segment_ids"][..., None, :]
        return (same * batch["input_ids"][..., None, :]).sum(-1)

    pipe = sample_pipeline(name, batch_size=4, examples=20)
    assert_packing_is_invisible(sum_of_segment, pipe, rtol=0)
    with pytest.raises(AssertionError):
        assert_packing_is_invisible(lambda batch: batch["input_ids"].cumsum(-1), pipe, rtol=0)


@pytest.mark.xla
def test_it_catches_a_stock_model_that_is_given_a_flat_mask(pipe):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from oneshape.sharding.xla import model_inputs

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).eval()

    def logits(batch, flat_mask):
        batch = {key: torch.from_numpy(array) for key, array in batch.items()}
        mask = {"attention_mask": batch["segment_ids"] > 0} if flat_mask else {}
        return llama(**model_inputs(batch, llama) | mask).logits

    assert_packing_is_invisible(lambda batch: logits(batch, False), pipe)
    with pytest.raises(AssertionError):
        assert_packing_is_invisible(lambda batch: logits(batch, True), pipe)


def test_a_check_that_could_not_fail_is_refused(pipe):
    with pytest.raises(oneshape.ConfigError, match="could not fail"):
        assert_packing_is_invisible(lambda batch: batch["input_ids"], from_list([{"input_ids": [1]}]))
    with pytest.raises(oneshape.ConfigError, match="Return the logits"):
        assert_packing_is_invisible(lambda batch: 1.0, pipe)


def test_the_guard_raises_when_jax_compiles_again():
    def train(lengths, **options):
        step = jax.jit(lambda values: values + 1)
        return len([step(np.zeros(length)) for length in guard_compilations(lengths, **options)])

    assert train([3, 3, 3]) == train([3, 4, 4], warmup=2) == 3
    with pytest.raises(AssertionError, match=r"JAX compiled 1 more .* step 2"):
        train([3, 3, 4])


@in_xla_process()
def test_the_guard_raises_when_torch_xla_compiles_again():
    import torch
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    def train(lengths):
        loader = MpDeviceLoader([torch.zeros(length) for length in lengths], torch_xla.device())
        return len([batch.sin() for batch in guard_compilations(loader)])

    assert train([3, 3, 3]) == 3
    with pytest.raises(AssertionError, match=r"torch_xla compiled 1 more .* step 1"):
        train([5, 6, 6])
