import base64
import io
import json
import tarfile

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from media_support import (
    SMALL,
    assert_same_batches,
    audio_bytes,
    chat,
    examples,
    grey_frames,
    image_bytes,
    learned,
    lossless,
    noise,
    pipeline,
    processor,
    tone,
    write,
)
from PIL import Image

from oneshape import ConfigError, DataError
from oneshape.config.media import ProcessorOptions
from oneshape.media import audio, images, video
from oneshape.media.expansion import Expander

# The processors of GLM and Omni hand tensors to NumPy in a way that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:__array_(_ implementation|wrap__ must):DeprecationWarning")

WIDE, TALL, FRAMES = noise(40, 90), noise(70, 30, seed=1), noise(20, 32, 48)
FILES = {"wide.png": image_bytes(WIDE), "tall.png": image_bytes(TALL), "clip.mkv": lossless(FRAMES)}
SMALL_TILES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
ANSWERS = "a red square<|im_end|>nothing<|im_end|>"
SQUARE = chat("<image>what is in the picture?", "a red square", images=["wide.png"])


def parts(*items):
    return [{"type": item} if item in ("image", "video", "audio") else {"type": "text", "text": item} for item in items]


def whole(family, messages, *, videos_kwargs=(), **inputs):
    """What the processor gives for a whole chat. FRAMES last 2 seconds, so 2 frames a second are every fifth."""
    own = processor(family)
    sizes = SMALL if family.startswith(("qwen", "glm")) else {}
    inputs.setdefault("images_kwargs", sizes)
    if "videos" in inputs:
        metadata = {"total_num_frames": 20, "fps": 10, "frames_indices": [0, 5, 10, 15], "duration": 2}
        sampled = {"video_metadata": [metadata], "do_sample_frames": False, "fps": 2}
        inputs["videos_kwargs"] = sizes | sampled | dict(videos_kwargs)
    return own(text=[own.apply_chat_template(messages["messages"])], return_tensors="pt", **inputs)


def assert_as_processed(pipe, expected):
    found = pipe.collator.to_upstream(pipe[0])
    assert "input_ids" in expected
    if "input_features" in expected:
        expected["input_features"] *= expected["feature_attention_mask"][:, None]
    for key in expected.keys() - {"pixel_attention_mask"}:
        np.testing.assert_array_equal(found[key], expected[key].reshape(found[key].shape), err_msg=key)
    # The plan's sizes came from headers, and are exact.
    size, report = pipe.collator.size(examples(pipe)[0]), pipe.report()
    assert report.fill == pytest.approx({name: size[name] / limit for name, limit in pipe.collator.budget.items()})
    assert pipe.loss_tokens(0) == np.count_nonzero(pipe[0]["labels"] != -100)


@pytest.mark.parametrize("family", ["qwen2vl", "qwen2_5vl", "qwen3vl", "glm4v_moe", "qwen3omni", "internvl"])
def test_tokens_and_pixels_are_the_processors_and_only_answers_have_a_loss(tmp_path, family):
    media = {"images": ["wide.png", "tall.png"], "videos": ["clip.mkv"]}
    record = chat("<image>what is <video> here?", "a red square", "and this?<image>", "nothing", **media)
    pipe = pipeline(write(tmp_path, [record], FILES), family, collator={"length": 256})
    messages = chat(
        parts("image", "what is ", "video", " here?"), "a red square", parts("and this?", "image"), "nothing"
    )
    assert_as_processed(pipe, whole(family, messages, images=[WIDE, TALL], videos=[FRAMES[::5]]))
    assert learned(pipe.tokenizer, pipe[0]["labels"]) == ANSWERS
    assert examples(pipe)[0]["files"] == ["wide.png", "clip.mkv", "tall.png"]


def test_smolvlm_gives_its_own_tiles_and_sets_the_collator(tmp_path):
    record = chat("<image>what?", "a red square", "and this?<image>", "nothing", images=["wide.png", "tall.png"])
    named = {"name": processor("supervised"), "images_kwargs": SMALL_TILES}
    pipe = pipeline(write(tmp_path, [record], FILES), "supervised", processor=named, collator={"length": 512})
    assert (pipe.collator.image_size, pipe.collator.image_seq_length, pipe.collator.max_tiles) == (64, 64, 8)
    messages = chat(parts("image", "what?"), "a red square", parts("and this?", "image"), "nothing")
    pictures = [[Image.fromarray(WIDE), Image.fromarray(TALL)]]
    assert_as_processed(pipe, whole("supervised", messages, images=pictures, images_kwargs=SMALL_TILES))
    assert learned(pipe.tokenizer, pipe[0]["labels"]) == " a red square<end_of_utterance> nothing<end_of_utterance>"


