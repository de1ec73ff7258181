import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from oneshape import collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding.xla import attention_mask, count_loss_tokens, model_inputs, packed_loss

EOS = 2
DOCUMENTS = [[5, 0, EOS], [*range(8, 17), EOS], [20, 21, EOS, 22, 23, 24, EOS], [EOS], [7, 9, 11, 13, 15, EOS]]
ROWS = [DOCUMENTS[:3], DOCUMENTS[3:], []]
LAYOUTS = ["transformers", "maxtext", "t5x"]
MODELS = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 16},
}


def packed(rows, layout="transformers", length=22):
    collator = collators.get("causal_lm", length=length, pad_id=EOS, layout=layout)
    examples = [[item if isinstance(item, dict) else {"input_ids": item} for item in row] for row in rows]
    return to_tensors(collator.fill([[collator.convert(example) for example in row] for row in examples]))


def tiny(kind, attention="sdpa", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind != "falcon":
        sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(kind, initializer_range=0.3, bos_token_id=1, eos_token_id=EOS, **sizes | options)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def one_by_one(model, layout="transformers"):
    """The loss of the documents as transformers computes it. t5x also predicts each first token, from a 0."""
    documents = [torch.tensor([[0] * (layout == "t5x") + document]) for document in DOCUMENTS]
    losses = [(model(ids, labels=ids).loss, ids.numel() - 1) for ids in documents if ids.numel() > 1]
    return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)


def assert_same_training(model, loss, expected):
    torch.testing.assert_close(loss, expected)
    gradients = (torch.autograd.grad(value, list(model.parameters())) for value in (loss, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", MODELS)
def test_packed_loss_and_gradients_equal_unpacked_ones(kind, attention):
    model, batch = tiny(kind, attention, **MODELS[kind]), packed(ROWS)
    assert_same_training(model, packed_loss(model(**model_inputs(batch, model)).logits, batch), one_by_one(model))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_the_other_layouts_train_the_same(layout):
    model, batch = tiny("llama"), packed(ROWS, layout)
    loss = packed_loss(model(**model_inputs(batch, model)).logits, batch)
    assert_same_training(model, loss, one_by_one(model, layout))


def test_the_comparison_notices_documents_that_see_each_other():
    model, batch = tiny("llama"), packed(ROWS)
    logits = model(batch["input_ids"], position_ids=batch["position_ids"]).logits
    assert abs(packed_loss(logits, batch) - one_by_one(model)) > 0.01


def test_a_window_that_the_model_ignores_is_ignored_and_a_wrapper_is_seen_through():
    model, batch = tiny("llama", sliding_window=2), packed(ROWS)
    logits = model(**model_inputs(batch, torch.nn.Sequential(model))).logits
    torch.testing.assert_close(packed_loss(logits, batch), one_by_one(model))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss_tokens", [None, 0, 7])
def test_filler_gives_zero_in_float32(layout, loss_tokens):
    model, batch = tiny("llama", "eager").bfloat16(), packed([[], []], layout)
    loss = packed_loss(model(**model_inputs(batch, model)).logits, batch, loss_tokens=loss_tokens)
    loss.backward()
    assert (loss.item(), loss.dtype) == (0, torch.float32)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_the_eos_is_trained_where_it_is_the_pad_and_a_prompt_is_not(layout):
    batch = packed([[[5, 0, EOS]], [{"input_ids": [4, 5, 6, EOS], "labels": [-100, -100, 6, EOS]}]], layout, length=5)
    logits = torch.zeros(2, 5, 8, requires_grad=True)
    packed_loss(logits, batch).backward()
    assert (logits.grad < 0).nonzero().tolist() == [[0, 0, 0], [0, 1, EOS], [1, 1, 6], [1, 2, EOS]]
    assert count_loss_tokens(batch) == 4


def test_the_mean_over_replicas_is_the_loss_of_the_whole_batch():
    batch, logits = packed(ROWS), torch.randn(3, 22, 32, generator=torch.Generator().manual_seed(0))
    share = int(count_loss_tokens(batch)) / 3
    replicas = [packed_loss(logits[[row]], packed([ROWS[row]]), loss_tokens=share) for row in range(3)]
    expected = functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    torch.testing.assert_close(sum(replicas) / 3, expected)
    # A share may be below one token.
    torch.testing.assert_close(packed_loss(logits, batch, loss_tokens=0.5), expected * share * 6)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.booleans(), st.none() | st.integers(1, 4))
def test_the_mask_is_its_definition(segments, causal, window):
    expected = np.array(
        [
            [a == b and (j <= i or not causal) and abs(i - j) < (window or 99) for j, b in enumerate(segments)]
            for i, a in enumerate(segments)
        ]
    )
    ids = torch.tensor([segments])
    assert attention_mask(ids, causal=causal, window=window).tolist() == [[expected.tolist()]]
    additive = attention_mask(ids, causal=causal, window=window, dtype=torch.float16)
    assert additive[0, 0].tolist() == np.where(expected, 0, -65504).tolist()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bloom", {}, "takes no position_ids"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "has conv layers"),
        ("data2vec-text", {"is_decoder": True}, "counts positions from its pad id"),
        ("falcon", {"alibi": True}, "2-D attention_mask"),
    ],
)
def test_a_model_that_a_mask_cannot_serve_is_refused(kind, options, message):
    with pytest.raises(ConfigError, match=f"{message}.*packing: none"):
        model_inputs(packed(ROWS), tiny(kind, "eager", **options))


def test_bad_arguments_are_refused():
    batch = packed(ROWS)
    with pytest.raises(DataError, match=r"shape \[3, 21, 32\], expected \[3, 22\]"):
        packed_loss(torch.zeros(3, 21, 32), batch)
    with pytest.raises(DataError, match="expected labels"):
        packed_loss(torch.zeros(3, 22, 32), {"input_ids": batch["input_ids"]})
    with pytest.raises(DataError, match="segment_ids"):
        model_inputs({"input_ids": batch["input_ids"]}, tiny("llama"))
    with pytest.raises(ConfigError, match="expected a transformers model"):
        model_inputs(batch, torch.nn.Linear(1, 1))
    with pytest.raises(ConfigError, match="flex_attention attention, which takes no dense mask"):
        model_inputs(batch, tiny("llama", "flex_attention"))
    with pytest.raises(DataError, match=r"expected \[rows, length\]"):
        attention_mask(batch["segment_ids"][0])
    with pytest.raises(ConfigError, match="float type"):
        attention_mask(batch["segment_ids"], dtype=torch.int32)
