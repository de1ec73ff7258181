"""Trees in stock transformers models, against the stock forward pass on each sequence alone."""

import numpy as np
import pytest
import torch
from random_trees import draw_rows, draw_tree, filled, sequences_of, tree_pipeline
from stock_models import HYBRID, WINDOWS, build, loss_alone
from xla_process import in_xla_process

from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError
from oneshape.sharding import xla
from oneshape.testing import Compilations, assert_packing_is_invisible

CHUNKS = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 8}


def with_gradients(model, loss):
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("mistral", {"sliding_window": 3}), ("gemma3_text", WINDOWS), ("llama4_text", CHUNKS)],
)
def test_the_loss_and_gradients_are_those_of_each_sequence_alone(name, options, attention):
    model = build(name, attention, **options)
    for rows in map(draw_rows, range(3)):
        batch = to_tensors(filled(rows))
        found = xla.packed_loss(model(**xla.model_inputs(batch, model)).logits, batch)
        expected = loss_alone(model, sequences_of(rows))
        torch.testing.assert_close(with_gradients(model, found), with_gradients(model, expected), atol=1e-5, rtol=0)


def test_the_check_holds_each_sequence_against_the_stock_pass():
    model, (pipe, _) = build("mistral", sliding_window=3), tree_pipeline(6)
    assert_packing_is_invisible(model, pipe)

    def by_sequence(model, batch):
        mask = xla.attention_mask(batch["sequence_ids"], window=3)
        return model(batch["input_ids"], attention_mask=mask, position_ids=batch["position_ids"])

    with pytest.raises(AssertionError, match="the outputs differ"):
        assert_packing_is_invisible(model, pipe, forward=by_sequence)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_5_text", HYBRID, "has linear_attention layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "has conv layers"),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 3}, "window of 3 tokens"),
        ("bert", {"is_decoder": True}, "a mask of its own kind"),
        ("paligemma", {}, "a mask of its own kind"),
        ("llama", {"head": "SequenceClassification"}, "pools a whole row"),
    ],
)
def test_a_model_that_cannot_take_a_tree_is_refused_even_for_one_sequence_a_row(name, options, message):
    batch = to_tensors(filled([[draw_tree(np.random.default_rng(0), 1)]]))
    with pytest.raises(ConfigError, match=f"{message}.*Leave out the collator's share_prefixes"):
        xla.packed_forward(build(name, **options), batch)


def test_attention_that_ignores_the_mask_is_refused():
    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ConfigError, match="takes no dense mask"):
        xla.packed_forward(model, to_tensors(filled(draw_rows(0))))


@in_xla_process()
def test_a_step_on_xla_compiles_once():
    import torch_xla

    model, (pipe, sequences) = build("mistral", sliding_window=3, num_hidden_layers=1), tree_pipeline(20, 2)
    expected, count, total, compilations = loss_alone(model, sequences).item(), 0, 0, []
    model.to(torch_xla.device())
    for batch in (loader := xla.XlaLoader(pipe)):
        with Compilations() as compiled:
            model.zero_grad()
            logits = xla.packed_forward(model, batch).logits
            losses = xla.packed_loss(logits, batch, loss_tokens=1), -xla.token_log_probs(logits, batch).sum()
            sum(losses).backward()
            torch_xla.sync()
        total, count = total + np.array([loss.item() for loss in losses]), count + loader.loss_tokens
        compilations.append(compiled.count)
    assert total / count == pytest.approx([expected] * 2, abs=1e-5)
    assert compilations == [1] + [0] * (len(pipe) - 1)
    assert len(pipe) > 2
