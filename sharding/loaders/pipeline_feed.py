"""Feeds a torch device from a pipeline."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch

from oneshape.collators.base import to_tensors
from oneshape.collators.layouts import LAYOUTS, layout_of
from oneshape.core.errors import ConfigError
from oneshape.core.spec import Batch
from oneshape.sharding.loaders.device_mesh import OnDeviceMesh
from oneshape.sharding.loaders.progress import BatchSource, Progress
from oneshape.sharding.loaders.replicas import IS_PART, LOSS_SHARE, gradient_replicas
from oneshape.sharding.loaders.xla_placement import Spmd, Tensors, to_device, widen


class PipelineFeed(Progress[Tensors]):
    """The part of `XlaLoader` that serves a pipeline. `shares` is the number of different parts of a batch."""

    def __init__(
        self,
        pipe: BatchSource,
        rows: Sequence[int],
        device: torch.device,
        spmd: Spmd | None,
        mesh: OnDeviceMesh | None,
        dtensor: bool,
        shares: int,
        compare: Callable[[Any, str | None], None],
        **reading: int,
    ) -> None:
        super().__init__(pipe.select(rows), **reading)
        self._rows, self._device, self._spmd, self._spec = rows, device, spmd, pipe.spec
        self._mesh, self._dtensor, self._shares, self._compare = mesh, dtensor, shares, compare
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
        with closing(
            to_device(self._read(source, start, finish), self._device, self._sharding, self._prefetch)
        ) as sent:
            for batch in sent:
                yield self._mesh.as_dtensors(batch, self._spec) if self._mesh and self._dtensor else batch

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
        tensors = to_tensors(self._mesh.cut(batch, self._spec) if self._mesh else batch)
        if loss_key == LOSS_SHARE:
            share = source.loss_tokens(step) / self._shares / len(self._rows)
            tensors[LOSS_SHARE] = torch.full([len(self._rows)], share, dtype=torch.float32)
        elif loss_key:
            tensors[IS_PART] = torch.ones(len(self._rows), dtype=torch.bool)
        return tensors
