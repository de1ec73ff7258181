"""Runs the encoders of one source: from records to what a store takes, and from that back to examples."""

import pkgutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.collators.base import Collator
from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import RIGHT_ANSWER
from oneshape.collators.needs import SEQUENCES, Needs
from oneshape.config import Config, SourceConfig
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example, Ragged, starts_of
from oneshape.encoders.base import Context, Draft, Drafts, Encoder, Record, attempt
from oneshape.encoders.carried import KEPT, CarriedColumns, as_words, kept_of, kept_words
from oneshape.encoders.chats import ChatEncoder
from oneshape.encoders.text import TextEncoder
from oneshape.records import payload
from oneshape.records.notes import COLUMN, KEY, LEFT_OUT, NO_CONTENT, EmptyError
from oneshape.store.digest import example_hash
from oneshape.store.shard import Encoded
from oneshape.text.engine import Trial

_MOST_SHAPES = 32
_MOST_NAMES = 100
"""The unused columns and keys that are noted for one batch of records, whose keys may be data."""


class Results(NamedTuple):
    """What some records give: their examples, the index of each example's record, and by index each record's fault."""

    examples: Encoded
    origins: Sequence[int]
    errors: dict[int, DataError]


class _Finished(NamedTuple):
    draft: Draft
    hash: int
    columns: dict[str, np.ndarray]
    payload: bytes | None
    sizes: dict[str, int]
    example: Example


@dataclass(frozen=True)
class Decoder:
    """The way back from a store. It holds no tokenizer or processor unless payloads need one."""

    raw: Encoder | None

    def example(self, columns: Example, data: bytes | None) -> tuple[Example, dict[str, Any]]:
        """One example for the collator to convert, and its kept columns."""
        example = dict(columns)
        kept = kept_of(example.pop(KEPT)) if KEPT in example else {}
        if not data:
            return example, kept
        raw, stored = payload.unpack(data)
        return self.raw.decode(example, stored) if raw and self.raw else stored | example, kept


