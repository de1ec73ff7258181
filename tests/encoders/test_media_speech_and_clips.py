import numpy as np
import pytest
from media_support import (
    assert_same_batches,
    audio_bytes,
    examples,
    grey_frames,
    image_bytes,
    lossless,
    noise,
    pipeline,
    processor,
    tone,
    write,
)

from oneshape import ConfigError, DataError, PositionError


def test_whisper_gets_the_processors_features_and_one_start_token(tmp_path):
    own, stereo = processor("whisper"), np.stack([tone(0.5, 44100)] * 2)
    files = {"a.wav": audio_bytes(tone(0.5)), "b.flac": audio_bytes(stereo, 44100, "flac")}
    files["c.mp3"] = audio_bytes(tone(0.5, 22050), 22050, "mp3")
    spelled = "<|startoftranscript|><|fr|><|transcribe|><|notimestamps|>Un ton.<|endoftext|>"
    records = [
        {"audio": "a.wav", "text": "A tone."},
        {"path": "b.flac", "sentence": "A tone.", "language": "German", "task": "translate"},
        {"audio": "c.mp3", "text": spelled},
        {"audio": "a.wav", "text": "<|0.00|>A tone.<|0.50|>"},
    ]
    pipe = pipeline(write(tmp_path, records, files), "whisper", source={"language": "en"}, batch_size=4)
    batch = pipe[0]
    inputs = [
        ids[mask].tolist()
        for ids, mask in zip(batch["decoder_input_ids"], batch["decoder_attention_mask"], strict=True)
    ]
    assert [own.tokenizer.decode(ids, decode_with_timestamps=True) for ids in inputs] == [
        "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>A tone.",
        "<|startoftranscript|><|de|><|translate|><|notimestamps|>A tone.",
        spelled.removesuffix("<|endoftext|>"),
        "<|startoftranscript|><|en|><|transcribe|><|0.00|>A tone.<|0.50|>",
    ]
    assert [row[row != -100].tolist() for row in batch["labels"]] == [[*ids[1:], 50257] for ids in inputs]
    expected = own.feature_extractor(tone(0.5), sampling_rate=16000)["input_features"][0]
    np.testing.assert_array_equal(batch["input_features"][0], expected)
    for features in batch["input_features"][1:]:
        np.testing.assert_allclose(features[:, 3:45].max(axis=0), expected[:, 3:45].max(axis=0), atol=0.03)


def test_whisper_takes_30_seconds_and_448_labels_but_no_more(tmp_path):
    files = {f"{seconds}.wav": audio_bytes(tone(seconds, 1000, 100), 1000) for seconds in (1, 30, 31)}
    # Language, task, no timestamps and the end token are four more.
    records = [{"audio": "30.wav", "text": " a" * 444}, {"audio": "31.wav", "text": "a"}]
    path = write(tmp_path, [*records, {"audio": "1.wav", "text": " a" * 445}], files)
    source = {"language": "en"}
    with pytest.raises(DataError, match=r"line 2: found 496000 samples, but a row holds 480000\. 2 of 3"):
        pipeline(path, "whisper", source=source)
    kept = examples(pipeline(path, "whisper", source=source, overflow="truncate"))
    assert [(example["file"], len(example["labels"]) - 1) for example in kept] == [("30.wav", 448), ("1.wav", 448)]


def test_an_unknown_language_and_a_part_past_the_end_of_a_file_are_refused(tmp_path):
    path = write(tmp_path, [{"audio_filepath": "a.wav", "text": "a", "offset": 1.5}], {"a.wav": audio_bytes(tone(0.1))})
    with pytest.raises(DataError, match=r"line 1: a\.wav: found a part from 1\.5 .* the file has 0\.10"):
        pipeline(path, "whisper")
    path = write(tmp_path, [{"audio": "a.wav", "text": "a", "language": "elvish"}], {"a.wav": audio_bytes(tone(0.1))})
    with pytest.raises(DataError, match="line 1: language: found 'elvish'"):
        pipeline(path, "whisper")


def clips(path, source=None, tokenizer="bytes", keys=(), **collator):
    slot = {"max_frames": 9, "max_height": 32, "max_width": 48, "prompt_length": 8} | collator
    return pipeline(path, "open_sora_plan", source=source, tokenizer=tokenizer, collator=slot, **dict(keys))


