"""A resumable stand-in for torch's DistributedSampler, and the wrapper that keeps its repeats out of training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.utils import data

from oneshape.core.errors import ConfigError, DataError, PositionError
from oneshape.core.options import NonNegative, build, convert
from oneshape.sharding.loaders.replicas import data_rank

# Indices become Python integers this many at a time, so that a large epoch stays one compact tensor.
_CHUNK = 65536


class _Filler(int):
    """An index that is repeated only to even out the ranks. The mark survives the trip to a DataLoader's workers."""


@dataclass(frozen=True, kw_only=True)
class _State:
    epoch: NonNegative
    consumed: NonNegative
    """Real examples of the epoch, over all ranks. Ranks take turns, so these are the head of the epoch's order."""
    examples: NonNegative
    shuffle: bool
    seed: int


class DistributedSampler(data.DistributedSampler[int]):
    """torch's sampler, index for index, with the replicas taken from torch_xla and with a state.

    Five examples on two ranks, unshuffled. `MarkFiller` turns the repeat into None:

        rank 0    0   2   4
        rank 1    1   3  (0)

    Args:
        dataset: Anything with a length.
        num_replicas: By default `world_size()`, or the number of hosts under SPMD. 1 serves a single process.
        rank: By default `global_ordinal()`, or the host's index under SPMD.
        shuffle: Draw each epoch's order from `seed + epoch`.
        seed: The same on all ranks.
        drop_last: Even out the ranks by dropping the epoch's last examples, not by repeating its first.
    """

    _begun: bool

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas, rank = data_rank(num_replicas, rank)
        self._examples = len(dataset)
        if not self._examples:
            raise DataError("the dataset is empty, expected at least one example. Check its files and filters.")
        if drop_last and self._examples < num_replicas:
            raise ConfigError(
                f"drop_last would drop all {self._examples} examples, as there are {num_replicas} replicas. "
                "Turn it off, and wrap the dataset in MarkFiller."
            )
        super().__init__(dataset, num_replicas, rank, bool(shuffle), convert(int, seed, "seed"), drop_last)
        self._start_at(0)

    def __iter__(self) -> Iterator[int]:
        # This runs at the first index, not at iter(): a DataLoader with workers makes an iterator that it never uses.
        if self._begun:
            self._start_at(0)
        self._begun = True
        if self.shuffle:
            order = torch.randperm(self._examples, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        else:
            order = torch.arange(self._examples)
        left = self._examples - self._start
        turns = left // self.num_replicas if self.drop_last else -(-left // self.num_replicas)
        places = self._start + self.rank + self.num_replicas * torch.arange(turns)
        for chunk in places.split(_CHUNK):
            for place, index in zip(chunk.tolist(), order[chunk % self._examples].tolist(), strict=True):
                self._yielded += 1
                yield index if place < self._examples else _Filler(index)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A loaded state stays in force if it is of this epoch."""
        epoch = convert(NonNegative, epoch, "epoch")
        if epoch != self.epoch or self._begun:
            self._start_at(0)
        self.epoch = epoch

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The place in the epoch: a small JSON value that is the same on every rank.

        Args:
            consumed: How many of this rank's indices training has used in the current pass. `XlaLoader` supplies it.
                The default is all that were handed out, which is too many once workers or a prefetch read ahead.
        """
        turns = self._yielded if consumed is None else convert(NonNegative, consumed, "consumed")
        place = min(self._start + turns * self.num_replicas, self._examples)
        state = _State(epoch=self.epoch, consumed=place, examples=self._examples, shuffle=self.shuffle, seed=self.seed)
        return asdict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass the rest of the saved epoch, on any number of replicas. `len()` stays a whole epoch's."""
        try:
            saved = build(_State, state, "state")
        except ConfigError as error:
            raise PositionError(f"this is not what a sampler's state_dict() returned. {error}") from None
        current = self.state_dict()
        changes = [
            f"{key} was {state[key]} and is now {current[key]}"
            for key in ("examples", "shuffle", "seed")
            if state[key] != current[key]
        ]
        if changes:
            raise PositionError(
                f"the state is of another order: {'; '.join(changes)}. Undo that, or start without the state."
            )
        if saved.consumed > saved.examples:
            raise PositionError(f"the state is damaged: it has consumed {saved.consumed} of {saved.examples} examples.")
        self.epoch = saved.epoch
        self._start_at(saved.consumed)

    def _start_at(self, place: int) -> None:
        self._start = place
        self._yielded = 0
        self._begun = False


class MarkFiller(data.Dataset[Any]):
    """A dataset that gives None where `DistributedSampler` repeats an example; a collator makes that a masked row.

    It must be the dataset that the DataLoader holds, outside any other wrapper.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return None if isinstance(index, _Filler) else self.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        # A datasets.Dataset reads a batch many times as fast as its examples one by one.
        real = [index for index in indices if not isinstance(index, _Filler)]
        read_batch = getattr(self.dataset, "__getitems__", None)
        examples = iter(read_batch(real) if read_batch and real else [self.dataset[index] for index in real])
        return [None if isinstance(index, _Filler) else next(examples) for index in indices]
