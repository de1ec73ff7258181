"""What holds for every record with media: its examples, and the rule for the values beside it."""

import copy

import numpy as np
import pytest
from media_support import (
    QWEN_PARTS,
    audio_bytes,
    chat,
    chatml,
    examples,
    image_bytes,
    learned,
    noise,
    pipeline,
    processor,
    tone,
    write,
)
from tile_processors import upstream_tokenizer

import oneshape
from oneshape import DataError, tools

FILES = {f"{n}.png": image_bytes(noise(28, 28, seed=n)) for n in range(2)} | {"a.wav": audio_bytes(tone(3))}
# As Qwen3 does, it opens only the last answer with an empty thought.
THINKING = (
    chatml(QWEN_PARTS)
    .replace("+ '\\n' }}", "+ '\\n' }}{{ '<think></think>\\n' if loop.last and message.role == 'assistant' }}", 1)
    .replace("assistant\\n' if add", "assistant\\n<think></think>\\n' if add")
)
TWO_TURNS = chat("<image>one?", "red", "<image>two?", "blue", images=["0.png", "1.png"])
BAGEL = {"name": "bagel", "length": 64, "max_patches": 64, "max_images": 2, "max_height": 32, "max_width": 32}
BAGEL |= {"vision_start_token_id": 3, "vision_end_token_id": 4, "min_vit_size": 28}


@pytest.fixture(scope="module")
def thinking():
    own = copy.copy(processor("qwen2vl"))
    own.chat_template = THINKING
    return own


def test_each_example_of_a_chat_has_its_own_media_and_the_records_columns(tmp_path, thinking):
    path = write(tmp_path, [TWO_TURNS | {"tag": "x", "weight": 2}], FILES)
    collator = {"length": 128, "loss_weights": True}
    pipe = pipeline(path, processor=thinking, collator=collator, source={"keep_columns": ["tag"]})
    found = examples(pipe)
    assert [each["files"] for each in found] == [["0.png"], ["0.png", "1.png"]]
    assert [learned(pipe.tokenizer, each["labels"]) for each in found] == ["red<|im_end|>", "blue<|im_end|>"]
    for each, batch in zip(found, pipe, strict=True):
        prompt = each["input_ids"][: np.argmax(each["labels"] != -100)]
        assert pipe.tokenizer.decode(prompt).endswith("assistant\n<think></think>\n") and each["tag"] == "x"
        assert batch["image_mask"].sum() == len(each["files"]) and batch["loss_weights"].max() == 2
    assert "1 records give 2 examples" in str(tools.inspect(pipe))


def test_so_it_has_for_a_model_with_no_processor(tmp_path):
    tokenizer = copy.deepcopy(upstream_tokenizer())
    tokenizer.chat_template = THINKING
    collator = {"length": 512, "image_size": 16, "patch_size": 4, "max_tiles": 12}
    path = write(tmp_path, [TWO_TURNS], FILES)
    found = examples(pipeline(path, "deepseekvl2", processor=None, tokenizer=tokenizer, collator=collator))
    assert [each["files"] for each in found] == [["0.png"], ["0.png", "1.png"]]
    assert [learned(tokenizer, each["labels"]) for each in found] == ["red<|im_end|>", "blue<|im_end|>"]


def test_a_side_of_a_pair_that_needs_two_sequences_is_refused(tmp_path, thinking):
    chosen, rejected = (chat("q", answer, "and?", "no")["messages"] for answer in "ab")
    path = write(tmp_path, [{"chosen": chosen, "rejected": rejected}])
    with pytest.raises(DataError, match=r"chosen: found several answers.*split_chats: false"):
        pipeline(path, "qwen2vl_dpo", processor=thinking, collator={"length": 128})


def test_a_placeholder_or_a_tag_that_a_message_spells_stays_text(tmp_path):
    text = 'why <|image_pad|> or <img src="gone.png">?'
    pipe = pipeline(write(tmp_path, [chat(text, "a")]))
    (ids,) = (each["input_ids"] for each in examples(pipe))
    assert text in pipe.tokenizer.decode(ids) and pipe.tokenizer.convert_tokens_to_ids("<|image_pad|>") not in ids


