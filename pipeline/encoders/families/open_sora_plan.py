"""Video or image files and their captions, for open_sora_plan."""

from typing import Any, cast

import numpy as np

from oneshape.collators.needs import ClipNeeds
from oneshape.collators.signals import zeros
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example
from oneshape.encoders.base import Context, Draft, Encoder, Record
from oneshape.encoders.chats import prompt_key
from oneshape.media import images, video
from oneshape.media.columns import Columns
from oneshape.media.pixel_kernels import as_planes
from oneshape.records import payload
from oneshape.records.cells import as_text
from oneshape.records.content import Completion
from oneshape.records.notes import TYPE
from oneshape.text.codec import make_codec
from oneshape.text.spelled import SpelledTokens

_COLUMNS = {
    "video": ("videos", "image", "images", "video_path", "file_name", "file", "path"),
    "caption": ("cap", "text", "prompt"),
}


class OpenSoraPlanEncoder(Encoder):
    """Gives pixels from -1 to 1, and the caption as each tokenizer encodes it, with its special tokens."""

    requires, takes_files = "tokenizer", True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        source, tokenizers, collator = context.source, context.tokenizers, context.collator
        self._slot = cast(ClipNeeds, collator.needs.clips)
        if len(tokenizers) != len(self._slot.captions):
            raise ConfigError(
                f"tokenizer: found {len(tokenizers)}, expected {len(self._slot.captions)}: a list with one for each "
                "value of collator.prompt_length."
            )
        self._collator = collator
        self._codecs, self._columns = [make_codec(each) for each in tokenizers], Columns(_COLUMNS, source.columns)
        self._spelled = [
            SpelledTokens(*each, source.special_tokens) for each in zip(tokenizers, self._codecs, strict=True)
        ]
        self._as_bytes = collator.needs.media.as_bytes
        self.identity = {"tokenizer": [codec.fingerprint for codec in self._codecs]}

    def references(self, record: Record) -> list[Any]:
        return [self._columns.file(record, "video", "video", "image")]

    def encode_record(self, record: Record, path: str) -> Draft:
        source = self.source
        if self._slot.latents:
            raise DataError(
                "found a file and a caption, but latent_channels or prompt_dim asks for what a model makes of them. "
                "Remove those options, or give `video` and `prompt_ids` as arrays."
            )
        file = self.files.read(self.references(record)[0], record, path)
        caption = as_text(self._columns.require(record, "caption"), "caption")
        key, frames = payload.key_of(caption, file.data), None
        with located(file.name):
            if images.is_still_image(file.data, source.max_image_pixels):
                size = images.image_size(file.data, source.max_image_pixels)
            else:
                timeline = video.read_timeline(file.data, source.max_image_pixels)
                size, count = (timeline.height, timeline.width), timeline.count_at(source.video_fps)
                count = min(count, source.max_video_frames or count)
                frames = list(range(count)) if count == len(timeline.ticks) else timeline.spread(count)
        notes = {TYPE + "captioned clip", *self._columns.unused(record)}
        prompts = {}
        for name, codec, spelled in zip(self._slot.captions, self._codecs, self._spelled, strict=True):
            (ids,) = spelled.encode([spelled.escaped(caption, caption, notes)])
            suffix = [] if ids[-len(codec.suffix) :].tolist() == codec.suffix else codec.suffix
            prompts[name] = np.array([*codec.prefix, *ids, *suffix], np.int32)
        size = self._scaled(*size)
        # Converting looks at every value, so the clip gets its true shape afterwards.
        channels = 7 if self._slot.image_to_video else 3
        converted = self._collator.convert({"video": zeros(channels, 1, 1, 1, as_bytes=self._as_bytes), **prompts})
        stand_in = {**converted, "video": zeros(channels, len(frames or [0]), *self._cropped(*size))}
        prompt = prompt_key(Completion(caption, None))
        stored = {"file": file.name, "data": file.data, "frames": frames, "size": size, "prompts": prompts}
        return Draft({}, stored, stand_in, "clip", key, converted=True, notes=notes, prompt=prompt)

    def decode(self, columns: Example, stored: Any) -> Example:
        height, width = stored["size"]
        box = self._cropped(height, width)
        with located(stored["file"]):
            pixels = self._decode(stored)
        top, left = (height - box[0]) // 2, (width - box[1]) // 2
        pixels = pixels[:, top : top + box[0], left : left + box[1]]
        table = None if self._as_bytes else np.tile(np.arange(256, dtype=np.float32) / 127.5 - 1, (3, 1))
        clip = as_planes(pixels.reshape(1, -1, box[1], 3), table).reshape(3, -1, *box)
        clip = self._with_given_frames(clip) if self._slot.image_to_video else clip
        return {"video": clip, "file": stored["file"], **stored["prompts"]}

    def _decode(self, stored: Any) -> np.ndarray:
        limit, size = self.source.max_image_pixels, stored["size"]
        if stored["frames"] is None:
            return np.asarray(images.decode_image(stored["data"], limit).resize(size[::-1]))[None]
        # One frame too many shows that the clip is over its budget. No batch will hold those after it.
        return video.decode_frames(stored["data"], stored["frames"][: self._slot.max_frames + 1], size, limit)

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        """The size of a frame before any crop. Nothing is enlarged."""
        ratios = self._slot.max_height / height, self._slot.max_width / width
        scale = min(1, {"fit": min(ratios), "crop": max(ratios), None: 1}[self.source.resize])
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _cropped(self, height: int, width: int) -> tuple[int, int]:
        if self.source.resize != "crop":
            return height, width
        return min(height, self._slot.max_height), min(width, self._slot.max_width)

    def _with_given_frames(self, clip: np.ndarray) -> np.ndarray:
        """Seven channels. A clip that would be given whole, as an image would, is not given at all."""
        count = min(clip.shape[1], self._slot.max_frames)
        given = {frame % count for frame in self.source.given_frames if -count <= frame < count}
        mask = np.ones_like(clip[:1])
        if len(given) < count:
            mask[:, sorted(given)] = 0
        return np.concatenate([clip, np.where(mask == 0, clip, 0), mask])
