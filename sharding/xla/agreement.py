"""The start-up check that all hosts are about to read the same batches."""

from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import torch
from torch.utils.data import DataLoader

from oneshape.core.errors import ConfigError
from oneshape.sharding.agreement import Facts, brief, encode, pipeline_facts, require_agreement
from oneshape.sharding.protocol import BatchSource
from oneshape.sharding.xla.loader import XlaLoader
from oneshape.sharding.xla.runtime import has_process_group


def check_hosts_agree(pipe_or_loader: BatchSource | XlaLoader) -> None:
    """Raises on every replica unless all have the same data, plan, options, shapes, length and position.

    The error names those that differ, and in what. Of a DataLoader, the length and the sampler's state are compared.
    This is one collective, so every replica must call it; the best place is after a checkpoint has been restored. It
    goes through torch.distributed's default group if that is gloo's or the job is plain torch, and otherwise
    through the XLA devices.
    """
    mine = torch.from_numpy(encode(_facts(pipe_or_loader)).astype(np.int32))[None]
    xla = pipe_or_loader.device.type == "xla" if isinstance(pipe_or_loader, XlaLoader) else find_spec("torch_xla")
    kind, records = _gather(mine, bool(xla))
    require_agreement(records.numpy().astype(np.uint8), kind)


def _facts(subject: BatchSource | XlaLoader) -> Facts:
    source = subject.source if isinstance(subject, XlaLoader) else subject
    if isinstance(subject, XlaLoader) and isinstance(source, DataLoader):
        run = {}
        # A stream has no length, and torch's own samplers have no state.
        with suppress(TypeError):
            run["steps"] = brief(len(subject))
        with suppress(ConfigError):
            run["position"] = brief(subject.state_dict())
        return {"run": run}
    if isinstance(source, DataLoader) or not hasattr(source, "position"):
        raise ConfigError(f"found a {type(source).__name__}, expected a Pipeline or an XlaLoader.")
    now = subject.state_dict() if isinstance(subject, XlaLoader) else source.position(0)
    return pipeline_facts(source, now, len(subject))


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
