"""The attention masks of a model with an encoder and a decoder."""

import torch

from oneshape.sharding.slots import encoder_and_decoder
from oneshape.sharding.xla.model import Tensors, attention_mask, mask_as


def seq2seq_masks(
    batch: Tensors, *, dtype: torch.dtype = torch.bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The masks of the encoder `[B, 1, L, L]`, the decoder `[B, 1, T, T]` and cross-attention `[B, 1, T, L]`.

    The decoder's padding sees all of the encoder, so that no softmax is empty.

    Args:
        batch: Of `seq2seq`, in either layout.
        dtype: bool gives true where attention is allowed. A float type gives masks to add to the scores.
    """
    encoder, decoder = encoder_and_decoder(batch)
    asking = decoder[:, None, :, None]
    cross = mask_as((asking == encoder[:, None, None, :]) | (asking == 0), dtype)
    return attention_mask(encoder, causal=False, dtype=dtype), attention_mask(decoder, dtype=dtype), cross
