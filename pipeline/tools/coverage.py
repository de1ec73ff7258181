"""Checks that passes hold every example once, and that steps take every row once. It reads no example."""

import dataclasses
from typing import Any

import numpy as np

from oneshape.collators.objectives.objective import sizes_after
from oneshape.core.examples import starts_of
from oneshape.schedule.legs import seen_in_legs
from oneshape.schedule.run import Run


class Failure(Exception):
    """What a check has found."""


def check_pass(run: Run, index: int, epoch: int) -> None:
    """Every example's pieces must join up to exactly what the overflow rule leaves of it, and every row must fit."""
    source, budget = run.sources[index], run.collator.budget
    table, limits = source.table, np.array(list(source.table.limits.values()))
    sizes = table.sizes(list(budget))
    if (members := source.members()) is not None:
        sizes[np.setdiff1d(np.arange(len(sizes)), members)] = 0
    over = np.flatnonzero((sizes > limits).any(axis=1))
    if len(over) and source.rules.overflow != "split":
        sizes[over] = table.shortened_sizes(over) if source.truncates else 0
    lengths: Any = sizes[:, 0] if table.cuttable else sizes.any(axis=1).astype(np.int64)
    seen = seen_in_legs(source, run.options.seed) if source.rest and epoch == source.course.first_pass else None
    if seen and not source.rules.cuts:
        lengths[seen.example] = 0
    # The marks of an example's starts and stops cancel out, but for the first and the last, only if its pieces join up.
    balance = _mark(np.zeros_like(lengths)) - _mark(lengths)
    if seen:
        start, stop = (np.minimum(edge, lengths[seen.example]) for edge in (seen.start, seen.stop))
        np.add.at(balance, seen.example, _mark(stop) - _mark(start))
    for rows, spans in source.scan(source.rows_of(epoch), run.key(index)):
        stop = np.minimum(spans.stop, lengths[spans.example])
        if (empty := stop <= spans.start).any():
            raise Failure(f"{table.place(int(spans.example[empty.argmax()]))} is planned, but should be left out")
        np.add.at(balance, spans.example, _mark(stop) - _mark(spans.start))
        taken = sizes[spans.example]
        if table.cuttable:
            taken[:, 0] = stop - spans.start
            taken = sizes_after(table.needs.objective, budget, taken)
        for axis, (name, limit) in enumerate(budget.items()):
            used = np.diff(starts_of(taken[:, axis])[spans.offsets])
            if used.max() > limit:
                raise Failure(
                    f"{source.name}: row {rows[used.argmax()]} has {used.max()} {name}, over the {limit} allowed"
                )
    if balance.any():
        raise Failure(f"{table.place(int(balance.nonzero()[0][0]))} does not appear exactly once in pass {epoch}")


def _mark(places: np.ndarray) -> np.ndarray:
    """A hash. The products wrap around."""
    mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)


def check_interleaving(run: Run) -> None:
    """The batches of the first two epochs must take each source's rows in turn, and the steps all but the skipped."""
    timeline, places = run.timeline, np.arange(run.timeline.batch_size)
    plain = dataclasses.replace(timeline, skips=())
    stop = plain.epoch_stop(plain.first_row) + plain.epoch_rows
    batches = range(min(len(plain), plain.steps_before(stop)))
    expected = run.mixture.consumed(plain.first_row)
    for start in batches[::1024]:
        rows = np.concatenate([plain.rows(batch, places) for batch in batches[start : start + 1024]])
        for index, own in run.mixture.locate(rows).items():
            own, source = own[own >= 0], run.sources[index]
            if (own != expected[index] + np.arange(len(own))).any():
                raise Failure(f"{source.name}: the steps skip or repeat a row after row {expected[index]}")
            expected[index] += len(own)
            if source.max_passes and len(own) and source.pass_of(int(own[-1])) >= source.max_passes:
                raise Failure(f"{source.name}: row {own[-1]} is past max_passes")
    if expected != (total := run.mixture.consumed(plain.consumed(len(batches)))):
        raise Failure(f"the steps hold {sum(expected):,} rows, expected {sum(total):,}")
    behind = 0
    for at, count in timeline.skips:
        step = at - timeline.first_step
        for taken, batch in ((step - 1, step - 1 + behind), (step, step + behind + count)):
            if 0 <= taken < len(timeline) and (timeline.rows(taken, places) != plain.rows(batch, places)).any():
                raise Failure(f"the skip at step {at} does not leave out exactly {count} batches")
        behind += count
