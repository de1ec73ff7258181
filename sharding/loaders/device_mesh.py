"""Which part of a batch a rank of torch's `DeviceMesh` holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError
from oneshape.core.spec import ArraySpec, Batch
from oneshape.sharding.loaders.xla_placement import Axes, Tensors, mesh_axes


class OnDeviceMesh:
    """A rank's place, by its coordinates and not by its number, since a mesh may have its ranks in any order.

    Attributes:
        rank: Which of the `row_shards` blocks of rows it holds.
        piece: Which of the `token_shards` pieces of each of them.
    """

    def __init__(self, mesh: DeviceMesh, partition_spec: Sequence[Axes] | None) -> None:
        if (place := mesh.get_coordinate()) is None:
            raise ConfigError(
                f"mesh: it does not have rank {torch.distributed.get_rank()}. Leave the loader to its own."
            )
        # A DTensor is split along the mesh's axes in their own order.
        self.mesh, self._axes = (
            mesh,
            [sorted(each) for each in mesh_axes(mesh.mesh_dim_names, mesh.shape, partition_spec)],
        )
        self.row_shards, self.token_shards = (math.prod(mesh.shape[axis] for axis in axes) for axes in self._axes)
        self.rank, self.piece = (
            int(np.ravel_multi_index([0, *(place[axis] for axis in axes)], [1, *(mesh.shape[axis] for axis in axes)]))
            for axes in self._axes
        )

    def __str__(self) -> str:
        return f"{self.mesh.mesh.tolist()} by {self._axes}"

    def check(self, spec: Mapping[str, ArraySpec]) -> None:
        """Raises if the rows cannot be cut into the mesh's pieces."""
        if self.token_shards > 1 and (layout := layout_of(spec)).targets in spec and not layout.shifted:
            raise ConfigError(
                "partition_spec: it splits the tokens of a row, and a label would be parted from the logits that "
                "predict it. Give the collator layout: maxtext, whose targets are shifted already."
            )
        for key, array in spec.items():
            if array.sequence_axis is not None and (length := array.shape[array.sequence_axis]) % self.token_shards:
                raise ConfigError(
                    f"{key!r} has {length} tokens a row, which do not divide among {self.token_shards} shards of the "
                    f"mesh. Make the length a multiple of {self.token_shards}."
                )

    def cut(self, batch: Batch, spec: Mapping[str, ArraySpec]) -> Batch:
        """This rank's piece of its rows."""
        axes = {key: spec[key].sequence_axis for key in batch if self.token_shards > 1}
        pieces = {key: np.split(batch[key], self.token_shards, axis) for key, axis in axes.items() if axis is not None}
        return batch | {key: np.ascontiguousarray(each[self.piece]) for key, each in pieces.items()}

    def as_dtensors(self, batch: Tensors, spec: Mapping[str, ArraySpec]) -> Tensors:
        """The global arrays, from this rank's parts. No other rank takes part."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        def whole(key: str) -> Any:
            of_tokens = spec[key].sequence_axis if key in spec else None
            dims = dict.fromkeys(self._axes[0], 0) | dict.fromkeys(self._axes[1], of_tokens)
            placements = [
                Replicate() if (dim := dims.get(axis)) is None else Shard(dim) for axis in range(self.mesh.ndim)
            ]
            return DTensor.from_local(batch[key], self.mesh, placements, run_check=False)

        return {key: whole(key) for key in batch}
