"""Checks a pipeline against its promises. Each check works its answer out by another way than training does."""

import dataclasses
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from oneshape.collators.objectives.objective import sizes_after
from oneshape.core.errors import OneshapeError
from oneshape.core.examples import starts_of
from oneshape.core.options import Positive, convert
from oneshape.core.printable import one_line
from oneshape.core.spec import Batch, spec_mismatch
from oneshape.pipeline import Pipeline
from oneshape.planning.plan import Spans
from oneshape.schedule import trees
from oneshape.schedule.legs import seen_in_legs
from oneshape.schedule.schedule import Schedule
from oneshape.schedule.timeline import MOST_ROWS
from oneshape.store.sharded_array import ShardedArray
from oneshape.tables.stored import StoredTable


class Check(NamedTuple):
    """One check, and what it covered or what it found."""

    name: str
    passed: bool
    detail: str


class _Failure(Exception):
    """What a check has found."""


@dataclass(frozen=True)
class Verification:
    """The checks `store`, `shape`, `coverage`, `shards` and `resume`. It is true if all have passed."""

    checks: tuple[Check, ...]

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        return "\n".join(f"{'ok' if ok else 'FAILED':7}{name:10}{one_line(detail)}" for name, ok, detail in self.checks)


def verify(pipe: Pipeline, *, hosts: int | None = None, steps: int = 64) -> Verification:
    """Checks all of the store and the plan, and the batches of some steps.

    `store` reads every file against its checksums. `shape` holds the sampled batches against the spec. `coverage`
    confirms that each of two whole passes holds every example exactly once, even one in which the run was changed, and
    that every row is within its budgets and in some step. `shards` confirms that the hosts' rows make up the global
    batch. `resume` confirms that a saved position gives the next batch in a pickled copy of the pipeline, and the next
    row at another batch size.

    Args:
        pipe: The pipeline. Of a shard, the global batches are checked. A run that has been changed, has had another
            batch size or has passed a skip is checked from where it was resumed.
        hosts: How many shards to compare with the global batch. By default up to 4, whatever divides it.
        steps: How many batches to fill: the edges of the first epochs, skips and stages, and others spread evenly.
    """
    past, whole = pipe._schedule.start, Pipeline(pipe._schedule)
    if past and not (past.origin or past.skipped):
        restarted = pipe._schedule.restarted(pipe.batch_size)
        whole = Pipeline(restarted) if restarted.timeline.consumed(past.step) == past.rows else whole
    hosts = hosts if hosts is not None else max(count for count in (1, 2, 3, 4) if pipe.batch_size % count == 0)
    whole.shard(0, hosts)
    checker = _Checker(whole, hosts, convert(Positive, steps, "steps"))
    checks = (checker.store, checker.shape, checker.coverage, checker.shards, checker.resume)
    return Verification(tuple(map(_attempt, checks)))


def _attempt(check: Callable[[], str]) -> Check:
    try:
        return Check(check.__name__, True, check())
    except (_Failure, OneshapeError) as failure:
        return Check(check.__name__, False, str(failure))


