"""`oneshape demo --collator NAME`: packs made-up examples of a family, and trains a toy model on every array."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from oneshape import collators
from oneshape.collators.registry import family
from oneshape.core.errors import ConfigError
from oneshape.core.printable import table
from oneshape.demo.mesh import data_mesh
from oneshape.demo.samples import SAMPLES
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import JaxLoader
from oneshape.testing import Compilations

_EXAMPLES = 120
_WIDTH = 8


def sample_pipeline(name: str, batch_size: int, examples: int = _EXAMPLES, epochs: int = 1) -> Pipeline:
    """A pipeline over at least this many made-up examples, whose last batch is short."""
    if (known := family(name).name) not in SAMPLES:
        raise ConfigError(f"there are no made-up examples for {name!r}. Try one of: {', '.join(SAMPLES)}.")
    sample, random = SAMPLES[known], np.random.default_rng(0)
    collator, made = collators.get(name, **sample.options), [sample.example(random) for _ in range(examples)]
    while True:
        pipe = Pipeline.from_source(made, collator, batch_size=batch_size, epochs=epochs)
        if batch_size == 1 or not pipe[-1]["row_mask"].all():
            return pipe
        made.append(sample.example(random))


def run(name: str) -> None:
    """Trains for one epoch, and prints the arrays, the fill and the number of compilations."""
    mesh = data_mesh()
    pipe = sample_pipeline(name, math.ceil(8 / mesh.size) * mesh.size)
    report, replicated = pipe.report(), NamedSharding(mesh, PartitionSpec())
    print(f"{name}: {report.sources[0].examples} made-up examples in {len(pipe)} batches, on {mesh.size} devices\n")
    print("\n".join(table([[key, spec.dtype.name, str(list(spec.shape))] for key, spec in pipe.spec.items()], left=3)))

    @partial(jax.jit, out_shardings=replicated)
    def train_step(
        weights: dict[str, jax.Array], batch: dict[str, jax.Array]
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        loss, gradients = jax.value_and_grad(_loss)(weights, batch)
        return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), loss

    random = np.random.default_rng(0)
    shapes = {key: (math.prod(spec.shape[1:]), _WIDTH) for key, spec in pipe.spec.items()}
    weights = jax.device_put(
        {key: random.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}, replicated
    )
    print()
    with Compilations() as compilations:
        for step, batch in enumerate(JaxLoader(pipe, mesh, PartitionSpec("data")), 1):
            weights, loss = train_step(weights, batch)
            real = np.asarray(batch["row_mask"]).sum()
            print(f"step {step:2}  loss {float(loss):.4f}  {real} of {pipe.batch_size} rows are real")
    print(f"\nfill: {', '.join(f'{share:.1%} of {budget}' for budget, share in report.fill.items())}")
    print(f"compilations: {compilations.count}")


def _loss(weights: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    """One layer over all the arrays of a row, which learns to give 0.5. It stands in for a model of the family."""
    rows = len(batch["row_mask"])
    flat = {key: jnp.tanh(array.reshape(rows, -1).astype(jnp.float32)) for key, array in batch.items()}
    hidden = sum(flat[key] @ weight / math.sqrt(len(weight) * len(weights)) for key, weight in weights.items())
    errors = jnp.where(batch["row_mask"][:, None], (hidden - 0.5) ** 2, 0)
    return errors.sum() / (_WIDTH * jnp.maximum(batch["row_mask"].sum(), 1))
