"""Batches on a torch device: on XLA, for one replica a device and under SPMD, or on any other."""

import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from oneshape.core.errors import ConfigError
from oneshape.core.options import Positive, convert
from oneshape.sharding.loaders.agreement import Facts, brief, digest, pipeline_facts
from oneshape.sharding.loaders.device_mesh import OnDeviceMesh
from oneshape.sharding.loaders.pipeline_feed import PipelineFeed
from oneshape.sharding.loaders.progress import BatchSource, arrangement_for
from oneshape.sharding.loaders.replicas import (
    compare_replicas,
    data_rank,
    is_spmd,
    require_agreement,
)
from oneshape.sharding.loaders.torch_feed import TorchFeed, require_split
from oneshape.sharding.loaders.xla_placement import Axes, Spmd, host_rows, replica_rows

_CHECKPOINT, _AS_TEXT = "torch.distributed.checkpoint", "position_json"


class XlaLoader:
    """Yields this replica's rows of each batch on its device, which may be any that torch has.

    On XLA it runs torch_xla's MpDeviceLoader, so asking for a batch ends the step before it. The state counts the
    batches yielded, not those read ahead. An error in the data is raised in the loop, at its own step. Leaving the loop
    stops the threads, and the next loop goes on. It is `Stateful`, for `torch.distributed.checkpoint`.

    Before its first batch, and after a restore, it raises if the replicas differ in what `check_hosts_agree` compares,
    or would all read the same rows. On several replicas a batch gains one array, by which `packed_loss` gives the loss
    of the global batch.

    Args:
        source: A whole Pipeline, not a shard; one loop gives all its epochs. Or a torch DataLoader, of which one loop
            gives one epoch; each of its batches must have the keys, shapes and dtypes of the first.
        device: By default `torch_xla.device()`; without torch_xla, torch's accelerator or else the CPU.
        rank: Which share of the rows to load; by default `global_ordinal()`, or off XLA the rank in
            torch.distributed. Equal ranks get equal rows.
        num_replicas: How many shares there are; by default the size of the same world.
        mesh: A `DeviceMesh`, whose coordinates then take the place of `rank`. Or under SPMD torch_xla's mesh, which by
            default is the global one, or else one axis over all devices.
        partition_spec: The mesh axes that split the rows and, optionally, the tokens: `("data",)`.
        dtensor: With a `DeviceMesh`, gives `DTensor`s of the global shape in place of this rank's parts.
        balance: Deals a Pipeline's rows to the devices by their attention cost, as `JaxLoader` does.
        zigzag: Gives the tokens of a Pipeline's rows in the zigzag order, as `JaxLoader` does.
        prefetch: How many batches to hold ready.
        thread_count: Threads that fill a Pipeline's batches, in this process or in each worker.
        worker_count: Grain worker processes that fill a Pipeline's batches in place of this process.
    """

    def __init__(
        self,
        source: BatchSource | DataLoader,
        device: torch.device | str | None = None,
        *,
        rank: int | None = None,
        num_replicas: int | None = None,
        mesh: Any = None,
        partition_spec: Sequence[Axes] | None = None,
        dtensor: bool = False,
        balance: bool = False,
        zigzag: bool = False,
        prefetch: int = 2,
        thread_count: int = 1,
        worker_count: int = 0,
    ) -> None:
        if not isinstance(source, DataLoader) and not hasattr(source, "position"):
            raise ConfigError(f"found a {type(source).__name__}, expected a Pipeline or a torch DataLoader.")
        on_mesh = OnDeviceMesh(mesh, partition_spec) if isinstance(mesh, DeviceMesh) else None
        device = _device(mesh.device_type if on_mesh and device is None else device)
        prefetch, has_rank = convert(Positive, prefetch, "prefetch"), rank is not None or num_replicas is not None
        if not (on_mesh or is_spmd(device)) and (mesh is not None or partition_spec is not None):
            raise ConfigError(
                "mesh and partition_spec need SPMD or a DeviceMesh. Pass one, or call torch_xla.runtime.use_spmd()."
            )
        if dtensor and not on_mesh:
            raise ConfigError("dtensor needs a DeviceMesh. Pass one as mesh.")
        spmd = Spmd(mesh, partition_spec) if is_spmd(device) and not on_mesh else None
        if has_rank and (on_mesh or (spmd and not isinstance(source, DataLoader))):
            raise ConfigError("the mesh decides which rows a host loads. Leave out rank and num_replicas.")
        given = (on_mesh.row_shards, on_mesh.rank) if on_mesh else (num_replicas, rank)
        shares, rank = data_rank(*given, xla=device.type == "xla")

        self.source, self._device, self._layout = source, device, {"num_replicas": str(shares)}
        self._layout |= {"mesh": digest(str(on_mesh))} if on_mesh else {}
        self._feed: TorchFeed | PipelineFeed
        compare = partial(_compare, source, device, shares, rank if has_rank or on_mesh else None, self._layout)
        if isinstance(source, DataLoader):
            if (thread_count, worker_count) != (1, 0):
                raise ConfigError("thread_count and worker_count are for a Pipeline. Set the DataLoader's num_workers.")
            if on_mesh or balance or zigzag:
                raise ConfigError("a DeviceMesh, balance and zigzag are for a Pipeline. Give the sampler its rank.")
            if not has_rank:
                require_split(source, shares)
            self._feed = TorchFeed(source, device, spmd, prefetch, shares, compare)
            return
        batch_size = next(iter(source.spec.values())).shape[0]
        if (shares > 1 or balance) and batch_size != source.batch_size:
            raise ConfigError("found a shard, which would be sharded again. Pass the whole pipeline.")
        rows = host_rows(spmd.device_rows(batch_size, device)) if spmd else replica_rows(batch_size, shares, rank)
        parts = (placed.row_shards, placed.token_shards) if (placed := on_mesh or spmd) else (shares, 1)
        if arrangement := arrangement_for(batch_size, 1, *parts, balance=balance, zigzag=zigzag):
            source, self._layout["order"] = source._arranged(arrangement), str(arrangement)
        if on_mesh:
            on_mesh.check(source.spec)
            shares *= on_mesh.token_shards
        reading = {"prefetch": prefetch, "thread_count": thread_count, "worker_count": worker_count}
        self._feed = PipelineFeed(source, rows, device, spmd, on_mesh, dtensor, shares, compare, **reading)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._feed)

    def __len__(self) -> int:
        """The steps of the whole Pipeline, or of one epoch of the DataLoader, consumed ones included."""
        return len(self._feed)

    @property
    def device(self) -> torch.device:
        """Where the batches are put, and so where the model belongs."""
        return self._device

    @property
    def step(self) -> int:
        """The number of a Pipeline's batches consumed since the run began, across resumes."""
        return self._pipeline("step", "Count the steps in the loop.").step

    @property
    def loss_tokens(self) -> int:
        """The tokens with a loss in the Pipeline's batch last yielded, over all replicas. It needs no collective."""
        return self._pipeline("loss_tokens", "Sum count_loss_tokens(batch) over the replicas.").loss_tokens

    @property
    def row_order(self) -> np.ndarray:
        """For each row of the global batch last yielded, which row of the Pipeline's it is."""
        return self._pipeline("row_order", "Its sampler has the order.").row_order

    @property
    def epoch(self) -> int:
        """The epoch that the position is in. A DataLoader's goes up by one when a loop has run to its end."""
        return self._feed.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses a DataLoader's epoch, keeping a loaded state of that epoch. A Pipeline orders its own: no effect."""
        if isinstance(self._feed, TorchFeed):
            self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch last yielded: a small JSON value that is the same on every replica."""
        state = self._feed.state_dict()
        # That library loads a nest of dicts and lists key by key, into the nest of the new loader. A position has other
        # keys later in a run than at its start, so there it is one value.
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        return {_AS_TEXT: json.dumps(state)} if any(each.startswith(_CHECKPOINT) for each in callers) else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues after a position that was saved on any number of replicas. Refuses that of other data."""
        self._feed.load_state_dict(json.loads(state[_AS_TEXT]) if _AS_TEXT in state else state)

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None, only: bool = False) -> int:
        """Gives a Pipeline's sources new weights from a step on, as `JaxLoader.set_weights` does, and returns that."""
        return self._pipeline("set_weights", "Mix its data yourself.").set_weights(weights, step=step, only=only)

    def close(self) -> None:
        """Stops reading ahead, and frees the threads and workers. The position is kept."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pipeline(self, name: str, advice: str) -> PipelineFeed:
        if isinstance(self._feed, TorchFeed):
            raise AttributeError(f"{name} comes from a Pipeline's plan, and a DataLoader has none. {advice}")
        return self._feed


def _compare(
    source: BatchSource | DataLoader,
    device: torch.device,
    shares: int,
    rank: int | None,
    layout: dict[str, str],
    feed: TorchFeed | PipelineFeed,
    first_batch: str | None,
) -> None:
    """A loader's own check. `rank` is any that it was given, and `first_batch` describes a DataLoader's."""
    replicas = data_rank(None, None, xla=device.type == "xla")[0]
    if rank is None and shares != replicas:
        raise ConfigError(
            f"the loader was made for {shares} replica(s), but the job has {replicas}, which would read the same rows. "
            "Make it after torch.distributed has started."
        )
    if min(shares, replicas) > 1:
        share = first_batch or (None if rank is None else f"rank {rank}")
        compare_replicas(_facts(source, feed) | {"loader": layout}, device, share)


def _device(device: torch.device | str | None) -> torch.device:
    has_xla = find_spec("torch_xla") is not None
    if device is None and not has_xla:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    if device is not None and torch.device(device).type != "xla":
        return torch.device(device)
    if not has_xla:
        raise ConfigError(f"device: found {str(device)!r}, but torch_xla is not installed. Install it, or pass 'cpu'.")
    import torch_xla

    # Plain "xla" means the calling thread's device, and the loader's threads have another default.
    return torch_xla.device() if device is None or torch.device(device).index is None else torch.device(device)


def check_hosts_agree(pipe_or_loader: BatchSource | XlaLoader) -> None:
    """Raises on every replica unless all have the same data, plan, options, shapes, length and position.

    The error names those that differ, and in what. Of a DataLoader, the length and the sampler's state are compared.
    This is one collective, so every replica must call it. It goes through torch.distributed's default group if that is
    gloo's or the job is plain torch, and otherwise through the XLA devices. A loader makes the same check by itself,
    with a limited wait.
    """
    subject = pipe_or_loader
    if isinstance(subject, XlaLoader):
        require_agreement(
            _facts(subject.source, subject._feed) | {"loader": subject._layout}, xla=subject.device.type == "xla"
        )
    elif hasattr(subject, "position"):
        require_agreement(pipeline_facts(subject, subject.position(0), len(subject)), xla=bool(find_spec("torch_xla")))
    else:
        raise ConfigError(f"found a {type(subject).__name__}, expected a Pipeline or an XlaLoader.")


def _facts(source: BatchSource | DataLoader, feed: TorchFeed | PipelineFeed) -> Facts:
    if not isinstance(source, DataLoader):
        return pipeline_facts(source, feed.state_dict(), len(feed))
    run = {}
    # A stream has no length, and torch's own samplers have no state.
    with suppress(TypeError):
        run["steps"] = brief(len(feed))
    with suppress(ConfigError):
        run["position"] = brief(feed.state_dict())
    return {"run": run}
