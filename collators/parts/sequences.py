"""Examples that hold all sequences of a record: the turns of a chat, or several answers to one prompt.

A converted one is a run of tokens like any other. For `p q a` and `p q b c`, with a loss after `q`:

    input_ids         p    q    a    q    b    c
    labels         -100 -100    a -100    b    c
    own_lengths       3    3
    shared_lengths    0    1

An example of one sequence has neither list of lengths.
"""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, token_ids
from oneshape.collators.layouts import ANSWER_LABELS, ANSWER_MASK, LOSS_WEIGHTS, RIGHT_ANSWER, WEIGHT
from oneshape.collators.needs import SEQUENCES, Needs
from oneshape.collators.parts.documents import Documents
from oneshape.collators.parts.fields import token_weights
from oneshape.collators.trees import as_trees, shared_lengths, tree_spec
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Column, Example, Examples, Ragged, Rows, ranges, starts_of
from oneshape.core.options import Positive
from oneshape.core.spec import ArraySpec, Batch

OWN, SHARED = "own_lengths", "shared_lengths"
_ADDED = (OWN, SHARED, ANSWER_LABELS, RIGHT_ANSWER)


@dataclass(frozen=True, kw_only=True)
class Sequences(Documents):
    """Takes documents and, with either option, `{"sequences": [...]}`, which lists the examples of one record.

    Args:
        share_prefixes: Write the tokens with which a record's sequences begin only once.
        max_answers: Keep a record's sequences in one row, as answers to be compared, and give the arrays that say
            where they are. If the record has a `right_answer`, only that one has `labels`; with -1, none has.
            `max_segments` is then `length // 8` by default.
    """

    cuttable = True
    exact_needs = True

    share_prefixes: bool = False
    max_answers: Positive | None = None

    def __post_init__(self) -> None:
        if self.max_answers and self.max_segments is None:
            object.__setattr__(self, "max_segments", max(self.max_answers, self.length // 8))
        super().__post_init__()
        if self.max_answers and (self.max_segments or 0) < self.max_answers:
            raise ConfigError(
                f"{self.name}: max_answers needs a slot for each answer in a row, but max_segments is "
                f"{self.max_segments}. Set it to {self.max_answers} or more."
            )
        if self._gathers and (taken := self._carried.columns.keys() & {SEQUENCES, *_ADDED}):
            raise ConfigError(f"{self.name}: the field {taken.pop()!r} has a name that is in use already. Rename it.")

    @property
    def needs(self) -> Needs:
        usual = super().needs
        if not self._gathers:
            return usual
        return replace(usual, gathers=OWN, max_answers=self.max_answers, tokens=(*usual.tokens, *_ADDED))

    def admit(self, example: Any) -> Any:
        admit = super().admit
        if (example := admit(example)) is None or not self._gathers or not _lists_sequences(example):
            return example
        admitted = _each(admit, _listed(example))
        kept = [each for each in admitted if each is not None]
        if len(kept) < len(admitted) and (self.max_answers or example.get(RIGHT_ANSWER) is not None):
            raise DataError(
                "found an answer of weight 0, but each keeps its place among the others. Remove the weight."
            )
        return {**example, SEQUENCES: kept} if kept else None

    def convert(self, example: Example) -> Example:
        if not self._gathers:
            return super().convert(example)
        if _lists_sequences(example):
            return self._gathered(example)
        converted = super().convert(example)
        added = {key: token_ids(example[key], key, labels=True) for key in _ADDED if example.get(key) is not None}
        if (own := added.get(OWN)) is not None and own.sum() != len(converted["input_ids"]):
            raise DataError(f"{OWN!r} does not add up to the tokens. List the sequences under {SEQUENCES!r}.")
        return {**converted, **added}

    def convert_batch(self, examples: Sequence[Any]) -> Examples | None:
        columns = super().convert_batch(examples)
        return None if columns and self._gathers and set().union(*examples) & {SEQUENCES, *_ADDED} else columns

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["input_ids"]), "segments": len(example[OWN]) if OWN in example else 1}

    def measure(self, examples: Examples) -> dict[str, np.ndarray]:
        sizes = super().measure(examples)
        return sizes | {"segments": np.maximum(examples.lengths(OWN), 1)} if self._gathers else sizes

    def truncate(self, example: Example) -> Example | None:
        if OWN not in example:
            return super().truncate(example)
        # An answer that has lost its end cannot be compared with the others.
        if self.max_answers:
            return None
        head = self.piece(example, 0, min(self.length, int(example[OWN][: self.max_segments].sum())))
        return head if self.loss_tokens(head) else None

    def divide(self, example: Example, start: int, stop: int) -> Iterator[tuple[int, int, dict[str, int]]]:
        bounds, shared = starts_of(example[OWN]).tolist(), example[SHARED].tolist()
        first, end = np.searchsorted(bounds[:-1], [start, stop]).tolist()
        for after in range(first + 1, end + 1):
            tokens, count = shared[first] + bounds[after] - bounds[first], after - first
            full = after < end and (tokens + example[OWN][after] > self.length or count == self.max_segments)
            if after == end or (full and not self.max_answers):
                yield bounds[first], bounds[after], {"tokens": tokens, "segments": count}
                first = after

    def piece(self, example: Example, start: int, stop: int) -> Example:
        bounds, shared = starts_of(example[OWN]), example[SHARED]
        if start == 0 and stop >= bounds[-1]:
            return example
        first, end = np.searchsorted(bounds[:-1], [start, stop]).tolist()
        kept, skipped = np.arange(start, min(stop, bounds[-1])), int(shared[first])
        depth = skipped
        for before in reversed(range(first)):
            kept = np.append(bounds[before] + np.arange(max(depth - shared[before], 0)), kept)
            depth = min(depth, shared[before])
        piece = {key: value for key, value in example.items() if key not in (OWN, SHARED)}
        piece |= {key: example[key][kept] for key in self._of_tokens if key in example}
        piece["labels"][:skipped] = IGNORE
        if end - first > 1:
            piece[OWN] = np.diff(np.minimum(bounds[first + 1 : end + 1], stop), prepend=start - skipped).astype(
                np.int32
            )
            piece[SHARED] = np.append(np.int32(0), shared[first + 1 : end])
        return piece

    @property
    def _gathers(self) -> bool:
        return self.share_prefixes or self.max_answers is not None

    @property
    def _of_tokens(self) -> list[str]:
        return ["input_ids", "labels", ANSWER_LABELS, *(self._carried.columns.keys() - self._of_record)]

    @property
    def _of_record(self) -> list[str]:
        return [key for key, field in self._carried.columns.items() if not field.per_token]

    def _gathered(self, record: Example) -> Example:
        """The converted example of a record that lists its sequences."""
        given, convert = _listed(record), super().convert
        common = {key: record[key] for key in self._carried.columns if record.get(key) is not None}
        if twice := common.keys() & set().union(*given):
            raise DataError(f"found {twice.pop()!r} both in a sequence and beside {SEQUENCES!r}. Give it once.")
        sequences, right = _each(lambda each: convert({**common, **each}), given), self._right_answer(record)
        if right is not None and not self.max_answers:
            sequences, right = [sequences[right]], None
        if len(sequences) == 1 and right is None:
            return sequences[0]
        examples, count = Examples.of(sequences), len(sequences)
        first = np.arange(count) == 0 if self.share_prefixes else np.ones(count, bool)
        shared, ids = shared_lengths(examples, first, self.token_fields), examples.tokens("input_ids")
        own = ids.lengths - shared
        kept = ranges(starts_of(ids.lengths)[:-1] + shared, own)
        tree = {key: values[kept] for key, values in self._token_values(examples).items()}
        tree["labels"][starts_of(own)[:-1]] = IGNORE
        for key in self._of_record:
            if (examples.stacked(key) == sequences[0][key]).all():
                tree[key] = sequences[0][key]
            elif key in self._carried.per_example:
                raise DataError(f"the sequences differ in {key!r}, expected one value for the record. Give it once.")
            else:
                tree |= {WEIGHT: np.array(1, np.float32), LOSS_WEIGHTS: token_weights(examples, "input_ids")[kept]}
        if right is not None:
            tree[ANSWER_LABELS] = tree["labels"]
            tree["labels"] = np.where(np.repeat(np.arange(count) == right, own), tree["labels"], np.int32(IGNORE))
            tree |= {RIGHT_ANSWER: np.array([right], np.int32)} if right >= 0 else {}
        return tree | ({OWN: own.astype(np.int32), SHARED: shared.astype(np.int32)} if count > 1 else {})

    def _right_answer(self, record: Example) -> int | None:
        count, right = len(record[SEQUENCES]), record.get(RIGHT_ANSWER)
        if count > (self.max_answers or count):
            raise DataError(f"found {count} answers, but max_answers is {self.max_answers}. Raise it.")
        lowest = -1 if self.max_answers else 0
        if right is not None and not (np.ndim(right) == 0 and right in range(lowest, count)):
            raise DataError(f"{RIGHT_ANSWER!r} is {right!r}, expected a number from {lowest} to {count - 1}.")
        return None if right is None else int(right)

    def _token_values(self, examples: Examples) -> dict[str, np.ndarray]:
        """What each token of these examples has, end to end."""
        ids, labels = examples.tokens("input_ids"), examples.ragged("labels")
        values = {"input_ids": ids.values, "labels": labels.over(ids) if labels else ids.values}
        values |= {key: column.values for key in self.token_fields if (column := examples.ragged(key))}
        if self.loss_weights and (weights := examples.ragged(LOSS_WEIGHTS)):
            values[LOSS_WEIGHTS] = weights.over(Ragged(np.ones(len(ids.values), np.float32), ids.lengths))
        return values

    def _gathered_spec(self, spec: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        """A row's arrays, from those that it has with neither option."""
        if self.max_answers and self.max_segments:
            spec = spec | {
                ANSWER_LABELS: spec["labels"],
                ANSWER_MASK: ArraySpec((self.max_segments, self.max_answers), bool),
                RIGHT_ANSWER: ArraySpec((self.max_segments,), np.int32, pad=-1),
            }
        return tree_spec(spec) if self.share_prefixes else spec

    def _fill_gathered(self, rows: Rows, fill: Callable[[Rows], Batch]) -> Batch:
        """Has `fill` write the own tokens of each sequence as if they were an example."""
        examples, own = rows.examples, rows.examples.tokens(OWN)
        counts, sizes = np.maximum(own.lengths, 1), examples.lengths("input_ids")
        firsts, lengths = starts_of(counts), np.repeat(sizes, counts)
        shared, listed = np.zeros_like(lengths), ranges(firsts[:-1], own.lengths)
        lengths[listed], shared[listed] = own.values, examples.tokens(SHARED).values
        values = self._token_values(examples)
        columns: dict[str, Column] = {key: Ragged(each, lengths) for key, each in values.items()}
        columns |= {key: np.repeat(examples.stacked(key), counts, axis=0) for key in self._of_record}
        batch = fill(Rows(Examples(len(lengths), columns), firsts[rows.offsets]))
        if self.max_answers:
            batch |= {key: self._row_arrays[key].stacked(len(rows)).empty() for key in (ANSWER_MASK, RIGHT_ANSWER)}
            row = np.repeat(np.arange(len(rows)), np.diff(rows.offsets))
            slot, right = firsts[:-1] - firsts[rows.offsets[row]], examples.tokens(RIGHT_ANSWER)
            batch[ANSWER_MASK][row, slot] = np.arange(self.max_answers) < counts[:, None]
            batch[RIGHT_ANSWER][row[right.lengths > 0], slot[right.lengths > 0]] = right.values
            labels = examples.tokens(ANSWER_LABELS).over(Ragged(values["labels"], sizes)).copy()
            labels[starts_of(lengths)[:-1]] = IGNORE
            batch[ANSWER_LABELS] = np.full_like(batch["labels"], IGNORE)
            batch[ANSWER_LABELS][batch["segment_ids"] > 0] = labels
        return as_trees(batch, shared) if self.share_prefixes else batch


def _lists_sequences(example: Any) -> bool:
    return isinstance(example, Mapping) and example.get(SEQUENCES) is not None


def _listed(record: Example) -> Sequence[Example]:
    listed = record[SEQUENCES]
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(each, Mapping) for each in listed)):
        raise DataError(f"{SEQUENCES!r} is {reprlib.repr(listed)}, expected a list of one or more examples.")
    if beside := [key for key in ("input_ids", "labels") if record.get(key) is not None]:
        raise DataError(f"found {beside[0]!r} beside {SEQUENCES!r}, expected it in each of those. Move it there.")
    return listed


def _each(work: Callable[[Example], Any], sequences: Sequence[Example]) -> list[Any]:
    done = []
    for index, sequence in enumerate(sequences):
        with located(f"{SEQUENCES}[{index}]"):
            done.append(work(sequence))
    return done
