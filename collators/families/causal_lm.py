"""Decoder-only language models: pre-training, and fine-tuning with a loss mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from oneshape.collators.base import Collator, Example, Rows, require_fit
from oneshape.collators.errors import ConfigError, DataError, located
from oneshape.collators.families import causal_kernels
from oneshape.collators.inputs import IGNORE, token_fields
from oneshape.collators.options import Positive, TokenId
from oneshape.collators.spec import ArraySpec, Batch
from oneshape.collators.token_rows import TokenRows

# For each layout, the plane of the kernels' output that each key is.
_PLANES = {
    "transformers": {"input_ids": 0, "labels": 1, "position_ids": 2, "segment_ids": 3},
    "maxtext": {
        "inputs": 0,
        "inputs_position": 2,
        "inputs_segmentation": 3,
        "targets": 4,
        "targets_position": 1,
        "targets_segmentation": 5,
    },
    "t5x": {
        "decoder_input_tokens": 4,
        "decoder_target_tokens": 1,
        "decoder_loss_weights": 5,
        "decoder_positions": 2,
        "decoder_segment_ids": 3,
    },
}


@dataclass(frozen=True, kw_only=True)
class CausalLM(Collator):
    """Packs examples of `input_ids`, with optional `labels` and `attention_mask`. For `a b c` and `d e`:

        transformers   input_ids                a    b    c    d    e   pad
                       labels                -100    b    c -100    e  -100
                       position_ids             0    1    2    0    1     0
                       segment_ids              1    1    1    2    2     0
        maxtext        targets                  b    c  pad    e  pad   pad
                       targets_segmentation     1    1    0    2    0     0
        t5x            decoder_input_tokens     0    a    b    0    d   pad
                       decoder_target_tokens    a    b    c    d    e   pad
                       decoder_loss_weights     1    1    1    1    1     0

    Args:
        length: Tokens in a row.
        max_segments: The most examples in a row, for attention kernels that have such a limit.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
        layout: Whose keys and label convention to use.
        wrap: Make each row one segment, `bos a b c d e eos`, in which documents attend to each other.
        bos_id: The token that opens a wrapped row.
        eos_id: The token that closes it.
    """

    name: ClassVar[str] = "causal_lm"

    length: Positive
    max_segments: Positive | None = None
    pad_id: TokenId = 0
    layout: Literal["transformers", "maxtext", "t5x"] = "transformers"
    wrap: bool = False
    bos_id: TokenId | None = None
    eos_id: TokenId | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wrap and (self.bos_id is None or self.eos_id is None):
            raise ConfigError("causal_lm.wrap needs a BOS and an EOS token. Set bos_id and eos_id.")
        if self.wrap and self.length < 3:
            raise ConfigError(f"causal_lm.length: found {self.length}, but a wrapped row needs at least 3.")

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        pads = {"labels": IGNORE} | dict.fromkeys(
            ("input_ids", "inputs", "targets", "decoder_input_tokens", "decoder_target_tokens"), self.pad_id
        )
        return {key: ArraySpec((self.length,), np.int32, pad=pads.get(key, 0), sequence_axis=0) for key in self._planes}

    @property
    def budget(self) -> dict[str, int]:
        if self.wrap:
            return {"tokens": self.length - 2}
        return {"tokens": self.length} | ({"segments": self.max_segments} if self.max_segments else {})

    @property
    def predicts_first_token(self) -> bool:
        """Whether something stands before an example's first token for it to be predicted from."""
        return self.wrap or self.layout == "t5x"

    def convert(self, example: Example) -> Example:
        return token_fields(example)

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["input_ids"]), "segments": 1}

    def loss_tokens(self, example: Example) -> int:
        labels = example.get("labels", example["input_ids"])
        return int(np.count_nonzero(labels[0 if self.predicts_first_token else 1 :] != IGNORE))

    def truncate(self, example: Example) -> Example | None:
        head = {key: array[: self.budget["tokens"]] for key, array in example.items()}
        return None if "labels" in head and not self.loss_tokens(head) else head

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        for key, array in self.fill([examples]).items():
            if key in row:
                row[key][...] = array[0]

    def fill(self, rows: Rows) -> Batch:
        flat = TokenRows.of(rows)
        if self.wrap:
            flat = self._wrapped(flat)
        tokens, labels = flat.tokens, flat.tokens if flat.labels is None else flat.labels
        # One allocation serves all the arrays, which keeps the allocator from handing pages back between batches.
        out = np.empty((4 if self.layout == "transformers" else 6, len(flat), self.length), np.int32)
        row_mask = np.empty(len(flat), bool)
        limit, label_first = self.max_segments or self.length, self.layout == "t5x"
        misfit = causal_kernels.fill_segments(
            tokens, labels, flat.lengths, flat.offsets, self.pad_id, limit, label_first, out, row_mask
        )
        if misfit >= 0:
            with located(f"row {misfit} of the batch"):
                require_fit([self.size(example) for example in rows[misfit]], self.budget)
                raise DataError("the examples are empty, or their labels and ids differ in length.")
        if self.layout == "maxtext":
            causal_kernels.shift_labels_left(out, self.pad_id)
            out[1] = out[2]
        elif self.layout == "t5x":
            causal_kernels.shift_inputs_right(out, self.pad_id)
        batch = {key: out[plane] for key, plane in self._planes.items()}
        batch["row_mask"] = row_mask
        return batch

    @property
    def _planes(self) -> dict[str, int]:
        return _PLANES[self.layout]

    def _wrapped(self, rows: TokenRows) -> TokenRows:
        """Each row that holds anything as one example, between BOS and EOS."""
        bounds = np.concatenate([[0], np.cumsum(rows.lengths)])[rows.offsets]
        used = np.diff(bounds)
        real = used > 0
        places = np.stack([bounds[:-1][real], bounds[1:][real]], axis=1).ravel()
        count = int(real.sum())
        tokens = np.insert(rows.tokens, places, np.tile(np.array([self.bos_id, self.eos_id], np.int32), count))
        labels = rows.tokens if rows.labels is None else rows.labels
        labels = np.insert(labels, places, np.tile(np.array([IGNORE, self.eos_id], np.int32), count))
        return TokenRows(tokens, labels, used[real] + 2, np.concatenate([[0], np.cumsum(real)]))
