"""From a step's planned rows to its examples, and from those to its batch."""

from collections.abc import Sequence

import numpy as np

from oneshape.collators.base import Collator, Example
from oneshape.collators.spec import ArraySpec, Batch
from oneshape.collators.token_rows import TokenRows
from oneshape.planning.permutation import derive
from oneshape.run.run import PlannedStep, Run, SourceRows

ReadResult = Sequence[Sequence[Example | None]]

SKIPPED = "skipped"
"""The key that counts each row's masked examples, in a pipeline that masks failures."""


def read_rows(run: Run, planned: PlannedStep) -> ReadResult:
    """The examples of each row. None stands for one that failed and is masked."""
    parts = [_read_part(run, part) for part in planned.parts]
    if len(parts) == 1:
        return parts[0]
    owner = np.full(planned.row_count, -1)
    for index, part in enumerate(planned.parts):
        owner[part.rows >= 0] = index
    flat = [part for part in parts if isinstance(part, TokenRows)]
    if parts and len(flat) == len(parts):
        return TokenRows.merge(flat, np.maximum(owner, 0))
    return [parts[index][row] if index >= 0 else [] for row, index in enumerate(owner.tolist())]


def collate(collator: Collator, rows: ReadResult, count_skipped: bool) -> Batch:
    """The batch of these rows. Examples are converted again, as a user's transform may have changed them."""
    if isinstance(rows, TokenRows) and not count_skipped:
        return collator.fill(rows)
    batch = collator.fill([[collator.convert(example) for example in row if example is not None] for row in rows])
    if count_skipped:
        batch[SKIPPED] = np.array([sum(example is None for example in row) for row in rows], np.int32)
    return batch


def batch_spec(run: Run, rows: int) -> dict[str, ArraySpec]:
    """The arrays that `collate` gives."""
    return run.collator.spec(rows) | ({SKIPPED: ArraySpec((rows,), np.int32)} if run.masks_failures else {})


def count_loss_tokens(run: Run, planned: PlannedStep) -> int:
    """The loss tokens of these rows, from stored counts wherever an example is whole."""
    if run.collator.random:
        # What is dropped at random has no loss, and only the example and its seed can tell.
        return sum(run.collator.loss_tokens(example) for row in read_rows(run, planned) for example in row if example)
    total = 0
    for part in planned.parts:
        source = run.sources[part.source]
        total += int(source.table.loss_tokens(part.spans, source.truncates).sum())
        if getattr(run.collator, "wrap", False):
            # The EOS that closes a wrapped row belongs to no example. Under loose bounds, a planned row may be empty.
            exact = source.table.exact_sizes
            held = np.diff(part.spans.offsets) if exact else list(map(len, _read_part(run, part)))
            total += int(np.count_nonzero(held))
    return total


def _read_part(run: Run, part: SourceRows) -> ReadResult:
    source = run.sources[part.source]
    rows = source.table.read(part.spans, source.truncates)
    if not run.collator.random:
        return rows
    # The key differs from that of the permutations, and is there with `shuffle: false` too.
    key = derive(derive(run.options.seed, part.source), -1)
    seeded: list[list[Example | None]] = []
    for row, first, number in zip(rows, part.spans.offsets.tolist(), part.rows.tolist(), strict=False):
        seeds = (derive(derive(key, number // len(source)), index) for index in part.spans.example[first:])
        seeded.append([example and {**example, "seed": seed} for example, seed in zip(row, seeds, strict=False)])
    return seeded
