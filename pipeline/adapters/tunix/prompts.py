"""Prompts as Tunix's RL learners take them: strings, beside the columns for the reward functions."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from oneshape.collators.base import Example
from oneshape.collators.inputs import IGNORE
from oneshape.core.errors import ConfigError, DataError
from oneshape.pipeline import Pipeline

Columns = dict[str, np.ndarray]

_ARRAYS = {"input_ids", "labels", "position_ids", "segment_ids", "row_mask"}


class Prompts:
    """A pipeline's examples in batches that are all full. Tunix has no filler, so a batch may span two epochs.

    Args:
        pipe: One prompt a row.
        engine: Tunix's `RLEngine`.
        skip: The prompts at the start of `pipe` that have been trained on.
    """

    def __init__(self, pipe: Pipeline, engine: Any, skip: int = 0) -> None:
        self._pipe, self._tokenizer, self._skip = pipe, engine.tokenizer, skip
        self._starts = [-skip]  # For each step that was read, and the next, the prompts that were given before it.
        if pipe.tokenizer is None or pipe.spec.keys() - {"source_ids"} != _ARRAYS:
            raise ConfigError(
                f"found the arrays {', '.join(pipe.spec)}, but Tunix takes prompts as strings. Set a `tokenizer`, and "
                "give the collator only its `length`. A source's `keep_columns` go to the reward functions."
            )
        if not len(pipe):
            raise DataError("no prompt is left to train on. Raise `epochs`.")
        first = _examples(pipe, 0)[0]["input_ids"]
        added = max(0, len(self._encoded(self._text(first))) - len(first))
        rollouts = engine.cluster_config.rollout_config
        most = min(each.max_prompt_length for each in (rollouts.values() if isinstance(rollouts, dict) else [rollouts]))
        if (length := pipe.spec["input_ids"].shape[1]) + added > most:
            raise ConfigError(
                f"collator.length: found {length}, expected at most {most - added}, as Tunix compiles again for a "
                f"prompt of more than max_prompt_length={most} tokens{', and adds a BOS' * bool(added)}."
            )

    def batches(self, *, whole: bool) -> Iterator[Columns]:
        """The batches. With `whole`, the run's first prompts come again to complete the last one."""
        waiting: list[Example] = []
        size, skip = self._pipe.batch_size, self._skip
        for step in range(len(self._pipe)):
            examples = _examples(self._pipe, step)
            self._starts.append(self._starts[-1] + len(examples))
            waiting, skip = [*waiting, *examples[skip:]], max(0, skip - len(examples))
            if len(waiting) >= size:
                yield self._columns(waiting[:size])
                waiting = waiting[size:]
        if waiting and whole:
            run = Pipeline(self._pipe._schedule.restarted(size))
            again = (example for step in range(len(run)) for example in _examples(run, step))
            waiting += itertools.islice(itertools.cycle(again), size - len(waiting))
        if waiting:
            yield self._columns(waiting)

    def state(self, count: int) -> dict[str, Any]:
        """What resumes after this many of the prompts that were given."""
        step = bisect.bisect_right(self._starts, count) - 1
        # Prompts that only completed the last batch take nothing from an epoch that is added later.
        skip = count - self._starts[step] if step < len(self._pipe) else 0
        return {"position": self._pipe.position(step), "skip": skip}

    def _columns(self, examples: Sequence[Example]) -> Columns:
        names = sorted({name for example in examples for name in example} - {"input_ids", "labels"})
        if "prompts" in names:
            raise ConfigError("keep_columns: found `prompts`, which is Tunix's name for the prompts. Leave it out.")
        texts = [self._text(example["input_ids"]) for example in examples]
        return {"prompts": _array(texts)} | {name: _array([each.get(name) for each in examples]) for name in names}

    def _text(self, prompt: np.ndarray) -> str:
        """The string of which Tunix makes these tokens again, but for a BOS that it adds."""
        ids, bos = prompt.tolist(), self._tokenizer.bos_id()
        # Tunix's SentencePiece tokenizers do not read a BOS that is spelled out.
        for kept in (ids, ids[1:]) if ids[0] == bos else (ids,):
            text = self._pipe.tokenizer.decode(kept, skip_special_tokens=False)
            if (found := self._encoded(text)) in (ids, [bos, *ids]):
                return text
        raise DataError(
            f"Tunix encodes the prompt {text!r:.200} as {len(found)} tokens that are not the pipeline's {len(ids)}. "
            "Give both the same tokenizer. If the prompt's own text spells a control token, which Tunix would read as "
            "that token, leave the record out or set `special_tokens: token`."
        )

    def _encoded(self, text: str) -> list[int]:
        """The tokens that Tunix's sampler makes of a prompt."""
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids([bos] * bool(bos) + list(self._tokenizer.encode(text)))


def in_parts(batches: Iterable[Columns], size: int) -> Iterator[Columns]:
    """Microbatches. Tunix's own way to make them fails on a column of lists that differ in length."""
    for batch in batches:
        for start in range(0, len(batch["prompts"]), size):
            yield {name: column[start : start + size] for name, column in batch.items()}


def _examples(pipe: Pipeline, step: int) -> Sequence[Example]:
    rows = pipe.examples(step)
    if any(len(row) > 1 for row in rows):
        raise ConfigError("found several prompts in a row, but Tunix pads each itself. Set `packing: none`.")
    examples = [example for row in rows for example in row]
    if any(np.any(example.get("labels", 0) != IGNORE) for example in examples):
        raise ConfigError("found an answer after a prompt. Set `generation_prompt: true` on each source.")
    return examples


def _array(values: Sequence[Any]) -> np.ndarray:
    """One element for each value. Tunix repeats arrays for a prompt's generations, but would look inside a list."""
    if {type(value) for value in values} in ({bool}, {int}, {float}):
        return np.array(values)
    return np.fromiter(values, object, len(values))
