"""Plans examples that hold several sequences. One that fits no row is divided between its sequences, at no loss.

A part is a stretch of the example's tokens, so that what is left of it can be planned anew for rows of another size.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oneshape.config import PackingMode
from oneshape.planning.build import Planned, build_plan
from oneshape.planning.overflow import OverflowRule
from oneshape.planning.plan import Spans
from oneshape.planning.rest import Stretches, of_stretches, unseen
from oneshape.tables.table import Table


class Parts(NamedTuple):
    """Stretches of examples, which end where truncation cuts a tree's. `sizes` are those from before that."""

    stretches: Stretches
    sizes: np.ndarray
    of_tree: np.ndarray


def left_of(table: Table, members: np.ndarray, seen: Stretches | None, cuts: bool) -> Stretches:
    """What has not been seen of these examples. Unless documents are cut, one is done once any of it has been."""
    lengths, seen = np.zeros(len(table), np.int64), seen or Stretches(*np.empty((3, 0), np.int64))
    lengths[members] = table.sizes(["tokens"], members)[:, 0]
    lengths[seen.example] *= cuts | table.are_trees(seen.example)
    return unseen(lengths, seen)


def parts_of(table: Table, left: Stretches, truncate: bool) -> Parts:
    """These stretches, with those of trees divided so that they fit a row if they can."""
    names, limits = list(table.limits), list(table.limits.values())
    sizes, trees = table.sizes(names, left.example), table.are_trees(left.example)
    divided = trees & ((left.stop - left.start < sizes[:, 0]) | (sizes > limits).any(axis=1))
    sizes[:, 0] = left.stop - left.start
    rows = [np.column_stack([*left, trees, sizes])[~divided]]
    for at, (index, example) in zip(np.flatnonzero(divided), table.whole(left.example[divided]), strict=True):
        for start, stop, size in table.collator.divide(example, left.start[at], left.stop[at]) if example else ():
            stop -= max(size["tokens"] - limits[0], 0) * truncate
            rows.append(np.array([[index, start, max(start, stop), True, *(size.get(name, 0) for name in names)]]))
    found = np.concatenate(rows)
    found = found[np.lexsort((found[:, 1], found[:, 0]))]
    return Parts(Stretches(*found[:, :3].T.copy()), found[:, 4:], found[:, 3] > 0)


def shortened_sizes(table: Table, parts: Parts, chosen: np.ndarray) -> np.ndarray:
    """The sizes of some oversize parts after truncation; zeros where nothing to learn is left."""
    example, start, stop = (array[chosen] for array in parts.stretches)
    sizes, plain = np.zeros_like(parts.sizes[chosen]), ~parts.of_tree[chosen]
    sizes[plain] = table.shortened_sizes(example[plain])
    # An answer that has lost its end cannot be compared with the others.
    cut = np.flatnonzero(~plain & (start < stop) & (table.needs.max_answers is None))
    heads = Spans(np.array([0, len(cut)]), example[cut], start[cut], stop[cut])
    sizes[cut[table.loss_tokens(heads, False) > 0]] = [table.limits["tokens"], *[1] * (sizes.shape[1] - 1)]
    return sizes


def plan_trees(table: Table, left: Stretches, rule: OverflowRule, packing: PackingMode, shuffle: bool) -> Planned:
    """Plans these stretches of a table that has trees. Read the plan with `rest_spans`."""
    parts = parts_of(table, left, rule.rule == "truncate")
    examples = parts.stretches.example
    rule = replace(
        rule, place=lambda at: table.place(examples[at]), shorten=lambda at: shortened_sizes(table, parts, at)
    )
    if rule.rule == "split":
        # That rule is for documents: it would part an answer from its prompt.
        replace(rule, rule="error").apply(parts.sizes * parts.of_tree[:, None], None)
    plan, counts, _ = build_plan(parts.sizes, None, rule, packing, shuffle)
    pieces = np.unique(examples, return_counts=True)[1]
    counts.examples, counts.split = len(pieces), counts.split + int(np.count_nonzero(pieces > 1))
    return of_stretches(plan, counts, parts.stretches)
