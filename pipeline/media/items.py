"""One image, video or audio clip of a chat as it is stored: its compressed bytes, and what its header says."""

from fractions import Fraction
from typing import Any

import numpy as np

from oneshape.config.media import Kind, MediaOptions
from oneshape.core.errors import DataError, located
from oneshape.media import audio, images, video
from oneshape.media.files import File

Item = dict[str, Any]
"""`kind`, `file` and `data`; the `size` of an image or a frame; an audio's `samples` at the model's `rate`.

A video has the numbers of its chosen `frames`, their times and its `end` as `ticks` of `tick` seconds (a fraction), and
perhaps an item that is its `sound`, whose `data` is None if it lies in the same file. If it came as images, its `data`
lists the chosen ones.
"""

_FPS, _MAX_FRAMES = 2, 32


class ItemCodec:
    """Makes items of files.

    Args:
        options: The source's keys.
        frame_multiple: The frames that the model takes together.
        rate: The samples in a second that the model hears, if it hears.
        max_samples: The longest clip that a slot holds.
    """

    def __init__(self, options: MediaOptions, frame_multiple: int, rate: int, max_samples: int | None) -> None:
        self._max_pixels, self._multiple = options.max_image_pixels, frame_multiple
        self._fps, self._max_frames = options.video_fps or _FPS, options.max_video_frames or _MAX_FRAMES
        self._rate, self._max_samples = rate, max_samples

    def read(self, kind: Kind, file: File) -> Item:
        """The item of a file."""
        with located(file.name):
            if kind == "image":
                header: Item = {"size": images.image_size(file.data, self._max_pixels)}
            elif kind == "video":
                header = self._chosen(video.read_timeline(file.data, self._max_pixels))
            else:
                header = self._audio(file.data)
        return {"kind": kind, "file": file.name, "data": file.data, **header}

    def read_frames(self, files: list[File]) -> Item:
        """The item of a video whose frames are images, `video_fps` to a second."""
        sizes = {self.read("image", file)["size"] for file in files}
        if len(sizes) > 1:
            raise DataError(f"{files[0].name}: found frames of the sizes {sorted(sizes)}, expected one. Resize them.")
        (height, width), tick = sizes.pop(), 1 / Fraction(str(self._fps))
        chosen = self._chosen(video.FrameTimes(height, width, list(range(len(files))), len(files), tick))
        return {"kind": "video", "file": files[0].name, "data": [files[at].data for at in chosen["frames"]], **chosen}

    def own_sound(self, item: Item) -> Item | None:
        """The sound in a video's file, if it has any."""
        if isinstance(item["data"], list) or not audio.has_sound(item["data"]):
            return None
        return self.read("audio", File(item["file"], item["data"])) | {"data": None}

    def decode(self, item: Item) -> tuple[Any, Any]:
        """Its pixels, if it has any, and its sound, if it has any."""
        pixels, sound = None, sound_of(item)
        with located(item["file"]):
            if item["kind"] == "image":
                pixels = images.decode_image(item["data"], self._max_pixels)
            elif isinstance(item["data"], list):
                pixels = np.stack([images.decode_image(data, self._max_pixels) for data in item["data"]])
            elif item["kind"] == "video":
                pixels = video.decode_frames(item["data"], item["frames"], item["size"], self._max_pixels)
        if sound is None:
            return pixels, None
        with located(sound["file"]):
            return pixels, audio.decode_audio(sound["data"] or item["data"], sound["rate"], sound["samples"])

    def _chosen(self, timeline: video.FrameTimes) -> Item:
        count = min(timeline.count_at(self._fps), self._max_frames)
        frames = timeline.spread(max(count - count % self._multiple, self._multiple))
        return {
            "size": (timeline.height, timeline.width),
            "frames": frames,
            "ticks": [timeline.ticks[frame] for frame in frames],
            "end": timeline.end,
            "tick": timeline.tick.as_integer_ratio(),
        }

    def _audio(self, data: bytes) -> Item:
        samples = audio.count_samples(data, self._rate)
        if self._max_samples and samples > self._max_samples:
            raise DataError(
                f"found {samples / self._rate:.2f} seconds of sound, but a slot holds "
                f"{self._max_samples / self._rate:.2f}. Raise the collator's max_audio_frames, or shorten the clip."
            )
        return {"samples": samples, "rate": self._rate}


def sound_of(item: Item) -> Item | None:
    """The item itself if it is audio, or a video's sound."""
    return item if item["kind"] == "audio" else item.get("sound")
