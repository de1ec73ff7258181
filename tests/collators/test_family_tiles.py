"""The families whose images are tiles of one size: supervised, vita, internvl and deepseekvl2."""

import numpy as np
import pytest
import torch
import transformers
from vision_rows import draw, one_row, packed, tiny

from oneshape import collators
from oneshape.core.errors import DataError
from oneshape.demo.samples import IMAGE


def tiles(*values):
    return np.reshape(values, (-1, 1, 1, 1)) * np.ones((3, 4, 4), np.float32)


def test_supervised_text_equals_the_seq2seq_collators(smollm):
    texts = [{key: example[key] for key in ("input_ids", "labels")} for example in draw("supervised", 5)]
    stock = transformers.DataCollatorForSeq2Seq(smollm, return_tensors="np")(texts)
    collator = tiny("supervised", pad_id=smollm.pad_token_id)
    upstream = collator.to_upstream(packed(collator, draw("supervised", 5)))
    np.testing.assert_equal({key: upstream[key] for key in stock}, dict(stock))


def test_supervised_streams_have_their_own_budgets_and_masks():
    collator = tiny("supervised", max_images=2, max_tiles=3, max_doclm_images=1)
    example = {"input_ids": [20, *[IMAGE] * 4], "pixel_values": tiles(1), "images": tiles(2, 3)}
    batch = collator.batch_fn(2)([example, {"input_ids": [20], "doclm_images": tiles(4)}])
    assert collator.budget == {"tokens": 64, "tiles": 3, "images": 2, "doclm_images": 1}
    assert batch["image_flags"].tolist() == [[1, 0, 0], [0, 0, 0]]
    assert batch["image_mask"].tolist() == [[True, True], [False, False]]
    assert batch["doclm_image_mask"].tolist() == [[False], [True]]
    with pytest.raises(DataError, match="no placeholders say which tokens go with 'images'"):
        collator.truncate(collator.convert(example))


def test_tiles_with_text_between_them_stay_one_image():
    collator, tile = tiny("supervised", max_images=0, max_tiles=2), [*[IMAGE] * 4, 30]
    example = {"input_ids": [20, *tile * 3, 21], "pixel_values": tiles(1, 2, 3)[None], "tiles_per_image": [1, 2]}
    short = collator.truncate(collator.convert(example))
    assert short["input_ids"].tolist() == [20, *tile, 30, 21]
    np.testing.assert_array_equal(short["pixel_values"], tiles(1))


def test_internvl_gives_a_dummy_tile_no_slot():
    text = {"input_ids": [20, 21], "pixel_values": tiles(9), "image_flags": [0]}
    image = {"input_ids": [IMAGE] * 8, "pixel_values": tiles(1, 9, 2), "image_flags": torch.tensor([1, 0, 1])}
    row = one_row(tiny("internvl", length=10, max_tiles=3), text, image)
    np.testing.assert_array_equal(row["pixel_values"], tiles(1, 2, 0))
    assert row["image_flags"].tolist() == [1, 1, 0]
    assert row["image_index"].tolist() == [-1, -1, *range(8)]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"label_dtype": "int32"}, [{"label": 2}, {"label": 0}]),
        ({"label_dtype": "float32"}, [{"label": 0.5}, {"label": 1.5}]),
        ({"label_dtype": "int32", "num_labels": 2}, [{"label_ids": [1, 0]}, {"label_ids": [0, 1]}]),
    ],
)
def test_internvl_class_labels_stand_beside_the_token_labels(options, fields):
    collator = tiny("internvl", max_segments=3, **options)
    batch = packed(collator, [{"input_ids": [20, 21], "labels": [-100, 21]} | own for own in fields])
    assert batch["example_mask"][0].tolist() == [True, True, False]
    assert batch["labels"][0, :4].tolist() == [-100, 21, -100, 21]
    stock = transformers.default_data_collator(fields, "np")["labels"]
    np.testing.assert_array_equal(collator.to_upstream(batch)["class_labels"], stock, strict=True)


def test_internvl_pads_other_fields_and_honours_the_mask():
    collator = tiny("internvl", length=5, max_segments=2, token_fields=["weight"], example_fields=["quality"])
    example = {"input_ids": [20, 21, 22], "attention_mask": [1, 1, 0], "position_ids": [4, 5, 0]}
    row = one_row(collator, *[example | {"weight": [0.5, 1, 9], "quality": 3}] * 2)
    assert row["position_ids"].tolist() == [4, 5, 4, 5, 0]
    assert row["weight"].tolist() == [0.5, 1, 0.5, 1, 0]
    assert row["quality"].tolist() == [3, 3]