def test_audio_is_the_processors(tmp_path):
    clips = [tone(0.4003), tone(1.25, pitch=200)]
    files = {f"{index}.wav": audio_bytes(clip) for index, clip in enumerate(clips)}
    path = write(tmp_path, [chat("<audio> or <audio>?", "nothing", audios=list(files))], files)
    pipe = pipeline(path, "qwen3omni", collator={"max_audios": 2, "max_audio_frames": 125})
    assert_as_processed(pipe, whole("qwen3omni", chat(parts("audio", " or ", "audio", "?"), "nothing"), audio=clips))
    with pytest.raises(DataError, match=r"line 1: 1.wav: found 1.25 seconds.*max_audio_frames"):
        pipeline(path, "qwen3omni", collator={"max_audios": 2, "max_audio_frames": 124})


def test_a_videos_sound_comes_from_its_file_or_from_the_audio_after_it(tmp_path):
    sound = np.rint(tone(2) * 32768) / np.float32(32768)
    files = FILES | {"loud.mkv": lossless(FRAMES, sound=sound), "sound.wav": audio_bytes(sound)}
    records = [
        chat("<video>what?", "nothing", videos=["loud.mkv"]),
        chat("<video><audio>what?", "nothing", videos=["clip.mkv"], audios=["sound.wav"]),
        chat("<video>what?", "nothing", videos=["clip.mkv"]),
    ]
    options = {"max_audios": 1, "max_audio_frames": 200, "use_audio_in_video": True, "position_id_per_seconds": 25}
    pipe = pipeline(write(tmp_path, records, files), "qwen3omni", collator=options)
    together = {"load_audio_from_video": True, "audio_from_video_indices": [0], "position_id_per_seconds": 25}
    messages = chat(parts("video", "what?"), "nothing")
    expected = whole("qwen3omni", messages, videos=[FRAMES[::5]], audio=[sound], **together)
    found = pipe.collator.to_upstream(pipe[0])
    for key in ("input_ids", "input_features"):
        np.testing.assert_array_equal(found[key], expected[key])
    np.testing.assert_equal(pipe[0], pipe[1])
    assert not pipe[2]["audio_mask"].any()


def test_a_video_may_be_a_list_of_frames(tmp_path):
    frames = {f"{index}.png": image_bytes(frame) for index, frame in enumerate(FRAMES[::5])}
    records = [chat("<video>", "a", videos=[each]) for each in ("clip.mkv", list(frames))]
    records.append(chat([{"type": "video", "video": list(frames)}], "a"))
    path = write(tmp_path, records, FILES | frames)
    first, *others = pipeline(path, "qwen3vl")
    assert_same_batches(others, [first] * 2)
    (tmp_path / "3.png").write_bytes(frames["0.png"])
    assert not np.array_equal(pipeline(path, "qwen3vl")[1]["pixel_values_videos"], first["pixel_values_videos"])


def test_frame_times_stay_real_under_a_cap(tmp_path):
    files = {"long.mkv": lossless(grey_frames(24), fps=2), "short.mkv": lossless(grey_frames(4), fps=2)}
    path = write(tmp_path, [chat("<video><video>", "nothing", videos=list(files))], files)
    source = {"max_video_frames": 4}
    assert pipeline(path, "qwen2_5vl", source=source)[0]["second_per_grid_ts"][0, :2].tolist() == [6, 1]
    assert pipeline(path, "qwen3omni", source=source)[0]["video_second_per_grid"][0, :2].tolist() == [6, 1]
    pipe = pipeline(path, "qwen3vl", source=source)
    text = pipe.tokenizer.decode(examples(pipe)[0]["input_ids"], skip_special_tokens=True)
    assert "<1.5 seconds><7.5 seconds><0.2 seconds><1.2 seconds>" in text


