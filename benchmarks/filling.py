"""Tokens a second from a store to batches, on one core, beside other packers and a plain copy of the finished arrays.

python benchmarks/filling.py [LENGTHS.csv ...]
"""

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import corpus
import grain
import numpy as np

import oneshape

ROWS, LENGTH = 32, 2048
PEER_TOKENS = 8_000_000


class Result(NamedTuple):
    rate: float
    fill: float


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


def consume(items: Iterable[object]) -> None:
    for _ in items:
        pass


def with_grain(examples: list[dict[str, np.ndarray]], packer: Callable[..., Any]) -> Result:
    """Examples in memory, read with no threads, which is fastest."""
    stream = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
    rows = packer(stream, length_struct={"input_ids": LENGTH})
    tokens = sum(len(example["input_ids"]) for example in examples)
    seconds = fastest(lambda: consume(rows.batch(ROWS)))
    return Result(tokens / seconds, tokens / LENGTH / sum(1 for _ in rows))


def with_trl(examples: list[dict[str, np.ndarray]]) -> Result:
    """Packing alone: the result is neither padded nor batched."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_list(examples)
    tokens = sum(len(example["input_ids"]) for example in examples)
    seconds = fastest(lambda: trl.pack_dataset(table, LENGTH), 2)
    return Result(tokens / seconds, tokens / LENGTH / len(trl.pack_dataset(table, LENGTH)))


def measure(name: str, lengths: corpus.Lengths, tokens: int, folder: Path) -> None:
    mean = np.average(np.minimum(lengths[0], LENGTH), weights=lengths[1])
    sizes = corpus.draw(lengths, int(tokens / mean * 1.01), LENGTH)
    config = corpus.make_store(folder, sizes, shard_tokens=2**20)
    make = partial(oneshape.Pipeline.from_config, config, collator={"length": LENGTH}, batch_size=ROWS)
    pipe, total = make(), int(sizes.sum())
    dataset, steps, fill, batch = pipe.dataset(), range(len(pipe)), pipe.report().fill["tokens"], pipe[0]

    def read(dataset: Any, steps: range) -> None:
        consume(map(dataset.__getitem__, steps))

    def copying() -> None:
        consume({key: array.copy() for key, array in batch.items()} for _ in steps)

    random = np.random.default_rng(0)
    few = sizes[: int(PEER_TOKENS / mean)]
    examples = [{"input_ids": random.integers(0, 50_000, size, np.int32)} for size in few]
    results = {}
    with one_core():
        first = Result(total / fastest(lambda: read(dataset, steps), 1), fill)
        # These two take turns, so that both meet the same noise from the machine's other users.
        turns = [[fastest(work, 1) for work in (partial(read, dataset, steps), copying)] for _ in range(15)]
        ours, copy = (Result(total / min(seconds), fill) for seconds in zip(*turns, strict=True))
        results["oneshape"] = ours
        results["oneshape, first pass (maps and verifies)"] = first
        joined = make(packing="concat")
        seconds = fastest(partial(read, joined.dataset(), range(len(joined))), 2)
        results["oneshape, packing: concat"] = Result(total / seconds, joined.report().fill["tokens"])
        results["copying the finished arrays"] = copy
        packers = {"first-fit": grain.experimental.FirstFitPackIterDataset}
        packers["best-fit"] = grain.experimental.BestFitPackIterDataset
        peers = {
            f"Grain {kind}, {bins} bins": with_grain(examples, partial(packer, num_packing_bins=bins))
            for (kind, packer), bins in itertools.product(packers.items(), (32, 128, 1024))
        }
        best = max(peers, key=lambda peer: peers[peer].rate)
        tightest = max(peers, key=lambda peer: peers[peer].fill)
        results |= {f"{best} (its fastest)": peers[best], f"{tightest} (its tightest)": peers[tightest]}
        results["Grain concat-then-split"] = with_grain(examples, grain.experimental.ConcatThenSplitIterDataset)
        results["TRL pack_dataset, packing alone"] = with_trl(examples)
    with ThreadPoolExecutor(2) as threads:
        halves = (steps[0::2], steps[1::2])
        seconds = fastest(lambda: consume(threads.map(partial(read, dataset), halves)), clock=time.perf_counter)
        results["oneshape, two threads on two cores"] = Result(total / seconds, fill)

    print(f"\n{name}: {total / 1e6:.0f} million tokens, {mean:.0f} an example, batches of {ROWS} x {LENGTH}")
    print(f"{'':46}{'M tokens/s':>11}{'fill':>9}{'x Grain':>9}{'of copy':>9}")
    for label, (rate, share) in results.items():
        print(f"{label:46}{rate / 1e6:11.1f}{share:9.2%}{rate / peers[best].rate:9.1f}{rate / copy.rate:9.1%}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", help="CSV files with the header length,count")
    parser.add_argument("--tokens", type=int, default=200_000_000, help="the size of the store")
    arguments = parser.parse_args(argv)
    sets = {Path(path).stem: corpus.read_lengths(path) for path in arguments.lengths}
    for name, lengths in (sets or corpus.made_up()).items():
        with tempfile.TemporaryDirectory() as folder:
            measure(name, lengths, arguments.tokens, Path(folder) / name)


if __name__ == "__main__":
    main()