def indices(*places):
    return np.stack([np.zeros_like(places), places])


def test_vita_boundaries_positions_and_labels_equal_the_flattening_collators():
    documents = [[20, 21, 22], [23, 24, 25, 26, 27], [28, 29], [30], [31, 32, 33, 34, 35]]
    flatten = transformers.DataCollatorWithFlattening(
        return_tensors="np", return_flash_attn_kwargs=True, return_seq_idx=True
    )
    stock = flatten([{"input_ids": ids} for ids in documents])
    rows = [{"tokens": stock["input_ids"][0, :8], "actual_seq_len": [3, 8]}]
    rows += [{"input_ids": stock["input_ids"][0, 8:], "actual_seq_len": torch.tensor([2, 3, 8])}]
    collator = tiny("vita", length=8, max_segments=4)
    batch = collator.batch_fn(3)(rows)
    assert batch["actual_seq_len"].tolist() == [[3, 8, 8, 8], [2, 3, 8, 8], [8, 8, 8, 8]]
    assert batch["num_documents"].tolist() == [2, 3, 0]
    upstream = collator.to_upstream(batch)
    np.testing.assert_array_equal(upstream["actual_seq_len"], stock["cu_seq_lens_q"][1:])
    for key in ("labels", "position_ids"):
        np.testing.assert_array_equal(upstream[key].ravel(), stock[key][0])
    np.testing.assert_array_equal(upstream["loss_mask"], upstream["labels"] != -100)


def test_vita_moves_indices_past_earlier_documents_and_removed_padding():
    text = {"input_ids": [20, 21, 22]}
    image = {"input_ids": [0, 23, 9, 9, 24], "attention_mask": [0, 1, 1, 1, 1]}
    image |= {"images": tiles(1), "image_indices": indices([2, 3])}
    speech = {"input_ids": [25, 8, 8, 8], "audios": [np.ones((2, 4))], "audio_indices": [indices([1, 2, 3])]}
    collator = tiny("vita", length=12, max_images=2, image_seq_length=2, max_audio_frames=3, audio_extra_tokens=1)
    rows = [[text], [text, image, speech], [speech, speech]]
    batch = collator.fill([[collator.convert(example) for example in row] for row in rows])
    assert batch["image_positions"][1].tolist() == [[4, 5], [12, 12]]
    assert batch["audio_positions"][1, 0].tolist() == [8, 9, 10, 12]
    assert batch["audio_index"][2].tolist() == [-1, 0, 1, 2, -1, 4, 5, 6, -1, -1, -1, -1]
    assert batch["audio_lengths"].tolist() == [[0, 0, 0], [2, 0, 0], [2, 2, 0]]
    upstream = collator.to_upstream(batch)
    assert upstream["image_indices"].tolist() == [[[1, 1]], [[4, 5]]]
    assert [planes[:, 0].tolist() for planes in upstream["audio_indices"]] == [
        [[1, 1, 1], [8, 9, 10]],
        [[2, 2, 2], [1, 2, 3]],
        [[2, 2, 2], [5, 6, 7]],
    ]
    np.testing.assert_equal(upstream["audios"], [np.ones((2, 4))] * 3)
    assert upstream["actual_seq_len"].tolist() == [12, 15, 19, 24, 28, 36]


def test_vita_reads_documents_from_a_dense_mask_and_keeps_shifted_labels():
    ids = np.array([1, 1, 2, 2, 2])
    example = {"input_ids": [20, 21, 22, 23, 24], "labels": [21, 2, 23, 24, 2], "loss_mask": [1, 1, 0, 0.5, 1]}
    example["attention_mask"] = ~np.tril(ids[:, None] == ids)[None]
    collator = tiny("vita", length=6, shifted_labels=True)
    row = one_row(collator, example)
    assert row["segment_ids"].tolist() == [1, 1, 2, 2, 2, 0]
    assert row["labels"].tolist() == [21, 2, -100, 24, 2, -100]
    assert row["loss_mask"].tolist() == [1, 1, 0, 0.5, 1, 0]
    assert collator.loss_tokens(collator.convert(example)) == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"images": tiles(1)}, "found 0 image placeholders, expected 4"),
        ({"images": tiles(1), "image_indices": indices([2, 3, 4, 5])}, "different tokens from 0 to 4"),
        ({"images": tiles(1), "image_indices": indices([0, 1, 1, 2])}, "different tokens from 0 to 4"),
        ({"images": tiles(1), "image_indices": [0, 1, 2, 3]}, r"expected \[2, items, tokens\]"),
        ({"audios": [np.ones((7, 4))]}, r"at most \[6, 4\]"),
        ({"audios": [np.ones((1, 3))]}, "audio_feature_size 4"),
        ({"actual_seq_len": [3, 4]}, "of which the last is 5"),
        ({"attention_mask": np.zeros((1, 5, 5), bool)}, "must be causal within each document"),
    ],
)
def test_vita_refuses_indices_and_boundaries_that_do_not_fit_the_text(fields, message):
    with pytest.raises(DataError, match=message):
        tiny("vita").convert({"input_ids": [20] * 5} | fields)


