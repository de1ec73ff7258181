"""The schedule that follows a position: as it was if nothing has changed, and else laid out anew from there."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from oneshape.collators.identity import limits_of
from oneshape.core.errors import PositionError
from oneshape.core.examples import ranges
from oneshape.prepare.stores import READING
from oneshape.schedule import changes, mixture
from oneshape.schedule.changes import Difference
from oneshape.schedule.legs import as_saved, carried_over, current_pass, data_of, seen_since, with_cursor
from oneshape.schedule.position import Cursor, Leg, Origin, Position, Reweighting, SourcePosition
from oneshape.schedule.schedule import Schedule
from oneshape.schedule.source import Source
from oneshape.tables.table import Table

logger = logging.getLogger("oneshape")


def resumed(schedule: Schedule, saved: Position) -> Schedule:
    """The rest of a configuration's run after a position."""
    return _Resumption(schedule, saved).schedule()


class _Resumption:
    """Finds out what has changed since a position was saved.

    Attributes:
        entries: The position's sources, and then its removed ones.
        places: For each entry that goes on, its place among the configuration's sources.
        earlier: For each entry that goes on with other examples, the table that it had.
    """

    def __init__(self, fresh: Schedule, saved: Position) -> None:
        self.fresh, self.saved, self.listed, self.seed = fresh, saved, fresh.listed, fresh.options.seed
        self.entries = [*saved.sources, *saved.removed]
        self.places: dict[int, int] = {}
        self.earlier: dict[int, Table] = {}

    def schedule(self) -> Schedule:
        fresh, saved = self.fresh, self.saved
        self._require_skips_taken()
        # These may name a source that has gone since, which is a change like any other.
        names = {source.short_name for source in self.listed}
        known = (
            each
            for each in saved.reweightings
            if each.row >= saved.rows or names >= {w.name for w in each.weights if w.weight}
        )
        saved = replace(saved, reweightings=tuple(known))
        if not saved.origin and self._agrees(same := fresh.following(saved, {})):
            return same
        self.places = changes.match(self.entries, self.listed)
        found = changes.of_options(saved.options, fresh.identity, fresh.collator) + self._of_sources()
        if not found:
            if saved.origin:
                cursors = {at: self.entries[index].cursor for index, at in self.places.items()}
                carried = {at: with_cursor(self.listed[at], cursor, self.seed) for at, cursor in cursors.items()}
                if self._agrees(same := fresh.following(replace(saved, removed=self._removed()), carried)):
                    return same
            found = self._of_past(same)
        if not changes.can_be_allowed(found):
            changes.require_allowed(found, fresh.options.allow_changes)
        then = {
            index: as_saved(self.listed[at], self.entries[index], self.seed, self.earlier.get(index))
            for index, at in self.places.items()
        }
        kinds = {kind for kind, _ in found}
        found += [each for each in self._of_mixture(then) if each.kind != "weights" or each.kind not in kinds]
        changes.require_allowed(found, fresh.options.allow_changes)
        logger.info("From step %d on: %s", saved.step, "; ".join(dict.fromkeys(text for _, text in found)))
        return self._changed(then)

    def _agrees(self, schedule: Schedule) -> bool:
        ours, theirs = (
            (one.options, [(changes.deciding(each.identity), each.rows, each.cursor.slot) for each in one.sources])
            for one in (schedule.position_at(self.saved.step, self.saved.rows), self.saved)
        )
        overs = [
            [each.over for each in one.reweightings if each.row < self.saved.rows] for one in (schedule, self.saved)
        ]
        return ours == theirs and overs[0] == overs[1]

    def _require_skips_taken(self) -> None:
        taken = {skip.step: skip.batches for skip in self.saved.skipped}
        for skip in self.fresh.options.skip:
            if skip.step < self.saved.step and taken.get(skip.step) != skip.batches:
                raise PositionError(
                    f"skip: found {skip.batches:,} batches at step {skip.step:,}, but the position is at step "
                    f"{self.saved.step:,}, and its run left out {taken.get(skip.step, 'none')} there. Resume from a "
                    f"checkpoint at or before step {skip.step:,}, or move the skip to the position's step or later."
                )

    def _of_sources(self) -> list[Difference]:
        """What has changed in the sources that the position knows."""
        drawn = len(self.saved.sources)
        # A removed source may come back with other data, and then begins anew; but not because it is read otherwise.
        lost = {
            index: entry
            for index, entry in enumerate(self.entries)
            if index not in self.places and (index < drawn or entry.encoding.get("reading") != READING)
        }
        taken = set(self.places.values())
        heirs = changes.successors(lost, {at: each for at, each in enumerate(self.listed) if at not in taken})
        new_keys = np.sort(
            np.concatenate([keys for _, keys in self._new_examples().values()] if heirs else [np.empty(0)])
        )
        found = []
        for index, entry in enumerate(self.entries):
            if index in self.places:
                found += changes.of_source(entry, self.listed[self.places[index]], same_examples=True)
                found += [] if index < drawn else [Difference("sources", f"{entry.name}: is back")]
            elif index in heirs:
                source = self.listed[heirs[index]]
                table = source.table.found(data_of(entry)) if entry.encoding == source.table.encoding else None
                # Files may move, but an example that is nowhere any longer means that the data has changed.
                if moved := table is not None and bool(_among(table.keys(), new_keys).all()):
                    self.places[index], self.earlier[index] = heirs[index], table
                found += changes.of_source(entry, source, same_examples=moved)
            elif index < drawn:
                found.append(Difference("sources", f"{entry.name}: is gone, after {entry.rows:,} rows"))
        return found

    def _new_examples(self) -> dict[int, tuple[int, np.ndarray]]:
        """For each source that has examples which it did not have: the first that may be one, and their keys."""
        stayed = (i for i in self.places if i not in self.earlier and i < len(self.saved.sources))
        known = {self.places[index]: data_of(self.entries[index]).examples for index in stayed}
        firsts = ((at, known.get(at, 0), source.table) for at, source in enumerate(self.listed))
        return {at: (first, table.keys()[first:]) for at, first, table in firsts if first < len(table)}

    def _of_past(self, same: Schedule) -> list[Difference]:
        """Why the same sources under the same options do not arrive at the position."""
        saved, now = self.saved, same.position_at(self.saved.step, self.saved.rows)
        order = [self.places[index] for index in range(len(saved.sources))]
        in_use = list(itertools.compress(same.places, same.in_use(saved.rows)))
        if added := sorted(set(in_use) - set(order)):
            return self._added(added)
        for entry, source in zip(saved.sources, (self.listed[place] for place in order), strict=True):
            if (plan := entry.identity["plan"]) != source.planned.digest:
                return [Difference(None, f"{entry.name}: plan was {plan} and is now {source.planned.digest}")]
        by_place, names = dict(zip(in_use, now.sources, strict=True)), [entry.name for entry in saved.sources]
        parts = [by_place[place].quota if place in by_place else 0 for place in order]
        when = f" from row {same.begun(saved.rows)[-1].start:,}"
        if found := changes.of_shares(names, [entry.quota for entry in saved.sources], parts, when):
            return found
        if len(in_use) == len(order):
            for index, (name, place) in enumerate(zip(names, order, strict=True)):
                if in_use[index] != place:
                    text = f"{name}: was drawn as source {index + 1}, and is now {in_use.index(place) + 1}"
                    return [Difference("sources", text)]
        if saved.reweightings and saved.options == now.options and self._in_force() is None:
            return [Difference("weights", "the configuration has other weights than those that set_weights replaced")]
        kind = "weights" if saved.mixing == mixture.VERSION else changes.ALWAYS
        if saved.options != now.options:
            # The row at which a stage starts may follow from the rule of mixing.
            follows = same.mix.in_tokens or any(source.max_passes for source in self.listed)
            text = "the stages that the run has passed had other weights or starts"
            return [Difference(kind if follows else "weights", text)]
        return [
            Difference(
                kind, f"{then.name}: gave {then.rows:,} rows, where weights and max_passes now give {each.rows:,}"
            )
            for then, each in zip(saved.sources, now.sources, strict=True)
            if then.rows != each.rows
        ]

    def _added(self, places: list[int]) -> list[Difference]:
        waiting = set(self.saved.waiting)
        return [
            Difference("weights", f"{source.short_name}: had no weight, and now has one")
            if source.table.data.digest in waiting
            else Difference("sources", f"{source.short_name}: is new, with {len(source.table):,} examples")
            for source in (self.listed[place] for place in places)
        ]

    def _of_mixture(self, then: Mapping[int, Source]) -> list[Difference]:
        """What else has changed in the stage that gave the last row. Shares are compared on the plans as they were."""
        fresh, saved, known = self.fresh, self.saved, set(self.places.values())
        kept = [index for index in range(len(saved.sources)) if index in self.places]
        names, before = [self.entries[index].name for index in kept], [self.entries[index].quota for index in kept]
        amounts, rows = [then[index].amount(fresh.mix.by) for index in kept], [len(then[index]) for index in kept]
        # Only the tokens after the last row are known, so a stage that starts within it may or may not have begun.
        first = fresh.stage_at(saved.rows - 1, saved.tokens - saved.options["budget"].get("tokens", 0))
        verdicts, stages = [], fresh.stages[first : fresh.stage_at(saved.rows, saved.tokens) + 1]
        choices = [(weights, True) for _, weights in stages]
        choices += [
            (fresh.weights_of(each), False)
            for stage in range(first, first + len(stages))
            if (each := self._in_force(stage))
        ]
        for weights, tempered in choices:
            own = [weights[self.places[index]] for index in kept]
            found = changes.of_shares(
                names, before, mixture.quotas(fresh.mix.tempered(own, amounts) if tempered else own, amounts, rows)
            )
            verdicts.append(found + self._added([at for at, w in enumerate(weights) if w != 0 and at not in known]))
        return min(verdicts, key=len)

    def _in_force(self, stage: int | None = None) -> Reweighting | None:
        """The weights that the training loop has set, if they still hold in a stage; by default, the position's."""
        fresh, saved = self.fresh, self.saved
        over = fresh.stage_digest(fresh.stage_at(saved.rows, saved.tokens) if stage is None else stage)
        names = {source.short_name for source in self.listed}
        passed = [each for each in saved.reweightings if each.row < saved.rows][-1:]
        return next((e for e in passed if e.over == over and names >= {w.name for w in e.weights if w.weight}), None)

    def _removed(self) -> tuple[SourcePosition, ...]:
        return tuple(entry for index, entry in enumerate(self.entries) if index not in self.places)

    def _changed(self, then: Mapping[int, Source]) -> Schedule:
        """The schedule that begins at the position."""
        fresh, saved, stage = self.fresh, self.saved, self.fresh.stage_at(self.saved.rows, self.saved.tokens)
        # What is added to a run that has just ended joins its last epoch, as it would have a row earlier.
        has_ended = saved.epoch == fresh.options.epochs and saved.epoch_left == saved.epoch_rows
        reweightings = [each for each in saved.reweightings if each.row >= saved.rows]
        if (held := self._in_force()) and not any(each.row == saved.rows for each in reweightings):
            reweightings.insert(0, replace(held, row=saved.rows))
        is_one_pass = fresh.is_one_pass(stage) and not any(each.row == saved.rows for each in reweightings)
        epoch = saved.epoch - (is_one_pass and has_ended)
        moves, taken = self._moves(then, epoch), {entry.cursor.slot for entry in self.entries}
        cursors = {
            at: carried_over(then[index], self.entries[index], self.listed[at], epoch, moves.pop(at, ()))
            for index, at in self.places.items()
        }
        for at, slot in zip(moves, (slot for slot in itertools.count() if slot not in taken), strict=False):
            cursors[at] = Cursor(slot=slot, limits=limits_of(fresh.collator), legs=moves[at], lead=-epoch)
        carried = {at: with_cursor(self.listed[at], cursor, self.seed) for at, cursor in cursors.items()}
        if is_one_pass:
            drawn = [place for place, weight in enumerate(fresh.stages[stage][1]) if weight != 0]
            left = sum(carried[at].left_of_pass(epoch) if at in carried else len(self.listed[at]) for at in drawn)
        else:
            left = -(-saved.epoch_left * fresh.epoch_rows // saved.epoch_rows)
        origin = Origin(rows=saved.rows, tokens=saved.tokens, epoch=epoch, epoch_stop=saved.rows + left)
        start = replace(saved, origin=origin, removed=self._removed(), reweightings=tuple(reweightings))
        return fresh.following(start, carried)

    def _moves(self, then: Mapping[int, Source], epoch: int) -> dict[int, tuple[Leg, ...]]:
        """For each source with examples that another has read in its current pass, the legs that say which."""
        begun = (index for index, entry in enumerate(self.entries) if entry.rows or entry.cursor.legs)
        givers = [index for index in begun if index not in self.places or index in self.earlier]
        new = self._new_examples() if givers else {}
        known = {index: self._seen_keys(index, then.get(index), epoch) for index in givers} if new else {}
        self._require_unmoved([i for i, each in known.items() if each is None and i < len(self.saved.sources)], new)
        if not (seen := {index: each for index, each in known.items() if each is not None}):
            return {}
        keys, owners = np.concatenate([*seen.values()]), np.repeat([*seen], [len(each) for each in seen.values()])
        order, moves = np.argsort(keys), {}
        keys, owners = keys[order], owners[order]
        for at, (first, own) in new.items():
            low, high = (np.searchsorted(keys, own, side) for side in ("left", "right"))
            others = (self.entries[index] for index in np.unique(owners[ranges(low, high - low)]))
            if legs := tuple(Leg(selection={"examples": first + len(own)}, other=each, first=first) for each in others):
                moves[at] = legs
        return moves

    def _seen_keys(self, index: int, then: Source | None, epoch: int) -> np.ndarray | None:
        """The keys of the examples that an entry has read in its current pass. None if its store is not at hand."""
        entry, any_source = self.entries[index], self.listed[0]
        if then is None:
            if (table := any_source.table.found(data_of(entry))) is None:
                return None
            then = as_saved(replace(any_source, max_passes=None), entry, self.seed, table)
        if current_pass(then, entry.rows, then.max_passes, epoch) != then.last_pass(entry.rows):
            return np.empty(0, np.int64)
        return np.unique(then.table.keys()[seen_since(then, entry.rows, self.seed).example])

    def _require_unmoved(self, gone: list[int], new: Mapping[int, tuple[int, np.ndarray]]) -> None:
        """Raises if a source seems to have taken over examples of one of these entries, whose stores are gone."""
        by_key = {entry.first_key: entry for entry in (self.entries[index] for index in gone)}
        firsts = np.array(sorted(int(key, 16) for key in by_key if key), np.int64)
        for at, (first, keys) in new.items() if gone else ():
            hits = keys[_among(keys, firsts)]
            if entry := by_key[f"{hits[0]:x}"] if len(hits) else by_key.get(None) if first else None:
                raise PositionError(
                    f"{self.listed[at].short_name} may have examples of {entry.name}, which is gone. Only that "
                    "source's store can tell which were read, and it is not in the cache. Run `oneshape prepare` "
                    "on the earlier configuration, or list both sources as they were."
                )


def _among(keys: np.ndarray, in_order: np.ndarray) -> np.ndarray:
    """Like `np.isin`, but it does not sort the second array for each source."""
    return np.searchsorted(in_order, keys, "right") > np.searchsorted(in_order, keys, "left")
