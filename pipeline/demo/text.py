"""`oneshape demo`: packs Python's standard library, and trains a small transformer on it."""

import json
import math
import statistics
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oneshape.core.errors import DataError
from oneshape.demo.mesh import data_mesh
from oneshape.demo.model import Transformer
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import JaxLoader, packed_loss
from oneshape.testing import Compilations

_LENGTH = 128
_ROWS = 16
_TEXT_BYTES = 300_000
_VOCABULARY = 259  # The 256 bytes, BOS, EOS and pad.
_LINES = 10


def run() -> None:
    """Trains for one epoch, and prints the loss, the fill of the rows and the number of compilations."""
    mesh = data_mesh()
    documents = _paragraphs(Path(sysconfig.get_path("stdlib")))
    sizes = [len(document.encode()) for document in documents]
    print(f"text:    {len(sizes):,} paragraphs of Python's standard library, of {min(sizes)} to {max(sizes):,} bytes")
    with tempfile.TemporaryDirectory(prefix="oneshape-demo-") as folder:
        path = Path(folder, "stdlib.jsonl")
        path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        pipe = Pipeline.from_config(
            {
                "sources": [{"path": str(path)}],
                "tokenizer": "bytes",
                "collator": {"name": "causal_lm", "length": _LENGTH},
                "batch_size": math.ceil(_ROWS / mesh.size) * mesh.size,
                "cache": str(Path(folder, "cache")),
            }
        )
        print(f"batches: {len(pipe)}, each of {pipe.batch_size} rows of {_LENGTH} tokens")
        print(f"devices: {mesh.size} ({mesh.devices.flat[0].device_kind})\n")
        compilations = _train(JaxLoader(pipe, mesh, PartitionSpec("data")), mesh)
        fill = pipe.report().fill["tokens"]
    # With its EOS, and cut into pieces that fit.
    rows_unpacked = sum(math.ceil((size + 1) / _LENGTH) for size in sizes)
    fill_unpacked = (sum(sizes) + len(sizes)) / (rows_unpacked * _LENGTH)
    print(f"\nfill: {fill:.1%} of the rows is text ({fill_unpacked:.1%} without packing)")
    print(f"compilations: {compilations}")


def _paragraphs(library: Path) -> list[str]:
    """An even sample of the text between blank lines, in the modules at the top of the library."""
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in sorted(library.glob("[a-z]*.py"))]
    paragraphs = [paragraph.strip("\n") for text in texts for paragraph in text.split("\n\n") if paragraph.strip()]
    if not paragraphs:
        raise DataError(f"{library}: found no .py file. Run the demo with a Python that has its library's source.")
    return paragraphs[:: math.ceil(sum(map(len, paragraphs)) / _TEXT_BYTES)]


def _train(loader: JaxLoader, mesh: Mesh) -> int:
    """Trains on every batch. Returns the number of programs that JAX compiled from the first batch to the last."""
    replicated = NamedSharding(mesh, PartitionSpec())
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, len(loader) // 10, len(loader), 1e-3))

    @partial(jax.jit, out_shardings=replicated)
    def start() -> tuple[Any, Any]:
        model = nnx.split(Transformer(vocabulary=_VOCABULARY, length=_LENGTH, rngs=nnx.Rngs(0)))
        return model, optimizer.init(model[1])

    (graph, params), optimizer_state = start()

    def loss_of(params: Any, batch: dict[str, jax.Array]) -> jax.Array:
        logits = nnx.merge(graph, params)(batch)
        return packed_loss(logits, batch)

    @partial(jax.jit, out_shardings=replicated, donate_argnums=(0, 1))
    def train_step(params: Any, optimizer_state: Any, batch: dict[str, jax.Array]) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state, loss

    printed = {1} | {len(loader) * line // _LINES for line in range(1, _LINES + 1)}
    losses = []
    with Compilations() as compilations:
        for batch in loader:
            params, optimizer_state, loss = train_step(params, optimizer_state, batch)
            losses.append(float(loss))
            if loader.step in printed:
                mean = statistics.fmean(losses)
                print(f"step {loader.step:3}  loss {mean:.2f}  {'#' * round(8 * mean)}", flush=True)
                losses.clear()
    return compilations.count
