"""Chats with images, videos and audio, as Long-VITA and VITA-Audio prepare them. For an image of two tiles:

<img> c c </img> \\n <patch> c c </patch> <patch> c c </patch>      the thumbnail, and then a line for each row
"""

import os
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.signals import zeros
from oneshape.core.errors import DataError, located
from oneshape.core.examples import Example
from oneshape.encoders.base import Context
from oneshape.encoders.unprocessed import TiledEncoder, cut, grids
from oneshape.media import filterbank
from oneshape.media.items import Item
from oneshape.media.libraries import load

# Long-VITA's name for each kind of block. VITA-Audio spells its tokens as <|begin_of_image|>.
_TAGS = {"image": "img", "video": "vid", "patch": "patch", "audio": "aud"}
_LARGEST_SQUARE = 4096


class VitaEncoder(TiledEncoder):
    """An image is stretched over the grid of tiles that is nearest to its shape. A frame is one padded tile."""

    kinds = ("image", "video", "audio")
    template = (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._cmvn: Any = None
        if name := self.source.audio_cmvn:
            self._cmvn = filterbank.read_cmvn(os.path.join(context.base, os.path.expanduser(name)))
            self.identity = self.identity | {"audio_cmvn": xxhash.xxh3_64_hexdigest(self._cmvn.tobytes())}

    def _planned(self, item: Item, images: int) -> tuple[Item, list[int], np.ndarray]:
        count = self._sizes["image_seq_length"]
        if item["kind"] == "audio":
            if self._cmvn is None:
                raise DataError("found audio, whose features need normalising. Set audio_cmvn to SenseVoice's am.mvn.")
            with located(item["file"]):
                frames = filterbank.count_frames(item["samples"])
            # With this in the stored example, a position does not resume under other statistics.
            item = item | {"cmvn": self.identity["audio_cmvn"]}
            blocks = self._block("audio", frames + self._sizes["audio_extra_tokens"])
        elif item["kind"] == "video":
            item, blocks = item | {"tiles": len(item["frames"])}, self._block("video", count) * len(item["frames"])
        else:
            across, down = self._grid(*item["size"])
            item, blocks = item | {"grid": [across, down], "tiles": 1}, self._block("image", count)
            if across * down > 1:
                newline = [(token, False) for token in self._codec.encode(["\n"])[0].tolist()]
                blocks += (newline + self._block("patch", count) * across) * down
                item["tiles"] += across * down
        return item, [token for token, _ in blocks], np.array([feature for _, feature in blocks])

    def _block(self, kind: str, count: int) -> list[tuple[int, bool]]:
        """Placeholders between their markers, each with whether it stands for a feature."""
        tag = _TAGS[kind]
        start = self._token(f"<{tag}>", f"<|begin_of_{kind}|>")
        context = self._token(f"<{tag.upper()}_CONTEXT>", f"<|context_of_{kind}|>")
        return [(start, False), *[(context, True)] * count, (self._token(f"</{tag}>", f"<|end_of_{kind}|>"), False)]

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Of grids that are equally near, the largest whose tiles the image's own pixels would more than half fill."""
        candidates = grids(self._sizes["max_patch_grid"])
        gaps = [abs(width / height - across / down) for across, down in candidates]
        nearest = [grid for grid, gap in zip(candidates, gaps, strict=True) if gap == min(gaps)]
        filled = [(a, d) for a, d in nearest if 2 * height * width > a * d * self._sizes["image_size"] ** 2]
        return (nearest[:1] + filled)[-1]

    def _tiles(self, item: Item, pixels: Any) -> np.ndarray:
        size = self._sizes["image_size"]
        if item["kind"] == "video":
            return np.concatenate([cut(self._squared(frame).resize((size, size)), size) for frame in pixels])
        views = [(1, 1), item["grid"]] if item["tiles"] > 1 else [(1, 1)]
        return np.concatenate([cut(pixels.resize((size * across, size * down)), size) for across, down in views])

    def _squared(self, frame: np.ndarray) -> Any:
        pillow = load("PIL.Image")
        image = pillow.fromarray(frame)
        # The square of a long, thin frame would be many times its size.
        image.thumbnail((_LARGEST_SQUARE, _LARGEST_SQUARE))
        square = pillow.new("RGB", (side := max(image.size), side), self._background)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def _fields(self, items: list[Item], places: list[np.ndarray], length: int, *, blank: bool) -> Example:
        fields: dict[str, list[np.ndarray]] = {"image_indices": [], "audio_indices": [], "audios": []}
        for item, own in zip(items, places, strict=True):
            planes = np.stack([np.zeros_like(own), own]).reshape(2, item.get("tiles", 1), -1)
            fields["audio_indices" if item["kind"] == "audio" else "image_indices"].append(planes)
            if item["kind"] == "audio" and blank:
                fields["audios"].append(zeros(filterbank.count_frames(item["samples"]), filterbank.WIDTH))
            elif item["kind"] == "audio":
                fields["audios"].append(filterbank.features(self._items.decode(item)[1], self._cmvn))
        return fields
