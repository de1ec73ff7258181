"""A tiny MaxText on the CPU."""

import importlib
import json
import os
import socket
import subprocess
import sys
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


def elsewhere(jobs, devices, **environment):
    """Runs `train(config, arguments, trainer=...)` for each job, in one process that has so many devices."""
    code = "import json, sys; from oneshape.adapters.maxtext import train\n"
    code += "for config, arguments, trainer in json.loads(sys.argv[1]): train(config, arguments, trainer=trainer)"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment
    done = subprocess.run([sys.executable, "-c", code, json.dumps(jobs)], env=environment, capture_output=True)
    assert not done.returncode, done.stderr.decode()[-2000:]


def stock(module, given):
    """Runs one of MaxText's programs on its own input pipeline."""
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    program = importlib.import_module(f"maxtext.trainers.{module}")
    program.main([program.__file__, *given])
