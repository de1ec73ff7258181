"""Trains a small Flax transformer on packed text, on every device that JAX finds.

python examples/train_flax.py configs/flax.yaml [DATA] [--checkpoints FOLDER] [--pod]
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import oneshape
from oneshape.sharding.jax import JaxLoader, packed_attention, packed_loss
from oneshape.testing import Compilations


class Transformer(nnx.Module):
    """One layer. Packing asks two things of a model: take positions from the batch, and attend within each example."""

    def __init__(self, vocabulary, length, width, rngs):
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.qkv = nnx.LinearGeneral(width, (3, 2, width // 2), rngs=rngs)  # Two heads.
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.norm = nnx.RMSNorm(width, use_scale=False, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, batch):
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        q, k, v = jax.numpy.unstack(self.qkv(self.norm(x)), axis=2)
        x += packed_attention(q, k, v, batch).reshape(x.shape)
        x += self.down(nnx.relu(self.up(self.norm(x))))
        return self.head(self.norm(x))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("data", nargs="?", help="a file, folder, glob or URL to train on, in place of the config's")
    parser.add_argument("--checkpoints", help="a folder to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--pod", action="store_true", help="run as one of several hosts")
    args = parser.parse_args(argv)
    if args.pod:
        jax.distributed.initialize()

    overrides = {"sources": [{"path": absolute(args.data)}]} if args.data else {}
    pipe = oneshape.Pipeline.from_config(args.config, **overrides)
    mesh = Mesh(jax.devices(), ("data",))  # jax.make_mesh would raise on several TPU slices.
    loader = JaxLoader(pipe, mesh, PartitionSpec("data"))

    replicated = NamedSharding(mesh, PartitionSpec())
    optimizer = optax.adamw(3e-3)

    @partial(jax.jit, out_shardings=replicated)
    def start():
        length = pipe.spec["input_ids"].shape[1]
        model = Transformer(vocabulary=len(pipe.tokenizer), length=length, width=32, rngs=nnx.Rngs(0))
        graph, params = nnx.split(model)
        return graph, {"params": params, "optimizer": optimizer.init(params)}

    graph, state = start()

    def loss_of(params, batch):
        return packed_loss(nnx.merge(graph, params)(batch), batch)

    @partial(jax.jit, out_shardings=replicated, donate_argnums=0)
    def train_step(state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(state["params"], batch)
        updates, optimizer_state = optimizer.update(gradients, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer_state}, loss

    manager = ocp.CheckpointManager(absolute(args.checkpoints)) if args.checkpoints else None
    if manager and manager.latest_step() is not None:
        items = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=ocp.args.JsonRestore())
        saved = manager.restore(manager.latest_step(), args=items)
        state = saved["state"]
        loader.load_state_dict(saved["data"])
        print(f"resuming after step {loader.step}")

    compilations = Compilations()
    for batch in loader:
        with compilations:
            state, loss = train_step(state, batch)
        last = loader.step == len(loader)
        if loader.step % 10 == 1 or last:
            print(f"step {loader.step}/{len(loader)}  loss {float(loss):.3f}", flush=True)
        if manager and (loader.step % args.save_every == 0 or last):
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave(loader.state_dict()))
            manager.save(loader.step, args=items)
    if manager:
        manager.close()
    print(f"compilations: {compilations.count}")


def absolute(path):
    return path if "://" in path else str(Path(path).absolute())


if __name__ == "__main__":
    main()
