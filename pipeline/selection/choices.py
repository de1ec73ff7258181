"""What a source's `attach`, `exclude` and `where` make of its store."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from oneshape.collators.base import Collator
from oneshape.config import Config, SourceConfig
from oneshape.config.files import ListConfig
from oneshape.config.where import LENGTH, Where, keeps
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.encoders.carried import KEPT, kept_of
from oneshape.fs.folder import Folder, fingerprint
from oneshape.selection.attached import Attachment, Joined
from oneshape.selection.lists import Join, Listed
from oneshape.selection.marks import IN_TURN, Marks, Result, marked
from oneshape.selection.names import Names
from oneshape.store.reader import Store


@dataclasses.dataclass
class Choices:
    """What they make of it.

    Attributes:
        selection: The marks of the examples that they leave out, by rule.
        counts: For each list, how many of its entries have found an example, and how many have not.
    """

    marks: Marks
    names: Names
    selection: dict[str, str] = dataclasses.field(default_factory=dict)
    attachments: Sequence[Attachment] = ()
    counts: dict[str, list[int]] = dataclasses.field(default_factory=dict)


class Chooser:
    """Parts the keys of a source into those that make its store and those that act on it.

    Args:
        source: Its keys.
        config: The whole configuration.
        collator: With all its fields.
        cache: The cache folder.
        sifted: If the source names a store, the columns of the `where` with which that was made.

    Attributes:
        stored: The source as its store is made.
        fields: The collator's fields that are attached, and so are no part of the store.
    """

    def __init__(
        self, source: SourceConfig, config: Config, collator: Collator, cache: Folder, sifted: Collection[str] | None
    ) -> None:
        self._source, self._config, self._collator, self._cache = source, config, collator, cache
        self._attached: list[tuple[Listed, list[str], Where]] = []
        where, self.fields = dict(source.where), set[str]()
        for listed in self._lists(source.attach):
            columns = {*listed.columns} - {*listed.key_columns(source.keep_columns)}
            fields = sorted(columns & collator.needs.fields.keys())
            own = {name: where.pop(name) for name in list(where) if {name, name.partition(".")[0]} & columns}
            if not (fields or own) or self.fields.intersection(fields):
                found = (
                    f"{min(self.fields.intersection(fields))!r}, which another file has too"
                    if fields
                    else f"the columns {', '.join(sorted(columns)) or '(none)'}"
                )
                raise ConfigError(
                    f"attach: {listed.label} has {found}, expected one that only it gives to a field of the collator "
                    "or to `where`. Name a column there, or leave the file out."
                )
            self.fields.update(fields)
            self._attached.append((listed, fields, own))
        self._length = {LENGTH: where.pop(LENGTH)} if LENGTH in where else {}
        later = [name for name in where if sifted is not None and name not in sifted and name in source.keep_columns]
        self._kept = {name: where.pop(name) for name in later}
        self.stored = dataclasses.replace(source, where=where)

    def choose(self, store: Store, marks: Marks) -> Choices:
        """Works out whatever the cache does not have yet."""
        choices = Choices(marks, Names(store, self._config.base))
        attachments = []
        for listed, fields, _ in self._attached:
            if fields:
                joined = {name: Joined.of(name, self._collator) for name in fields}
                made = Attachment(
                    listed, self._join(listed, choices), self._recipe(listed, choices), store, joined, self._cache
                )
                attachments.append(made.with_stores(made.store.cached(self._config.disk_cache_gb), store))
                choices.counts[listed.label] = made.counts
        choices.attachments, sifting = attachments, [(listed, own) for listed, _, own in self._attached if own]
        if sifting or self._length or self._kept:
            lists = [[self._recipe(listed, choices), own] for listed, own in sifting]
            recipe = {"store": store.folder.name, "where": [self._length, self._kept, *lists]}
            self._note(
                choices,
                "where",
                [each for each, _ in sifting],
                marks.result(recipe, lambda: self._unwanted(sifting, choices)),
            )
        if excluded := self._lists(self._source.exclude):
            recipe = {"exclude": [self._recipe(listed, choices) for listed in excluded]}
            self._note(choices, "exclude", excluded, marks.result(recipe, lambda: self._excluded(excluded, choices)))
        return choices

    def _lists(self, configs: Any) -> list[Listed]:
        return lists_of(configs, self._source.storage_options, self._config.base, self._cache)

    def _others(self, listed: Listed) -> list[str]:
        having = (each for each in self._config.all_sources() if listed.config.path in each.listed_paths)
        return sorted({source.label for source in having} - {self._source.label})

    def _kept_columns(self, choices: Choices) -> Sequence[str]:
        """A source that names a store need not repeat the keys that made it."""
        return choices.names.store.manifest["recipe"]["options"].get("keep_columns", ())

    def _join(self, listed: Listed, choices: Choices) -> Join:
        return Join(listed, choices.names, self._kept_columns(choices), self._others(listed))

    def _recipe(self, listed: Listed, choices: Choices) -> list[Any]:
        return [choices.names.store.folder.name, fingerprint(choices.names.files), listed.digest, self._others(listed)]

    def _note(self, choices: Choices, rule: str, lists: Iterable[Listed], result: Result) -> None:
        choices.selection |= {rule: mark} if (mark := result.facts["mark"]) else {}
        choices.counts |= {each.label: counts for each, counts in zip(lists, result.facts["counts"], strict=True)}

    def _excluded(self, lists: Sequence[Listed], choices: Choices) -> Result:
        mask, in_turn, counts = np.zeros(len(choices.names.store), bool), [], []
        for join in (self._join(listed, choices) for listed in lists):
            for _ in join.entries():
                pass
            found, firsts = [], []
            for _, examples, entries in join.pairs():
                new = (np.diff(examples, prepend=-1) > 0) & ~mask[examples]
                mask[examples] = True
                found.append(examples[new])
                firsts.append(entries[new])
            counts.append(join.counts)
            del join
            in_turn.append(np.concatenate(found)[np.argsort(np.concatenate(firsts), kind="stable")])
        mark, arrays = marked(mask)
        return Result({"mark": mark, "counts": counts}, arrays | {IN_TURN: np.concatenate(in_turn)})

    def _unwanted(self, sifting: Sequence[tuple[Listed, Where]], choices: Choices) -> Result:
        store, counts = choices.names.store, []
        wanted = _of_wanted_length(store, self._length, self._collator) if self._length else np.ones(len(store), bool)
        for run, columns in store.blocks([KEPT]) if self._kept else ():
            for example, words in zip(run, columns[KEPT], strict=True):
                with located(self._source.label):
                    wanted[example] &= keeps(self._kept, {} if words is None else kept_of(words))
        for listed, where in sifting:
            join, verdicts = self._join(listed, choices), bytearray()
            for entry in join.entries():
                try:
                    verdicts.append(keeps(where, entry.cells))
                except DataError as error:
                    raise DataError(f"{entry.place}: {error}") from None
            for run, examples, entries in join.pairs():
                own, said = np.full(len(run), keeps(where, {})), np.frombuffer(verdicts, bool)[entries]
                own[examples - run.start] = said
                if (torn := own[examples - run.start] != said).any():
                    raise DataError(
                        f"{listed.label}: found several entries for {store.place(int(examples[torn][0]))}, of which "
                        "`where` keeps only some. Give each example one entry."
                    )
                wanted[run.start : run.stop] &= own
            counts.append(join.counts)
        mark, arrays = marked(~wanted)
        return Result({"mark": mark, "counts": counts}, arrays)


def lists_of(
    configs: Iterable[ListConfig], storage_options: Mapping[str, Any], base: str, cache: Folder
) -> list[Listed]:
    """The files of a key. They are reached with these options, unless they have their own."""
    own = (dataclasses.replace(each, storage_options=each.storage_options or dict(storage_options)) for each in configs)
    return [Listed(each, base, cache) for each in own]


def require_matches(all_choices: Iterable[Choices]) -> None:
    """Raises for a list of which no entry has found an example, in any of the sources that have it."""
    counts: dict[str, list[int]] = {}
    for label, own in (each for choices in all_choices for each in choices.counts.items()):
        counts[label] = max(own, counts.get(label, own))
    for label, (matched, unmatched) in counts.items():
        if not matched:
            raise DataError(
                f"{label}: none of its {unmatched:,} entries names an example of the source, expected at least one. "
                "Check its `file` and `record`, or its kept column; `oneshape show` prints some examples' names."
            )


def _of_wanted_length(store: Store, where: Where, collator: Collator) -> np.ndarray:
    if "tokens" not in collator.budget:
        raise ConfigError(f"where.{LENGTH}: the examples of {collator.name} are not measured in tokens. Leave it out.")
    lengths = store.all_numbers("size.tokens" if "size.tokens" in store.names else "ends.input_ids")
    verdicts = np.zeros(lengths.max() + 1, bool)
    verdicts[lengths] = True
    present = np.flatnonzero(verdicts)
    verdicts[present] = [keeps(where, {LENGTH: length}) for length in present.tolist()]
    return verdicts[lengths]
