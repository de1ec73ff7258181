"""What preference losses need of a batch of packed pairs: one number for each side of each pair slot."""

import torch
from torch.nn import functional

from oneshape.collators.errors import DataError
from oneshape.collators.inputs import IGNORE
from oneshape.sharding.xla.model import Tensors, loss_targets


def pair_log_probs(logits: torch.Tensor, batch: Tensors, *, average: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities of the chosen and of the rejected answers, float32 `[B, max_pairs]`; 0 in unused slots.

    Args:
        logits: Unshifted, with the shape of the batch's `input_ids` and then the vocabulary.
        batch: Of `preference` or `qwen2vl_dpo`.
        average: Divide by each answer's length, as IPO, SimPO and ORPO do.
    """
    targets = loss_targets(batch)
    if logits.shape[:-1] != targets.shape:
        raise DataError(
            f"the logits have shape {list(logits.shape)}, expected {list(targets.shape)} and the vocabulary."
        )
    losses = functional.cross_entropy(
        logits.float().flatten(0, -2), targets.flatten().long(), ignore_index=IGNORE, reduction="none"
    )
    chosen, rejected = pair_sums(-losses.view(targets.shape), batch)
    if not average:
        return chosen, rejected
    lengths = pair_sums(targets != IGNORE, batch)
    return chosen / lengths[0].clamp(min=1), rejected / lengths[1].clamp(min=1)


def pair_sums(values: torch.Tensor, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Sums a value of each token over each side of each pair. Gives two float32 tensors `[B, max_pairs]`."""
    if "pair_mask" not in batch:
        raise DataError(f"the batch has the keys {sorted(batch)}, expected pair_mask. Use a collator of pairs.")
    segments, mask = batch["segment_ids"], batch["pair_mask"]
    if values.shape != segments.shape:
        raise DataError(f"the values have shape {list(values.shape)}, expected {list(segments.shape)}.")
    in_one_row = segments.ndim == mask.ndim
    numbers = torch.arange(1, mask.shape[-1] * (2 if in_one_row else 1) + 1, device=segments.device)
    sums = torch.where(segments[..., None] == numbers, values.float()[..., None], 0).sum(-2)
    return (sums[..., 0::2], sums[..., 1::2]) if in_one_row else (sums[..., 0, :], sums[..., 1, :])
