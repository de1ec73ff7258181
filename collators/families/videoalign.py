"""VideoAlign: two videos for one prompt, compared on several aspects, to train a Qwen2-VL reward model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from oneshape.collators.families.grids import PatchOptions, Qwen2VL, QwenTokenIds
from oneshape.collators.inputs import as_array
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.collators.needs import Limit, Needs, prepared
from oneshape.collators.parts import Composite, Pairs, Part, Values
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.tokens import token_spans
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Rows
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch

_INVALID = 22
_SCORES = ("A_scores", "B_scores")
# VideoAlign's own code keeps its videos under the names of images.
_UPSTREAM_NAMES = {"pixel_values_videos": "pixel_values", "video_grid_thw": "image_grid_thw"}


@dataclass(frozen=True, kw_only=True)
class _Ratings(Values):
    """`chosen_label` and the sides' scores, each with a mask. In a converted example a missing score is NaN."""

    exact_needs = True

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        shape = (self.count, *self.value.shape)
        scores = {"scores": ArraySpec((2, *shape), np.float32), "score_mask": ArraySpec((2, *shape), bool)}
        return super().row_spec | {"label_mask": ArraySpec(shape, bool)} | scores

    def convert(self, example: Example) -> Fields:
        fields = super().convert(example)
        if not np.isin(fields[self.key], (1, -1, 0, _INVALID)).all():
            raise DataError(
                f"{self.key!r} is {fields[self.key].tolist()}, expected 1 (A is better), -1 (B is), 0 (a tie) or 22."
            )
        return fields | {key: self._scores(example.get(key), key) for key in _SCORES}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        row["label_mask"][...] = row[self.key] != _INVALID
        scores = np.array([[example[key] for example in examples] for key in _SCORES])
        row["score_mask"][:, : len(examples)] = ~np.isnan(scores)
        row["scores"][:, : len(examples)] = np.nan_to_num(scores)

    def to_upstream(self, batch: Batch) -> Fields:
        scores = {key: batch["scores"][:, side][batch["pair_mask"]] for side, key in enumerate(_SCORES)}
        return super().to_upstream(batch) | scores

    def _scores(self, scores: Any, key: str) -> np.ndarray:
        if scores is None:
            return np.full(self.value.shape, np.nan, np.float32)
        if isinstance(scores, list | tuple):
            scores = [np.nan if score is None else score for score in scores]
        array = as_array(scores, key).astype(np.float32)
        if array.shape != self.value.shape or np.isinf(array).any():
            raise DataError(
                f"{key!r} is {array.tolist()}, expected a number or None for {self.value.shape[0]} aspects."
            )
        return array


