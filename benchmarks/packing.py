"""Rows and planning time of `oneshape.pack`, beside its lower bound and best-fit decreasing.

python benchmarks/packing.py                               # generated distributions
python benchmarks/packing.py lengths.csv --rows 512 2048   # a header, then a `length,count` line for each length
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import oneshape
from oneshape.planning.solver.greedy import best_fit


def generated(length: int, count: int) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    yield "lognormal", rng.lognormal(np.log(length / 8), 1, count)
    yield "lognormal, three a row", rng.lognormal(np.log(length / 3), 0.3, count)
    yield "uniform", rng.integers(1, length + 1, count)
    yield "uniform, 1/4 to 1/2", rng.integers(length // 4, length // 2 + 1, count)
    first = rng.uniform(0.38, 0.49, count // 3 + 1)
    pairs = (np.array([first, rng.uniform(0.25, (1 - first) / 2)]) * length).astype(np.int64)
    yield "triplets", rng.permutation(np.concatenate([*pairs, length - pairs.sum(axis=0)]))
    yield "bimodal", rng.normal(rng.choice([0.17, 0.6], count), 0.04) * length
    yield "heavy tail", (1 + rng.pareto(1.1, count)) * length / 30
    yield "twelve sizes", rng.choice(rng.uniform(0.1, 0.6, 12) * length, count)


def from_files(paths: Sequence[Path]) -> Iterator[tuple[str, np.ndarray]]:
    for path in paths:
        lengths, counts = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, ndmin=2).T
        yield path.stem, np.random.default_rng(0).permutation(np.repeat(lengths, counts))


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """The result and the CPU seconds of the faster of two calls, since the first may compile."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds.append(time.process_time() - start)
    return result, max(min(seconds), 1e-6)


def measure(sizes: np.ndarray, length: int) -> tuple[int, int, int, float]:
    """oneshape's rows, the lower bound, the rows of best-fit decreasing, and oneshape's seconds."""
    sizes = np.clip(sizes, 1, length).astype(np.int64)
    plan, seconds = timed(oneshape.pack, sizes, length)
    baseline = best_fit(*np.unique(sizes, return_counts=True), length, length).repeats.sum()
    return len(plan), plan.lower_bound, baseline, seconds


def print_files(paths: Sequence[Path], lengths: Sequence[int]) -> None:
    print("| Lengths | Row length | oneshape | Lower bound | Best-fit decreasing | Time to plan |")
    print("|---|--:|--:|--:|--:|--:|")
    for (name, sizes), length in itertools.product(from_files(paths), lengths):
        rows, bound, baseline, seconds = measure(sizes, length)
        print(f"| {name} | {length:,} | {rows:,} | {bound:,} | {baseline:,} | {seconds:.2g} s |", flush=True)


def print_generated(count: int, lengths: Sequence[int]) -> None:
    """The distributions' worst figures, and the median of best-fit decreasing, since its worst is an extreme."""
    print("| Row length | oneshape, worst | Best-fit decreasing, median | Its worst | Longest time to plan |")
    print("|--:|--:|--:|--:|--:|")
    for length in lengths:
        rows, bound, baseline, seconds = np.array([measure(sizes, length) for _, sizes in generated(length, count)]).T
        ours, theirs = rows / bound - 1, baseline / bound - 1
        cells = f"{ours.max():.3%} | {np.median(theirs):.1%} | {theirs.max():.0%} | {seconds.max():.2g} s"
        print(f"| {length:,} | {cells} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="length files; without any, lengths are generated")
    parser.add_argument("--rows", nargs="+", type=int, default=[512, 8192, 131072], help="row lengths")
    parser.add_argument("--examples", type=int, default=1_000_000, help="examples in each generated distribution")
    args = parser.parse_args(argv)
    if args.files:
        print_files(args.files, args.rows)
    else:
        print_generated(args.examples, args.rows)


if __name__ == "__main__":
    main()
