"""Random trees of tokens, as the sequences that they stand for."""

import numpy as np

from oneshape import Pipeline, collators

LENGTH, SLOTS, VOCABULARY = 48, 12, 32


def draw_tree(random, count=None):
    """Each sequence begins as an earlier one does, for any number of tokens. Losses fall anywhere, with gaps."""
    sequences = []
    for _ in range(count or random.integers(1, 5)):
        start = sequences[random.integers(len(sequences))]["input_ids"][: random.integers(10)] if sequences else []
        ids = start + random.integers(1, VOCABULARY, random.integers(2, 5) + 4 * (not sequences)).tolist()
        trained = (np.arange(len(ids)) >= random.integers(len(start) // 2 + 1, len(ids))) & (
            random.random(len(ids)) < 0.8
        )
        trained[-1] = True
        sequences.append({"input_ids": ids, "labels": np.where(trained, ids, -100).tolist()})
    return sequences


def draw_rows(seed):
    """The trees of three rows, and then a row of filler."""
    random = np.random.default_rng(seed)
    return [[draw_tree(random, 4)], [draw_tree(random, 2), draw_tree(random, 2)], [draw_tree(random)], []]


def collator(**options):
    return collators.get("causal_lm", **{"length": LENGTH, "max_segments": SLOTS, "share_prefixes": True} | options)


def filled(rows, **options):
    made = collator(**options)
    return made.fill([[made.convert({"sequences": tree}) for tree in row] for row in rows])


def sequences_of(rows):
    return [sequence for row in rows for tree in row for sequence in tree]


def tree_pipeline(count, batch_size=4, **options):
    """A pipeline of trees, and all their sequences."""
    random = np.random.default_rng(0)
    trees = [draw_tree(random) for _ in range(count)]
    pipe = Pipeline.from_source([{"sequences": tree} for tree in trees], collator(), batch_size=batch_size, **options)
    return pipe, sequences_of([trees])
