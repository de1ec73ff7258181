"""VITA and Long-VITA: examples say by index which tokens their images and audio replace."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, as_array, exactly, require, token_ids, unbatched
from oneshape.collators.needs import Limit, LimitOrZero, Needs, prepared
from oneshape.collators.parts import Composite, Part, Placeholders, Slots, Tokens
from oneshape.collators.parts.composite import host_arrays, like
from oneshape.collators.parts.media import Unused, is_empty
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.pixel_format import PixelOptions
from oneshape.collators.parts.tokens import documents, token_spans
from oneshape.collators.pixels import Normalization
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import NonNegative, Positive
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class _Clips(Slots):
    """Clips of `[frames, values]`. Each stands for its frames and `extra` more tokens."""

    exact_needs = True

    key: str = "audios"
    mask: str = "audio_mask"
    unit: str = "audios"
    ragged: bool = True
    extra: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return super().row_spec | {"audio_lengths": ArraySpec((self.count,), np.int32)}

    @property
    def stride(self) -> int:
        return self.shape[0] + self.extra

    def convert(self, example: Example) -> Fields:
        fields = super().convert(example)
        if any(clip.shape[1] != self.shape[1] or not len(clip) for clip in fields[self.key]):
            shapes = [list(clip.shape) for clip in fields[self.key]]
            raise DataError(f"found audios of shapes {shapes}, expected frames of audio_feature_size {self.shape[1]}.")
        return fields

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        lengths = [len(clip) for example in examples for clip in example[self.key]]
        row["audio_lengths"][: len(lengths)] = lengths

    def features(self, example: Example) -> list[int]:
        return [len(clip) + self.extra for clip in example[self.key]]


@dataclass(frozen=True, kw_only=True)
class _Scattered(Placeholders):
    """Placeholders that the example's own index numbers. Adds their positions in the row, padded with `length`."""

    media: Slots

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        positions = ArraySpec((self.media.count, self.media.stride or 0), np.int32, pad=self.length)
        return super().row_spec | {self._positions: positions}

    def find(self, example: Example) -> np.ndarray:
        places = np.flatnonzero(example[self.key] >= 0)
        return places[np.argsort(example[self.key][places])]

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        places = np.flatnonzero(row[self.key] >= 0)
        row[self._positions].flat[row[self.key][places]] = places

    @property
    def _positions(self) -> str:
        return self.key.replace("_index", "_positions")


@dataclass(frozen=True, kw_only=True)
class _Text(Tokens):
    """VITA's `loss_mask` may hold weights, and is shifted with the labels. So it is a field, and no mask of theirs."""

    exact_needs = True

    def convert(self, example: Example) -> Fields:
        def swapped(fields: Mapping[str, Any]) -> Fields:
            names = {"loss_mask": "loss_mask values", "loss_mask values": "loss_mask"}
            return {names.get(key, key): value for key, value in fields.items()}

        return swapped(Tokens.convert(replace(self, fields=swapped(self.fields)), swapped(example)))


@dataclass(frozen=True, kw_only=True)
class _Boundaries(Part):
    """`actual_seq_len`, in which padding joins the last document, and a `loss_mask` that agrees with the labels."""

    length: int
    count: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        ends = ArraySpec((self.count,), np.int32, pad=self.length)
        return {"actual_seq_len": ends, "num_documents": ArraySpec((), np.int32)}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        ends = [span.start + part.stop for example, span in token_spans(examples) for part in documents(example)]
        row["actual_seq_len"][: len(ends) - 1] = ends[:-1]
        row["num_documents"][...] = len(ends)
        row["loss_mask"][row["labels"] == IGNORE] = 0


