"""What the helpers for a value of each example have in common in both frameworks."""

from collections.abc import Mapping
from typing import Any, Literal

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import DataError
from oneshape.core.options import Positive, convert

Pooling = Literal["first", "last", "mean"]


def segments_and_slots(batch: Mapping[str, Any], slots: int | None, encoder: bool = False) -> tuple[Any, int]:
    """The array that numbers a batch's examples along its logits, or along its encoder, and the most that a row has."""
    layout = layout_of(batch)
    key = layout.encoder[2] if encoder and layout.encoder else layout.segments
    key = layout.decoder_mask if layout.decoder_mask and not encoder else key
    if key not in batch:
        raise DataError(f"batch: found the keys {sorted(batch)}, expected {key}. Pass the whole batch.")
    segments, mask = batch[key], batch.get("pair_mask", batch.get("example_mask"))
    if slots is not None:
        return segments, convert(Positive, slots, "slots")
    if mask is None:
        raise DataError(
            "batch: found no example_mask, so the most examples in a row are not known. Set the collator's "
            "max_segments, and either give it example_fields or pass that number as slots."
        )
    return segments, mask.shape[-1] * (2 if "pair_mask" in batch and segments.ndim == mask.ndim else 1)


def require_shape(name: str, found: Any, expected: Any, more: str = "") -> None:
    """Raises unless these are values for each token."""
    if tuple(found) != tuple(expected):
        raise DataError(f"{name}: found the shape {list(found)}{more}, expected {list(expected)}, as the tokens have.")


def encoder_and_decoder(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """The segment ids of both sides of a batch of `seq2seq`."""
    layout = layout_of(batch)
    if not layout.encoder:
        raise DataError(
            f"batch: found the keys {sorted(batch)}, expected those of the collator seq2seq. Pass them all."
        )
    return batch[layout.encoder[2]], batch[layout.segments]
