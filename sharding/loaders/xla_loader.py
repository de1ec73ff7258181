"""Batches on a torch device: on XLA, for one replica a device and under SPMD, or on any other."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader

from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError
from oneshape.core.options import Positive, convert
from oneshape.core.spec import Batch
from oneshape.sharding.loaders.agreement import Facts, brief, encode, pipeline_facts, require_agreement
from oneshape.sharding.loaders.progress import BatchSource, Progress
from oneshape.sharding.loaders.replicas import data_rank, gather
from oneshape.sharding.loaders.torch_feed import TorchFeed, warn_unless_split
from oneshape.sharding.loaders.xla_placement import Axes, Spmd, Tensors, host_rows, replica_rows, to_device, widen


class XlaLoader:
    """Yields this replica's rows of each batch on its device, which may be any that torch has.

    On XLA it runs torch_xla's MpDeviceLoader, so asking for a batch ends the step before it. The state counts the
    batches yielded, not those read ahead. An error in the data is raised in the loop, at its own step. Leaving the loop
    stops the threads, and the next loop goes on.

    Args:
        source: A whole Pipeline, not a shard; one loop gives all its epochs. Or a torch DataLoader, of which one loop
            gives one epoch; each of its batches must have the keys, shapes and dtypes of the first.
        device: By default `torch_xla.device()`; without torch_xla, torch's accelerator or else the CPU.
        rank: Which share of the rows to load; by default `global_ordinal()`, or off XLA the rank in
            torch.distributed. Equal ranks get equal rows.
        num_replicas: How many shares there are; by default the size of the same world.
        mesh: Under SPMD, the mesh; by default the global one, or else one axis over all devices.
        partition_spec: Under SPMD, the mesh axes that split the rows and, optionally, the tokens: `("data",)`.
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
        prefetch: int = 2,
        thread_count: int = 1,
        worker_count: int = 0,
    ) -> None:
        if not isinstance(source, DataLoader) and not hasattr(source, "position"):
            raise ConfigError(f"found a {type(source).__name__}, expected a Pipeline or a torch DataLoader.")
        device, prefetch = _device(device), convert(Positive, prefetch, "prefetch")
        is_spmd = device.type == "xla" and _is_spmd()
        if not is_spmd and (mesh is not None or partition_spec is not None):
            raise ConfigError("mesh and partition_spec need SPMD. Call torch_xla.runtime.use_spmd() first.")
        spmd = Spmd(mesh, partition_spec) if is_spmd else None
        has_rank = rank is not None or num_replicas is not None
        num_replicas, rank = data_rank(num_replicas, rank, xla=device.type == "xla")

        self.source, self._device = source, device
        self._feed: TorchFeed | _PipelineFeed
        if isinstance(source, DataLoader):
            if (thread_count, worker_count) != (1, 0):
                raise ConfigError("thread_count and worker_count are for a Pipeline. Set the DataLoader's num_workers.")
            if not has_rank:
                warn_unless_split(source, num_replicas)
            self._feed = TorchFeed(source, device, spmd, prefetch)
            return
        batch_size = next(iter(source.spec.values())).shape[0]
        if spmd and has_rank:
            raise ConfigError("under SPMD the mesh decides which rows a host loads. Leave out rank and num_replicas.")
        rows = host_rows(spmd.device_rows(batch_size, device)) if spmd else replica_rows(batch_size, num_replicas, rank)
        self._feed = _PipelineFeed(
            source, rows, device, spmd, prefetch=prefetch, thread_count=thread_count, worker_count=worker_count
        )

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
    def epoch(self) -> int:
        """The epoch that the position is in. A DataLoader's goes up by one when a loop has run to its end."""
        return self._feed.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses a DataLoader's epoch, keeping a loaded state of that epoch. A Pipeline orders its own: no effect."""
        if isinstance(self._feed, TorchFeed):
            self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch last yielded: a small JSON value that is the same on every replica."""
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues after a position that was saved on any number of replicas. Refuses that of other data."""
        self._feed.load_state_dict(state)

    def close(self) -> None:
        """Stops reading ahead, and frees the threads and workers. The position is kept."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pipeline(self, name: str, advice: str) -> "_PipelineFeed":
        if isinstance(self._feed, TorchFeed):
            raise AttributeError(f"{name} comes from a Pipeline's plan, and a DataLoader has none. {advice}")
        return self._feed


class _PipelineFeed(Progress[Tensors]):
    def __init__(
        self, pipe: BatchSource, rows: Sequence[int], device: torch.device, spmd: Spmd | None, **reading: int
    ) -> None:
        super().__init__(pipe.select(rows), **reading)
        self._rows, self._device, self._spmd, self._spec = rows, device, spmd, pipe.spec
        self._sharding = None
        if spmd:
            self._sharding = {key: spmd.sharding(key, a.shape, a.sequence_axis) for key, a in pipe.spec.items()}

    def __iter__(self) -> Iterator[Tensors]:
        yield from super().__iter__()
        if self._device.type == "xla":
            import torch_xla

            # The length is known, so MpDeviceLoader is never asked for one more batch, which would end the last step.
            torch_xla.sync()

    @property
    def epoch(self) -> int:
        return int(self.state_dict()["epoch"])

    def _batches(self, source: BatchSource, start: int) -> Generator[Tensors, None, None]:
        return to_device(self._read(source, start, self._finish), self._device, self._sharding, self._prefetch)

    def _finish(self, batch: Batch) -> Tensors:
        if self._spmd and not self._spmd.minibatch:
            batch = widen(batch, self._rows, self._spec)
        return to_tensors(batch)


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


def _is_spmd() -> bool:
    import torch_xla.runtime as xr

    return bool(xr.is_spmd())


def check_hosts_agree(pipe_or_loader: BatchSource | XlaLoader) -> None:
    """Raises on every replica unless all have the same data, plan, options, shapes, length and position.

    The error names those that differ, and in what. Of a DataLoader, the length and the sampler's state are compared.
    This is one collective, so every replica must call it; the best place is after a checkpoint has been restored. It
    goes through torch.distributed's default group if that is gloo's or the job is plain torch, and otherwise
    through the XLA devices.
    """
    mine = torch.from_numpy(encode(_facts(pipe_or_loader)).astype(np.int32))[None]
    xla = pipe_or_loader.device.type == "xla" if isinstance(pipe_or_loader, XlaLoader) else find_spec("torch_xla")
    kind, records = gather(mine, bool(xla))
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
