"""The configuration: its keys, and reading it from YAML or a dict."""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import yaml

from oneshape.config.files import Lists, ReadOptions, as_lists
from oneshape.config.media import MediaOptions, ProcessorOptions
from oneshape.config.steering import Change, EpochEnd, MixConfig, SkipConfig, Stages, TokenCount, Weight
from oneshape.config.steering import StageConfig as StageConfig
from oneshape.config.text import EncodeOptions
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.core.errors import ConfigError, suggest
from oneshape.core.options import Between, Positive, Probability, build
from oneshape.fs.storage import shown

Seed = Annotated[int, Between(0, 2**63 - 1)]
BatchSize = Annotated[int, Between(1, 2**24)]
PackingMode = Literal["whole", "concat", "none"]
Overflow = Literal["split", "truncate", "drop", "error"]
OnError = Literal["stop", "skip"]

NOT_STORED = (
    "path",
    "name",
    "weight",
    "overflow",
    "on_error",
    "storage_options",
    "media_root",
    "packing",
    "take",
    "max_passes",
    "exclude",
    "attach",
)
"""The keys of a source that have no bearing on what its examples are."""


@dataclass(frozen=True, kw_only=True)
class SourceConfig(ReadOptions, EncodeOptions, MediaOptions):
    """One entry of `sources`.

    Under `exclude`, `attach` and `decontaminate`, a path may also be `{path: ...}` with those of these keys that say
    how files are read.

    Args:
        path: A file, folder, pattern or URL, a list of those, or a store.
        name: What the schedule and the report call it. The default is its path.
        weight: Its share of the mixture. A source of weight 0 is never read.
        take: Uses only a share of its examples (`0.1`) or a count (`5000`; `1` is one example). A hash of their content
            picks them, after the holdout, so a smaller `take` is a subset of every larger one.
        max_passes: After this many passes over it, which may be a fraction, its weight goes to the other sources.
        packing: The top-level key, for this source alone.
        overflow: Likewise.
        on_error: Likewise.
        keep_columns: Columns to store unchanged, for `pipe.examples` and `ReadRows`.
        transform: A function of yours, as `module:function`, which gets each record first.
        exclude: Files that list the examples to leave out, by their file and record or by a kept column.
        attach: Files that give the examples further columns, for the collator's fields and for `where`.
    """

    path: str | tuple[str, ...]
    name: str | None = None
    weight: Weight | None = None
    take: Positive | Probability | None = None
    max_passes: Positive | Weight | None = None
    packing: PackingMode | None = None
    overflow: Overflow | None = None
    on_error: OnError | None = None
    keep_columns: tuple[str, ...] = ()
    transform: str | None = None
    exclude: Lists = ()
    attach: Lists = ()

    def __post_init__(self) -> None:
        ReadOptions.__post_init__(self)
        EncodeOptions.__post_init__(self)
        for key in ("exclude", "attach"):
            object.__setattr__(self, key, as_lists(getattr(self, key)))
        if self.max_passes == 0:
            raise ConfigError("max_passes: found 0, expected more. To leave the source out, give it the weight 0.")

    @property
    def listed_paths(self) -> list[str]:
        """Those of `exclude` and `attach`."""
        return [each.path for each in (*as_lists(self.exclude), *as_lists(self.attach))]

    @property
    def paths(self) -> tuple[str, ...]:
        """`path`, which may be one or several."""
        return (self.path,) if isinstance(self.path, str) else self.path

    @property
    def label(self) -> str:
        """What the schedule and the report call it. It is one line, and has no secret of a URL."""
        return shown(self.name or ", ".join(self.paths))


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """A share of each training source, sources of its own, or both.

    Args:
        holdout: The share of each training source to hold out, such as `0.01`.
        holdout_by: `prompt` keeps all answers to one prompt on one side. `record` parts them, which suits data with few
            prompts.
        sources: Separate validation sources.
        batch_size: By default, the same as for training.
    """

    holdout: Probability | None = None
    holdout_by: Literal["prompt", "record"] = "prompt"
    sources: tuple[SourceConfig | str, ...] = ()
    batch_size: BatchSize | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", _spelled_out(self.sources))
        if self.holdout is None and not self.sources:
            raise ConfigError("validation: expected holdout or sources. Give one of them, or both.")
        if self.holdout in (0, 1):
            raise ConfigError(f"validation.holdout: found {self.holdout}, expected a share between 0 and 1, as 0.01.")


