"""Media on a message, in tags, as bare base64, as samples, and as a part of a file."""

import base64

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from encoders_support import assistant, encode, user
from media_support import audio_bytes, chat, image_bytes, noise, pipeline, processor, tone, write

from oneshape import DataError
from oneshape.media import audio

FILES = {"a.png": image_bytes(noise(28, 56))}
BASE64 = base64.b64encode(FILES["a.png"])
RISING = np.concatenate([tone(1, pitch=pitch) for pitch in (300, 900, 2700)])


def test_an_image_on_a_message_in_tags_or_in_bare_base64(tmp_path):
    questions = [user("Who?") | {"images": ["a.png"]}, user("<image>Who?") | {"image": BASE64.decode()}]
    records = [{"messages": [question, assistant("Ann")]} for question in questions]
    records += [
        records[1] | {"messages": [user("<image>Who?") | {"image": "a.png"}, assistant("Ann")], "image": "a.png"}
    ]
    records += [chat("<img>a.png</img>Who?", "Ann"), chat("<img>a.png</img>Who?", "Ann", images=["a.png"])]
    records += [chat("<image>Who?", "Ann", image=base64.urlsafe_b64encode(FILES["a.png"]).decode().rstrip("="))]
    inline = {"inlineData": {"mimeType": "image/png", "data": BASE64.decode()}}
    records += [{"contents": [{"role": "user", "parts": [inline, {"text": "Who?"}]}, assistant("Ann")]}]
    expected, *others = pipeline(write(tmp_path, [chat("<image>Who?", "Ann", images=["a.png"]), *records], FILES))
    assert expected["image_mask"].any()
    np.testing.assert_equal(others, [expected] * len(records))


def test_an_image_on_a_message_is_refused_by_a_collator_of_text():
    with pytest.raises(DataError, match="a message with image content"):
        encode({"messages": [user("Who?") | {"images": ["a.png"]}, assistant("Ann")]})


def test_a_spelled_placeholder_may_be_text(tmp_path):
    path = write(tmp_path, [chat("<image>Is <|image_pad|> a token?", "Yes: <|im_end|>", images=["a.png"])], FILES)
    pipe = pipeline(path, source={"special_tokens": "text"})
    ids, labels = pipe[0]["input_ids"], pipe[0]["labels"]
    assert (ids == pipe.tokenizer.convert_tokens_to_ids("<|image_pad|>")).sum() == 2
    assert pipe.tokenizer.decode(labels[labels != -100], skip_special_tokens=True) == "Yes: <|im_end|>"


def test_whisper_hears_an_array_and_the_part_that_a_record_names(tmp_path):
    second = RISING[16000:32000]
    files = {"all.wav": audio_bytes(RISING), "part.wav": audio_bytes(second)}
    records = [
        {"audio_filepath": "all.wav", "offset": 1, "duration": 1},
        {"audio": "all.wav", "start_time": "1.0", "end_time": "2.0"},
        {"audio": {"path": "all.wav", "start": 1, "end": 2}},
        {"audio": "part.wav", "begin_time": 61, "end_time": 62},
        {"audio": {"path": "gone.wav", "array": second.tolist(), "sampling_rate": 16000}},
        {"audio": second.tolist(), "sampling_rate": 16000},
    ]
    paths = [write(tmp_path, [record | {"text": "a"} for record in records], files), tmp_path / "data.parquet"]
    pq.write_table(pa.Table.from_pylist([records[4] | {"text": "a"}]), paths[1])
    expected = processor("whisper").feature_extractor(second, sampling_rate=16000)["input_features"]
    batches = [batch for path in paths for batch in pipeline(path, "whisper", source={"language": "en"})]
    np.testing.assert_equal([batch["input_features"] for batch in batches], [expected] * 7)


def test_a_chat_hears_an_array_and_a_part(tmp_path):
    files = {"all.wav": audio_bytes(RISING), "part.wav": audio_bytes(RISING[8000:16000])}
    parts = [{"audio": "part.wav"}, {"audio": "all.wav", "audio_start": 0.5, "audio_end": 1}]
    parts += [{"audio": {"array": RISING[8000:16000].tolist(), "sampling_rate": 16000}}]
    records = [chat([{"type": "audio", **part}, "What?"], "A tone") for part in parts]
    expected, *others = pipeline(
        write(tmp_path, records, files), "qwen3omni", collator={"max_audios": 1, "max_audio_frames": 125}
    )
    assert expected["audio_mask"].any()
    np.testing.assert_equal(others, [expected] * 2)


@pytest.mark.parametrize("format", ["wav", "flac", "mp3"])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (1.25, 2.5), (2, None)])
def test_a_part_has_the_samples_that_the_whole_file_has_there(format, start, end):
    data = audio_bytes(RISING, format=format)
    whole, part = (
        audio.decode_audio(x, 16000, audio.count_samples(x, 16000)) for x in (data, audio.part_of(data, start, end))
    )
    np.testing.assert_array_equal(part, whole[int(start * 16000) : end and int(end * 16000)])


def test_samples_need_a_rate_and_a_known_range():
    assert audio.decode_audio(audio.from_samples([[16384] * 4, [0] * 4], {"sr": 8000}), 8000, 4).tolist() == [0.25] * 4
    with pytest.raises(DataError, match="no whole sampling_rate"):
        audio.from_samples([0.1, 0.2], {})
    with pytest.raises(DataError, match="from -1 to 1"):
        audio.from_samples([0.1, 2000.5], {"sampling_rate": 8000})
