"""What the families with patch grids and M-RoPE have in common: Qwen-VL, Qwen-Omni and GLM-4V."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oneshape.collators.needs import Limit, LimitOrZero, Needs
from oneshape.collators.parts.composite import Composite
from oneshape.collators.parts.mrope import MRope
from oneshape.collators.parts.part import Part
from oneshape.collators.parts.patches import Patches
from oneshape.collators.parts.pixel_format import PixelOptions, checked
from oneshape.collators.parts.placeholders import Placeholders, Unused
from oneshape.collators.parts.tokens import Tokens
from oneshape.collators.pixels import Channels, Normalization
from oneshape.core.errors import ConfigError
from oneshape.core.options import Positive


@dataclass(frozen=True, kw_only=True)
class PatchOptions(PixelOptions):
    """How a processor cuts patches, and how a row holds them.

    Args:
        patch_size: The side of a patch, in pixels.
        temporal_patch_size: Frames in a patch.
        spatial_merge_size: The side of the block of patches that makes one token.
        video_mean: As `image_mean`, where that of videos differs.
        video_std: Likewise.
        text_positions: Give `position_ids` a fourth row in front, of plain positions.
    """

    media_layout = "grids"

    patch_size: Positive = 14
    temporal_patch_size: Positive = 2
    spatial_merge_size: Positive = 2
    video_mean: Channels | None = None
    video_std: Channels | None = None
    text_positions: bool = False

    @property
    def video_normalization(self) -> Normalization | None:
        """That of its videos, if it is known."""
        return checked(self.video_mean or self.image_mean, self.video_std or self.image_std)

    @property
    def needs(self) -> Needs:
        normalization = {"image": self.normalization, "video": self.video_normalization}
        return super().needs.with_media(frame_multiple=self.temporal_patch_size, normalization=normalization)


@dataclass(frozen=True, kw_only=True)
class GridOptions(PatchOptions):
    """The budgets for images and videos.

    Args:
        max_patches: Image patches in a row. None is as many as its tokens can stand for; 0 leaves images out.
        max_images: Images in a row.
        max_video_patches: Likewise for videos, which are left out unless this is set.
        max_videos: Videos in a row.
    """

    max_patches: LimitOrZero | None = None
    max_images: Limit = 32
    max_video_patches: LimitOrZero | None = 0
    max_videos: Limit = 8


@dataclass(frozen=True, kw_only=True)
class GridFamily(GridOptions, Composite):
    """Text with images and videos as `Patches`, under `MRope`. A family gives the placeholders, and may refine both."""

    def __post_init__(self) -> None:
        super().__post_init__()
        block = self.spatial_merge_size**2
        for option in ("max_patches", "max_video_patches"):
            if (count := getattr(self, option)) and count % block:
                raise ConfigError(
                    f"{option}: found {count}, expected a multiple of the {block} patches of a token, "
                    f"such as {count + -count % block}."
                )

    @property
    def tokens(self) -> Tokens:
        return Tokens(length=self.length, max_segments=self.max_segments, pad_id=self.pad_id, positions=False)

    @property
    def images(self) -> Patches:
        """The part that holds the images."""
        return self._patches("image", self.max_patches, self.max_images)

    @property
    def videos(self) -> Patches:
        """The part that holds the videos."""
        return self._patches("video", self.max_video_patches, self.max_videos)

    @abstractmethod
    def placeholders(self, media: Patches) -> Placeholders:
        """The part that finds the tokens of the images or of the videos."""

    @property
    def positions(self) -> MRope:
        """The part that numbers the tokens."""
        images, videos = (self.placeholders(media) if media.count else None for media in (self.images, self.videos))
        return MRope(length=self.length, images=images, videos=videos, text_positions=self.text_positions)

    @property
    def parts(self) -> Sequence[Part]:
        parts: list[Part] = []
        for option, media in (("max_patches", self.images), ("max_video_patches", self.videos)):
            tokens = self.placeholders(media)
            parts += [media, tokens] if media.count else [Unused(option=option, key=media.key, placeholders=tokens)]
        return [*parts, self.positions]

    def _patches(self, modality: Literal["image", "video"], count: int | None, max_items: int) -> Patches:
        return Patches(
            modality=modality,
            count=self.length * self.spatial_merge_size**2 if count is None else count,
            max_items=max_items,
            width=3 * self.temporal_patch_size * self.patch_size**2,
            merge=self.spatial_merge_size,
            dtype=self.pixel_dtype,
            normalization=self.normalization if modality == "image" else self.video_normalization,
        )
