"""A run whose every token names its source, its example and its place, for tests that steer it."""

import json

import numpy as np
from rows import numbered, real_rows, write_jsonl

from oneshape import Pipeline

NAMES = "abcd"


def examples_of(name, lengths, first=0):
    return numbered(lengths, 100 * NAMES.index(name) + first)


def name_of(token):
    return NAMES[(token // 1000 - 1) // 100]


def tokens_in(examples):
    return sorted(token for example in examples for token in example["input_ids"])


def in_order(batches):
    return [token for row in real_rows(batches) for segment in row for token in segment]


def on_hosts(pipe, count, steps):
    shards = [pipe.shard(index, count) for index in range(count)]
    return [{key: np.concatenate([shard[step][key] for shard in shards]) for key in pipe.spec} for step in steps]


def saved(pipe, step):
    return json.loads(json.dumps(pipe.position(step)))


class Lab:
    """Makes pipelines over files of examples. `files` has a list of files for each source, each a list of examples."""

    def __init__(self, folder, **lengths):
        self.folder, self.files = folder, {name: [examples_of(name, own)] for name, own in lengths.items()}

    def append(self, name, lengths):
        self.files[name].append(examples_of(name, lengths, sum(map(len, self.files[name]))))

    def tokens(self, names):
        return tokens_in(example for name in names for file in self.files[name] for example in file)

    def source(self, name, /, **keys):
        paths = [self.folder / f"{name}{number}.jsonl" for number in range(len(self.files[name]))]
        for path, examples in zip(paths, self.files[name], strict=True):
            if not path.exists():
                write_jsonl(path, examples)
        return {"path": paths, "name": name} | keys

    def __call__(self, sources, length=8, split="train", **keys):
        """`sources` has names, or maps each to its keys."""
        own = sources if isinstance(sources, dict) else {name: {} for name in sources}
        config = {"collator": {"length": length}, "batch_size": 4, "overflow": "split", "cache": self.folder / "cache"}
        return Pipeline.from_config(config | {"sources": [self.source(n, **own[n]) for n in own]} | keys, split)
