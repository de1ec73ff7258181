"""Checks for your own model and training loop. They work inside or outside a test."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np

from oneshape.collators.base import to_tensors
from oneshape.collators.inputs import IGNORE, as_array
from oneshape.collators.layouts import SEQUENCE_IDS, SUBTREE_ENDS, layout_of
from oneshape.core.errors import ConfigError
from oneshape.core.options import NonNegative, convert
from oneshape.core.spec import ArraySpec, Batch
from oneshape.pipeline import Pipeline

__all__ = ["Compilations", "assert_packing_is_invisible", "guard_compilations"]

T = TypeVar("T")
Fill = Callable[[list[list[Any]]], Batch]
"""Makes a batch from the examples of each row."""


def assert_packing_is_invisible(
    model: Callable[..., Any],
    pipe: Pipeline,
    *,
    step: int = 0,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    forward: Callable[[Any, Any], Any] | None = None,
) -> None:
    """Runs a model on a packed batch and on each of its examples alone, and compares the outputs token by token.

    A transformers model is held against its stock forward pass, which gets an example's ids and media and nothing
    else. That catches wrong masks, wrong positions and media that are lost. Any other model is held against itself, on
    batches of the pipeline's shape with one example a row. That catches only what leaks from one example to another.
    With `share_prefixes`, it is each sequence of a tree that is run alone.

    Args:
        model: A transformers model, bare or wrapped. Or a function from a batch of NumPy arrays to an output for each
            token, such as logits `[B, L, ...]`, in any framework; it must be deterministic, so switch dropout off.
        pipe: The pipeline, or a shard of it.
        step: The batch to use. For a function, some row of it must hold two examples.
        rtol: The tolerance, as in `numpy.allclose`. The defaults suit float32.
        atol: Likewise.
        forward: How your loop runs a transformers model, if not by `packed_forward`: a function from the model and a
            batch of tensors to its output or its logits.
    """
    collator, batch = pipe.collator, pipe[step]
    rows: list[list[Any]] = pipe.examples(step)
    layout, of_transformers = layout_of(batch), forward is not None or _is_transformers(model)
    key = layout.decoder_mask if of_transformers and layout.decoder_mask else layout.segments
    if key not in batch or collator.needs.wrapped:
        raise ConfigError(
            f"{collator.name} does not keep examples apart by segment ids here, so there is nothing to compare."
        )
    fill: Fill = collator.fill
    if layout.ends:
        fill = functools.partial(_paths, batch, pipe.spec)
        rows = [[(row, number + 1) for number in range(numbers.max())] for row, numbers in enumerate(batch[key])]
    if max(map(len, rows)) < (1 if of_transformers else 2):
        raise ConfigError(f"no row of step {step} holds two examples, so the check could not fail. Pick another step.")
    indexes = [batch[name] for name in ("image_index", "video_index", "audio_index") if name in batch]
    if of_transformers and indexes and all((index < 0).all() for index in indexes):
        raise ConfigError(f"step {step} holds no media, so their check could not fail. Pick another step.")
    examples = [example for row in rows for example in row]
    if of_transformers:
        outputs, alone = _against_stock(model, forward, fill, batch, examples, key)
        advice = "the model's own mask and positions are used, and that it gets all of the media"
    else:
        outputs, alone = _outputs(model, batch, key), _one_to_a_row(model, fill, batch, examples, key)
        mask = "batch_mask" if layout.ends else key
        advice = f"attention is masked by {mask}, that the model takes the batch's positions, and that dropout is off"
    for row, held in enumerate(rows):
        sides = _real(outputs[row], batch[key][row])
        for number in range(len(held)):
            for side, whole in enumerate(next(alone)):
                expected = whole[-(batch[key][row] == number + 1).sum() :] if layout.ends else whole
                found, sides[side] = np.split(sides[side], [len(expected)])
                if not np.allclose(found, expected, rtol, atol):
                    gaps = np.abs(found - expected).reshape(len(found), -1).max(axis=1)
                    raise AssertionError(
                        f"step {step}, row {row}, example {number}: packed and alone, the outputs differ by "
                        f"{gaps.max():.3g} at token {gaps.argmax()}. Check that {advice}."
                    )


def guard_compilations(batches: Iterable[T], *, warmup: int = 1) -> Iterator[T]:
    """Yields the batches, and raises once JAX or torch_xla compiles anything after the first `warmup` steps.

        for batch in guard_compilations(loader):
            train_step(batch)

    Everything that the process compiles counts, so keep evaluation and saving out of the loop, or warm them up first.
    A step's compilation is seen when the next batch is asked for, which is when torch_xla's loaders run the step.
    """
    warmup, steps = convert(NonNegative, warmup, "warmup"), 0
    before = _totals()
    for batch in batches:
        before = _checked(before, steps, warmup)
        yield batch
        steps += 1
    _checked(before, steps, warmup)


class Compilations:
    """Counts the programs that JAX and torch_xla compile within `with` blocks, however small, by their own counters."""

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> Self:
        self._before = sum(_totals().values())
        return self

    def __exit__(self, *exception: object) -> None:
        self.count += sum(_totals().values()) - self._before


def _checked(before: dict[str, int], steps: int, warmup: int) -> dict[str, int]:
    now = _totals()
    for runtime, advice in (("JAX", "JAX_EXPLAIN_CACHE_MISSES=1"), ("torch_xla", "PT_XLA_DEBUG_LEVEL=2")):
        if steps > warmup and (more := now[runtime] - before[runtime]) > 0:
            raise AssertionError(
                f"{runtime} compiled {more} more program(s) in step {steps - 1}, counted from 0. "
                f"A shape, a dtype, a sharding or a Python value has changed. Run with {advice} to see which."
            )
    return now


def _totals() -> dict[str, int]:
    """The compilations so far. Neither runtime is started for this."""
    in_torch = 0
    if "torch_xla" in sys.modules:
        from torch_xla.debug import metrics

        in_torch = metrics.counter_value("UncachedCompile") or 0
    return {"JAX": _jax_events()["/jax/core/compile/backend_compile_duration"], "torch_xla": in_torch}


@functools.cache
def _jax_events() -> Counter[str]:
    """One listener serves for good, because jax 0.7 cannot remove one."""
    events: Counter[str] = Counter()
    jax.monitoring.register_event_duration_secs_listener(lambda event, duration_secs, **_: events.update([event]))
    return events


def _is_transformers(model: Any) -> bool:
    """Whether this is a transformers model, bare or wrapped by torch or PEFT. A user's module is a function."""
    wraps = type(model).__module__.startswith(("torch.nn.parallel", "torch._dynamo", "torch.distributed", "peft."))
    return any(hasattr(type(module), "config_class") for module in (model.modules() if wraps else [model]))


