"""A training run as arithmetic: from a step to its planned rows, and to a position."""

import bisect
import copy
import dataclasses
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from oneshape.collators.identity import collator_identity, limits_of
from oneshape.config import RunOptions
from oneshape.config.steering import MixConfig, Stages, require_weights, reweighted
from oneshape.core.errors import ConfigError, DataError, PositionError
from oneshape.core.examples import Ragged
from oneshape.fs.folder import fingerprint
from oneshape.planning.plan import Spans
from oneshape.schedule import mixture
from oneshape.schedule.mixture import Mixture, Stage, quotas, reduced
from oneshape.schedule.position import Cursor, Origin, Position, Reweighting, Skipped, SourcePosition, Weighted
from oneshape.schedule.source import Source
from oneshape.schedule.timeline import MOST_ROWS, Timeline


class SourceRows(NamedTuple):
    """One source's part of a step. `rows` has, for each row of the batch, its number in the source's stream or -1.

    `words` are the spans' stored values, if they came with them.
    """

    source: int
    rows: np.ndarray
    spans: Spans
    words: Sequence[Ragged] | None = None


@dataclass(frozen=True)
class PlannedStep:
    """The planned rows of one step: which part of which example stands where, but not yet the examples."""

    step: int
    row_count: int
    parts: tuple[SourceRows, ...]


