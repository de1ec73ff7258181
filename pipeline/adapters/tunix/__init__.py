"""Trains Tunix's trainers, unmodified, on oneshape's batches."""

import dataclasses
import inspect
import logging
import math
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from oneshape.adapters.seams import TUNIX
from oneshape.adapters.tunix.attention import require_takes_trees, takes_segments, windows_by_position
from oneshape.adapters.tunix.prompts import Prompts, in_parts
from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import ANSWER_LABELS, ANSWER_MASK, RIGHT_ANSWER, SEQUENCE_IDS, SUBTREE_ENDS
from oneshape.core.errors import ConfigError, PositionError
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import JaxLoader, batch_mask, check_hosts_agree

__all__ = ["train"]

logger = logging.getLogger("oneshape")

_KEY = "oneshape"
"""Where a checkpoint's custom metadata has the position."""
_LOSSES = ("loss_fn", "eval_loss_fn")
_TOKENS = {"input_ids", "labels", "position_ids", "segment_ids"}
_TREES = {"input_ids", "labels", "position_ids", SEQUENCE_IDS, SUBTREE_ENDS}
_NO_LOSS = {"row_mask", "source_ids", "example_mask", ANSWER_MASK, ANSWER_LABELS, RIGHT_ANSWER}


def train(trainer: Any, pipe: Pipeline, validation: Pipeline | None = None, **options: Any) -> None:
    """Calls `trainer.train` on a pipeline's batches. The position goes into Tunix's checkpoints, and comes from there.

    Args:
        trainer: A `PeftTrainer` for packed rows of `causal_lm`, a `DPOTrainer` for `padded_pairs`, or a `GRPOLearner`
            for prompts. Call this where you would call its `train`, under the same mesh.
        pipe: The whole pipeline, the same on every host. With gradient accumulation, a batch is a microbatch.
        validation: What Tunix evaluates on.
        **options: For `trainer.train`, such as `skip_jit`.
    """
    pipes = [pipe] if validation is None else [pipe, validation]
    for each in pipes:
        if not isinstance(each, Pipeline):
            raise ConfigError(f"found a {type(each).__name__}, expected a oneshape.Pipeline. See Pipeline.from_config.")
        if each.spec["row_mask"].shape[0] != each.batch_size:
            raise ConfigError("found a shard, expected the whole pipeline. Each host reads only its own rows of that.")
    TUNIX.module("tunix")
    TUNIX.check_version()
    if isinstance(trainer, TUNIX.module("tunix.rl.rl_learner").RLLearner):
        _train_on_prompts(trainer, pipe, validation, options)
        return
    windows: AbstractContextManager[None] = nullcontext()
    if isinstance(trainer, TUNIX.module("tunix.sft.dpo.dpo_trainer").DPOTrainer):
        changes = _for_pairs(trainer, pipes)
    elif isinstance(trainer, TUNIX.module("tunix.sft.peft_trainer").PeftTrainer):
        changes = _for_packed_rows(trainer, pipes)
        windows = windows_by_position(trainer.model, trees=any(SUBTREE_ENDS in each.spec for each in pipes))
    else:
        found = type(trainer).__name__
        raise ConfigError(f"trainer: found a {found}, expected Tunix's PeftTrainer, DPOTrainer or GRPOLearner.")
    if TUNIX.require(trainer, "data_hooks") is not None:
        raise ConfigError("the trainer has data hooks, which would take the pipeline's place. Leave them out.")

    pipe = _resumed(pipe, validation, restored(trainer))
    first, together = trainer.train_steps, trainer.config.gradient_accumulation_steps or 1
    if (stop := first - (-len(pipe) // together)) < (trainer.config.max_steps or 0):
        logger.warning("The data ends after %d of max_steps=%d steps.", stop, trainer.config.max_steps)

    def state(step: int) -> dict[str, Any]:
        return {"position": pipe.position(min((step - first) * together, len(pipe)))}

    with windows, ExitStack() as stack:
        hooks = stack.enter_context(closing(_Hooks(trainer, pipe, validation, together)))
        for name, value in (changes | {"data_hooks": hooks}).items():
            stack.enter_context(TUNIX.replaced(trainer, name, value))
        stack.enter_context(saving(trainer, state))
        trainer.clear_jit_cache()
        # With hooks, Tunix reads neither of these, and does not skip the batches of earlier steps.
        trainer.train((), None if validation is None else [validation], **options)


def _train_on_prompts(learner: Any, pipe: Pipeline, validation: Pipeline | None, options: Mapping[str, Any]) -> None:
    engine = TUNIX.require(learner, "rl_engine")
    actor, saved = engine.actor_trainer, restored(engine.actor_trainer)
    prompts = Prompts(_resumed(pipe, validation, saved), engine, saved["skip"] if saved else 0)
    held_out = None if validation is None else list(Prompts(validation, engine).batches(whole=False))
    first, size = actor.train_steps, engine.cluster_config.training_config.mini_batch_size or pipe.batch_size
    repeats = TUNIX.require(learner, "_num_iterations")()
    # Tunix would otherwise read and discard a microbatch for each that the actor has trained on.
    learner._iter_steps = TUNIX.require(learner, "_last_iter_step")
    with (
        saving(actor, lambda step: prompts.state((step - first) // repeats * size)),
        TUNIX.replaced(learner, "_create_micro_batch_iterator", in_parts),
    ):
        learner.train(prompts.batches(whole=True), held_out, **options)


class _Hooks:
    """Tunix's `DataHooks`: each method gives a batch, or None at the end."""

    def __init__(self, trainer: Any, pipe: Pipeline, validation: Pipeline | None, together: int) -> None:
        self._mesh = TUNIX.module("tunix.sft.peft_trainer").pxla.thread_resources.env.physical_mesh
        self._axes, self._validation = PartitionSpec(*trainer.config.data_sharding_axis), validation
        self._training, self._evaluation = self._batches(pipe, together), self._evaluations()

    def load_next_train_batch(self, trainer: Any) -> Any:
        return next(self._training, None)

    def load_next_eval_batch(self, trainer: Any) -> Any:
        return next(self._evaluation)

    def close(self) -> None:
        self._training.close()
        self._evaluation.close()

    def _evaluations(self) -> Generator[Any, None, None]:
        while self._validation is not None:
            yield from self._batches(self._validation, 1)
            yield None

    def _batches(self, pipe: Pipeline, together: int) -> Generator[Any, None, None]:
        """All batches, then as many of filler as complete the last update. Tunix would not apply a partial one."""
        batch: Any = None
        budget = pipe.collator.budget
        arranged: Any = partial(split_pairs, prompt_length=budget["prompt_tokens"]) if "pairs" in budget else dict
        for batch in pipe if self._mesh.empty else JaxLoader(pipe, self._mesh, self._axes):
            yield arranged(batch)
        full_like = np.full_like if self._mesh.empty else jnp.full_like
        for _ in range(-len(pipe) % together):
            yield arranged({key: full_like(array, pipe.spec[key].pad) for key, array in batch.items()})


def restored(trainer: Any) -> dict[str, Any] | None:
    """What `saving` put into the checkpoint from which the trainer was restored."""
    if not trainer.train_steps:
        return None
    saved = (TUNIX.require(trainer, "_restored_custom_metadata") or {}).get(_KEY)
    if saved is None or saved["step"] != trainer.train_steps:
        raise PositionError(
            f"the trainer is at step {trainer.train_steps}, but has restored no position of oneshape's for that step. "
            "To train its model on the data from the beginning, make a trainer with a new checkpoint_root_directory."
        )
    return saved


def _resumed(pipe: Pipeline, validation: Pipeline | None, saved: Mapping[str, Any] | None) -> Pipeline:
    """What is left to train on, once all hosts have been found to have the same."""
    pipe = pipe if saved is None else pipe.resume(saved["position"])
    for each in [pipe] if validation is None else [pipe, validation]:
        check_hosts_agree(each)
    return pipe


def saving(trainer: Any, state: Callable[[int], dict[str, Any]]) -> AbstractContextManager[None]:
    """Adds the state of a step to its checkpoint. Tunix's own hook for that is not called for the last one."""
    manager = TUNIX.require(trainer, "checkpoint_manager")
    save = TUNIX.require(manager, "save")

    def with_state(step: int, *more: Any, custom_metadata: Mapping[str, Any] | None = None, **options: Any) -> Any:
        metadata = {**(custom_metadata or {}), _KEY: {"step": step, **state(step)}}
        return save(step, *more, custom_metadata=metadata, **options)

    return TUNIX.replaced(manager, "save", with_state)


def _for_packed_rows(trainer: Any, pipes: Sequence[Pipeline]) -> dict[str, Any]:
    """A `PeftTrainer`'s new attributes: its loss's arguments from packed rows, and a loss that passes on segments."""
    peft = TUNIX.module("tunix.sft.peft_trainer")
    if getattr(trainer.gen_model_input_fn, "__module__", None) != peft.__name__:
        raise ConfigError("the trainer has a gen_model_input_fn, but oneshape makes the model's input. Leave it out.")
    stock = TUNIX.require(peft, "_default_loss_fn")
    segmented = takes_segments(trainer.model)
    loss = partial(_packed_loss, stock, segmented) if trainer.loss_fn is stock else trainer.loss_fn
    taken = inspect.signature(loss).parameters
    for pipe in pipes:
        trees = SUBTREE_ENDS in pipe.spec
        _require_arrays(pipe, _TREES if trees else _TOKENS, taken, "causal_lm, in its default layout")
        if trees:
            require_takes_trees(trainer.model)
        if trees and "segment_ids" in taken and loss is trainer.loss_fn:
            raise ConfigError(
                "the trainer's loss takes segment_ids, which a batch with share_prefixes does not have. Leave that "
                "parameter out, and give the model the attention_mask."
            )
        if not trees and segmented and "segment_ids" not in taken:
            raise ConfigError(
                "the trainer's loss has no parameter segment_ids. Add it, and pass it to "
                f"{type(trainer.model).__name__}, whose flash attention and recurrent layers ignore the attention mask "
                "and would mix a row's examples."
            )

    def model_input(batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {key: batch[key] for key in taken if key in batch} | {
            "input_tokens": batch["input_ids"],
            "input_mask": batch["labels"] != IGNORE,
            "positions": batch["position_ids"],
            "attention_mask": batch_mask(batch)[:, 0],
        }

    return {"gen_model_input_fn": model_input} | ({} if loss is trainer.loss_fn else dict.fromkeys(_LOSSES, loss))


def _for_pairs(trainer: Any, pipes: Sequence[Pipeline]) -> dict[str, Any]:
    """A `DPOTrainer`'s new attributes: a loss that leaves out the filler of a last batch."""
    for pipe in pipes:
        budget = pipe.collator.budget
        if SUBTREE_ENDS in pipe.spec:
            raise ConfigError(
                "collator: found share_prefixes, but Tunix's DPO runs each side of a pair in a row of its own. "
                "Use padded_pairs."
            )
        if "prompt_tokens" not in budget or "pair_mask" not in pipe.spec:
            raise ConfigError(f"collator: found {pipe.collator.name}, but this trainer needs padded_pairs.")
        _require_arrays(pipe, {*_TOKENS, "pair_mask"}, (), "padded_pairs")
        for name, key in (("max_prompt_length", "prompt_tokens"), ("max_response_length", "response_tokens")):
            if (found := getattr(trainer.config, name)) not in (None, budget[key]):
                raise ConfigError(f"Tunix's {name}={found} contradicts the collator's {budget[key]}. Make them agree.")
    return pair_losses(trainer)


def pair_losses(trainer: Any) -> dict[str, Any]:
    """A `DPOTrainer`'s losses without filler, unless it has a loss of the user's."""
    stock = TUNIX.require(TUNIX.module("tunix.sft.dpo.dpo_trainer"), "dpo_loss_fn")
    # Flax reads the signature, to pass the arguments by position.
    return dict.fromkeys(_LOSSES, wraps(stock)(partial(_pair_loss, stock))) if trainer.loss_fn is stock else {}


def split_pairs(batch: Mapping[str, Any], prompt_length: int) -> dict[str, Any]:
    """A batch of `padded_pairs` as the six arrays of Tunix's DPO."""
    parts = {"prompt": (0, slice(prompt_length)), "chosen": (0, slice(prompt_length, None))}
    parts["rejected"] = (1, slice(prompt_length, None))
    return {
        f"{part}_{kind}": batch[key][:, side, places]
        for part, (side, places) in parts.items()
        for kind, key in (("ids", "input_ids"), ("mask", "segment_ids"))
    }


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
    segment_ids: jax.Array | None = None,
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