class SourceEncoder:
    """Gives each record to the family's encoder or, if it is an example already, to that of those.

    Attributes:
        identity: All that decides its output besides the records, the collator and the source's keys.
        records_at_once: How many `encode` should get in one call. A short record can bring a large file into memory.
    """

    def __init__(
        self, source: SourceConfig, config: Config, collator: Collator, tokenizers: Sequence[Any], processor: Any
    ) -> None:
        self._collator, self._needs = collator, (needs := collator.needs)
        self._carried = CarriedColumns(needs, source)
        context = Context(source, collator, tokenizers, processor, base=config.base)
        if isinstance(config.processor, ProcessorOptions):
            context = context._replace(processor_options=config.processor)
        kind = encoder_class(needs)
        self._raw, self.takes_files = kind.of(context), kind.takes_files
        self._lacks = kind.requires if self._raw is None else None
        if self.takes_files:
            # Text alone does not wait for this import.
            from oneshape.encoders.processed import ProcessedEncoder

            self._processed = ProcessedEncoder(context)
        elif self._lacks:
            raise ConfigError(f"{self._lacks}: found none, but the collator {collator.name} needs one. Set it.")
        if self._lacks and tokenizers and needs.text_alone:
            self._raw = TextEncoder(context)
        self.identity = self._raw.identity if self._raw else {}
        self.records_at_once = 8 if self.takes_files and not needs.columnar else 512

    def decoder(self, payloads: bool) -> Decoder:
        """What reads the examples of a store, with or without payloads."""
        return Decoder(self._raw if payloads and not self._lacks else None)

    def settle(self, continuations: bool) -> None:
        """Says for all records to come whether the source's strings are continuations; see `joins`."""
        if isinstance(self._raw, ChatEncoder):
            self._raw.continuations = continuations

    def referenced_files(self, record: Record, path: str) -> list[str]:
        """The files that `encode` would read, or look for."""
        record = self._carried.with_paths(record)
        found = attempt(lambda: (self._raw if self._is_raw(record) else self._processed).references(record))  # type: ignore[union-attr]
        paths = (
            self._processed.files.location(each, record, path)
            for each in ([] if isinstance(found, DataError) else found)
        )
        return [each for each in paths if each]

    def encode(
        self, records: Sequence[Record], path: str, trial: Trial | None = None, numbers: Sequence[int] = ()
    ) -> Results:
        """The examples of these records of the file at `path`.

        Args:
            records: As the source's `transform` gave them.
            path: For messages, and for the files that they name.
            trial: With one, text may take the fast engine.
            numbers: The place of each in the file. Those that the `transform` made of one record have the same.
        """
        return self._documents(records, path, trial) or self._one_by_one(records, path, trial, numbers)

    def _documents(self, records: Sequence[Record], path: str, trial: Trial | None = None) -> Results | None:
        """The same, if all are plain documents of which nothing but the text is stored.

        Going record by record would take several times as long as the fast tokenizer.
        """
        raw, plain = self._raw, self._needs.cuttable and self._needs.columns is None
        if self.takes_files or type(raw) is not TextEncoder or not plain or len(records) < 2:
            return None
        texts, origins = [], []
        # Records with the same columns, and nulls in the same, have the same notes. A short one stands for them.
        shapes: dict[Any, list[Any]] = {}
        for index, record in enumerate(records):
            shape = (*record, *[name for name, cell in record.items() if cell is None])
            if (found := shapes.get(shape)) is None:
                if len(shapes) == _MOST_SHAPES or not self._carried.ignores(record):
                    return None
                if (column := raw.document_column(self._carried.content(record))) is None:
                    return None
                found = shapes[shape] = [column, {**record, column: "a"}, 0]
            if type(text := record[found[0]]) is not str:
                return None
            if text and not text.isspace():
                texts.append(text)
                origins.append(index)
                found[2] += 1
        if not texts:
            return None
        try:
            keys = np.array([xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in texts], np.int64)
        except UnicodeEncodeError:
            return None
        notes = Counter({LEFT_OUT + NO_CONTENT: len(records) - len(texts)})
        for _, example, count in shapes.values():
            # A stand-in must not use up the sample by which the shard's own text checks the engine.
            encoded, _, errors = self._one_by_one([example], path)
            if errors:
                return None
            notes.update({note: count * each for note, each in encoded.notes.items()})
        if len(notes) > _MOST_NAMES or isinstance(ids := attempt(raw.documents, texts, notes, trial), DataError):
            return None
        return Results(_encoded_documents(keys, ids, dict(sorted((+notes).items()))), origins, {})

    def _one_by_one(
        self, records: Sequence[Record], path: str, trial: Trial | None = None, numbers: Sequence[int] = ()
    ) -> Results:
        raw = [not self.takes_files or self._is_raw(self._carried.with_paths(record)) for record in records]
        contents = [self._carried.content(record) for record, is_raw in zip(records, raw, strict=True) if is_raw]
        engine = [trial] if type(self._raw) is TextEncoder else []
        results = iter(self._raw.encode(contents, path, *engine) if self._raw else ())
        done: list[_Finished] = []
        origins: list[int] = []
        errors: dict[int, DataError] = {}
        notes: list[str] = []
        for index, (record, is_raw) in enumerate(zip(records, raw, strict=True)):
            drafts = next(results) if is_raw else self._processed.encode([self._carried.with_paths(record)], path)[0]
            finished = drafts if isinstance(drafts, DataError) else attempt(self._finish_all, record, drafts)
            if isinstance(finished, EmptyError):
                notes.append(LEFT_OUT + str(finished))
            elif isinstance(finished, DataError):
                errors[index] = self._advised(finished, record) if finished is drafts else finished
            else:
                notes += finished[0].draft.notes
                notes += self._carried.notes(record)
                done += finished
                origins += [index] * len(finished)
        if self._needs.trees and not self._needs.max_answers and len(set(numbers)) < len(numbers):
            done, origins = self._with_siblings(done, origins, numbers)
        counts = self._carried.untaken(Counter(notes))
        names = sorted((note for note in counts if note.startswith((COLUMN, KEY))), key=lambda n: (-counts[n], n))
        counts = {note: counts[note] for note in sorted(counts.keys() - names[_MOST_NAMES:])}
        return Results(_in_columns(done, counts), origins, errors)

    def _is_raw(self, record: Record) -> bool:
        return not self.takes_files or (self._raw is not None and not self._processed.takes(record))

    def _advised(self, error: DataError, record: Record) -> DataError:
        """Adds to an error that files need a processor, where the record may have been meant for one."""
        if not self._lacks or self._processed.takes(record):
            return error
        return DataError(f"{error} To start from media files, set the configuration's `{self._lacks}`.")

    def _finish_all(self, record: Record, drafts: Drafts) -> list[_Finished]:
        drafts = drafts if isinstance(drafts, list) else [drafts]
        if not drafts:
            raise EmptyError(NO_CONTENT)
        needs, last = self._needs, drafts[-1].answer
        if last is None:
            done = [self._finish(record, draft) for draft in drafts]
        else:
            each = self._carried.for_answers(record, last + 1)
            done = [self._finish(each[draft.answer or 0], draft) for draft in drafts]
        gathers = last is not None if needs.max_answers else needs.gathers and len(done) > 1
        return [self._gathered(done)] if gathers else done

    def _gathered(self, sequences: list[_Finished]) -> _Finished:
        """The one example that holds them all."""
        first = sequences[0]
        example = self._collator.convert(
            {SEQUENCES: [each.example for each in sequences], RIGHT_ANSWER: first.draft.right}
        )
        own = self._as_stored(example)
        hashed, sizes = example_hash({"columns": own, "payload": None}), _loss_tokens(own)
        own |= {KEPT: first.columns[KEPT]} if KEPT in first.columns else {}
        return _Finished(first.draft, hashed, own, None, sizes, {SEQUENCES: [each.example for each in sequences]})

    def _with_siblings(
        self, done: list[_Finished], origins: list[int], numbers: Sequence[int]
    ) -> tuple[list[_Finished], list[int]]:
        """Makes one tree of what a `transform` made of one record, as far as its prompt and its fields are the same."""
        whole = [KEPT, *(name for name, field in self._needs.fields.items() if not field.per_token)]

        def kin(pair: tuple[_Finished, int]) -> Any:
            (draft, _, columns, *_), origin = pair
            values = [columns[name].tobytes() for name in whole if name in columns]
            return (numbers[origin], draft.prompt, values) if draft.prompt else object()

        trees, firsts = [], []
        for _, group in groupby(zip(done, origins, strict=True), kin):
            siblings, own = zip(*group, strict=True)
            each = [one._replace(example=e) for one in siblings for e in one.example.get(SEQUENCES, [one.example])]
            trees.append(self._gathered(each) if len(siblings) > 1 else siblings[0])
            firsts.append(own[0])
        return trees, firsts

    def _as_stored(self, example: Example) -> dict[str, np.ndarray]:
        """The columns of a converted example of a columnar family."""
        own = {key: np.asarray(example[key], np.int32) for key in self._needs.tokens if key in example}
        return own | {key: as_words(example[key], field) for key, field in self._needs.fields.items() if key in example}

    def _finish(self, record: Record, draft: Draft) -> _Finished:
        """Has the collator check and measure a draft, with the record's fields, and says what is stored of it."""
        if unchecked := draft.key is None:
            draft = self._raw.completed(draft)  # type: ignore[union-attr]
        draft = self._carried.check(record, draft)
        needs, collator, example = self._needs, self._collator, draft.example or draft.columns
        if draft.payload is not None and not unchecked:
            # A weight of 0 has changed the labels in the columns alone.
            example = {**example, **draft.columns}
        fields = {} if draft.converted else self._carried.fields(record, draft)
        kept = self._carried.kept(record)
        seen = kept if needs.columns is not None and not draft.converted else {}
        if not draft.converted and (unchecked or needs.fields or not needs.cuttable or needs.columns is not None):
            example = collator.convert({**seen, **fields, **example})
        held = (*(draft.example or ()), *(needs.columns or ()))
        added = [name for name, cell in fields.items() if cell is not None and name not in held]
        own = {**draft.columns} | {name: as_words(example[name], needs.fields[name]) for name in added}
        data = None if draft.payload is None else payload.pack([draft.kind != "processed", draft.payload])
        # Positions hold a digest of these hashes, which therefore must not depend on how a version stores an example.
        hashed = example_hash({"columns": own | ({KEPT: kept_words(seen)} if seen else {}), "payload": data})
        if needs.columnar:
            own = self._as_stored(example)
            # The rest of what a family's own code made is for its own `write`.
            made = draft.payload if draft.converted else {} if needs.columns is None else example
            rest = {key: made[key] for key in made if key not in own and (draft.converted or key not in kept)}
            data = payload.pack([False, rest]) if rest or draft.converted else None
        sizes = (
            _loss_tokens(own)
            if needs.cuttable
            else collator.size(example) | {"loss_tokens": collator.loss_tokens(example)}
        )
        return _Finished(draft, hashed, own | ({KEPT: kept_words(kept)} if kept else {}), data, sizes, example)


