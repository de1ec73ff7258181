"""Feeds a device from a user's own torch DataLoader: one shape, a consumed count, and the epoch."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data

from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import NonNegative, convert
from oneshape.sharding.loaders.replicas import IS_PART
from oneshape.sharding.loaders.sampler import DistributedSampler
from oneshape.sharding.loaders.xla_placement import Spmd, Tensors, rows_each, to_device


class TorchFeed:
    """The part of `XlaLoader` that serves a DataLoader. One loop is one epoch, or the rest of one."""

    _is_exiting = staticmethod(sys.is_finalizing)
    """Python may close an unfinished loop after it has cleared this module's names."""

    def __init__(
        self,
        loader: data.DataLoader,
        device: torch.device,
        spmd: Spmd | None,
        prefetch: int,
        shares: int,
        compare: Callable[[Any, str | None], None],
    ) -> None:
        self._loader, self._device, self._spmd, self._prefetch = loader, device, spmd, prefetch
        self._sampler, self._batch_size = _sampling(loader)
        self._is_part = not spmd and max(shares, getattr(self._sampler, "num_replicas", 1)) > 1
        self._compare, self._compared = compare, False
        self._first_batch: str | None = None
        self._signature: dict[str, str] | None = None
        self._sharding: dict[str, Any] | None = {} if spmd else None
        self._reading: Generator[Any, None, None] | None = None
        self._consumed = 0
        self._epoch = 0
        if spmd:
            self._host_shards = _host_shards(spmd)
            if loader.batch_sampler is not None and self._batch_size:
                rows_each(self._batch_size, self._host_shards, "shards on this host")

    def __iter__(self) -> Iterator[Any]:
        reading = None
        try:
            while True:
                # Looked up at each step, so that a state loaded in the middle of a loop takes effect at once.
                if self._reading is None:
                    self._reading = self._batches()
                reading = self._reading
                batch = next(reading, None)
                if not self._compared:
                    self._compare(self, self._first_batch)
                    self._compared = True
                if batch is None:
                    break
                self._consumed += 1
                yield batch
            self.set_epoch(self.epoch + 1)
        finally:
            if reading is self._reading:
                self.close()

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def epoch(self) -> int:
        return int(getattr(self._sampler, "epoch", self._epoch))

    def set_epoch(self, epoch: int) -> None:
        self.close()
        self._epoch = convert(NonNegative, epoch, "epoch")
        for part in (self._loader.batch_sampler, self._sampler, self._loader.dataset):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(self._epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._resumable_sampler().state_dict(self._consumed * (self._batch_size or 1))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._resumable_sampler().load_state_dict(state)
        self.set_epoch(self.epoch)
        self._compared = False

    def close(self) -> None:
        reading, self._reading = self._reading, None
        if reading is not None:
            reading.close()
            if not self._is_exiting() and self._is_resumable():
                # The sampler has run ahead by all that was prefetched.
                self._sampler.load_state_dict(self.state_dict())
        self._consumed = 0

    def _is_resumable(self) -> bool:
        return isinstance(self._sampler, DistributedSampler) and self._loader.in_order

    def _resumable_sampler(self) -> DistributedSampler:
        if not self._is_resumable():
            found = f"a {type(self._sampler).__name__}" if self._loader.in_order else "in_order=False"
            raise ConfigError(
                f"a DataLoader with {found} has no exact state. "
                "Give it sampler=oneshape.sharding.xla.DistributedSampler(dataset), and leave in_order on."
            )
        return self._sampler

    def _batches(self) -> Generator[Any, None, None]:
        # Only tensors pass through torch_xla. Each batch waits here to give them back their places, beside any strings.
        waiting: deque[Any] = deque()

        def flattened(batches: Iterator[Any]) -> Generator[Tensors, None, None]:
            for number, batch in enumerate(batches):
                tensors: Tensors = {}
                if self._is_part and isinstance(batch, Mapping) and "row_mask" in batch:
                    batch = {**batch, IS_PART: torch.ones(len(batch["row_mask"]), dtype=torch.bool)}
                waiting.append(_map_tensors(tensors.setdefault, batch))
                self._check(tensors, number)
                # A sampler's rank says more than the data, in which two replicas may be equal by chance.
                if not number and not self._compared:
                    rank = getattr(self._sampler, "rank", None)
                    self._first_batch = f"the first batch {_digest(tensors)}" if rank is None else f"rank {rank}"
                yield tensors

        # iter() draws from torch's global generator, so it is called here and not in a thread that races the model.
        sent = to_device(flattened(iter(self._loader)), self._device, self._sharding, self._prefetch)
        with closing(sent):
            for tensors in sent:
                yield _map_tensors(tensors.get, waiting.popleft())

    def _check(self, tensors: Tensors, number: int) -> None:
        """Holds every batch to the keys, shapes and dtypes of the first."""
        place = f"batch {number} of this pass"
        found = {key: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for key, t in tensors.items()}
        if self._signature is None:
            if not tensors:
                raise DataError(f"{place} holds no tensor. Make the collate_fn return tensors, in dicts or lists.")
            self._plan_sharding(tensors)
            self._signature = found
        for key in self._signature | found:
            if found.get(key) != self._signature.get(key):
                raise DataError(
                    f"{place}: {key!r} is {found.get(key, 'missing')}, but was {self._signature.get(key, 'missing')} "
                    "in the first batch, so XLA would compile again. Pad every batch to one shape, the last one too, "
                    "as collator.collate_fn(batch_size) does."
                )

    def _plan_sharding(self, tensors: Tensors) -> None:
        if self._spmd is None or self._sharding is None:
            return
        for key, tensor in tensors.items():
            if tensor.ndim:
                rows_each(len(tensor), self._host_shards, f"shards on this host, in {key!r}")
            self._sharding[key] = self._spmd.sharding(key, tensor.shape)


def require_split(loader: data.DataLoader, num_replicas: int) -> None:
    """Raises where the DataLoader is set to give every replica the whole dataset."""
    sampler, _ = _sampling(loader)
    whole = isinstance(sampler, data.SequentialSampler | data.RandomSampler | data.WeightedRandomSampler)
    if num_replicas > 1 and (whole or getattr(sampler, "num_replicas", None) == 1):
        raise ConfigError(
            f"the DataLoader's {type(sampler).__name__} gives each of the {num_replicas} replicas the whole dataset. "
            "Give it sampler=DistributedSampler(dataset), or pass rank and num_replicas if the dataset is a share."
        )


def _digest(tensors: Tensors) -> str:
    parts = (tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() for tensor in tensors.values())
    return xxhash.xxh64_hexdigest(b"".join(part.tobytes() for part in parts))


def _sampling(loader: data.DataLoader) -> tuple[Any, int | None]:
    """The DataLoader's sampler, and how many of its indices make a batch where that is known."""
    for sampler in (loader.batch_sampler, loader.sampler):
        if type(sampler) is data.BatchSampler:
            return sampler.sampler, sampler.batch_size
        if sampler is not None:
            break
    return sampler, None


def _host_shards(spmd: Spmd) -> int:
    import torch_xla.runtime as xr

    if spmd.token_shards > 1 or (xr.process_count() > 1 and not spmd.minibatch):
        raise ConfigError(
            "under SPMD a DataLoader gives per-host minibatches, which torch_xla takes only if the rows are split over "
            "every axis of the mesh. Name them all in partition_spec[0], or use a Pipeline."
        )
    return spmd.row_shards // xr.process_count()


def _map_tensors(change: Callable[[str, torch.Tensor], Any], value: Any, key: str = "") -> Any:
    """`value` with `change(key, tensor)` in place of each tensor or numeric array. Keys are paths: `image.mask`."""

    def inner(name: object, item: Any) -> Any:
        return _map_tensors(change, item, f"{key}.{name}" if key else str(name))

    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        # torch_xla leaves a subclass of Tensor, such as torchvision's Image, on the host.
        return change(key or "the batch", value.as_subclass(torch.Tensor))
    if isinstance(value, Mapping):
        return {name: inner(name, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [inner(index, item) for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: inner(name, getattr(value, name)) for name in names})
    return value
