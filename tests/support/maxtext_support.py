"""A tiny MaxText on the CPU."""

import json
import socket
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
