"""How long a training step waits for its batch, beside a loop over batches that are already on the device.

python benchmarks/waiting.py [--steps N] [--rows N] [--length N] [--framework jax|xla]

The step is a small stand-in that the loop waits for, as it would to read a loss. The wait is the time spent asking for
the next batch. A loader can also slow the step itself by competing for the CPU, which the last column shows.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import oneshape

VOCABULARY, WIDTH, WARM_UP = 1024, 64, 5


def main(argv=None):
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--framework", choices=["jax", "xla"], help="by default, each in a process of its own")
    args = parser.parse_args(argv)
    if args.framework is None:
        # On a TPU the first runtime to start takes the chips.
        for framework in ["jax", "xla"] if importlib.util.find_spec("torch_xla") else ["jax"]:
            command = [sys.executable, __file__, *argv, "--framework", framework]
            print(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
        return
    with tempfile.TemporaryDirectory() as folder:
        pipe = make_pipeline(Path(folder), args.rows, args.length)
        name, make_loader, step = {"jax": with_jax, "xla": with_xla}[args.framework](pipe)
        title = {"jax": "JAX", "xla": "torch_xla"}[args.framework]
        ready = list(islice(make_loader(), 4))
        feeds = {f"{title}, already on the device": cycle(ready), f"`{name}`": make_loader()}
        if args.framework == "jax":
            feeds[f"`{name}(prefetch=0)`"] = make_loader(prefetch=0)
        print("| Batches from | Median wait | Worst wait | Median step, with the wait |\n|---|--:|--:|--:|")
        for label, batches in feeds.items():
            waits, totals = measure(batches, step, args.steps)
            wait, total = statistics.median(waits), statistics.median(totals)
            print(f"| {label} | {wait:.3f} ms | {max(waits):.2f} ms | {total:.1f} ms |")


def make_pipeline(folder, rows, length):
    """An endless pipeline over a store of documents with a long tail of lengths."""
    rng = np.random.default_rng(0)
    sizes = np.clip(rng.lognormal(np.log(length / 6), 1, 64 * rows), 2, length).astype(int)
    path = folder / "ids.jsonl"
    path.write_text("".join(json.dumps({"input_ids": rng.integers(VOCABULARY, size=n).tolist()}) + "\n" for n in sizes))
    return oneshape.Pipeline.from_config(
        {
            "sources": [{"path": str(path)}],
            "collator": {"name": "causal_lm", "length": length},
            "batch_size": rows,
            "epochs": None,
            "cache": str(folder / "cache"),
        }
    )


def measure(batches, step, steps):
    """For each step after the warm-up, the milliseconds spent waiting for the batch, and those of the whole step."""
    batches, waits, totals = iter(batches), [], []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        batch = next(batches)
        waits.append(1e3 * (time.perf_counter() - start))
        step(batch)
        totals.append(1e3 * (time.perf_counter() - start))
    return waits[WARM_UP:], totals[WARM_UP:]


def with_jax(pipe):
    import jax
    from jax.sharding import Mesh, PartitionSpec

    from oneshape.sharding.jax import JaxLoader

    mesh = Mesh(jax.devices(), ("data",))
    table = np.random.default_rng(0).normal(size=(VOCABULARY, WIDTH)).astype(np.float32)

    @jax.jit
    def step(batch):
        hidden = jax.numpy.asarray(table)[batch["input_ids"]] @ table[:WIDTH]
        return (jax.numpy.tanh(hidden) * batch["segment_ids"][..., None]).sum()

    def make_loader(**options):
        return JaxLoader(pipe, mesh, PartitionSpec("data"), **options)

    return "JaxLoader", make_loader, lambda batch: float(step(batch))


def with_xla(pipe):
    import torch
    import torch_xla

    from oneshape.sharding.xla import XlaLoader

    device = torch_xla.device()
    table = torch.randn(VOCABULARY, WIDTH).to(device)

    def step(batch):
        hidden = torch.nn.functional.embedding(batch["input_ids"], table) @ table[:WIDTH]
        total = (hidden.tanh() * batch["segment_ids"][..., None]).sum()
        del hidden  # Or the step would have to keep it.
        torch_xla.sync()
        return total.item()

    return "XlaLoader", lambda: XlaLoader(pipe, device), step


if __name__ == "__main__":
    main()
