"""What preference losses need of a batch of packed pairs: one number for each side of each pair slot."""

import torch

from oneshape.core.errors import DataError
from oneshape.sharding.xla.model import Tensors
from oneshape.sharding.xla.segments import example_log_probs, example_sums


def pair_log_probs(logits: torch.Tensor, batch: Tensors, *, average: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities of the chosen and of the rejected answers, float32 `[B, max_pairs]`; 0 in unused slots.

    Args:
        logits: Unshifted, with the shape of the batch's `input_ids` and then the vocabulary.
        batch: Of `preference` or `qwen2vl_dpo`.
        average: Divide by each answer's length, as IPO, SimPO and ORPO do.
    """
    _require_pairs(batch)
    return _sides(example_log_probs(logits, batch, average=average), batch)


def pair_sums(values: torch.Tensor, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Sums a value of each token over each side of each pair. Gives two float32 tensors `[B, max_pairs]`."""
    _require_pairs(batch)
    return _sides(example_sums(values, batch), batch)


def _require_pairs(batch: Tensors) -> None:
    if "pair_mask" not in batch:
        raise DataError(f"the batch has the keys {sorted(batch)}, expected pair_mask. Use a collator of pairs.")


def _sides(values: torch.Tensor, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    if values.ndim == batch["pair_mask"].ndim:
        return values[..., 0::2], values[..., 1::2]
    return values[..., 0, :], values[..., 1, :]
