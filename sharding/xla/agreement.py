"""The start-up check that all hosts are about to read the same batches."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from oneshape.collators.errors import ConfigError
from oneshape.sharding.protocol import BatchSource
from oneshape.sharding.xla.loader import XlaLoader
from oneshape.sharding.xla.runtime import has_process_group

_TOPICS = ("length", "arrays", "options", "data", "position")
# A position names only the sources drawn from so far, so a late one is compared. This bounds a run with no end.
_LATE_STEP = 2**31


def check_hosts_agree(pipe_or_loader: BatchSource | XlaLoader) -> None:
    """Raises on every replica unless all have the same data, plan, options, shapes, length and position.

    The error names those that differ, and in what. Of a DataLoader, the length and the sampler's state are compared.
    This is one collective, so every replica must call it; the best place is after a checkpoint has been restored. It
    goes through torch.distributed's default group if that is gloo's, and otherwise through the XLA devices.
    """
    facts = _facts(pipe_or_loader)
    texts = [json.dumps(facts.get(topic), sort_keys=True) for topic in _TOPICS]
    mine = np.stack([np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8) for text in texts])
    kind, digests = _gather(torch.from_numpy(mine.astype(np.int32)))
    lines = []
    for topic, text, column in zip(_TOPICS, texts, digests.unbind(1), strict=True):
        _, values = np.unique(column.numpy(), axis=0, return_inverse=True)
        groups = sorted((np.flatnonzero(values == value).tolist() for value in set(values.flat)), key=_smallest_first)
        if len(groups) > 1:
            sides = " against ".join(_named(kind, group) for group in groups)
            lines.append(f"  {topic}: {sides}. Here it is {text}\n")
    if lines:
        raise ConfigError(
            f"the {kind}s would not read the same batches. They differ in:\n{''.join(lines)}"
            "Give every host the same files, configuration, checkpoint and version of oneshape."
        )


def _facts(subject: BatchSource | XlaLoader) -> dict[str, Any]:
    """What decides the batches. The sources' names are left out, since each host may keep its files elsewhere."""
    source = subject.source if isinstance(subject, XlaLoader) else subject
    if isinstance(subject, XlaLoader) and isinstance(source, DataLoader):
        facts: dict[str, Any] = {}
        # A stream has no length, and torch's own samplers have no state.
        with suppress(TypeError):
            facts["length"] = len(subject)
        with suppress(ConfigError):
            facts["position"] = subject.state_dict()
        return facts
    if isinstance(source, DataLoader) or not hasattr(source, "position"):
        raise ConfigError(f"found a {type(source).__name__}, expected a Pipeline or an XlaLoader.")
    now = subject.state_dict() if isinstance(subject, XlaLoader) else source.position(0)
    late = source.position(min(len(source), _LATE_STEP))
    return {
        "length": len(subject),
        "arrays": {key: f"{array.dtype}{list(array.shape)}" for key, array in source.spec.items()},
        "options": late["options"],
        "data": [entry["identity"] | {"rows": entry["rows"]} for entry in late["sources"]],
        "position": {key: now[key] for key in ("step", "rows")},
    }


def _gather(mine: torch.Tensor) -> tuple[str, torch.Tensor]:
    """What those who take part are called, and the tensor of each, stacked in their order."""
    if has_process_group() and "gloo" in torch.distributed.get_backend_config():
        parts = [torch.empty_like(mine) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(parts, mine)
        return "rank", torch.stack(parts)

    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    if xr.is_spmd() and xr.global_runtime_device_count() > 1:
        # Each host supplies its devices' rows of one sharded array, and then reads the whole.
        local = xr.addressable_runtime_device_count()
        sharding = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None, None), minibatch=True)
        [whole] = xm.send_cpu_data_to_device(mine.repeat(local, 1, 1), torch_xla.device(), sharding)
        return "host", whole.cpu()[::local]
    if xr.device_type() == "CPU" and xr.world_size() > 1:
        # These replicas are threads on one host, and a collective between them never returns.
        return "replica", mine[None]
    return "replica", xm.all_gather(mine[None].to(torch_xla.device())).cpu()


def _smallest_first(group: list[int]) -> tuple[int, int]:
    return len(group), group[0]


def _named(kind: str, group: list[int]) -> str:
    shown = ", ".join(map(str, group[:8])) + (f", ... ({len(group)} in all)" if len(group) > 8 else "")
    return f"{kind}s {shown}" if len(group) > 1 else f"{kind} {shown}"
