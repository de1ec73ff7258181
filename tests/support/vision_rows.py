"""Packed batches of the vision-language and pair families, for their tests."""

from contextlib import contextmanager

import numpy as np
import torch

from oneshape import collators
from oneshape.demo.samples import SAMPLES


@contextmanager
def inference():
    """No gradients, and one thread: the tensors are so small that threads would mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(before)


def tiny(name, **options):
    return collators.get(name, **SAMPLES[name].options | options)


def draw(name, count, seed=0):
    rng = np.random.default_rng(seed)
    return [SAMPLES[name].example(rng) for _ in range(count)]


def fits(collator, examples):
    sizes = [collator.size(example) for example in examples]
    return all(sum(size.get(name, 0) for size in sizes) <= limit for name, limit in collator.budget.items())


def packed(collator, examples, filler=1):
    """The examples in their order, as many to a row as fit, and then rows of filler."""
    rows = [[]]
    for example in map(collator.convert, examples):
        if not fits(collator, [*rows[-1], example]):
            rows.append([])
        rows[-1].append(example)
    return collator.fill(rows + [[]] * filler)


def one_row(collator, *examples):
    batch = collator.fill([[collator.convert(example) for example in examples]])
    return {key: array[0] for key, array in batch.items()}


def segments(batch):
    """The row and the token mask of each example, in the order in which `packed` took them."""
    ids = np.asarray(batch["segment_ids"])
    return [(row, ids[row] == number) for row in range(len(ids)) for number in range(1, ids[row].max() + 1)]
