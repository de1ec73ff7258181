"""The options of a family that a configuration's tokenizer or processor knows, so that the user need not give them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oneshape.collators.base import Collator, option_names
from oneshape.collators.registry import make
from oneshape.core.errors import ConfigError


class ProcessorFacts(NamedTuple):
    """What a processor tells of the examples that it makes, under the names of the families' options.

    Attributes:
        name: That of its class.
        options: Token ids and the like, which mean the same to every family.
        patches: The sizes of its patches, which mean something else to a family that takes no grids.
        layout: How it gives images: as `tiles`, or as patches with `grids` or with `positions`. None if it takes none.
        tiles: Works out the size and the tokens of a tile.
        tiling: Works out all options of `auto`, or refuses.
        pixels: The means and the standard deviations by which it normalises.
    """

    name: str
    options: Mapping[str, Any]
    patches: Mapping[str, Any]
    layout: str | None
    tiles: Callable[[], Mapping[str, Any]]
    tiling: Callable[[], Mapping[str, Any]]
    pixels: Mapping[str, Any]


def configured(
    family: type[Collator],
    given: Mapping[str, Any],
    tokenizers: Sequence[Mapping[str, int]],
    processor: ProcessorFacts | None,
) -> Collator:
    """The collator with the options that the user has `given`. The rest come from the tokenizers' special ids."""
    wanted = option_names(family)
    found = _of_processor(family, wanted, given, processor) if processor else {}
    if _is_shaped_by_processor(family) and not (processor or {"image_size", "image_token_id"} <= given.keys()):
        raise ConfigError(f"{family.name} takes its shape from a processor. Set the configuration's `processor`.")
    found |= tokenizers[0] if tokenizers else {}
    if len(tokenizers) > 1:
        if "prompt_length" not in wanted:
            raise ConfigError(f"tokenizer: found a list, but {family.name} has one text encoder. Name one.")
        found["pad_id"] = [ids.get("pad_id", 0) for ids in tokenizers]
    found = {name: value for name, value in found.items() if name in wanted and value is not None}
    return make(family, found | dict(given), "collator")


def _of_processor(
    family: type[Collator], wanted: list[str], given: Mapping[str, Any], processor: ProcessorFacts
) -> dict[str, Any]:
    if family._text_only:
        raise ConfigError(f"processor: {family.name} takes only text. Set `tokenizer`, or another collator.")
    layout = "grids" if "spatial_merge_size" in wanted else "positions" if "max_soft_tokens" in wanted else "tiles"
    found = {**processor.options, **(processor.patches if layout != "tiles" else {})}
    if given.get("pixel_dtype") == "uint8":
        found |= processor.pixels
    elif hasattr(family, "_usual_normalization") and (keys := sorted(processor.pixels.keys() & given.keys())):
        raise ConfigError(
            f"collator.{keys[0]}: it normalises bytes, but with floats the processor does that. Set it in "
            "processor.images_kwargs, or set pixel_dtype: uint8."
        )
    if _is_shaped_by_processor(family):
        found |= {"image_start_token_id": None, "image_end_token_id": None, **processor.tiling()}
    elif processor.layout == "tiles" and "image_seq_length" in wanted:
        found |= processor.tiles()
        if found["image_seq_length"] is None and "image_seq_length" not in given:
            raise ConfigError(
                f"processor: the tiles of a {processor.name} take differing numbers of tokens. Use the collator auto."
            )
        if "max_doclm_images" in wanted and "max_images" not in given and isinstance(given.get("length"), int):
            found["max_tiles"] = max(1, given["length"] // (found["image_seq_length"] or 1))
    elif processor.layout not in (None, layout) and family.name != Collator.name:
        raise ConfigError(
            f"processor: a {processor.name} does not make the examples of {family.name}. Choose the family of your "
            "model; or give processed examples, and no processor."
        )
    return found


def _is_shaped_by_processor(family: type[Collator]) -> bool:
    return getattr(family, "_shaped_by_processor", False)
