"""From MaxText's settings and a configuration to pipelines. Where both say a thing, they must agree."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from oneshape.adapters.maxtext.forms import Form
from oneshape.batches.filling import SKIPPED, SOURCE_IDS
from oneshape.config import SourceConfig, load_config
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.core.errors import ConfigError
from oneshape.pipeline import Pipeline
from oneshape.text.tokenizer import load_tokenizer

# MaxText saves an iterator only under this dataset_type, which in turn needs names of files.
_OWN_DATA = {"dataset_type": "grain", "grain_train_files": "oneshape", "grain_eval_files": "oneshape"}
_OTHER_DATA = ("grain_train_mixture_config_path", "hf_path", "hf_train_files", "hf_eval_files", "dataset_name")

_FALLBACK_TOKENIZER = "tokenizers/tokenizer.llama2"

_TEXT_ONLY = "oneshape feeds MaxText text and images, for next-token prediction"
_TEMPLATE = "give the template as `tokenizer: {name: ..., chat_template: ...}` in the configuration"
# Each setting, its default, and why no other value will do.
_REFUSED = {
    "use_audio": (False, _TEXT_ONLY),
    "training_objective": ("causal_lm", _TEXT_ONLY),
    "enable_diloco": (False, "batches have no axis of replicas"),
    "colocated_python_data_input": (False, "batches are filled in the process that runs the trainer"),
    "expansion_factor_real_data": (-1, "each host reads only its own rows, and any number of hosts can resume"),
    "num_data_replicas_per_process": (1, "a process has one pipeline"),
    "reuse_example_batch": (0, "it would train on one batch"),
    "add_eos": (True, "every document ends with EOS, unless its source holds token ids"),
    "chat_template": ("", _TEMPLATE),
    "chat_template_path": ("", _TEMPLATE),
}
_MAIN_ONLY = "only MaxText's main trainer has that, which is --trainer pre_train"
_POST_TRAINING_REFUSES = (
    *("use_multimodal", "enable_rampup_batch_size", "elastic_enabled", "elastic_simulate_job_devices"),
    *("enable_emergency_checkpoint", "enable_multi_tier_checkpointing"),
)
_FAMILIES = {"pre_train": ("causal_lm", "gemma3"), "dpo": ("padded_pairs",)}
# Each setting, its default, the configuration's key for it, and what that key becomes, if not the setting's value.
_SHARED = (
    ("num_epoch", 1, "epochs", None),
    ("data_shuffle_seed", 0, "seed", None),
    ("enable_data_shuffling", True, "shuffle", None),
    ("packing", True, "packing", {False: "none"}),
    ("grain_packing_type", "first_fit", "packing", {"concat_then_split": "concat", "best_fit": "whole"}),
    ("use_truncation", True, "overflow", {False: "split"}),
)


def with_own_data(arguments: Sequence[str]) -> list[str]:
    """MaxText's arguments, and after them those that make room for oneshape. Refuses any that name other data."""
    for name, value in _named(arguments).items():
        if name in (*_OWN_DATA, *_OTHER_DATA) and value != _OWN_DATA.get(name):
            raise ConfigError(f"{name}={value}: the data is what the configuration's `sources` name. Leave it out.")
    return [*arguments, *(f"{name}={value}" for name, value in _OWN_DATA.items())]


def is_elastic(keys: Mapping[str, Any]) -> bool:
    """Whether these settings are those of a job that may be resized."""
    return bool(keys.get("elastic_enabled") or keys.get("elastic_simulate_job_devices"))


def trained_rows(settings: Any) -> int:
    """The rows of one step, without those that MaxText adds to keep its batch size after a resize."""
    return getattr(settings, "logical_global_batch_size_to_train_on", 0) or settings.global_batch_size_to_train_on