@dataclass
class _Checker:
    pipe: Pipeline
    hosts: int
    step_count: int

    @property
    def run(self) -> Schedule:
        return self.pipe._schedule

    def named(self, step: int) -> str:
        return f"step {self.run.timeline.first_step + step}"

    @cached_property
    def steps(self) -> list[int]:
        timeline, last = self.run.timeline, len(self.pipe)
        second = timeline.epoch_stop(timeline.first_row)
        epoch, end = (min(last, timeline.steps_before(row)) for row in (second, second + timeline.epoch_rows))
        turns = [step - timeline.first_step for step, _ in timeline.skips]
        turns += [timeline.steps_before(stage.start) for stage in self.run.mixture.stages if stage.start < MOST_ROWS]
        edges = [0, epoch - 1, epoch, end - 1, *(step + shift for step in turns for shift in (-1, 0))]
        edges = [step for step in edges + [last - 1] * (not timeline.endless) if 0 <= step < last]
        spread = np.linspace(0, end - 1, min(end, self.step_count)).round().astype(int).tolist()
        return sorted(list(dict.fromkeys(edges + spread))[: self.step_count])

    def store(self) -> str:
        tables = [source.table for source in self.run.sources if isinstance(source.table, StoredTable)]
        for table in tables:
            table.store.verify()
        for source in self.run.sources:
            for ordered in source.ordered_passes(source.key(self.run.options.seed)):
                ordered.verify()
            plans = [planned.plan for planned in (source.planned, source.rest) if planned]
            for array in (array for plan in plans for array in plan.arrays.values()):
                if isinstance(array, ShardedArray):
                    array.verify()
        if not tables:
            return "there is none, as the examples come from a source in Python"
        return f"the files of {sum(map(len, tables)):,} examples, and of their plans, match their checksums"

    def shape(self) -> str:
        spec = self.pipe.spec
        for step in self.steps:
            if mismatch := spec_mismatch(self.pipe[step], spec):
                raise _Failure(f"{self.named(step)}: {mismatch}")
        return f"{len(self.steps)} batches have the same {len(spec)} arrays"

    def coverage(self) -> str:
        for index, source in enumerate(self.run.sources):
            for number in (0, 1):
                _check_pass(self.run, index, source.cursor.first_pass + number)
        _check_interleaving(self.run)
        counts = [source.planned.counts for source in self.run.sources]
        dropped = sum(count.dropped for count in counts)
        kept = sum(count.examples for count in counts) - dropped
        return f"two passes each hold {kept:,} examples exactly once, within the budgets; {dropped:,} are dropped"

    def shards(self) -> str:
        shards = [self.pipe.shard(index, self.hosts) for index in range(self.hosts)]
        for step in self.steps:
            parts = [shard[step] for shard in shards]
            joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            _require_equal(joined, self.pipe[step], f"the rows of {self.hosts} hosts differ from {self.named(step)}")
        return f"the rows of {self.hosts} hosts make up the global batch at {len(self.steps)} steps"

    def resume(self) -> str:
        # A copy stands in for the pipeline that a new process would make.
        try:
            fresh: Pipeline = pickle.loads(cloudpickle.dumps(self.pipe))
        except (TypeError, pickle.PicklingError) as error:
            raise _Failure(f"the pipeline cannot be pickled, so no worker process can read it: {error}") from error
        timeline, grouped = fresh._schedule.timeline, self.pipe.collator.grouped
        by_row = Pipeline(fresh._schedule.restarted(1))
        skips = {step - timeline.first_step for step, _ in timeline.skips}
        for step in reversed(self.steps):
            position, batch = json.loads(json.dumps(self.pipe.position(step))), self.pipe[step]
            _require_equal(fresh.resume(position)[0], batch, f"resuming at {self.named(step)} gives another batch")
            # A skip counts batches, so one that is due leaves out other rows at another batch size.
            if not grouped and step not in skips:
                first = {key: array[:1] for key, array in batch.items()}
                _require_equal(
                    by_row.resume(position)[0], first, f"another batch size misses the next row at {self.named(step)}"
                )
        sizes = "" if grouped else ", at another batch size too"
        return f"positions at {len(self.steps)} steps give the next batch{sizes}"


def _require_equal(found: Batch, expected: Batch, complaint: str) -> None:
    for key in sorted(found.keys() | expected.keys()):
        one, other = found.get(key), expected.get(key)
        if one is None or other is None or one.shape != other.shape or one.tobytes() != other.tobytes():
            raise _Failure(f"{complaint}, in {key!r}. An example or a row must not depend on what was read before it.")


