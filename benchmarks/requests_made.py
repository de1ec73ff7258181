"""The requests that one host makes to Cloud Storage, counted by the tests' emulator, and what a pod's come to.

.ci/isolated .venv/bin/python benchmarks/requests_made.py [--examples 200000] [--hosts 256] [--seconds 2]
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import numpy as np

import oneshape
from oneshape.assemble import Assembler
from oneshape.config import load_config
from oneshape.prepare.workers import local_workers
from oneshape.store.copies import recent
from oneshape.store.disk_cache import FOLDER_VARIABLE
from oneshape.tables import ordering

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
import gcs_emulator

LENGTH, ROWS, SHARDS = 8192, 4, 64


def measure(gcs: Any, config: dict[str, Any], hosts: int, rows: int) -> dict[str, tuple[float, float]]:
    """Requests and bytes, by what they are for."""

    def started() -> oneshape.Pipeline:
        recent.clear()
        return oneshape.Pipeline.from_config(config).shard(0, hosts)

    def counted(work: Callable[[], Any], share: float = 1) -> tuple[float, float]:
        gcs.reset()
        work()
        return len(gcs.requests) / share, sum(gcs.sent) / share

    def an_example(pipe: oneshape.Pipeline) -> tuple[float, float]:
        """Rows far apart, with nothing at hand in memory, as in a store so large that no two examples share a block."""
        total, examples = np.zeros(2), 0
        for row in range(rows):
            one, batches = pipe.select([0]), []
            recent.clear()
            total += counted(lambda: batches.append(one[row**2 + 7]))  # noqa: B023
            examples += batches[0]["segment_ids"].max()
        return total[0] / examples, total[1] / examples

    def count_losses(pipe: oneshape.Pipeline, steps: range) -> None:
        for step in steps:
            pipe.loss_tokens(step)

    with tempfile.TemporaryDirectory() as folder:
        os.environ[FOLDER_VARIABLE] = folder
        found = {"a start": counted(started)}
        pipe = started()
        found["the first 100 steps"] = counted(lambda: [pipe[step] is None for step in range(100)])
        found["an example, after a restart"] = an_example(warmed(started()))
    with tempfile.TemporaryDirectory() as folder:
        os.environ[FOLDER_VARIABLE] = folder
        pipe = started()
        found["loss_tokens, first 10 steps"] = counted(lambda: count_losses(pipe, range(10)))
        found["loss_tokens, next 10 steps"] = counted(lambda: count_losses(pipe, range(10, 20)))
    return found


def in_order(gcs: Any, config: dict[str, Any], hosts: int, examples: int) -> None:
    """Prints the requests that copying a pass takes, and those of a cold host that reads the copy."""
    gcs.reset()
    assembler = Assembler(load_config(config), partial(local_workers, count=1))
    run = assembler.run("train")
    assembler.order(run, 1)
    print(f"\n{'in the order of training':30}{'requests':>12}{'kB':>12}")
    print(f"{'copying, for an example':30}{len(gcs.requests) / examples:12,.3f}{sum(gcs.sent) / examples / 1e3:12,.1f}")
    recent.clear()
    pipe, steps = oneshape.Pipeline.from_config(config).shard(0, hosts), len(run.sources[0]) // run.timeline.batch_size
    gcs.reset()
    read = sum(int(pipe[step]["segment_ids"].max(1).sum()) for step in range(steps))
    print(f"{'an example, from a cold start':30}{len(gcs.requests) / read:12,.3f}{sum(gcs.sent) / read / 1e3:12,.1f}")


def warmed(pipe: oneshape.Pipeline) -> oneshape.Pipeline:
    """A process reads its plan's patterns once, with its first batch."""
    pipe[0]
    return pipe


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=200_000, help="in the store")
    parser.add_argument("--hosts", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=2, help="that a training step takes")
    given = parser.parse_args(argv)
    os.environ.update(gcs_emulator.ENVIRONMENT)
    logging.getLogger("oneshape").setLevel(logging.ERROR)
    lengths = corpus.draw(corpus.lognormal(600, 1.05), given.examples, LENGTH)
    tokens = int(lengths.sum(dtype=np.int64))
    a_second = given.hosts * ROWS * LENGTH / lengths.mean() / given.seconds
    print(f"{len(lengths):,} examples of {lengths.mean():,.0f} tokens, {2 * tokens / 1e6:,.0f} MB in {SHARDS} shards")
    print(f"{given.hosts} hosts with {ROWS} rows of {LENGTH:,} each train on {a_second:,.0f} examples a second")
    with tempfile.TemporaryDirectory() as folder, gcs_emulator.running() as gcs:
        keys = {"collator": {"length": LENGTH}, "batch_size": ROWS * given.hosts, "epochs": None}
        oneshape.Pipeline.from_config(corpus.make_store(Path(folder, "c"), lengths, -(-tokens // SHARDS)) | keys)
        (store,), url = Path(folder, "c/cache/stores").iterdir(), f"{gcs.new_bucket()}/store"
        for path in filter(Path.is_file, store.rglob("*")):
            gcs.put(f"{url}/{path.relative_to(store)}", path.read_bytes())
        # The tokens take two bytes each.
        for name, size in {"fits": 4 * tokens / 1e9 + 1e-3, "does not fit": tokens / 1e9, "is off": 0}.items():
            print(f"\n{f'disk cache: {name}':30}{'requests':>12}{'kB':>12}")
            config = keys | {"sources": [url], "storage_options": gcs.options, "disk_cache_gb": size}
            found = measure(gcs, config, given.hosts, rows=20)
            for what, (requests, sent) in found.items():
                print(f"{what:30}{requests:12,.2f}{sent / 1e3:12,.1f}", flush=True)
            requests, sent = found["an example, after a restart"]
            print(f"{'all hosts, a second':30}{requests * a_second:12,.0f}{sent * a_second / 1e3:12,.0f}")
        # The store is cut into eight parts, as a large one is into many.
        ordering.PART = tokens // 8
        in_order(gcs, config, given.hosts, len(lengths))


if __name__ == "__main__":
    main()
