import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshape import Pipeline, collators
from oneshape.core.errors import ConfigError, DataError


def sora(**options):
    defaults = {"max_frames": 14, "max_height": 40, "max_width": 50, "prompt_length": 4}
    return collators.get("open_sora_plan", **defaults | options)


def clip(*shape, channels=3, value=1.0, **fields):
    video = np.full((channels, *(shape or (1, 8, 8))), value, np.float32)
    return {"video": video, "prompt_ids": [[5, 6, 1, 0]], "prompt_mask": [[1, 1, 1, 0]]} | fields


def row(example, **options):
    collator = sora(**options)
    # Twice, as a pipeline converts it.
    return {key: array[0] for key, array in collator.batch_fn(1)([collator.convert(example)]).items()}


def box(shape, *corner):
    inside = np.zeros(shape, bool)
    inside[(..., *map(slice, corner))] = True
    return inside


def test_the_worked_example():
    found = row(clip(6, 17, 8))
    np.testing.assert_array_equal(found["video"], box((3, 17, 48, 64), 6, 17, 8).astype(np.float32), strict=True)
    np.testing.assert_array_equal(found["video_mask"], box((5, 6, 8), 3, 3, 1), strict=True)
    assert (found["prompt_ids"].tolist(), found["prompt_mask"].tolist()) == ([[5, 6, 1, 0]], [[1, 1, 1, 0]])


def test_default_sizes():
    spec = collators.get("open_sora_plan").spec(2)
    assert (spec["video"].shape, spec["video_mask"].shape) == ((2, 3, 13, 480, 640), (2, 4, 60, 80))


@given(*[st.tuples(*[st.integers(1, most)] * 3) for most in (9, 4, 3, 5)])
def test_the_mask_marks_the_latents_that_a_strided_vae_makes_of_real_pixels(shape, stride, patch, spare):
    limits = dict(zip(("max_frames", "max_height", "max_width"), np.add(shape, spare) - 1, strict=True))
    found = row(clip(*shape), **limits, vae_stride=stride, patch_size_t=patch[0], patch_size=patch[1:])
    video = torch.from_numpy(found["video"][:1])
    causal = torch.cat([video[:, :1]] * (stride[0] - 1) + [video], 1)
    assert not np.mod(causal.shape[1:], np.multiply(stride, patch)).any()
    assert np.less(
        causal.shape[1:], np.add(list(limits.values()), (stride[0] - 1, 0, 0)) + np.multiply(stride, patch)
    ).all()
    np.testing.assert_array_equal(found["video_mask"], torch.max_pool3d(causal, stride)[0] > 0)


def test_width_is_aligned_by_its_own_stride_and_patch():
    assert sora(vae_stride=[4, 8, 3], patch_size=[2, 5]).row_spec["video"].shape == (3, 17, 48, 60)


def test_image_to_video_never_calls_padding_given():
    video = np.arange(7, dtype=np.float32)[:, None, None, None] * np.ones((2, 8, 8), np.float32)
    video[6] = [[[0]], [[1]]]
    found = row(clip(video=video), image_to_video=True)
    np.testing.assert_array_equal(found["video"][:, :2, :8, :8], video[:3])
    np.testing.assert_array_equal(found["masked_video"][:, :2, :8, :8], video[3:6])
    np.testing.assert_array_equal(~found["input_mask"], box((1, 17, 48, 64), 1, 8, 8))


@pytest.mark.parametrize("mask", [None, [[1, 1, 0]], torch.tensor([[1, 1, 0]]), [torch.tensor([[1.0, 1.0, 0.0]])]])
def test_latents_and_text_features_are_padded(mask):
    features = torch.ones(1, 3, 2, dtype=torch.bfloat16)
    found = row(clip(2, 3, 4, channels=4, prompt_ids=features, prompt_mask=mask), latent_channels=4, prompt_dim=2)
    np.testing.assert_array_equal(found["video"], box((4, 5, 6, 8), 2, 3, 4))
    np.testing.assert_array_equal(found["video_mask"], box((5, 6, 8), 2, 3, 4))
    np.testing.assert_array_equal(found["prompt_ids"], box((1, 4, 2), 3, 2))
    assert found["prompt_mask"].tolist() == [[1, 1, mask is None, 0]]


def test_a_latents_own_mask_is_kept_and_cut_with_it():
    example = clip(7, 2, 2, channels=4, video_mask=box((7, 2, 2), 6, 1, 2))
    with pytest.raises(DataError, match="example 0: found 7 latent_frames, but a row holds 5"):
        Pipeline.from_source([example], sora(latent_channels=4), batch_size=1)
    (batch,) = Pipeline.from_source([example], sora(latent_channels=4), batch_size=1, overflow="truncate")
    np.testing.assert_array_equal(batch["video_mask"][0], box((5, 6, 8), 5, 1, 2))


