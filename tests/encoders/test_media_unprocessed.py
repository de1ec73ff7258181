"""vita, deepseekvl2, bagel and unidisc from files. transformers has no processor for these, but it has their parts."""

import copy
import pickle

import numpy as np
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from media_support import audio_bytes, chat, examples, image_bytes, learned, lossless, noise, write
from PIL import Image
from tile_processors import upstream_tokenizer
from torchvision.transforms import functional
from transformers import audio_utils
from transformers.image_processing_utils import select_best_resolution
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

import oneshape
from oneshape.collators.pixels import normalized
from oneshape.encoders.families.bagel import _resized
from oneshape.encoders.families.deepseekvl2 import DeepseekVL2Encoder
from oneshape.encoders.families.vita import VitaEncoder
from oneshape.encoders.unprocessed import grids
from oneshape.media import filterbank

WIDE, SQUARE = noise(20, 41), noise(8, 8, seed=1)
SOUND = np.random.default_rng(0).uniform(-0.3, 0.3, 5000).astype(np.float32)
FILES = {"wide.png": image_bytes(WIDE), "square.png": image_bytes(SQUARE), "a.wav": audio_bytes(SOUND)}
FILES["am.mvn"] = (
    f"<AddShift> 560 560\n<LearnRateCoef> 0 [ {'-8 ' * 560}]\n<Rescale> 560 560\n[ {'0.5 ' * 560}]".encode()
)
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALF = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
BAGEL = {"max_patches": 256, "max_images": 3, "max_height": 32, "max_width": 32, "vae_image_downsample": 4}
BAGEL |= {"vit_patch_size": 4, "min_vit_size": 12, "vision_start_token_id": 3, "vision_end_token_id": 4}
OPTIONS = {
    "vita": {"image_size": 16, "image_seq_length": 2, "max_images": 8, "max_audios": 2, "max_audio_frames": 8},
    "deepseekvl2": {"image_size": 16, "patch_size": 4, "max_tiles": 12},
    "bagel": BAGEL,
    "unidisc": {"image_tokenizer": f"{__name__}:corner_codes", "image_vocab_offset": 1000},
}


def corner_codes(image):
    return np.asarray(image)[:2, :2, 0]


def made(folder, family, records, files=None, source=None, tokenizer=None, **collator):
    path = write(folder, records, FILES | (files or {}))
    config = {"sources": [{"path": str(path), **(source or {})}], "tokenizer": tokenizer or upstream_tokenizer()}
    config |= {"collator": {"name": family, "length": 512} | OPTIONS[family] | collator, "cache": str(folder / "cache")}
    return oneshape.Pipeline.from_config(config | {"batch_size": 1, "shuffle": False, "packing": "none"})


def floats(image, statistics):
    return functional.normalize(functional.to_tensor(image), **statistics).numpy()


def sized(kind, **sizes):
    encoder = object.__new__(kind)
    encoder._sizes = sizes
    return encoder


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_the_grids_are_those_of_transformers_for_the_same_rules(height, width):
    found = sized(VitaEncoder, image_size=448, max_patch_grid=12)._grid(height, width)
    assert found == tuple(get_optimal_tiled_canvas((height, width), (448, 448), 1, 12))
    candidates = [(384 * down, 384 * across) for across, down in grids(9)]
    across, down = sized(DeepseekVL2Encoder, image_size=384, max_crops=9)._crop(height, width)
    assert (384 * down, 384 * across) == select_best_resolution((height, width), candidates)


