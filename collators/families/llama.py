"""Left-padded rows, so that every prompt ends in the last column and generation can go on from there."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from oneshape.collators.inputs import IGNORE, prompt_and_target, real_tokens, require, token_fields
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.collators.needs import Limit, Needs
from oneshape.collators.parts.composite import refuse_unread_media, side_data
from oneshape.collators.parts.fields import WithFields, loss_weights
from oneshape.collators.parts.tokens import PLANES, at_tokens, write_tokens
from oneshape.collators.writing import InColumns, require_room
from oneshape.core.examples import Example, Rows
from oneshape.core.options import TokenId
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class Llama(InColumns, WithFields):
    """One example of `input_ids` a row, with optional `labels` and `attention_mask`. For `a b c`:

        input_ids        pad  pad    a    b    c
        attention_mask     0    0    1    1    1      `segment_ids` is the same, as integers
        position_ids       0    0    0    1    2
        labels          -100 -100 -100    b    c      causal
        labels          -100    x    y                seq2seq, with the target `x y` and a `target_length` of 3

    This is for generation with any decoder-only model, and greedy decoding gives the same tokens as for each prompt
    alone. The arrays equal those of `DataCollatorForSeq2Seq` with left padding, except that the first real label is
    -100, since the model would predict it from padding.

    With `target_length`, `input_ids` holds the prompt, `labels` the target and `decoder_attention_mask` its real
    tokens. To train an encoder-decoder model, prefer `seq2seq`, which packs. Here you would need `target_padding_side:
    right`, because the model shifts the labels to make its decoder's inputs, and usually `truncation_side: right`. Left
    padding does not suit an encoder with absolute positions, such as BART's.

    Args:
        length: Tokens in a row.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
        target_length: Makes the family seq2seq: `labels` holds a target alone, of at most this many tokens. A causal
            example whose prompt has no loss is divided into that prompt and its last answer.
        target_padding_side: Where a target is padded. To train an encoder-decoder model, choose right.
        truncation_side: Which end of `input_ids` `truncate` removes. By default a prompt keeps its end, where its
            answer opens, and other text its start. A target always loses its right end.
    """

    name = "llama"
    media_layout = "none"
    exact_needs = True

    length: Limit
    pad_id: TokenId = 0
    target_length: Limit | None = None
    target_padding_side: Literal["left", "right"] = "left"
    truncation_side: Literal["left", "right"] | None = None

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        pads = {"input_ids": self.pad_id, "attention_mask": 0, "position_ids": 0, "segment_ids": 0, "labels": IGNORE}
        arrays = {
            key: ArraySpec((self.length,), bool if key == "attention_mask" else np.int32, pad=pad, sequence_axis=0)
            for key, pad in pads.items()
        } | self._carried.row_spec
        if self.target_length:
            arrays["decoder_attention_mask"] = ArraySpec((), bool)
            for key in arrays.keys() & {"labels", "decoder_attention_mask", LOSS_WEIGHTS}:
                arrays[key] = replace(arrays[key], shape=(self.target_length,), sequence_axis=None)
        return arrays

    @property
    def budget(self) -> dict[str, int]:
        target = {"target_tokens": self.target_length} if self.target_length else {}
        return {"tokens": self.length, **target, "segments": 1}

    @property
    def needs(self) -> Needs:
        return replace(super().needs, columnar=True)

    def convert(self, example: Example) -> Example:
        require(example, "input_ids")
        fields = token_fields({**example, "labels": None} if self.target_length else example)
        real = labelled = real_tokens(example, "attention_mask")
        if self.target_length:
            fields, real, labelled = prompt_and_target(example, real)
        refuse_unread_media(example, fields, self.name)
        fields |= self._carried.read(example, real, labelled)
        # A target's labels are the decoder's input too, so a weight of 0 leaves them as they are.
        return side_data(example) | fields | ({} if self.target_length else self._carried.masked(fields))

    def size(self, example: Example) -> dict[str, int]:
        target = {"target_tokens": len(example["labels"])} if self.target_length else {}
        return {"tokens": len(example["input_ids"]), **target, "segments": 1}

    def loss_tokens(self, example: Example) -> int:
        return int(np.count_nonzero(self._labels(example) != IGNORE))

    def truncate(self, example: Example) -> Example | None:
        is_prompt = self.target_length or not self.loss_tokens(example)
        side = self.truncation_side or ("left" if is_prompt else "right")
        kept = slice(self.length) if side == "right" else slice(-self.length, None)
        shorter = dict(example)
        for key in ("input_ids", "labels", *[LOSS_WEIGHTS] * self.loss_weights, *self.token_fields):
            if key in example:
                of_target = self.target_length and key in ("labels", LOSS_WEIGHTS)
                shorter[key] = example[key][slice(self.target_length) if of_target else kept]
        lost_its_answer = self.loss_tokens(example) and not self.loss_tokens(shorter)
        return None if lost_its_answer else shorter

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        planes = write_tokens(
            rows, self.length, 1, self.pad_id, left=True, numbering=None, labelled=not self.target_length
        )
        batch = dict(zip(PLANES, planes, strict=True)) | {"attention_mask": planes[3] > 0}
        if not self.target_length:
            return batch | self._carried.fill_batch(rows, batch)
        del batch["labels"]
        batch |= self._carried.fill_batch(rows, batch)
        targets, used = rows.examples.tokens("labels"), np.zeros(len(rows), np.int64)
        used[np.diff(rows.offsets) > 0] = targets.lengths
        require_room(used, "target_tokens", self.target_length)
        places = np.arange(self.target_length)
        real = batch["decoder_attention_mask"] = (
            places if self.target_padding_side == "right" else places[::-1]
        ) < used[:, None]
        batch["labels"] = at_tokens(targets, real, ArraySpec((), np.int32, pad=IGNORE))
        if self.loss_weights:
            batch[LOSS_WEIGHTS] = loss_weights(rows.examples, "labels", real, batch["labels"])
        return batch

    def _labels(self, example: Example) -> np.ndarray:
        if self.target_length:
            return example["labels"]
        # The first token would be predicted from padding, and the loss would then depend on the row's length.
        return example.get("labels", example["input_ids"])[1:]