class SplitSource(NamedTuple):
    """What a split reads of one source.

    Attributes:
        number: Its place among the training sources, or among all validation sets.
        holdout: The share that parts it between training and validation, if any does.
    """

    number: int
    source: SourceConfig
    holdout: float | None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keys that `Pipeline.from_source` takes too.

    Args:
        batch_size: The rows in the global batch, over all hosts and microbatches.
        packing: `whole` packs whole examples, `concat` joins all and cuts them into rows, and `none` puts one in each
            row. The default is `whole`, or `concat` in wrap mode.
        overflow: What happens to an example that does not fit a row. The default is `split` for plain text, and
            otherwise `error`.
        seed: An epoch's order depends only on this and on the epoch's number.
        shuffle: False stays as close to the order of the data as packing allows.
        epochs: Null repeats without end, and is the default when `max_tokens` is set.
        epoch_end: `continue` completes an epoch's last batch from the next epoch, and `pad` with filler rows.
        max_tokens: Ends the run with the step that reaches this many tokens, such as `2e12`.
        skip: A list of skips, each `{step, batches}`.
        allow_changes: Which of `length`, `weights` and `sources` may change on resume.
    """

    batch_size: BatchSize
    packing: PackingMode | None = None
    overflow: Overflow | None = None
    seed: Seed = 0
    shuffle: bool = True
    epochs: Positive | None = 1
    epoch_end: EpochEnd = "continue"
    max_tokens: TokenCount | None = None
    skip: tuple[SkipConfig, ...] = ()
    allow_changes: tuple[Change, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip", tuple(sorted(self.skip, key=lambda skip: skip.step)))
        for one, other in itertools.pairwise(self.skip):
            if one.step == other.step:
                raise ConfigError(f"skip: found two entries for step {one.step}. Make them one, with all the batches.")


@dataclass(frozen=True, kw_only=True)
class Config(RunOptions):
    """Paths are relative to the configuration's file, or for a dict to the working folder.

    Args:
        sources: A list of paths, or of entries with the keys of a source.
        collator: The `name` of a collator, by default `causal_lm`, and its options.
        tokenizer: A name, or a mapping with the keys below. Records of `input_ids` need none, and a model with several
            text encoders takes a list.
        processor: Likewise, for images, audio and video. It brings its own tokenizer.
        validation: A holdout, separate sources, or both.
        mix: How several sources are mixed.
        deduplicate: Keeps only the first of the training examples that have the same tokens and loss, over all sources.
        decontaminate: Files of benchmarks. A training example that shares a long run of words with one of their records
            is left out.
        on_error: `stop` ends at a broken record, and `skip` leaves it out and counts it.
        source_ids: Adds the array `source_ids`, which has each row's index in `sources`, or -1 for a filler row.
        cache: The folder or URL for stores and plans.
        disk_cache_gb: What each host may keep on its disk of stores that are in a bucket. The default is half of the
            free space, up to 100, and 0 turns it off. It changes no batch.
        storage_options: What fsspec needs to reach URLs, such as an endpoint. It is never written to the cache or a
            position.
    """

    sources: tuple[SourceConfig | str, ...]
    collator: dict[str, Any]
    tokenizer: TokenizerOptions | str | tuple[TokenizerOptions | str, ...] | Any = None
    processor: ProcessorOptions | str | Any = None
    validation: ValidationConfig | None = None
    mix: MixConfig = field(default_factory=MixConfig)
    deduplicate: bool = False
    decontaminate: Lists = ()
    on_error: OnError = "stop"
    source_ids: bool = False
    cache: str = ".oneshape"
    disk_cache_gb: Annotated[float, Between(0)] | None = None
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    base: str = field(default="", init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "sources", _spelled_out(self.sources))
        if isinstance(self.tokenizer, str):
            named = None if self.tokenizer.lower() == "none" else TokenizerOptions(name=self.tokenizer)
            object.__setattr__(self, "tokenizer", named)
        if not isinstance(self.processor, ProcessorOptions | None):
            object.__setattr__(self, "processor", ProcessorOptions(name=self.processor))
        if self.processor and self.tokenizer is not None:
            raise ConfigError("found both tokenizer and processor, but a processor brings its own. Remove tokenizer.")
        if not self.sources:
            raise ConfigError("sources: found an empty list, expected at least one entry with a path.")
        self.stages()

    @property
    def tokenizers(self) -> list[TokenizerOptions]:
        """`tokenizer`, which is a list for a model with several text encoders."""
        listed = self.tokenizer if isinstance(self.tokenizer, tuple) else [self.tokenizer]
        return [
            each if isinstance(each, TokenizerOptions) else TokenizerOptions(name=each)
            for each in listed
            if each is not None
        ]

    def sources_of(self, split: str) -> list[SourceConfig]:
        """The sources that `train`, `validation` or `validation/NAME` reads."""
        return [part.source for part in self.parts_of(split)]

    def all_sources(self) -> list[SourceConfig]:
        """Those of training, and validation's own."""
        return [*_spelled_out(self.sources), *_spelled_out(self.validation.sources if self.validation else ())]

    def parts_of(self, split: str) -> list[SplitSource]:
        """What a split reads. Validation has the holdouts of the training sources first, and then its own sources."""
        holdout = self.validation.holdout if self.validation else None
        trained = [SplitSource(number, source, holdout) for number, source in enumerate(_spelled_out(self.sources))]
        if split == "train":
            return trained
        parts = trained if holdout else []
        own = _spelled_out(self.validation.sources) if self.validation else ()
        parts = parts + [SplitSource(number, source, None) for number, source in enumerate(own, len(parts))]
        names = [f"validation/{part.source.label}" for part in parts]
        if not parts and str(split).partition("/")[0] == "validation":
            raise ConfigError("there is no validation split. Add `validation: {holdout: 0.01}`, or sources for it.")
        if split == "validation":
            return parts
        if split not in names:
            raise ConfigError(f"split: found {split!r}. {suggest(split, ['train', 'validation', *names])}")
        if names.count(split) > 1:
            raise ConfigError(f"split: several validation sets are called {split!r}. Give each source its own name.")
        return [parts[names.index(split)]]

    def stages(self) -> Stages:
        """Where each stage of training starts, and the weight of every source in it."""
        sources = self.sources_of("train")
        return self.mix.stages([source.label for source in sources], [source.weight for source in sources])


