"""Finds a family by its name. A family's module is imported only when it is asked for."""

import importlib
import math
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oneshape.collators.base import Collator
from oneshape.core.errors import ConfigError, suggest
from oneshape.core.options import build

_LARGEST_ROW = 2**33

_BUILT_IN = {
    "causal_lm": "causal_lm:CausalLM",
    "llm_pretrain": "causal_lm:CausalLM",
    "preference": "preference:Preference",
    "padded_pairs": "padded_pairs:PaddedPairs",
    "supervised": "supervised:Supervised",
    "auto": "auto:Auto",
    "gemma3": "gemma3:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "paligemma": "paligemma:PaliGemma",
    "vita": "vita:Vita",
    "internvl": "internvl:InternVL",
    "deepseekvl2": "deepseekvl2:DeepseekVL2",
    "qwen2vl": "qwen2vl:Qwen2VL",
    "qwen2_5vl": "qwen2_5vl:Qwen25VL",
    "qwen3vl": "qwen3vl:Qwen3VL",
    "glm4v_moe": "glm4v_moe:Glm4vMoe",
    "qwen3omni": "qwen3omni:Qwen3Omni",
    "qwen2vl_dpo": "qwen2vl_dpo:Qwen2VLDPO",
    "videoalign": "videoalign:VideoAlign",
    "llama": "llama:Llama",
    "masked_lm": "masked_lm:MaskedLM",
    "seq2seq": "seq2seq:Seq2Seq",
    "whisper": "whisper:Whisper",
    "open_sora_plan": "open_sora_plan:OpenSoraPlan",
    "unidisc": "unidisc:UniDisc",
    "bagel": "bagel:Bagel",
}


_MOVED = {
    f"oneshape.collators.{module}": f"oneshape.collators.families.{module}"
    for module in (place.partition(":")[0] for place in _BUILT_IN.values())
}
"""A configuration may name a family as `oneshape.collators.llama:Llama`, so those module names lead to `families`."""


class _MovedModules:
    """The finder and the loader of the names in `_MOVED`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_MovedModules())


def names() -> list[str]:
    """The names that `get` knows."""
    return sorted(_BUILT_IN)


def get(name: str, /, **options: Any) -> Collator:
    """The collator of a family, such as `get("causal_lm", length=2048)`.

    A family of your own is named by where it is defined, as `"my_package.my_module:MyFamily"`.
    """
    return make(family(name), options, name)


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
    """The class that `get(name)` makes."""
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