@pytest.mark.parametrize("key", ["value", "content", "url", "image"])
def test_a_part_names_its_file_under_any_usual_key(tmp_path, key):
    parts = [{"type": "image_url", key: "0.png", "detail": "low"}, {"type": "text", "text": "what?"}]
    (example,) = examples(pipeline(write(tmp_path, [chat(parts, "a")], FILES)))
    assert example["files"] == ["0.png"]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (chat("<image>", "a", images=["0.png"], bbox=[1, 2, 3, 4]), "bbox"),
        (chat("<image>", "a", images=[{"path": "0.png", "crop": [1, 2, 3, 4]}]), "images.crop"),
        (chat([{"type": "image", "image": "0.png", "crop": [1, 2, 3, 4]}], "a"), "messages.crop"),
        (chat([{"type": "image", "caption": "A square"}], "a", images=["0.png"]), "messages.caption"),
        ({"input_ids": [1, 2, 3, 4], "prompt_length": 2}, "prompt_length"),
        ({"input_ids": [1, 2, 3, 4], "learn": [0, 0, 1, 1]}, "learn"),
    ],
)
def test_a_value_that_may_matter_stops_the_run_until_it_is_left_out(tmp_path, record, name):
    path = write(tmp_path, [record], FILES)
    with pytest.raises(DataError, match=rf"line 1: .*columns: \{{{name}: null"):
        pipeline(path, on_error="skip")
    assert len(pipeline(path, source={"columns": {name: None}})) == 1


def test_what_a_processor_says_of_its_work_and_metadata_are_harmless(tmp_path):
    record = {"input_ids": [1, 2, 3], "attention_mask": [1, 1, 0], "mm_token_type_ids": [0, 0, 0], "origin": "web"}
    pipe = pipeline(write(tmp_path, [record]))
    assert examples(pipe)[0]["input_ids"].tolist() == [1, 2]
    assert "unused columns: mm_token_type_ids (1), origin (1)" in str(tools.inspect(pipe))


def test_a_format_with_no_place_for_reasoning_refuses_it(tmp_path):
    record = chat("<image>what?", "red", images=["0.png"])
    record["messages"][1]["reasoning_content"] = "It is not blue."
    with pytest.raises(DataError, match="reasoning_content"):
        pipeline(write(tmp_path, [record], FILES), "bagel", processor=None, tokenizer="bytes", collator=BAGEL)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "found no language"),
        ({"language": "de", "duration": 1}, "found duration: 1, but the file has 3.00"),
        ({"language": "de", "start_ms": 500}, "start_ms"),
    ],
)
def test_speech_that_would_be_learned_wrongly_is_refused(tmp_path, more, message):
    with pytest.raises(DataError, match=message):
        pipeline(write(tmp_path, [{"audio": "a.wav", "text": "Tag.", **more}], FILES), "whisper")


def test_a_file_that_changes_under_a_url_makes_a_new_store(tmp_path):
    path = write(tmp_path, [{"image": "a.png", "caption": "c"}])
    collator = {"name": "open_sora_plan", "max_frames": 1, "max_height": 16, "max_width": 16, "prompt_length": 4}
    config = {"sources": [{"path": str(path), "media_root": tmp_path.as_uri()}], "cache": str(tmp_path / "cache")}
    for grey, expected in ((0, -1), (255, 1)):
        (tmp_path / "a.png").write_bytes(image_bytes(np.full((16, 16, 3), grey, np.uint8)))
        pipe = oneshape.Pipeline.from_config(config, tokenizer="bytes", collator=collator, batch_size=1)
        assert pipe[0]["video"].astype(float).mean() == expected


@pytest.mark.parametrize(
    ("family", "record", "empty"),
    [
        ("whisper", {"audio": "a.wav", "text": "", "language": "de"}, {"audio": "", "text": "", "total": 7}),
        ("qwen2vl", chat("<image>", "a", images=["0.png"]), {"prompt": "", "completion": "", "images": []}),
        ("qwen2vl", {"input_ids": [1, 2]}, {"input_ids": [], "id": 7}),
    ],
)
def test_a_record_with_no_content_is_left_out_and_counted(tmp_path, family, record, empty):
    pipe = pipeline(write(tmp_path, [record, empty, {}], FILES), family)
    assert len(examples(pipe)) == 1 and "2 more records have no content" in str(tools.inspect(pipe))
