"""UniDisc: text and discrete image codes in one sequence, for masked diffusion."""

from dataclasses import dataclass, replace

import numpy as np

from oneshape.collators.inputs import as_array, exactly, require, token_ids
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.collators.needs import Needs, prepared
from oneshape.collators.parts.composite import refuse_unread_media, side_data
from oneshape.collators.parts.fields import Packed
from oneshape.collators.parts.tokens import at_tokens, write_tokens
from oneshape.collators.writing import InColumns
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Rows
from oneshape.core.options import NonNegative, TokenId
from oneshape.core.spec import ArraySpec, Batch

_TEXT, _IMAGE = 0, 1
_PER_TOKEN = ("input_ids", "modality", "sample_ids")


@dataclass(frozen=True, kw_only=True)
class UniDisc(InColumns, Packed):
    """Packs `input_ids` and `modality`, with optional `attention_mask` and `sample_ids`. For `a <i> x y` and `b`:

        input_ids         a  <i>   x   y   b  pad
        modality          0   0    1   1   0   -1
        sample_ids        0   0    0   0   1   -1      `segment_ids` is this plus 1
        position_ids      0   1    2   3   0    0
        attention_mask    1   1    1   1   1    0

    Image codes already include their offset. An `attention_mask` may mark padding anywhere, and `sample_ids` divide an
    example into samples. Attention is bidirectional within a sample: `attention_mask(batch["segment_ids"],
    causal=False)`. Examples are never split, so no row ends inside an image.

    From files, a record becomes BOS, the text with a marker and codes for each image, and EOS.

    Args:
        bos_id: A sample that `truncate` would leave with only this token is removed.
        eos_id: Closes a sample whose image `truncate` has removed.
        image_token_id: The marker before an image, which `truncate` removes with it. By default, whatever is there.
        image_tokenizer: For image files, a `module:function` from an upright RGB Pillow image to its codes, counted
            from 0. It runs once for each image. An edit of its module makes a new store, but if you change the weights
            that it loads, delete the store yourself.
        image_vocab_offset: What is added to those codes. By default it is the tokenizer's size.
    """

    name = "unidisc"
    media_layout = "own"
    exact_needs = True

    bos_id: TokenId | None = None
    eos_id: TokenId | None = None
    image_token_id: TokenId | None = None
    image_tokenizer: str | None = None
    image_vocab_offset: NonNegative | None = None

    @property
    def needs(self) -> Needs:
        names = ("image_token_id", "image_tokenizer", "image_vocab_offset")
        needs, options = replace(super().needs, text_alone=False), {name: getattr(self, name) for name in names}
        return prepared(needs, "oneshape.encoders.families.unidisc:UniDiscEncoder", **options)

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        pads = {"input_ids": self.pad_id, "modality": -1, "sample_ids": -1, "position_ids": 0, "segment_ids": 0}
        arrays = {key: ArraySpec((self.length,), np.int32, pad=pad, sequence_axis=0) for key, pad in pads.items()}
        return arrays | {"attention_mask": ArraySpec((self.length,), bool, sequence_axis=0)} | self._carried.row_spec

    def convert(self, example: Example) -> Example:
        ids = token_ids(require(example, "input_ids"), "input_ids")
        require(example, "modality")
        modality, samples, mask = (
            _per_token(example, key, len(ids), default)
            for key, default in (("modality", _TEXT), ("sample_ids", 0), ("attention_mask", 1))
        )
        if not np.isin(modality, (-1, _TEXT, _IMAGE)).all():
            raise DataError(
                f"'modality' holds {np.unique(modality).tolist()}, expected 0 for text, 1 for image and -1 for padding."
            )
        real = (mask != 0) & (samples >= 0) & (modality >= 0)
        if not real.any():
            raise DataError("'input_ids' holds no token but padding, expected at least one. Remove the record.")
        fields = {"input_ids": ids[real], "modality": modality[real], "sample_ids": _renumbered(samples[real])}
        refuse_unread_media(example, fields, self.name)
        return side_data(example) | fields | self._carried.read(example, real)

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["input_ids"]), "segments": int(example["sample_ids"][-1]) + 1}

    def loss_tokens(self, example: Example) -> int:
        """All of them, since diffusion may mask any."""
        return len(example["input_ids"])

    def truncate(self, example: Example, *, length: int | None = None) -> Example | None:
        """Cuts the tail to fit a row, or `length` tokens. A cut image goes with its marker, and EOS takes its place."""
        ids, modality, samples = (example[key] for key in _PER_TOKEN)
        stop = min(self.length if length is None else length, len(ids))
        if self.max_segments:
            stop = min(stop, int(np.searchsorted(samples, self.max_segments)))
        if stop == len(ids):
            return example
        # A cut sample's first token. The samples before it are whole.
        first = int(np.searchsorted(samples, samples[stop]))
        cut = stop
        if modality[stop] == _IMAGE:
            stop = first + int(np.flatnonzero(modality[first:stop] == _TEXT).max(initial=-1)) + 1
            if stop > first and self.image_token_id in (None, ids[stop - 1]):
                stop -= 1
        if stop == first + 1 and ids[first] == self.bos_id:
            stop = first
        if stop == 0:
            return None
        shorter = {key: example[key][:stop] for key in _PER_TOKEN}
        shorter |= self._carried.select(example, np.arange(len(ids)) < stop)
        if first < stop < cut and self.eos_id not in (None, ids[stop - 1]):
            closing = {"input_ids": self.eos_id, "modality": _TEXT, "sample_ids": samples[first], LOSS_WEIGHTS: 1}
            shorter = {key: np.insert(array, stop, closing.get(key, 0), axis=0) for key, array in shorter.items()}
        return {**example, **shorter}

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        # Under this name, an example's samples are segments for the fields too.
        rows = Rows.of([[{**example, "segment_ids": example["sample_ids"]} for example in row] for row in rows])
        ids, labels, positions, segments = write_tokens(
            rows, self.length, self.max_segments, self.pad_id, label_first=True, labelled=False
        )
        batch = {"input_ids": ids, "labels": labels, "position_ids": positions, "segment_ids": segments}
        batch |= {"sample_ids": segments - 1, "attention_mask": segments > 0}
        batch["modality"] = at_tokens(rows.examples.ragged("modality"), segments > 0, ArraySpec((), np.int32, pad=-1))
        return batch | self._carried.fill_batch(rows, batch)


def _per_token(example: Example, key: str, count: int, default: int) -> np.ndarray:
    if example.get(key) is None:
        return np.full(count, default, np.int32)
    array = as_array(example[key], key)
    if array.shape != (count,):
        raise DataError(f"{key!r} has shape {list(array.shape)}, expected one value for each of the {count} tokens.")
    return exactly(array, np.int32, key)


def _renumbered(samples: np.ndarray) -> np.ndarray:
    """Sample ids that count from 0."""
    opens = np.append(True, samples[1:] != samples[:-1])
    if len(np.unique(samples[opens])) < opens.sum():
        raise DataError(
            f"'sample_ids' runs {samples[opens].tolist()}, expected each sample in one piece. Give each its own id."
        )
    return np.cumsum(opens, dtype=np.int32) - 1
