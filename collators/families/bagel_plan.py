"""A BAGEL sample's sequence plan: checking it, the random choices that it leaves open, and upstream's form of it."""

import hashlib
import reprlib
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, as_array
from oneshape.core.errors import DataError, located, suggest
from oneshape.core.spec import Batch

KINDS = {"text": 1, "vit_image": 2, "vae_image": 3}
"""The values of `token_kinds`. Padding is 0."""

CAUSAL, FULL, NOISE = 0, 1, 2
"""The values of `attention_modes`."""

_MODES = {CAUSAL: "causal", FULL: "full", NOISE: "noise"}
_FLAGS = {"loss": False, "enable_cfg": False, "special_token_loss": False, "split_start": True, "split_end": True}

Item = dict[str, Any]


def read_plan(plan: Any) -> list[Item]:
    """A checked copy of a plan, in which every item has every key."""
    if isinstance(plan, str | Mapping) or not hasattr(plan, "__iter__") or not (entries := list(plan)):
        raise DataError(f"'sequence_plan' is {reprlib.repr(plan)}, expected a list of one or more items.")
    items: list[Item] = []
    for index, entry in enumerate(entries):
        with located(f"sequence_plan[{index}]"):
            item = _read_item(entry)
            if item["split_start"] != (not items or items[-1]["split_end"]):
                raise DataError("split_start must be true for the first item and after a split_end, and only there.")
            if index == len(entries) - 1 and not item["split_end"]:
                raise DataError("the last split is left open, expected split_end to be true.")
        items.append(item)
    return items


def has_loss(item: Item) -> bool:
    """Whether anything is learnt from an item."""
    return item["special_token_loss"] or (item["loss"] and item["type"] != "vit_image")


def attention_mode(item: Item) -> int:
    """The mode of the split that this item opens."""
    if item["type"] == "text":
        return CAUSAL
    return NOISE if item["type"] == "vae_image" and item["loss"] and item["frame_delta"] is None else FULL


def require_mask_keys(batch: Mapping[str, Any]) -> None:
    """Raises unless a batch has the arrays from which the attention mask is built."""
    keys = ("segment_ids", "split_ids", "attention_modes")
    if not isinstance(batch, Mapping) or not all(key in batch for key in keys):
        found = f"the keys {sorted(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise DataError(f"batch: found {found}, expected {', '.join(keys)}. Pass a whole bagel batch.")


def is_dropped(seed: int, index: int, probability: float) -> bool:
    """Whether the condition at this index of the plan is left out."""
    return _uniform(f"dropout {seed} {index}") < probability


def timestep(seed: int, index: int) -> float:
    """The standard normal draw of the split that opens at this index of the plan."""
    return NormalDist().inv_cdf(_uniform(f"timestep {seed} {index}"))


def whole_number(value: Any, key: str, *, largest: int = 2**31 - 1) -> int:
    """A Python, NumPy or torch scalar as an int."""
    array = as_array(value, key)
    if array.size != 1 or array.dtype.kind == "f" or not 0 <= array.item() <= largest:
        raise DataError(f"{key!r} is {reprlib.repr(value)}, expected a whole number from 0 to {largest}.")
    return int(array.item())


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


def _uniform(key: str) -> float:
    """Strictly between 0 and 1. A hash, because no version of NumPy or Python can change what it gives."""
    bits = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 12
    return (bits + 0.5) / 2**52


def _read_item(entry: Any) -> Item:
    if not isinstance(entry, Mapping):
        raise DataError(f"found {reprlib.repr(entry)}, expected a mapping with a 'type'.")
    if not isinstance(kind := entry.get("type"), str) or kind not in KINDS:
        raise DataError(f"unknown type {kind!r}. {suggest(kind, KINDS)}")
    item: Item = {"type": kind}
    # Arrow and Parquet give None for a key that only other items have.
    for key, default in _FLAGS.items():
        item[key] = default if entry.get(key) is None else bool(whole_number(entry[key], key, largest=1))
    delta, label = entry.get("frame_delta"), entry.get("special_token_label")
    if item["special_token_loss"] and label is None:
        raise DataError("found special_token_loss with no special_token_label. Add the token that is to follow.")
    item["special_token_label"] = whole_number(label, "special_token_label") if item["special_token_loss"] else None
    item["frame_delta"] = None if delta is None else whole_number(delta, "frame_delta")
    if kind != "vae_image" and not (item["split_start"] and item["split_end"]):
        raise DataError(f"found a {kind} item inside a split, expected only the vae_image frames of a video there.")
    return item
