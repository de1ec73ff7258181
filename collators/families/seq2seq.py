"""Models with an encoder and a decoder, such as T5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.inputs import IGNORE, TOKEN_MASKS, prompt_and_target, real_tokens, require, token_fields
from oneshape.collators.layouts import LAYOUTS, LOSS_WEIGHTS, Layout
from oneshape.collators.needs import Limit, Needs
from oneshape.collators.objectives.objective import Vocabulary
from oneshape.collators.objectives.spans import SpanCorruption, SpanOptions, with_sentinels
from oneshape.collators.parts.composite import refuse_unread_media
from oneshape.collators.parts.documents import Documents
from oneshape.collators.parts.fields import loss_weights
from oneshape.collators.parts.token_kernels import shift_targets_right
from oneshape.collators.parts.tokens import write_tokens
from oneshape.collators.writing import require_room
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example, Examples, Rows, starts_of
from oneshape.core.options import TokenId
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Documents):
    """Packs examples of `input_ids` and `labels`, each of its own length. For `a b` to `x y`, and `c` to `z`:

        transformers            t5x
        input_ids               encoder_input_tokens      a    b    c  pad
        position_ids            encoder_positions         0    1    0    0
        segment_ids             encoder_segment_ids       1    1    2    0
        decoder_input_ids       decoder_input_tokens      0    x    0  pad
        labels                                            x    y    z -100
                                decoder_target_tokens     x    y    z  pad
                                decoder_loss_weights      1    1    1    0
        decoder_position_ids    decoder_positions         0    1    0    0
        decoder_segment_ids     decoder_segment_ids       1    1    2    0

    A record is a prompt and a completion, or a chat whose last answer is the target. `overflow: truncate` cuts the end
    of either side.

    Args:
        span_corruption: Take plain text, and make T5's pre-training examples of it.
        eos_id: The token that closes both sides of such an example.
        target_length: The decoder's tokens in a row. `length` counts the encoder's.
        decoder_start_token_id: The decoder's first input for each target. T5 uses 0, but other models may not.
        layout: `transformers`, or `t5x` for the keys of SeqIO's `EncDecFeatureConverter`.
    """

    name = "seq2seq"
    cuttable = True
    exact_needs = True

    target_length: Limit
    decoder_start_token_id: TokenId = 0
    layout: Literal["transformers", "t5x"] = "transformers"
    span_corruption: SpanOptions | None = None
    eos_id: TokenId | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.span_corruption and not self.span_corruption.sentinels:
            raise ConfigError(
                "seq2seq.span_corruption needs sentinels, and no tokenizer has given <extra_id_0> and those after it. "
                "List yours, as span_corruption: {sentinels: [...]}."
            )
        if self.span_corruption and self.eos_id is None:
            raise ConfigError("seq2seq.span_corruption needs an EOS token. Set eos_id.")
        self._take_objective()

    @classmethod
    def with_vocabulary(cls, options: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        given = options.get("span_corruption")
        return {
            **options,
            **({"span_corruption": with_sentinels(given, vocabulary)} if isinstance(given, Mapping) else {}),
        }

    @cached_property
    def _objective(self) -> SpanCorruption | None:
        return SpanCorruption(self.span_corruption, self.eos_id or 0) if self.span_corruption else None

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        keys, (ids, *counted) = self._keys, self._keys.encoder
        pads = {ids: self.pad_id, keys.ids: self.pad_id, keys.targets: self.pad_id if keys.weights else IGNORE}
        sides = dict.fromkeys((ids, *counted), self.length)
        sides |= dict.fromkeys(
            filter(None, (keys.ids, keys.targets, keys.positions, keys.segments, keys.weights)), self.target_length
        )
        arrays = {key: ArraySpec((n,), np.int32, pad=pads.get(key, 0), sequence_axis=0) for key, n in sides.items()}
        arrays |= self._carried.row_spec
        if self.loss_weights:
            arrays[LOSS_WEIGHTS] = replace(arrays[LOSS_WEIGHTS], shape=(self.target_length,))
        return arrays

    @property
    def budget(self) -> dict[str, int]:
        segments = {"segments": self.max_segments} if self.max_segments else {}
        return {"tokens": self.length, "target_tokens": self.target_length, **segments}

    @property
    def needs(self) -> Needs:
        if self._objective:
            return super().needs
        return replace(super(Documents, self).needs, columnar=True)

    def convert(self, example: Example) -> Example:
        if self._objective:
            return super().convert(example)
        require(example, "labels")
        for key in (*TOKEN_MASKS, "decoder_attention_mask"):
            if example.get(key) is not None and key not in self.token_fields:
                raise DataError(f"found {key!r}, which seq2seq does not read. Put -100 into the labels, and remove it.")
        token_fields({**example, "labels": None})
        fields, real, labelled = prompt_and_target(example, real_tokens(example, "attention_mask"))
        if not len(fields["labels"]):
            raise DataError("found no target, expected at least one label. For prompts alone, use the collator llama.")
        refuse_unread_media(example, fields, self.name)
        return fields | self._carried.read(example, real, labelled)

    def convert_batch(self, examples: Sequence[Any]) -> Examples | None:
        return super().convert_batch(examples) if self._objective else None

    def size(self, example: Example) -> dict[str, int]:
        return super().size(example) | ({} if self._objective else {"target_tokens": len(example["labels"])})

    def measure(self, examples: Examples) -> dict[str, np.ndarray]:
        return super().measure(examples) if self._objective else Collator.measure(self, examples)

    def truncate(self, example: Example) -> Example | None:
        if self._objective:
            return super().truncate(example)
        limits = dict.fromkeys(("input_ids", *self.token_fields), self.length)
        limits |= dict.fromkeys(("labels", *[LOSS_WEIGHTS] * self.loss_weights), self.target_length)
        return {key: value[: limits[key]] if key in limits else value for key, value in example.items()}

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        keys, noised, most = self._keys, self._noised(rows), self.max_segments
        inputs = write_tokens(noised, self.length, most, self.pad_id, numbering=None, labelled=False)
        targets = noised.examples.tokens("labels")
        require_room(np.diff(starts_of(targets.lengths)[rows.offsets]), "target_tokens", self.target_length)
        decoder = Rows(Examples(len(targets.lengths), {"input_ids": targets}), rows.offsets)
        out = write_tokens(decoder, self.target_length, most, self.pad_id, label_first=True, numbering=None, spare=2)
        shift_targets_right(out, self.decoder_start_token_id, self.pad_id)
        batch = dict(zip(keys.encoder, (inputs[0], inputs[2], inputs[3]), strict=True))
        batch |= {keys.ids: out[4], keys.positions: out[2], keys.segments: out[3]}
        batch |= {keys.targets: out[0], keys.weights: out[5]} if keys.weights else {keys.targets: out[1]}
        batch |= self._carried.fill_batch(rows, {"segment_ids": inputs[3]})
        if self.loss_weights:
            batch[LOSS_WEIGHTS] = loss_weights(rows.examples, "labels", out[3] > 0, out[1])
        return batch

    @property
    def _keys(self) -> Layout:
        return LAYOUTS["t5x_seq2seq" if self.layout == "t5x" else "seq2seq"]
