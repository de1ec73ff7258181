"""The pipeline: batches of one shape as a pure function of the step."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from oneshape import migrate
from oneshape.batches.arrangement import Arrangement
from oneshape.batches.filling import Named, batch_spec, count_loss_tokens, fill_step, named_examples
from oneshape.batches.lookahead import Lookahead
from oneshape.collators.base import Collator
from oneshape.config import Overflow, PackingMode, RunOptions, load_config
from oneshape.config.steering import Change, EpochEnd, Weight
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Example
from oneshape.core.options import NonNegative, Positive, build, convert
from oneshape.core.spec import ArraySpec, Batch
from oneshape.schedule.report import Report, report_of
from oneshape.schedule.resuming import resumed
from oneshape.schedule.schedule import PlannedStep, Schedule
from oneshape.schedule.source import Rules, Source
from oneshape.tables.live import LiveTable

if TYPE_CHECKING:
    import grain


class Pipeline:
    """A sequence of batches, each a dict of NumPy arrays that match `spec`. See `from_config` and `from_source`.

    A pipeline never changes, any step costs the same to reach, and it can be read from several threads or be pickled.
    """

    def __init__(
        self,
        schedule: Schedule,
        places: np.ndarray | None = None,
        tokenizer: Any = None,
        arrangement: Arrangement | None = None,
    ) -> None:
        self._schedule, self._tokenizer, self._arrangement = schedule, tokenizer, arrangement or Arrangement()
        self._places = np.arange(schedule.timeline.batch_size) if places is None else places
        self._lookahead = Lookahead(schedule, self._places)

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any], /, split: str = "train", **overrides: Any
    ) -> "Pipeline":
        """The pipeline that a YAML file or a dict describes. Stores and plans that are missing are prepared.

        Args:
            config: The configuration.
            split: `train`; `validation`, which is one epoch and not shuffled; or `validation/NAME`, one set of it.
            **overrides: Top-level keys that replace the configuration's, such as `batch_size=64`.
        """
        from oneshape.assemble import Assembler

        assembler = Assembler(load_config(config, **overrides))
        return cls(assembler.run(split), tokenizer=assembler.tokenizer)

    @classmethod
    def from_source(
        cls,
        examples: Any,
        collator: Collator,
        *,
        batch_size: int,
        sizes: Any = None,
        decode: Callable[[Any], Example] | None = None,
        packing: PackingMode | None = None,
        overflow: Overflow | None = None,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        epoch_end: EpochEnd = "continue",
        max_tokens: float | None = None,
        skip: Sequence[Mapping[str, int]] = (),
        allow_changes: Sequence[Change] = (),
    ) -> "Pipeline":
        """The pipeline over anything with `__len__` and `__getitem__` that gives the same example each time.

        Args:
            examples: A list, an `ArrayRecordDataSource`, a `datasets.Dataset`, a `grain.MapDataset` or the like.
            collator: From `oneshape.collators.get`.
            batch_size: Rows in the global batch.
            sizes: Upper bounds on the examples' sizes, which are checked as examples are read: a list of token counts,
                or a list for each budget by name. Loose ones leave rows emptier than the report says. An example whose
                bound exceeds the budget is measured now, unless `overflow` is `split`. Without them every example is
                read once, now.
            decode: Turns a record into an example. By default, bytes are read as JSON or as tf.Example.
            packing: `whole` (the default), `concat` or `none`.
            overflow: `error` (the default, but `split` under `concat`), `split`, `truncate` or `drop`.
            seed: Picks the order.
            shuffle: False keeps as near to the order of the examples as packing allows.
            epochs: None for no end.
            epoch_end: `pad` makes up the last step of every epoch with filler, and not only that of the run.
            max_tokens: Ends the run with the step that reaches this budget, unless `epochs` end it first.
            skip: Batches to leave out, as `[{"step": 1000, "batches": 200}]`.
            allow_changes: `["length"]` lets `resume` take a position that was saved with rows of another length.
        """
        if not isinstance(collator, Collator):
            raise ConfigError(f"collator: found {collator!r}, expected one from oneshape.collators.get(name, ...).")
        given = {"packing": packing, "overflow": overflow, "seed": seed, "shuffle": shuffle, "epochs": epochs}
        steering = {"epoch_end": epoch_end, "max_tokens": max_tokens, "skip": skip, "allow_changes": allow_changes}
        options = build(RunOptions, {"batch_size": batch_size, **given, **steering}, "")
        table = LiveTable(examples, collator, sizes, decode)
        rules = Rules.choose(table, options, None)
        if rules.overflow != "split" or table.needs.gathers:
            table.measure_oversize()
        return cls(Schedule([Source.of("examples", table, rules, {}, options.seed)], options))

    @property
    def spec(self) -> dict[str, ArraySpec]:
        """The shape and dtype of each array of every batch."""
        return self._arrangement.spec(batch_spec(self._schedule, len(self._places)))

    @property
    def batch_size(self) -> int:
        """Rows in the global batch, of which a shard has only some."""
        return self._schedule.timeline.batch_size

    @property
    def collator(self) -> Collator:
        """The collator that fills the rows."""
        return self._schedule.collator

    @property
    def tokenizer(self) -> Any:
        """The configuration's tokenizer, or None."""
        return self._tokenizer

    def __len__(self) -> int:
        """The steps of all epochs; `sys.maxsize` if there is no end."""
        return len(self._schedule.timeline)

    def __getitem__(self, step: int) -> Batch:
        batch = fill_step(self._schedule, self._plan(step))
        return batch if self._arrangement.pieces == 1 else self._arrangement.reordered(batch, self.spec)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        steps = "endless" if self._schedule.timeline.endless else len(self)
        return f"Pipeline({self.collator.name}, steps={steps}, rows={len(self._places)} of {self.batch_size})"

    def examples(self, step: int) -> list[list[Named]]:
        """The examples in each row of a batch, with what the arrays leave out, such as paths and `keep_columns`.

        Each is a dict that also has the attribute `name`: its source, its file and its record.
        """
        return [[example for example in row if example] for row in named_examples(self._schedule, self._plan(step))]

    def shard(self, index: int, count: int) -> "Pipeline":
        """The same steps, with block `index` of `count` equal blocks of each batch's rows."""
        index, count, rows = convert(NonNegative, index, "index"), convert(Positive, count, "count"), len(self._places)
        if index >= count:
            raise ConfigError(f"found shard {index} of {count}, expected an index from 0 to {count - 1}.")
        if rows % count:
            raise ConfigError(
                f"a batch of {rows} rows does not divide into {count} shards. "
                f"Set batch_size to a multiple of {count}, such as {-(-rows // count) * count}."
            )
        return self.select(np.arange(rows).reshape(count, -1)[index])

    def select(self, rows: Sequence[int] | np.ndarray) -> "Pipeline":
        """The same steps, with only these rows of each batch, in this order. No other row is read."""
        chosen, count = np.asarray(rows), len(self._places)
        if (
            chosen.ndim != 1
            or chosen.dtype.kind not in "iu"
            or not len(chosen)
            or chosen.min() < 0
            or chosen.max() >= count
        ):
            raise ConfigError(f"rows: found {chosen.tolist()}, expected a list of row numbers from 0 to {count - 1}.")
        return Pipeline(self._schedule, self._places[chosen], self._tokenizer, self._arrangement)

    def loss_tokens(self, step: int) -> int:
        """The tokens with a loss in the step's whole global batch, even on a shard. It needs no other host."""
        if self._schedule.masks_failures:
            raise ConfigError(
                "with on_error: skip, media can fail during training, so the plan cannot know the loss tokens. "
                "Call packed_loss without loss_tokens; it then sums the mask inside the step."
            )
        return count_loss_tokens(self._counted, self._counted.plan(step, np.arange(self.batch_size)))

    def position(self, step: int) -> dict[str, Any]:
        """The JSON value that stands for having consumed `step` batches. It is the same on every host."""
        return self._schedule.position(step).to_json()

    def resume(self, position: Mapping[str, Any]) -> "Pipeline":
        """The batches that follow a position, counted from 0. It may come from other hosts and another batch size.

        Under `allow_changes` they can depend on the position's past, so read them from the pipeline that this returns.
        """
        schedule = resumed(self._schedule, migrate.position(position, self._schedule))
        return Pipeline(schedule, self._places, self._tokenizer, self._arrangement)

    def with_weights(self, weights: Mapping[str, float], *, step: int = 0, only: bool = False) -> "Pipeline":
        """The same run with other weights from a step on, until the configuration's next stage. Positions carry them.

        Args:
            weights: By the names of sources. The mixture's `temperature` does not apply to them.
            step: Of this pipeline.
            only: Whether the sources that are not named get the weight 0, or keep theirs.
        """
        weights = convert(dict[str, Weight], {name: _number(each) for name, each in dict(weights).items()}, "weights")
        if (step := convert(NonNegative, step, "step")) > len(self):
            raise ConfigError(f"step: found {step:,}, but the pipeline has {len(self):,} steps. Name an earlier one.")
        schedule = self._schedule.reweighted(step, weights, only)
        return Pipeline(schedule, self._places, self._tokenizer, self._arrangement)

    def report(self) -> Report:
        """Steps, fill, each source's share, and what was cut, dropped or skipped."""
        return report_of(self._schedule)

    def dataset(self) -> "grain.MapDataset[Batch]":
        """The batches as a Grain dataset."""
        from oneshape.batches.grain_parts import BatchDataset

        # Workers are spared the tokenizer, and with it the import of transformers.
        return BatchDataset(Pipeline(self._schedule, self._places, None, self._arrangement))

    def data_loader(
        self, worker_count: int | None = 0, *, worker_buffer_size: int = 2, shared_memory: bool = False
    ) -> "grain.DataLoader":
        """A `grain.DataLoader` over a `StepSource`. Its batches do not depend on the workers.

        Args:
            worker_count: Processes that fill batches; None for one a core.
            worker_buffer_size: Batches that each holds ready.
            shared_memory: It makes no difference: batches come through temporary files, which is as fast.
        """
        from oneshape.batches.grain_parts import data_loader

        return data_loader(self, worker_count, worker_buffer_size)

    def _plan(self, step: int) -> PlannedStep:
        if self._arrangement.hands is None:
            return self._lookahead.plan(operator.index(step))
        return self._counted.fetch(operator.index(step), self._row_order(step)[self._places])

    def _arranged(self, arrangement: Arrangement) -> "Pipeline":
        arrangement.check(self._schedule, self.spec)
        return Pipeline(self._schedule, self._places, self._tokenizer, arrangement)

    def _row_order(self, step: int) -> np.ndarray:
        return self._arrangement.row_order(self._counted, operator.index(step))

    @property
    def _plans_loss_tokens(self) -> bool:
        """Whether `loss_tokens` comes from stored counts, and so is cheap."""
        schedule = self._schedule
        draws = schedule.collator.random or schedule.collator.needs.objective
        return not (draws or schedule.masks_failures) and all(source.table.exact_sizes for source in schedule.sources)

    @cached_property
    def _counted(self) -> Schedule:
        """The schedule in which the loss tokens and the costs of all rows are counted."""
        return self._schedule.for_all_hosts() if len(self._places) < self.batch_size else self._schedule


def _number(value: Any) -> Any:
    """A scalar of NumPy, JAX or torch as Python's."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
