"""From a step to its records, and from a record to its steps."""

import bisect
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oneshape.batches.filling import Named, named_examples
from oneshape.collators.readback import sequences
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example
from oneshape.core.options import NonNegative, Positive, convert
from oneshape.core.printable import one_line
from oneshape.fs.storage import shown
from oneshape.pipeline import Pipeline
from oneshape.schedule.schedule import Schedule
from oneshape.schedule.source import Source
from oneshape.schedule.timeline import MOST_ROWS
from oneshape.selection.members import RULES
from oneshape.selection.names import Name
from oneshape.store.reader import Store
from oneshape.tables.stored import StoredTable

_OPEN, _CLOSE = "⟦", "⟧"
_SHOWN = 240
_REPEATS = 8
"""A token that repeats this often, as a media placeholder does, is shown once with its count."""


class Stretch(NamedTuple):
    """Neighbouring tokens that all have a loss, or all have none."""

    text: str
    loss: bool


@dataclass(frozen=True)
class Segment:
    """One example, or one piece of it, in a row.

    Attributes:
        source: The name of its source.
        name: That, its file and its record, as `exclude` takes them.
        place: Its file, from the working folder if it lies there, and its record.
        start: The token of the example at which the piece begins.
        size: What it takes of each budget. Empty if it failed and was masked.
        texts: Its sequences by name, such as `chosen` and `rejected`. A lone one has the name "".
    """

    source: str
    name: Name
    place: str
    start: int
    size: dict[str, int]
    loss_tokens: int
    texts: dict[str, list[Stretch]]
    example: Example | None = field(repr=False, compare=False)


def _segment(run: Schedule, example: Named, tokenizer: Any) -> Segment:
    source, collator = run.sources[example._source], run.collator
    size = collator.size(example) if example else {}
    if example and (objective := source.table.needs.objective):
        size |= objective.size(example)
    return Segment(
        source=source.name,
        name=example.name,
        place=source.table.place(example._number).removeprefix(os.path.join(os.getcwd(), "")),
        start=example.start,
        size={name: size[name] for name in collator.budget if size.get(name)},
        loss_tokens=collator.loss_tokens(example) if example else 0,
        texts={name: _stretches(*each, tokenizer) for name, each in (sequences(collator, example) if example else ())},
        example=example or None,
    )


def _stretches(ids: np.ndarray, loss: np.ndarray, tokenizer: Any) -> list[Stretch]:
    bounds = [0, *(np.flatnonzero(np.diff(loss)) + 1).tolist(), len(ids)]
    return [Stretch(_text(ids[a:b].tolist(), tokenizer), bool(loss[a])) for a, b in itertools.pairwise(bounds) if a < b]


def _text(ids: list[int], tokenizer: Any) -> str:
    """Ids that the tokenizer does not know, such as image codes, are shown as numbers."""
    known = 0 if tokenizer is None else len(tokenizer)
    pieces: list[list[int] | str] = [[]]
    for token, run in itertools.groupby(ids):
        count = len(list(run))
        if not 0 <= token < known or count >= _REPEATS:
            name = tokenizer.decode([token]) if 0 <= token < known else f"<{token}>"
            pieces += [name * count if count < _REPEATS else f"{name}(x{count})", []]
        else:
            pieces[-1] += [token] * count  # type: ignore[operator]
    return "".join(piece if isinstance(piece, str) else tokenizer.decode(piece) for piece in pieces if piece)


@dataclass(frozen=True)
class ShownBatch:
    """A decoded batch. `rows` maps the number of each row to its segments; filler has none. Print it to read it."""

    step: int
    epoch: int
    rows: dict[int, list[Segment]]

    def __str__(self) -> str:
        return self.text()

    def text(self, *, full: bool = False, colour: bool = False) -> str:
        """The batch for a terminal. Loss tokens stand in brackets, and are green with `colour`."""
        legend = _marked(Stretch("marked", True), True, colour)
        lines = [f"step {self.step:,}, in epoch {self.epoch:,}. Tokens with a loss are {legend}."]
        for number, segments in self.rows.items():
            lines.append(f"\nrow {number}{'' if segments else ': filler'}")
            for segment in segments:
                lines.append(f"  {one_line(segment.place)}: {describe(segment)}")
                for name, stretches in segment.texts.items():
                    marked = "".join(_marked(stretch, full, colour) for stretch in stretches)
                    lines.append(f"    {name and f'{one_line(name)}: '}{marked}")
        return "\n".join(lines)

    def write_names(self, path: str | os.PathLike[str]) -> None:
        """Appends the names of its examples to a file of JSON Lines, which `exclude` can name."""
        names = dict.fromkeys(segment.name for segments in self.rows.values() for segment in segments)
        if not os.fspath(path).endswith(".jsonl"):
            raise ConfigError(f"found the file {os.fspath(path)}, expected a name that ends in .jsonl.")
        try:
            with open(path, "a+b") as file:
                file.seek(0)
                if (first := file.readline(2**16)).strip() and not (b'"record"' in first and b'"file"' in first):
                    raise ConfigError(f"{os.fspath(path)} exists, and is no list of names. Name another file.")
                file.seek(-1 if first else 0, os.SEEK_END)
                ending = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(ending + "".join(json.dumps(name._asdict()) + "\n" for name in names).encode())
        except OSError as error:
            raise ConfigError(f"cannot write {os.fspath(path)}: {error.strerror}.") from None


