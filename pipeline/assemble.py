"""From a configuration to a run: the tokenizer or processor, the collator, and each source's store and plan."""

import copy
import dataclasses
import logging
from typing import Any

import orjson

from oneshape.collators.defaults import configured
from oneshape.collators.registry import family
from oneshape.config import Config, RunOptions, SourceConfig, SplitSource
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.encoders.reading import Reading
from oneshape.encoders.source import SourceEncoder
from oneshape.fs.bucket import folder_at
from oneshape.prepare.overlap import warn_of_validation_files
from oneshape.prepare.stores import prepare_store
from oneshape.prepare.workers import Workers, local_workers
from oneshape.schedule.report import surprises
from oneshape.schedule.run import Run
from oneshape.schedule.source import Rules, Source, whole_plan
from oneshape.tables.stored import StoredTable, TokenTable
from oneshape.text.tokenizer import load_tokenizer, token_options
from oneshape.text.vocabulary import vocabulary_of

logger = logging.getLogger("oneshape")


class Assembler:
    """Makes the runs of one configuration, and prepares whatever they lack."""

    def __init__(self, config: Config, workers: Workers = local_workers) -> None:
        self.config, self._workers = config, workers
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

    def run(self, split: str) -> Run:
        """The run over `train`, `validation` or `validation/NAME`."""
        config, parts = self.config, self.config.parts_of(split)
        sources = [self._source(part, split.partition("/")[0]) for part in parts]
        if split == "train" or config.validation is None:
            warn_of_validation_files(_without_holdout(config))
            run = Run.of(sources, config, config.stages(), config.mix, config.source_ids)
            for warning in surprises(run):
                logger.warning("%s", warning)
            return run
        # A small source may have nothing in the holdout.
        sources = [s for s, part in zip(sources, parts, strict=True) if s.planned.counts.examples or not part.holdout]
        if not sources:
            raise DataError(
                f"validation.holdout: {config.validation.holdout} holds out no example for {split}. Raise it."
            )
        options = RunOptions(batch_size=config.validation.batch_size or config.batch_size, shuffle=False)
        return Run.of(sources, options, source_ids=config.source_ids)

    def table(self, source: SourceConfig) -> StoredTable:
        """The examples of a source, of both splits."""
        config, collator = self.config, self.collator
        source = dataclasses.replace(
            source,
            on_error=source.on_error or config.on_error,
            storage_options=source.storage_options or config.storage_options,
        )
        encoder = SourceEncoder(source, config, collator, self._tokenizers, self._processor)
        cache = folder_at(config.cache, config.base, config.storage_options)
        store = prepare_store(source, encoder, collator, base=config.base, cache=cache, workers=self._workers)
        store = store.cached(config.disk_cache_gb)
        decoder, reading = encoder.decoder(bool(store.payloads)), Reading.of(store, source)
        kind = TokenTable if collator.needs.cuttable else StoredTable
        return kind(store, collator, decoder, reading, source.on_error == "skip")

    def _source(self, part: SplitSource, split: str) -> Source:
        number, source, holdout = part
        table, validation = self.table(source), self.config.validation
        rules = Rules.choose(table, self.config, source.overflow, sorted(table.store.kinds), source.packing)
        if split == "validation" and validation:
            grouped = rules.grouped_batch_size and (validation.batch_size or self.config.batch_size)
            rules = dataclasses.replace(rules, shuffle=False, grouped_batch_size=grouped)
        options: dict[str, Any] = {"holdout": holdout, "split": split} if holdout else {}
        # Runs that take more or less of a source are still judged on the same holdout.
        if source.take is not None and not (holdout and split == "validation"):
            options["take"] = source.take
        planned = whole_plan(table, rules, options)
        if isinstance(take := options.get("take"), int) and take > planned.counts.examples:
            logger.warning(
                "%s: take is %d, but there are only %d examples.", source.label, take, planned.counts.examples
            )
        if table.skipped:
            first = next(table.store.skips())
            logger.warning(
                "%s: %d broken records are skipped. The first is %s: %s", source.label, table.skipped, *first
            )
        for warning in table.reading.warnings:
            logger.warning("%s: %s", source.label, warning)
        # A manifest that was just written may hold tuples, where one that was read has lists.
        made = orjson.loads(orjson.dumps(table.store.manifest["recipe"]))
        encoding, max_passes = made["encoder"] | made["options"], source.max_passes if split == "train" else None
        return Source(source.label, table, rules, planned, options, encoding, number, max_passes)


def _without_holdout(config: Config) -> Config:
    """The configuration whose validation split has only its own sources. A holdout shares its files by design."""
    if not (config.validation and config.validation.sources):
        return config
    own = copy.copy(config)
    object.__setattr__(own, "validation", dataclasses.replace(config.validation, holdout=None))
    return own