def test_vita_lays_out_a_thumbnail_rows_of_tiles_frames_and_sound(tmp_path):
    frames = noise(2, 8, 16)
    record = chat("<image>a<audio><video>", "red", images=["wide.png"], audios=["a.wav"], videos=["a.mkv"])
    pipe = made(
        tmp_path, "vita", [record], {"a.mkv": lossless(frames, fps=2)}, {"audio_cmvn": str(tmp_path / "am.mvn")}
    )
    row, words = {key: array[0] for key, array in pipe[0].items()}, pipe.tokenizer
    image, patch, frame = (f"<{tag}>{f'<{tag.upper()}_CONTEXT>' * 2}</{tag}>" for tag in ("img", "patch", "vid"))
    sound = f"<|begin_of_audio|>{'<|context_of_audio|>' * (5 + 4)}<|end_of_audio|>"
    assert words.decode(row["input_ids"][row["segment_ids"] > 0]) == (
        f"<|im_start|>user\n{image}\n{patch * 2}a{sound}{frame * 2}<|im_end|>\n<|im_start|>assistant\nred<|im_end|>\n"
    )
    assert learned(words, row["labels"]) == "red<|im_end|>"
    placed = "<IMG_CONTEXT>" * 2 + "<PATCH_CONTEXT>" * 4 + "<VID_CONTEXT>" * 4
    assert words.decode(row["input_ids"][row["image_index"] >= 0]) == placed
    assert words.decode(row["input_ids"][row["audio_index"] >= 0]) == "<|context_of_audio|>" * 9
    stock = tf.GotOcr2ImageProcessorPil(size={"height": 16, "width": 16}, crop_to_patches=True, max_patches=12)
    tiles = stock(Image.fromarray(WIDE), image_mean=IMAGENET["mean"], image_std=IMAGENET["std"])["pixel_values"]
    np.testing.assert_allclose(row["images"][:3], np.roll(tiles, 1, axis=0), atol=1e-6)
    np.testing.assert_allclose(row["images"][4, :, 4:12], floats(frames[1], IMAGENET), atol=1e-6)
    assert np.abs(row["images"][4, :, :4]).max() < 0.02
    mels = (filterbank.log_mels(SOUND) - 8) / 2
    np.testing.assert_allclose(row["audios"][0, 0], mels[[0, 0, 0, 0, 1, 2, 3]].ravel(), rtol=1e-5)
    np.testing.assert_allclose(row["audios"][0, 4], mels[21:28].ravel(), rtol=1e-5)


def test_vita_shifts_the_labels_of_a_file_if_it_takes_shifted_ones(tmp_path):
    records = [chat("<image>", "red", images=["square.png"])]
    plain, shifted = (made(tmp_path, "vita", records, shifted_labels=each)[0]["labels"][0] for each in (False, True))
    np.testing.assert_array_equal(shifted[:-1], plain[1:])


def test_the_filterbank_is_kaldis():
    filters = audio_utils.mel_filter_bank(257, 80, 20, 8000, 16000, None, "kaldi", triangularize_in_mel_space=True)
    kaldi = {"fft_length": 512, "power": 2.0, "center": False, "preemphasis": 0.97, "remove_dc_offset": True}
    window = audio_utils.window_function(400, "hamming", periodic=False)
    expected = audio_utils.spectrogram(SOUND * 32768, window, 400, 160, mel_filters=filters, log_mel="log", **kaldi)
    np.testing.assert_allclose(filterbank.log_mels(SOUND), expected.T, atol=1e-4)


def test_deepseek_pads_a_global_view_and_a_mosaic_and_crops_no_more_than_two_images(tmp_path):
    records = [chat("<image>\nwhat? ", "red", images=["wide.png"]), chat("<image>" * 3, "a", images=["wide.png"] * 3)]
    pipe = made(tmp_path, "deepseekvl2", [*records, chat("what?", "red")])
    (one, three, text), words = examples(pipe), pipe.tokenizer
    assert one["images_spatial_crop"].tolist() == [[3, 2]] and three["images_spatial_crop"].tolist() == [[1, 1]] * 3
    tokens = "<image>" * (2 * 3 + 1 + 4 * 7)
    assert words.decode(one["input_ids"]) == f"<bos><|User|>: {tokens}\nwhat?\n\n<|Assistant|>:red<|im_end|>"
    assert words.decode(text["input_ids"]) == "<bos><|User|>: what?\n\n<|Assistant|>:red<|im_end|>"
    assert learned(words, one["labels"]) == learned(words, text["labels"]) == "red<|im_end|>"
    mosaic = one["images"][1:].reshape(2, 3, 3, 16, 16).transpose(2, 0, 3, 1, 4).reshape(3, 32, 48)
    for view, height, top in ((one["images"][0], 8, 4), (mosaic, 23, 4)):
        inner = floats(Image.fromarray(WIDE).resize((view.shape[-1], height)), HALF)
        np.testing.assert_allclose(view[:, top : top + height], inner, atol=1e-6)
        np.testing.assert_allclose(view[:, :top], 127 / 127.5 - 1, atol=1e-6)


def test_text_with_a_tokenizer_is_read_as_for_any_other_family(tmp_path):
    words = copy.deepcopy(upstream_tokenizer())
    words.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    records = [{"text": "a red square"}, chat("what?", "red"), {"prompt": "what", "completion": " is"}]
    found = [words.decode(each["input_ids"]) for each in examples(made(tmp_path, "vita", records, tokenizer=words))]
    assert found == ["a red square<|im_end|>", "user: what?<|im_end|>assistant: red<|im_end|>", "what is<|im_end|>"]


