import io
import sys

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from media_support import audio_bytes, grey_frames, image_bytes, lossless, noise, tone, video_bytes
from PIL import Image, ImageOps

from oneshape import ConfigError, DataError
from oneshape.media.audio import count_samples, decode_audio
from oneshape.media.images import decode_image, image_size, is_still_image
from oneshape.media.video import decode_frames, read_timeline
from oneshape.records.payload import pack, read_array, unpack

LIMIT = 10**6


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_undone_and_known_from_the_header(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = image_bytes(noise(6, 10), format, exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert image_size(data, LIMIT) == upright.shape[:2] == ((10, 6) if orientation > 4 else (6, 10))
        np.testing.assert_array_equal(decode_image(data, LIMIT), upright)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"not a directory", b"II*\0", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\0\x05\x01"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize("options", [{}, {"dpi": (72, 72)}])
def test_an_image_with_unreadable_exif_is_read_as_it_is_stored(format, exif, options):
    data = image_bytes(noise(6, 10), format, exif=b"Exif\0\0" + exif, **options)
    assert image_size(data, LIMIT) == (6, 10)
    np.testing.assert_array_equal(decode_image(data, LIMIT), Image.open(io.BytesIO(image_bytes(noise(6, 10), format))))


def palette(**info):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image_bytes(image, **info)


MODES = {
    "grey": (image_bytes(Image.new("L", (2, 2), 70)), (70, 70, 70)),
    "one bit": (image_bytes(Image.new("1", (2, 2), 1)), (255, 255, 255)),
    "palette": (palette(), (10, 20, 30)),
    "transparent palette": (palette(transparency=1), (255, 255, 255)),
    "alpha": (image_bytes(Image.new("RGBA", (2, 2), (255, 0, 0, 51))), (255, 204, 204)),
    "grey with alpha": (image_bytes(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
    "CMYK": (image_bytes(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
    "16-bit PNG": (image_bytes(np.full((2, 2), 100 * 257, np.uint16)), (100, 100, 100)),
    "16-bit PGM": (image_bytes(np.full((2, 2), 100 * 257, np.uint16), "PPM"), (100, 100, 100)),
    "float": (image_bytes(np.full((2, 2), 0.2, np.float32), "TIFF"), (51, 51, 51)),
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(mode):
    data, colour = MODES[mode]
    np.testing.assert_array_equal(decode_image(data, LIMIT), np.full((2, 2, 3), colour))


def test_the_pixel_limit_holds_for_images_and_frames():
    assert image_size(image_bytes(noise(10, 10)), 100) == (10, 10)
    with pytest.raises(DataError, match=r"110 pixels, but max_image_pixels is 100\."):
        image_size(image_bytes(noise(10, 11)), 100)
    with pytest.raises(DataError, match="max_image_pixels"):
        image_size(b"P5 60000 60000 255\n", LIMIT)
    video = video_bytes(grey_frames(2))
    assert read_timeline(video, 32 * 48).height == 32
    with pytest.raises(DataError, match="max_image_pixels"):
        read_timeline(video, 32 * 48 - 1)


def test_an_animated_gif_is_a_video():
    animation = video_bytes(grey_frames(5), format="gif", codec="gif")
    assert not is_still_image(animation, LIMIT) and len(read_timeline(animation, LIMIT).ticks) == 5
    assert is_still_image(image_bytes(noise(4, 4), "GIF"), LIMIT)


MOVING = np.stack([np.roll(noise(32, 48) // 4 + 6 * number, number, axis=1) for number in range(30)])
VIDEOS = {
    "B-frames": video_bytes(MOVING, g="6", bf="3"),
    "open groups": video_bytes(MOVING, format="matroska", g="6", **{"x264-params": "open-gop=1:b-adapt=0:bframes=2"}),
    "avi": video_bytes(MOVING, format="avi", codec="mpeg4", bf="2"),
    "transport stream": video_bytes(MOVING, format="mpegts"),
}


@settings(max_examples=25)
@given(st.sampled_from(sorted(VIDEOS)), st.lists(st.integers(0, 29), min_size=1, max_size=6).map(sorted))
def test_chosen_frames_are_those_of_decoding_everything(name, numbers):
    with av.open(io.BytesIO(VIDEOS[name])) as container:
        everything = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert len(read_timeline(VIDEOS[name], LIMIT).ticks) == 30
    np.testing.assert_array_equal(decode_frames(VIDEOS[name], numbers, (32, 48), LIMIT), everything[numbers])


def test_frames_are_chosen_by_their_times_when_the_rate_varies():
    timeline = read_timeline(lossless(grey_frames(8), times=[0, 1, 2, 3, 4, 10, 20, 30]), LIMIT)
    assert timeline.seconds == 4
    assert timeline.spread(timeline.count_at(1)) == [0, 5, 6, 7]


def test_a_video_from_a_turned_phone_is_upright():
    frames = np.zeros((2, 32, 48, 3), np.uint8)
    frames[:, :16] = 255
    data = video_bytes(frames, rotation=90)
    assert read_timeline(data, LIMIT)[:2] == (48, 32)
    np.testing.assert_allclose(decode_frames(data, [1], (48, 32), LIMIT)[0], np.rot90(frames[1]), atol=12)


@pytest.mark.parametrize(("format", "rate"), [("wav", 8000), ("wav", 16000), ("flac", 44100), ("mp3", 48000)])
def test_sound_of_any_rate_is_the_mean_of_its_channels(format, rate):
    data = audio_bytes(np.stack([tone(0.5, rate), tone(0.5, rate, 300)]), rate, format)
    assert count_samples(data, 16000) == 8000
    expected = (tone(0.5) + tone(0.5, pitch=300)) / 2
    np.testing.assert_allclose(decode_audio(data, 16000, 8000)[400:-400], expected[400:-400], atol=0.04)
    np.testing.assert_array_equal(decode_audio(data, 16000, 8000, 1000), decode_audio(data, 16000, 8000)[:1000])


def test_a_file_that_is_cut_short_is_an_error():
    with pytest.raises(DataError, match="damaged"):
        decode_image(image_bytes(noise(64, 64), "JPEG")[:-900], LIMIT)
    flac = audio_bytes(tone(2), format="flac")
    with pytest.raises(DataError, match="damaged"):
        decode_audio(flac[: len(flac) * 3 // 4], 16000, 32000)
    with pytest.raises(DataError, match="no video or audio"):
        read_timeline(VIDEOS["B-frames"][:900], LIMIT)


SOUND = audio_bytes(tone(0.2), format="flac")
READERS = {
    image_bytes(noise(8, 8)): lambda data: (image_size(data, LIMIT), decode_image(data, LIMIT)),
    SOUND: lambda data: decode_audio(data, 16000, count_samples(data, 16000), 16000),
    VIDEOS["B-frames"]: lambda data: decode_frames(data, read_timeline(data, LIMIT).spread(3), (32, 48), LIMIT),
}


@settings(max_examples=90)
@given(st.sampled_from(list(READERS)), st.floats(0, 0.999), st.integers(0, 255))
def test_a_changed_byte_decodes_or_is_a_data_error(data, place, value):
    changed = bytearray(data)
    changed[int(place * len(data))] = value
    try:
        READERS[data](bytes(changed))
    except DataError as error:
        assert str(error).endswith(".")


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(VIDEOS["transport stream"])
    script = b"ffconcat version 1.0\nfile other.ts\n"
    with av.open(io.BytesIO(script)) as unguarded:
        assert next(unguarded.decode(video=0)).height == 32
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{tmp_path}/other.ts\n#EXT-X-ENDLIST\n".encode()
    for playlist in (script, hls):
        with pytest.raises(DataError, match="no playlist"):
            read_timeline(playlist, LIMIT)


@pytest.mark.parametrize(("module", "read"), [("PIL.Image", image_size), ("av", read_timeline)])
def test_a_missing_extra_is_named(monkeypatch, module, read):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=r"pip install 'oneshape\[media\]'"):
        read(b"", LIMIT)


def test_a_payload_holds_arrays_but_no_pickle():
    value = {"a": [noise(2, 3).T, np.array(1.5)], "b": b"\0", "c": None}
    np.testing.assert_equal(unpack(pack(value)), value)
    file = io.BytesIO()
    np.save(file, np.array([{}], object))
    with pytest.raises(DataError, match="cannot read the array"):
        read_array(file.getvalue())
