"""Runs a processor on one item at a time, which gives its arrays and the text that replaces its placeholder.

The processor is the only judge of sizes. To learn them without pixels, it gets tensors on torch's `meta` device, which
have a shape and no values. Items go in singly because a call takes one frame rate for all its videos.
"""

import copy
import importlib.util
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from oneshape.collators.needs import MediaNeeds
from oneshape.collators.signals import zeros
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.media.items import Item, sound_of
from oneshape.media.libraries import load
from oneshape.media.quick import quickened
from oneshape.records import payload

Arrays = dict[str, Any]

_PIXELS = ("pixel_values", "pixel_values_videos")
_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "labels")
# A processor that pads tiles says here which of their pixels are real. Each item alone needs no padding.
_LEFT_OUT = (*_TEXT, "text_replacement_offsets", "video_metadata", "pixel_attention_mask")
_PARTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_REMEMBERED = 1024
_BILINEAR = 2


class Expander:
    """A processor, with what it is called with, and what the family needs of its outputs."""

    def __init__(self, processor: Any, options: ProcessorOptions, needs: MediaNeeds | None = None) -> None:
        self._processor, self._needs = processor, needs or MediaNeeds()
        self._shared = {key: value for key, value in self._needs.processor_options.items() if hasattr(processor, key)}
        self._measurer = _in_torch(processor)
        self._kwargs = {"image": options.images_kwargs, "video": options.videos_kwargs}
        self._known: dict[bytes, tuple[str, dict[str, Any]]] = {}
        self._quick: dict[str, Any] = {}
        self._bytes_checked: set[str] = set()
        # OneVision cuts an image into tiles only if it is alone in its chat.
        self._minds_others = "Onevision" in type(getattr(processor, "image_processor", None)).__name__

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_known": {}, "_quick": {}}

    def token(self, kind: str) -> str | None:
        """The placeholder of this kind of media, if the processor takes it."""
        takes = getattr(self._processor, _PARTS[kind], None) is not None
        return getattr(self._processor, f"{kind}_token", None) if takes else None

    def require(self, kind: str) -> str:
        """The placeholder of a kind of media that the processor must take."""
        if (token := self.token(kind)) is None:
            raise DataError(f"a {type(self._processor).__name__} takes no {kind}. Use that of a model which does.")
        return token

    def stand_in(self, item: Item, longest: int = 0, *, among_others: bool = False) -> tuple[str, Arrays]:
        """What `process` will give, with zeros for pixels.

        Args:
            item: As it is stored.
            longest: The samples of the chat's longest sound.
            among_others: Whether the chat has several images.
        """
        sound, twice = sound_of(item), self._twice(item, among_others)
        key = payload.pack([[item.get(name) for name in ("kind", "size", "ticks", "end", "tick")], longest, twice])
        key += payload.pack(sound and sound["samples"])
        if (known := self._known.get(key)) is None:
            silence = None if sound is None else np.zeros(sound["samples"], np.float32)
            known = self._without_pixels(item, silence, longest, twice)
            self._require_bytes_serve(item["kind"])
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = known
        return known

    def process(
        self, item: Item, pixels: Any, sound: np.ndarray | None, longest: int, *, among_others: bool = False
    ) -> Arrays:
        """The arrays of a decoded item."""
        processor = self._processor if pixels is None else self._quickest(item["kind"])
        twice, as_bytes = self._twice(item, among_others), self._needs.as_bytes
        return as_arrays(self._call(processor, item, pixels, sound, longest, twice=twice, as_bytes=as_bytes)[1])

    def expand(self, text: str, items: Sequence[Item], texts: Sequence[str]) -> tuple[str, list[dict[str, Any]]]:
        """The text with each item's placeholder replaced, and for each the `span` before and the `new_span` after."""
        if not items:
            return text, []
        replacements = [
            [new for item, new in zip(items, texts, strict=True) if item["kind"] == kind] for kind in _PARTS
        ]
        expanded, places = self._processor.get_text_with_replacements([text], *replacements)
        return expanded[0], places[0]

    def _twice(self, item: Item, among_others: bool) -> bool:
        return among_others and self._minds_others and item["kind"] == "image"

    def _quickest(self, kind: str) -> Any:
        """The quick copy of the processor if it gives the same arrays for a trial, and else the processor."""
        if kind not in self._quick:
            quick, as_bytes = quickened(self._processor, _PARTS[kind]), self._needs.as_bytes
            try:
                ours, stock = (quick and self._trial(each, kind, as_bytes) for each in (quick, self._processor))
                same = quick and ours.keys() == stock.keys() and all(np.array_equal(ours[k], stock[k]) for k in stock)
            except DataError:
                same = False
            self._quick[kind] = quick if same else self._processor
        return self._quick[kind]

    def _require_bytes_serve(self, kind: str) -> None:
        """Raises unless the bytes, normalised as the family says, are the processor's own values."""
        if not self._needs.as_bytes or kind == "audio" or kind in self._bytes_checked:
            return
        floats, found = (self._trial(self._processor, kind, as_bytes) for as_bytes in (False, True))
        normalization, name = self._needs.normalization.get(kind), type(self._processor).__name__
        for key in floats.keys() & _PIXELS:
            same = normalization is not None and found[key].dtype == np.uint8
            if normalization and same:
                mean, std = (values[_channels(found[key])] for values in normalization.of_bytes())
                # Llama 4's processor computes in bfloat16.
                rounded = np.array_equal(floats[key], floats[key].astype(ml_dtypes.bfloat16))
                same = np.allclose((found[key] - mean) / std, floats[key], rtol=0, atol=0.03 if rounded else 1e-4)
            if not same:
                raise ConfigError(
                    f"collator.pixel_dtype: the bytes of a {kind}, normalised by {normalization}, are not what the "
                    f"{name} gives. Leave image_mean and image_std to the processor, or use bfloat16."
                )
        self._bytes_checked.add(kind)

    def _trial(self, processor: Any, kind: str, as_bytes: bool) -> Arrays:
        return as_arrays(self._call(processor, *_noise(kind), None, 0, as_bytes=as_bytes)[1])

    def _without_pixels(self, item: Item, silence: np.ndarray | None, longest: int, twice: bool) -> tuple[str, Arrays]:
        def measured(processor: Any, pixels: Any) -> tuple[str, Arrays]:
            places, outputs = self._call(processor, item, pixels, silence, longest, twice=twice)
            if not places:
                raise ConfigError(
                    f"processor: a {type(self._processor).__name__} does not tell what replaces a placeholder. "
                    "Run it yourself, and give the processed examples."
                )
            return places[0][0]["replacement"], _as_blanks(outputs, as_bytes=self._needs.as_bytes)

        if item["kind"] == "audio":
            return measured(self._processor, None)
        frames = (len(item["ticks"]),) if item["kind"] == "video" else ()
        if self._measurer is not None:
            import torch

            # A processor may read values, or make some of its own on that device. A fault of the item will show again.
            with suppress(DataError, TypeError):
                return measured(
                    self._measurer, torch.empty((*frames, 3, *item["size"]), dtype=torch.uint8, device="meta")
                )
        black = np.zeros((*frames, *item["size"], 3), np.uint8)
        return measured(self._processor, black if frames else load("PIL.Image").fromarray(black))

    def _call(
        self,
        processor: Any,
        item: Item,
        pixels: Any,
        sound: Any,
        longest: int,
        *,
        twice: bool = False,
        as_bytes: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        """Where the processor replaced the placeholder, and its outputs for the item. `twice` gives it company."""
        kind, arguments = item["kind"], dict(self._shared)
        settings = self._kwargs.get(kind, {}) | ({"do_rescale": False, "do_normalize": False} if as_bytes else {})
        if hasattr(pixels, "shape"):
            # Left to itself, a processor takes an array that is 1 or 3 pixels high to have its channels first.
            settings["input_data_format"] = "channels_last" if isinstance(pixels, np.ndarray) else "channels_first"
        if kind == "image":
            arguments |= {"images": [[pixels] * (1 + twice)], "images_kwargs": settings}
        if kind == "video":
            arguments |= {"videos": [pixels], "videos_kwargs": settings | _timing(item)}
        if sound is not None:
            # In one call for a whole chat, every clip is padded to the longest, which can add a frame to it.
            arguments |= {"audio": [sound], "audio_kwargs": {"padding": "max_length", "max_length": longest}}
            if kind == "video":
                arguments |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        text = [self.require(kind) * (1 + twice)]
        try:
            outputs = processor(text=text, return_text_replacement_offsets=True, **arguments)
        except Exception as error:  # A processor may be anyone's code.
            reason = " ".join(str(error).split()).rstrip(".")
            raise DataError(f"the processor refuses this {kind}: {reason}.") from error
        arrays = {name: value[:1] if twice else value for name, value in outputs.items() if name not in _LEFT_OUT}
        return outputs.get("text_replacement_offsets"), arrays


def as_arrays(outputs: dict[str, Any]) -> Arrays:
    """Tensors, and lists of them, as NumPy arrays. One that is alone in its list is not copied."""
    arrays = {name: _array(value) for name, value in outputs.items()}
    return {name: array.reshape(_shape(name, array)) if array.ndim > 4 else array for name, array in arrays.items()}


def _as_blanks(outputs: dict[str, Any], *, as_bytes: bool) -> Arrays:
    """Likewise, with zeros for pixels and spectra. Tensors of the `meta` device have no values to give."""
    arrays = {}
    for name, value in outputs.items():
        if name in (*_PIXELS, "input_features"):
            arrays[name] = zeros(*_shape(name, value), as_bytes=as_bytes and name in _PIXELS)
        else:
            arrays[name] = _array(value)
    return arrays


def joined(parts: Sequence[Arrays], *, blank: bool, ragged: bool = False) -> Arrays:
    """The arrays of a chat's items, end to end. Tiles are counted, so that an image is truncated as a whole.

    With `ragged`, tiles of several sizes are given as a list.
    """
    arrays: Arrays = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [part[name] for part in parts if name in part]
        tiles = name == "pixel_values" and pieces[0].ndim == 4
        if tiles:
            arrays["tiles_per_image"] = np.array([len(piece) for piece in pieces])
        if len({piece.shape[1:] for piece in pieces}) > 1:
            if not (tiles and ragged):
                raise DataError(
                    f"the processor gives {name} of the shapes {[list(piece.shape[1:]) for piece in pieces]}, expected "
                    "one. Set the same size in processor.images_kwargs and processor.videos_kwargs."
                )
            arrays[name] = [tile for piece in pieces for tile in piece]
        elif blank and name in _PIXELS:
            arrays[name] = zeros(sum(map(len, pieces)), *pieces[0].shape[1:], as_bytes=pieces[0].dtype == np.uint8)
        else:
            arrays[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return arrays


def _array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return _array(value[0])[None] if len(value) == 1 else np.stack(list(map(_array, value)))
    return np.asarray(value.float() if str(getattr(value, "dtype", "")) == "torch.bfloat16" else value)


def _shape(name: str, value: Any) -> tuple[int, ...]:
    """The shape of an array or of lists of them. Tiles lose the axes that number chats and images."""
    if isinstance(value, list | tuple):
        shape = (len(value), *_shape("", value[0]))
    else:
        shape = tuple(getattr(value, "shape", ()))
    return (math.prod(shape[:-3]), *shape[-3:]) if name in _PIXELS and len(shape) > 4 else shape


def _in_torch(processor: Any) -> Any:
    """The processor with the torchvision twin of an image processor that works in Pillow. None without torchvision."""
    import transformers

    if not importlib.util.find_spec("torchvision"):
        return None
    own: Any = getattr(processor, "image_processor", None)
    name = type(own).__name__
    if not name.endswith("Pil") or getattr(transformers, name, None) is not type(own):
        return processor
    twin = copy.copy(processor)
    # The filter has no bearing on sizes, and torchvision lacks some of Pillow's.
    settings = own.to_dict() | {"resample": _BILINEAR}
    twin_class: Any = getattr(transformers, name.removesuffix("Pil"), type(own))
    twin.image_processor = twin_class.from_dict(settings)
    return twin


def _timing(item: Item) -> dict[str, Any]:
    """Processors take a frame's time to be its index over the rate. With ticks for frames, that holds at any rate."""
    numerator, denominator = item["tick"]
    seconds, (height, width) = item["end"] * numerator / denominator, item["size"]
    metadata = {"total_num_frames": item["end"], "frames_indices": list(item["ticks"]), "fps": denominator / numerator}
    metadata |= {"duration": seconds, "height": height, "width": width}
    return {"do_sample_frames": False, "fps": len(item["ticks"]) / seconds, "video_metadata": [metadata]}


def _noise(kind: str) -> tuple[Item, Any]:
    """A small item, and its pixels."""
    frames = np.random.default_rng(0).integers(0, 256, (4, 70, 100, 3), np.uint8)
    item = {"kind": kind, "size": [70, 100], "ticks": [0, 1, 2, 3], "end": 4, "tick": [1, 2]}
    return item, frames if kind == "video" else load("PIL.Image").fromarray(frames[0])


def _channels(pixels: np.ndarray) -> np.ndarray:
    """The channel of each value: of tiles, of Qwen's patches, or of Gemma 4's."""
    if pixels.ndim == 4:
        return np.arange(3)[:, None, None]
    width = pixels.shape[-1]
    return np.arange(width) * 3 // width if pixels.ndim == 2 else np.arange(width) % 3