def load_config(config: str | os.PathLike[str] | Mapping[str, Any], /, **overrides: Any) -> Config:
    """Reads and checks a configuration. Overrides replace its top-level keys."""
    if isinstance(config, Mapping):
        loaded, base = _built({**config, **overrides}), os.getcwd()
    else:
        try:
            loaded = _built({**_read_yaml(config), **overrides})
        except ConfigError as error:
            raise ConfigError(f"{os.fspath(config)}: {error}") from None
        base = os.path.dirname(os.path.abspath(config))
    object.__setattr__(loaded, "base", base)
    return loaded


def _built(keys: dict[str, Any]) -> Config:
    """A budget of tokens takes the place of the default of one epoch."""
    return build(Config, keys if keys.get("max_tokens") is None else {"epochs": None} | keys, "")


def _spelled_out(sources: tuple[SourceConfig | str, ...]) -> tuple[SourceConfig, ...]:
    return tuple(SourceConfig(path=source) if isinstance(source, str) else source for source in sources)


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, where YAML would keep the last, and reads 1e-3 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: the key {key.value!r} stands twice. Keep one.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def _read_yaml(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    try:
        with open(path, "rb") as file:
            values = yaml.load(file, _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration: {error.strerror}.") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"this is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, Mapping):
        raise ConfigError("expected a mapping with the keys sources, collator and batch_size.")
    return values
