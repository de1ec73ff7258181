"""The kinds of batch that MaxText's programs take: the collator that each needs, and how its arrays are renamed."""

from collections.abc import Collection
from typing import Any

import numpy as np

from oneshape.adapters.tunix import split_pairs
from oneshape.collators.inputs import IGNORE
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.spec import ArraySpec, Batch
from oneshape.pipeline import Pipeline

Needed = dict[str, tuple[Any, str]]
"""For some options of the collator, the value that MaxText needs, and the setting that says so."""
KEYS = ("inputs", "inputs_position", "inputs_segmentation", "targets", "targets_position", "targets_segmentation")
TEACHER = {"teacher_logits": ("top_k_logits", "float32"), "teacher_ids": ("top_k_indices", "int32")}


class Form:
    """Packed text, for next-token prediction.

    Attributes:
        family: The collator's name.
        read: The arrays of a pipeline that reach MaxText, or that it has no use for.
    """

    family = "causal_lm"
    read: Collection[str] = KEYS

    def __init__(self, settings: Any) -> None:
        self._settings = settings

    @property
    def skips_tiles(self) -> bool:
        """tokamax keeps a tile if its two ranges of ids overlap, so the padding's 0 must continue the others' order."""
        return bool(getattr(self._settings, "use_tokamax_splash", False) and self._settings.packing)

    def needed(self) -> Needed:
        """What follows from MaxText's settings."""
        return {"layout": ("maxtext", "step, which needs `layout: maxtext`,")} | self._lengths()

    def row_spec(self, pipe: Pipeline) -> dict[str, ArraySpec]:
        """The arrays of one converted row."""
        empty = {key: np.zeros(each.shape, each.dtype) for key, each in pipe.select([0]).spec.items()}
        return {key: ArraySpec(array.shape[1:], array.dtype) for key, array in self.converted(empty, pipe).items()}

    def converted(self, batch: Batch, pipe: Pipeline) -> Batch:
        """A pipeline's batch as MaxText takes it."""
        self._require_known(batch["inputs"], batch["targets"])
        arrays = {key: batch[key] for key in KEYS}
        if self.skips_tiles:
            after = batch["inputs_segmentation"].max(-1, keepdims=True) + 1
            arrays |= {key: np.where(batch[key], after - batch[key], 0) for key in KEYS[2::3]}
        return arrays

    def _lengths(self) -> Needed:
        length, most = self._settings.max_target_length, self._settings.max_segments_per_seq
        needed: Needed = {"length": (length, f"max_target_length={length}")}
        return needed | ({"max_segments": (most, f"max_segments_per_seq={most}")} if most and most > 0 else {})

    def _require_known(self, *tokens: np.ndarray) -> None:
        # JAX takes an index past the end of the embedding without an error.
        if (largest := max(each.max() for each in tokens)) >= (size := self._settings.vocab_size):
            raise DataError(
                f"found the token {largest}, expected one below MaxText's vocab_size={size}. Use the model's "
                "tokenizer, or raise vocab_size."
            )


class Taught(Form):
    """Packed text with a teacher's stored logits. Ours stand at the token that they predict, MaxText's before it."""

    read = (*KEYS, *TEACHER)

    def converted(self, batch: Batch, pipe: Pipeline) -> Batch:
        if not batch.keys() >= TEACHER.keys():
            raise ConfigError(
                f"MaxText's offline_data_dir loads no teacher, so the collator needs {' and '.join(TEACHER)} among "
                "its token_fields. Attach them to the source."
            )
        return super().converted(batch, pipe) | {
            name: np.roll(batch[key], -1, 1).astype(dtype) for key, (name, dtype) in TEACHER.items()
        }


class Pairs(Form):
    """One preference pair in a row."""

    family = "padded_pairs"
    read = ("input_ids", "labels", "position_ids", "segment_ids", "pair_mask")
    skips_tiles = False

    def needed(self) -> Needed:
        length, prompt = self._settings.max_target_length, self._settings.dpo.max_prompt_length
        return {
            "max_prompt_length": (prompt, f"dpo.max_prompt_length={prompt}"),
            "max_response_length": (length - prompt, f"max_target_length={length}, less dpo.max_prompt_length,"),
        }

    def converted(self, batch: Batch, pipe: Pipeline) -> Batch:
        self._require_known(batch["input_ids"])
        return split_pairs(batch, self._settings.dpo.max_prompt_length)


class Images(Form):
    """Gemma 3's packed rows. MaxText gives a row's images to its placeholders in order, and masks by segment."""

    family = "gemma3"
    read = (
        *("input_ids", "labels", "position_ids", "segment_ids", "token_type_ids"),
        *("pixel_values", "image_index", "image_mask", "tile_mask", "tile_segment_ids"),
    )

    def __init__(self, settings: Any, placeholder: int, tokens: int) -> None:
        super().__init__(settings)
        self._placeholder, self._tokens = placeholder, tokens

    def needed(self) -> Needed:
        size = self._settings.image_size_for_vit
        return self._lengths() | {
            "image_size": (size, f"image_size_for_vit={size}"),
            "image_seq_length": (self._tokens, f"encoder, which makes {self._tokens} tokens of an image,"),
            "pixel_dtype": ("float32", "encoder, which takes float32,"),
        }

    def converted(self, batch: Batch, pipe: Pipeline) -> Batch:
        is_image, positions, segments = batch["image_index"] >= 0, batch["position_ids"], batch["segment_ids"]
        ids, targets = np.where(is_image, 0, batch["input_ids"]), np.roll(batch["labels"], -1, 1)
        trained = (targets != IGNORE) & (np.roll(positions, -1, 1) > 0)
        arrays = (ids, positions, segments, targets * trained, positions, segments * trained)
        text = super().converted(dict(zip(KEYS, arrays, strict=True)), pipe)
        text["inputs"] = np.where(is_image, self._placeholder, ids)
        return text | {"images": np.moveaxis(batch["pixel_values"], 2, -1)}
