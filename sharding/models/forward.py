"""Runs a stock transformers model on a packed batch, or says why that cannot be done."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from oneshape.collators.layouts import PLACES, layout_of
from oneshape.core.errors import ConfigError
from oneshape.sharding.models import encoders, gemma4, limits, qwen_vl, tiles  # noqa: F401  (these register models)
from oneshape.sharding.models.inputs import text_inputs
from oneshape.sharding.models.registry import MODELS, Entry, Inputs, amended, stock_model
from oneshape.sharding.models.static import use_static_experts, use_xla_checkpointing
from oneshape.sharding.packed.on_torch import Tensors, local, normalize_pixels

_MEDIA = ("pixel_values", "pixel_values_videos", "images", "doclm_images", "input_features", "audios")
_MASKS = ("attention_modes",)
_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")


def packed_forward(model: torch.nn.Module, batch: Tensors, **options: Any) -> Any:
    """The model's usual output for a packed batch, in which each example is treated as if it were alone.

    Shapes are static, so torch_xla compiles once. The model gets no labels: pass `logits` to `packed_loss`. A model or
    a batch for which the result would be wrong is refused.

    Args:
        model: A transformers model, bare or wrapped by DDP or PEFT.
        batch: As the loader gave it. Where the sides of a pair have an axis of their own, so have the logits.
        **options: More arguments of the model, such as `output_hidden_states=True`. With `output_router_logits`, here
            or in the configuration, `aux_loss` is the load-balancing loss of the batch's real tokens.
    """
    stock, layout, batch = stock_model(model), layout_of(batch), _own_rows(batch)
    if isinstance(model, torch.nn.DataParallel):
        raise ConfigError("DataParallel would split the text from its media and masks. Use one process a device.")
    sides = layout.segments in batch and batch[layout.segments].ndim == 3
    batch = _sides_as_rows(batch) if sides else batch
    inputs = _inputs(stock, batch)
    with inputs if isinstance(inputs, AbstractContextManager) else nullcontext(inputs) as arguments:
        if taken := [name for name in options if name in (*arguments, "labels", "attention_mask", "position_ids")]:
            raise ConfigError(f"found the argument {taken[0]}, which is for packed_forward to decide. Leave it out.")
        if _balances_load(stock, options):
            # The head weighs the routers' choices by its 2-D mask, so only the layers under it get the real one.
            real, masks = batch[layout.segments] > 0, arguments.get("attention_mask")
            with amended(stock.base_model, lambda _: {"attention_mask": masks}):
                output = model(**arguments | {"attention_mask": real | ~real.any()}, **options)
        else:
            output = model(**arguments, **options)
    if _balances_load(stock, options) and isinstance(getattr(output, "aux_loss", None), torch.Tensor):
        output.aux_loss = output.aux_loss * real.any()
    return _rows_as_sides(output) if sides else output


def model_inputs(batch: Tensors, model: torch.nn.Module) -> dict[str, Any]:
    """The arguments with which a stock transformers model treats each packed example as if it were alone.

    For a language model they are `input_ids`, `position_ids`, `use_cache=False` and the `attention_mask` that it needs:
    bool for sdpa, additive for eager attention, with its sliding window, and one for each kind of layer where it has
    several. There are no `labels`: pass the logits to `packed_loss`. What arguments alone cannot do, such as merging
    images, is refused here and done by `packed_forward`.

    Args:
        batch: In any `causal_lm` layout.
        model: The model, bare or wrapped. One whose examples a mask cannot keep apart is refused.
    """
    stock, batch = stock_model(model), _own_rows(batch)
    inputs = _inputs(stock, batch)
    if isinstance(inputs, AbstractContextManager):
        lost = " and ".join(media_of(batch)) or "mask"
    elif _balances_load(stock, {}):
        lost = "padding, in its load-balancing loss,"
    else:
        return inputs
    raise ConfigError(
        f"arguments alone cannot make {type(stock).__name__} treat this batch's {lost} as it should. "
        "Call packed_forward(model, batch)."
    )


def media_of(batch: Tensors) -> list[str]:
    """The keys of a batch's media. Slots of a user's own family go by their index, if it has a mask of that name."""
    stems = [key.removesuffix("_index") for key in batch if key.endswith("_index")]
    own = [stem for stem in stems if stem not in ("image", "video", "audio") and f"{stem}_mask" in batch]
    return [key for key in _MEDIA if key in batch] + [f"{stem}_index" for stem in own]


def _own_rows(batch: Tensors) -> Tensors:
    """A stock model takes plain tensors, with whole rows."""
    places = (place for array in batch.values() for place in getattr(array, "placements", ()))
    if PLACES in batch or any(place.is_shard() and place.dim for place in places):
        raise ConfigError(
            "batch: its rows are cut or in the zigzag order, which a stock model cannot follow. Split only the rows."
        )
    return {key: local(array) for key, array in batch.items()}


def _inputs(model: Any, batch: Tensors) -> Inputs:
    entry = MODELS.get(model.config.model_type, Entry(text_inputs))
    if unread := [key for key in (*media_of(batch), *_MASKS) if key in batch and key not in entry.reads]:
        raise ConfigError(
            f"{type(model).__name__} would ignore the batch's {' and '.join(unread)}. Leave that out of the collator, "
            f"or say how the model takes it, with register_model({model.config.model_type!r}, reads={unread})."
        )
    limits.require_still_tied(model)
    use_static_experts(model)
    use_xla_checkpointing(model)
    inputs = entry.inputs(model, normalize_pixels(batch))
    if type(model).__name__.endswith(_POOLING_HEADS):
        reason = "pools a whole row (its base_model has an output for each token)"
        limits.refuse_trees(model, batch, reason)
        limits.require_unpacked(model, batch[layout_of(batch).segments], reason)
    return inputs


def _balances_load(model: Any, options: dict[str, Any]) -> bool:
    configured = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(options.get("output_router_logits", configured)) and model.base_model is not model


def _sides_as_rows(batch: Tensors) -> Tensors:
    """The batch with `[2 * B, L]` in place of `[B, 2, L]`. The media stay as they are, to be encoded once."""
    shape = batch["segment_ids"].shape
    of_tokens = [key for key, array in batch.items() if array.shape == shape and not key.endswith("patch_segment_ids")]
    return {**batch, **{key: batch[key].flatten(0, 1) for key in (*of_tokens, "position_ids")}}


def _rows_as_sides(output: Any) -> Any:
    for key in {"logits", "last_hidden_state"} & output.keys():
        output[key] = output[key].unflatten(0, (-1, 2))
    if "hidden_states" in output:
        output["hidden_states"] = tuple(states.unflatten(0, (-1, 2)) for states in output["hidden_states"])
    return output
