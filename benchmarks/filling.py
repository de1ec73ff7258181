"""Where the speed of reading a store has its limits: a first pass, a second thread, and a plain copy of the arrays.

python benchmarks/filling.py [LENGTHS.csv ...]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import corpus
import numpy as np

import oneshape

ROWS, LENGTH = 32, 2048


@contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def fastest(work: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.process_time) -> float:
    """The seconds of the fastest of a few runs."""
    seconds = []
    for _ in range(repeats):
        start = clock()
        work()
        seconds.append(clock() - start)
    return min(seconds)


def in_turns(works: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """The best seconds of each. They take turns, so that all meet the same noise from the machine's other users."""
    with one_core():
        rounds = [[fastest(work, 1) for work in works.values()] for _ in range(turns)]
    return dict(zip(works, map(min, zip(*rounds, strict=True)), strict=True))


def consume(items: Iterable[object]) -> None:
    for _ in items:
        pass


def print_shares(title: str, columns: dict[str, dict[str, float]]) -> None:
    """A table with a column for each set of lengths."""
    print(f"| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for label in next(iter(columns.values())):
        print(f"| {label} | {' | '.join(f'{shares[label]:.0%}' for shares in columns.values())} |")


def measure(lengths: corpus.Lengths, tokens: int, folder: Path) -> dict[str, float]:
    mean = np.average(np.minimum(lengths[0], LENGTH), weights=lengths[1])
    config = corpus.make_store(folder, corpus.draw(lengths, int(tokens / mean), LENGTH), shard_tokens=2**20)
    pipe = oneshape.Pipeline.from_config(config, collator={"length": LENGTH}, batch_size=ROWS)
    dataset, steps, batch = pipe.dataset(), range(len(pipe)), pipe[0]

    def read(steps: range = steps) -> None:
        consume(map(dataset.__getitem__, steps))

    def copy() -> None:
        consume({key: array.copy() for key, array in batch.items()} for _ in steps)

    first = in_turns({"first": read}, 1)["first"]
    later, copying = in_turns({"read": read, "copy": copy}, 10).values()
    with ThreadPoolExecutor(2) as threads:
        both = partial(threads.map, read, (steps[0::2], steps[1::2]))
        threaded = fastest(lambda: consume(both()), clock=time.perf_counter)
    return {
        "The first pass, which also maps the files and verifies their checksums": later / first,
        "Two threads on two cores, by the wall clock": later / threaded,
        "Only copying a finished batch": later / copying,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", help="CSV files with the header length,count")
    parser.add_argument("--tokens", type=int, default=200_000_000, help="the size of the store")
    arguments = parser.parse_args(argv)
    sets, columns = {Path(path).stem: corpus.read_lengths(path) for path in arguments.lengths}, {}
    for name, lengths in (sets or corpus.made_up()).items():
        with tempfile.TemporaryDirectory() as folder:
            columns[name] = measure(lengths, arguments.tokens, Path(folder) / name)
    print_shares("Speed, as a share of a later pass on one core", columns)


if __name__ == "__main__":
    main()
