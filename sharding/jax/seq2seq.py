"""The attention masks of a model with an encoder and a decoder."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.sharding.jax.packed import attention_mask, whole_rows
from oneshape.sharding.slots import encoder_and_decoder


def seq2seq_masks(batch: Mapping[str, ArrayLike]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The bool masks of the encoder `[B, 1, L, L]`, the decoder `[B, 1, T, T]` and cross-attention `[B, 1, T, L]`.

    True means "may attend". The decoder's padding sees all of the encoder, so that no row of a softmax is empty.

    Args:
        batch: Of `seq2seq`, in either layout.
    """
    encoder, decoder = map(jnp.asarray, encoder_and_decoder(batch))
    asking = decoder[..., None, :, None]
    cross = (asking == whole_rows(encoder)[..., None, None, :]) | (asking == 0)
    return attention_mask(encoder, causal=False), attention_mask(decoder), cross
