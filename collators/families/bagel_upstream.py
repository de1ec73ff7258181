"""A batch of `bagel` in the layout of BAGEL's own training code."""

from typing import Any

import numpy as np

from oneshape.collators.families.bagel_plan import CAUSAL, FULL, KINDS, NOISE
from oneshape.collators.inputs import IGNORE
from oneshape.core.spec import Batch

_MODES = {CAUSAL: "causal", FULL: "full", NOISE: "noise"}


def as_one_sequence(batch: Batch, downsample: int) -> dict[str, Any]:
    """The real tokens of all rows, end to end. As upstream, a group of keys is there only if the batch uses it."""
    real = batch["segment_ids"] > 0
    kinds, labels = batch["token_kinds"][real], batch["labels"][real]
    splits = _run_lengths(batch["split_ids"])
    fields: dict[str, Any] = {
        "sequence_length": len(kinds),
        "sample_lens": _run_lengths(batch["segment_ids"]).tolist(),
        "split_lens": splits.tolist(),
        "attn_modes": [_MODES[mode] for mode in batch["attention_modes"][real][np.cumsum(splits) - 1]],
        "packed_text_ids": batch["input_ids"][real][kinds == KINDS["text"]],
        "packed_text_indexes": np.flatnonzero(kinds == KINDS["text"]),
        "packed_position_ids": batch["position_ids"][real],
    }
    if (vit := kinds == KINDS["vit_image"]).any():
        patches = batch["vit_segment_ids"] > 0
        fields["packed_vit_tokens"] = batch["vit_patches"][patches]
        fields["packed_vit_position_ids"] = batch["vit_position_ids"][patches]
        fields["packed_vit_token_indexes"] = np.flatnonzero(vit)
        fields["vit_token_seqlens"] = _run_lengths(batch["vit_segment_ids"])
    if (vae := kinds == KINDS["vae_image"]).any():
        shapes = batch["vae_latent_shapes"][batch["vae_image_mask"]]
        height, width = shapes.max(axis=0) * downsample
        fields["padded_images"] = batch["vae_images"][batch["vae_image_mask"]][..., :height, :width]
        fields["patchified_vae_latent_shapes"] = list(map(tuple, shapes.tolist()))
        fields["packed_latent_position_ids"] = batch["latent_position_ids"][real][vae]
        fields["packed_vae_token_indexes"] = np.flatnonzero(vae)
        fields["packed_timesteps"] = batch["timesteps"][real][vae]
        fields["mse_loss_indexes"] = np.flatnonzero(batch["mse_mask"][real])
    if (trained := labels != IGNORE).any():
        fields["packed_label_ids"] = labels[trained]
        fields["ce_loss_indexes"] = np.flatnonzero(trained)
        fields["ce_loss_weights"] = batch["ce_weights"][real][trained]
    return fields


def _run_lengths(ids: np.ndarray) -> np.ndarray:
    """The length of each run in rows that number theirs from 1, and pad with 0."""
    return np.concatenate([np.bincount(row)[1:] for row in ids])
