"""A k-d tree over size classes, which finds the last class that fits a row's remaining room."""

import functools
from typing import NamedTuple

import numpy as np

from oneshape.planning.solver.stock import (
    Lists,
    Stock,
    commit,
    kernel,
)

_LEAF = 8
_HUGE = (1 << 63) - 1


class Tree(NamedTuple):
    """A complete binary tree. The root is node 1, and node `n` has the children `2n` and `2n + 1`."""

    leaves: np.ndarray
    """`_LEAF` lines for each leaf: a class's sizes and then its number, which is -1 if it has run out."""
    nodes: np.ndarray
    """A line for each node: the least of each size under it, and then the greatest number."""
    place: np.ndarray
    """Each class's line in `leaves`."""
    pending: np.ndarray
    """A search's stack."""


def ranked(sizes: np.ndarray, scale: np.ndarray, combine: np.ufunc) -> tuple[np.ndarray, Tree]:
    """The classes from least to greatest, by their scaled sizes combined, and a tree over them in that order."""
    order = np.argsort(functools.reduce(combine, (sizes * scale).T), kind="stable")
    sizes = sizes[order]
    count, budgets = sizes.shape
    leaf_count = 1 << ((count - 1) // _LEAF).bit_length()
    place = np.empty(count, np.int64)
    _divide(np.arange(count), sizes * scale, leaf_count, place)
    leaves = np.full((leaf_count * _LEAF, budgets + 1), -1)
    leaves[place, :-1], leaves[place, -1] = sizes, np.arange(count)
    tree = Tree(leaves, np.zeros((2 * leaf_count, budgets + 1), np.int64), place, np.zeros(128, np.int64))
    _summarize_all(tree)
    return order, tree


@kernel
def _divide(classes: np.ndarray, points: np.ndarray, leaf_count: int, place: np.ndarray) -> None:
    """Halve the classes again and again, across the budget in which they are most spread."""
    count, parts = len(classes), 1
    while parts < leaf_count:
        for part in range(parts):
            start, end = part * count // parts, (part + 1) * count // parts
            axis, widest = 0, -1.0
            for d in range(points.shape[1]):
                spread = 0.0
                for i in range(start, end, 1 + (end - start) // 64):
                    spread += abs(points[i, d] - points[start + end - 1 - i, d])
                if spread > widest:
                    axis, widest = d, spread
            _select(classes, points, axis, start, end - 1, (2 * part + 1) * count // (2 * parts))
        parts *= 2
    for part in range(parts):
        start = part * count // parts
        for i in range(start, (part + 1) * count // parts):
            place[classes[i]] = part * _LEAF + i - start


@kernel
def _select(classes: np.ndarray, points: np.ndarray, axis: int, first: int, last: int, middle: int) -> None:
    """Hoare's selection: afterwards no point before `middle` is greater along `axis` than any from there on."""
    while first < last:
        pivot = points[first + 2654435761 % (last - first + 1), axis]
        i, j = first, last
        while i <= j:
            while points[i, axis] < pivot:
                i += 1
            while points[j, axis] > pivot:
                j -= 1
            if i <= j:
                classes[i], classes[j] = classes[j], classes[i]
                for d in range(points.shape[1]):
                    points[i, d], points[j, d] = points[j, d], points[i, d]
                i, j = i + 1, j - 1
        if j < middle:
            first = i
        if middle < i:
            last = j


@kernel
def _summarize(tree: Tree, node: int) -> bool:
    """Bring one node up to date, and say whether it changed."""
    nodes = tree.nodes
    first = (node - len(nodes) // 2) * _LEAF
    lines, start, end = (nodes, 2 * node, 2 * node + 2) if first < 0 else (tree.leaves, first, first + _LEAF)
    last = -1
    for i in range(start, end):
        last = max(last, lines[i, -1])
    changed = last != nodes[node, -1]
    nodes[node, -1] = last
    for d in range(nodes.shape[1] - 1):
        least = _HUGE
        for i in range(start, end):
            if lines[i, -1] >= 0:
                least = min(least, lines[i, d])
        changed |= least != nodes[node, d]
        nodes[node, d] = least
    return changed


@kernel
def _summarize_all(tree: Tree) -> None:
    for node in range(len(tree.nodes) - 1, 0, -1):
        _summarize(tree, node)


@kernel
def last_fitting(tree: Tree, stock: Stock, room: np.ndarray, visits: int) -> int:
    """The last class with a free example within `room`, or -1.

    After `visits` nodes it settles for the last found so far, and some time later for none, so that a search's cost
    does not grow with the tree.
    """
    leaves, nodes, pending = tree.leaves, tree.nodes, tree.pending
    budgets = len(room)
    best, depth = -1, 1
    pending[0] = 1
    while depth and (visits > 0 or (best < 0 and visits > -4096)):
        visits -= 1
        depth -= 1
        node = pending[depth]
        promising = nodes[node, budgets] > best
        for d in range(budgets):
            promising &= nodes[node, d] <= room[d]
        if not promising:
            continue
        first = (node - len(nodes) // 2) * _LEAF
        if first < 0:
            better = 2 * node + (nodes[2 * node + 1, budgets] > nodes[2 * node, budgets])
            pending[depth], pending[depth + 1] = better ^ 1, better
            depth += 2
            continue
        for i in range(first, first + _LEAF):
            k = leaves[i, budgets]
            fits = k > best
            for d in range(budgets):
                fits &= leaves[i, d] <= room[d]
            if fits and stock.left[k] > stock.held[k]:
                best = k
    return best


@kernel
def hold(sizes: np.ndarray, stock: Stock, room: np.ndarray, k: int, copies: int, row: list[int]) -> None:
    """Add up to `copies` examples of class `k`, of which one is known to fit."""
    copies = min(copies, stock.left[k] - stock.held[k])
    if copies > 1:
        for d in range(len(room)):
            if sizes[k, d]:
                copies = min(copies, room[d] // sizes[k, d])
    for d in range(len(room)):
        room[d] -= copies * sizes[k, d]
    stock.held[k] += copies
    row.append(k)


@kernel
def commit_row(stock: Stock, tree: Tree, row: list[int], limit: int, written: Lists) -> int:
    """`commit`, and take the classes that run out from the tree."""
    classes = written[2]
    start = len(classes)
    repeats = commit(stock, row, limit, written)
    for entry in range(start, len(classes)):
        if stock.left[classes[entry]] == 0:
            place = tree.place[classes[entry]]
            tree.leaves[place, -1] = -1
            node = len(tree.nodes) // 2 + place // _LEAF
            while node and _summarize(tree, node):
                node //= 2
    return repeats


@kernel
def top_up(sizes: np.ndarray, stock: Stock, tree: Tree, room: np.ndarray, visits: int, row: list[int]) -> None:
    """Add the greatest examples that fit until none does."""
    while True:
        k = last_fitting(tree, stock, room, visits)
        if k < 0:
            return
        hold(sizes, stock, room, k, stock.left[k], row)
