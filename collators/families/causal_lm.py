"""Decoder-only language models: pre-training, and fine-tuning with a loss mask."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Needs
from oneshape.collators.objectives.fim import FillInTheMiddle, FimOptions, with_markers
from oneshape.collators.objectives.objective import Vocabulary
from oneshape.collators.parts.fields import token_weights
from oneshape.collators.parts.sequences import Sequences
from oneshape.collators.parts.token_kernels import shift_inputs_right, shift_labels_left
from oneshape.collators.parts.tokens import write_tokens
from oneshape.collators.writing import require_room
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Examples, Ragged, Rows, starts_of
from oneshape.core.options import TokenId
from oneshape.core.spec import ArraySpec, Batch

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
class CausalLM(Sequences):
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

    `maxtext` also has `inputs`, `inputs_position`, `targets_position` and `inputs_segmentation`, and `t5x` has
    `decoder_positions` and `decoder_segment_ids`. Only `t5x` trains on a document's first token, which it predicts from
    the id 0.

    Args:
        wrap: Make each row one segment, `bos a b c d e eos`, in which documents attend to each other.
        layout: The names of the arrays, and the convention for the labels.
        bos_id: For `wrap` and `fim`.
        eos_id: Likewise.
        fim: The settings for fill-in-the-middle.
    """

    name = "causal_lm"

    layout: Literal["transformers", "maxtext", "t5x"] = "transformers"
    wrap: bool = False
    bos_id: TokenId | None = None
    eos_id: TokenId | None = None
    fim: FimOptions | None = None

    def __post_init__(self) -> None:
        if self.wrap is True and self.example_fields:
            raise ConfigError("causal_lm: a wrapped row is one segment, with no place for example_fields. Unset one.")
        if self._gathers and (self.wrap or self.fim or self.layout != "transformers"):
            option = "share_prefixes" if self.share_prefixes else "max_answers"
            why = f"layout: {self.layout} has no arrays for that"
            why = "wrap makes a row one sequence" if self.wrap else "fim takes only documents" if self.fim else why
            raise ConfigError(f"causal_lm: {option} keeps the sequences of a record together, but {why}. Unset one.")
        super().__post_init__()
        if self.wrap and (self.bos_id is None or self.eos_id is None):
            raise ConfigError("causal_lm.wrap needs a BOS and an EOS token. Set bos_id and eos_id.")
        if self.wrap and self.length < 3:
            raise ConfigError(f"causal_lm.length: found {self.length}, but a wrapped row needs at least 3.")
        if self.fim and self.wrap:
            raise ConfigError("causal_lm: fim rearranges each document by itself, but wrap joins them. Unset one.")
        if self.fim and len(set(self.fim.markers or ())) < 3:
            raise ConfigError(
                "causal_lm.fim needs three different markers, and no tokenizer has given known ones such as "
                "<|fim_prefix|>. Name those of the prefix, the suffix and the middle, as fim: {markers: [...]}."
            )
        if self.fim and self.eos_id is None:
            raise ConfigError("causal_lm.fim needs the EOS token, which stays at a document's end. Set eos_id.")
        self._take_objective()

    @classmethod
    def with_vocabulary(cls, options: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        given = options.get("fim")
        return {**options, **({"fim": with_markers(given, vocabulary)} if isinstance(given, Mapping) else {})}

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        pads = {"labels": IGNORE} | dict.fromkeys(
            ("input_ids", "inputs", "targets", "decoder_input_tokens", "decoder_target_tokens"), self.pad_id
        )
        arrays = {
            key: ArraySpec((self.length,), np.int32, pad=pads.get(key, 0), sequence_axis=0)
            for key in _PLANES[self.layout]
        }
        return self._gathered_spec(arrays | self._carried.row_spec)

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens": self.length - 2} if self.wrap else super().budget

    @property
    def needs(self) -> Needs:
        shareable = not (self.share_prefixes or self.wrap or self.fim) and self.layout == "transformers"
        return replace(super().needs, wrapped=self.wrap, shareable=shareable)

    @property
    def predicts_first_token(self) -> bool:
        """Whether something stands before an example's first token for it to be predicted from."""
        return self.wrap or self.layout == "t5x"

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        return self._fill_gathered(rows, self._fill) if self._gathers else self._fill(rows)

    def _fill(self, rows: Rows) -> Batch:
        rows, layout = self._wrapped(rows) if self.wrap else rows, self.layout
        spare = 0 if layout == "transformers" else 2
        limits = (self.length, self.max_segments, self.pad_id)
        out = write_tokens(self._noised(rows), *limits, label_first=layout == "t5x", numbering=None, spare=spare)
        fields = self._carried.fill_batch(rows, {"labels": out[1], "segment_ids": out[3]}) if self._carried else {}
        if layout == "maxtext":
            shift_labels_left(out, self.pad_id)
            out[1] = out[2]
            if self.loss_weights:
                # A row's first place has no loss, so a 0 comes round to the end.
                fields[LOSS_WEIGHTS] = np.roll(fields[LOSS_WEIGHTS], -1, axis=1)
        elif layout == "t5x":
            shift_inputs_right(out, self.pad_id)
        return {key: out[plane] for key, plane in _PLANES[layout].items()} | fields

    @cached_property
    def _objective(self) -> FillInTheMiddle | None:
        return FillInTheMiddle(self.fim, self.bos_id, self.eos_id or 0) if self.fim else None

    def _wrapped(self, rows: Rows) -> Rows:
        """Each row that holds anything as one example, between BOS and EOS. Those two have 0 in a token field."""
        examples, ids, labels = rows.examples, rows.examples.tokens("input_ids"), rows.examples.ragged("labels")
        bounds = starts_of(ids.lengths)[rows.offsets]
        used = np.diff(bounds)
        require_room(used, "tokens", self.length - 2)
        real = used > 0
        places, count = np.stack([bounds[:-1][real], bounds[1:][real]], axis=1).ravel(), int(real.sum())

        def framed(values: np.ndarray, *ends: Any) -> Ragged:
            added = np.tile(np.array(ends, values.dtype), count) if ends else 0
            return Ragged(np.insert(values, places, added, axis=0), used[real] + 2)

        columns: dict[str, Any] = {
            key: framed(own.values) for key in self.token_fields if (own := examples.ragged(key))
        }
        columns["input_ids"] = framed(ids.values, self.bos_id, self.eos_id)
        columns["labels"] = framed(labels.over(ids) if labels else ids.values, IGNORE, self.eos_id)
        if self.loss_weights:
            columns |= {LOSS_WEIGHTS: framed(token_weights(examples, "input_ids"), 0, 1), WEIGHT: np.ones(count)}
        return Rows(Examples(count, columns), starts_of(real))