@settings(max_examples=20)
@given(st.sampled_from(["supervised", "qwen3vl", "glm4v_moe", "internvl"]), st.integers(1, 150), st.integers(28, 150))
def test_sizes_without_pixels_are_those_with_them(family, height, width):
    sizes = {"internvl": {}, "supervised": SMALL_TILES}.get(family, SMALL)
    expander = Expander(processor(family), ProcessorOptions(name="", images_kwargs=sizes))
    item = {"kind": "image", "size": [height, width]}
    real = expander.process(item, Image.fromarray(noise(height, width)), None, 0)
    assert {key: array.shape for key, array in expander.stand_in(item)[1].items()} == {k: real[k].shape for k in real}


def test_a_processor_that_must_see_pixels_gives_the_same_sizes(tmp_path):
    import transformers

    class InNumPy(transformers.Qwen2VLImageProcessorPil):
        pass

    own = processor("qwen2vl")
    other = transformers.Qwen2VLProcessor(InNumPy(), own.tokenizer, own.video_processor, own.chat_template)
    path = write(tmp_path, [SQUARE], FILES)
    first, second = (pipeline(path, processor=each, collator={"length": 64})[0] for each in (own, other))
    np.testing.assert_array_equal(first["input_ids"], second["input_ids"])


def test_prepare_decodes_nothing_and_a_host_decodes_only_its_rows(tmp_path, monkeypatch):
    decoded, devices = [], set()
    for part in map(type, (processor("qwen2vl").image_processor, processor("qwen2vl").video_processor)):

        def resize(self, *arguments, own=part.resize, **named):
            resized = own(self, *arguments, **named)
            devices.add(resized.device.type)
            return resized

        monkeypatch.setattr(part, "resize", resize)
    for module, name in ((images, "decode_image"), (video, "decode_frames"), (audio, "decode_audio")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda data, *rest, own=original: decoded.append(data) or own(data, *rest))
    records = [SQUARE, chat("<video>", "nothing", videos=["clip.mkv"])]
    pipe = pipeline(write(tmp_path, records, FILES), batch_size=2)
    assert pipe.loss_tokens(0) and decoded == [] and devices == {"meta"}
    pipe.shard(1, 2)[0]
    assert decoded == [FILES["clip.mkv"]]


def test_every_way_to_bring_an_image_gives_one_batch(tmp_path):
    data, question = FILES["wide.png"], "what is in the picture?"
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    given_parts = [{"image": "wide.png"}, {"path": str(tmp_path / "wide.png")}, {"url": f"file://{tmp_path}/wide.png"}]
    records = [chat([{"type": "image", **part}, *parts(question)], "a red square") for part in given_parts]
    records += [
        chat([{"type": "image_url", "image_url": {"url": uri}}, *parts(question)], "a red square"),
        chat(parts("image", question), "a red square", images=["wide.png"]),
        {"conversations": SQUARE["messages"], "image": "wide.png"},
        {"question": question, "answer": "a red square", "image": "wide.png"},
    ]
    expected = pipeline(write(tmp_path, [SQUARE], FILES))[0]
    pipe = pipeline(write(tmp_path, records, name="ways.jsonl"), source={"unmarked_media": "first"})
    assert_same_batches(pipe, [expected] * len(records))

    table = pa.Table.from_pylist([SQUARE | {"images": [{"bytes": data, "path": "/gone/wide.png"}]}])
    pq.write_table(table, tmp_path / "data.parquet")
    assert_same_batches(pipeline(tmp_path / "data.parquet"), [expected])

    members = {"a.json": {"messages": SQUARE["messages"]}, "a.png": data}
    members |= {"b.json": SQUARE | {"images": ["1.png"]}, "b.0.png": FILES["tall.png"], "b.1.png": data}
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    assert_same_batches(pipeline(tmp_path / "data.tar"), [expected] * 2)


def test_no_placeholder_has_a_loss_in_a_document_or_an_answer(tmp_path):
    records = [{"text": "see <image>a square", "images": ["wide.png"]}, chat("draw", "so: <image>!", image="wide.png")]
    pipe = pipeline(write(tmp_path, records, FILES))
    assert [learned(pipe.tokenizer, example["labels"]) for example in examples(pipe)] == [
        "see <|vision_start|><|vision_end|>a square<|im_end|>",
        "so: <|vision_start|><|vision_end|>!<|im_end|>",
    ]


def test_a_generation_prompt_ends_where_the_answer_begins(tmp_path):
    pipe = pipeline(write(tmp_path, [SQUARE], FILES), source={"generation_prompt": True})
    assert pipe.tokenizer.decode(examples(pipe)[0]["input_ids"]).endswith("picture?<|im_end|>\n<|im_start|>assistant\n")
    assert pipe.loss_tokens(0) == 0 and pipe[0]["image_mask"].sum() == 1