class _Place(NamedTuple):
    step: int
    row: int
    start: int


class Appearance(_Place):
    """Where a record is trained on: `(step, row, start)`, of which the last is the token at which this piece begins.

    Attributes:
        name: The record's source, file and number.
    """

    name: Name


def show(
    pipe: Pipeline, step: int | None = None, *, rows: Sequence[int] | None = None, tokenizer: Any = None
) -> ShownBatch:
    """Decodes a batch, with the file and record of every segment.

    Args:
        pipe: The pipeline, which may have been resumed.
        step: Counted from 0 at the start of the run. By default the pipeline's first, which follows its position.
        rows: Only these rows.
        tokenizer: By default the configuration's. With none, tokens are shown as numbers.
    """
    chosen, timeline = pipe if rows is None else pipe.select(rows), pipe._schedule.timeline
    first = timeline.first_step
    step = first if step is None else convert(NonNegative, step, "step")
    if step < first:
        raise ConfigError(
            f"there is no step {step:,} after this position: steps count from the start of the run, and the next is "
            f"{first:,}. Leave out the step to see that one, or resume an earlier position."
        )
    if step >= first + len(pipe):
        raise ConfigError(f"there is no step {step:,}: the run has {first + len(pipe):,}, counted from 0.")
    run, tokenizer = pipe._schedule, pipe.tokenizer if tokenizer is None else tokenizer
    decoded = [
        [_segment(run, each, tokenizer) for each in row] for row in named_examples(run, chosen._plan(step - first))
    ]
    epoch = timeline.epoch_of(timeline.first(step - first))
    return ShownBatch(step, epoch, dict(zip(chosen._places.tolist(), decoded, strict=True)))


def find(
    pipe: Pipeline, record: int | Name, *, file: str | os.PathLike[str] | None = None, passes: int = 3
) -> list[Appearance]:
    """The steps and rows of all of a record's examples. Raises, with the reason, if none is ever planned.

    It searches the plan and reads no example, in a time that grows with the source.

    Args:
        pipe: The pipeline. Steps count from the start of the run.
        record: The line or record of a file, from 1, as messages give it. After `from_source`, the example's index.
            An example's `name` gives both the record and the file.
        file: The file's path, or the end of it. It may be left out where there is only one.
        passes: How many passes over the record's source to search.
    """
    run, found = pipe._schedule, list[Appearance]()
    if isinstance(record, Name):
        _, file, record = record
    record, passes = convert(NonNegative, record, "record"), convert(Positive, passes, "passes")
    matches = list(_examples(run, record, None if file is None else os.fspath(file)))
    absent = []
    for index, examples in matches:
        source = run.sources[index]
        first = source.pass_of(run.mixture.consumed(run.timeline.first_row)[index])
        for epoch in range(first, first + passes):
            pieces = [
                (int(rows[np.searchsorted(spans.offsets, span, side="right") - 1]), int(spans.start[span]))
                for rows, spans in source.scan(source.rows_of(epoch), run.key(index))
                for span in np.flatnonzero(np.isin(spans.example, examples))
            ]
            # What is left of a pass after a change lacks what came before it.
            if not pieces and not (source.rest and epoch == source.cursor.first_pass):
                absent.append(f"{source.table.place(examples[0])} {_absence(source, examples[0])}.")
                break
            for row, start in pieces:
                if place := _place_in_run(run, index, row):
                    found.append(Appearance(*place, start))
                    (found[-1].name,) = source.table.names(source.name, np.array(examples[:1]))
    if len(absent) == len(matches):
        raise DataError(absent[0])
    return sorted(found)


