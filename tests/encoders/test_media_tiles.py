"""auto, gemma3, gemma4 and paligemma from files, against their processors on each whole chat."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from media_support import chat, examples, image_bytes, learned, lossless, noise, pipeline, processor, write
from PIL import Image
from tile_processors import GRIDS, tiled

import oneshape
from oneshape.collators.base import to_tensors
from oneshape.sharding.xla import packed_forward

IMAGES = {"wide.png": noise(21, 50), "tall.png": noise(64, 30, seed=1), "small.png": noise(9, 13, seed=2)}
FILES = {name: image_bytes(pixels) for name, pixels in IMAGES.items()}
CHATS = [["wide.png"], ["tall.png", "small.png"], [], ["small.png"]]
AUTO = {"length": 512, "max_tiles": 16}


def made(folder, name, family="auto", collator=AUTO, **keys):
    records = [
        chat("<image>" * len(files) + "what is in the picture?", "a red square", images=files) for files in CHATS
    ]
    return pipeline(write(folder, records, FILES), family, collator=collator, **{"processor": tiled(name)} | keys)


def whole(stock, files, **kwargs):
    question = [{"type": "image"}] * len(files) + [{"type": "text", "text": "what is in the picture?"}]
    answer = [{"type": "text", "text": "a red square"}]
    text = stock.apply_chat_template([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    images = {"images": [[Image.fromarray(IMAGES[file]) for file in files]]} if files else {}
    return stock(text=[text], return_tensors="pt", **images, **kwargs)


def assert_as_processor(pipe, step, expected, atol=0.0):
    found = pipe.collator.to_upstream(to_tensors(pipe[step]))
    for key, value in expected.items():
        if key == "pixel_values" and "image_sizes" in expected:
            # A slot is as large as the largest image that the processor can give.
            assert not found[key][..., value.shape[-2] :, :].any() and not found[key][..., value.shape[-1] :].any()
            found[key] = found[key][..., : value.shape[-2], : value.shape[-1]]
        if key != "pixel_attention_mask":
            torch.testing.assert_close(
                found[key].double(), value.double(), atol=atol, rtol=0, msg=lambda m, k=key: k + m
            )


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("name", "family"),
    [(name, "auto") for name in ("llava", "llava_next", "llava_onevision", "pixtral", "llama4", "gemma3")]
    + [("gemma3", "gemma3"), ("gemma4", "gemma4")],
)
def test_every_output_of_the_processor_is_in_the_batch(tmp_path, name, family, dtype):
    pipe = made(tmp_path, name, family, (AUTO if family == "auto" else {"length": 512}) | {"pixel_dtype": dtype})
    atol = 0 if dtype == "float32" else 0.01 if name == "llama4" else 1e-6
    for step, files in enumerate(CHATS):
        assert_as_processor(pipe, step, whole(tiled(name), files), atol)
        assert learned(pipe.tokenizer, pipe[step]["labels"]) == "a red square<|im_end|>"
    assert pipe[0]["pixel_values"].dtype == dtype


def test_auto_serves_the_released_smolvlm(tmp_path):
    small = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    stock = processor("supervised")
    pipe = made(tmp_path, "llava", collator={"length": 1024}, processor={"name": stock, "images_kwargs": small})
    for step, files in enumerate(CHATS):
        assert_as_processor(pipe, step, whole(stock, files, images_kwargs=small))


@pytest.mark.parametrize("name", ["llava_next", "llava_onevision", "pixtral"])
def test_the_stock_model_takes_a_packed_batch_in_its_own_layout(tmp_path, name):
    pipe = made(tmp_path, name, packing="whole", batch_size=2)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = {"llava_next": "clip_vision_model", "llava_onevision": "siglip_vision_model"}.get(name, name)
    config = tf.AutoConfig.for_model(
        "llava" if name == "pixtral" else name,
        text_config=sizes | {"model_type": "llama", "vocab_size": len(pipe.tokenizer)},
        vision_config=sizes | {"model_type": tower, "patch_size": 4, "image_size": 32 if name == "pixtral" else 16},
        vision_feature_select_strategy="default" if name == "llava_next" else "full",
        vision_feature_layer=-1,
        image_grid_pinpoints=GRIDS,
        image_token_id=tiled(name).image_token_id,
    )
    torch.manual_seed(0)
    model, batch = tf.AutoModelForImageTextToText.from_config(config).eval(), to_tensors(pipe[0])
    assert batch["segment_ids"].max() > 1
    inputs = {key: value for key, value in pipe.collator.to_upstream(batch).items() if key != "mm_token_type_ids"}
    for logits, example in zip(model(**inputs).logits, examples(pipe), strict=True):
        alone = model(**whole(tiled(name), example.get("files", []))).logits[0]
        torch.testing.assert_close(logits[: len(alone)], alone)
    with pytest.raises(oneshape.OneshapeError, match="register_model"):
        packed_forward(model, batch)


def test_supervised_takes_the_placeholder_of_gemma_3_and_not_its_marker(tmp_path):
    batch = made(tmp_path, "gemma3", "supervised", {"length": 128})[0]
    assert batch["input_ids"][batch["image_index"] >= 0].tolist() == [tiled("gemma3").tokenizer.image_token_id] * 4


def test_gemma_3_keeps_an_image_with_its_crops(tmp_path):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    given = {"name": tiled("gemma3"), "images_kwargs": crops}
    pipe = made(tmp_path, "gemma3", "gemma3", {"length": 512}, processor=given)
    assert_as_processor(pipe, 1, whole(tiled("gemma3"), CHATS[1], images_kwargs=crops))
    assert pipe.examples(1)[0][0]["tiles_per_image"][0] > 1


def test_gemma_4_takes_videos_and_refuses_audio(tmp_path):
    frames, stock = noise(4, 24, 40), tiled("gemma4")
    path = write(tmp_path, [chat("<video>what?", "a square", videos=["a.mkv"])], {"a.mkv": lossless(frames, fps=2)})
    pipe = pipeline(path, "gemma4", processor=stock, collator={"length": 512, "max_frames": 5})
    text = "<|im_start|>user\n<|video|>what?<|im_end|>\n<|im_start|>assistant\na square<|im_end|>\n"
    timing = [{"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]}]
    expected = stock(text=[text], videos=[frames], do_sample_frames=False, video_metadata=timing, return_tensors="pt")
    assert_as_processor(pipe, 0, expected)
    with pytest.raises(oneshape.DataError, match="'input_features', for which this gemma4 collator has no place"):
        pipe.collator.convert({"input_ids": [1], "input_features": np.ones((1, 4, 4))})


@pytest.mark.parametrize(
    ("record", "prompt", "files"),
    [
        ({"prompt": "caption en", "completion": "a square", "image": "wide.png"}, "<image>caption en", ["wide.png"]),
        (chat("a <image><image>what?", "a square", images=CHATS[1]), "a <image><image>what?", CHATS[1]),
        ({"text": "a square", "image": "wide.png"}, "<image>", ["wide.png"]),
    ],
)
def test_paligemma_has_the_prefix_the_labels_and_the_types_of_its_processor(tmp_path, record, prompt, files):
    stock = tiled("paligemma")
    pipe = pipeline(write(tmp_path, [record], FILES), "paligemma", processor=stock, collator={"length": 64})
    images = [[Image.fromarray(IMAGES[file]) for file in files]]
    expected = stock(images=images, text=[prompt], suffix=["a square"], return_tensors="pt")
    assert_as_processor(pipe, 0, expected)
    for left_out in ("labels", "token_type_ids"):
        example = {key: value for key, value in expected.items() if key != left_out}
        np.testing.assert_equal(pipe.collator.batch_fn(1)([example]), pipe[0])


def test_paligemma_refuses_what_would_let_it_see_its_answer(tmp_path):
    options = {"processor": tiled("paligemma"), "collator": {"length": 64}}
    with pytest.raises(oneshape.DataError, match="one prompt and one answer"):
        pipeline(write(tmp_path, [chat("a", "b", "c", "d")]), "paligemma", **options)
    with pytest.raises(oneshape.DataError, match="a label in the prefix"):
        example = {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "token_type_ids": [0, 0, 1]}
        oneshape.collators.get("paligemma", length=4).convert(example)


class Unknown(tf.LlavaProcessor):
    def __call__(self, *args, **kwargs):
        return {**super().__call__(*args, **kwargs), "cross_attention_mask": [[1]]}


@pytest.mark.parametrize(
    ("name", "family", "collator", "words"),
    [
        ("paligemma", "auto", AUTO, "auto cannot serve a PaliGemmaProcessor.*family paligemma"),
        ("gemma4", "auto", AUTO, "auto cannot serve a Gemma4Processor.*family gemma4"),
        ("qwen2vl", "auto", AUTO, "auto cannot serve a Qwen2VLProcessor.*qwen2vl"),
        ("unknown", "auto", AUTO, "gives cross_attention_mask"),
        ("llava_next", "auto", {"length": 64}, "Set max_tiles"),
        ("llava_next", "supervised", {"length": 64}, "Use the collator auto"),
        ("llava", "auto", AUTO | {"image_mean": [0.5] * 3}, "with floats the processor does that"),
        ("gemma4", "gemma3", {"length": 64}, "does not make the examples of gemma3"),
        (
            "llava",
            "auto",
            AUTO | {"pixel_dtype": "uint8", "image_mean": [0.5] * 3},
            "not what the LlavaProcessor gives",
        ),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(tmp_path, name, family, collator, words):
    given = processor(name) if name == "qwen2vl" else copy.copy(tiled(name.replace("unknown", "llava")))
    if name == "unknown":
        given.__class__ = Unknown
    with pytest.raises(oneshape.ConfigError, match=words):
        made(tmp_path, "llava", family, collator, processor=given)
