"""The families with patch grids and M-RoPE: Qwen-VL and GLM-4V, and what Qwen-Omni and VideoAlign share with them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from oneshape.collators.needs import Limit, LimitOrZero, Needs
from oneshape.collators.parts import Composite, MRope, Part, Patches, Placeholders, PreferencePairs, Tokens
from oneshape.collators.parts.composite import item_spans
from oneshape.collators.parts.media import Unused
from oneshape.collators.parts.patches import Rate
from oneshape.collators.parts.pixel_format import PixelOptions, checked
from oneshape.collators.pixels import Channels, Normalization
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId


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
        max_patches: The image patches in a row, `P`; 0 leaves images out. By default it is as many as the tokens can
            stand for. Lower it, because the vision encoder runs on all of them.
        max_images: The images in a row, `I`.
        max_video_patches: The video patches in a row. Set it to use videos.
        max_videos: The videos in a row, `V`.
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


@dataclass(frozen=True, kw_only=True)
class QwenTokenIds:
    """The placeholders, and the markers that `truncate` removes with an item.

    Args:
        image_token_id: The placeholder of images.
        video_token_id: That of videos.
        vision_start_token_id: Opens either.
        vision_end_token_id: Closes either.
    """

    image_token_id: TokenId = 151655
    video_token_id: TokenId = 151656
    vision_start_token_id: TokenId = 151652
    vision_end_token_id: TokenId = 151653


@dataclass(frozen=True, kw_only=True)
class Qwen2VL(QwenTokenIds, GridFamily):
    """What `Qwen2VLProcessor` gives, with `labels`. A video is one run of tokens, and its time counts slices.

    An example has `pixel_values` with `image_grid_thw`, and `pixel_values_videos` with `video_grid_thw`. Videos get the
    arrays `pixel_values_videos`, `video_patch_segment_ids`, `video_patch_positions`, `video_grid_thw`, `video_mask` and
    `video_index`, which match those of images.

    Arrays:
        position_ids [B, 3, L]: M-RoPE's time, row and column, from 0 in each example. transformers' models take `[3, B,
            L]`.
        mm_token_type_ids [B, L]: 0 for text, 1 for an image, 2 for video and 3 for audio.
        rope_deltas [B, 1]: The value for the row's last example.
        pixel_values [B, P, values]: The patches, end to end.
        patch_segment_ids [B, P]: The number of each patch's image or time slice, or 0 for padding.
        patch_positions [B, P, 2]: Each patch's row and column.
        image_grid_thw [B, I, 3], image_mask [B, I]: Each image's grid, and the slots in use.
        image_index [B, L]: Indices into the row's `P / 4` merged features.
    """

    name = "qwen2vl"

    def placeholders(self, media: Patches) -> Placeholders:
        token_id = self.image_token_id if media.modality == "image" else self.video_token_id
        return Placeholders(key=f"{media.modality}_index", media=media, token_id=token_id, length=self.length)

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.vision_start_token_id, self.vision_end_token_id)]


@dataclass(frozen=True, kw_only=True)
class Qwen25VL(Qwen2VL):
    """As `qwen2vl`, but time follows the clock: `second_per_grid_ts` is how long a time slice lasts, by default 1.

    Give each example the real value, after any cap on its frames. The batch has it as `[B, V]`.

    Args:
        tokens_per_second: Copy it from the checkpoint's `vision_config`.
    """

    name = "qwen2_5vl"

    tokens_per_second: Rate = 2

    @property
    def videos(self) -> Patches:
        return replace(super().videos, seconds="second_per_grid_ts", default_seconds=1)

    @property
    def positions(self) -> MRope:
        return replace(super().positions, rate=self.tokens_per_second)


@dataclass(frozen=True, kw_only=True)
class Qwen3VL(Qwen2VL):
    """As `qwen2vl`, but each time slice of a video is a run of its own: `<0.5 seconds> start <v> <v> end`.

    It also serves Qwen3-VL-MoE.
    """

    name = "qwen3vl"

    patch_size: Positive = 16

    @property
    def positions(self) -> MRope:
        return replace(super().positions, separate_slices=True)


@dataclass(frozen=True, kw_only=True)
class Qwen2VLDPO(QwenTokenIds, GridOptions, PreferencePairs):
    """`qwen2vl` for pairs. Arrays over tokens get an axis of 2, chosen and rejected; a row holds the media once.

    So `input_ids` is `[B, 2, L]` and `position_ids` is `[B, 2, 3, L]`. Pair i is segment i + 1 on both sides, and its
    longer side counts towards `length`. An example is a pair of token ids with one copy of the media, all of whose
    placeholders are in the prompt. Truncation removes the same items from both prompts.

    The vision encoder runs once for both sides. In your own model, pass embeddings `[B, 2, L, D]` and features `[B, F,
    D]` to `merge_media`, reshape the result to `2B` rows, and reshape the logits back for `pair_log_probs`.
    """

    name = "qwen2vl_dpo"

    @cached_property
    def side(self) -> Composite:
        return self.side_like(Qwen2VL)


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
    """What `Glm4vProcessor` gives, with `labels`. A video is written as images between markers. For two slices:

    video_start  image_start <i> <i> image_end 0  image_start <i> <i> image_end 1  video_end

    It also serves GLM-4V, and has the arrays of `qwen2vl`.

    Args:
        image_token_id: The placeholder.
        image_start_token_id: Opens an image.
        image_end_token_id: Closes it.
        video_start_token_id: Opens a video.
        video_end_token_id: Closes it.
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
