"""Lengths, texts and stores of any size for the benchmarks."""

import importlib.util
import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import oneshape
from oneshape.fs.folder import Folder
from oneshape.store.array_file import write_array
from oneshape.store.shard import shard_file

Lengths = tuple[np.ndarray, np.ndarray]
"""Distinct lengths, and how often each occurs."""


def read_lengths(path: str) -> Lengths:
    """A CSV file with the header `length,count`."""
    lengths, counts = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, ndmin=2).T
    return lengths, counts


def lognormal(median: float, sigma: float) -> Lengths:
    """Made-up lengths, shaped like those of real text."""
    drawn = np.random.default_rng(0).lognormal(np.log(median), sigma, 100_000)
    return np.unique(np.ceil(drawn).astype(np.int64), return_counts=True)


def made_up() -> dict[str, Lengths]:
    """What is measured when no file is given: lengths like those of short answers, and like those of web pages."""
    return {"short": lognormal(170, 0.35), "long": lognormal(300, 1.1)}


def draw(lengths: Lengths, count: int, row: int) -> np.ndarray:
    """`count` lengths at random, clipped to the row."""
    values, counts = lengths
    return np.random.default_rng(1).choice(np.repeat(np.minimum(values, row), counts).astype(np.int32), count)


def prose(seed: int = 0) -> Iterator[str]:
    """Endless made-up documents of about 3 KB, none like another, since a fast tokenizer remembers words.

    The words are GPT-2's, drawn by Zipf's law. One in 25 is two of them joined, so new words never stop coming.
    """
    import tokenizers

    vocabulary = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2").get_vocab()
    known = [word[1:] for word in sorted(vocabulary, key=vocabulary.__getitem__) if word.startswith("Ġ")]
    words = np.array([word for word in known if word.isascii() and word.isalnum()], object)
    marks = np.array([" ", ", ", ". ", ".\n\n", "\u2019s ", ""], object)
    random, weights = np.random.default_rng(seed), 1 / (np.arange(len(words)) + 3)
    while True:
        drawn = np.empty((2**20, 2), object)
        drawn[:, 0] = random.choice(words, len(drawn), p=weights / weights.sum())
        drawn[:, 1] = random.choice(marks, len(drawn), p=[0.84, 0.06, 0.04, 0.015, 0.005, 0.04])
        ends = np.cumsum(np.ceil(random.lognormal(np.log(300), 1.1, 4096)).astype(np.int64))
        yield from ("".join(part.ravel().tolist()) for part in np.split(drawn, ends[ends < len(drawn)]))


def code() -> Iterator[str]:
    """The Python files of the installed packages, each once, in pieces of 4,000 characters."""
    homes = [Path(importlib.util.find_spec(name).origin).parent for name in ("argparse", "numpy")]
    for path in sorted({*homes[0].glob("*.py"), *homes[1].parent.rglob("*.py")}):
        text = path.read_text(encoding="utf-8", errors="replace")
        yield from (piece for start in range(0, len(text), 4000) if (piece := text[start : start + 4000]).strip())


def chats(texts: Iterable[str]) -> Iterator[list[dict[str, str]]]:
    """Each text as two questions and two answers."""
    for text in filter(lambda text: len(text) > 100, texts):
        bounds = [len(text) * tenths // 10 for tenths in (0, 1, 5, 6, 10)]
        turns = zip(itertools.cycle(("user", "assistant")), itertools.pairwise(bounds), strict=False)
        yield [{"role": role, "content": text[start:stop].strip()} for role, (start, stop) in turns]


def make_store(folder: Path, lengths: np.ndarray, shard_tokens: int, named: bool = False) -> dict[str, Any]:
    """Writes a store of random tokens with these lengths, and returns the part of a configuration that opens it.

    Encoding is not what is measured here, and would take an hour for the largest size. So a one-record input is
    prepared, and its store is then replaced, in the same format. Only `named` examples have records and keys.
    """
    folder.mkdir(parents=True)
    (folder / "input.jsonl").write_text('{"input_ids": [1]}\n')
    config = {"sources": [str(folder / "input.jsonl")], "cache": str(folder / "cache")}
    oneshape.Pipeline.from_config(config, collator={"length": 8}, batch_size=1)
    (path,) = (folder / "cache" / "stores").iterdir()
    store = Folder(str(path))
    manifest = store.read_json("manifest.json") or {}
    shutil.rmtree(path)
    template, manifest["shards"], random = manifest["shards"][0], [], np.random.default_rng(2)
    for shard, part in enumerate(np.array_split(lengths, -(-int(lengths.sum(dtype=np.int64)) // shard_tokens))):
        ends = np.concatenate([[0], np.cumsum(part, dtype=np.int64)])
        arrays = {"ends.input_ids": ends, "column.input_ids": random.integers(0, 50_000, ends[-1], np.uint16)}
        if named:
            records = 1 + sum(each["examples"] for each in manifest["shards"]) + np.arange(len(part))
            arrays |= {"file": 0 * records, "record": records, "key": random.integers(2**63, size=len(part))}
        infos = {name: list(write_array(store, shard_file(shard, f"{name}.npy"), a)) for name, a in arrays.items()}
        manifest["shards"].append(template | {"examples": len(part), "arrays": template["arrays"] | infos})
    store.write_json("manifest.json", manifest)
    return config
