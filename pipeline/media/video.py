"""Reads when a video's frames are shown, picks some by those times, and decodes only what they need."""

import bisect
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from oneshape.media.images import require_pixels, require_shape
from oneshape.media.libraries import damaged, first_stream, opened


class FrameTimes(NamedTuple):
    """A video's upright size, and when each frame appears and the last one ends, in ticks from the first."""

    height: int
    width: int
    ticks: list[int]
    end: int
    tick: Fraction

    @property
    def seconds(self) -> Fraction:
        return self.end * self.tick

    def count_at(self, fps: float | None) -> int:
        """How many frames that rate takes; never more than there are."""
        return len(self.ticks) if fps is None else max(1, min(len(self.ticks), round(self.seconds * Fraction(fps))))

    def spread(self, count: int) -> list[int]:
        """The numbers of the frames on screen at `count` equal steps from the start."""
        # Times in a file are rounded to ticks, so a frame that is less than one late counts as on time.
        steps = (-(-step * self.end // count) for step in range(count))
        return [bisect.bisect_right(self.ticks, step) - 1 for step in steps]


def read_timeline(data: bytes, max_pixels: int) -> FrameTimes:
    """MP4 and Matroska list their frames, so only the first is decoded. Other files are decoded to count them."""
    with opened(data) as container:
        stream = _stream(container, max_pixels)
        packets = _packets(container, stream)
        frames = _decoded(stream, packets)
        if (first := next(frames, None)) is None:
            raise damaged("it has no frame")
        require_pixels(first.height, first.width, max_pixels)
        require_shape(first.height, first.width)
        times = _listed_times(container, packets) or [first.pts, *(frame.pts for frame in frames)]
        tick = Fraction(stream.time_base)
        if None in times or len(set(times)) < len(times):
            times, tick = list(range(len(times))), 1 / Fraction(stream.guessed_rate or 25)
        times.sort()
        ticks = [time - times[0] for time in times]
        last = ticks[-1] - ticks[-2] if len(ticks) > 1 else round(1 / (tick * (stream.guessed_rate or 25)))
        height, width = (first.width, first.height) if _quarter_turns(first) % 2 else (first.height, first.width)
    return FrameTimes(height, width, ticks, ticks[-1] + max(last, 1), tick)


def decode_frames(data: bytes, numbers: Sequence[int], size: Sequence[int], max_pixels: int) -> np.ndarray:
    """These frames, upright and scaled to the height and width in `size`, as uint8 `[frames, height, width, 3]`."""
    video = np.empty((len(numbers), *size, 3), np.uint8)
    missing, turns = set(numbers), None
    with opened(data) as container:
        stream = _stream(container, max_pixels)
        packets = _packets(container, stream)
        times = _listed_times(container, packets)
        frames = _sought(stream, packets, times, sorted(missing)) if times else enumerate(_decoded(stream, packets))
        for number, frame in frames:
            turns = _quarter_turns(frame) if turns is None else turns
            if number not in missing:
                continue
            if frame.is_corrupt:
                raise damaged(f"frame {number} has errors")
            height, width = size[::-1] if turns % 2 else size
            scaling = {} if (height, width) == (frame.height, frame.width) else {"interpolation": "BICUBIC"}
            pixels = frame.to_ndarray(format="rgb24", height=height, width=width, **scaling)
            video[np.equal(numbers, number)] = np.rot90(pixels, turns)
            missing.remove(number)
            if not missing:
                return video
    raise damaged(f"frame {min(missing)} is missing")


def _stream(container: Any, max_pixels: int) -> Any:
    stream = first_stream(container, "video")
    require_pixels(stream.height, stream.width, max_pixels)
    # A later frame may claim another size. FFmpeg counts the padding of its buffers too.
    stream.codec_context.options = {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}
    # The loader's workers use the cores, and errors would show differently from one run to the next.
    stream.codec_context.thread_count = 1
    return stream


def _packets(container: Any, stream: Any) -> list[Any]:
    packets = [packet for packet in container.demux(stream) if packet.size]
    if packets and packets[-1].is_corrupt:
        raise damaged("it is cut short")
    return packets


def _listed_times(container: Any, packets: list[Any]) -> list[Any]:
    """The frames' times in order, or none if the container's own cannot be trusted."""
    times = [packet.pts for packet in packets if not packet.is_discard]
    keys = [packet.pts for packet in packets if packet.is_keyframe]
    listed = container.format.name.startswith(("mov", "matroska"))
    if not listed or not keys or None in times + keys or len(set(times)) < len(times):
        return []
    # What comes before the first key frame cannot be decoded.
    return sorted(time for time in times if time >= keys[0])


def _decoded(stream: Any, packets: Sequence[Any]) -> Iterator[Any]:
    for packet in (*packets, None):
        yield from stream.codec_context.decode(packet)


def _sought(stream: Any, packets: list[Any], times: list[int], wanted: list[int]) -> Iterator[tuple[int, Any]]:
    """Numbered frames that include the wanted ones. Decoding jumps to the key frame before each."""
    numbers = {time: number for number, time in enumerate(times)}
    keys = sorted((packet.pts, place) for place, packet in enumerate(packets) if packet.is_keyframe)
    place, seen = 0, -1
    for number in wanted:
        start = keys[bisect.bisect_right(keys, times[number], key=lambda key: key[0]) - 1][1]
        if start > place:
            stream.codec_context.flush_buffers()
            place = start
        while seen < number and place <= len(packets):
            for frame in stream.codec_context.decode(packets[place] if place < len(packets) else None):
                if frame.pts in numbers:
                    seen = numbers[frame.pts]
                    yield seen, frame
            place += 1


def _quarter_turns(frame: Any) -> int:
    """Counterclockwise, as a phone notes how it was held."""
    return round(frame.rotation / 90) % 4
