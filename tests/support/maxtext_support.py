"""A tiny MaxText on the CPU."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

# MaxText has cloud defaults, and ends processes that are not its own.
assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through `make test-trainers`"

TINY = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "base_emb_dim": 32,
    "base_mlp_dim": 64,
    "base_num_decoder_layers": 1,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "vocab_size": 320,
    "max_target_length": 64,
    "per_device_batch_size": 1,
    "attention": "dot_product",
    "dtype": "float32",
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": 10,
    "steps": 1,
    "sharding_tolerance": 1,
    "enable_checkpointing": False,
    "async_checkpointing": False,
    "log_config": False,
    "enable_tensorboard": False,
    "enable_wandb": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "monitor_step_time_deviation": False,
    "enable_gcp_goodput_metrics": False,
}

UNCACHED = {"jax_cache_dir": ""}
"""For several hosts. On a CPU, their collectives can hang once they load programs that another job has compiled."""


def arguments(folder, run_name="run", **settings):
    places = {
        "run_name": run_name,
        "base_output_directory": folder,
        "metrics_file": Path(folder, f"{run_name}.jsonl"),
        "jax_cache_dir": Path(folder).parent / "compiled",
    }
    return [f"{name}={value}" for name, value in (TINY | places | settings).items()]


def metrics(folder, key, run_name="run"):
    """What MaxText has written of a metric, in order."""
    lines = map(json.loads, Path(folder, f"{run_name}.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def elsewhere(jobs, devices, hosts=0):
    """Runs `train(config, arguments, trainer=...)` for each job, in a process that has so many devices, or in several.

    In the arguments, HOST stands for the number of a process.
    """
    # MaxText's main trainer sets that kind of random keys for the whole process, and checkpoints hold such keys.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DEFAULT_PRNG_IMPL": "unsafe_rbg"}
    with ExitStack() as stack:
        started = []
        for host in range(hosts or 1):
            command = [sys.executable, __file__, json.dumps(jobs).replace("HOST", str(host)), str(hosts), str(host)]
            log = stack.enter_context(tempfile.NamedTemporaryFile())
            started.append((subprocess.Popen(command, env=environment, stderr=log), Path(log.name)))
            stack.callback(started[-1][0].kill)
        # A host would wait for ever for one that has failed.
        while None in (ended := [process.poll() for process, _ in started]) and not any(ended):
            time.sleep(0.2)
        assert not any(ended), [log.read_text()[-2000:] for process, log in started if process.poll()]


def stock(module, given):
    """Runs one of MaxText's programs on its own input pipeline."""
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    program = importlib.import_module(f"maxtext.trainers.{module}")
    program.main([program.__file__, *given])


def _launch(jobs, hosts, host):
    import jax
    import orbax.checkpoint as ocp

    from oneshape.adapters.maxtext import train

    if hosts:
        # MaxText does this for local checkpoints on a TPU or a GPU, but not on a CPU.
        jax.distributed.initialize("127.0.0.1:1234", hosts, host)
        ocp.multihost.initialize_runtime_to_distributed_ids()
        ocp.multihost.initialize_distributed_to_device_ids()
    for config, given, trainer in jobs:
        train(config, given, trainer=trainer)


if __name__ == "__main__":
    # At exit, JAX would wait for the other hosts, which are waiting for this one.
    sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
    _launch(*map(json.loads, sys.argv[1:]))
