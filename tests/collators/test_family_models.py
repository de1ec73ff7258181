"""The model's side: a packed static batch against its examples run one by one through stock models."""

import jax
import numpy as np
import pytest
import torch
import transformers
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from transformers import vision_utils
from vision_rows import draw, inference, packed, segments, tiny

from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError, DataError
from oneshape.demo.samples import END, IMAGE, START, VIDEO
from oneshape.sharding import jax as on_jax
from oneshape.sharding import xla as on_torch

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": None,
    "eos_token_id": None,
}


def lively(model):
    """Weights large enough that a wrong position or mask shows in the logits."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def qwen(name):
    prefix = {"qwen2vl": "Qwen2VL", "qwen2_5vl": "Qwen2_5_VL"}[name]
    vision = {"embed_dim": 16, "hidden_size": 32}
    if name == "qwen2_5vl":
        vision = {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 16, "tokens_per_second": 2}
        vision |= {"window_size": 8, "fullatt_block_indexes": [1]}
    config = getattr(transformers, f"{prefix}Config")(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]}},
        vision_config=vision | {"depth": 2, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    return lively(getattr(transformers, f"{prefix}ForConditionalGeneration")(config))


def qwen_logits(model, batch, masked=True):
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    for key, prefix, index in (("pixel_values", "", "image_index"), ("pixel_values_videos", "video_", "video_index")):
        layout = batch[f"{prefix}patch_segment_ids"], batch[f"{prefix}patch_positions"]
        features = on_torch.encode_patches(model.model.visual, batch[key], *layout)
        embeddings = on_torch.merge_media(embeddings, features, batch[index])
    return model(
        inputs_embeds=embeddings,
        position_ids=batch["position_ids"].transpose(0, 1),
        attention_mask=on_torch.attention_mask(batch["segment_ids"]) if masked else None,
        use_cache=False,
    ).logits


def assert_as_if_alone(model, collator, examples, batch, logits):
    assert logits.isfinite().all()
    assert batch["segment_ids"].max() > 1
    inputs = {key: value for key, value in collator.to_upstream(batch).items() if key not in ("labels", "image_flags")}
    padded = model(**inputs).logits
    for (row, own), example, upstream in zip(segments(batch), examples, padded, strict=True):
        ids = torch.tensor([example["input_ids"]])
        media = {key: torch.tensor(value) for key, value in example.items() if key not in ("input_ids", "labels")}
        if "mm_token_type_ids" in batch:
            media["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
        alone = model(input_ids=ids, **media).logits[0]
        torch.testing.assert_close(logits[row, own], alone, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(upstream[: len(alone)], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "four_rows"), [("qwen2vl", False), ("qwen2vl", True), ("qwen2_5vl", False)])
@inference()
def test_a_packed_qwen_batch_gives_the_logits_of_its_examples(name, four_rows):
    model, collator, examples = qwen(name), tiny(name, text_positions=four_rows), draw(name, 10)
    batch = to_tensors(packed(collator, examples))
    assert_as_if_alone(model, collator, examples, batch, qwen_logits(model, batch, masked=not four_rows))


@inference()
def test_a_packed_internvl_batch_gives_the_logits_of_its_examples():
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=vision | {"image_size": 4, "patch_size": 1},
        image_token_id=IMAGE,
        image_seq_length=4,
    )
    model = lively(transformers.InternVLForConditionalGeneration(config))
    collator, examples = tiny("internvl"), draw("internvl", 10)
    batch = to_tensors(packed(collator, examples))
    tiles = batch["pixel_values"]
    features = model.model.get_image_features(tiles.flatten(0, 1)).pooler_output.unflatten(0, tiles.shape[:2])
    embeddings = on_torch.merge_media(model.get_input_embeddings()(batch["input_ids"]), features, batch["image_index"])
    mask = on_torch.attention_mask(batch["segment_ids"])
    logits = model(inputs_embeds=embeddings, position_ids=batch["position_ids"], attention_mask=mask).logits
    assert_as_if_alone(model, collator, examples, batch, logits)


@pytest.mark.parametrize("window_size", [4, 8])
def test_window_masks_equal_qwens_windows(window_size):
    batch = packed(tiny("qwen2_5vl"), draw("qwen2_5vl", 16))
    ids, positions, window = batch["patch_segment_ids"], batch["patch_positions"], window_size // 2
    masks = np.asarray(on_jax.vision_attention_mask(ids, positions=positions, window=window))
    in_torch = on_torch.vision_attention_mask(torch.tensor(ids), positions=torch.tensor(positions), window=window)
    np.testing.assert_array_equal(in_torch, masks)
    assert np.diagonal(masks, axis1=2, axis2=3).all()
    for row in np.flatnonzero(ids.any(axis=1)):
        grids = torch.tensor(batch["image_grid_thw"][row, batch["image_mask"][row]])
        order, ends = vision_utils.get_vision_window_index(grids, 2, window_size, 2)
        windows = np.zeros(ids.shape[1])
        windows[(4 * order.numpy()[:, None] + np.arange(4)).ravel()] = np.repeat(np.arange(1, len(ends)), ends.diff())
        np.testing.assert_array_equal(masks[row, 0], windows[:, None] == windows)


@pytest.mark.parametrize("name", ["qwen2vl", "qwen2vl_dpo", "videoalign"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_merging_equals_a_masked_scatter_in_both_frameworks(name, axis_type):
    collator = tiny(name)
    batch = {key: array[:8] for key, array in packed(collator, draw(name, 12), filler=8).items()}
    patches, real = batch["pixel_values_videos"][..., ::4, :], batch["video_patch_segment_ids"][..., ::4] > 0
    features = np.where(real[..., None], patches, np.nan)
    embeddings = np.random.default_rng(0).standard_normal((*batch["input_ids"].shape, 24), np.float32)
    expected = embeddings.copy()
    sources = np.stack([features] * 2, axis=1) if name == "qwen2vl_dpo" else features
    expected[batch["input_ids"] == VIDEO] = sources[~np.isnan(sources[..., 0])]
    arguments = (embeddings, features, batch["video_index"])
    np.testing.assert_array_equal(on_torch.merge_media(*map(torch.tensor, arguments)), expected)
    mesh = jax.make_mesh((8,), ("data",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        merged = jax.jit(on_jax.merge_media)(*jax.device_put(arguments, NamedSharding(mesh, PartitionSpec("data"))))
    np.testing.assert_array_equal(merged, expected)


@pytest.mark.parametrize(("helpers", "array"), [(on_jax, np.asarray), (on_torch, torch.tensor)])
def test_misshapen_arguments_are_refused(helpers, array):
    index = array(np.zeros((2, 5), np.int32))
    with pytest.raises(DataError, match="Reshape the features into rows"):
        helpers.merge_media(array(np.ones((2, 5, 3))), array(np.ones((6, 4, 3))), index)
    with pytest.raises(ConfigError, match="patch_positions"):
        helpers.vision_attention_mask(index, window=2)
    with pytest.raises(DataError, match="expected pair_mask"):
        helpers.pair_sums(index, {"segment_ids": index})


def test_another_tower_is_refused():
    with pytest.raises(ConfigError, match="found a Linear, expected the `visual`"):
        on_torch.encode_patches(torch.nn.Linear(1, 1), *[torch.ones(1, 4)] * 3)
