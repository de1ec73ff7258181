"""From a schedule to a position, and back: as it was if nothing has changed, and else laid out anew from there."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace

from oneshape.collators.identity import limits_of
from oneshape.core.errors import PositionError
from oneshape.schedule import changes
from oneshape.schedule.changes import Difference, short_name
from oneshape.schedule.legs import as_saved, carried_over, on_course
from oneshape.schedule.mixture import Stage, quotas
from oneshape.schedule.position import FORMAT, Course, Origin, Position, SourcePosition, Steering
from oneshape.schedule.schedule import Past, Schedule, Setup, left_of_pass, spelled, unspelled
from oneshape.schedule.source import Source

logger = logging.getLogger("oneshape")


def position_at(schedule: Schedule, step: int, rows: int) -> Position:
    """Where a run stands after so many steps and rows. Nothing that lies ahead enters it."""
    setup, past, timeline = schedule.setup, schedule.past, schedule.timeline
    stages, listed = schedule.begun(rows), schedule.in_use(rows)
    sources = list(itertools.compress(zip(schedule.sources, schedule.mixture.consumed(rows), strict=True), listed))
    options = dict(setup.identity)
    if len(sources) > 1:
        options["weights"] = spelled([Stage(at, tuple(itertools.compress(parts, listed))) for at, parts in stages])
    skipped, steering = tuple(skip for skip in schedule.skipped if skip.step < step), None
    moved = any(source.course.slot != index for index, (source, _) in enumerate(sources))
    if past.origin or skipped or moved or setup.options.allow_changes:
        steering = Steering(
            tokens=schedule.tokens(rows),
            epoch_rows=timeline.epoch_rows,
            epoch_left=timeline.epoch_stop(rows) - rows,
            origin=past.origin,
            skipped=skipped,
            removed=past.removed,
            waiting=tuple(s.table.data for s, is_listed in zip(schedule.sources, listed, strict=True) if not is_listed),
        )
    return Position(
        format=FORMAT if steering else 1,
        step=step,
        epoch=timeline.epoch_of(rows),
        rows=rows,
        options=options,
        sources=tuple(
            SourcePosition(
                name=short_name(source),
                rows=count,
                identity=source.identity,
                encoding=source.encoding,
                course=source.course if steering else None,
            )
            for source, count in sources
        ),
        steering=steering,
    )


def resumed(setup: Setup, saved: Position) -> Schedule:
    """The schedule that follows a position."""
    return _Resumption(setup, saved).schedule()


class _Resumption:
    """`entries` has the position's sources and then its removed ones, and `courses` the course of each."""

    def __init__(self, setup: Setup, saved: Position) -> None:
        self.setup, self.saved, self.seed = setup, saved, setup.options.seed
        self.entries = [*saved.sources, *(saved.steering.removed if saved.steering else ())]
        limits = limits_of(saved.options)
        self.courses = [each.course or Course(slot=slot, limits=limits) for slot, each in enumerate(self.entries)]
        self.past = Past(saved.rows, saved.step, saved.steering.skipped if saved.steering else ())

    def schedule(self) -> Schedule:
        setup, saved, allowed = self.setup, self.saved, self.setup.options.allow_changes
        self._require_skips_taken()
        origin = saved.steering.origin if saved.steering else None
        if not origin and self._agrees(same := Schedule(setup, self.past)):
            return same
        places = changes.match(self.entries, setup.sources)
        found = changes.of_options(saved.options, setup.identity) + self._of_sources(places)
        if not found:
            if origin:
                kept = {
                    at: on_course(setup.sources[at], self.courses[index], self.seed) for index, at in places.items()
                }
                same = Schedule(setup, replace(self.past, origin=origin, sources=kept, removed=self._removed(places)))
                if self._agrees(same):
                    return same
            found = self._of_past(same, places)
        # Whatever can be refused is, before the work of planning the past again.
        changes.require_allowed(found, allowed)
        then = {i: as_saved(setup.sources[at], self.entries[i], self.courses[i], self.seed) for i, at in places.items()}
        tokens = self._tokens(then)
        found += self._of_mixture(places, then, tokens)
        changes.require_allowed(found, allowed)
        logger.info("From step %d on: %s", saved.step, "; ".join(dict.fromkeys(text for _, text in found)))
        return self._changed(places, then, tokens)

    def _agrees(self, schedule: Schedule) -> bool:
        now = position_at(schedule, self.saved.step, self.saved.rows)
        ours, theirs = ([(each.identity, each.rows) for each in one.sources] for one in (now, self.saved))
        slots = [each.course.slot if each.course else index for index, each in enumerate(now.sources)]
        saved_slots = [course.slot for course in self.courses[: len(theirs)]]
        return (now.options, ours, slots) == (self.saved.options, theirs, saved_slots)

    def _require_skips_taken(self) -> None:
        taken = {skip.step: skip.batches for skip in self.past.skipped}
        for skip in self.setup.options.skip:
            if skip.step < self.saved.step and taken.get(skip.step) != skip.batches:
                raise PositionError(
                    f"skip: found {skip.batches:,} batches at step {skip.step:,}, but the position is at step "
                    f"{self.saved.step:,}, and its run left out {taken.get(skip.step, 'none')} there. Resume from a "
                    f"checkpoint at or before step {skip.step:,}, or move the skip to the position's step or later."
                )

    def _of_sources(self, places: Mapping[int, int]) -> list[Difference]:
        """What has changed in the sources that the position knows."""
        sources, found = self.setup.sources, []
        others = [sources[place] for place in sorted(set(range(len(sources))) - set(places.values()))]
        for index, entry in enumerate(self.entries):
            in_use = index < len(self.saved.sources)
            if index in places:
                found += changes.of_source(entry, sources[places[index]], True)
                found += [] if in_use else [Difference("sources", f"{entry.name}: is back")]
            elif (successor := self._successor(entry, others, in_use)) is not None:
                found += changes.of_source(entry, successor, False)
            elif in_use:
                found.append(Difference("sources", f"{entry.name}: is gone, after {entry.rows:,} rows"))
        return found

    def _successor(self, entry: SourcePosition, others: list[Source], in_use: bool) -> Source | None:
        """The source that seems to be this one with other examples, and must not pass for a new one."""
        if not in_use:
            return None
        alone = len(others) == 1 and "sources" not in self.setup.options.allow_changes
        for source in others:
            # A source with no name of its own is called by all its paths.
            names = [short_name(source), *(path.rsplit("/", 1)[-1] for path in source.name.split(", "))]
            if entry.name in names or source.encoding.get("tokenizer") != entry.encoding.get("tokenizer"):
                return source
        return others[0] if alone and len(self.setup.sources) == len(self.saved.sources) else None

    def _of_past(self, same: Schedule, places: Mapping[int, int]) -> list[Difference]:
        """Why the same sources under the same options do not arrive at the position."""
        saved, names = self.saved, [each.name for each in self.saved.sources]
        order = [places[index] for index in range(len(names))]
        index_of = {place: index for index, place in enumerate(same.places)}
        if added := sorted(set(itertools.compress(same.places, same.in_use(saved.rows))) - set(order)):
            return self._added(added)
        for entry, source in zip(saved.sources, (self.setup.sources[place] for place in order), strict=True):
            if (plan := entry.identity["plan"]) != source.planned.digest:
                return [Difference(None, f"{entry.name}: plan was {plan} and is now {source.planned.digest}")]
        now = [Stage(at, tuple(parts[index_of[place]] for place in order)) for at, parts in same.begun(saved.rows)]
        if found := changes.of_stages(names, unspelled(saved.options.get("weights"), same.origin.rows), now):
            return found
        for index, (name, place) in enumerate(zip(names, order, strict=True)):
            if index_of[place] != index and order != sorted(order, key=index_of.__getitem__):
                return [
                    Difference("sources", f"{name}: was drawn as source {index + 1}, and is now {index_of[place] + 1}")
                ]
        given = same.mixture.consumed(saved.rows)
        counts = [
            (each.name, each.rows, given[index_of[place]]) for each, place in zip(saved.sources, order, strict=True)
        ]
        texts = [
            f"{name}: gave {a:,} rows, where weights and max_passes now give {b:,}" for name, a, b in counts if a != b
        ]
        return [Difference("weights", text) for text in texts or ["the weights differ in their last digits"]]

    def _added(self, places: list[int]) -> list[Difference]:
        waiting = self.saved.steering.waiting if self.saved.steering else ()
        return [
            Difference("weights", f"{short_name(source)}: had no weight, and now has one")
            if source.table.data in waiting
            else Difference("sources", f"{short_name(source)}: is new, with {len(source.table):,} examples")
            for source in (self.setup.sources[place] for place in places)
        ]

    def _of_mixture(self, places: Mapping[int, int], then: Mapping[int, Source], tokens: int) -> list[Difference]:
        """What else has changed in the stage that gave the last row. Shares are compared on the plans as they were."""
        setup, saved, known = self.setup, self.saved, set(places.values())
        kept = [index for index in range(len(saved.sources)) if index in places]
        before = unspelled(saved.options.get("weights"))[-1].quotas
        amounts, rows = [then[index].amount(setup.mix.by) for index in kept], [len(then[index]) for index in kept]
        # Only the tokens after the last row are known, so a stage that starts within it may or may not have begun.
        first = setup.stage_at(saved.rows - 1, tokens - saved.options["budget"].get("tokens", 0))
        verdicts = []
        for _, weights in setup.stages[first : setup.stage_at(saved.rows, tokens) + 1]:
            now = quotas([weights[places[index]] for index in kept], amounts, rows)
            found = changes.of_shares([self.entries[index].name for index in kept], [before[i] for i in kept], now)
            verdicts.append(found + self._added([at for at, w in enumerate(weights) if w != 0 and at not in known]))
        return min(verdicts, key=len)

    def _tokens(self, then: Mapping[int, Source]) -> int:
        """Format 1 does not have them. The rows of a source that is gone count as full."""
        if self.saved.steering:
            return self.saved.steering.tokens
        full = self.saved.options["budget"].get("tokens", 0)
        return sum(then[i].tokens(each.rows) if i in then else each.rows * full for i, each in enumerate(self.entries))

    def _removed(self, places: Mapping[int, int]) -> tuple[SourcePosition, ...]:
        gone = (index for index in range(len(self.entries)) if index not in places)
        return tuple(replace(self.entries[index], course=self.courses[index]) for index in gone)

    def _changed(self, places: Mapping[int, int], then: Mapping[int, Source], tokens: int) -> Schedule:
        """The schedule that begins at the position."""
        setup, saved, limits = self.setup, self.saved, limits_of(self.setup.identity)
        stage, (rows, whole), kept = setup.stage_at(saved.rows, tokens), self._epoch_left(then), {}
        # What is added to a run that has just ended joins its last epoch, as it would have a row earlier.
        epoch = saved.epoch - (setup.is_one_pass(stage) and saved.epoch == setup.options.epochs and rows == whole)
        for index, place in places.items():
            course = carried_over(then[index], self.entries[index].rows, setup.sources[place], limits, epoch)
            kept[place] = on_course(setup.sources[place], course, self.seed)
        drawn = [place for place, weight in enumerate(setup.stages[stage][1]) if weight != 0]
        if setup.is_one_pass(stage):
            left = sum(left_of_pass(kept[at], epoch) if at in kept else len(setup.sources[at]) for at in drawn)
        else:
            left = -(-rows * setup.epoch_rows // whole)
        new = [short_name(setup.sources[place]) for place in drawn if place not in kept]
        gone = [
            each.name
            for index, each in enumerate(self.entries)
            if index not in places and each.rows and (index < len(saved.sources) or each.name in new)
        ]
        if gone and new:
            logger.warning(
                "%s is gone and %s is new. Any example that they share is trained on again. A source goes on where "
                "it was only if its examples are the same or have others appended.",
                *(", ".join(names[:5]) for names in (gone, new)),
            )
        origin = Origin(rows=saved.rows, tokens=tokens, epoch=epoch, epoch_stop=saved.rows + left)
        return Schedule(setup, replace(self.past, origin=origin, sources=kept, removed=self._removed(places)))

    def _epoch_left(self, then: Mapping[int, Source]) -> tuple[int, int]:
        """The rows that were left of the epoch, and those of a whole one. In format 1, removed sources do not count."""
        saved = self.saved
        if saved.steering:
            return saved.steering.epoch_left, saved.steering.epoch_rows
        if whole := saved.options.get("mix.epoch_rows"):
            return whole - saved.rows % whole, whole
        first = unspelled(saved.options.get("weights"))[0].quotas
        whole = sum(len(source) for index, source in then.items() if first[index]) or 1
        left = (saved.epoch + 1) * whole - sum(self.entries[index].rows for index in then)
        return min(max(left, 1), whole), whole