class Schedule:
    """Every row from the start of the run, or from its last change. It never changes once it is made.

    Args:
        listed: The sources, in the order of the configuration.
        options: The keys for the whole run.
        stages: The weights of the listed sources. By default none has one.
        mix: How they are weighed.
        source_ids: Whether a batch says which source gives each row.

    Attributes:
        identity: The options that a position must agree on, but for the weights.
        start: The position that it follows, if any.
        origin: Where its mixture and its epochs begin.
        sources: In the order in which they are first drawn, so that one that starts later moves no other.
        places: Where each of those stands in `listed`.
        weights: The stages as the weights alone have them, which is what a position records.
        reweightings: Those of the training loop, from the origin on.
        ramping: The rows at which a ramp takes a further step.
        mixture: Which source gives each row.
        timeline: Which rows each step holds.
        skipped: Every skip, behind or ahead.
    """

    def __init__(
        self,
        listed: Sequence[Source],
        options: RunOptions,
        stages: Stages | None = None,
        mix: MixConfig | None = None,
        source_ids: bool = False,
    ) -> None:
        self.listed, self.stages, self.mix = tuple(listed), stages or [(0, [None] * len(listed))], mix or MixConfig()
        # A whole configuration may hold a tokenizer, which workers are spared.
        self.options = RunOptions(**{key.name: getattr(options, key.name) for key in dataclasses.fields(RunOptions)})
        self.collator, self.source_ids = listed[0].table.collator, source_ids
        self.masks_failures = any(source.table.masks_failures for source in listed)
        self._require_sound()
        self.identity = {"seed": options.seed, "shuffle": options.shuffle} | collator_identity(self.collator)
        self.identity |= {"mix.epoch_rows": self.mix.epoch_rows} if self.mix.epoch_rows else {}
        first = zip(listed, self.stages[0][1], strict=True)
        self.epoch_rows = self.mix.epoch_rows or sum(len(source) for source, weight in first if weight != 0)
        self._lay_out(None, {})

    def following(self, start: Position, carried: Mapping[int, Source]) -> "Schedule":
        """The rest of the run after a position. `carried` has the listed sources that bring a cursor, by place."""
        other = copy.copy(self)
        other._lay_out(start, carried)
        return other

    def reweighted(self, step: int, weights: Mapping[str, float], only: bool) -> "Schedule":
        """The same run, with new weights for some sources from one of its steps on."""
        labels, row = [source.name for source in self.listed], self.timeline.consumed(step)
        if len({source.short_name for source in self.listed}) < len(labels):
            raise ConfigError("weights: several sources have the same name. Give each its own.")
        before = next(each for start, each in reversed(self._given) if start <= row)
        after = reweighted(labels, before, weights, only, "weights")
        require_weights(labels, after, "")
        named = (Weighted(name=self.listed[at].short_name, weight=after[at] or 0) for at in self.places)
        others = (each for each in self.reweightings if each.row != row)
        every = sorted([*others, Reweighting(row=row, weights=tuple(named))], key=lambda each: each.row)
        start = self.start or self._position(self.timeline.first_step, self.timeline.first_row)
        return self.following(replace(start, reweightings=tuple(every)), self._carried)

    def restarted(self, batch_size: int) -> "Schedule":
        """The configuration's run from its beginning, at a batch size."""
        options = replace(self.options, batch_size=batch_size)
        return Schedule(self.listed, options, self.stages, self.mix, self.source_ids)

    def for_all_hosts(self) -> "Schedule":
        """The same, for a host that looks at every host's rows. What it needs for that is worth a copy in memory."""
        other = copy.copy(self)
        other.sources = tuple(source.for_all_hosts() for source in self.sources)
        return other

    def plan(self, step: int, places: np.ndarray) -> PlannedStep:
        """The rows at these places of a step's global batch."""
        return PlannedStep(step, len(places), self.parts(self.timeline.rows(step, places)))

    def fetch(self, step: int, places: np.ndarray) -> PlannedStep:
        """`plan` for rows that are about to be filled, which a copy in the order of training may give whole."""
        located = self.mixture.locate(self.timeline.rows(step, places)).items()
        parts = (SourceRows(index, own, *self.sources[index].fetched(own, self.key(index))) for index, own in located)
        return PlannedStep(step, len(places), tuple(parts))

    def parts(self, rows: np.ndarray) -> tuple[SourceRows, ...]:
        """What these rows of the run hold. A row of -1 is filler."""
        return tuple(
            SourceRows(index, own, self.sources[index].spans(own, self.key(index)))
            for index, own in self.mixture.locate(rows).items()
        )

    def key(self, source: int) -> int:
        """The key of a source's permutations."""
        return self.sources[source].key(self.options.seed)

    def position(self, step: int) -> Position:
        """Where the run stands after `step` steps."""
        step = operator.index(step)
        if not 0 <= step <= len(self.timeline):
            raise IndexError(f"there is no position after {step} steps: the pipeline has {len(self.timeline)}.")
        return self.position_at(self.timeline.first_step + step, self.timeline.consumed(step))

    def position_at(self, step: int, rows: int) -> Position:
        """Where the run stands after so many steps and rows. No stage or skip that lies ahead enters it."""
        position = self._position(step, rows)
        if not (passed := [each for each in self.reweightings if self.origin.rows < each.row < rows]):
            return position
        # The run is laid out from the latest reweighting, to the same rows, so that the earlier ones can be forgotten.
        row, timeline = passed[-1].row, self.timeline
        origin = Origin(
            rows=row, tokens=self.tokens(row), epoch=timeline.epoch_of(row), epoch_stop=timeline.epoch_stop(row)
        )
        states = zip(self.places, self.sources, self.mixture.consumed(row), self.mixture.owed(row), strict=True)
        carried = {
            place: replace(
                source, cursor=replace(source.cursor, since=count, owed=owed, lead=source.pass_of(count) - origin.epoch)
            )
            for place, source, count, owed in itertools.compress(states, self.in_use(row))
        }
        later = tuple(each for each in self.reweightings if each.row >= row)
        return self.following(replace(position, origin=origin, reweightings=later), carried)._position(step, rows)

    def _position(self, step: int, rows: int) -> Position:
        stages, in_use = self.begun(rows), self.in_use(rows)
        counts = zip(self.sources, self.mixture.consumed(rows), self.mixture.owed(rows), stages[-1].quotas, strict=True)
        return Position(
            mixing=mixture.VERSION,
            step=step,
            epoch=self.timeline.epoch_of(rows),
            rows=rows,
            tokens=self.tokens(rows),
            epoch_rows=self.epoch_rows,
            epoch_left=self.timeline.epoch_stop(rows) - rows,
            options=self.identity | weights_option([(at, [*itertools.compress(own, in_use)]) for at, own in stages]),
            sources=tuple(
                SourcePosition(
                    name=source.short_name,
                    rows=count,
                    owed=owed,
                    quota=quota,
                    identity=source.identity,
                    encoding=source.table.encoding,
                    first_key=source.table.first_key,
                    cursor=source.cursor,
                )
                for source, count, owed, quota in itertools.compress(counts, in_use)
            ),
            origin=self.start.origin if self.start else None,
            skipped=tuple(skip for skip in self.skipped if skip.step < step),
            removed=self.start.removed if self.start else (),
            waiting=tuple(s.table.data.digest for s, used in zip(self.sources, in_use, strict=True) if not used),
            reweightings=tuple(each if each.row < rows else replace(each, over="") for each in self.reweightings),
        )

    def fingerprint(self) -> str:
        """A digest of all that decides the batches of every stage. Grain accepts a checkpoint by it."""
        timeline, position = self.timeline, self._position(0, self.weights[-1].start + 1)
        options, drawn = dict(position.options), list(itertools.compress(self.sources, self.in_use(position.rows)))
        if len(drawn) > 1 and len(self.weights) == 1:
            options["weights"] = f"{':'.join(str(each.quota) for each in position.sources)} rows from row 0"
        sources = [{key: value for key, value in s.identity.items() if key not in s.table.data._fields} for s in drawn]
        limits = [source.limit for source in self.sources]
        steering = {
            # Another number of epochs would put rows in place of the last step's filler.
            "continues": timeline.continues and timeline.epochs != 1 and (timeline.epochs or True),
            "skips": [[step - timeline.first_step, batches] for step, batches in timeline.skips],
            "mixing": len(limits) > 1 and any(limits) and mixture.VERSION,
            "limits": any(limit is not None for limit in limits) and limits,
            "changes": position.origin and [asdict(position.origin), *(asdict(s.cursor) for s in self.sources)],
        }
        identity = [options, [own | {"data": str(s.table.data)} for own, s in zip(sources, drawn, strict=True)]]
        return fingerprint([identity + [[key, value] for key, value in steering.items() if value], timeline.first_row])

    def stage_at(self, rows: int, tokens: int) -> int:
        """The one of `stages` that gives the next row after so many rows and tokens."""
        passed = tokens if self.mix.in_tokens else rows
        return max(0, bisect.bisect_right([start for start, _ in self.stages], passed) - 1)

    def is_one_pass(self, stage: int) -> bool:
        """Whether an epoch is one pass over each source that this stage draws."""
        drawn = [weight for weight in self.stages[stage][1] if weight != 0]
        by_size = not any(drawn) and self.mix.temperature == 1
        return stage == 0 and not self.mix.epoch_rows and (len(drawn) == 1 or by_size)

    def weights_of(self, reweighting: Reweighting) -> list[float | None]:
        """Its weight for each listed source."""
        named = {each.name: each.weight for each in reweighting.weights}
        if gone := {name for name in named if named[name]} - {source.short_name for source in self.listed}:
            raise PositionError(
                f"the position sets a weight for {min(gone)} from row {reweighting.row:,} on, but no source has that "
                "name. List that source until the run has passed that row."
            )
        return [named.get(source.short_name, 0) for source in self.listed]

    def stage_digest(self, stage: int) -> str:
        """Tells the weights of one of `stages` from any others."""
        each = zip(self.listed, self.stages[stage][1], strict=True)
        return fingerprint([stage, sorted((source.short_name, str(weight)) for source, weight in each if weight != 0)])[
            :16
        ]

    def begun(self, rows: int) -> list[Stage]:
        """The `weights` that have a say in the rows before this one; always the first."""
        return [stage for stage in self.weights if stage.start < rows] or self.weights[:1]

    def in_use(self, rows: int) -> list[bool]:
        """For each source, whether those stages draw it, or it has a cursor from before them."""
        drawn = map(any, zip(*(stage.quotas for stage in self.begun(rows)), strict=True))
        return [is_drawn or place in self._carried for is_drawn, place in zip(drawn, self.places, strict=True)]

    def tokens(self, rows: int) -> int:
        """The tokens that are trained on before a row."""
        return self.origin.tokens + sum(self.tokens_by_source(rows))

    def tokens_by_source(self, rows: int) -> list[int]:
        """The tokens of each source from the origin up to a row, without those that are skipped."""
        first = self.origin.rows
        gaps = [(skip.first_row, min(skip.stop_row, rows)) for skip in self.skipped if first <= skip.first_row < rows]
        edges = [self.mixture.consumed(row) for row in (first, *itertools.chain(*gaps), rows)]
        return [
            sum(map(source.tokens, own[1::2])) - sum(map(source.tokens, own[::2]))
            for source, own in zip(self.sources, zip(*edges, strict=True), strict=True)
        ]

    def _require_sound(self) -> None:
        collator = self.collator
        for source in self.listed:
            if dropped := not len(source) and source.planned.counts.dropped:
                raise DataError(
                    f"{source.name}: nothing is left to train on, as overflow: {source.rules.overflow} dropped all "
                    f"{dropped:,} examples. Raise the collator's budget of {collator.budget}."
                )
            if not len(source) and (rules := [rule for rule, count in source.planned.counts.left_out.items() if count]):
                raise DataError(
                    f"{source.name}: found no example, as all are left out by {' and '.join(rules)}. Check that, or "
                    "remove the source."
                )
            if not len(source) and "holdout_by" in source.selection:
                raise DataError(
                    f"{source.name}: found no example, as the holdout has all its prompts. Lower it; or if the source "
                    "has few prompts, set validation: {holdout_by: record}."
                )
            if not len(source):
                raise DataError(
                    f"{source.name}: found no example, expected at least one. Check the source, and any validation "
                    "data, take or filter."
                )
        if collator.grouped and (len(self.listed) > 1 or self.mix.epoch_rows):
            raise ConfigError(
                "grouped steps cannot be mixed. List all files under the `path` of one source, without `mix`."
            )
        if (self.options.max_tokens or self.mix.in_tokens) and "tokens" not in collator.budget:
            raise ConfigError(
                f"max_tokens and start_tokens need a budget of tokens, but {collator.name} has only "
                f"{', '.join(collator.budget)}. Use epochs and start_row."
            )

    def _lay_out(self, start: Position | None, carried: Mapping[int, Source]) -> None:
        self.start, self._carried, options = start, carried, self.options
        first_row, first_step, skipped = (start.rows, start.step, start.skipped) if start else (0, 0, ())
        self.origin = (start and start.origin) or Origin(rows=0, tokens=0, epoch=0, epoch_stop=self.epoch_rows)
        current = self.stage_at(self.origin.rows, self.origin.tokens)
        stages = self.stages[current:]
        reweightings = start.reweightings if start else ()
        is_set = bool(reweightings) and reweightings[0].row == self.origin.rows
        order = {each.name: at for at, each in enumerate(reweightings[0].weights if is_set else ())}
        self.places = sorted(
            range(len(self.listed)),
            key=lambda place: (
                order.get(self.listed[place].short_name, math.inf),
                next((at for at, (_, weights) in enumerate(stages) if weights[place] != 0), math.inf),
            ),
        )
        self.sources = self._with_cursors(carried)
        skips = tuple((skip.step, skip.batches) for skip in options.skip if skip.step >= first_step)
        timeline = Timeline(
            *(self.epoch_rows, options.batch_size, options.epochs, first_row, first_step),
            later_epoch=self.origin.epoch + 1,
            later_row=self.origin.epoch_stop,
            continues=options.epoch_end == "continue",
            skips=skips,
        )
        self.skipped = skipped + tuple(
            Skipped(step=step, batches=batches, first_row=first, stop_row=stop)
            for (step, batches), (first, stop) in zip(skips, timeline.gaps(), strict=True)
        )
        self._mix(current, reweightings, bool(start and start.origin) and self.is_one_pass(current) and not is_set)
        budget_row = self._row_of(options.max_tokens) if options.max_tokens else None
        self.timeline = replace(timeline, last_row=self.mixture.end, budget_row=budget_row)

    def _row_of(self, tokens: float) -> int:
        """The fewest rows that hold so many tokens, or all that there are."""
        rows = range(self.origin.rows, MOST_ROWS if self.mixture.end is None else self.mixture.end)
        return rows.start + bisect.bisect_left(rows, tokens, key=self.tokens)

    def _with_cursors(self, carried: Mapping[int, Source]) -> tuple[Source, ...]:
        """A source that has no cursor yet begins its first pass, in the first slot that is free."""
        taken = {source.cursor.slot for source in carried.values()}
        taken |= {entry.cursor.slot for entry in (self.start.removed if self.start else ())}
        free = (slot for slot in itertools.count() if slot not in taken)
        fresh = Cursor(limits=limits_of(self.collator), lead=-self.origin.epoch)
        return tuple(
            carried[at] if at in carried else replace(self.listed[at], cursor=replace(fresh, slot=next(free)))
            for at in self.places
        )

    def _mix(self, current: int, reweightings: Sequence[Reweighting], one_pass: bool) -> None:
        origin, sources = self.origin, self.sources
        amounts, rows = [source.amount(self.mix.by) for source in sources], [len(source) for source in sources]
        limits = {index: source.limit for index, source in enumerate(sources) if source.limit is not None}

        def parts_of(weights: Sequence[float | None], tempered: bool = True) -> tuple[int, ...]:
            own = [weights[place] for place in self.places]
            return reduced(quotas(self.mix.tempered(own, amounts) if tempered else own, amounts, rows))

        first = parts_of(self.stages[current][1])
        self.weights, self._given = [Stage(origin.rows, first)], [(origin.rows, self.stages[current][1])]
        owed = None if one_pass else [source.cursor.owed for source in sources]
        self.mixture = Mixture(self.weights[0], [source.cursor.since for source in sources], owed)
        left = [s.left_of_pass(origin.epoch) if part else 0 for s, part in zip(sources, first, strict=True)]
        if one_pass and 0 < sum(left) == origin.epoch_stop - origin.rows:
            # After a change, each source is drawn by what it has left, so that all finish their pass with the epoch.
            self.mixture.follow(Stage(origin.rows, tuple(left)), {})
            self.mixture.follow(Stage(origin.epoch_stop, first), limits)
        else:
            self.mixture.follow(self.weights[0], limits)
        waiting, self.ramping, self.reweightings = list(reweightings), set[int](), list[Reweighting]()
        while waiting or current + 1 < len(self.stages):
            row, is_last = MOST_ROWS, current + 1 == len(self.stages)
            if not is_last:
                start, weights = self.stages[current + 1]
                row = self._row_of(start) if self.mix.in_tokens else int(start)
                # A stage whose sources have all run dry gives way to the next.
                row = row if self.mixture.end is None else min(row, self.mixture.end)
            if is_set := bool(waiting) and (is_last or waiting[0].row < row or waiting[0].row == origin.rows):
                self.reweightings.append(replace(waiting.pop(0), over=self.stage_digest(current)))
                row, weights = self.reweightings[-1].row, self.weights_of(self.reweightings[-1])
            else:
                current += 1
                self.ramping |= {row} if self.mix.is_within_ramp(start) else set()
            stage = Stage(row, parts_of(weights, tempered=not is_set))
            self.weights[bisect.bisect_left(self.weights, (row,)) :] = [stage]
            self._given.append((row, weights))
            self.mixture.follow(stage, limits)


def weights_option(stages: Sequence[tuple[int, Sequence[int]]]) -> dict[str, Any]:
    """What a position's options say of these stages: nothing if there is only one source."""
    return {"weights": fingerprint(str([[at, *own] for at, own in stages]))} if len(stages[0][1]) > 1 else {}
