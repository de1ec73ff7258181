"""Loads the processor of a configuration, and learns the options of the collator by trying it."""

import copy
import functools
import json
import os
import reprlib
from collections import Counter
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.needs import ProcessorFacts
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.media.expansion import Expander
from oneshape.media.libraries import load

# Each option, and the tokens that processors use for it.
_TOKENS = {
    "vision_start_token_id": ("<|vision_start|>",),
    "vision_end_token_id": ("<|vision_end|>",),
    "audio_start_token_id": ("<|audio_start|>",),
    "audio_end_token_id": ("<|audio_end|>",),
    "image_start_token_id": ("<|begin_of_image|>", "<img>", "<start_of_image>", "<|image>"),
    "image_end_token_id": ("<|end_of_image|>", "</img>", "<end_of_image>", "<image|>"),
    "video_start_token_id": ("<|begin_of_video|>",),
    "video_end_token_id": ("<|end_of_video|>",),
    "decoder_start_token_id": ("<|startoftranscript|>",),
}
_PATCHES = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "spatial_merge_size": "merge_size",
}
_POSITIONED = ("patch_size", "pooling_kernel_size", "max_soft_tokens")
_OWN = ("image_token_id", "video_token_id", "audio_token_id", "n_window", "position_id_per_seconds")
# A small image, a wide one, and one that is larger than any processor keeps.
_SIZES = ((60, 90), (400, 1000), (2100, 2100))
_NOT_PASSED_ON = ("input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "tiles_per_image")
_OF_IMAGES = ("image_sizes", "batch_num_images")
_FAMILIES = {
    "labels": "paligemma",
    "image_position_ids": "gemma4",
    "image_grid_thw": "of your model, such as qwen2vl",
}


def load_processor(options: ProcessorOptions, base: str) -> Any:
    """The processor of a configuration whose paths are relative to `base`."""
    processor = _pretrained(options, base) if isinstance(options.name, str) else options.name
    if not hasattr(getattr(processor, "tokenizer", None), "all_special_ids"):
        found = options.name if isinstance(options.name, str) else processor
        raise ConfigError(
            f"processor: found {reprlib.repr(found)}, expected a processor of transformers, with a tokenizer and a "
            "part for images or audio. For a model of text alone, set `tokenizer` instead."
        )
    if options.chat_template is not None:
        processor = copy.copy(processor)
        processor.chat_template = _template(options.chat_template, base)
    return processor


def describe(processor: Any) -> str:
    """A hash of the processor's settings, without its tokenizer, and with nothing of where it was loaded from."""
    return xxhash.xxh3_64_hexdigest(json.dumps(_portable(processor.to_dict()), sort_keys=True, default=str).encode())


def processor_facts(processor: Any, options: ProcessorOptions) -> ProcessorFacts:
    """What the processor knows of a collator's options."""
    added = processor.tokenizer.get_added_vocab()
    found = {name: next((added[each] for each in tokens if each in added), None) for name, tokens in _TOKENS.items()}
    found |= {name: getattr(processor, name, None) for name in _OWN}
    images = getattr(processor, "image_processor", None)
    patches = {name: options.images_kwargs.get(key, getattr(images, key, None)) for name, key in _PATCHES.items()}
    if (extractor := getattr(processor, "feature_extractor", None)) is not None:
        found["num_mel_bins"] = getattr(extractor, "feature_size", None)
        found["max_source_positions"] = getattr(extractor, "nb_max_frames", 0) // 2 or None
    text, arrays = ("", {}) if images is None else _trial(processor, options, "image")
    if options.videos_kwargs:
        _trial(processor, options, "video")
    videos = getattr(processor, "video_processor", None)
    pixels = _normalization("image", images, options.images_kwargs)
    pixels |= _normalization("video", videos, options.videos_kwargs)
    layout = None if images is None else "grids" if "image_grid_thw" in arrays else "tiles"
    if "image_position_ids" in arrays:
        layout, kwargs = "positions", options.images_kwargs
        patches = {key: kwargs.get(key, getattr(images, key, None)) for key in _POSITIONED}
        patches["max_video_soft_tokens"] = options.videos_kwargs.get(
            "max_soft_tokens", videos and videos.max_soft_tokens
        )

    def tiles() -> dict[str, Any]:
        if np.ndim(arrays.get("pixel_values", 0)) != 4:
            raise ConfigError(f"processor: a {type(processor).__name__} gives no tiles. Choose your model's family.")
        count, _, height, width = arrays["pixel_values"].shape
        placeholder, ids = _placeholder_of(processor, text)
        each, rest = divmod(ids.count(placeholder), count)
        size = height if height == width else (height, width)
        return {"image_size": size, "image_seq_length": None if rest else each, "image_token_id": placeholder}

    tiling = functools.partial(_tiling_options, processor, options)
    return ProcessorFacts(type(processor).__name__, found, patches, layout, tiles, tiling, pixels)


def _normalization(kind: str, part: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The mean and the standard deviation that a part of the processor uses."""
    if part is None:
        return {}
    mean, std, used = (kwargs.get(key, getattr(part, key, None)) for key in ("image_mean", "image_std", "do_normalize"))
    values: Any = zip(("mean", "std"), (mean, std) if used else (0.0, 1.0), strict=True)
    return {f"{kind}_{name}": tuple(np.broadcast_to(value, 3).tolist()) for name, value in values}


def _trial(processor: Any, options: ProcessorOptions, kind: str) -> tuple[str, dict[str, Any]]:
    item = {"kind": kind, "size": [224, 224], "ticks": [0, 1, 2, 3], "end": 4, "tick": [1, 2]}
    try:
        return Expander(processor, options).stand_in(item)
    except DataError as error:
        raise ConfigError(f"processor: {error} Check {kind}s_kwargs.") from error


def _portable(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    local = ("name_or_path", "commit_hash", "auto_map")
    return {key: _portable(item) for key, item in value.items() if not str(key).endswith(local)}


def _pretrained(options: ProcessorOptions, base: str) -> Any:
    from transformers import AutoProcessor

    path = os.path.join(base, os.path.expanduser(options.name))
    if not os.path.isdir(path) and options.name.startswith((".", "/", "~")):
        raise ConfigError(
            f"processor: there is no folder {os.path.normpath(path)}. Paths are relative to the configuration."
        )
    try:
        return AutoProcessor.from_pretrained(
            path if os.path.isdir(path) else options.name,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
        )
    except Exception as error:  # transformers passes on whatever its hub client and its parsers raise.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).strip().rstrip(".")
        way_out = "Give a hub name, or a folder that save_pretrained wrote."
        if isinstance(error, ImportError):
            way_out = "Install what it names; most processors of images need torch and torchvision."
        elif "trust_remote_code" in str(error) and not options.trust_remote_code:
            way_out = "If you trust its code, set processor: {name: ..., trust_remote_code: true}."
        raise ConfigError(f"processor: cannot load {options.name!r}: {reason}. {way_out}") from error


def _template(given: str, base: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        with open(os.path.join(base, os.path.expanduser(given)), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"processor.chat_template: cannot read {given!r}: {reason}. Give Jinja or a file.") from None


def _placeholder_of(processor: Any, replacement: str) -> tuple[int, list[int]]:
    """The token that features replace, which is not always the one that marks an image, and the ids of an image."""
    ids = processor.tokenizer(replacement, add_special_tokens=False)["input_ids"]
    special = Counter(token for token in ids if token in processor.tokenizer.added_tokens_decoder) or Counter(ids)
    named = getattr(processor, "image_token_ids", None) or [getattr(processor, "image_token_id", None)]
    return max(special, key=lambda token: (special[token], token == named[0])), ids


def _tiling_options(processor: Any, options: ProcessorOptions) -> dict[str, Any]:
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
    placeholder, largest = _placeholder_of(processor, trials[-1][0])
    counts = [_placeholder_of(processor, text)[1].count(placeholder) for text, _ in trials]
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
