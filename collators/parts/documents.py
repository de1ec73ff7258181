"""What the families have in common whose examples are runs of tokens that may be cut anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, real_tokens, token_columns, token_fields
from oneshape.collators.needs import Needs
from oneshape.collators.objectives.objective import SEED, Objective, limits_before, piece_places
from oneshape.collators.parts.fields import Packed
from oneshape.collators.writing import InColumns
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example, Examples, Ragged, Rows, starts_of


@dataclass(frozen=True, kw_only=True)
class Documents(InColumns, Packed):
    """Takes `input_ids`, with optional `labels` and `attention_mask`, and a `seed` if it has an objective.

    An example's size is its length as it is read. The objective says what its noise makes of that.
    """

    media_layout = "none"
    cuttable = True
    exact_needs = True

    @property
    def predicts_first_token(self) -> bool:
        """Whether an example's first label has a loss."""
        return True

    @property
    def needs(self) -> Needs:
        usual = replace(super().needs, cuttable=self.cuttable, columnar=True, objective=self._objective)
        return replace(usual, target=False, trains_first_token=self.predicts_first_token)

    def convert(self, example: Example) -> Example:
        fields: dict[str, Any] = token_fields(example)
        if self._carried:
            fields |= self._carried.read(example, real_tokens(example, "attention_mask"))
            fields |= self._carried.masked(fields)
        if objective := self._objective:
            objective.check(Examples.of([fields]))
            if (seed := example.get(SEED)) is not None:
                if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
                    raise DataError(f"{SEED!r} is {seed!r}, expected a whole number from 0 to 2**63 - 1.")
                fields[SEED] = int(seed)
        return fields

    def convert_batch(self, examples: Sequence[Any]) -> Examples | None:
        columns = token_columns(examples) if self.exact_needs and not self._carried else None
        return None if columns and self._objective and columns.has("labels") else columns

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["input_ids"]), "segments": 1}

    def loss_tokens(self, example: Example) -> int:
        if self._objective and SEED in example:
            (example,) = self._objective(Examples.of([example])).each
        labels = example.get("labels", example["input_ids"])
        return int(np.count_nonzero(labels[0 if self.predicts_first_token else 1 :] != IGNORE))

    def measure(self, examples: Examples) -> dict[str, np.ndarray]:
        if not self.exact_needs:
            return super().measure(examples)
        ids, labels, skip = examples.tokens("input_ids"), examples.ragged("labels"), not self.predicts_first_token
        if self._objective and examples.has(SEED):
            noised = self._objective(examples)
            labels = noised.ragged("labels") or noised.tokens("input_ids")
        elif labels:
            labels = Ragged(labels.over(ids), ids.lengths)
        counts = ids.lengths - skip
        if labels:
            trained, starts = labels.values != IGNORE, starts_of(labels.lengths)[:-1]
            counts = np.add.reduceat(trained, starts, dtype=np.int64) - skip * trained[starts]
        sizes = {"tokens": ids.lengths, "segments": np.ones_like(counts), "loss_tokens": counts}
        return dict.fromkeys(self.budget, np.zeros_like(counts)) | sizes

    def truncate(self, example: Example) -> Example | None:
        limit, fields = limits_before(self._objective, self.budget)["tokens"], self._carried.columns
        whole = {SEED} - fields.keys() | {key for key, field in fields.items() if not field.per_token}
        kept = piece_places(self._objective, example["input_ids"], 0, limit)
        head = {key: value if key in whole else value[kept] for key, value in example.items()}
        unseeded = {key: value for key, value in head.items() if key != SEED} if self._objective else head
        return None if "labels" in head and not self.loss_tokens(unseeded) else head

    @property
    def _objective(self) -> Objective | None:
        return None

    def _noised(self, rows: Rows) -> Rows:
        """The ids and labels that the model gets."""
        return Rows(self._objective(rows.examples), rows.offsets) if self._objective else rows

    def _take_objective(self) -> None:
        """Makes the family random if it has an objective, and refuses the options that this cannot serve."""
        if not (objective := self._objective):
            return
        object.__setattr__(self, "random", True)
        if SEED in self._carried.columns:
            raise ConfigError(f"{self.name}: the field {SEED!r} has a name that is in use already. Rename the column.")
        if not objective.keeps_places and (self.token_fields or self.loss_weights):
            raise ConfigError(
                f"{self.name}: {objective.name} lays the tokens out anew, so it takes no token_fields or loss_weights, "
                "but only example_fields. Unset them."
            )
        if not objective.longest(self.budget):
            raise ConfigError(
                f"{self.name}: rows of {self.budget} leave {objective.name} no room for text. Raise that."
            )
