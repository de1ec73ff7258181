"""Left-padded rows, so that every prompt ends in the last column and generation can go on from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from oneshape.collators.base import Collator, Example
from oneshape.collators.inputs import IGNORE, require, token_fields, token_ids
from oneshape.collators.options import Positive, TokenId
from oneshape.collators.parts.composite import refuse_unread_media, side_data
from oneshape.collators.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class Llama(Collator):
    """One example of `input_ids` a row, with optional `labels` and `attention_mask`. For `a b c`:

        input_ids        pad  pad    a    b    c
        attention_mask     0    0    1    1    1      `segment_ids` is the same, as integers
        position_ids       0    0    0    1    2
        labels          -100 -100 -100    b    c      causal
        labels          -100    x    y                seq2seq, with the target `x y` and a `target_length` of 3

    Args:
        length: Tokens in a row.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
        target_length: Makes the family seq2seq: `labels` holds a target alone, of at most this many tokens. A causal
            example whose prompt has no loss is divided into that prompt and its last answer.
        target_padding_side: Where a target is padded. To train an encoder-decoder model, choose right.
        truncation_side: Which end of `input_ids` `truncate` removes. A target always loses its right end.
    """

    name: ClassVar[str] = "llama"

    length: Positive
    pad_id: TokenId = 0
    target_length: Positive | None = None
    target_padding_side: Literal["left", "right"] = "left"
    truncation_side: Literal["left", "right"] = "right"

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        tokens = (self.length,)
        return {
            "input_ids": ArraySpec(tokens, np.int32, pad=self.pad_id, sequence_axis=0),
            "attention_mask": ArraySpec(tokens, bool, sequence_axis=0),
            "position_ids": ArraySpec(tokens, np.int32, sequence_axis=0),
            "segment_ids": ArraySpec(tokens, np.int32, sequence_axis=0),
            "labels": ArraySpec(
                (self.target_length or self.length,),
                np.int32,
                pad=IGNORE,
                sequence_axis=None if self.target_length else 0,
            ),
        } | ({"decoder_attention_mask": ArraySpec((self.target_length,), bool)} if self.target_length else {})

    @property
    def budget(self) -> dict[str, int]:
        target = {"target_tokens": self.target_length} if self.target_length else {}
        return {"tokens": self.length, **target, "segments": 1}

    def convert(self, example: Example) -> Example:
        require(example, "input_ids")
        fields = _prompt_and_target(example) if self.target_length else token_fields(example)
        refuse_unread_media(example, fields, self.name)
        return side_data(example) | fields

    def size(self, example: Example) -> dict[str, int]:
        target = {"target_tokens": len(example["labels"])} if self.target_length else {}
        return {"tokens": len(example["input_ids"]), **target, "segments": 1}

    def loss_tokens(self, example: Example) -> int:
        return int(np.count_nonzero(self._labels(example) != IGNORE))

    def truncate(self, example: Example) -> Example | None:
        kept = slice(self.length) if self.truncation_side == "right" else slice(-self.length, None)
        shorter = {**example, "input_ids": example["input_ids"][kept]}
        if "labels" in example:
            shorter["labels"] = example["labels"][slice(self.target_length) if self.target_length else kept]
        lost_its_answer = self.loss_tokens(example) and not self.loss_tokens(shorter)
        return None if lost_its_answer else shorter

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        (example,) = examples
        ids, labels = example["input_ids"], self._labels(example)
        real = slice(self.length - len(ids), None)
        row["input_ids"][real] = ids
        row["attention_mask"][real] = True
        row["position_ids"][real] = np.arange(len(ids))
        row["segment_ids"][real] = 1
        padded_right = self.target_length and self.target_padding_side == "right"
        start = 0 if padded_right else len(row["labels"]) - len(labels)
        row["labels"][start : start + len(labels)] = labels
        if self.target_length:
            row["decoder_attention_mask"][start : start + len(labels)] = True

    def _labels(self, example: Example) -> np.ndarray:
        if self.target_length:
            return example["labels"]
        # The first token would be predicted from padding, and the loss would then depend on the row's length.
        return example.get("labels", example["input_ids"])[1:]


def _prompt_and_target(example: Example) -> dict[str, np.ndarray]:
    """`input_ids` and `labels` of lengths of their own, without padding. With no labels, the target is empty."""
    prompt = token_fields({**example, "labels": None})["input_ids"]
    labels = token_ids([] if example.get("labels") is None else example["labels"], "labels", labels=True)
    trained = np.flatnonzero(labels != IGNORE)
    if not len(trained):
        return {"input_ids": prompt, "labels": labels[:0]}
    if len(labels) == len(example["input_ids"]) and (answer := _last_answer(**token_fields(example))):
        return {"input_ids": prompt[: answer.start], "labels": prompt[answer]}
    return {"input_ids": prompt, "labels": labels[trained[0] : trained[-1] + 1]}


def _last_answer(input_ids: np.ndarray, labels: np.ndarray) -> slice | None:
    """The last run of tokens with a loss, if the labels are the ids themselves behind a prompt of -100."""
    trained = labels != IGNORE
    if trained[0] or not trained.any() or not np.array_equal(labels[trained], input_ids[trained]):
        return None
    stop = np.flatnonzero(trained)[-1] + 1
    return slice(np.flatnonzero(~trained[:stop])[-1] + 1, stop)
