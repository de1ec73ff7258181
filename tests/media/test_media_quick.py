"""The quick way to pixels, against the processors themselves."""

import copy
import io
import wave
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from media_support import SMALL, audio_bytes, lossless, noise, pipeline, processor, write
from PIL import Image
from tile_processors import tiled

from oneshape.collators.pixels import normalized
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import DataError
from oneshape.media import audio, expansion
from oneshape.media.expansion import Expander, as_arrays
from oneshape.media.pixel_kernels import as_planes

GRIDS = ["qwen2vl", "qwen3vl", "glm4v_moe"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in (*GRIDS, "internvl") for kind in ("image", "video")]
    + [(name, "image") for name in ("llava", "llava_next", "pixtral", "llama4", "gemma4")],
)
def test_it_is_taken_and_gives_the_very_same_pixels(name, kind):
    stock = processor(name) if name in (*GRIDS, "internvl") else tiled(name)
    sizes = SMALL if name in GRIDS else {}
    expander = Expander(stock, ProcessorOptions(name=stock, images_kwargs=sizes, videos_kwargs=sizes))
    assert expander._quickest(kind) is not stock

    @settings(max_examples=8)
    @given(st.integers(32, 150), st.integers(32, 150), st.integers(2, 5))
    def check(height, width, count):
        frames = noise(count, height, width)
        item = {"kind": kind, "size": [height, width], "ticks": list(range(count)), "end": count, "tick": [1, 2]}
        if kind == "image":
            pixels = Image.fromarray(frames[0])
            key, expected = (
                "pixel_values",
                stock(text=[stock.image_token], images=[[pixels]], images_kwargs=dict(sizes)),
            )
        else:
            key, pixels = "pixel_values_videos", frames
            expected = stock.video_processor([frames], do_sample_frames=False, **sizes)
        found = expander.process(item, pixels, None, 0)
        (name,) = found.keys() & {"pixel_values", key}
        np.testing.assert_array_equal(found[name], as_arrays({key: expected[key]})[key], strict=True)

    check()


def test_memory_is_used_again_only_once_nothing_refers_to_it():
    frames = noise(1, 600, 600)
    kept = as_planes(frames, None)[0, 1, 5:]
    blocks = [weakref.ref(as_planes(frames // divisor, None).base) for divisor in (2, 3)]
    assert all(block() is not None and block() is not kept.base for block in blocks)
    np.testing.assert_array_equal(kept, frames[0, 5:, :, 1])


def test_an_image_too_large_for_one_block_of_pillow_takes_the_quick_way_too():
    stock, image = processor("qwen2vl"), Image.fromarray(noise(70, 70)).resize((2100, 2100), 0)
    found = Expander(stock, ProcessorOptions(name=stock, images_kwargs=SMALL)).process(
        {"kind": "image"}, image, None, 0
    )
    np.testing.assert_array_equal(found["pixel_values"], stock.image_processor(image, **SMALL)["pixel_values"])


def test_a_copy_that_gives_other_pixels_is_not_used(monkeypatch):
    stock = tiled("llava")
    wrong = copy.deepcopy(stock)
    wrong.image_processor.image_mean = (0.1, 0.1, 0.1)
    monkeypatch.setattr(expansion, "quickened", lambda *_: wrong)
    assert Expander(stock, ProcessorOptions(name=stock))._quickest("image") is stock


@pytest.mark.parametrize("channels", [1, 2])
def test_a_plain_wav_file_gives_the_samples_that_ffmpeg_gives(channels):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((channels, 2, 16000, 0, "NONE", ""))
        sound.writeframes(np.random.default_rng(0).integers(-(2**15), 2**15, 9000 * channels, np.int16).tobytes())
    data = file.getvalue()
    np.testing.assert_array_equal(audio._plain_wav(data, 16000, 9000), audio._decoded(data, 16000, 9000), strict=True)
    with pytest.raises(DataError, match="damaged"):
        audio.decode_audio(data[:-4000], 16000, 9000)


def test_whisper_gets_the_features_of_the_clip_padded_to_30_seconds(tmp_path):
    rng = np.random.default_rng(0)
    clips = [rng.uniform(-0.5, 0.5, count).astype(np.float32) for count in (100, 9440, 10240, 123457, 479990)]
    records = [{"audio": f"{number}.wav", "text": "a", "language": "en"} for number in range(len(clips))]
    path = write(tmp_path, records, {f"{number}.wav": audio_bytes(clip) for number, clip in enumerate(clips)})
    for batch, clip in zip(pipeline(path, "whisper"), clips, strict=True):
        expected = processor("whisper").feature_extractor(clip, sampling_rate=16000)["input_features"]
        np.testing.assert_allclose(batch["input_features"], expected, atol=2e-7, rtol=0)


def test_a_clip_in_bytes_normalises_to_the_clip_in_floats(tmp_path):
    path = write(tmp_path, [{"video": "a.mkv", "caption": "a"}], {"a.mkv": lossless(noise(3, 10, 12))})
    slot = {"max_frames": 5, "max_height": 16, "max_width": 16}
    wide, narrow = (
        pipeline(path, "open_sora_plan", tokenizer="bytes", collator=slot | {"pixel_dtype": dtype})[0]
        for dtype in ("float32", "uint8")
    )
    assert narrow["video"].dtype == np.uint8
    np.testing.assert_allclose(normalized(narrow)["video"], wide["video"], atol=1e-6)
