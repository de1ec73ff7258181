"""Pixels that travel as bytes become floats here, on the device."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from oneshape.collators.pixels import normalized


def normalize_pixels(batch: Mapping[str, ArrayLike], dtype: DTypeLike = jnp.float32) -> dict[str, Any]:
    """The batch that `pixel_dtype: float32` would have given, from one of `uint8`. Call it inside the jitted step.

    Args:
        batch: Of any family, with any axes in front. One whose pixels are floats comes back as it is.
        dtype: That of the result. The arithmetic is in float32.
    """
    return normalized(batch, lambda count, _: jnp.arange(count), jnp.where, lambda values: values.astype(dtype))
