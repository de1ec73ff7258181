import copy
import itertools
import math

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from oneshape import Pipeline, collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError, DataError
from oneshape.demo.samples import SAMPLES
from oneshape.sharding.jax import bagel_attention_mask as jax_mask
from oneshape.sharding.xla import bagel_attention_mask as torch_mask

X, BOS, EOS, OPEN, CLOSE = -100, 1, 2, 3, 4
KEPT = {f"{kind}_cond_dropout_prob": 0 for kind in ("text", "vit", "vae")}


def bagel(**options):
    return collators.get("bagel", **SAMPLES["bagel"].options | options)


def text(*ids, **flags):
    return {"type": "text", **flags}, list(ids)


def image(kind, rows=1, columns=1, **flags):
    pixels = np.arange(3 * 16 * rows * columns, dtype=np.float32).reshape(3, 4 * rows, 4 * columns)
    return {"type": f"{kind}_image", **flags}, pixels


def video(count, **flags):
    return [image("vae", split_start=n == 0, split_end=n == count - 1, frame_delta=3, **flags) for n in range(count)]


def sample(*items, seed=0):
    return {
        "sequence_plan": [item for item, _ in items],
        "text_ids_list": [content for item, content in items if item["type"] == "text"],
        "image_tensor_list": [content for item, content in items if item["type"] != "text"],
        "seed": seed,
    }


def packed(*examples, **options):
    collator = bagel(**options)
    return collator.fill([[collator.convert(collator.convert(example)) for example in examples]])


def real(batch, key):
    return batch[key][batch["segment_ids"] > 0].tolist()


def test_to_upstream_gives_one_sequence_over_all_rows():
    collator = bagel(**KEPT)
    seen, drawn = sample(image("vit", 1, 2), text(10, loss=1)), sample(text(11), image("vae", 2, 1, loss=1))
    found = collator.to_upstream(collator.batch_fn(3)([seen, drawn]))
    assert np.isfinite(found.pop("packed_timesteps")).tolist() == [True, True]
    np.testing.assert_array_equal(found.pop("padded_images"), drawn["image_tensor_list"])
    np.testing.assert_allclose(found.pop("ce_loss_weights"), [0.5**0.5] * 2)
    assert found.pop("packed_vit_tokens").shape == (2, 48)
    assert {key: np.asarray(value).tolist() for key, value in found.items()} == {
        "sequence_length": 14,
        "sample_lens": [7, 7],
        "split_lens": [4, 3, 3, 4],
        "attn_modes": ["full", "causal", "causal", "noise"],
        "packed_text_ids": [OPEN, CLOSE, BOS, 10, EOS, BOS, 11, EOS, OPEN, CLOSE],
        "packed_text_indexes": [0, 3, 4, 5, 6, 7, 8, 9, 10, 13],
        "packed_position_ids": [0, 0, 0, 0, 1, 2, 3, 0, 1, 2, 3, 3, 3, 3],
        "packed_vit_position_ids": [0, 1],
        "packed_vit_token_indexes": [1, 2],
        "vit_token_seqlens": [2],
        "patchified_vae_latent_shapes": [[2, 1]],
        "packed_latent_position_ids": [0, collator.max_latent_size],
        "packed_vae_token_indexes": [11, 12],
        "mse_loss_indexes": [11, 12],
        "packed_label_ids": [10, EOS],
        "ce_loss_indexes": [4, 5],
    }
    assert "padded_images" not in collator.to_upstream(collator.batch_fn(1)([seen]))


def test_each_kind_of_item_is_laid_out_by_its_rule():
    batch = packed(
        sample(image("vit", 1, 2), text(7, 8, loss=1, special_token_loss=1, special_token_label=9)),
        sample(image("vae"), image("vae", 2, 1, loss=1, special_token_loss=1, special_token_label=5), text()),
    )
    third = pytest.approx(1 / math.sqrt(3))
    expected = {
        "input_ids": [OPEN, 0, 0, CLOSE, BOS, 7, 8, EOS, OPEN, 0, CLOSE, OPEN, 0, 0, CLOSE, BOS, EOS],
        "token_kinds": [1, 2, 2, 1, 1, 1, 1, 1, 1, 3, 1, 1, 3, 3, 1, 1, 1],
        "position_ids": [0, 0, 0, 0, 1, 2, 3, 4, 0, 0, 0, 1, 1, 1, 1, 1, 2],
        "segment_ids": [1] * 8 + [2] * 9,
        "split_ids": [1] * 4 + [2] * 4 + [3] * 3 + [4] * 4 + [5] * 2,
        "attention_modes": [1] * 4 + [0] * 4 + [1] * 3 + [2] * 4 + [0] * 2,
        "labels": [X] * 4 + [7, 8, EOS, 9] + [X] * 6 + [5, X, X],
        "ce_weights": [0] * 4 + [third] * 3 + [1] + [0] * 6 + [1, 0, 0],
        "mse_mask": [0] * 12 + [1, 1, 0, 0, 0],
        "vit_index": [-1, 0, 1] + [-1] * 14,
        "vae_index": [-1] * 9 + [0, -1, -1, 9, 12, -1, -1, -1],
        "latent_position_ids": [0] * 13 + [32, 0, 0, 0],
    }
    assert {key: real(batch, key) for key in expected} == expected
    np.testing.assert_array_equal(np.isneginf(batch["timesteps"]), ~batch["mse_mask"])
    assert batch["vae_latent_shapes"][0].tolist() == [[1, 1], [2, 1], [0, 0], [0, 0]]
    assert batch["vae_image_mask"][0].tolist() == [1, 1, 0, 0]
    assert not batch["token_kinds"][0, 17:].any() and not batch["ce_weights"][0, 17:].any()


