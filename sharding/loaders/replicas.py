"""The replicas of a torch job, as torch_xla or torch.distributed has them."""

import importlib.util
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch

from oneshape.core.errors import ConfigError
from oneshape.core.options import NonNegative, Positive, convert
from oneshape.sharding.loaders import agreement

LOSS_SHARE = "loss_share"
"""The array that `XlaLoader` adds on several replicas. For each row it has the global batch's loss tokens a row."""
IS_PART = "is_part"
"""The array that it adds instead where no plan has that count. Its presence says that other replicas have the rest."""

_CONNECTING = threading.Lock()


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


def gradient_replicas(device: torch.device) -> int:
    """The number of replicas that average their gradients. Under SPMD, one program has the whole batch."""
    return 1 if is_spmd(device) else data_rank(None, None, xla=device.type == "xla")[0]


def sum_over_replicas(value: torch.Tensor) -> torch.Tensor:
    """A collective, by the way that the gradients take."""
    if value.device.type != "xla":
        torch.distributed.all_reduce(total := value.clone())
        return total
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    return xm.all_reduce(xm.REDUCE_SUM, value) if xr.world_size() > 1 else sum_over_replicas(value.cpu())


def is_spmd(device: torch.device) -> bool:
    """Whether this is an XLA device under SPMD."""
    if device.type != "xla":
        return False
    import torch_xla.runtime as xr

    return bool(xr.is_spmd())


def compare_replicas(facts: agreement.Facts, device: torch.device, share: str | None) -> None:
    """Raises if the job's replicas differ in these facts, or all have this share. It waits for a limited time."""
    count, rank = data_rank(None, None, xla=device.type == "xla")
    if is_spmd(device) and not has_process_group():
        # There is no store, and no host can use a batch without the others.
        return require_agreement(facts, xla=True)
    # The process that serves the store may have ended or have made no loader, and torch_xla's dummy serves nothing.
    with suppress(RuntimeError):
        with _CONNECTING:
            world = torch.distributed.group.WORLD if has_process_group() else None
            store = world.get_group_store() if world else _store_of_xla()
        kind = "rank" if has_process_group() else "replica"
        agreement.compare_on(_Board(store), rank, range(count), facts, kind, share)


@cache
def _store_of_xla() -> torch.distributed.Store:
    """A store for the replicas of `torch_xla.launch`, beside libtpu's first port. Without one they are threads."""
    address = os.environ.get("TPU_PROCESS_ADDRESSES", "").split(",")[0]
    if not address:
        return torch.distributed.HashStore()
    (host, port), serves = address.rsplit(":", 1), os.environ.get("CLOUD_TPU_TASK_ID") == "0"
    wait = timedelta(seconds=agreement.WAIT_SECONDS)
    return torch.distributed.TCPStore(host, int(port) + 100, is_master=serves, timeout=wait, wait_for_workers=False)


class _Board:
    def __init__(self, store: Any) -> None:
        # torchrun keeps its store when it restarts a job.
        self._store, self._root = store, f"oneshape/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def write(self, folder: str, name: str, text: str) -> None:
        self._store.set(f"{self._root}/{folder}/{name}", text)

    def read(self, folder: str, names: Sequence[str]) -> list[str] | None:
        keys = [f"{self._root}/{folder}/{name}" for name in names]
        return [value.decode() for value in self._store.multi_get(keys)] if self._store.check(keys) else None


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


def require_agreement(facts: agreement.Facts, xla: bool) -> None:
    """Compares the facts of all replicas by one collective."""
    kind, records = _gather(torch.tensor(agreement.encode(facts)).int()[None], xla)
    agreement.require_agreement(records.byte().numpy(), kind)


def _gather(mine: torch.Tensor, xla: bool) -> tuple[str, torch.Tensor]:
    """What those who take part are called, and the tensor of each, stacked in their order."""
    has_gloo = has_process_group() and "gloo" in torch.distributed.get_backend_config()
    if has_gloo or (has_process_group() and not xla):
        mine = mine if has_gloo else mine.to(torch.accelerator.current_accelerator())
        parts = [torch.empty_like(mine) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(parts, mine)
        return "rank", torch.stack(parts).cpu()
    if not xla:
        return "rank", mine[None]

    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    if xr.is_spmd() and xr.global_runtime_device_count() > 1:
        # Each host supplies its devices' rows of one sharded array, and then reads the whole.
        local = xr.addressable_runtime_device_count()
        sharding = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None, None), minibatch=True)
        # A host's devices need not be neighbours, as on a slice of 16 chips, so each row begins with its host's number.
        signed = torch.cat([mine.new_full((1, 1), xr.process_index()), mine], dim=1)
        [whole] = xm.send_cpu_data_to_device(signed.repeat(local, 1, 1), torch_xla.device(), sharding)
        hosts = {int(row[0, 0]): row[:, 1:] for row in whole.cpu()}
        return "host", torch.stack([hosts[host] for host in sorted(hosts)])
    if xr.device_type() == "CPU" and xr.world_size() > 1:
        # These replicas are threads on one host, and a collective between them never returns.
        return "replica", mine[None]
    return "replica", xm.all_gather(mine[None].to(torch_xla.device())).cpu()
