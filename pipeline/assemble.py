"""From a configuration to a run: the tokenizer or processor, the collator, and each source's store and plan."""

import dataclasses
import logging
from typing import Any

import orjson

from oneshape import encoders
from oneshape.collators import Collator
from oneshape.collators.base import option_names
from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.families.causal_lm import CausalLM
from oneshape.collators.identity import collator_identity
from oneshape.collators.options import build
from oneshape.collators.registry import family
from oneshape.config import Config, SourceConfig
from oneshape.config.media import ProcessorOptions
from oneshape.encoders.base import Encoder
from oneshape.planning.build import Planned
from oneshape.prepare.plans import stored_plan
from oneshape.prepare.stores import prepare_store
from oneshape.prepare.workers import Workers, local_workers
from oneshape.run.run import Run
from oneshape.run.source import Rules, Source
from oneshape.run.stored_table import StoredTable, TokenTable
from oneshape.store.folder import Folder
from oneshape.text.tokenizer import load_tokenizer, token_options

logger = logging.getLogger("oneshape")

_TEXT_FAMILIES = ("llama", "preference")
"""Those beside causal_lm whose examples are token ids and nothing else."""


class Assembler:
    """Makes the runs of one configuration, and prepares whatever they lack."""

    def __init__(self, config: Config, workers: Workers = local_workers) -> None:
        self.config, self._workers = config, workers
        options = dict(config.collator)
        # A mistyped name should not wait for the tokenizer to load.
        kind = family(options.pop("name", CausalLM.name))
        self._takes_media = kind.name not in _TEXT_FAMILIES and not issubclass(kind, CausalLM)
        if len(config.tokenizers) > 1 and "prompt_length" not in option_names(kind):
            raise ConfigError(f"tokenizer: found a list, but {kind.name} has one text encoder. Name one.")
        self._tokenizers = [load_tokenizer(each, config.base) for each in config.tokenizers]
        self._processor: Any = None
        supplied: dict[str, Any] = {}
        if isinstance(config.processor, ProcessorOptions):
            if not self._takes_media:
                raise ConfigError(f"processor: {kind.name} takes only text. Set `tokenizer`, or another collator.")
            from oneshape.media.processor import collator_options, load_processor

            self._processor = load_processor(config.processor, config.base)
            self._tokenizers = [self._processor.tokenizer]
            supplied = collator_options(self._processor, config.processor, kind, options)
        self.tokenizer: Any = self._tokenizers[0] if self._tokenizers else None
        supplied |= {} if self.tokenizer is None else token_options(self.tokenizer)
        if len(self._tokenizers) > 1:
            supplied["pad_id"] = [token_options(each).get("pad_id", 0) for each in self._tokenizers]
        supplied = {name: value for name, value in supplied.items() if name in option_names(kind)}
        self.collator: Collator = build(kind, supplied | options, "collator")
        pad_id = options.get("pad_id")
        if self.tokenizer is not None and isinstance(pad_id, int) and pad_id >= len(self.tokenizer):
            raise ConfigError(
                f"collator.pad_id: found {pad_id}, but the tokenizer has {len(self.tokenizer)} tokens. "
                "Leave it out; no mask depends on it."
            )

    def run(self, split: str) -> Run:
        """The run over `train` or `validation`."""
        config = self.config
        sources = [self._source(source, split) for source in config.sources_of(split)]
        if split == "train" or config.validation is None:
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
        encoder = self._encoder(source)
        cache = Folder.at(config.cache, config.base, config.storage_options)
        store = prepare_store(source, encoder, collator, base=config.base, cache=cache, workers=self._workers)
        if isinstance(collator, CausalLM):
            return TokenTable(store, collator)
        return StoredTable(store, collator, encoder, skip_errors=source.on_error == "skip")

    def _encoder(self, source: SourceConfig) -> Encoder:
        if not self._takes_media:
            return encoders.make_encoder(source, self.tokenizer, self.collator, self.config.base)
        from oneshape.encoders.choice import MediaEncoder

        return MediaEncoder(source, self.config, self.collator, self._tokenizers, self._processor)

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

        recipe = {**dataclasses.asdict(rules), **options, **_planned_by(self.collator)}
        if table.masks_failures and rules.overflow == "truncate":
            # Such a plan leaves out the oversize examples that cannot be read, where another would stop.
            recipe["on_error"] = "skip"
        planned = stored_plan(table.store.folder, recipe, plan)
        if table.skipped:
            first = next(table.store.skips())
            logger.warning(
                "%s: %d broken records are skipped. The first is %s: %s", source.label, table.skipped, *first
            )
        # A manifest that was just written may hold tuples, where one that was read has lists.
        made = orjson.loads(orjson.dumps(table.store.manifest["recipe"]))
        return Source(source.label, table, rules, planned, options, made["encoder"] | made["options"])


def _planned_by(collator: Collator) -> dict[str, Any]:
    """What a plan takes from the collator. Other families than causal_lm have a store for each set of options."""
    if isinstance(collator, CausalLM):
        return {"budget": collator.budget, "predicts_first_token": collator.predicts_first_token}
    return collator_identity(collator)