def test_the_indices_gather_each_images_own_features():
    seen, drawn = [image("vit", 2, 3), image("vit", 1, 2)], [image("vae", 3, 2), image("vae", 2, 3)]
    batch = to_tensors(packed(sample(seen[0], drawn[0]), sample(drawn[1], seen[1])))
    row = {key: tensor[0] for key, tensor in batch.items()}
    # unfold gives channel, y, x; the ViT takes y, x, channel.
    patches = [torch.nn.functional.unfold(torch.tensor(x), 4, stride=4).T.view(-1, 3, 16).mT for _, x in seen]
    assert torch.equal(row["vit_patches"][row["vit_index"][row["token_kinds"] == 2]], torch.cat(patches).flatten(1))
    assert row["vit_position_ids"][:9].tolist() == [0, 1, 2, 70, 71, 72, 0, 1, 0]
    assert row["vit_segment_ids"][:9].tolist() == [1] * 6 + [2, 2, 0]

    def vae(images):
        return torch.max_pool2d(images, 4).permute(0, 2, 3, 1).flatten(0, 2)

    latents = torch.cat([vae(torch.tensor(x)[None]) for _, x in drawn])
    assert torch.equal(vae(row["vae_images"])[row["vae_index"][row["token_kinds"] == 3]], latents)


def test_interpolated_positions_span_the_table():
    options = {"interpolate_pos": True, "max_num_patch_per_side": 2, "max_latent_size": 6}
    batch = packed(sample(image("vit", 1, 4), image("vae", 2, 3)), **options)
    assert batch["vit_position_ids"][0, :4].tolist() == [0, 0, 1, 1]
    assert batch["latent_position_ids"][batch["token_kinds"] == 3].tolist() == [0, 2, 4, 18, 20, 22]