def test_bagel_generates_from_a_caption_understands_a_chat_and_edits(tmp_path):
    records = [{"caption": "a square", "image": "wide.png"}, chat("a <image> what?", "red", images=["wide.png"])]
    pipe = made(tmp_path, "bagel", [*records, chat("<image>red", "<image>", images=["square.png", "wide.png"])])
    caption, question, edit = examples(pipe)
    plans = [[(i["type"], i["loss"], i["enable_cfg"]) for i in e["sequence_plan"]] for e in (caption, question, edit)]
    assert plans == [
        [("text", 0, 1), ("vae_image", 1, 0)],
        [("text", 0, 0), ("vit_image", 0, 0), ("text", 0, 0), ("text", 1, 0)],
        [("vae_image", 0, 1), ("vit_image", 0, 1), ("text", 0, 1), ("vae_image", 1, 0)],
    ]
    assert list(map(pipe.tokenizer.decode, question["text_ids_list"])) == ["a", "what?", "red"]
    for example, size in ((caption, (16, 32)), (question, (20, 40))):
        resized = functional.resize(Image.fromarray(WIDE), size, functional.InterpolationMode.BICUBIC)
        np.testing.assert_allclose(example["image_tensor_list"][0], floats(resized, HALF), atol=1e-6)


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 8))
def test_bagel_resizes_any_image_to_fit_its_table(height, width, images):
    sides = _resized((height, width), (378, 980, 14), images)
    assert all(side % 14 == 0 and 14 <= side <= 980 for side in sides)
    assert (sides[0] - sides[1]) * (height - width) >= 0


def test_unidisc_takes_text_and_the_codes_of_the_users_function(tmp_path):
    records = [{"text": "a"}, {"caption": "a", "image": "square.png"}, {"text": "<image>a", "image": "square.png"}]
    pipe = made(tmp_path, "unidisc", records)
    bos, a, marker, eos = pipe.tokenizer.convert_tokens_to_ids(["<bos>", "a", "<image>", "<|im_end|>"])
    codes = [1000 + int(value) for value in SQUARE[:2, :2, 0].ravel()]
    expected = [[bos, a, eos], [bos, a, marker, *codes, eos], [bos, marker, *codes, a, eos]]
    assert [each["input_ids"].tolist() for each in examples(pipe)] == expected
    assert all(np.array_equal(each["modality"], each["input_ids"] >= 1000) for each in examples(pipe))


@pytest.mark.parametrize("family", ["vita", "deepseekvl2", "bagel"])
def test_bytes_normalise_to_the_batch_of_floats(tmp_path, family):
    records = [
        chat("<image>red", "<image>" if family == "bagel" else "a", images=["wide.png"] * (1 + (family == "bagel")))
    ]
    kept = {f"{kind}_cond_dropout_prob": 0 for kind in ("text", "vit", "vae") if family == "bagel"}
    wide, narrow = (made(tmp_path, family, records, pixel_dtype=dtype, **kept)[0] for dtype in ("float32", "uint8"))
    np.testing.assert_equal(pickle.loads(pickle.dumps(made(tmp_path, family, records, **kept)))[0], wide)
    assert any(array.dtype == np.uint8 for array in narrow.values()) and normalized(narrow).keys() == wide.keys()
    for key, array in normalized(narrow).items():
        np.testing.assert_allclose(array, wide[key], atol=1e-6, err_msg=key)


@pytest.mark.parametrize(
    ("family", "record", "options", "words"),
    [
        ("vita", chat("<audio>", "a", audios=["a.wav"]), {}, "Set audio_cmvn"),
        ("vita", chat("a", "<image>b", images=["wide.png"]), {}, "image in an answer"),
        ("vita", chat("a", "b", images=["wide.png"]), {}, "0 image placeholder"),
        ("deepseekvl2", chat("<audio>", "a", audios=["a.wav"]), {}, "reads only image files"),
        ("bagel", chat("a", "b", images=["wide.png"]), {}, "0 image placeholder"),
        (
            "unidisc",
            {"text": "a", "image": "wide.png"},
            {"image_tokenizer": None},
            "Set the collator's image_tokenizer",
        ),
        ("unidisc", {"text": "a", "image": "wide.png"}, {"image_tokenizer": "numpy:float32"}, "expected whole numbers"),
        ("unidisc", {"text": "a"}, {"image_tokenizer": "no_such_module:f"}, "cannot import 'no_such_module:f'"),
    ],
)
def test_bad_input_is_named(tmp_path, family, record, options, words):
    with pytest.raises(oneshape.OneshapeError, match=words):
        made(tmp_path, family, [record], **options)