@dataclass(frozen=True, kw_only=True)
class Vita(PixelOptions, Composite):
    """One document, or a row that is already packed, with `images`, `image_indices`, `audios` and `audio_indices`.

    It has `input_ids` or `tokens`, `images` with `image_indices [2, k, T]`, and a list of `audios [F, D]` with a list
    of `audio_indices [2, 1, F + 4]`. It may have `actual_seq_len`, `position_ids`, `loss_mask`, and an `attention_mask`
    that is `[L]`, or `[1, L, L]` with true where attention is blocked.

    The positions and ends below are padded with `L`, so a scatter must drop indices that are out of range.

    From files, an image becomes a thumbnail and the grid of tiles closest to its shape, a video frame one padded tile,
    and audio SenseVoice's stacked filterbank without dither. The tokenizer must have the special tokens of Long-VITA,
    such as `<IMG_CONTEXT>`, or of VITA-Audio. Speech in an answer is not supported.

    Args:
        max_images: Tiles and frames in a row. None is as many as its tokens can stand for; 0 leaves images out.
        max_patch_grid: The most tiles into which an image file is cut, beside its thumbnail.
        audio_extra_tokens: How many more tokens than frames a clip has; SenseVoice adds 4.
        image_size: The side of a tile, `S`.
        image_seq_length: Its tokens, `T`.
        max_audios: The clips in a row, `M`.
        max_audio_frames: The frames of a clip, `F`.
        audio_feature_size: The values of a frame, `D`.
        shifted_labels: Whether the examples' labels are already shifted. They are then kept as they are.

    Arrays:
        images [B, N, 3, S, S]: With `image_mask`, `image_index` and `image_positions [B, N, T]`.
        audios [B, M, F, D]: With `audio_mask`, `audio_lengths`, `audio_index` and `audio_positions [B, M, F + 4]`.
        actual_seq_len [B, max_segments]: The ends of the documents, of which the last has the padding. With
            `num_documents [B]` and `loss_mask`.
    """

    name = "vita"
    _usual_normalization = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    exact_needs = True

    max_segments: Limit = 64
    max_images: LimitOrZero | None = None
    image_size: Positive = 448
    image_seq_length: Positive = 256
    max_patch_grid: Limit = 12
    max_audios: LimitOrZero = 0
    max_audio_frames: Limit = 500
    audio_feature_size: Positive = 560
    audio_extra_tokens: NonNegative = 4
    shifted_labels: bool = False

    @property
    def tokens(self) -> Tokens:
        fields = {index.key: ArraySpec((), np.int32, pad=-1) for index in self._indices if index.media.count}
        fields["loss_mask"] = ArraySpec((), np.float32)
        text = _Text(**vars(super().tokens))
        return replace(text, shifted_labels=self.shifted_labels, fields=fields)

    @property
    def parts(self) -> Sequence[Part]:
        parts: list[Part] = []
        for index in self._indices:
            media = index.media
            parts += [media, index] if media.count else [Unused(option=f"max_{media.unit}", key=media.key)]
        return [*parts, _Boundaries(length=self.length, count=self.max_segments)]

    @property
    def needs(self) -> Needs:
        names = ("image_size", "image_seq_length", "max_patch_grid", "audio_extra_tokens", "shifted_labels")
        needs = super().needs.with_media(max_audio_frames=self.max_audio_frames)
        return prepared(needs, "oneshape.encoders.families.vita:VitaEncoder", **{n: getattr(self, n) for n in names})

    def convert(self, example: Example) -> Example:
        if isinstance(example, Mapping) and example.get("input_ids") is None:
            example = {**example, "input_ids": example.get("tokens")}
        ids = token_ids(unbatched(require(example, "input_ids"), "input_ids", 1), "input_ids")
        fields = {"loss_mask": np.ones(len(ids)), "segment_ids": _segment_ids(example, len(ids))}
        fields |= {index.key: _gather_index(example, index.key, len(ids)) for index in self._indices}
        converted = super().convert(fields | {key: value for key, value in example.items() if value is not None})
        ids, labels = converted["input_ids"], np.where(converted["loss_mask"] == 0, IGNORE, converted["labels"])
        trained = labels != IGNORE
        if self.shifted_labels and (labels == ids)[trained].all() and (labels[:-1] != ids[1:])[trained[:-1]].any():
            raise DataError("found labels that are their own tokens, expected the next ones. Unset shifted_labels.")
        return {**converted, "labels": labels}

    def to_upstream(self, batch: Mapping[str, Any]) -> Fields:
        """The real rows, still packed, with flat media and indices whose first plane is the row."""
        arrays = host_arrays(batch)
        rows = {key: array[arrays["row_mask"]] for key, array in arrays.items()}
        fields: Fields = {key: rows[key] for key in ("input_ids", "labels", "position_ids", "loss_mask")}
        fields |= {"tokens": rows["input_ids"], "attention_mask": rows["segment_ids"] > 0}
        ends = rows["actual_seq_len"] + self.length * np.arange(len(rows["row_mask"]))[:, None]
        fields["actual_seq_len"] = ends[np.arange(self.max_segments) < rows["num_documents"][:, None]]
        if self.max_images != 0 and (real := rows["image_mask"]).any():
            fields["images"] = rows["images"][real]
            fields["image_indices"] = _planes(np.nonzero(real)[0][:, None], rows["image_positions"][real])
        if self.max_audios and (real := rows["audio_mask"]).any():
            slots = [(row, slot, rows["audio_lengths"][row, slot]) for row, slot in np.argwhere(real)]
            fields["audios"] = [rows["audios"][row, slot, :frames] for row, slot, frames in slots]
            fields["audio_indices"] = [
                _planes(row, rows["audio_positions"][row, slot, None, : frames + self.audio_extra_tokens])
                for row, slot, frames in slots
            ]
        return like(batch, fields)

    @property
    def _indices(self) -> tuple[_Scattered, _Scattered]:
        images = Slots(
            key="images",
            mask="image_mask",
            unit="images",
            count=max(1, self.length // self.image_seq_length) if self.max_images is None else self.max_images,
            shape=(3, self.image_size, self.image_size),
            dtype=self.pixel_dtype,
            normalization=self.normalization,
            features_per_item=self.image_seq_length,
        )
        shape = (self.max_audio_frames, self.audio_feature_size)
        audios = _Clips(count=self.max_audios, shape=shape, extra=self.audio_extra_tokens)
        return (
            _Scattered(key="image_index", media=images, token_id=None, length=self.length),
            _Scattered(key="audio_index", media=audios, token_id=None, length=self.length),
        )


def _planes(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.stack(np.broadcast_arrays(rows, positions))


def _gather_index(example: Example, key: str, count: int) -> np.ndarray:
    """For each token, which of the example's features replaces it, or -1; read from `[2, k, T]` or a list of such."""
    name = key.replace("_index", "_indices")
    index = np.full(count, -1, np.int32)
    if is_empty(example.get(name)):
        return index
    value = example[name]
    listed = isinstance(value, list | tuple) and as_array(value[0], name).ndim == 3
    arrays = [as_array(item, name) for item in (value if listed else [value])]
    if any(array.ndim != 3 or len(array) != 2 for array in arrays):
        raise DataError(f"{name!r} has shape {list(arrays[0].shape)}, expected [2, items, tokens] or a list of such.")
    places = exactly(np.concatenate([array[1].ravel() for array in arrays]), np.int32, name)
    if ((places < 0) | (places >= count)).any() or len(np.unique(places)) < len(places):
        raise DataError(f"{name!r} must name different tokens from 0 to {count - 1}. Was the text cut or moved?")
    index[places] = np.arange(len(places))
    return index


def _segment_ids(example: Example, count: int) -> np.ndarray:
    """Each token's document, from `actual_seq_len` and from an `attention_mask` of either form; 0 for padding."""
    starts, numbers = np.zeros(count, bool), np.ones(count, np.int32)
    if example.get("attention_mask") is not None:
        mask = unbatched(example["attention_mask"], "attention_mask", 1)
        if mask.shape == (1, count, count):
            numbers = _documents_of_blocked(mask[0] != 0)
        elif mask.shape == (count,):
            numbers = mask.astype(np.int32)
        else:
            raise DataError(
                f"'attention_mask' has shape {list(mask.shape)}, expected [{count}] or [1, {count}, {count}]."
            )
    if not is_empty(example.get("actual_seq_len")):
        ends = token_ids(example["actual_seq_len"], "actual_seq_len").tolist()
        if ends[-1] != count or any(a >= b for a, b in itertools.pairwise([0, *ends])):
            raise DataError(f"'actual_seq_len' is {ends}, expected rising document ends of which the last is {count}.")
        starts[ends[:-1]] = True
    starts[1:] |= numbers[1:] != numbers[:-1]
    return (1 + np.cumsum(starts)) * (numbers != 0)


def _documents_of_blocked(blocked: np.ndarray) -> np.ndarray:
    numbers = np.cumsum(np.append(True, np.diagonal(blocked, -1)))
    if not np.array_equal(~blocked, np.tril(numbers[:, None] == numbers)):
        raise DataError("'attention_mask' of [1, L, L] must be causal within each document, with true for blocked.")
    return numbers