def mosaic(crops, side=2):
    count = sum(side * (side + 1) + 1 + down * side * (across * side + 1) for across, down in crops)
    images = tiles(*range(1, 1 + sum(1 + across * down for across, down in crops)))
    mask = [False] + [True] * count + [False]
    return {"input_ids": [20] * len(mask), "images_seq_mask": mask, "images": images, "images_spatial_crop": crops}


def test_deepseek_takes_421_tokens_for_a_plain_image():
    example = {"input_ids": [9] * 421, "images_seq_mask": [True] * 421, "images_spatial_crop": [[1, 1]]}
    collator = collators.get("deepseekvl2", length=512)
    size = collator.size(collator.convert(example | {"images": np.zeros((2, 3, 384, 384), np.float32)}))
    assert size == {"tokens": 421, "segments": 1, "tiles": 2, "images": 1}


@pytest.mark.parametrize("global_view_pos", ["head", "tail"])
def test_deepseek_orders_features_newlines_and_the_separator(global_view_pos):
    crops, g = [[3, 2], [1, 2]], 2
    expected, first = [], 0
    for across, down in crops:
        whole, local = [], []
        for r in range(g):
            whole += [first * g * g + r * g + c for c in range(g)] + ["newline"]
        for r in range(down * g):
            tile = [first + 1 + r // g * across + c // g for c in range(across * g)]
            local += [tile[c] * g * g + r % g * g + c % g for c in range(across * g)] + ["newline"]
        views = (whole, local) if global_view_pos == "head" else (local, whole)
        expected += ["text", *views[0], "separator", *views[1], "text"]
        first += 1 + across * down
    row = one_row(tiny("deepseekvl2", global_view_pos=global_view_pos), *(mosaic([crop]) for crop in crops))
    kinds = ["text", None, "newline", "separator"]
    found = [kinds[kind] or index for kind, index in zip(row["token_kind"], row["image_index"], strict=True)]
    assert found[: len(expected)] == expected
    assert ((row["image_index"] >= 0) == (row["token_kind"] == 1)).all()
    assert (row["labels"][row["images_seq_mask"]] == -100).all()


def test_deepseek_does_not_count_dummy_tiles_or_padding():
    text = {"input_ids": [20, 21, 2, 2, 2], "labels": [-100, 21, 2, -100, -100], "images_seq_mask": [False] * 5}
    text |= {"images": tiles(0), "images_spatial_crop": [[0, 0]]}
    padded = mosaic([[1, 1]]) | {"images": tiles(1, 2, 0), "images_spatial_crop": [[1, 1], [0, 0]]}
    collator = tiny("deepseekvl2", pad_id=2, max_tiles=6)
    batch = packed(collator, [text, padded, mosaic([[2, 1]])])
    assert batch["segment_ids"][0, :4].tolist() == [1, 1, 1, 2]
    assert batch["tile_mask"][0].tolist() == [True] * 5 + [False]
    upstream = collator.to_upstream(batch)
    assert upstream["images_spatial_crop"].tolist() == [[[0, 0]], [[1, 1]], [[2, 1]]]
    np.testing.assert_array_equal(upstream["images"], [tiles(0, 0, 0), tiles(1, 2, 0), tiles(1, 2, 3)])
    assert upstream["images_seq_mask"].sum(axis=1).tolist() == [0, 13, 17]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"images_spatial_crop": [[0, 0], [1, 1]]}, "then any zeros"),
        ({"images": tiles(1, 2, 3)}, "found 3 tiles, expected 2"),
        ({"images_seq_mask": [False] * 3 + [True] * 12}, "found 12 image placeholders, expected 13"),
    ],
)
def test_deepseek_refuses_tiles_that_its_crops_do_not_explain(fields, message):
    with pytest.raises(DataError, match=message):
        tiny("deepseekvl2").convert(mosaic([[1, 1]]) | fields)
