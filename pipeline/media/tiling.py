"""What the collator `auto` learns of a processor by trying it, and what it refuses."""

from collections import Counter
from typing import Any

import numpy as np

from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import ConfigError
from oneshape.media.expansion import Expander
from oneshape.media.extra import load

# A small image, a wide one, and one that is larger than any processor keeps.
_SIZES = ((60, 90), (400, 1000), (2100, 2100))
_NOT_PASSED_ON = ("input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "tiles_per_image")
_OF_IMAGES = ("image_sizes", "batch_num_images")
_FAMILIES = {
    "labels": "paligemma",
    "image_position_ids": "gemma4",
    "image_grid_thw": "of your model, such as qwen2vl",
}


def placeholder_of(processor: Any, replacement: str) -> tuple[int, list[int]]:
    """The token that features replace, which is not always the one that marks an image, and the ids of an image."""
    ids = processor.tokenizer(replacement, add_special_tokens=False)["input_ids"]
    special = Counter(token for token in ids if token in processor.tokenizer.added_tokens_decoder) or Counter(ids)
    named = getattr(processor, "image_token_ids", None) or [getattr(processor, "image_token_id", None)]
    return max(special, key=lambda token: (special[token], token == named[0])), ids


def tiling_options(processor: Any, options: ProcessorOptions) -> dict[str, Any]:
    """The options of `auto`. A chat of two images, run as a whole, must come out as it does image by image."""
    expander, name = Expander(processor, options), type(processor).__name__
    if (token := expander.token("image")) is None:
        raise _refusal(name, "takes no images")
    images = [load("PIL.Image").new("RGB", size[::-1]) for size in _SIZES[:2]]
    chat = f"{token} and {token}"
    try:
        whole = processor(text=[chat], images=[images], images_kwargs=dict(options.images_kwargs))
    except Exception as error:  # A processor may be anyone's code.
        raise _refusal(name, f"fails on a chat of two images ({error})") from error
    for key, family in _FAMILIES.items():
        if key in whole:
            raise _refusal(name, f"gives {key}", f"Use the family {family}")
    ids, types = np.asarray(whole["input_ids"][0]), {}
    for key in sorted(whole.keys() - {*_NOT_PASSED_ON, *_OF_IMAGES}):
        if not key.endswith("token_type_ids") or np.shape(whole[key][0]) != ids.shape:
            raise _refusal(name, f"gives {key}, whose meaning for packed examples is not known")
        pairs = set(zip(ids.tolist(), np.asarray(whole[key][0]).tolist(), strict=True))
        if len(pairs) > len(set(ids.tolist())):
            raise _refusal(name, f"gives {key} that do not follow from the tokens' ids")
        types[key] = {token: kind for token, kind in sorted(pairs) if kind}
    items = [{"kind": "image", "size": list(size)} for size in _SIZES]
    texts = [expander.stand_in(item, among_others=True)[0] for item in items[:2]]
    if processor.tokenizer(expander.expand(chat, items[:2], texts)[0])["input_ids"] != ids.tolist():
        raise _refusal(name, "expands the images of a chat in another way than it does one by one")
    trials = [expander.stand_in(item) for item in items]
    shapes: list[Any] = [arrays["pixel_values"].shape if "pixel_values" in arrays else () for _, arrays in trials]
    if any(len(shape) != 4 or shape[1] != 3 for shape in shapes):
        raise _refusal(name, f"gives pixel_values of shape {list(shapes[0])}, which are not tiles")
    placeholder, largest = placeholder_of(processor, trials[-1][0])
    counts = [placeholder_of(processor, text)[1].count(placeholder) for text, _ in trials]
    each = {count / shape[0] for count, shape in zip(counts, shapes, strict=True)}
    height, width = np.max(shapes, axis=0)[2:].tolist()
    nested = "image" if "image_sizes" in whole else "example" if len(whole["pixel_values"]) == 1 else None
    return {
        "image_token_id": placeholder,
        "image_size": height if height == width else (height, width),
        "ragged": len({shape[2:] for shape in shapes}) > 1,
        "image_seq_length": counts[0] // shapes[0][0] if len(each) == 1 else None,
        "image_fields": {key: np.shape(trials[0][1][key])[1:] for key in _OF_IMAGES if key in whole},
        "token_types": types,
        "nested": nested if _axes(whole["pixel_values"]) == 5 else None,
        **_markers(processor, largest, placeholder),
    }


def _markers(processor: Any, ids: list[int], placeholder: int) -> dict[str, int]:
    """The special tokens just before an image's first placeholder and just after its last."""
    places, special = np.flatnonzero(np.equal(ids, placeholder)), processor.tokenizer.added_tokens_decoder
    around = {"image_start_token_id": places[0] - 1, "image_end_token_id": places[-1] + 1}
    return {name: ids[at] for name, at in around.items() if 0 <= at < len(ids) and ids[at] in special}


def _axes(value: Any) -> int:
    return 1 + _axes(value[0]) if isinstance(value, list | tuple) else value.ndim


def _refusal(name: str, reason: str, way_out: str = "Write a family of your own") -> ConfigError:
    return ConfigError(f"processor: auto cannot serve a {name}, which {reason}. {way_out}.")
