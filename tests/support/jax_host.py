"""One host of the job in test_jax_pod.py: `python jax_host.py FOLDER PORT HOSTS INDEX`. It prints one line of JSON."""

import json
import sys
from functools import partial
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_support import Watched, documents, pipeline

from oneshape.core.errors import ConfigError
from oneshape.sharding.jax import JaxLoader, check_hosts_agree, packed_loss
from oneshape.sharding.loaders import agreement
from oneshape.testing import Compilations

EXAMPLES = documents(52)
SAVED_AT, KILLED_AT = 3, 5


def start(mesh):
    """A model whose logits are a row of a table."""
    table = np.zeros((len(EXAMPLES) + 1,) * 2, np.float32)
    return {"table": jax.make_array_from_callback(table.shape, NamedSharding(mesh, P()), table.__getitem__)}


def make_step(mesh):
    @partial(jax.jit, out_shardings=NamedSharding(mesh, P()))
    def step(model, batch, loss_tokens):
        def loss_of(table):
            return packed_loss(table[batch["input_ids"]], batch, loss_tokens=loss_tokens)

        loss, gradient = jax.value_and_grad(loss_of)(model["table"])
        return {"table": model["table"] - 20 * gradient}, loss, batch

    return step


def refusal(subject, check=check_hosts_agree):
    try:
        check(subject)
    except ConfigError as error:
        return str(error)
    return None


def before_training(index, mesh):
    """Evaluates on fewer examples than there are hosts, and lets hosts differ."""
    evaluation = JaxLoader(pipeline([{"input_ids": [1, 2]}, {"input_ids": [3]}], packing="none"), mesh, P("data"))
    count = jax.jit(lambda batch: batch["row_mask"].sum())
    ahead = JaxLoader(pipeline(EXAMPLES), mesh, P("data"))
    ahead.load_state_dict(ahead.pipe.position(index % 2))
    if index == 1:
        # A loader that one host makes alone neither hangs nor disturbs the later checks.
        with mock.patch.object(agreement, "WAIT_SECONDS", 0.1):
            next(iter(JaxLoader(pipeline(EXAMPLES, seed=5), mesh, P("data"))))
    multihost_utils.sync_global_devices("the lone loader has ended")
    stale = JaxLoader(pipeline([*EXAMPLES[:-1], EXAMPLES[-1 - (index == 3)]]), mesh, P("data"))
    return {
        "evaluated": [int(count(batch)) for batch in evaluation],
        "other seed": refusal(pipeline(EXAMPLES, seed=int(index == 2))),
        "other data": refusal(pipeline(EXAMPLES[: 30 if index == 0 else None])),
        "other step": refusal(ahead),
        "loader at another step": refusal(ahead, list),
        "loader of other data": refusal(stale, list),
    }


def main(folder, port, hosts, index):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    # Each host has two devices. Of four hosts, 0 and 1 share their rows, and so do 2 and 3.
    order = [[6, 4], [0, 2], [5, 7], [3, 1]] if hosts == 4 else [[3, 2], [0, 1]]
    mesh = Mesh(np.array(jax.devices())[order], ("data", "context"))
    report = before_training(index, mesh) if hosts == 4 else {}

    source = Watched(EXAMPLES, broken=None)
    pipe = pipeline(source, epochs=2, epoch_end="pad")
    loader, model, step = JaxLoader(pipe, mesh, P("data", "context"), prefetch=4), start(mesh), make_step(mesh)
    manager = ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(enable_async_checkpointing=False))
    if manager.latest_step() is not None:
        items = ocp.args.Composite(model=ocp.args.StandardRestore(model), data=ocp.args.JsonRestore())
        saved = manager.restore(manager.latest_step(), args=items)
        model = saved["model"]
        loader.load_state_dict(saved["data"])

    compilations, results = Compilations(), {}
    source.read.clear()
    for batch in loader:
        with compilations:
            model, loss, whole = step(model, batch, loader.loss_tokens)
        results[loader.step] = {"loss": float(loss), "batch": {key: array.tolist() for key, array in whole.items()}}
        if loader.step == SAVED_AT:
            items = ocp.args.Composite(model=ocp.args.StandardSave(model), data=ocp.args.JsonSave(loader.state_dict()))
            manager.save(loader.step, args=items)
        if loader.step == (KILLED_AT if hosts == 4 else len(loader)):
            print(json.dumps(report | {"steps": results, "compilations": compilations.count, "read": source.read}))
            sys.stdout.flush()
            sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
