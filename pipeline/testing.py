"""Checks for your own model and training loop. They work inside or outside a test."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np

from oneshape.collators.errors import ConfigError
from oneshape.collators.examples import Example
from oneshape.collators.inputs import as_array
from oneshape.collators.layouts import layout_of
from oneshape.collators.options import NonNegative, convert
from oneshape.collators.spec import Batch
from oneshape.pipeline import Pipeline

__all__ = ["Compilations", "assert_packing_is_invisible", "guard_compilations"]

T = TypeVar("T")


def assert_packing_is_invisible(
    model: Callable[[Batch], Any], pipe: Pipeline, *, step: int = 0, rtol: float = 1e-3, atol: float = 1e-4
) -> None:
    """Runs a model on a packed batch and on its examples one to a row, and compares the outputs token by token.

    This catches an attention kernel that ignores segment ids, and positions that do not restart. Every batch that the
    model gets has the pipeline's one shape.

    Args:
        model: From a batch of NumPy arrays to an output for each token, such as logits `[B, L, ...]`, in any framework.
            It must be deterministic, so switch dropout off.
        pipe: The pipeline, or a shard of it.
        step: The batch to use. Some row of it must hold two examples.
        rtol: The tolerance, as in `numpy.allclose`. The defaults suit float32.
        atol: Likewise.
    """
    collator, batch, rows = pipe.collator, pipe[step], pipe.examples(step)
    key = layout_of(batch).segments
    if key not in batch or collator.needs.wrapped:
        raise ConfigError(
            f"{collator.name} does not keep examples apart by segment ids here, so there is nothing to compare."
        )
    if max(map(len, rows)) < 2:
        raise ConfigError(f"no row of step {step} holds two examples, so the check could not fail. Pick another step.")
    outputs = _outputs(model, batch, key)
    packed = [_real(outputs[row], batch[key][row]) for row in range(len(rows))]
    read = [[0] * len(sides) for sides in packed]
    places = [(row, number, example) for row, examples in enumerate(rows) for number, example in enumerate(examples)]
    for start in range(0, len(places), len(rows)):
        chosen = places[start : start + len(rows)]
        alone: list[list[Example]] = [[example] for *_, example in chosen]
        unpacked = {name: np.zeros_like(array) for name, array in batch.items()}
        unpacked |= collator.fill(alone + [[]] * (len(rows) - len(alone)))
        outputs = _outputs(model, unpacked, key)
        for index, (row, number, _) in enumerate(chosen):
            for side, expected in enumerate(_real(outputs[index], unpacked[key][index])):
                found = packed[row][side][read[row][side] :][: len(expected)]
                read[row][side] += len(expected)
                if not np.allclose(found, expected, rtol, atol):
                    raise AssertionError(_difference(found, expected, f"step {step}, row {row}, example {number}", key))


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


def _difference(found: np.ndarray, expected: np.ndarray, place: str, key: str) -> str:
    gaps = np.abs(found - expected).reshape(len(found), -1).max(axis=1)
    return (
        f"{place}: packed and alone, the outputs differ by {gaps.max():.3g} at token {gaps.argmax()}. "
        f"Check that attention is masked by {key}, that the model takes the batch's positions, and that dropout is off."
    )