def test_a_pair_holds_its_media_once(tmp_path):
    record = {"prompt": SQUARE["messages"][0]["content"], "chosen": "a red square", "rejected": "nothing"}
    path = write(tmp_path, [record | {"images": ["wide.png"], "margin": 0.5}], FILES)
    pipe = pipeline(path, "qwen2vl_dpo", collator={"pair_fields": ["margin"]})
    batch, single = pipe[0], pipeline(write(tmp_path, [SQUARE], name="one.jsonl"))[0]
    assert learned(pipe.tokenizer, batch["labels"]) == ANSWERS
    np.testing.assert_array_equal(batch["input_ids"][:, 0], single["input_ids"])
    np.testing.assert_array_equal(batch["pixel_values"], single["pixel_values"])
    assert batch["margin"][0, 0] == 0.5


def test_videoalign_gives_each_side_its_own_video(tmp_path):
    prompt, ratings = "rate <|im_end|> it <|VQ_reward|>", {"chosen_label": [1, 0, 22], "A_scores": [3, None, 1]}
    files = FILES | {"other.mkv": lossless(FRAMES[::-1])}
    upstream = {
        f"{side}_data": [{"role": "user", "content": [{"type": "video", "video": name}, *parts(prompt)]}]
        for side, name in (("A", "clip.mkv"), ("B", "other.mkv"))
    }
    records = [upstream | ratings, {"prompt": prompt, "video_A": "clip.mkv", "video_B": "other.mkv"} | ratings]
    reward, end = processor("videoalign").tokenizer.convert_tokens_to_ids(["<|VQ_reward|>", "<|im_end|>"])
    pipe = pipeline(write(tmp_path, records, files), "videoalign", collator={"reward_token_ids": [reward]})
    batch = pipe[0]
    np.testing.assert_equal(batch, pipe[1])
    for side, frames in enumerate((FRAMES, FRAMES[::-1])):
        expected = whole("qwen2vl", chat(parts("video")), videos=[frames[::5].copy()])["pixel_values_videos"]
        np.testing.assert_array_equal(batch["pixel_values_videos"][0, side, : len(expected)], expected)
        assert batch["input_ids"][0, side, batch["reward_positions"][0, side, 0, 0]] == reward
    assert np.count_nonzero(batch["input_ids"][0, 0][batch["segment_ids"][0, 0] > 0] == end) == 1
    assert batch["score_mask"][0, :, 0].tolist() == [[True, False, True], [False] * 3]


def test_a_host_with_no_image_has_the_same_arrays(tmp_path):
    pipe = pipeline(
        write(tmp_path, [SQUARE, chat("hello", "nothing")], FILES), batch_size=2, collator={"max_images": 2}
    )
    first, second = pipe.shard(0, 2)[0], pipe.shard(1, 2)[0]
    assert {key: array.shape for key, array in first.items()} == {key: array.shape for key, array in second.items()}
    assert (first["image_mask"].tolist(), second["image_mask"].tolist()) == ([[True, False]], [[False, False]])


def test_positions_start_again_with_each_packed_chat(tmp_path):
    pipe = pipeline(write(tmp_path, [SQUARE, SQUARE], FILES), packing="whole")
    positions, segments = pipe[0]["position_ids"][0], pipe[0]["segment_ids"][0]
    np.testing.assert_array_equal(positions[:, segments == 1], positions[:, segments == 2])
    assert (positions[1] != positions[2]).any()


def test_length_is_measured_after_expansion_and_no_image_is_cut(tmp_path):
    path = write(tmp_path, [chat("<image><image>?", "nothing", images=["wide.png", "tall.png"])], FILES)
    size = len(examples(pipeline(path))[0]["input_ids"])
    with pytest.raises(DataError, match=f"line 1: found {size} tokens, but a row holds {size - 1}"):
        pipeline(path, collator={"length": size - 1})
    with pytest.raises(DataError, match="line 1: found 20 patches, but a row holds 16"):
        pipeline(path, collator={"max_patches": 16})
    batch = pipeline(path, collator={"max_patches": 16}, overflow="truncate")[0]
    assert batch["image_mask"].sum() == 1
    assert 4 * np.count_nonzero(batch["image_index"] >= 0) == np.count_nonzero(batch["patch_segment_ids"]) == 12


