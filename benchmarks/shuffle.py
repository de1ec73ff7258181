"""Whether tight rows spoil the shuffle: a step's mix of lengths and of sources, and row-mates from epoch to epoch.

python benchmarks/shuffle.py [LENGTHS.csv ...]
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import corpus
import numpy as np

import oneshape
from oneshape.schedule.mixture import Mixture, Stage

ROWS, EXAMPLES = 32, 200_000


def distance(steps: Sequence[np.ndarray], lengths: np.ndarray) -> float:
    """The mean share of a step's tokens that would have to move to another fifth of the lengths to match the whole."""
    ordered = np.sort(lengths)
    edges = np.unique(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() * np.arange(1, 5) / 5)])

    def shares(sizes: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(edges, sizes), sizes, len(edges) + 1) / sizes.sum()

    whole = shares(lengths)
    return float(np.mean([np.abs(shares(sizes) - whole).sum() / 2 for sizes in steps]))


def measure(name: str, found: corpus.Lengths, row: int) -> None:
    lengths = corpus.draw(found, EXAMPLES, row)
    collator = oneshape.collators.get("causal_lm", length=row)
    # Only the plan is looked at, so the examples need not exist.
    pipe = oneshape.Pipeline.from_source(range(EXAMPLES), collator, batch_size=ROWS, sizes=lengths, epochs=2)
    source, steps = oneshape.StepSource(pipe), len(pipe) // 2
    spans = [source[step].parts[0].spans for step in range(len(pipe))]
    shuffled = np.random.default_rng(0).permutation(lengths)
    draws = np.split(shuffled, np.searchsorted(np.cumsum(shuffled), np.arange(ROWS * row, lengths.sum(), ROWS * row)))[
        :-1
    ]
    planned, drawn = distance([lengths[step.example] for step in spans[: steps - 1]], lengths), distance(draws, lengths)
    first, second = (
        {
            pair
            for step in epoch
            for examples in np.split(step.example, step.offsets[1:-1])
            for pair in itertools.combinations(sorted(examples.tolist()), 2)
        }
        for epoch in (spans[:steps], spans[steps:])
    )
    print(f"| {name} | {row:,} | {planned:.1%} | {drawn:.1%} | {len(first & second) / len(first):.2%} |")


def sources() -> None:
    weights, steps = np.array([60, 25, 10, 5]), 1000
    found = Mixture([Stage(0, tuple(weights.tolist()))]).locate(np.arange(steps * ROWS))
    planned = np.stack([(found[source] >= 0).reshape(steps, ROWS).sum(axis=1) for source in range(4)], axis=1)
    drawn = np.random.default_rng(0).multinomial(ROWS, weights / 100, steps)
    ours, theirs = (np.abs(counts / ROWS - weights / 100).sum(axis=1).mean() / 2 for counts in (planned, drawn))
    print(f"\nWith sources weighted 60:25:10:5, a step is {ours:.1%} from the weights, and a random one {theirs:.1%}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", help="CSV files with the header length,count")
    sets = {Path(path).stem: corpus.read_lengths(path) for path in parser.parse_args(argv).lengths}
    print("| Lengths | Row length | oneshape | Random | Pairs that share a row again in the next epoch |")
    print("|---|--:|--:|--:|--:|")
    for (name, lengths), row in itertools.product((sets or corpus.made_up()).items(), (512, 2048)):
        measure(name, lengths, row)
    sources()


if __name__ == "__main__":
    main()
