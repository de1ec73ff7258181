"""Finds a family by its name. A family's module is imported only when it is asked for."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from oneshape.collators.base import Collator, option_names
from oneshape.collators.needs import ProcessorFacts
from oneshape.core.errors import ConfigError, suggest
from oneshape.core.options import build

_LARGEST_ROW = 2**33

_BUILT_IN = {
    "causal_lm": "causal_lm:CausalLM",
    "llm_pretrain": "causal_lm:CausalLM",
    "preference": "preference:Preference",
    "padded_pairs": "padded_pairs:PaddedPairs",
    "supervised": "supervised:Supervised",
    "auto": "tiled:Auto",
    "gemma3": "tiled:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "paligemma": "tiled:PaliGemma",
    "vita": "vita:Vita",
    "internvl": "tiled:InternVL",
    "deepseekvl2": "deepseekvl2:DeepseekVL2",
    "qwen2vl": "grids:Qwen2VL",
    "qwen2_5vl": "grids:Qwen25VL",
    "qwen3vl": "grids:Qwen3VL",
    "glm4v_moe": "grids:Glm4vMoe",
    "qwen3omni": "qwen3omni:Qwen3Omni",
    "qwen2vl_dpo": "grids:Qwen2VLDPO",
    "videoalign": "videoalign:VideoAlign",
    "llama": "llama:Llama",
    "masked_lm": "masked_lm:MaskedLM",
    "seq2seq": "seq2seq:Seq2Seq",
    "whisper": "whisper:Whisper",
    "open_sora_plan": "open_sora_plan:OpenSoraPlan",
    "unidisc": "unidisc:UniDisc",
    "bagel": "bagel:Bagel",
}


def names() -> list[str]:
    """The names that `get` knows."""
    return sorted(_BUILT_IN)


def get(name: str, /, **options: Any) -> Collator:
    """The collator of a family, such as `get("causal_lm", length=2048)`.

    A family of your own is named by where it is defined, as `"my_package.my_module:MyFamily"`.
    """
    return make(family(name), options, name)


def configured(
    kind: type[Collator],
    given: Mapping[str, Any],
    tokenizers: Sequence[Mapping[str, int]],
    processor: ProcessorFacts | None,
) -> Collator:
    """The collator with the options that the user has `given`. The rest come from the processor and the special ids."""
    found = kind.from_processor(given, processor) | dict(tokenizers[0] if tokenizers else {})
    if len(tokenizers) > 1:
        if not kind.several_tokenizers:
            raise ConfigError(f"tokenizer: found a list, but {kind.name} has one text encoder. Name one.")
        found["pad_id"] = [ids.get("pad_id", 0) for ids in tokenizers]
    found = {name: found[name] for name in option_names(kind) if found.get(name) is not None}
    return make(kind, found | dict(given), "collator")


def make(kind: type[Collator], options: Mapping[str, Any], place: str) -> Collator:
    """The collator with these options, unless its rows are larger than any host could fill."""
    collator = build(kind, options, place)
    sizes = {key: math.prod(spec.shape) * spec.dtype.itemsize for key, spec in collator.row_spec.items()}
    if sum(sizes.values()) > _LARGEST_ROW:
        key = max(sizes, key=sizes.__getitem__)
        raise ConfigError(
            f"{place}: one row would take {sum(sizes.values()) >> 30:,} GiB, with {key!r} of shape "
            f"{list(collator.row_spec[key].shape)}, expected at most {_LARGEST_ROW >> 30}. Lower length, or the "
            "option that gives that shape."
        )
    return collator


def family(name: str) -> type[Collator]:
    """The class that `get(name)` makes, for a family of your own to subclass."""
    if isinstance(name, str) and name in _BUILT_IN:
        module, _, attribute = f"oneshape.collators.families.{_BUILT_IN[name]}".partition(":")
        return getattr(importlib.import_module(module), attribute)
    module, _, attribute = str(name).partition(":")
    if not (module and attribute):
        raise ConfigError(f"unknown collator {name!r}. {suggest(name, names())}")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise ConfigError(f"cannot import the collator {name!r}: {error}. Put its module on PYTHONPATH.") from error
    if not (isinstance(found, type) and issubclass(found, Collator)):
        raise ConfigError(f"{name!r} is {found!r}, expected a subclass of oneshape.collators.Collator.")
    return found
