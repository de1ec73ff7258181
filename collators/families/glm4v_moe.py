"""GLM-4V and GLM-4V-MoE: a video is written as images between video markers."""

from dataclasses import dataclass, replace

import numpy as np

from oneshape.collators.parts import MRope, Patches, Placeholders
from oneshape.collators.parts.composite import item_spans
from oneshape.collators.parts.grid_family import GridFamily
from oneshape.core.examples import Example
from oneshape.core.options import TokenId


@dataclass(frozen=True, kw_only=True)
class _Enclosed(Placeholders):
    """The placeholders that lie between two markers, or those that do not."""

    markers: tuple[int, int]
    inside: bool

    def find(self, example: Example) -> np.ndarray:
        ids = example["input_ids"]
        opened, closed = (np.cumsum(ids == marker) for marker in self.markers)
        return np.flatnonzero((ids == self.token_id) & ((opened > closed) == self.inside))


@dataclass(frozen=True, kw_only=True)
class Glm4vMoe(GridFamily):
    """What `Glm4vProcessor` gives, with `labels`. Images and videos have one placeholder. A video of two slices:

    video_start  image_start <i> <i> image_end 0  image_start <i> <i> image_end 1  video_end
    """

    name = "glm4v_moe"

    image_token_id: TokenId = 151363
    image_start_token_id: TokenId = 151339
    image_end_token_id: TokenId = 151340
    video_start_token_id: TokenId = 151341
    video_end_token_id: TokenId = 151342

    def placeholders(self, media: Patches) -> Placeholders:
        return _Enclosed(
            key=f"{media.modality}_index",
            media=media,
            token_id=self.image_token_id,
            length=self.length,
            markers=(self.video_start_token_id, self.video_end_token_id),
            inside=media.modality == "video",
        )

    @property
    def positions(self) -> MRope:
        return replace(super().positions, separate_slices=True)

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.image_start_token_id, self.image_end_token_id)]

    def spans(self, example: Example) -> list[slice]:
        # A timestamp stands between the last slice and the video's end, so the markers are not next to the item.
        ids = example["input_ids"]
        starts, ends = np.flatnonzero(ids == self.video_start_token_id), np.flatnonzero(ids == self.video_end_token_id)
        videos = [np.array(bounds) for bounds in zip(starts, ends, strict=False)]
        return item_spans(ids, [*self.places(example), *videos], self.markers)