def as_pixels(video):
    return np.rint((video + 1) * 127.5).transpose(1, 2, 3, 0)


def test_videos_and_images_keep_their_pixels_and_get_a_caption_for_each_encoder(tmp_path, gpt2):
    frames, picture = noise(6, 18, 20), noise(9, 8)
    files = {"a.mkv": lossless(frames), "b.png": image_bytes(picture)}
    path = write(tmp_path, [{"path": "a.mkv", "cap": ["a cat"]}, {"image": "b.png", "text": "a dog"}], files)
    first, second = clips(path, tokenizer=["bytes", {"name": gpt2}], prompt_length=[8, 4])
    np.testing.assert_array_equal(as_pixels(first["video"][0, :, :6, :18, :20]), frames)
    np.testing.assert_array_equal(as_pixels(second["video"][0, :, :1, :9, :8]), picture[None])
    assert (first["video_mask"].sum(), second["video_mask"].sum()) == (3 * 3 * 3, 1 * 2 * 1)
    assert first["prompt_ids_2"][0, 0].tolist() == [*gpt2("a cat")["input_ids"], 50256, 50256]
    assert (first["prompt_mask"].sum(), first["prompt_mask_2"].sum()) == (5, 2)
    with pytest.raises(ConfigError, match="tokenizer: found 1, expected 2"):
        clips(path, prompt_length=[8, 4])


def test_an_oversize_clip_is_an_error_unless_the_source_says_how_to_shrink_it(tmp_path):
    path = write(tmp_path, [{"video": "a.mkv", "caption": "a"}], {"a.mkv": lossless(grey_frames(20, 64, 128))})

    def video(keys=(), **source):
        return examples(clips(path, source, keys=keys))[0]["video"]

    def numbers(video):
        return np.rint(as_pixels(video)[:, 0, 0, 0] / 8).tolist()

    with pytest.raises(DataError, match="line 1: found 20 frames, but a row holds 9"):
        video(resize="fit")
    with pytest.raises(DataError, match="line 1: found 64 height, but a row holds 32"):
        video(video_fps=2)
    assert video(resize="fit", video_fps=2).shape == (3, 4, 24, 48)
    assert video(resize="crop", video_fps=2).shape == (3, 4, 32, 48)
    assert numbers(video(resize="fit", video_fps=2)) == [0, 5, 10, 15]
    assert numbers(video(resize="fit", max_video_frames=5)) == [0, 4, 8, 12, 16]
    assert numbers(video({"overflow": "truncate"}, resize="fit")) == list(range(9))


def test_image_to_video_shows_the_given_frames_and_no_others(tmp_path):
    files = {"a.mkv": lossless(noise(5, 32, 48)), "b.png": image_bytes(noise(32, 48))}
    path = write(tmp_path, [{"video": name, "caption": "a"} for name in files], files)
    clip, picture = clips(path, {"given_frames": [0, -1]}, image_to_video=True)
    assert clip["input_mask"][0, 0, :, 0, 0].tolist() == [False, True, True, True, False, True, True, True, True]
    np.testing.assert_array_equal(clip["masked_video"], clip["video"] * ~clip["input_mask"])
    assert clip["masked_video"].any() and picture["input_mask"].all()


def test_a_grouped_plan_puts_like_shapes_in_a_step_and_keeps_every_clip(tmp_path):
    shapes = [(5, 16, 16), (2, 16, 16), (5, 32, 16), (5, 16, 16), (2, 16, 16), (5, 16, 16), (5, 32, 16)]
    files = {f"{index}.mkv": lossless(grey_frames(*shape)) for index, shape in enumerate(shapes)}
    path = write(tmp_path, [{"video": name, "caption": "a"} for name in files], files)
    keys = {"batch_size": 2, "shuffle": True, "packing": "whole"}
    pipe = clips(path, keys=keys, group_by="shape")
    steps = [[example for row in pipe.examples(step) for example in row] for step in range(len(pipe))]
    assert [len({example["video"].shape for example in step}) for step in steps] == [1] * 4
    assert sorted(example["file"] for step in steps for example in step) == sorted(files)
    assert_same_batches(clips(path, keys=keys, group_by="shape").resume(pipe.position(1)), list(pipe)[1:])
    with pytest.raises(PositionError, match="batch_size"):
        clips(path, keys=keys | {"batch_size": 4}, group_by="shape").resume(pipe.position(1))
