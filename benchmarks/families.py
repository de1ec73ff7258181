"""On one core: each family of tokens beside causal_lm, and examples in memory beside Grain's first-fit packer.

python benchmarks/families.py [LENGTHS.csv ...]
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import grain
import numpy as np
from filling import LENGTH, ROWS, consume, fastest, one_core

import oneshape
from oneshape.collators import ArraySpec
from oneshape.collators.parts import Composite, Part, Values


@dataclass(frozen=True, kw_only=True)
class Classified(Composite):
    """A family as a user would write it."""

    max_segments: int = 32

    @property
    def parts(self) -> list[Part]:
        return [Values(key="label", count=self.max_segments, value=ArraySpec((), np.int32), mask="example_mask")]


def text(size: int) -> dict[str, Any]:
    """Under the byte tokenizer, this has `size` tokens. So have the next two."""
    return {"text": "x" * (size - 1), "label": size % 3}


def answer(size: int) -> dict[str, Any]:
    return {"prompt": "x" * (size // 2), "completion": "y" * (size - size // 2 - 2)}


def pair(size: int) -> dict[str, Any]:
    return {"prompt": "x" * (size // 4), "chosen": "y" * (size // 4 - 1), "rejected": "z" * (size // 4 - 1)}


FAMILIES = {
    "causal_lm": ({}, text),
    "causal_lm with a field and loss_weights": (
        {"max_segments": 32, "example_fields": ["label"], "loss_weights": True},
        text,
    ),
    "preference": ({"name": "preference"}, pair),
    "llama": ({"name": "llama"}, answer),
    "llama, seq2seq": ({"name": "llama", "target_length": LENGTH // 2}, answer),
    "masked_lm": ({"name": "masked_lm", "mask_id": 255}, text),
    "seq2seq": ({"name": "seq2seq", "target_length": LENGTH}, answer),
    "seq2seq with span_corruption": (
        {"name": "seq2seq", "target_length": LENGTH // 4, "span_corruption": {"sentinels": [*range(128, 256)]}},
        text,
    ),
    "causal_lm with fim": ({"fim": {"markers": [253, 254, 255]}}, text),
    "a user's family with a label": ({"name": f"{__name__}:Classified"}, text),
}


def in_turns(works: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """The best seconds of each. They take turns, so that all meet the same noise from the machine's other users."""
    with one_core():
        rounds = [[fastest(work, 1) for work in works.values()] for _ in range(turns)]
    return dict(zip(works, map(min, zip(*rounds, strict=True)), strict=True))


def from_stores(sizes: np.ndarray, folder: Path) -> None:
    works, amounts = {}, {}
    for name, (options, record) in FAMILIES.items():
        path = folder / f"{record.__name__}.jsonl"
        path.write_text("".join(json.dumps(record(size)) + "\n" for size in sizes.tolist()))
        config = {"sources": [path], "tokenizer": "bytes", "cache": folder / "cache", "batch_size": ROWS}
        pipe = oneshape.Pipeline.from_config(config, collator={"length": LENGTH, **options})
        dataset, steps = pipe.dataset(), range(min(len(pipe), 200))
        works[name] = partial(lambda dataset, steps: consume(map(dataset.__getitem__, steps)), dataset, steps)
        amounts[name] = len(steps) * sum(array.nbytes for array in pipe[0].values())
    rates = {name: amounts[name] / seconds for name, seconds in in_turns(works, 9).items()}
    print(f"{'from a store':46}{'GB/s':>11}{'of causal_lm':>14}")
    for name, rate in rates.items():
        print(f"{name:46}{rate / 1e9:11.2f}{rate / rates['causal_lm']:14.0%}")


def in_memory(sizes: np.ndarray) -> None:
    random, collator = np.random.default_rng(0), oneshape.collators.get("causal_lm", length=LENGTH)
    examples = [{"input_ids": random.integers(0, 50_000, size, np.int32)} for size in sizes]
    stream = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
    packer = partial(grain.experimental.FirstFitPackIterDataset, stream, length_struct={"input_ids": LENGTH})
    peers = {
        f"Grain first-fit, {bins} bins": partial(consume, packer(num_packing_bins=bins).batch(ROWS))
        for bins in (32, 128)
    }
    ours = {
        "from_source, planning included": lambda: consume(
            oneshape.Pipeline.from_source(examples, collator, batch_size=ROWS)
        ),
        "PackIterDataset": partial(consume, oneshape.PackIterDataset(stream, collator, batch_size=ROWS)),
    }
    seconds = in_turns(peers | ours, 4)
    print(f"{'from examples in memory':46}{'M tokens/s':>11}{'x Grain':>14}")
    for name, taken in seconds.items():
        print(f"{name:46}{sizes.sum() / taken / 1e6:11.1f}{min(map(seconds.get, peers)) / taken:14.1f}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", help="CSV files with the header length,count")
    parser.add_argument("--tokens", type=int, default=8_000_000, help="the size of the data")
    arguments = parser.parse_args(argv)
    sets = {Path(path).stem: corpus.read_lengths(path) for path in arguments.lengths}
    for name, lengths in (sets or corpus.made_up()).items():
        mean = np.average(np.minimum(lengths[0], LENGTH), weights=lengths[1])
        sizes = np.maximum(corpus.draw(lengths, int(arguments.tokens / mean), LENGTH), 8)
        print(f"\n{name}: {sizes.sum() / 1e6:.0f} million tokens, {mean:.0f} an example, batches of {ROWS} x {LENGTH}")
        with tempfile.TemporaryDirectory() as folder:
            from_stores(sizes, Path(folder))
        in_memory(sizes)


if __name__ == "__main__":
    main()
