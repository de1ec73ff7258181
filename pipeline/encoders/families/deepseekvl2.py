"""Chats with images, as DeepSeek-VL2 prepares them: a global view, and a mosaic that keeps the image's shape."""

from typing import Any

import numpy as np

from oneshape.core.examples import Example
from oneshape.encoders.unprocessed import TiledEncoder, cut, grids
from oneshape.media.items import Item
from oneshape.media.libraries import load

_MOST_CROPPED = 2


class DeepseekVL2Encoder(TiledEncoder):
    """In a chat of more than two images, each mosaic is one tile."""

    template = (
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'user' %}{{ '<|User|>: ' + message.content | trim + '\\n\\n<|Assistant|>:' }}"
        "{% elif message.role == 'assistant' %}{% generation %}{{ message.content | trim + eos_token }}"
        "{% endgeneration %}{% else %}{{ message.content | trim }}{% endif %}{% endfor %}"
    )

    def _planned(self, item: Item, images: int) -> tuple[Item, list[int], np.ndarray]:
        across, down = self._crop(*item["size"]) if images <= _MOST_CROPPED else (1, 1)
        side = self._sizes["side"]
        count = side * (side + 1) + 1 + down * side * (across * side + 1)
        item = item | {"crop": [across, down], "tiles": 1 + across * down}
        return item, [self._token("<image>")] * count, np.ones(count, bool)

    def _crop(self, height: int, width: int) -> tuple[int, int]:
        """The grid that keeps the most of the image's pixels, and among such the smallest."""
        size = self._sizes["image_size"]

        def kept(grid: tuple[int, int]) -> int:
            scale = min(grid[0] * size / width, grid[1] * size / height)
            return min(int(width * scale) * int(height * scale), width * height)

        return max(grids(self._sizes["max_crops"]), key=kept)

    def _tiles(self, item: Item, pixels: Any) -> np.ndarray:
        size, pad = self._sizes["image_size"], load("PIL.ImageOps").pad
        views = (pad(pixels, (size * a, size * d), color=self._background) for a, d in ((1, 1), item["crop"]))
        return np.concatenate([cut(view, size) for view in views])

    def _fields(self, items: list[Item], places: list[np.ndarray], length: int, *, blank: bool) -> Example:
        mask = np.zeros(length, bool)
        for own in places:
            mask[own] = True
        return {"images_seq_mask": mask, "images_spatial_crop": [item["crop"] for item in items]}