def _paths(batch: Batch, spec: Mapping[str, ArraySpec], rows: list[list[tuple[int, int]]]) -> Batch:
    """A batch of trees with one whole sequence a row. Each is given as its row in `batch` and its number there."""
    paths = {key: np.full((len(rows), *array.shape[1:]), spec[key].pad, array.dtype) for key, array in batch.items()}
    for index, [(row, number)] in enumerate(filter(None, rows)):
        last = np.flatnonzero(batch[SEQUENCE_IDS][row] == number)[-1]
        places = np.flatnonzero(batch[SUBTREE_ENDS][row, : last + 1] > last)
        for key, array in batch.items():
            if spec[key].sequence_axis is None:
                paths[key][index] = array[row]
            else:
                paths[key][index, : len(places)] = array[row, places]
        paths["labels"][index, paths[SEQUENCE_IDS][index] != number] = IGNORE
        paths[SEQUENCE_IDS][index, : len(places)], paths[SUBTREE_ENDS][index, : len(places)] = number, len(places)
    return paths


def _one_to_a_row(
    model: Callable[[Batch], Any], fill: Fill, batch: Batch, examples: list[Any], key: str
) -> Iterator[list[np.ndarray]]:
    """A function's outputs for each example, from batches of the same shape."""
    count = len(batch[key])
    for start in range(0, len(examples), count):
        rows = [[example] for example in examples[start : start + count]]
        unpacked = {name: np.zeros_like(array) for name, array in batch.items()}
        unpacked |= fill(rows + [[]] * (count - len(rows)))
        outputs = _outputs(model, unpacked, key)
        yield from (_real(outputs[row], unpacked[key][row]) for row in range(len(rows)))


def _against_stock(
    model: Any, forward: Any, fill: Fill, batch: Batch, examples: list[Any], key: str
) -> tuple[np.ndarray, Iterator[list[np.ndarray]]]:
    """A transformers model's outputs for the batch, and those of its stock forward pass for each example."""
    import torch

    from oneshape.sharding.models.alone import stock_outputs, token_outputs
    from oneshape.sharding.models.forward import packed_forward
    from oneshape.sharding.models.registry import stock_model

    def tensors(arrays: Batch) -> dict[str, Any]:
        return {name: tensor.to(device) for name, tensor in to_tensors(arrays).items()}

    device, modes = stock_model(model).device, {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            packed = _outputs(
                lambda arrays: token_outputs((forward or packed_forward)(model, tensors(arrays))), batch, key
            )
            alone = [stock_outputs(model, tensors(fill([[example]]))) for example in examples]
    finally:
        for module, training in modes.items():
            module.training = training
    return packed, ([side.float().cpu().numpy() for side in sides] for sides in alone)


def _outputs(model: Callable[[Batch], Any], batch: Batch, key: str) -> np.ndarray:
    output = model({name: array.copy() for name, array in batch.items()})
    found = as_array(output, "the output") if hasattr(output, "detach") else np.asarray(output)
    if found.shape[: batch[key].ndim] != batch[key].shape:
        raise ConfigError(
            f"the model returned a {type(output).__name__} of shape {list(found.shape)}, expected an array that "
            f"begins with {list(batch[key].shape)}. Return the logits or the hidden states."
        )
    return found


def _real(outputs: np.ndarray, segments: np.ndarray) -> list[np.ndarray]:
    """The outputs at a row's real tokens: one array, or two where a pair's sides lie side by side."""
    if segments.ndim == 1:
        return [outputs[segments > 0].astype(np.float32)]
    return [real for side in zip(outputs, segments, strict=True) for real in _real(*side)]
