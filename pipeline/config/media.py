"""The keys that say where media lies and how it is read."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from oneshape.core.options import Between, Positive

Kind = Literal["image", "video", "audio"]
KINDS: tuple[Kind, ...] = ("image", "video", "audio")

# Pillow warns above this many pixels, and refuses twice as many.
_PILLOW_LIMIT = 89_478_485


@dataclass(frozen=True, kw_only=True)
class MediaOptions:
    """Keys of a source. Whatever differs from its default is part of the store's fingerprint, except `media_root`.

    Args:
        media_root: The folder or URL that media paths start from; by default that of the record's file. No `..`,
            absolute path or link may lead outside it. In a list, the others are folders that paths may lead into.
        fetch_urls: True fetches any http(s) URL that a record names, also on your own network. A list allows only URLs
            under its prefixes, also after redirects.
        max_image_pixels: The largest image or frame that is decoded. Whatever this is, one side may be at most 200
            times the other, because many processors scale an image by its shorter side.
        markers: What stands for a file in a text in place of `<image>`, `<video>` and `<audio>`, as in `{image:
            "[img]", video: null}`.
        unmarked_media: Whether files with no marker are an `error`, or go `first` in the first user message.
        video_fps: Frames taken from a second of video: by default 2 in a chat, and all for open_sora_plan.
        max_video_frames: The most frames of a video, spread over all of it. By default 32 in a chat.
        resize: For `open_sora_plan`: `fit` shrinks a frame to fit the slot, and `crop` to cover it, keeping the centre.
            Neither enlarges it.
        given_frames: For `image_to_video`, the frames that the model is shown; -1 is the last. If that would be all of
            a clip, it is shown none.
        language: For `whisper`, that of records which name none, such as `de` or `german`.
        task: Likewise: `transcribe`, which is the default, or `translate`.
        audio_cmvn: For vita, the file of statistics that normalise its audio features: SenseVoice's `am.mvn`.
    """

    media_root: str | tuple[str, ...] | None = None
    fetch_urls: bool | tuple[str, ...] = False
    max_image_pixels: Annotated[int, Between(1, 2 * _PILLOW_LIMIT)] = _PILLOW_LIMIT
    markers: dict[Kind, str | None] = field(default_factory=dict)
    unmarked_media: Literal["error", "first"] = "error"
    video_fps: Annotated[float, Between(0.001, 1000)] | None = None
    max_video_frames: Positive | None = None
    resize: Literal["fit", "crop"] | None = None
    given_frames: tuple[int, ...] = (0,)
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    audio_cmvn: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProcessorOptions:
    """The long form of `processor`.

    Args:
        name: A hub name or a folder; or a processor of transformers itself.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Run the code that comes with the processor.
        chat_template: Replaces the processor's: a Jinja file or Jinja text.
        images_kwargs: What the processor is called with for images. For Qwen, `{size: {shortest_edge: 3136,
            longest_edge: 401408}}` limits the pixels.
        videos_kwargs: Likewise for videos.
    """

    name: str | Any
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    images_kwargs: dict[str, Any] = field(default_factory=dict)
    videos_kwargs: dict[str, Any] = field(default_factory=dict)