def test_the_frames_of_a_video_share_a_split_and_a_timestep():
    batch = packed(sample(*video(2, loss=1), image("vae", loss=1)))
    assert real(batch, "position_ids") == [0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert real(batch, "split_ids") == real(batch, "attention_modes") == [1] * 6 + [2] * 3
    first, second, third = batch["timesteps"][batch["mse_mask"]]
    assert first == second != third


def test_a_dropped_image_moves_the_position_on_and_dropped_text_does_not():
    conditions = [text(5, enable_cfg=1), image("vit", enable_cfg=1), image("vae", enable_cfg=1)]
    batch = packed(sample(*conditions, text(7, loss=1)), **dict.fromkeys(KEPT, 1))
    assert (real(batch, "input_ids"), real(batch, "position_ids")) == ([BOS, 7, EOS], [2, 3, 4])
    assert real(batch, "split_ids") == [1, 1, 1]
    assert not batch["vit_segment_ids"].any() and not batch["vae_image_mask"].any()


def test_draws_have_the_stated_distributions_and_leave_numpys_generator_alone():
    items = [text(5, enable_cfg=1), image("vit", enable_cfg=1), image("vae", enable_cfg=1), image("vae", loss=1)]
    before = np.random.get_state()[1].copy()
    batch = bagel(length=12).batch_fn(1000)([sample(*items, seed=seed) for seed in range(1000)])
    kept = [(batch["input_ids"] == 5).any(1), batch["vit_segment_ids"].any(1), batch["vae_image_mask"][:, 1]]
    assert np.mean(kept, 1) == pytest.approx([0.9, 0.6, 0.9], abs=0.04)
    timesteps = batch["timesteps"][batch["mse_mask"]]
    assert (timesteps.mean(), timesteps.std()) == pytest.approx((0, 1), abs=0.1)
    assert np.corrcoef([*kept, timesteps]) == pytest.approx(np.eye(4), abs=0.1)
    assert (np.random.get_state()[1] == before).all()


def test_draws_never_change():
    """Saved runs resume with these."""
    examples = [sample(image("vit", enable_cfg=1), image("vae", loss=1), seed=n) for n in (0, 1, 2, 2**64 - 1)]
    batch = packed(*examples, vit_cond_dropout_prob=0.7)
    assert batch["segment_ids"][batch["token_kinds"] == 2].tolist() == [2]
    assert batch["timesteps"][batch["mse_mask"]] == pytest.approx([0.450211, 0.38607, -0.921025, -0.409707], abs=1e-6)


def test_without_a_pipeline_an_example_needs_a_seed():
    with pytest.raises(DataError, match=r"no 'seed'.*A Pipeline supplies it"):
        bagel().batch_fn(1)([sample(text(5), seed=None)])


def test_a_pipeline_keys_draws_by_seed_epoch_and_example_and_loses_no_sample():
    examples = [sample(text(10 + n), image("vae", 1 + n % 3, loss=1), seed=None) for n in range(10)]
    before = copy.deepcopy(examples)

    def timesteps(batches):
        found = {}
        for batch in batches:
            for row, segment in {(r, batch["segment_ids"][r, c]) for r, c in np.argwhere(batch["mse_mask"])}:
                own = batch["segment_ids"][row] == segment
                found.setdefault(batch["input_ids"][row, own][1], []).append(batch["timesteps"][row, own][4])
        return found

    pipe = Pipeline.from_source(examples, bagel(), batch_size=2, epochs=2)
    found = timesteps(pipe)
    assert sorted(found) == list(range(10, 20)) and len(set(itertools.chain(*found.values()))) == 20
    assert timesteps(Pipeline.from_source(examples, bagel(length=16), batch_size=3, epochs=2)) == found
    assert timesteps(Pipeline.from_source(examples, bagel(), batch_size=2, epochs=2, seed=1)) != found
    fresh = Pipeline.from_source(examples, bagel(), batch_size=2, epochs=2)
    np.testing.assert_equal(list(fresh.resume(pipe.position(1))), list(pipe)[1:])
    np.testing.assert_equal(examples, before)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=2))
def test_sizes_are_exact_without_dropout_and_loss_tokens_with_it(seeds):
    examples = [SAMPLES["bagel"].example(np.random.default_rng(seed)) for seed in seeds]
    for example in examples:
        example["sequence_plan"] = [item | {"enable_cfg": 1} for item in example["sequence_plan"]]
    collator, batch = bagel(), packed(*examples, **KEPT)
    converted = [collator.convert(example) for example in examples]
    for name, key in (("tokens", "segment_ids"), ("patches", "vit_segment_ids"), ("images", "vae_image_mask")):
        assert sum(collator.size(example)[name] for example in converted) == np.count_nonzero(batch[key])
    assert sum(map(collator.loss_tokens, converted)) == (packed(*examples)["labels"] != X).sum()


def block_by_block(samples, length):
    """`samples` lists each sample's splits as (tokens, mode)."""
    mask, start = np.zeros((length, length), bool), 0
    padding = length - sum(size for size, _ in itertools.chain(*samples))
    for splits in [*samples, [(padding, "causal")]]:
        earlier = []
        for size, mode in splits:
            block = slice(start, start + size)
            mask[block, block] = np.tri(size, dtype=bool) if mode == "causal" else True
            for visible in earlier:
                mask[block, visible] = True
            if mode != "noise":
                earlier.append(block)
            start += size
    return mask


