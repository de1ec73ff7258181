"""Reads a step back: which record stands where, its text, and which tokens have a loss."""

import itertools
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oneshape.batches.filling import read_examples
from oneshape.collators.readback import sequences
from oneshape.core.examples import Example
from oneshape.pipeline import Pipeline
from oneshape.planning.plan import Spans
from oneshape.schedule.run import PlannedStep

_REPEATS = 8
"""A token that repeats this often, as a media placeholder does, is shown once with its count."""


class Stretch(NamedTuple):
    """Neighbouring tokens that all have a loss, or all have none."""

    text: str
    loss: bool


@dataclass(frozen=True)
class Segment:
    """One example, or one piece of it, in a row.

    Attributes:
        source: The name of its source.
        place: Its file, from the working folder if it lies there, and its record.
        start: The token of the example at which the piece begins.
        size: What it takes of each budget. Empty if it failed and was masked.
        texts: Its sequences by name, such as `chosen` and `rejected`. A lone one has the name "".
    """

    source: str
    place: str
    start: int
    size: dict[str, int]
    loss_tokens: int
    texts: dict[str, list[Stretch]]
    example: Example | None = field(repr=False, compare=False)


def decode_step(pipe: Pipeline, step: int, tokenizer: Any) -> list[list[Segment]]:
    """The segments of each row."""
    run, collator = pipe._run, pipe.collator
    planned = pipe._plan(step)
    rows: list[list[Segment]] = [[] for _ in range(planned.row_count)]
    for part in planned.parts:
        source, spans = run.sources[part.source], part.spans
        # Each span is read as a row of its own, so that no example can be paired with another's record.
        counts = np.diff(spans.offsets)
        alone = part._replace(
            rows=np.repeat(part.rows, counts), spans=Spans(np.arange(len(spans.example) + 1), *spans[1:])
        )
        found = read_examples(run, PlannedStep(step, len(spans.example), (alone,)))
        for span, row in enumerate(np.repeat(np.arange(len(counts)), counts).tolist()):
            for example in found[span]:
                size = {} if example is None else collator.size(example)
                if example is not None and (objective := source.table.needs.objective):
                    size |= objective.size(example)
                texts = {} if example is None else dict(sequences(collator, example))
                segment = Segment(
                    source=source.name,
                    place=source.table.place(int(spans.example[span])).removeprefix(os.path.join(os.getcwd(), "")),
                    start=int(spans.start[span]),
                    size={name: size[name] for name in collator.budget if size.get(name)},
                    loss_tokens=0 if example is None else collator.loss_tokens(example),
                    texts={name: _stretches(*sequence, tokenizer) for name, sequence in texts.items()},
                    example=example,
                )
                rows[row].append(segment)
    return rows


def _stretches(ids: np.ndarray, loss: np.ndarray, tokenizer: Any) -> list[Stretch]:
    bounds = [0, *(np.flatnonzero(np.diff(loss)) + 1).tolist(), len(ids)]
    return [Stretch(_text(ids[a:b].tolist(), tokenizer), bool(loss[a])) for a, b in itertools.pairwise(bounds) if a < b]


def _text(ids: list[int], tokenizer: Any) -> str:
    """Ids that the tokenizer does not know, such as image codes, are shown as numbers."""
    known = 0 if tokenizer is None else len(tokenizer)
    pieces: list[list[int] | str] = [[]]
    for token, run in itertools.groupby(ids):
        count = len(list(run))
        if not 0 <= token < known or count >= _REPEATS:
            name = tokenizer.decode([token]) if 0 <= token < known else f"<{token}>"
            pieces += [name * count if count < _REPEATS else f"{name}(x{count})", []]
        else:
            pieces[-1] += [token] * count  # type: ignore[operator]
    return "".join(piece if isinstance(piece, str) else tokenizer.decode(piece) for piece in pieces if piece)
