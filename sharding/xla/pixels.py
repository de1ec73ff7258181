"""Pixels that travel as bytes become floats here, on the device."""

import torch

from oneshape.collators.pixels import normalized
from oneshape.sharding.xla.model import Tensors


def normalize_pixels(batch: Tensors, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
    """The batch that `pixel_dtype: float32` would have given, from one of `uint8`. `packed_forward` does this itself.

    Args:
        batch: Of any family, with any axes in front. One whose pixels are floats comes back as it is.
        dtype: That of the result. The arithmetic is in float32.
    """
    return normalized(
        batch, lambda count, like: torch.arange(count, device=like.device), torch.where, lambda values: values.to(dtype)
    )
