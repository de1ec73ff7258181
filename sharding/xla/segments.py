"""One value for each packed example. That of segment `n` stands at `[row, n - 1]`, as in `example_fields`.

An unused slot has 0. A row with more examples than slots has NaN, so that none is left out unseen.
"""

import torch

from oneshape.collators.inputs import IGNORE
from oneshape.core.options import convert
from oneshape.sharding.slots import Pooling, require_shape, segments_and_slots
from oneshape.sharding.xla.model import Tensors, loss_targets, token_losses


def example_sums(values: torch.Tensor, batch: Tensors, *, slots: int | None = None) -> torch.Tensor:
    """Sums a value of each token over each example, as float32 `[B, slots]`.

    Args:
        values: `[B, L]`. With `seq2seq`, these are of the decoder's tokens.
        batch: As the loader gave it.
        slots: The collator's `max_segments`. It is needed only where the batch has no `example_mask`.
    """
    segments, slots = segments_and_slots(batch, slots)
    require_shape("values", values.shape, segments.shape)
    sums = torch.where(_members(segments, slots), values.float()[..., None, :], 0).sum(-1)
    return torch.where((segments > slots).any(-1, keepdim=True), torch.nan, sums)


def example_log_probs(
    logits: torch.Tensor, batch: Tensors, *, average: bool = False, slots: int | None = None
) -> torch.Tensor:
    """The log-probability of each example's loss tokens, as float32 `[B, slots]`. No loss weight enters it.

    Args:
        logits: As for `packed_loss`.
        batch: Of any family that has labels.
        average: Divide by the number of those tokens.
        slots: As for `example_sums`.
    """
    targets = loss_targets(batch)
    sums = example_sums(-token_losses(logits, targets), batch, slots=slots)
    return sums / example_sums(targets != IGNORE, batch, slots=slots).clamp(min=1) if average else sums


def pool_examples(
    states: torch.Tensor, batch: Tensors, by: Pooling, *, slots: int | None = None, encoder: bool = False
) -> torch.Tensor:
    """One vector for each example, `[B, slots, H]`, in the dtype of the states.

    Args:
        states: `[B, L, H]`, such as a model's last hidden state.
        batch: As the loader gave it.
        by: `first` or `last` takes that token of an example, and `mean` averages all of them.
        slots: As for `example_sums`.
        encoder: With `seq2seq`, whether the states are the encoder's and not the decoder's.
    """
    by, (segments, slots) = convert(Pooling, by, "by"), segments_and_slots(batch, slots, encoder)
    require_shape("states", states.shape[:-1], segments.shape, " before the last axis")
    chosen = _members(segments, slots)
    if by != "mean":
        counts = chosen.cumsum(-1)
        chosen = chosen & (counts == (1 if by == "first" else counts[..., -1:]))
    shares = chosen / chosen.sum(-1, keepdim=True).clamp(min=1)
    means = shares @ torch.where(segments[..., None] > 0, states.float(), 0)
    return torch.where((segments > slots).any(-1)[..., None, None], torch.nan, means).to(states.dtype)


def _members(segments: torch.Tensor, slots: int) -> torch.Tensor:
    """`[B, slots, L]`: whether a token is of a slot's example."""
    return segments[..., None, :] == torch.arange(1, slots + 1, device=segments.device)[:, None]
