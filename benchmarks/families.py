"""On one core: the bytes of batches a second that each family of tokens reads from a store, beside causal_lm.

python benchmarks/families.py [LENGTHS.csv ...]
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import numpy as np
from filling import LENGTH, ROWS, consume, in_turns, print_shares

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


def answers(size: int) -> dict[str, Any]:
    return {"prompt": "x" * (size // 2), "completions": [letter * max(size // 8 - 2, 1) for letter in "abcd"]}


FAMILIES = {
    "`causal_lm`": ({}, text),
    "`causal_lm` with a field and `loss_weights`": (
        {"max_segments": 32, "example_fields": ["label"], "loss_weights": True},
        text,
    ),
    "`preference`": ({"name": "preference"}, pair),
    "`preference` with `share_prefixes`": ({"name": "preference", "share_prefixes": True}, pair),
    "`causal_lm` with `share_prefixes`, four answers a prompt": ({"share_prefixes": True}, answers),
    "`llama`": ({"name": "llama"}, answer),
    "`llama` with `target_length`": ({"name": "llama", "target_length": LENGTH // 2}, answer),
    "`masked_lm`": ({"name": "masked_lm", "mask_id": 255}, text),
    "`seq2seq`": ({"name": "seq2seq", "target_length": LENGTH}, answer),
    "`seq2seq` with `span_corruption`": (
        {"name": "seq2seq", "target_length": LENGTH // 4, "span_corruption": {"sentinels": [*range(128, 256)]}},
        text,
    ),
    "`causal_lm` with `fim`": ({"fim": {"markers": [253, 254, 255]}}, text),
    "A custom collator with a class label": ({"name": f"{__name__}:Classified"}, text),
}


def measure(sizes: np.ndarray, folder: Path) -> dict[str, float]:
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
    plain = rates.pop("`causal_lm`")
    return {name: rate / plain for name, rate in rates.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", help="CSV files with the header length,count")
    parser.add_argument("--tokens", type=int, default=8_000_000, help="the size of the data")
    arguments = parser.parse_args(argv)
    sets, columns = {Path(path).stem: corpus.read_lengths(path) for path in arguments.lengths}, {}
    for name, lengths in (sets or corpus.made_up()).items():
        mean = np.average(np.minimum(lengths[0], LENGTH), weights=lengths[1])
        sizes = np.maximum(corpus.draw(lengths, int(arguments.tokens / mean), LENGTH), 8)
        with tempfile.TemporaryDirectory() as folder:
            columns[name] = measure(sizes, Path(folder))
    print_shares("Bytes a second, as a share of `causal_lm`'s", columns)


if __name__ == "__main__":
    main()
