"""Runs a processor on one item at a time, which gives its arrays and the text that replaces its placeholder.

The processor is the only judge of sizes. To learn them without pixels, it gets tensors on torch's `meta` device, which
have a shape and no values. Items go in singly because a call takes one frame rate for all its videos.
"""

import copy
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.signals import zeros
from oneshape.config.media import ProcessorOptions
from oneshape.media.extra import load
from oneshape.media.items import Item, sound_of
from oneshape.records import payload

Arrays = dict[str, np.ndarray]

_PIXELS = ("pixel_values", "pixel_values_videos")
_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
# A processor that pads tiles says here which of their pixels are real. Each item alone needs no padding.
_LEFT_OUT = (*_TEXT, "text_replacement_offsets", "video_metadata", "pixel_attention_mask")
_PARTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_REMEMBERED = 1024
_BILINEAR = 2


class Expander:
    """A processor, with what it is called with. `shared` are the collator's options that the processor takes too."""

    def __init__(self, processor: Any, options: ProcessorOptions, shared: dict[str, Any] | None = None) -> None:
        self._processor, self._shared = processor, shared or {}
        self._measurer = _in_torch(processor)
        self._images_kwargs, self._videos_kwargs = options.images_kwargs, options.videos_kwargs
        self._known: dict[bytes, tuple[str, dict[str, Any]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_known": {}}

    def token(self, kind: str) -> str | None:
        """The placeholder of this kind of media, if the processor takes it."""
        takes = getattr(self._processor, _PARTS[kind], None) is not None
        return getattr(self._processor, f"{kind}_token", None) if takes else None

    def require(self, kind: str) -> str:
        """The placeholder of a kind of media that the processor must take."""
        if (token := self.token(kind)) is None:
            raise DataError(f"a {type(self._processor).__name__} takes no {kind}. Use that of a model which does.")
        return token

    def stand_in(self, item: Item, longest: int = 0) -> tuple[str, Arrays]:
        """What `process` will give, with zeros for pixels. `longest` is the samples of the chat's longest sound."""
        sound = sound_of(item)
        key = payload.pack([[item.get(name) for name in ("kind", "size", "ticks", "end", "tick")], longest])
        key += payload.pack(sound and sound["samples"])
        if (known := self._known.get(key)) is None:
            silence = None if sound is None else np.zeros(sound["samples"], np.float32)
            text, outputs = self._without_pixels(item, silence, longest)
            known = text, {name: _blank(name, value) for name, value in outputs.items()}
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = known
        return known

    def process(self, item: Item, pixels: Any, sound: np.ndarray | None, longest: int) -> Arrays:
        """The arrays of a decoded item."""
        outputs = self._call(item, pixels, sound, longest, "channels_last")[1]
        return {name: np.asarray(value).reshape(_shape(name, value)) for name, value in outputs.items()}

    def expand(self, text: str, items: Sequence[Item], texts: Sequence[str]) -> tuple[str, list[dict[str, Any]]]:
        """The text with each item's placeholder replaced, and for each the `span` before and the `new_span` after."""
        if not items:
            return text, []
        replacements = [
            [new for item, new in zip(items, texts, strict=True) if item["kind"] == kind] for kind in _PARTS
        ]
        expanded, places = self._processor.get_text_with_replacements([text], *replacements)
        return expanded[0], places[0]

    def _without_pixels(self, item: Item, silence: np.ndarray | None, longest: int) -> tuple[str, dict[str, Any]]:
        if item["kind"] == "audio":
            return self._call(item, None, silence, longest, None)
        frames = (len(item["ticks"]),) if item["kind"] == "video" else ()
        if self._measurer is not None:
            import torch

            shape_only = torch.empty((*frames, 3, *item["size"]), dtype=torch.uint8, device="meta")
            try:
                return self._call(item, shape_only, silence, longest, "channels_first")
            except DataError:
                pass  # This processor reads values. A fault of the item will show again.
        black = np.zeros((*frames, *item["size"], 3), np.uint8)
        return self._call(item, black if frames else load("PIL.Image").fromarray(black), silence, longest, None)

    def _call(self, item: Item, pixels: Any, sound: Any, longest: int, axes: str | None) -> tuple[str, dict[str, Any]]:
        kind, arguments = item["kind"], dict(self._shared)
        # Left to itself, a processor takes an array that is 1 or 3 pixels high to have its channels first.
        layout = {"input_data_format": axes} if axes and hasattr(pixels, "shape") else {}
        if kind == "image":
            arguments |= {"images": [[pixels]], "images_kwargs": self._images_kwargs | layout}
        if kind == "video":
            arguments |= {"videos": [pixels], "videos_kwargs": self._videos_kwargs | layout | _timing(item)}
        if sound is not None:
            # In one call for a whole chat, every clip is padded to the longest, which can add a frame to it.
            arguments |= {"audio": [sound], "audio_kwargs": {"padding": "max_length", "max_length": longest}}
            if kind == "video":
                arguments |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        text = [self.require(kind)]
        processor = self._measurer if getattr(pixels, "is_meta", False) else self._processor
        try:
            outputs = processor(text=text, return_text_replacement_offsets=True, **arguments)
        except Exception as error:  # A processor may be anyone's code.
            reason = " ".join(str(error).split()).rstrip(".")
            raise DataError(f"the processor refuses this {kind}: {reason}.") from error
        if not outputs.get("text_replacement_offsets"):
            raise ConfigError(
                f"processor: a {type(self._processor).__name__} does not tell what replaces a placeholder. "
                "Run it yourself, and give the processed examples."
            )
        arrays = {name: value for name, value in outputs.items() if name not in _LEFT_OUT}
        return outputs["text_replacement_offsets"][0][0]["replacement"], arrays


def joined(parts: Sequence[Arrays], *, blank: bool) -> Arrays:
    """The arrays of a chat's items, end to end. Tiles are counted, so that an image is truncated as a whole."""
    arrays = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [part[name] for part in parts if name in part]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise DataError(
                f"the processor gives {name} of the shapes {[list(piece.shape[1:]) for piece in pieces]}, expected "
                "one. Set the same size in processor.images_kwargs and processor.videos_kwargs."
            )
        if blank and name in _PIXELS:
            arrays[name] = zeros(sum(map(len, pieces)), *pieces[0].shape[1:])
        else:
            arrays[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if name == "pixel_values" and pieces[0].ndim == 4:
            arrays["tiles_per_image"] = np.array([len(piece) for piece in pieces])
    return arrays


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


def _shape(name: str, value: Any) -> tuple[int, ...]:
    """The shape of an array or of lists of them. Tiles lose the axes that number chats and images."""
    if isinstance(value, list | tuple):
        shape = (len(value), *_shape("", value[0]))
    else:
        shape = tuple(getattr(value, "shape", ()))
    return (math.prod(shape[:-3]), *shape[-3:]) if name in _PIXELS and len(shape) > 4 else shape


def _blank(name: str, value: Any) -> np.ndarray:
    return zeros(*_shape(name, value)) if name in (*_PIXELS, "input_features") else np.asarray(value)
