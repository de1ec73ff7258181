"""Tiny models for Tunix on the CPU."""

import dataclasses
import socket

import jax
import numpy as np
from flax import nnx
from tunix.models.gemma import model as gemma2
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3p5

import oneshape

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through `make test-trainers`"

_SIZES = {"embed_dim": 16, "hidden_dim": 32, "num_heads": 2, "head_dim": 8, "num_kv_heads": 2}
_USUAL = {"num_layers": 1, "vocab_size": 272, "rope_theta": 10_000, "norm_eps": 1e-6, **_SIZES}
_LINEAR = {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
_LINEAR |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
MODELS = {
    "llama3": (llama3.Llama3, llama3.ModelConfig(**_USUAL)),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**_USUAL)),
    "qwen3p5": (qwen3p5.Qwen3p5, qwen3p5.ModelConfig(**_USUAL, **_LINEAR, dtype="float32", param_dtype="float32")),
    "gemma2": (
        gemma2.Gemma,
        dataclasses.replace(
            gemma2.ModelConfig.gemma2_2b(), num_layers=2, num_embed=272, sliding_window_size=4, **_SIZES
        ),
    ),
    "gemma3": (
        gemma3.Gemma3,
        gemma3.ModelConfig(num_layers=1, num_embed=272, sliding_window_size=4, param_dtype="float32", **_SIZES),
    ),
}


def make_mesh():
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, 1), ("fsdp", "tp"))


def make_model(name="llama3", mesh=None, seed=0, **options):
    """With weights that are large enough for every token to matter to the loss."""
    kind, config = MODELS[name][0], dataclasses.replace(MODELS[name][1], **options)
    with jax.set_mesh(make_mesh()):
        model = nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0)))
    random, state = np.random.default_rng(seed), nnx.state(model, nnx.Param)
    place = None if mesh is None else jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    nnx.update(model, jax.tree.map(lambda a: jax.device_put(random.normal(0, 0.5, a.shape).astype("f"), place), state))
    return model


def history(trainer, name="loss", mode="train"):
    return trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, name, mode).tolist()


def pipeline(config, split="train", **keys):
    return oneshape.Pipeline.from_config(config, split, **keys)