@pytest.mark.parametrize("listed", [True, False])
def test_every_text_encoder_has_its_own_length_pad_and_kind(listed):
    ids, masks = [torch.ones(1, 2, 3), [[7, 8, 9, 9]]], [None, [[1, 1, 0, 0]]]
    fields = {"prompt_ids": ids, "prompt_mask": masks}
    if not listed:
        fields = {"prompt_ids": ids[0], "prompt_mask": None, "prompt_ids_2": ids[1], "prompt_mask_2": masks[1]}
    found = row(clip(**fields), prompt_length=[3, 5], prompt_dim=[3, None], pad_id=[0, 4])
    assert (found["prompt_ids"].shape, found["prompt_mask"].tolist()) == ((1, 3, 3), [[1, 1, 0]])
    assert (found["prompt_ids_2"].tolist(), found["prompt_mask_2"].tolist()) == ([[7, 8, 9, 9, 4]], [[1, 1, 0, 0, 0]])
    with pytest.raises(DataError, match="prompt_length"):
        row(clip(**fields), prompt_dim=3)


def test_only_a_captions_real_tokens_count_and_a_cut_one_keeps_its_eos():
    assert row(clip(), prompt_length=3)["prompt_ids"].tolist() == [[5, 6, 1]]
    with pytest.raises(DataError, match="found 3 tokens, but a row holds 2"):
        row(clip(), prompt_length=2)
    (batch,) = Pipeline.from_source([clip()], sora(prompt_length=2), batch_size=1, overflow="truncate")
    assert batch["prompt_ids"].tolist() == [[[5, 1]]]


@pytest.mark.parametrize(
    ("shape", "found", "rows"),
    [((15, 8, 8), "15 frames", 2), ((1, 41, 8), "41 height", 1), ((1, 8, 51), "51 width", 1)],
)
def test_oversize_clips_are_named_and_never_cropped(shape, found, rows):
    examples = [clip(), clip(*shape)]
    with pytest.raises(DataError, match=f"example 1: found {found}"):
        Pipeline.from_source(examples, sora(), batch_size=2)
    pipe = Pipeline.from_source(examples, sora(), batch_size=2, overflow="truncate")
    source = pipe.report().sources[0]
    assert (pipe[0]["row_mask"].sum(), source.truncated, source.dropped) == (rows, rows - 1, 2 - rows)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_names_the_record_and_the_place(value):
    broken = clip(2, 8, 8)
    broken["video"][1, 1, 2, 3] = value
    with pytest.raises(DataError, match=r"example 1: video\[1, 1, 2, 3\] is (NaN|inf)"):
        Pipeline.from_source([clip(), broken], sora(), batch_size=2, overflow="drop")


@pytest.mark.parametrize(
    ("group_by", "axes", "steps"), [("shape", [0, 1, 2], 5), ("frames", [0], 5), ("resolution", [1, 2], 4)]
)
def test_grouping_loses_and_repeats_nothing(group_by, axes, steps):
    shapes = [(6, 17, 8), (1, 17, 8), (6, 8, 17)] * 2 + [(6, 17, 8), (1, 17, 8)]
    examples = [clip(*shape, value=n + 1, file=f"{n + 1}.mp4") for n, shape in enumerate(shapes)]
    pipe, seen = Pipeline.from_source(examples, sora(group_by=group_by), batch_size=2), []
    before = np.random.get_state()[1].copy(), torch.get_rng_state()
    for step, batch in enumerate(pipe):
        values = batch["video"][batch["row_mask"], 0, 0, 0, 0].astype(int).tolist()
        assert [example["file"] for rows in pipe.examples(step) for example in rows] == [f"{n}.mp4" for n in values]
        assert len({tuple(np.take(shapes[n - 1], axes)) for n in values}) == 1
        assert not batch["video_mask"][~batch["row_mask"]].any()
        seen += values
    assert sorted(seen) == list(range(1, 9))
    assert len(pipe) == steps
    assert (np.random.get_state()[1] == before[0]).all() and torch.equal(torch.get_rng_state(), before[1])


def test_a_truncated_clip_joins_the_clips_of_its_new_shape():
    examples = [clip(14, 8, 8), clip(20, 8, 8)]
    assert len(Pipeline.from_source(examples, sora(group_by="shape"), batch_size=2, overflow="truncate")) == 1


def test_bfloat16_goes_in_and_comes_out():
    video = np.full((3, 1, 8, 8), 0.5, ml_dtypes.bfloat16)
    np.testing.assert_array_equal(
        row(clip(video=video), pixel_dtype="bfloat16")["video"][:, :1, :8, :8], video, strict=True
    )


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (clip(channels=7), {}, "Seven channels need image_to_video"),
        (clip(0, 8, 8), {}, r"shape \[3, 0, 8, 8\]"),
        (clip(channels=7, value=0.5), {"image_to_video": True}, "not a mask"),
        (clip(video=np.ones((3, 1, 8, 8), np.uint8)), {}, "Normalise"),
        (clip(video_mask=np.ones((1, 1, 1))), {}, "only latents"),
        (clip(video_mask=np.ones((1, 1, 1))), {"latent_channels": 3}, r"expected \[1, 8, 8\]"),
        (clip(prompt_mask=[[1]]), {}, "each of the 4 tokens"),
        (clip(prompt_ids=np.ones((1, 4, 2))), {}, "prompt_dim"),
        (clip(), {"prompt_length": [4, 4]}, "for 1 text encoder"),
    ],
)
def test_malformed_examples_are_explained(example, options, message):
    with pytest.raises(DataError, match=message):
        row(example, **options)


@pytest.mark.parametrize(
    "options", [{"image_to_video": True, "latent_channels": 4}, {"prompt_length": []}, {"pad_id": [0, 1]}]
)
def test_options_that_disagree_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        sora(**options)