class Data:
    """A configuration, of which MaxText's settings supply a part.

    Attributes:
        model_tokenizers: The `tokenizer_path` that MaxText takes for each `model_name` if it is given none.
    """

    def __init__(
        self, config: str | os.PathLike[str] | Mapping[str, Any], arguments: Sequence[str], program: str = "pre_train"
    ) -> None:
        self._config, self._named, self.program = config, _named(arguments), program
        self.model_tokenizers: Mapping[str, str] = {}
        self.name = "the configuration" if isinstance(config, Mapping) else os.fspath(config)
        # A mistake in it should not wait for MaxText to start.
        self._loaded = load_config(config, batch_size=1, collator={})
        self._keys = config if isinstance(config, Mapping) else yaml.safe_load(Path(config).read_bytes())
        self._options = load_config(config, batch_size=1).collator if "collator" in self._keys else {}
        if self._options.get("share_prefixes"):
            raise ConfigError(
                "collator.share_prefixes: MaxText masks its attention by segment ids alone, which cannot describe "
                "shared tokens. Leave it out."
            )
        families = _FAMILIES.get(program, ("causal_lm",))
        if "layout" not in self._options and (name := self._options.get("name", families[0])) not in families:
            raise ConfigError(f"collator.name: found {name}, but MaxText's {program} takes {' or '.join(families)}.")

    def check(self, settings: Any) -> None:
        """Refuses the settings that oneshape cannot follow."""
        refused = _REFUSED | ({} if self.program == "dpo" else {"use_dpo": (False, "pairs need --trainer dpo")})
        refused |= dict.fromkeys(_POST_TRAINING_REFUSES * (self.program != "pre_train"), (False, _MAIN_ONLY))
        for name, (default, reason) in refused.items():
            if (value := getattr(settings, name, default)) != default and value is not None:
                raise ConfigError(f"MaxText's {name}={value} is not supported: {reason}. Leave it out.")
        if settings.enable_rampup_batch_size and settings.per_device_batch_size_start < 1:
            raise ConfigError("MaxText's per_device_batch_size_start below 1 is not supported. Start at 1 or more.")

    def training(self, settings: Any, form: Form | None = None, rows: int | None = None) -> Pipeline:
        """The training split, in batches of MaxText's full size or, during ramp-up, of `rows`."""
        form = form or Form(settings)
        if rows is not None:
            return self._pipeline(settings, form, "train", rows)
        rows = trained_rows(settings)
        # The size of an elastic job's batch may follow its devices.
        if self._keys.get("batch_size", rows) != rows and not settings.elastic_enabled:
            cause = f"per_device_batch_size={settings.per_device_batch_size:g}"
            cause += f", which gives {rows} rows over all devices and accumulation steps,"
            raise self._conflict(cause, "batch_size", self._keys["batch_size"])
        pipe = self._pipeline(settings, form, "train", rows)
        if pipe.tokenizer is not None:
            self._check_tokenizer(pipe.tokenizer, settings)
        return pipe

    def validation(self, settings: Any, form: Form) -> Pipeline:
        """The validation split, in batches of MaxText's size for evaluation."""
        rows = settings.global_batch_size_to_eval_on
        pipe = self._pipeline(settings, form, "validation", rows)
        if pipe.batch_size != rows:
            cause = f"eval_per_device_batch_size={settings.eval_per_device_batch_size:g}, which gives {rows} rows,"
            raise self._conflict(cause, "validation.batch_size", pipe.batch_size)
        return pipe

    def _pipeline(self, settings: Any, form: Form, split: str, rows: int) -> Pipeline:
        keys = self._shared(settings, sources := self._loaded.sources_of(split))
        for source in sources:
            self._check_source(source, settings)
        options = {"name": form.family} | dict(self._options)
        if options["name"] != form.family and "layout" not in self._options:
            raise self._conflict(f"use_multimodal={settings.use_multimodal}", "collator.name", options["name"])
        for key, (value, cause) in form.needed().items():
            if options.setdefault(key, value) != value:
                raise self._conflict(cause, f"collator.{key}", options[key])
        pipe = Pipeline.from_config(self._config, split, batch_size=rows, collator=options, **keys)
        if ignored := sorted(pipe.spec.keys() - {*form.read, "row_mask", SOURCE_IDS, SKIPPED}):
            raise ConfigError(
                f"collator: found {', '.join(ignored)} in its batches, which MaxText's loss would ignore. "
                "Leave out the option that adds it."
            )
        form.row_spec(pipe)
        return pipe

    def _shared(self, settings: Any, sources: Sequence[SourceConfig]) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for name, default, key, meanings in _SHARED:
            found = getattr(settings, name)
            if key not in keys and self._given(settings, name, default) and (meanings is None or found in meanings):
                keys[key] = found if meanings is None else meanings[found]
                if key in self._keys and getattr(self._loaded, key) != keys[key]:
                    raise self._conflict(f"{name}={found}", key, self._keys[key])
                for source in sources:
                    if (own := getattr(source, key, None)) not in (None, keys[key]):
                        raise self._conflict(f"{name}={found}", f"{key} of {source.label}", own)
        return keys

    def _check_source(self, source: SourceConfig, settings: Any) -> None:
        if self._given(settings, "add_bos", True) and (source.add_bos is not False) != settings.add_bos:
            raise self._conflict(f"add_bos={settings.add_bos}", f"add_bos of {source.label}", source.add_bos)
        if settings.use_sft and (source.loss_on != "all") != settings.sft_train_on_completion_only:
            cause = f"sft_train_on_completion_only={settings.sft_train_on_completion_only}"
            raise self._conflict(cause, f"loss_on of {source.label}", source.loss_on)

    def _check_tokenizer(self, tokenizer: Any, settings: Any) -> None:
        name = tokenizer.name_or_path
        # Added tokens are left to the check of each batch: Gemma 3 has one that lies past its text model's embedding.
        if tokenizer.vocab_size > settings.vocab_size:
            raise ConfigError(
                f"tokenizer: {name} has {tokenizer.vocab_size} tokens, but MaxText's "
                f"vocab_size={settings.vocab_size}. Use the model's tokenizer, or raise vocab_size."
            )
        if (path := self._models_tokenizer(settings)) in (None, name):
            return
        way_out = f"Give the configuration the model's tokenizer or, if {name} is that, set tokenizer_path={name}."
        try:
            other = load_tokenizer(TokenizerOptions(name=path), os.getcwd())
        except ConfigError as error:
            reason = f"cannot be compared with {name}, the tokenizer of {self.name}"
            raise ConfigError(f"MaxText's tokenizer_path={path} {reason}. {way_out} ({error})") from None
        if not _same_ids(tokenizer, other):
            reason = f"gives ids another meaning than {name}, the tokenizer of {self.name}"
            raise ConfigError(f"MaxText's tokenizer_path={path} {reason}. {way_out}")

    def _models_tokenizer(self, settings: Any) -> str | None:
        """MaxText's `tokenizer_path`, unless it is a default that says nothing of the model that is trained."""
        path = getattr(settings, "tokenizer_path", None)
        if not path or self._named.get("tokenizer_path"):
            return path or None
        if path == self.model_tokenizers.get(getattr(settings, "model_name", "")):
            # A model that starts from random weights may have any tokenizer.
            trained = settings.model_name != "default" and (
                settings.load_parameters_path or settings.load_full_state_path
            )
            return path if trained else None
        return None if path.endswith(_FALLBACK_TOKENIZER) else path

    def _given(self, settings: Any, name: str, default: Any) -> bool:
        return name in self._named or getattr(settings, name) != default

    def _conflict(self, cause: str, key: str, found: Any) -> ConfigError:
        said = "not set" if found is None and key not in self._keys else "null" if found is None else found
        return ConfigError(f"MaxText's {cause} contradicts {self.name}, where {key} is {said}. Make them agree.")


def _named(arguments: Sequence[str]) -> dict[str, str]:
    return dict(argument.split("=", 1) for argument in arguments if "=" in argument)


def _same_ids(*tokenizers: Any) -> bool:
    """Whether two tokenizers have one vocabulary. The files of one model differ in the tokens that they add to it."""
    if not all(hasattr(each, "get_added_vocab") for each in tokenizers):
        return False
    added = {index for each in tokenizers for index in each.get_added_vocab().values()}
    one, other = ({item for item in each.get_vocab().items() if item[1] not in added} for each in tokenizers)
    return one == other
