"""Divides an example into what an encoder reads and what a decoder writes."""

import numpy as np

from oneshape.collators.inputs import IGNORE, token_ids
from oneshape.core.examples import Example


def prompt_and_target(example: Example, real: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """`input_ids` and `labels` of lengths of their own, and which of the example's ids and labels they are.

    With no labels, the target is empty.
    """
    ids = token_ids(example["input_ids"], "input_ids")
    labels = token_ids([] if example.get("labels") is None else example["labels"], "labels", labels=True)
    trained = labels != IGNORE
    target = np.logical_or.accumulate(trained) & np.logical_or.accumulate(trained[::-1])[::-1]
    if len(labels) == len(ids) and (answer := _last_answer(ids[real], labels[real])):
        number = np.cumsum(real) - 1
        real, target = real & (number < answer.start), real & (answer.start <= number) & (number < answer.stop)
    return {"input_ids": ids[real], "labels": labels[target]}, real, target


def _last_answer(input_ids: np.ndarray, labels: np.ndarray) -> slice | None:
    """The last run of tokens with a loss, if the labels are the ids themselves behind a prompt of -100."""
    trained = labels != IGNORE
    if trained[0] or not trained.any() or not np.array_equal(labels[trained], input_ids[trained]):
        return None
    stop = np.flatnonzero(trained)[-1] + 1
    return slice(np.flatnonzero(~trained[:stop])[-1] + 1, stop)
