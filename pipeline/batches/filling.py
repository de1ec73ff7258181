"""From a step's planned rows to its examples, and from those to its batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.batches.noise import noise_key, noised_loss_tokens, read_seeded
from oneshape.core.examples import Example, Examples, Rows, starts_of
from oneshape.core.spec import ArraySpec, Batch
from oneshape.planning.permutation import derive
from oneshape.planning.plan import Spans
from oneshape.schedule.schedule import PlannedStep, Schedule, SourceRows
from oneshape.selection.names import Name

SKIPPED = "skipped"
"""The key that counts each row's masked examples, in a pipeline that masks failures."""
SOURCE_IDS = "source_ids"


class Named(dict[str, Any]):
    """An example, or a piece of one, that knows where it comes from. It is empty if it failed and is masked.

    Attributes:
        name: Its source, its file and its record.
        start: The token of the example at which the piece begins.
    """

    name: Name
    start: int
    _source: int
    _number: int
    _stop: int


def named_examples(schedule: Schedule, planned: PlannedStep) -> list[list[Named]]:
    """The examples of each row, with all that they keep."""
    rows: list[list[Named]] = [[] for _ in range(planned.row_count)]
    for part in planned.parts:
        source, spans, counts = schedule.sources[part.source], part.spans, np.diff(part.spans.offsets)
        # Each span is read as a row of its own, so that no example can be paired with another's record.
        alone = part._replace(rows=np.repeat(part.rows, counts), spans=Spans(np.arange(counts.sum() + 1), *spans[1:]))
        found, names = _read_part(schedule, alone, True), source.table.names(source.name, spans.example)
        for span, row in enumerate(np.repeat(np.arange(len(counts)), counts).tolist()):
            for each in (Named(example or {}) for example in found[span]):
                each.name, each._source = names[span], part.source
                each._number, each.start, each._stop = (int(array[span]) for array in spans[1:])
                rows[row].append(each)
    return rows


def fill_step(schedule: Schedule, planned: PlannedStep) -> Batch:
    """The batch of these planned rows."""
    return collate(
        schedule, _read(schedule, planned, False), source_ids(schedule, planned) if schedule.source_ids else None
    )


def read_examples(schedule: Schedule, planned: PlannedStep) -> Rows:
    """The examples of each row, with all that they keep. None stands for one that failed and is masked."""
    return _read(schedule, planned, True)


def collate(schedule: Schedule, rows: Rows, sources: np.ndarray | None) -> Batch:
    """The batch of these rows of converted examples, each of which comes from one of the `sources`."""
    skipped = None
    if rows.examples.items and any(failed := [example is None for example in rows.examples.items]):
        skipped = starts_of(np.array(failed))[rows.offsets]
        rows = Rows(Examples.of([example for example in rows.examples.each if example]), rows.offsets - skipped)
    batch = schedule.collator.fill(rows)
    if schedule.masks_failures:
        batch[SKIPPED] = np.zeros(len(rows), np.int32) if skipped is None else np.diff(skipped).astype(np.int32)
    if sources is not None:
        batch[SOURCE_IDS] = np.where(batch["row_mask"], sources, -1).astype(np.int32)
    return batch


def source_ids(schedule: Schedule, planned: PlannedStep) -> np.ndarray:
    """The place in the configuration of each row's source."""
    numbers = np.array([*(schedule.sources[part.source].number for part in planned.parts), -1])
    return numbers[_owners(planned)]


def batch_spec(schedule: Schedule, rows: int) -> dict[str, ArraySpec]:
    """The arrays that `collate` gives."""
    added = [SKIPPED] * schedule.masks_failures + [SOURCE_IDS] * schedule.source_ids
    return schedule.collator.spec(rows) | {key: ArraySpec((rows,), np.int32) for key in added}


def count_loss_tokens(schedule: Schedule, planned: PlannedStep) -> int:
    """The loss tokens of these rows, from stored counts wherever an example is whole."""
    if objective := schedule.sources[0].table.needs.objective:
        return sum(noised_loss_tokens(schedule, part, objective) for part in planned.parts)
    if schedule.collator.random:
        # What is dropped at random has no loss, and only the example and its seed can tell.
        return sum(
            schedule.collator.loss_tokens(each) for each in _read(schedule, planned, False).examples.each if each
        )
    total = 0
    for part in planned.parts:
        source = schedule.sources[part.source]
        total += int(source.table.loss_tokens(part.spans, source.truncates).sum())
        if source.table.needs.wrapped:
            # The EOS that closes a wrapped row belongs to no example. Under loose bounds, a planned row may be empty.
            offsets = part.spans.offsets if source.table.exact_sizes else _read_part(schedule, part, False).offsets
            total += int(np.count_nonzero(np.diff(offsets)))
    return total


def _owners(planned: PlannedStep) -> np.ndarray:
    """The part that each row belongs to, or -1."""
    owners = np.full(planned.row_count, -1)
    for index, part in enumerate(planned.parts):
        owners[part.rows >= 0] = index
    return owners


def _read(schedule: Schedule, planned: PlannedStep, whole: bool) -> Rows:
    parts = [_read_part(schedule, part, whole) for part in planned.parts]
    if len(parts) < 2:
        return parts[0] if parts else Rows.of([[]] * planned.row_count)
    # A filler row is empty in every part.
    return Rows.merged(parts, np.maximum(_owners(planned), 0))


def _read_part(schedule: Schedule, part: SourceRows, whole: bool) -> Rows:
    source = schedule.sources[part.source]
    if objective := source.table.needs.objective:
        return read_seeded(schedule, part, objective, whole)
    rows = (source.table.examples if whole else source.table.holding(part.words).read)(part.spans, source.truncates)
    if not schedule.collator.random:
        return rows
    key = noise_key(schedule, part)
    seeded: list[Sequence[Example | None]] = []
    for row, first, number in zip(rows, part.spans.offsets.tolist(), part.rows.tolist(), strict=False):
        seeds = (derive(derive(key, source.pass_of(number)), index) for index in part.spans.example[first:])
        seeded.append([each and _seeded(schedule, each, seed) for each, seed in zip(row, seeds, strict=False)])
    return Rows.of(seeded)


def _seeded(schedule: Schedule, example: Example, seed: int) -> Example:
    """A family's `convert` sees the seed, and may draw from it."""
    return {**example, **schedule.collator.convert({**example, "seed": seed})}
