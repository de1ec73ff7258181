"""How many rows `share_prefixes` would save."""

import itertools
from dataclasses import replace

import numpy as np

from oneshape.collators.needs import SEQUENCES
from oneshape.collators.trees import sharing
from oneshape.schedule.schedule import Schedule
from oneshape.schedule.source import Source
from oneshape.tables.live import LiveTable
from oneshape.tables.table import whole_spans

_RUNS, _RUN_LENGTH = 8, 500
"""A large source is judged by so many runs of neighbouring examples, as those of one record are."""


def rows_saved(run: Schedule) -> int:
    """The rows that one pass over all sources would need less, or 0 if the collator cannot share or does already."""
    return round(sum(len(each) * _share_saved(each) for each in run.sources)) if run.collator.needs.shareable else 0


def _share_saved(source: Source) -> float:
    table, members = source.table, source.members()
    count = len(table) if members is None else len(members)
    starts = np.linspace(0, max(count - _RUN_LENGTH, 0), _RUNS, dtype=np.int64)
    chosen = np.unique(np.add.outer(starts, np.arange(min(_RUN_LENGTH, count))))
    chosen = chosen if members is None else members[chosen]
    chosen = chosen[(table.sizes(list(table.limits), chosen) <= list(table.limits.values())).all(axis=1)]
    records = list(zip(*(numbers.tolist() for numbers in table.origins(chosen)), strict=True))
    if source.rules.packing == "concat" or not records or not (table.needs.pairs or len(set(records)) < len(records)):
        return 0
    examples = table.read(whole_spans(chosen), truncate=False).examples.held()
    whole = [name for name, field in table.needs.fields.items() if not field.per_token]
    kin = [(record, [each[name].tobytes() for name in whole]) for record, each in zip(records, examples, strict=True)]
    groups = itertools.groupby(zip(kin, examples, strict=True), lambda pair: pair[0])
    trees = examples if table.needs.pairs else [{SEQUENCES: [each for _, each in group]} for _, group in groups]
    rules = replace(source.rules, shuffle=True)
    shared = rules.plan(LiveTable(trees, sharing(table.collator)), None)
    return 1 - len(shared.plan) / len(rules.plan(table, chosen).plan)
