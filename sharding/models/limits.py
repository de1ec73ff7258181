"""Why a mask and positions are not enough for a model. Most reasons are read from its configuration and its classes."""

import inspect
from collections.abc import Container
from typing import Any

import torch

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError

_MASKED = ("full_attention", "sliding_attention", "chunked_attention")
# Nothing in the configurations of these tells what is wrong. They were found by comparing with the stock forward pass.
_BY_NAME = {"moshi": "numbers the tokens of a row by itself", "openai-gpt": "takes only a 2-D attention_mask"}
_SEE_PADDING = ("convbert", "cpmant", "fnet", "funnel", "mobilebert", "nystromformer", "prophetnet", "xlnet", "yoso")


def layer_kinds(config: Any) -> list[str]:
    """The kinds of layer in a language model, under transformers' names."""
    if getattr(config, "layer_types", None):
        return sorted(set(config.layer_types))
    # A checkpoint's configuration may hold a window that its class, and so its model, knows nothing of.
    slides = hasattr(type(config), "sliding_window") and config.sliding_window
    return ["sliding_attention" if slides else "full_attention"]


def is_causal(model: Any) -> bool:
    """Whether the model's own mask hides from each token the label that it is to predict."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = model.config.get_text_config()
    if model.config.model_type == "paligemma":  # Only its prefix is seen in both directions.
        return True
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    flags = [module.is_causal for module in model.modules() if "is_causal" in vars(module)]
    return any(flags) or not flags or model.can_generate()


def refuse_masked(model: Any, batch: Container[str]) -> None:
    """For a causal model: raises if the batch is of `masked_lm`."""
    if layout_of(batch).masked:
        raise ConfigError(
            f"{type(model).__name__} is causal, but the batch is of masked_lm, whose tokens are to see in both "
            "directions. Use an encoder, or the collator causal_lm."
        )


def why_not_packed(model: Any, length: int) -> str | None:
    """What would tell an example in a row of this length that it is not alone there, whatever the mask."""
    config = model.config.get_text_config()
    if others := [kind for kind in layer_kinds(config) if kind not in _MASKED]:
        return f"has {others[0]} layers, which a mask does not stop"
    if getattr(model, "_is_stateful", False):
        return "has recurrent layers, which a mask does not stop"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "takes no position_ids"
    if any(hasattr(type(module), "create_position_ids_from_input_ids") for module in model.modules()):
        return "counts positions from its pad id"
    if getattr(config, "alibi", False):
        return "takes its positions from a 2-D attention_mask"
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        return f"scales attention by a token's place in the row once rows have {config.floor_scale} tokens"
    return _BY_NAME.get(config.model_type)


def why_no_trees(model: Any, length: int) -> str | None:
    """What else would tell a token of a tree that other branches lie between it and its prefix."""
    config = model.config.get_text_config()
    if "local" in getattr(config, "attention_layers", ()) and length > config.window_size:
        return f"measures its window of {config.window_size} tokens along the row"
    return None


def refuse_trees(model: Any, batch: Container[str], reason: str) -> None:
    """Raises if the batch is of trees."""
    if layout_of(batch).ends:
        raise ConfigError(
            f"{type(model).__name__} {reason}, so it cannot take sequences that share their first tokens. "
            "Leave out the collator's share_prefixes."
        )


def require_fixed_shape_serves(model: Any, length: int) -> None:
    """Refuses a model for which an example depends on the padding or on the other rows, even if it is not packed."""
    config = model.config.get_text_config()
    if config.model_type in _SEE_PADDING:
        raise ConfigError(
            f"{type(model).__name__} lets a token see the padding of its row, so an example would not be treated as "
            "if it were alone. Choose another model, or call this one yourself."
        )
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = settings.get("rope_type") or ""
        if kind == "longrope":
            limit = settings["original_max_position_embeddings"]
        elif "dynamic" in kind:
            limit = config.max_position_embeddings
        else:
            continue
        if length > limit:
            raise ConfigError(
                f"{type(model).__name__} has {kind} rotary positions, which change for a whole batch once one example "
                f"passes {limit} tokens, and a row has {length}. Set the collator's length to {limit} or less."
            )


def require_still_tied(model: Any) -> None:
    """Refuses to train a model whose shared embeddings have become two, as they do on the way to an XLA device."""
    if model.device.type == "xla" and model.training and getattr(model.config, "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        table = model.get_input_embeddings() if type(head) is torch.nn.Linear else None
        weights = [getattr(layer, "_parameters", {}).get("weight") for layer in (head, table)]
        if all(weight is not None and weight.requires_grad for weight in weights) and weights[0] is not weights[1]:
            raise ConfigError(
                f"{type(model).__name__} shares its embeddings, but moving it to XLA has made them two. Call "
                "model.tie_weights() after .to(device), and before you make the optimiser."
            )


def mask_dtype(model: Any) -> torch.dtype:
    """The dtype of the dense mask that the language model's attention takes."""
    attention = model.config.get_text_config()._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise ConfigError(
            f"{type(model).__name__} uses {attention} attention, which takes no dense mask. "
            "Load it with attn_implementation='sdpa' or 'eager', or give your kernel the segment ids."
        )
    return model.dtype if attention == "eager" else torch.bool


def require_unpacked(model: Any, segment_ids: torch.Tensor, reason: str) -> None:
    """Raises unless each row holds at most one example, at its start. This reads the segment ids to the host."""
    segments = segment_ids.cpu()
    first = segments[:, :1]
    if ((segments != first) & (segments != 0)).any():
        found = "several examples" if (segments.diff() != 0).logical_and(segments[:, :-1] != 0).any() else ""
        raise ConfigError(
            f"{type(model).__name__} {reason}, so an example in a row with {found or 'padding before it'} would not "
            "be treated as if it were alone. Use packing: none, with padding on the right."
        )