def describe(segment: Segment) -> str:
    """A segment's size in words."""
    if not segment.size:
        return "failed, and is masked"
    parts = [f"{count:,} {name}" for name, count in segment.size.items() if name not in ("segments", "pairs")]
    parts += [f"{segment.loss_tokens:,} with a loss"] if segment.loss_tokens else []
    return ", ".join(parts + ([f"from token {segment.start:,}"] if segment.start else []))


def shortened(text: str, limit: int) -> str:
    """The text, or its two ends if it is much longer than `limit`."""
    if len(text) <= limit + 40:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-limit // 2 :]}"


def _marked(stretch: Stretch, full: bool, colour: bool) -> str:
    text = one_line(stretch.text if full else shortened(stretch.text, _SHOWN))
    # Brackets in the data must not pass for marks.
    text = text.replace(_OPEN, "\\u27e6").replace(_CLOSE, "\\u27e7")
    if not stretch.loss:
        return text
    return f"\x1b[32m{_OPEN}{text}{_CLOSE}\x1b[0m" if colour else f"{_OPEN}{text}{_CLOSE}"


def _examples(run: Schedule, record: int, file: str | None) -> Iterator[tuple[int, range]]:
    """Each source that holds the record, with the numbers of its examples there."""
    tables = [source.table for source in run.sources]
    if not isinstance(tables[0], StoredTable):
        if record >= len(tables[0]):
            raise DataError(f"there is no example {record}: the source has {len(tables[0]):,}, counted from 0.")
        yield 0, range(record, record + 1)
        return
    stores = [table.store for table in tables if isinstance(table, StoredTable)]
    names = (table.choices.names for table in tables if isinstance(table, StoredTable))
    called = {
        name: shown(entry.path) for each in names for name, entry in zip(each.files, each.store.files, strict=True)
    }
    path = called.get(file or "") or _only_match(
        sorted({shown(entry.path) for store in stores for entry in store.files}), file
    )
    matched = False
    for index, store in enumerate(stores):
        for number in (number for number, entry in enumerate(store.files) if shown(entry.path) == path):
            # Examples stand in the order of their files and records.
            search = partial(bisect.bisect_left, range(len(store)), key=partial(_origin, store))
            if examples := range(search([number, record]), search([number, record + 1])):
                matched = True
                yield index, examples
    if not matched:
        raise DataError(
            f"{path} has no example at {record}: it is empty, skipped as broken, left out by `where` or `transform`, "
            "or past the end of the file."
        )


def _origin(store: Store, example: int) -> list[int]:
    return [int(part[0]) for part in store.origins(np.array([example]))]


def _only_match(paths: list[str], file: str | None) -> str:
    file = file and shown(file)
    exact = [path for path in paths if file and path in (file, os.path.abspath(file))]
    matches = exact or [path for path in paths if file is None or path.endswith(f"/{os.path.normpath(file)}")]
    if len(matches) != 1:
        listed = matches or paths
        raise ConfigError(
            f"found {len(matches)} input files for {file!r}, expected one. "
            f"Name one of: {', '.join(listed[:5])}{', ...' if len(listed) > 5 else ''}"
        )
    return matches[0]


def _absence(source: Source, example: int) -> str:
    """The first of the rules that leaves an example out, in the order in which they apply."""
    reasons = {
        "holdout": "belongs to the other split",
        "take": f"is left out by take: {source.selection.get('take')}",
        "without": "is left out as a copy of a validation example",
    }
    selection = {key: value for key, value in source.selection.items() if key not in RULES}
    for rule in ("", *(rule for rule in RULES if rule in source.selection)):
        selection |= {rule: source.selection[rule]} if rule else {}
        if (members := source.table.members(selection)) is not None and example not in members:
            return reasons.get(rule, f"is left out by `{rule}`") if rule else "is filtered out"
    return f"is dropped by overflow: {source.rules.overflow}"


def _place_in_run(run: Schedule, source: int, row: int) -> tuple[int, int] | None:
    """The step and the row of its batch that hold a row of a source's stream, or None if the run does not get there."""
    timeline = run.timeline
    rows = range(run.origin.rows, min(timeline.consumed(len(timeline)), MOST_ROWS))
    if row < run.mixture.consumed(timeline.first_row)[source]:
        return None
    place = rows.start + bisect.bisect_right(rows, row, key=lambda place: run.mixture.consumed(place + 1)[source])
    found = timeline.step_of(place) if place < rows.stop else None
    return found and (timeline.first_step + found[0], found[1])
