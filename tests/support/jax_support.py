"""Small pipelines and meshes for the tests of the JAX loader. Worker processes import this too."""

import jax
import numpy as np

import oneshape


def documents(count):
    """Documents of 1 to 7 tokens. Each is made of its own number, from 1 on."""
    return [{"input_ids": [number] * (1 + number * 5 % 7)} for number in range(1, count + 1)]


def pipeline(examples, *, length=8, batch_size=8, **options):
    collator = oneshape.collators.get("causal_lm", length=length)
    return oneshape.Pipeline.from_source(examples, collator, batch_size=batch_size, **options)


def watched(examples, *, broken=None, **options):
    """A pipeline that reads nothing in advance, and its source."""
    source = Watched(examples, broken)
    return pipeline(source, sizes=[len(example["input_ids"]) for example in examples], **options), source


class Watched:
    """A source that notes what is read, and fails at one index."""

    def __init__(self, examples, broken):
        self.examples, self.broken, self.read = examples, broken, []

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError(f"cannot read example {index}; JAX has started: {jax_has_started()}")
        self.read.append(index)
        return self.examples[index]


def jax_has_started():
    try:
        jax.config.update("jax_num_cpu_devices", 3)
    except RuntimeError:
        return True
    return False


def plain(batches):
    """Batches as lists, which compare with ==."""
    return [{key: np.asarray(array).tolist() for key, array in batch.items()} for batch in batches]


def steps(pipe):
    return plain(pipe[step] for step in range(len(pipe)))
