"""What Tunix's losses need so that packing and filler change nothing."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp

from oneshape.adapters.seams import TUNIX
from oneshape.collators.inputs import IGNORE
from oneshape.core.errors import ConfigError
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import attention_mask

_TOKENS = {"input_ids", "labels", "position_ids", "segment_ids"}
_NO_LOSS = {"row_mask", "source_ids", "example_mask"}


def for_packed_rows(trainer: Any, pipes: Sequence[Pipeline]) -> dict[str, Any]:
    """A `PeftTrainer`'s new attributes: its loss's arguments from packed rows, and a loss that passes on segments."""
    peft = TUNIX.module("tunix.sft.peft_trainer")
    if getattr(trainer.gen_model_input_fn, "__module__", None) != peft.__name__:
        raise ConfigError("the trainer has a gen_model_input_fn, but oneshape makes the model's input. Leave it out.")
    stock = TUNIX.require(peft, "_default_loss_fn")
    segmented = "segment_ids" in inspect.signature(trainer.model.__call__).parameters
    loss = partial(_packed_loss, stock, segmented) if trainer.loss_fn is stock else trainer.loss_fn
    taken = inspect.signature(loss).parameters.keys()
    for pipe in pipes:
        _require_arrays(pipe, _TOKENS, taken, "causal_lm, in its default layout")
    if segmented and "segment_ids" not in taken:
        raise ConfigError(
            f"the trainer's loss has no parameter segment_ids. Add it, and pass it to {type(trainer.model).__name__}, "
            "whose flash attention and recurrent layers ignore the attention mask and would mix a row's examples."
        )

    def model_input(batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {key: batch[key] for key in taken if key in batch} | {
            "input_tokens": batch["input_ids"],
            "input_mask": batch["labels"] != IGNORE,
            "positions": batch["position_ids"],
            "attention_mask": attention_mask(batch["segment_ids"])[:, 0],
        }

    return {"gen_model_input_fn": model_input} | ({} if loss is trainer.loss_fn else _as_losses(loss))


def for_pairs(trainer: Any, pipes: Sequence[Pipeline]) -> dict[str, Any]:
    """A `DPOTrainer`'s new attributes: a loss that leaves out the filler of an epoch's last batch."""
    for pipe in pipes:
        budget = pipe.collator.budget
        if "prompt_tokens" not in budget or "pair_mask" not in pipe.spec:
            raise ConfigError(f"collator: found {pipe.collator.name}, but this trainer needs padded_pairs.")
        _require_arrays(pipe, {*_TOKENS, "pair_mask"}, (), "padded_pairs")
        for name, key in (("max_prompt_length", "prompt_tokens"), ("max_response_length", "response_tokens")):
            if (found := getattr(trainer.config, name)) not in (None, budget[key]):
                raise ConfigError(f"Tunix's {name}={found} contradicts the collator's {budget[key]}. Make them agree.")
    stock = TUNIX.require(TUNIX.module("tunix.sft.dpo.dpo_trainer"), "dpo_loss_fn")
    # Flax reads the signature, to pass the arguments by position.
    return _as_losses(wraps(stock)(partial(_pair_loss, stock))) if trainer.loss_fn is stock else {}


def split_pairs(batch: Mapping[str, Any], prompt_length: int) -> dict[str, Any]:
    """A batch of `padded_pairs` as the six arrays of Tunix's DPO."""
    parts = {"prompt": (0, slice(prompt_length)), "chosen": (0, slice(prompt_length, None))}
    parts["rejected"] = (1, slice(prompt_length, None))
    return {
        f"{part}_{kind}": batch[key][:, side, places]
        for part, (side, places) in parts.items()
        for kind, key in (("ids", "input_ids"), ("mask", "segment_ids"))
    }


def _as_losses(loss: Callable[..., Any]) -> dict[str, Any]:
    return {"loss_fn": loss, "eval_loss_fn": loss}


def _require_arrays(pipe: Pipeline, needed: set[str], taken: Collection[str], family: str) -> None:
    if not needed <= pipe.spec.keys() or ("pair_mask" in pipe.spec) != ("pair_mask" in needed):
        raise ConfigError(f"collator: found the arrays {', '.join(pipe.spec)}, but this trainer needs {family}.")
    if ignored := sorted(pipe.spec.keys() - needed - _NO_LOSS - set(taken)):
        raise ConfigError(
            f"collator: found {', '.join(ignored)} in its batches, which the trainer's loss would ignore. "
            "Leave out the option that adds it, or use a loss with a parameter of that name."
        )


def _packed_loss(
    stock: Callable[..., Any],
    segmented: bool,
    model: Any,
    input_tokens: jax.Array,
    input_mask: jax.Array,
    positions: jax.Array,
    attention_mask: jax.Array,
    segment_ids: jax.Array,
    loss_weights: jax.Array | None = None,
) -> Any:
    """Tunix's loss. As in `packed_loss`, weights multiply each token's loss and leave the divisor as it is."""
    model = partial(model, segment_ids=segment_ids) if segmented else model
    if loss_weights is None:
        return stock(model, input_tokens, input_mask, positions, attention_mask)
    output = stock(model, input_tokens, loss_weights, positions, attention_mask)
    loss = dataclasses.replace(output.primary_loss, denominator=input_mask[:, 1:].sum())
    return dataclasses.replace(output, primary_loss=loss)


def _pair_loss(stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Tunix's loss, whose sums and counts include filler. Both sides of that have a log-probability of 0."""
    output, options = stock(*given, **named), inspect.signature(stock).bind(*given, **named).arguments
    filler = jnp.sum(~jnp.any(options["train_example"].completion_mask, axis=-1)) / 2

    def without_filler(metric: Any, each: float) -> Any:
        total, count = metric.unreduced_sum - each * filler, metric.denominator - filler
        return dataclasses.replace(metric, unreduced_sum=total, denominator=count)

    tie = {"or_loss": math.log(2), "odds_ratio": 1}
    scale = options["lambda_orpo"] if options["algorithm"] == "orpo" else 1
    return dataclasses.replace(
        output,
        primary_loss=without_filler(output.primary_loss, scale * math.log(2)),
        aux_metrics={name: without_filler(metric, tie.get(name, 0)) for name, metric in output.aux_metrics.items()},
    )
