"""Loads Pillow and PyAV, and opens the bytes of a video or audio file so that FFmpeg can open nothing else."""

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oneshape.core.errors import ConfigError, DataError, OneshapeError

# Only formats that hold their own media. Playlists and scripts, such as hls, dash and concat, name other files.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,gif,ogg,wav,w64,flac,mp3,aac,aiff,caf,au"
_PACKAGES = {"PIL": "Pillow", "av": "PyAV"}


@contextmanager
def opened(data: bytes) -> Iterator[Any]:
    """The file as a PyAV container. Whatever FFmpeg finds wrong with it, then or later, is a DataError."""
    av = load("av")
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        container = av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError):
        raise DataError(
            "found no video or audio that can be opened, expected a whole file such as MP4, WebM, AVI, WAV, FLAC or "
            "MP3, and no playlist. Replace the file, or remove the record."
        ) from None
    with container:
        try:
            yield container
        except OneshapeError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise damaged(getattr(error, "strerror", None) or str(error)) from None


def first_stream(container: Any, kind: str) -> Any:
    """The file's first stream of `audio` or of `video`."""
    streams = getattr(container.streams, kind)
    if not streams or streams[0].codec_context is None:
        raise DataError(f"found no {kind} stream that can be decoded, expected one. Replace the file.")
    return streams[0]


def damaged(reason: str) -> DataError:
    """The error for a file that opens, but does not decode."""
    return DataError(f"the file is damaged ({reason}). Replace it, or remove the record.")


def load(module: str) -> Any:
    """A module of Pillow or PyAV."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = _PACKAGES[module.partition(".")[0]]
        raise ConfigError(
            f"media files need {package}, which is not installed. Run `pip install 'oneshape[media]'`."
        ) from error
