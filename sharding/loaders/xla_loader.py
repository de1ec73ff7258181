"""Batches on a torch device: on XLA, for one replica a device and under SPMD, or on any other."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from oneshape.collators.base import to_tensors
from oneshape.collators.layouts import LAYOUTS, layout_of
from oneshape.core.errors import ConfigError
from oneshape.core.options import Positive, convert
from oneshape.core.spec import Batch
from oneshape.sharding.loaders.agreement import Facts, brief, pipeline_facts
from oneshape.sharding.loaders.progress import BatchSource, Progress
from oneshape.sharding.loaders.replicas import (
    IS_PART,
    LOSS_SHARE,
    compare_replicas,
    data_rank,
    gradient_replicas,
    is_spmd,
    require_agreement,
)
from oneshape.sharding.loaders.torch_feed import TorchFeed, require_split
from oneshape.sharding.loaders.xla_placement import Axes, Spmd, Tensors, host_rows, replica_rows, to_device, widen


class XlaLoader:
    """Yields this replica's rows of each batch on its device, which may be any that torch has.

    On XLA it runs torch_xla's MpDeviceLoader, so asking for a batch ends the step before it. The state counts the
    batches yielded, not those read ahead. An error in the data is raised in the loop, at its own step. Leaving the loop
    stops the threads, and the next loop goes on.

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
        if not is_spmd(device) and (mesh is not None or partition_spec is not None):
            raise ConfigError("mesh and partition_spec need SPMD. Call torch_xla.runtime.use_spmd() first.")
        spmd = Spmd(mesh, partition_spec) if is_spmd(device) else None
        has_rank = rank is not None or num_replicas is not None
        shares, rank = data_rank(num_replicas, rank, xla=device.type == "xla")

        self.source, self._device = source, device
        self._feed: TorchFeed | _PipelineFeed
        compare = partial(_compare, source, device, shares, rank if has_rank else None)
        if isinstance(source, DataLoader):
            if (thread_count, worker_count) != (1, 0):
                raise ConfigError("thread_count and worker_count are for a Pipeline. Set the DataLoader's num_workers.")
            if not has_rank:
                require_split(source, shares)
            self._feed = TorchFeed(source, device, spmd, prefetch, shares, compare)
            return
        batch_size = next(iter(source.spec.values())).shape[0]
        if spmd and has_rank:
            raise ConfigError("under SPMD the mesh decides which rows a host loads. Leave out rank and num_replicas.")
        if shares > 1 and batch_size != source.batch_size:
            raise ConfigError("found a shard, which would be sharded again. Pass the whole pipeline.")
        rows = host_rows(spmd.device_rows(batch_size, device)) if spmd else replica_rows(batch_size, shares, rank)
        reading = {"prefetch": prefetch, "thread_count": thread_count, "worker_count": worker_count}
        self._feed = _PipelineFeed(source, rows, device, spmd, shares, compare, **reading)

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

    def _pipeline(self, name: str, advice: str) -> "_PipelineFeed":
        if isinstance(self._feed, TorchFeed):
            raise AttributeError(f"{name} comes from a Pipeline's plan, and a DataLoader has none. {advice}")
        return self._feed


class _PipelineFeed(Progress[Tensors]):
    def __init__(
        self,
        pipe: BatchSource,
        rows: Sequence[int],
        device: torch.device,
        spmd: Spmd | None,
        shares: int,
        compare: Callable[[Any, str | None], None],
        **reading: int,
    ) -> None:
        super().__init__(pipe.select(rows), **reading)
        self._rows, self._device, self._spmd, self._spec = rows, device, spmd, pipe.spec
        self._shares, self._compare = shares, compare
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
        finish = partial(self._finish, source, self._loss_key(source, start))
        return to_device(self._read(source, start, finish), self._device, self._sharding, self._prefetch)

    def _compare_hosts(self) -> None:
        self._compare(self, None)

    def _loss_key(self, source: BatchSource, start: int) -> str | None:
        """The array from which `packed_loss` is to learn of the other replicas' loss tokens, if it needs one."""
        replicas = gradient_replicas(self._device)
        if self._spmd or max(self._shares, replicas) == 1 or layout_of(self._spec).targets not in self._spec:
            return None
        # Where the count is dear, the replicas sum their own, provided that they are the ones that share the batch.
        if not source._plans_loss_tokens and (self._shares == replicas or layout_of(self._spec) == LAYOUTS["bagel"]):
            return IS_PART
        with suppress(ConfigError):
            # A family need not count them, and then the plan has 0.
            return LOSS_SHARE if source.loss_tokens(start) else IS_PART
        return IS_PART

    def _finish(self, source: BatchSource, loss_key: str | None, step: int, batch: Batch) -> Tensors:
        if self._spmd and not self._spmd.minibatch:
            batch = widen(batch, self._rows, self._spec)
        tensors = to_tensors(batch)
        if loss_key == LOSS_SHARE:
            share = source.loss_tokens(step) / source.batch_size
            tensors[LOSS_SHARE] = torch.full([len(self._rows)], share, dtype=torch.float32)
        elif loss_key:
            tensors[IS_PART] = torch.ones(len(self._rows), dtype=torch.bool)
        return tensors


def _compare(
    source: BatchSource | DataLoader,
    device: torch.device,
    shares: int,
    rank: int | None,
    feed: TorchFeed | _PipelineFeed,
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
        compare_replicas(_facts(source, feed) | {"loader": {"num_replicas": str(shares)}}, device, share)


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
        require_agreement(_facts(subject.source, subject._feed), xla=subject.device.type == "xla")
    elif hasattr(subject, "position"):
        require_agreement(pipeline_facts(subject, subject.position(0), len(subject)), xla=bool(find_spec("torch_xla")))
    else:
        raise ConfigError(f"found a {type(subject).__name__}, expected a Pipeline or an XlaLoader.")


def _facts(source: BatchSource | DataLoader, feed: TorchFeed | _PipelineFeed) -> Facts:
    if not isinstance(source, DataLoader):
        return pipeline_facts(source, feed.state_dict(), len(feed))
    run = {}
    # A stream has no length, and torch's own samplers have no state.
    with suppress(TypeError):
        run["steps"] = brief(len(feed))
    with suppress(ConfigError):
        run["position"] = brief(feed.state_dict())
    return {"run": run}
