"""The text of a row: ids, labels, positions, segment ids, and any other value that each token has."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oneshape.collators.inputs import (
    IGNORE,
    TOKEN_MASKS,
    cell_array,
    document_numbers,
    exactly,
    require,
    require_one_document,
    require_own_labels,
    token_fields,
    unbatched,
)
from oneshape.collators.layouts import SHIFTED
from oneshape.collators.needs import Field
from oneshape.collators.parts.part import ColumnPart, Fields
from oneshape.collators.parts.token_kernels import fill_segments
from oneshape.collators.writing import require_room
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Examples, Ragged, Rows, ranges, starts_of
from oneshape.core.spec import ArraySpec, Batch, aligned_empty

_TEXT = ("input_ids", "labels", *TOKEN_MASKS)
PLANES = ("input_ids", "labels", "position_ids", "segment_ids")


@dataclass(frozen=True, kw_only=True)
class Tokens(ColumnPart):
    """Packs `input_ids` and `labels`. For `a b c` and `d e`:

        input_ids       a    b    c    d    e   pad
        labels       -100    b    c -100    e  -100
        position_ids    0    1    2    0    1     0
        segment_ids     1    1    1    2    2     0

    An example's `attention_mask` or `segment_ids` marks padding with 0, and may number several documents 1, 2, ...
    `seq_lengths` may give their lengths instead.

    Args:
        length: Tokens in a row.
        max_segments: The most documents in a row.
        pad_id: The id of unused places.
        positions: Whether to give `position_ids`. Those that an example brings are kept.
        shifted_labels: Whether the examples' labels are already aligned with the logits, and so stay as they are. The
            batch then has the array `shifted_labels`, which tells the losses not to shift them again.
        mark_shifted: Has no effect.
        fields: More fields with a value for each token, and the spec of one such value.
    """

    exact_needs = True

    length: int
    max_segments: int | None = None
    pad_id: int = 0
    positions: bool = True
    shifted_labels: bool = False
    mark_shifted: bool | None = None
    fields: Mapping[str, ArraySpec] = field(default_factory=dict)

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return self._of_tokens | self._marks

    @property
    def _marks(self) -> dict[str, ArraySpec]:
        return {SHIFTED: ArraySpec((), bool, pad=True)} if self.shifted_labels else {}

    @property
    def _of_tokens(self) -> dict[str, ArraySpec]:
        pads = {"input_ids": self.pad_id, "labels": IGNORE, "position_ids": 0, "segment_ids": 0}
        if not self.positions:
            del pads["position_ids"]
        values = {key: ArraySpec((), np.int32, pad=pad) for key, pad in pads.items()} | dict(self.fields)
        return {
            key: ArraySpec((self.length, *value.shape), value.dtype, pad=value.pad, sequence_axis=0)
            for key, value in values.items()
        }

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens": self.length} | ({"segments": self.max_segments} if self.max_segments else {})

    @property
    def columns(self) -> dict[str, Field]:
        return {key: Field(value.dtype, value.shape, per_token=True) for key, value in self.fields.items()}

    def convert(self, example: Example) -> Fields:
        require(example, "input_ids")
        numbering = "attention_mask" if example.get("segment_ids") is None else "segment_ids"
        # A mask that is one of the family's own fields is the family's to apply.
        given = [key for key in _TEXT if example.get(key) is not None and key not in self.fields]
        fields = token_fields({key: unbatched(example[key], key, 1) for key in given}, own_labels=False)
        count = len(fields["input_ids"])
        if self.shifted_labels and (mask := next((key for key in given if key in TOKEN_MASKS), None)):
            raise DataError(f"found {mask!r} beside labels that are shifted. Put -100 into those, and remove it.")
        specs = dict(self.fields)
        if self.positions and example.get("position_ids") is not None:
            specs["position_ids"] = ArraySpec((), np.int32)
        for key, spec in specs.items():
            fields[key] = exactly(cell_array(require(example, key), key, (count, *spec.shape)), spec.dtype, key)
        if example.get(numbering) is not None:
            fields["segment_ids"] = cell_array(example[numbering], numbering, (count,))
        if example.get("seq_lengths") is not None and numbering != "segment_ids":
            real = fields.get("segment_ids", np.ones(count)) != 0
            fields["segment_ids"] = np.zeros(count, np.int32)
            fields["segment_ids"][real] = document_numbers(example["seq_lengths"], "seq_lengths", int(real.sum()))
            if not fields["segment_ids"][real].all():
                raise DataError(f"'seq_lengths' adds up to less than the {real.sum()} tokens. Correct it.")
        if "segment_ids" in fields:
            if not fields["segment_ids"].any():
                raise DataError(f"{numbering!r} is 0 for every token, expected a real token. Remove the record.")
            fields = self.select(fields, fields["segment_ids"] != 0)
        if "position_ids" in fields and len(documents(fields)) == 1 and numbering != "segment_ids":
            require_one_document({"position_ids": fields["position_ids"]}, "", len(fields["input_ids"]))
        if not self.shifted_labels:
            require_own_labels(fields)
        elif "labels" not in fields:
            raise DataError("the example has no 'labels', but the collator takes shifted ones. Add them.")
        return fields

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["input_ids"]), "segments": len(documents(example))}

    def labels(self, example: Example) -> np.ndarray:
        """The example's labels as a row holds them: nothing is predicted from the document before."""
        labels = np.array(example.get("labels", example["input_ids"]))
        if not self.shifted_labels:
            labels[[document.start for document in documents(example)]] = IGNORE
        return labels

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        examples = rows.examples
        planes = write_tokens(rows, self.length, self.max_segments, self.pad_id, label_first=self.shifted_labels)
        arrays = dict(zip(PLANES, planes, strict=True))
        for key, value in self.fields.items():
            arrays[key] = at_tokens(examples.ragged(key), planes[3] > 0, value)
        if not self.positions:
            del arrays["position_ids"]
        elif own := examples.ragged("position_ids"):
            planes[2][planes[3] > 0] = own.over(Ragged(planes[2][planes[3] > 0], examples.lengths("input_ids")))
        return arrays | {key: spec.stacked(len(rows)).empty() for key, spec in self._marks.items()}

    def select(self, example: Example, keep: np.ndarray) -> Fields:
        fields = {key: example[key][keep] for key in self.row_spec if key in example and key != SHIFTED}
        if "segment_ids" in fields:
            numbers = fields["segment_ids"]
            fields["segment_ids"] = np.cumsum(np.append(True, numbers[1:] != numbers[:-1]), dtype=np.int32)
        return fields

    def to_upstream(self, batch: Batch) -> Fields:
        segments = batch["segment_ids"]
        specs = {key: spec for key, spec in self.row_spec.items() if key in batch and key != SHIFTED}
        arrays = {key: unpack(batch[key], segments, spec.pad) for key, spec in specs.items()}
        arrays["attention_mask"] = arrays.pop("segment_ids") > 0
        arrays.pop("position_ids", None)
        return arrays