def _check_pass(run: Schedule, index: int, epoch: int) -> None:
    """Every example's pieces must join up to exactly what the overflow rule leaves of it, and every row must fit."""
    source, budget = run.sources[index], run.collator.budget
    table, limits = source.table, np.array(list(source.table.limits.values()))
    sizes = table.sizes(list(budget))
    if table.are_trees(np.arange(len(table))).any():
        _check_trees(run, index, epoch)
        return
    if (members := source.members()) is not None:
        sizes[np.setdiff1d(np.arange(len(sizes)), members)] = 0
    over = np.flatnonzero((sizes > limits).any(axis=1))
    if len(over) and source.rules.overflow != "split":
        sizes[over] = table.shortened_sizes(over) if source.truncates else 0
    lengths: Any = sizes[:, 0] if table.cuttable else sizes.any(axis=1).astype(np.int64)
    seen = seen_in_legs(source, run.options.seed) if source.rest and epoch == source.cursor.first_pass else None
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
            raise _Failure(f"{table.place(int(spans.example[empty.argmax()]))} is planned, but should be left out")
        np.add.at(balance, spans.example, _mark(stop) - _mark(spans.start))
        taken = sizes[spans.example]
        if table.cuttable:
            taken[:, 0] = stop - spans.start
            taken = sizes_after(table.needs.objective, budget, taken)
        _require_room(source.name, rows, spans, taken, budget)
    if balance.any():
        raise _Failure(f"{table.place(int(balance.nonzero()[0][0]))} does not appear exactly once in pass {epoch}")


def _check_trees(run: Schedule, index: int, epoch: int) -> None:
    """The same for a source with examples of several sequences, of which the overflow rule may leave out some."""
    source, budget = run.sources[index], run.collator.budget
    table, members, limits = source.table, source.members(), list(budget.values())
    seen = seen_in_legs(source, run.options.seed) if source.rest and epoch == source.cursor.first_pass else None
    left = trees.left_of(table, np.arange(len(table)) if members is None else members, seen, source.rules.cuts)
    parts, lengths = trees.parts_of(table, left, source.truncates), table.sizes(["tokens"])[:, 0]
    example, start, stop = parts.stretches
    if len(over := np.flatnonzero((parts.sizes > limits).any(axis=1))) and not source.rules.cuts:
        kept = trees.shortened_sizes(table, parts, over)[:, 0] if source.truncates else 0
        stop[over] = np.minimum(stop[over], start[over] + kept)
    balance = np.zeros(len(table), np.uint64)
    np.add.at(balance, example, _mark(start) - _mark(stop))
    for rows, spans in source.scan(source.rows_of(epoch), run.key(index)):
        stop, taken = np.minimum(spans.stop, lengths[spans.example]), table.sizes(list(budget), spans.example)
        np.add.at(balance, spans.example, _mark(stop) - _mark(spans.start))
        for at in np.flatnonzero(stop - spans.start < taken[:, 0]):
            (piece,) = table.pieces(Spans(np.arange(2), *(array[at : at + 1] for array in spans[1:])), False)
            taken[at] = [run.collator.size(piece)[name] if piece else 0 for name in budget]
        _require_room(source.name, rows, spans, taken, budget)
    if balance.any():
        raise _Failure(f"{table.place(int(balance.nonzero()[0][0]))} does not appear exactly once in pass {epoch}")


def _require_room(source: str, rows: np.ndarray, spans: Spans, taken: np.ndarray, budget: dict[str, int]) -> None:
    for axis, (name, limit) in enumerate(budget.items()):
        used = np.diff(starts_of(taken[:, axis])[spans.offsets])
        if used.max() > limit:
            raise _Failure(f"{source}: row {rows[used.argmax()]} has {used.max()} {name}, over the {limit} allowed")


def _mark(places: np.ndarray) -> np.ndarray:
    """A hash. The products wrap around."""
    mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)


def _check_interleaving(run: Schedule) -> None:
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
                raise _Failure(f"{source.name}: the steps skip or repeat a row after row {expected[index]}")
            expected[index] += len(own)
            if source.max_passes and len(own) and source.pass_of(int(own[-1])) >= source.max_passes:
                raise _Failure(f"{source.name}: row {own[-1]} is past max_passes")
    if expected != (total := run.mixture.consumed(plain.consumed(len(batches)))):
        raise _Failure(f"the steps hold {sum(expected):,} rows, expected {sum(total):,}")
    behind = 0
    for at, count in timeline.skips:
        step = at - timeline.first_step
        for taken, batch in ((step - 1, step - 1 + behind), (step, step + behind + count)):
            if 0 <= taken < len(timeline) and (timeline.rows(taken, places) != plain.rows(batch, places)).any():
                raise _Failure(f"the skip at step {at} does not leave out exactly {count} batches")
        behind += count
