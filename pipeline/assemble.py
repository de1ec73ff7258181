"""From a configuration to a run: the tokenizer or processor, the collator, and each source's store and plan."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from oneshape import migrate
from oneshape.collators.identity import without_fields
from oneshape.collators.registry import configured, family
from oneshape.config import Config, RunOptions, SourceConfig, SplitSource
from oneshape.config.files import as_lists
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.printable import one_line
from oneshape.encoders.reading import Reading
from oneshape.encoders.source import SourceEncoder
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST, Folder
from oneshape.prepare.overlap import ValidationFiles
from oneshape.prepare.pinned import Cache, named_store
from oneshape.prepare.stores import prepare_store, require_examples
from oneshape.prepare.workers import Workers, local_workers
from oneshape.schedule.report import surprises
from oneshape.schedule.schedule import Schedule
from oneshape.schedule.source import Rules, Source
from oneshape.selection.choices import Chooser, lists_of, require_matches
from oneshape.selection.contamination import Decontamination
from oneshape.selection.duplicates import duplicates
from oneshape.selection.marks import Marks, Result, marked
from oneshape.tables.ordering import write_in_order
from oneshape.tables.stored import StoredTable
from oneshape.text.tokenizer import load_tokenizer, token_options, vocabulary_of

logger = logging.getLogger("oneshape")

_SMALL_DISK_GB = 30
"""What the default disk cache holds on a TPU VM, whose disk has 100 GB."""


class Assembler:
    """Makes the runs of one configuration, and prepares whatever they lack."""

    def __init__(self, config: Config, workers: Workers = local_workers, survey: list[Folder] | None = None) -> None:
        self.config, self._workers = config, workers
        folder = folder_at(config.cache, config.base, config.storage_options)
        self._cache = Cache(dataclasses.replace(folder, survey=survey), migrate.manifest)
        self._marks = Marks(self._cache.folder)
        options = dict(config.collator)
        # A mistyped name should not wait for the tokenizer to load.
        kind = family(options.pop("name", "causal_lm"))
        self._tokenizers = [load_tokenizer(each, config.base) for each in config.tokenizers]
        self._processor, facts = None, None
        if isinstance(config.processor, ProcessorOptions):
            from oneshape.media.processor import load_processor, processor_facts

            self._processor = load_processor(config.processor, config.base)
            self._tokenizers = [self._processor.tokenizer]
            facts = processor_facts(self._processor, config.processor)
        self.tokenizer: Any = self._tokenizers[0] if self._tokenizers else None
        if self.tokenizer is not None:
            options = kind.with_vocabulary(options, vocabulary_of(self.tokenizer))
        self.collator = configured(kind, options, [token_options(each) for each in self._tokenizers], facts)
        pad_id = options.get("pad_id")
        if self.tokenizer is not None and isinstance(pad_id, int) and pad_id >= len(self.tokenizer):
            raise ConfigError(
                f"collator.pad_id: found {pad_id}, but the tokenizer has {len(self.tokenizer)} tokens. "
                "Leave it out; no mask depends on it."
            )

    def run(self, split: str) -> Schedule:
        """The run over `train`, `validation` or `validation/NAME`."""
        config, parts = self.config, self.config.parts_of(split)
        sources = [self._source(*each, split.partition("/")[0]) for each in self.selections(split)]
        if split == "train" or config.validation is None:
            run = Schedule(self._with_order(sources), config, config.stages(), config.mix, config.source_ids)
            for warning in surprises(run):
                logger.warning("%s", warning)
            return run
        # A small source may have nothing in the holdout.
        sources = [s for s, part in zip(sources, parts, strict=True) if s.planned.counts.examples or not part.holdout]
        if not sources:
            raise DataError(
                f"validation.holdout: {config.validation.holdout} holds out no example for {split}. Raise it; or if "
                "the data has few prompts, set validation: {holdout_by: record}."
            )
        options = RunOptions(batch_size=config.validation.batch_size or config.batch_size, shuffle=False)
        return Schedule(sources, options, source_ids=config.source_ids)

    def order(self, run: Schedule, most: int | None) -> None:
        """Copies in the order of training the passes that a run reaches, or the first if it has no end."""
        endless = run.timeline.endless
        read = run.mixture.consumed(0 if endless else run.timeline.consumed(len(run.timeline)))
        for index, (source, rows) in enumerate(zip(run.sources, read, strict=True)):
            passes = range(1 if most is None else most) if endless else range(math.ceil(source.passes(rows)))[:most]
            for number in passes if source.is_ordered else ():
                copy = source.ordered(number, run.key(index))
                if copy.manifest or copy.folder.accepts_files():
                    write_in_order(copy, self._workers, one_line(f"Ordering pass {number} of {source.name}")[:60])

    def selections(self, split: str) -> list[tuple[SplitSource, StoredTable, dict[str, Any]]]:
        """Each source of a split, with its table and what picks its examples from that."""
        parts, side = self.config.parts_of(split), split.partition("/")[0]
        tables = [self.table(part.source, side == "train" or part.holdout is not None) for part in parts]
        require_matches(t.choices for t, part in zip(tables, parts, strict=True) if side == "train" or not part.holdout)
        selections = [self._selection(part, table, side) for part, table in zip(parts, tables, strict=True)]
        if side == "train" and self.config.deduplicate:
            self._deduplicate(tables, selections)
        return list(zip(parts, tables, selections, strict=True))

    def table(self, source: SourceConfig, trained: bool = True) -> StoredTable:
        """The examples of a source, of both splits. One that is `trained` on reads no file of a validation set."""
        config = self.config
        withheld = self._validation_files.withheld_from(source) if trained else None
        source = dataclasses.replace(
            source,
            on_error=source.on_error or config.on_error,
            storage_options=source.storage_options or config.storage_options,
        )
        folder = named_store(source, config.base)
        chooser = Chooser(
            source, config, self.collator, self._cache.folder, _sifted(folder) if folder and source.where else None
        )
        source, collator = chooser.stored, without_fields(self.collator, chooser.fields)
        encoder = SourceEncoder(source, config, collator, self._tokenizers, self._processor)
        if folder:
            store = self._cache.open(folder, source, encoder, collator)
        else:
            ids = token_options(self.tokenizer)
            store = prepare_store(
                source,
                encoder,
                collator,
                base=config.base,
                cache=self._cache.folder,
                workers=self._workers,
                withheld=withheld,
                eos_id=collator.needs.token_ids.get("eos_id", ids.get("eos_id")),
                pad_id=ids.get("pad_id"),
            )
        require_examples(store, source)
        store = store.cached(config.disk_cache_gb)
        decoder, reading = encoder.decoder(bool(store.payloads)), Reading.of(store, source)
        choices = chooser.choose(store, self._marks)
        return StoredTable(choices, self.collator, decoder, reading, source.on_error == "skip", self._cache)

    @cached_property
    def decontamination(self) -> Decontamination | None:
        """The search for the configuration's benchmarks, if it has any."""
        config, cache = self.config, self._cache.folder
        benchmarks = lists_of(as_lists(config.decontaminate), config.storage_options, config.base, cache)
        return Decontamination(benchmarks, self.tokenizer, self._marks, self._workers, cache) if benchmarks else None

    def _with_order(self, sources: list[Source]) -> list[Source]:
        """Marks the sources in a bucket, if a host has no room for them all."""
        far = {at: s.table.store for at, s in enumerate(sources) if isinstance(s.table, StoredTable) and s.table.is_far}
        room = _SMALL_DISK_GB if self.config.disk_cache_gb is None else self.config.disk_cache_gb
        if sum(store.column_bytes for store in far.values()) <= room * 1e9:
            return sources
        return [dataclasses.replace(source, is_ordered=at in far) for at, source in enumerate(sources)]

    def _selection(self, part: SplitSource, table: StoredTable, split: str) -> dict[str, Any]:
        (_, source, holdout), validation = part, self.config.validation
        selection: dict[str, Any] = {"holdout": holdout, "split": split} if holdout else {}
        # Runs that take more or less of a source are still judged on the same holdout.
        if source.take is not None and not (holdout and split == "validation"):
            selection["take"] = source.take
        if holdout and validation and validation.holdout_by == "prompt" and "prompt" in table.store.names:
            selection["holdout_by"] = "prompt"
        if split == "train" and self._validation_sets:
            selection["without"] = self._validation_sets
        return selection | table.choices.selection

    def _deduplicate(self, tables: Sequence[StoredTable], selections: Sequence[dict[str, Any]]) -> None:
        before = [{key: value for key, value in each.items() if key != "exclude"} for each in selections]

        def make() -> Result:
            masks = [table.mask(own)[0] for table, own in zip(tables, before, strict=True)]
            duplicates([table.store for table in tables], masks, self.collator.needs)
            found = [marked(mask) for mask in masks]
            return Result({"marks": [mark for mark, _ in found]}, {k: v for _, own in found for k, v in own.items()})

        first_token = self.collator.needs.trains_first_token
        recipe = {"deduplicate": [table.store.folder.name for table in tables], "of": before, "first": first_token}
        for selection, mark in zip(selections, self._marks.result(recipe, make).facts["marks"], strict=True):
            selection |= {"deduplicate": mark} if mark else {}

    def _source(self, part: SplitSource, table: StoredTable, selection: dict[str, Any], split: str) -> Source:
        (number, source, _), validation = part, self.config.validation
        rules = Rules.choose(table, self.config, source.overflow, sorted(table.store.kinds), source.packing)
        # Others tell a prompt by its labels, and keep its end or drop it.
        unlabelled = not (table.cuttable or "labels" in table.needs.arrays)
        if source.generation_prompt and rules.overflow == "truncate" and unlabelled:
            raise ConfigError(f"{source.label}: truncate would cut the end off a prompt. Use overflow: drop or error.")
        if split == "validation" and validation:
            grouped = rules.grouped_batch_size and (validation.batch_size or self.config.batch_size)
            rules = dataclasses.replace(rules, shuffle=False, grouped_batch_size=grouped)
        max_passes = source.max_passes if split == "train" else None
        more: dict[str, Any] = {"number": number, "is_named": bool(source.name), "max_passes": max_passes}
        if split == "train" and self.decontamination:
            mark, more["contaminated"] = self.decontamination.of(table.store, table.needs, source.label)
            selection = selection | ({"decontaminate": mark} if mark else {})
        made = Source.of(source.label, table, rules, selection, self.config.seed, **more)
        self._require_attached(made, table)
        counts = made.planned.counts
        found = counts.examples + counts.copies + sum(n for rule, n in counts.left_out.items() if rule != "where")
        if isinstance(take := selection.get("take"), int) and take > found:
            logger.warning("%s: take is %d, but there are only %d examples.", source.label, take, found)
        if counts.copies:
            logger.info("%s: %d copies of validation examples are left out.", source.label, counts.copies)
        if table.skipped:
            first = next(table.store.skips())
            logger.warning(
                "%s: %d broken records are skipped. The first is %s: %s", source.label, table.skipped, *first
            )
        for warning in table.reading.warnings:
            logger.warning("%s: %s", source.label, warning)
        return made

    def _require_attached(self, source: Source, table: StoredTable) -> None:
        """Raises if an example that is planned has no attached value. A start that finds the verdict reads no plan."""

        def check() -> Result:
            for _, spans in source.scan(range(len(source)), -1):
                for attachment in partial:
                    if len(lacking := spans.example[attachment.lacks(spans.example)]):
                        raise DataError(
                            f"{table.place(int(np.min(lacking)))}: found no value in {attachment.label} for one of "
                            f"{', '.join(attachment.fields)}, expected one for every example that is read. Score each "
                            "split with the same keys, or leave such examples out with where: {NAME: {not: null}}."
                        )
            return Result({}, {})

        if partial := [attachment for attachment in table.choices.attachments if attachment.lacking]:
            recipe = {"attached": [each.store.folder.name for each in partial], "plan": source.planned.digest}
            self._marks.result(recipe, check)

    @cached_property
    def _validation_files(self) -> ValidationFiles:
        return ValidationFiles(self.config)

    @cached_property
    def _validation_sets(self) -> list[list[Any]]:
        """Validation's own sources, as a selection names them."""
        parts = self.config.parts_of("validation") if self.config.validation else ()
        tables = [(self.table(source, trained=False), source.take) for _, source, holdout in parts if holdout is None]
        self._cache.in_use |= {str(table.data): table.store for table, _ in tables}
        return [[*table.data, take] for table, take in tables]


def _sifted(store: Folder) -> list[str]:
    """The columns of the `where` with which a store was made."""
    manifest = store.read_json(MANIFEST)
    return list(manifest["recipe"]["options"].get("where", ())) if manifest else []