def write_tokens(
    rows: Rows,
    length: int,
    max_segments: int | None,
    pad_id: int,
    *,
    label_first: bool = False,
    left: bool = False,
    numbering: str | None = "segment_ids",
    labelled: bool = True,
    spare: int = 0,
) -> np.ndarray:
    """The `PLANES` of a batch, as int32 `[4 + spare, rows, length]`. Every family writes its tokens with this.

    Args:
        rows: Converted examples.
        length: Tokens in a row.
        max_segments: The most segments in a row.
        pad_id: The id of unused places.
        label_first: Whether a segment's first token keeps its label.
        left: Whether the padding comes first.
        numbering: The key under which an example may number several documents, each of which is a segment.
        labelled: False to ignore the examples' labels.
        spare: More planes, for the caller to fill. With one allocation, no pages are handed back between batches.
    """
    ids, labels = rows.examples.tokens("input_ids"), rows.examples.ragged("labels") if labelled else None
    if labels and ((labels.lengths != ids.lengths) & (labels.lengths > 0)).any():
        raise DataError("found an example whose labels and ids differ in length, expected a label for each token.")
    lengths, offsets, limit = ids.lengths, rows.offsets, max_segments or length
    if numbering and rows.examples.ragged(numbering):
        lengths, firsts = segments_of(rows.examples, numbering)
        offsets = firsts[offsets]
    out = aligned_empty((4 + spare, len(rows), length), np.int32)
    targets = labels.over(ids).astype(np.int32, copy=False) if labels else ids.values
    if fill_segments(ids.values, targets, lengths, offsets, pad_id, limit, label_first, left, out) >= 0:
        require_room(np.diff(starts_of(lengths)[offsets]), "tokens", length)
        require_room(np.diff(offsets), "segments", limit)
        raise DataError("found fewer tokens than the examples' lengths add up to.")
    return out


def segments_of(examples: Examples, numbering: str = "segment_ids") -> tuple[np.ndarray, np.ndarray]:
    """The lengths of all the examples' documents, and for each example the number of documents before it."""
    numbers, starts = examples.tokens(numbering), starts_of(examples.lengths("input_ids"))
    changes = ranges(starts[:-1], numbers.lengths)[1:][np.diff(numbers.values) != 0]
    bounds = np.union1d(starts, changes)
    return np.diff(bounds), np.searchsorted(bounds, starts)


def at_tokens(column: Ragged | None, real: np.ndarray, value: ArraySpec) -> np.ndarray:
    """A value for each token, at the `real` places of a batch."""
    array = np.full((*real.shape, *value.shape), value.pad, value.dtype)
    if column:
        if len(column.values) != np.count_nonzero(real):
            raise DataError("found a field of tokens and ids that differ in length, expected a value for each token.")
        array[real] = column.values
    return array


def documents(example: Example) -> list[slice]:
    """The token ranges of a converted example's documents. Most examples are one."""
    starts = (np.flatnonzero(np.diff(example["segment_ids"])) + 1).tolist() if "segment_ids" in example else []
    return [slice(a, b) for a, b in itertools.pairwise([0, *starts, len(example["input_ids"])])]


def token_spans(examples: Sequence[Example]) -> Iterator[tuple[Example, slice]]:
    """Each of a row's examples, with the range of the row that its tokens take."""
    start = 0
    for example in examples:
        stop = start + len(example["input_ids"])
        yield example, slice(start, stop)
        start = stop


def unpack(values: np.ndarray, segment_ids: np.ndarray, pad: float = 0) -> np.ndarray:
    """Packed `[B, L, ...]` as `[segments, longest, ...]`: one segment a row, padded on the right."""
    pieces = [
        row[segments == number]
        for row, segments in zip(values, segment_ids, strict=True)
        for number in range(1, segments.max() + 1)
    ]
    return stack_padded(pieces, ArraySpec(values.shape[2:], values.dtype, pad=pad))


def stack_padded(pieces: Sequence[np.ndarray], item: ArraySpec) -> np.ndarray:
    """Stacks runs of items, padding each to the longest."""
    stacked = item.stacked(max(map(len, pieces), default=0)).stacked(len(pieces)).empty()
    for row, piece in zip(stacked, pieces, strict=True):
        row[: len(piece)] = piece
    return stacked
