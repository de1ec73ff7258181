"""Which share of the data is this replica's, as torch_xla's runtime has it."""

import importlib.util
import sys

import torch

from oneshape.core.errors import ConfigError
from oneshape.core.options import NonNegative, Positive, convert


def data_rank(num_replicas: int | None, rank: int | None, *, xla: bool = True) -> tuple[int, int]:
    """The number of shares and this replica's, checked. What is not given comes from the job.

    With `xla` false the job is known to be plain torch, and torch_xla's runtime is not started.
    """
    if num_replicas == 1 and rank is None:
        rank = 0
    if num_replicas is None or rank is None:
        world_size, ordinal = _from_runtime() if xla else _from_process_group()
        num_replicas = world_size if num_replicas is None else num_replicas
        rank = ordinal if rank is None else rank
    num_replicas, rank = convert(Positive, num_replicas, "num_replicas"), convert(NonNegative, rank, "rank")
    if rank >= num_replicas:
        raise ConfigError(
            f"rank: found {rank}, expected 0 to {num_replicas - 1} for {num_replicas} replicas. "
            "Give both rank and num_replicas, or neither."
        )
    return num_replicas, rank


def has_process_group() -> bool:
    """Whether torch.distributed has been started."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _from_process_group() -> tuple[int, int]:
    if has_process_group():
        return torch.distributed.get_world_size(), torch.distributed.get_rank()
    return 1, 0


def _from_runtime() -> tuple[int, int]:
    # A job that has a process group and has never imported torch_xla is not an XLA job, and must not become one.
    if not sys.modules.get("torch_xla") and (has_process_group() or not importlib.util.find_spec("torch_xla")):
        return _from_process_group()
    import torch_xla.runtime as xr

    # Under SPMD every host is ordinal 0 of a world of 1, and so would load the same examples.
    if xr.is_spmd():
        return xr.process_count(), xr.process_index()
    # transformers imports torch_xla wherever it is installed, also in jobs whose ranks are torch.distributed's.
    if xr.world_size() == 1 and has_process_group():
        return _from_process_group()
    return xr.world_size(), xr.global_ordinal()