@dataclass(frozen=True, kw_only=True)
class VideoAlign(QwenTokenIds, PatchOptions, Pairs):
    """Sides A and B along an axis of 2, each with its own video, and the pair's ratings.

    An example has what `Qwen2VLProcessor` gives for each side, under keys that end in `_A` and `_B` or in the mappings
    `A_data` and `B_data`; `chosen_label`; and optionally `A_scores` and `B_scores`.

    Those keys are `input_ids_A`, `pixel_values_videos_A` and `video_grid_thw_A`, or VideoAlign's `pixel_values_A` and
    `image_grid_thw_A`. `chosen_label` has a value for each of `E` aspects: 1 if A is better, -1 if B is, 0 for a tie
    and 22 for no rating. A score of None or NaN is missing, while 0 is a real one.

    The batch has `pair_mask`, and the text and video arrays of `qwen2vl` but `labels`, each with the axis of 2.
    Truncation removes as many tokens from both sides, and only after the last reward token.

    Args:
        max_pairs: Pair slots in a row, and videos on each side.
        max_video_patches: Patches on each side of a row. None is as many as its tokens can stand for.
        num_aspects: The aspects that are rated.
        reward_token_ids: The tokens at which rewards are read. Without any, one is read at the last token.

    Arrays:
        chosen_label, label_mask [B, max_pairs, E]: The labels, padded with 22, and true where they are not 22.
        scores, score_mask [B, 2, max_pairs, E]: The scores, and true where there is one.
        reward_positions [B, 2, max_pairs, R]: The places of the `R` reward tokens.
    """

    name = "videoalign"
    side_keys = ("{}_A", "{}_B")
    exact_needs = True

    max_pairs: Limit = 8
    max_video_patches: Limit | None = None
    num_aspects: Positive = 3
    reward_token_ids: tuple[TokenId, ...] = ()

    @cached_property
    def side(self) -> Composite:
        return self.side_like(Qwen2VL, max_patches=0, max_videos=self.max_pairs)

    @property
    def pair_parts(self) -> Sequence[Part]:
        label = ArraySpec((self.num_aspects,), np.int32, pad=_INVALID)
        return [*super().pair_parts, _Ratings(key="chosen_label", count=self.max_pairs, value=label, mask="pair_mask")]

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        rewards = ArraySpec((2, self.max_pairs, len(self.reward_token_ids) or 1), np.int32)
        return super().row_spec | {"reward_positions": rewards}

    @property
    def needs(self) -> Needs:
        encoder = "oneshape.encoders.families.videoalign:VideoAlignEncoder"
        return prepared(super().needs, encoder, reward_token_ids=self.reward_token_ids)

    def convert(self, example: Example) -> Example:
        converted = super().convert(_flattened(example) if isinstance(example, Mapping) else example)
        for side in self.sides(converted):
            self._reward_places(side)
        return converted

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        batch = super().fill_batch(rows, batch)
        for positions, examples in zip(batch["reward_positions"], rows, strict=True):
            for index, sides in enumerate(zip(*map(self.sides, examples), strict=True)):
                for slot, (side, span) in enumerate(token_spans(sides)):
                    positions[index, slot] = span.start + self._reward_places(side)
        return batch

    def truncate(self, example: Example) -> Example | None:
        """Cuts both sides by the same count, if that takes only text after the last reward token."""
        size, heads = self.size(example), []
        if any(size[name] > limit for name, limit in self.budget.items() if name != "tokens"):
            return None
        for side in self.sides(example):
            stop = len(side["input_ids"]) - max(0, size["tokens"] - self.length)
            if stop <= np.concatenate([self._reward_places(side), *self.side.places(side)]).max():
                return None
            heads.append(self.side.select(side, np.arange(len(side["input_ids"])) < stop))
        return self.with_sides(example, heads)

    def _side_spec(self) -> dict[str, ArraySpec]:
        return {key: array for key, array in super()._side_spec().items() if key not in ("labels", LOSS_WEIGHTS)}

    def _upstream_sides(self, batch: Batch) -> Fields:
        both, count = super()._upstream_sides(batch), int(batch["pair_mask"].sum())
        fields = {}
        for index, (keys, side) in enumerate(zip(self.side_keys, self._side_batches(batch), strict=True)):
            for key, value in self.side.to_upstream(side).items():
                # Text comes from both sides at once, since upstream pads it to the longer of the two.
                own = value if key in _UPSTREAM_NAMES else both[key][index * count : (index + 1) * count]
                fields[keys.format(_UPSTREAM_NAMES.get(key, key))] = own
        return fields

    def _reward_places(self, side: Example) -> np.ndarray:
        found = [np.flatnonzero(side["input_ids"] == token) for token in self.reward_token_ids]
        for token, places in zip(self.reward_token_ids, found, strict=True):
            if len(places) != 1:
                raise DataError(f"found the reward token {token} {len(places)} times on a side, expected it once.")
        return np.concatenate(found) if found else np.array([len(side["input_ids"]) - 1])


def _flattened(example: Example) -> Example:
    """The example with its sides' fields under the processor's names and the suffixes `_A` and `_B`."""
    fields = dict(example)
    for side in "AB":
        if isinstance(fields.get(f"{side}_data"), Mapping):
            fields |= {f"{key}_{side}": value for key, value in fields.pop(f"{side}_data").items()}
        for name, upstream in _UPSTREAM_NAMES.items():
            if fields.get(f"{name}_{side}") is None and f"{upstream}_{side}" in fields:
                fields[f"{name}_{side}"] = fields.pop(f"{upstream}_{side}")
    return fields