BAD = {
    r"2 image placeholder\(s\) for 1 image": chat("<image><image>", "a", images=["wide.png"]),
    "0 image placeholder.*unmarked_media": chat("what?", "a", images=["wide.png"]),
    r"1 video placeholder.*markers: \{video: null\}": chat("what is <video> in HTML?", "a"),
    "gone.png: there is no file": chat("<image>", "a", images=["gone.png"]),
    "clip.mkv: found no image": chat("<image>", "a", images=["clip.mkv"]),
    "thin.png: found 300 x 1 pixels, expected one side to be at most 200 times": chat(
        "<image>", "a", images=["thin.png"]
    ),
    "big.png: found 70 x 70 = 4,900 pixels": chat("<image>", "a", images=["big.png"]),
    "found video_end: 1, but a file is taken whole": chat(
        [{"type": "video", "video": "clip.mkv", "video_end": 1}], "a"
    ),
    "frames of the sizes": chat("<video>", "a", videos=[["wide.png", "tall.png"]]),
    "takes no audio": chat("<audio>", "a", audios=["clip.mkv"]),
    "<img src=...> with the file 'wide.png'": chat('what is <img src="wide.png">?', "a"),
    "found 7, expected the path": chat("<image>", "a", images=[7]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_record_is_named_or_skipped_and_counted(tmp_path, message):
    files = FILES | {"thin.png": image_bytes(noise(1, 300)), "big.png": image_bytes(noise(70, 70))}
    path, source = write(tmp_path, [SQUARE, BAD[message]], files), {"max_image_pixels": 4000}
    with pytest.raises(DataError, match=f"data.jsonl.*line 2: .*{message}"):
        pipeline(path, source=source)
    assert len(pipeline(path, source=source, on_error="skip")) == 1


def test_a_marker_can_be_changed_or_be_plain_text(tmp_path):
    path = write(tmp_path, [chat("[img]what is <video>?", "a", images=["wide.png"])], FILES)
    (example,) = examples(pipeline(path, source={"markers": {"image": "[img]", "video": None}}))
    assert "<|vision_end|>what is <video>?" in processor("qwen2vl").tokenizer.decode(example["input_ids"])


def test_a_configuration_that_cannot_work_says_why(tmp_path):
    path, own, short = write(tmp_path, [SQUARE], FILES), processor("qwen2vl"), {"length": 64}
    with pytest.raises(DataError, match=r"line 1: .*set the configuration's `processor`"):
        pipeline(path, processor=None, collator=short)
    with pytest.raises(ConfigError, match="does not make the examples of internvl"):
        pipeline(path, "internvl", processor=own, collator=short)
    with pytest.raises(ConfigError, match="causal_lm takes only text"):
        pipeline(path, "causal_lm", processor=own, collator=short)
    with pytest.raises(ConfigError, match="both tokenizer and processor"):
        pipeline(path, tokenizer="bytes")
    with pytest.raises(ConfigError, match=r"sise.*Check images_kwargs"):
        pipeline(path, processor={"name": own, "images_kwargs": {"sise": 3}}, collator=short)


def test_a_saved_processor_finds_the_store_of_the_original(tmp_path):
    path = write(tmp_path, [SQUARE], FILES)
    for name in ("one", "other"):
        processor("qwen2vl").save_pretrained(tmp_path / name)
        assert pipeline(path, processor=str(tmp_path / name), collator={"length": 64})[0]["image_mask"].any()
    assert len(list(tmp_path.glob("cache/stores/*/manifest.json"))) == 1


def test_two_workers_decode_and_start_no_backend(tmp_path):
    def with_backends(batch):
        import os
        import sys

        import jax

        # This is refused once a backend has started.
        jax.config.update("jax_num_cpu_devices", 3)
        xla = "torch_xla" in sys.modules and sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized()
        return batch, os.getpid(), xla

    pipe = pipeline(write(tmp_path, [SQUARE, chat("<video>", "nothing", videos=["clip.mkv"])], FILES))
    loaded = pipe.dataset().map(with_backends).to_iter_dataset(grain.ReadOptions(0, 0))
    batches, workers, xla = zip(*loaded.mp_prefetch(grain.MultiprocessingOptions(2)), strict=True)
    assert_same_batches(batches, pipe)
    assert len(set(workers)) == 2 and not any(xla)
