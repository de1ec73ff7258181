"""From a configuration to a run: the tokenizer or processor, the collator, and each source's store and plan."""

import dataclasses
import logging
from typing import Any

import orjson

from oneshape.collators.defaults import configured
from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.identity import plan_identity
from oneshape.collators.registry import family
from oneshape.config import Config, SourceConfig
from oneshape.config.media import ProcessorOptions
from oneshape.encoders.reading import Reading
from oneshape.encoders.source import SourceEncoder
from oneshape.planning.build import Planned
from oneshape.prepare.overlap import warn_of_validation_files
from oneshape.prepare.plans import stored_plan
from oneshape.prepare.stores import prepare_store
from oneshape.prepare.workers import Workers, local_workers
from oneshape.run.run import Run
from oneshape.run.source import Rules, Source
from oneshape.run.stored_table import StoredTable, TokenTable
from oneshape.store.bucket import folder_at
from oneshape.text.tokenizer import load_tokenizer, token_options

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
        self.collator = configured(kind, options, [token_options(each) for each in self._tokenizers], facts)
        pad_id = options.get("pad_id")
        if self.tokenizer is not None and isinstance(pad_id, int) and pad_id >= len(self.tokenizer):
            raise ConfigError(
                f"collator.pad_id: found {pad_id}, but the tokenizer has {len(self.tokenizer)} tokens. "
                "Leave it out; no mask depends on it."
            )

    def run(self, split: str) -> Run:
        """The run over `train` or `validation`."""
        config = self.config
        sources = [
            dataclasses.replace(self._source(source, split), number=number)
            for number, source in enumerate(config.sources_of(split))
        ]
        if split == "train" or config.validation is None:
            warn_of_validation_files(config)
            return Run.of(sources, config, config.stages(), config.mix)
        if config.validation.holdout:
            # A small source may have nothing in the holdout.
            sources = [source for source in sources if source.planned.counts.examples]
            if not sources:
                raise DataError(f"validation.holdout: {config.validation.holdout} holds out no example. Raise it.")
        batch_size = config.validation.batch_size or config.batch_size
        return Run.of(sources, dataclasses.replace(config, batch_size=batch_size, shuffle=False, epochs=1, seed=0))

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
        decoder, reading = encoder.decoder(bool(store.payloads)), Reading.of(store, source)
        kind = TokenTable if collator.needs.cuttable else StoredTable
        return kind(store, collator, decoder, reading, source.on_error == "skip")

    def _source(self, source: SourceConfig, split: str) -> Source:
        table, validation = self.table(source), self.config.validation
        rules = Rules.choose(table, self.config, source.overflow, sorted(table.store.kinds))
        if split == "validation" and validation:
            grouped = rules.grouped_batch_size and (validation.batch_size or self.config.batch_size)
            rules = dataclasses.replace(rules, shuffle=False, grouped_batch_size=grouped)
        holdout = validation.holdout if validation else None
        options = {"holdout": holdout, "split": split} if holdout else {}

        def plan() -> Planned:
            return rules.plan(table, table.members(holdout, split))

        recipe = {**dataclasses.asdict(rules), **options, **plan_identity(self.collator)}
        if table.masks_failures and rules.overflow == "truncate":
            # Such a plan leaves out the oversize examples that cannot be read, where another would stop.
            recipe["on_error"] = "skip"
        planned = stored_plan(table.store.folder, recipe, plan)
        if table.skipped:
            first = next(table.store.skips())
            logger.warning(
                "%s: %d broken records are skipped. The first is %s: %s", source.label, table.skipped, *first
            )
        for warning in table.reading.warnings:
            logger.warning("%s: %s", source.label, warning)
        # A manifest that was just written may hold tuples, where one that was read has lists.
        made = orjson.loads(orjson.dumps(table.store.manifest["recipe"]))
        return Source(source.label, table, rules, planned, options, made["encoder"] | made["options"])
