"""Times packers from examples in memory to packed rows in memory, and writes rates and fills to FOLDER/NAME.json.

python -m peers.packers NAME FOLDER
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import datasets
import grain
import numpy as np
import trl
from grain.experimental import BestFitPackIterDataset, ConcatThenSplitIterDataset, FirstFitPackIterDataset

import oneshape
from peers.common import EOS, LENGTH, ROWS, versions

TOKENS, TURNS = 8_000_000, 2
Examples = list[dict[str, np.ndarray]]


def packers(examples: Examples) -> dict[str, Callable[[], Any]]:
    """Each starts from the form that it reads fastest, and gives batches or, for TRL, a table of rows."""
    collator = oneshape.collators.get("causal_lm", length=LENGTH)
    stream = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
    table = datasets.Dataset.from_list(examples)
    planned = partial(oneshape.Pipeline.from_source, examples, collator, batch_size=ROWS)

    def with_grain(packer: Callable[..., Any], **options: int) -> Callable[[], Any]:
        return lambda: packer(stream, length_struct={"input_ids": LENGTH}, **options).batch(ROWS)

    return {
        "oneshape, `Pipeline.from_source`": planned,
        "oneshape, `PackIterDataset`": partial(oneshape.PackIterDataset, stream, collator, batch_size=ROWS),
        "Grain, first-fit with 32 bins": with_grain(FirstFitPackIterDataset, num_packing_bins=32),
        "Grain, first-fit with 128 bins": with_grain(FirstFitPackIterDataset, num_packing_bins=128),
        "Grain, best-fit with 1,024 bins": with_grain(BestFitPackIterDataset, num_packing_bins=1024),
        "TRL, `bfd`": partial(trl.pack_dataset, table, LENGTH),
        "TRL, `bfd` on all examples at once": partial(trl.pack_dataset, table, LENGTH, "bfd", {"batch_size": None}),
        "oneshape, `packing: concat`": partial(planned, packing="concat"),
        "Grain, concat-then-split": with_grain(ConcatThenSplitIterDataset),
        "TRL, `wrapped`": partial(trl.pack_dataset, table, LENGTH, "wrapped"),
    }


def seconds_of(packer: Callable[[], Any]) -> float:
    """TRL has done its work when it returns, and the others do theirs as their batches are read."""
    start = time.process_time()
    if not isinstance(packed := packer(), datasets.Dataset):
        for _ in packed:
            pass
    return time.process_time() - start


def counted(rows: Iterable[np.ndarray]) -> tuple[np.ndarray, int]:
    """How often each id occurs, and how many rows hold any. Padding is 0, and no example has that id."""
    used = [row for row in rows if row.any()]
    return np.bincount(np.concatenate(used), minlength=EOS)[1:], len(used)


def checked_fill(label: str, packed: Any, expected: np.ndarray) -> float:
    """Raises unless the rows hold each id as often as the examples do."""
    batches = packed.with_format("numpy").iter(ROWS) if isinstance(packed, datasets.Dataset) else packed
    found, rows = counted(row for batch in batches for row in batch["input_ids"])
    if not np.array_equal(found, expected):
        raise SystemExit(f"{label}: the rows have {found.sum():,} tokens, and not the examples' {expected.sum():,}.")
    return expected.sum() / rows / LENGTH


def main(name: str, root: Path) -> None:
    datasets.disable_progress_bars()
    random, results = np.random.default_rng(0), {}
    for lengths in corpus.made_up().values():
        mean = np.average(np.minimum(lengths[0], LENGTH), weights=lengths[1])
        sizes = corpus.draw(lengths, int(TOKENS / mean), LENGTH)
        examples = [{"input_ids": random.integers(1, EOS, size, np.int32)} for size in sizes]
        expected, _ = counted(example["input_ids"] for example in examples)
        ways = packers(examples)
        fills = {label: checked_fill(label, packer(), expected) for label, packer in ways.items()}
        # They take turns, so that all meet the same noise from the machine's other users.
        turns = np.array([[seconds_of(packer) for packer in ways.values()] for _ in range(TURNS)])
        for label, seconds in zip(ways, turns.min(axis=0), strict=True):
            results.setdefault(label, []).append((expected.sum() / seconds, fills[label]))
    (root / f"{name}.json").write_text(json.dumps({"packing": results, "versions": versions(("grain", "trl"))}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
