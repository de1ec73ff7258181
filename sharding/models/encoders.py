"""The models with an encoder of text or sound: BERT and T5 with their kin, and Whisper."""

import inspect
from typing import Any

import torch

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding.models.inputs import layer_masks, text_arrays
from oneshape.sharding.models.limits import mask_dtype, refuse_masked
from oneshape.sharding.models.registry import Arguments, Inputs, amended, register_model, replaced, stock_model, under
from oneshape.sharding.packed.on_torch import Tensors, attention_mask, seq2seq_masks


@register_model("bert", "albert", "distilbert", "electra", "modernbert")
def bert_inputs(model: Any, batch: Tensors) -> Arguments:
    """Every token of an example sees all the others."""
    ids, positions, segments = text_arrays(model, batch)
    causal = bool(getattr(model.config, "is_decoder", False))
    if causal:
        refuse_masked(model, batch)

    def mask(window: int | None) -> torch.Tensor:
        # ModernBERT's window is the greatest distance at which a token is still seen.
        return attention_mask(segments, causal=causal, window=window and window + 1)

    arguments = {
        "input_ids": ids,
        "position_ids": positions.long(),
        "attention_mask": layer_masks(model, mask, positions),
    }
    if "token_type_ids" in batch and "token_type_ids" in inspect.signature(model.forward).parameters:
        arguments["token_type_ids"] = batch["token_type_ids"].long()
    return arguments | ({"use_cache": False} if causal else {})


@register_model("roberta", "xlm-roberta", "camembert")
def roberta_inputs(model: Any, batch: Tensors) -> Arguments:
    """These count positions from the pad id on, and pass over any token that has that id."""
    (ids, _, segments), pad = text_arrays(model, batch), model.config.pad_token_id
    counted = (ids != pad) & (segments > 0)
    counts = (attention_mask(segments)[:, 0] & counted[:, None, :]).sum(-1)
    return bert_inputs(model, batch) | {"position_ids": counts * counted + pad}


@register_model("t5", "mt5")
def t5_inputs(model: Any, batch: Tensors) -> Inputs:
    """Their positions are relative, so masks alone keep the examples apart."""
    if not any(vars(module).get("is_decoder") for module in model.modules()):
        ids, _, segments = text_arrays(model, batch)
        return {"input_ids": ids, "attention_mask": attention_mask(segments, causal=False, dtype=mask_dtype(model))}
    if not layout_of(batch).encoder:
        raise ConfigError(
            f"{type(model).__name__} has an encoder and a decoder, but the batch has no segments for each. "
            "Use the collator seq2seq."
        )
    if type(model).__name__.endswith("ForSequenceClassification"):
        raise ConfigError(f"{type(model).__name__} pools a whole row. Use its base_model with pool_examples.")
    layout, (encoder, decoder, cross) = layout_of(batch), seq2seq_masks(batch, dtype=mask_dtype(model))
    arguments = {
        "input_ids": batch[layout.encoder[0]],
        "attention_mask": encoder,
        "decoder_input_ids": batch[layout.ids],
        "decoder_attention_mask": decoder,
        "use_cache": False,
    }
    # The model would give the encoder's own mask to cross-attention too.
    return under(amended(model.decoder, lambda _: {"encoder_attention_mask": cross}), arguments)


def whisper_inputs(batch: Tensors, model: torch.nn.Module) -> dict[str, Any]:
    """`input_features`, `decoder_input_ids`, `use_cache=False` and a `[B, 1, L, L]` `decoder_attention_mask`.

    Given a 2-D mask or none, transformers reads values back from the device to build its own, which splits the step
    into several graphs. There are no `labels`, since the model's own loss is NaN for a batch of filler.

    Args:
        batch: Of the `whisper` family.
        model: The model, bare or wrapped.
    """
    keys = ("input_features", "decoder_input_ids", "decoder_attention_mask")
    if not all(key in batch for key in keys):
        raise DataError(f"the batch has the keys {sorted(batch)}, expected {', '.join(keys)}. Pass a whisper batch.")
    stock = stock_model(model)
    dtype = stock.dtype if stock.config._attn_implementation == "eager" else torch.bool
    return {
        "input_features": batch["input_features"].to(stock.dtype),
        "decoder_input_ids": batch["decoder_input_ids"],
        "decoder_attention_mask": attention_mask(batch["decoder_attention_mask"].int(), dtype=dtype),
        "use_cache": False,
    }


@register_model("whisper", reads=["input_features"])
def _whisper(model: Any, batch: Tensors) -> Inputs:
    arguments = whisper_inputs(batch, model)
    if not (model.training and model.config.apply_spec_augment):
        return arguments
    # The stock method indexes by a random mask, whose count is a shape. So it is run on the host, on ones.
    features = arguments["input_features"]
    kept = model.base_model._mask_input_features(torch.ones(features.shape, dtype=torch.bool)).to(features.device)
    return under(replaced(model.base_model, "_mask_input_features", lambda features, **_: features * kept), arguments)
