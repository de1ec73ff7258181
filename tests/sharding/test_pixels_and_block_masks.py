"""Bytes on the device, and the masks of Gemma and PaliGemma, in both frameworks."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stock_models import build, data, loss_alone
from transformers import masking_utils

import oneshape
from oneshape.collators.base import to_tensors
from oneshape.demo.samples import SAMPLES
from oneshape.sharding import jax as in_jax
from oneshape.sharding import xla as in_torch
from oneshape.testing import assert_packing_is_invisible

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.5])


def channels(key, shape):
    if len(shape) == 4:
        return np.arange(3).reshape(3, 1, 1, 1) if key == "video" else np.arange(3).reshape(3, 1, 1)
    return np.arange(shape[-1]) % 3 if len(shape) == 3 else np.repeat(np.arange(3), shape[-1] // 3)


@pytest.mark.parametrize(
    "name", ["supervised", "vita", "deepseekvl2", "qwen3omni", "qwen2vl_dpo", "videoalign", "auto", "gemma4"]
)
def test_bytes_normalise_to_the_batch_of_floats_with_its_padding(name):
    rng, narrow, wide = np.random.default_rng(0), [], []
    for example in (SAMPLES[name].example(rng) for _ in range(6)):
        keys = [key for key in example if key.startswith("pixel_values") or key == "images"]
        real = {key: example[key] != 0 for key in keys}
        raw = {key: rng.integers(0, 256, example[key].shape, np.uint8) * real[key] for key in keys}
        at = {key: channels(key, example[key].shape) for key in keys}
        narrow.append(example | raw)
        wide.append(example | {key: (raw[key] / 255 - MEAN[at[key]]) / STD[at[key]] * real[key] for key in keys})
    in_bytes = {"pixel_dtype": "uint8", "image_mean": MEAN.tolist(), "image_std": STD.tolist()}
    collators = [oneshape.collators.get(name, **SAMPLES[name].options, **more) for more in (in_bytes, {})]
    batch, expected = (each.batch_fn(7)(own) for each, own in zip(collators, (narrow, wide), strict=True))
    for found in (jax.jit(in_jax.normalize_pixels)(batch), in_torch.normalize_pixels(to_tensors(batch))):
        assert found.keys() == expected.keys()
        for key, array in expected.items():
            np.testing.assert_allclose(found[key], array, atol=1e-6, err_msg=key)
    pixels = [key for key in batch if batch[key].dtype == np.uint8]
    assert pixels and all(4 * batch[key].nbytes == expected[key].nbytes for key in pixels)
    assert in_jax.normalize_pixels(batch, "bfloat16")[pixels[0]].dtype == "bfloat16"
    assert not any(getattr(value, "dtype", None) == np.uint8 for value in collators[0].to_upstream(batch).values())
    with pytest.raises(oneshape.DataError, match="takes whole numbers from 0 to 255"):
        collators[0].batch_fn(6)(wide)
    with pytest.raises(oneshape.DataError, match="Pass the whole batch"):
        in_jax.normalize_pixels({key: batch[key] for key in pixels})


def test_bytes_with_no_mean_or_one_on_the_wrong_scale_are_refused():
    with pytest.raises(oneshape.ConfigError, match="image_mean and image_std"):
        oneshape.collators.get("qwen2vl", length=8, pixel_dtype="uint8")
    with pytest.raises(oneshape.ConfigError, match="scale of 0 to 1"):
        oneshape.collators.get("qwen2vl", length=8, pixel_dtype="uint8", image_mean=[127] * 3, image_std=[127] * 3)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.booleans(), min_size=12, max_size=12), st.integers(1, 11), st.sampled_from([None, 3]))
def test_the_masks_are_those_that_transformers_builds_for_each_example(flags, split, window):
    segments, marked = np.repeat([1, 2], [split, 12 - split])[None], np.array([flags])
    query, key = torch.arange(12)[:, None], torch.arange(12)

    def expected(blocks):
        together = masking_utils.blockwise_overlay(torch.tensor(np.where(marked, blocks, -1)))(0, 0, query, key)
        near = masking_utils.sliding_window_overlay(window or 12)(0, 0, query, key)
        return [each.numpy() & (segments == segments.T) for each in (together, key <= query, near)]

    together, causal, near = expected(np.cumsum(~marked, -1))
    prefixes = expected(0)[0]
    for helpers, array in ((in_jax, np.asarray), (in_torch, torch.tensor)):
        found = helpers.image_block_mask(array(segments), array(marked - 1), window=window)
        np.testing.assert_array_equal(found[0, 0], (together | causal) & near)
        found = helpers.prefix_mask(array(segments), array(marked), window=window)
        np.testing.assert_array_equal(found[0, 0], prefixes | (causal & near))
        with pytest.raises(oneshape.DataError, match="expected bool"):
            helpers.prefix_mask(array(segments), array(marked * 1))


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3", "paligemma", "gemma4"])
def test_packed_forward_normalises_bytes(name):
    (collator, examples), rng = data(name, 4), np.random.default_rng(0)
    keys = ("pixel_values", "pixel_values_videos")
    raw = [e | {key: rng.integers(0, 256, e[key].shape, np.uint8) for key in keys if key in e} for e in examples]
    collator = replace(collator, pixel_dtype="uint8", image_mean=(0.5,) * 3, image_std=(0.25,) * 3)
    pipe, model = oneshape.Pipeline.from_source(raw, collator, batch_size=4), build(name)
    floats = [e | {key: (e[key] / 255 - 0.5).astype(np.float32) * 4 for key in keys if key in e} for e in raw]
    batch = to_tensors(pipe[0])
    loss = in_torch.packed_loss(in_torch.packed_forward(model, batch).logits, batch)
    torch.testing.assert_close(loss, loss_alone(model, floats))
    assert_packing_is_invisible(model, pipe)


@pytest.mark.parametrize("repeats", [1, 4])
def test_a_negative_placeholder_stands_for_an_image_or_for_each_of_its_features(repeats):
    collator, pixels = replace(data("llava")[0], image_token_id=-200), np.ones((1, 3, 4, 4), np.float32)
    ids = [20, *[-200] * repeats, 21, 22]
    batch = collator.collate_fn(1)([collator.convert({"input_ids": ids, "labels": ids, "images": pixels})])
    assert batch["input_ids"][0, :7].tolist() == [20, -200, -200, -200, -200, 21, 22]
    assert batch["image_index"][0, :7].tolist() == [-1, 0, 1, 2, 3, -1, -1]
    model = build("llava")
    stock = {"input_ids": [20, *[model.config.image_token_id] * 4, 21, 22], "labels": [-100] * 5 + [21, 22]}
    loss = in_torch.packed_loss(in_torch.packed_forward(model, batch).logits, batch)
    torch.testing.assert_close(loss, loss_alone(model, [stock | {"images": pixels}]))
    with pytest.raises(oneshape.DataError, match=r"input_ids\[0\] is -7"):
        collator.convert({"input_ids": [-7, 20]})