SPLITS = [
    ([text(7, 8, loss=1)], (4, "causal")),
    ([image("vit", 1, 2)], (4, "full")),
    ([image("vae")], (3, "full")),
    ([image("vae", 2, 1, loss=1)], (4, "noise")),
    (video(2, loss=1), (6, "full")),
]
jitted_mask = jax.jit(jax_mask)


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(SPLITS), min_size=1, max_size=4), max_size=3))
def test_the_mask_equals_one_built_block_by_block(samples):
    examples = [sample(*itertools.chain(*(items for items, _ in splits))) for splits in samples]
    batch = packed(*examples, length=72, max_images=24)
    expected = block_by_block([[split for _, split in splits] for splits in samples], 72)[None, None]
    np.testing.assert_array_equal(jitted_mask(batch), expected, strict=True)
    np.testing.assert_array_equal(torch_mask(to_tensors(batch)).numpy(), expected, strict=True)
    np.testing.assert_array_equal(torch_mask(to_tensors(batch), dtype=torch.float32).exp(), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_mask_works_on_rows_split_among_devices(axis_type):
    batch = bagel(length=16).batch_fn(2)([sample(text(5), image("vae", loss=1), text(6))] * 2)
    arrays = {key: batch[key] for key in ("segment_ids", "split_ids", "attention_modes")}
    mesh = jax.make_mesh((2, 4), ("data", "context"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        found = jitted_mask(jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("data", "context"))))
    np.testing.assert_array_equal(found, torch_mask(to_tensors(batch)))


@pytest.mark.parametrize("mask", [jax_mask, torch_mask])
def test_the_mask_asks_for_a_bagel_batch(mask):
    with pytest.raises(DataError, match="whole bagel batch"):
        mask({"segment_ids": torch.ones(1, 2)})


@pytest.mark.parametrize(
    ("items", "found"),
    [
        ([text(*[5] * 95)], "97 tokens"),
        ([image("vit", 5, 5)], "25 patches"),
        ([image("vit", 1, 6)], "6 patches_a_side"),
        ([image("vae")] * 5, "5 images"),
        ([image("vae", 4, 1)], "16 height"),
        ([image("vae", 1, 4)], "16 width"),
    ],
)
def test_whatever_is_too_large_follows_the_overflow_rule(items, found):
    examples, collator = [sample(image("vae", 3, 3))] * 2 + [sample(*items)], bagel(max_num_patch_per_side=5)
    with pytest.raises(DataError, match=f"example 2: found {found},"):
        Pipeline.from_source(examples, collator, batch_size=1)
    (batch,) = Pipeline.from_source(examples, collator, batch_size=1, overflow="drop")
    assert batch["segment_ids"].max() == 2


def test_truncation_keeps_whole_items_up_to_one_with_a_loss():
    example = sample(text(5), *video(2, loss=1), text(6), text(7, loss=1))
    for length, tokens in ((14, 9), (8, 6)):
        (batch,) = Pipeline.from_source([example], bagel(length=length), batch_size=1, overflow="truncate")
        assert len(real(batch, "input_ids")) == tokens
    assert bagel(length=5).truncate(bagel().convert(example)) is None


def test_keys_follow_the_options_and_not_the_data():
    assert packed(sample(text(5))).keys() == packed(sample(image("vit"), image("vae", loss=1))).keys()
    assert not any(key.startswith(("vit", "vae")) for key in packed(sample(text(5)), max_patches=0, max_images=0))
    with pytest.raises(DataError, match="vit_image, but max_patches is 0"):
        packed(sample(image("vit")), max_patches=0)


def test_tensors_and_the_nulls_of_a_table_read_as_lists_and_absent_keys():
    plain = sample(text(5), image("vae", loss=1))
    nulls = dict.fromkeys(["frame_delta", "split_start", "split_end", "special_token_label", "loss"])
    other = {
        "sequence_plan": np.array([nulls | item for item in plain["sequence_plan"]]),
        "text_ids_list": [torch.tensor([5])],
        "image_tensor_list": torch.tensor(plain["image_tensor_list"][0][None]),
        "seed": np.int64(0),
        "data_indexes": {"dataset_name": "t2i"},
    }
    np.testing.assert_equal(packed(other), packed(plain))
    assert bagel().convert(other)["data_indexes"] == {"dataset_name": "t2i"}


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (sample(), "one or more items"),
        (sample(image("vea")), r"sequence_plan\[0\]: unknown type 'vea_image'. Did you mean 'vae_image'"),
        (sample(text(5, loss=2)), "'loss' is 2"),
        (sample(text(5, special_token_loss=1)), "no special_token_label"),
        (sample(text(5, split_end=False), text(6, split_start=False)), "inside a split"),
        (sample(*video(2)[:1]), "left open"),
        (sample(*video(2)[1:]), "split_start must be true"),
        (sample(text(5)) | {"text_ids_list": [[5], [6]]}, "2 entries, expected 1"),
        (sample(({"type": "vit_image"}, np.ones((3, 4, 5)))), "multiples of 4"),
        (sample(({"type": "vae_image"}, np.full((3, 4, 4), np.nan))), r"image_tensor_list\[0\]: .* is NaN"),
        (sample(text(5), seed=0.5), "'seed' is 0.5"),
    ],
)
def test_malformed_samples_are_explained(example, message):
    with pytest.raises(DataError, match=message):
        packed(example)


@pytest.mark.parametrize("options", [{"max_height": 13}, {"max_width": 132}])
def test_slots_must_suit_the_latent_grid(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        bagel(**options)