def _loss_tokens(columns: Example) -> dict[str, int]:
    """All that is stored of a cuttable example's sizes. Lengths say the rest, so one store serves every layout."""
    return {"loss_tokens": int(np.count_nonzero(columns["labels"][1:] != IGNORE))} if "labels" in columns else {}


def encoder_class(needs: Needs) -> type[Encoder]:
    """The encoder that a family names."""
    try:
        kind = pkgutil.resolve_name(needs.encoder) if isinstance(needs.encoder, str) else needs.encoder
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import the encoder {needs.encoder!r}: {error}. Write module:Class.") from error
    if not (isinstance(kind, type) and issubclass(kind, Encoder)):
        raise ConfigError(f"found the encoder {needs.encoder!r}, expected a subclass of oneshape.encoders.Encoder.")
    return kind


def _encoded_documents(keys: np.ndarray, ids: Ragged, notes: dict[str, int]) -> Encoded:
    """What a store takes for documents with these keys and framed ids."""
    data: Any = ids.values.view(np.uint8).data
    # These are the bytes that `example_hash` feeds for such a draft.
    hashes = [
        xxhash.xxh3_64_intdigest(b"columnsinput_ids<i4(%d,)%bpayload" % ((stop - start) // 4, data[start:stop]))
        for start, stop in pairwise((4 * starts_of(ids.lengths)).tolist())
    ]
    return Encoded(keys, hashes, {"input_ids": ids}, {}, [None] * len(keys), {"text"}, notes, keys)


def _in_columns(done: list[_Finished], notes: dict[str, int]) -> Encoded:
    columns, sizes = ({key for each in done for key in part(each)} for part in (lambda f: f.columns, lambda f: f.sizes))
    return Encoded(
        keys=np.array([each.draft.key for each in done], np.int64),
        hashes=[each.hash for each in done],
        columns={key: Ragged.of([each.columns.get(key) for each in done]) for key in sorted(columns)},
        sizes={key: np.array([each.sizes.get(key, 0) for each in done], np.int64) for key in sorted(sizes)},
        payloads=[each.payload for each in done],
        kinds={each.draft.kind for each in done},
        notes=notes,
        prompts=np.array([each.draft.prompt or each.draft.key for each in done], np.int64),
    )
