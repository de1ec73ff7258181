"""The options of a family that a configuration's tokenizer or processor knows, so that the user need not give them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oneshape.collators.base import Collator, option_names
from oneshape.collators.errors import ConfigError
from oneshape.collators.registry import make


class ProcessorFacts(NamedTuple):
    """What a processor tells of the examples that it makes, under the names of the families' options.

    Attributes:
        name: That of its class.
        options: Token ids and the like, which mean the same to every family.
        patches: The sizes of its patches, which mean something else to a family that takes no grids.
        grids: Whether it gives images as patches with a grid. None if it takes no images.
        tiles: Works out the size and the tokens of a tile.
    """

    name: str
    options: Mapping[str, Any]
    patches: Mapping[str, Any]
    grids: bool | None
    tiles: Callable[[], Mapping[str, Any]]


def configured(
    family: type[Collator],
    given: Mapping[str, Any],
    tokenizers: Sequence[Mapping[str, int]],
    processor: ProcessorFacts | None,
) -> Collator:
    """The collator with the options that the user has `given`. The rest come from the tokenizers' special ids."""
    wanted = option_names(family)
    found = _of_processor(family, wanted, given, processor) if processor else {}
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
    takes_grids = "spatial_merge_size" in wanted
    found = {**processor.options, **(processor.patches if takes_grids else {})}
    if processor.grids is False and "image_seq_length" in wanted:
        found |= processor.tiles()
        if "max_doclm_images" in wanted and "max_images" not in given and isinstance(given.get("length"), int):
            found["max_tiles"] = max(1, given["length"] // max(found["image_seq_length"], 1))
    elif processor.grids not in (None, takes_grids) and family.name != Collator.name:
        raise ConfigError(
            f"processor: a {processor.name} does not make the examples of {family.name}. Choose the family of your "
            "model; or give processed examples, and no processor."
        )
    return found
