"""T5 and its kin. Their positions are relative, so masks alone keep the examples apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError
from oneshape.sharding.xla.hooks import Arguments, amended
from oneshape.sharding.xla.limits import mask_dtype
from oneshape.sharding.xla.model import Tensors, attention_mask
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.seq2seq import seq2seq_masks
from oneshape.sharding.xla.text import text_arrays


@register_model("t5", "mt5")
def inputs(model: Any, batch: Tensors) -> Inputs:
    if not any(vars(module).get("is_decoder") for module in model.modules()):
        ids, _, segments = text_arrays(batch)
        return {"input_ids": ids, "attention_mask": attention_mask(segments, causal=False, dtype=mask_dtype(model))}
    if not layout_of(batch).encoder:
        raise ConfigError(
            f"{type(model).__name__} has an encoder and a decoder, but the batch has no segments for each. "
            "Use the collator seq2seq."
        )
    if type(model).__name__.endswith("ForSequenceClassification"):
        raise ConfigError(f"{type(model).__name__} pools a whole row. Use its base_model with pool_examples.")
    return _with_cross_mask(model, batch)


@contextmanager
def _with_cross_mask(model: Any, batch: Tensors) -> Iterator[Arguments]:
    """The model would give the encoder's own mask to cross-attention too."""
    layout, (encoder, decoder, cross) = layout_of(batch), seq2seq_masks(batch, dtype=mask_dtype(model))
    with amended(model.decoder, lambda _: {"encoder_attention_mask": cross}):
        yield {
            "input_ids": batch[layout.encoder[0]],
            "attention_mask": encoder,
            "decoder_input_ids": batch[layout.ids],
            "decoder_attention_mask": decoder,
            "use_cache": False,
        }
