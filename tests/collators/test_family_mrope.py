"""The families with patch grids, against transformers' own positions."""

from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import vision_utils
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from vision_rows import draw, one_row, packed, segments, tiny

from oneshape.core.errors import DataError
from oneshape.demo.samples import AUDIO, END, IMAGE, OUTER_END, OUTER_START, START, VIDEO

ORACLES = [
    ("qwen2vl", "Qwen2VLModel"),
    ("qwen2_5vl", "Qwen2_5_VLModel"),
    ("qwen3vl", "Qwen3VLModel"),
    ("qwen3vl", "Qwen3VLMoeModel"),
    ("glm4v_moe", "Glm4vModel"),
    ("glm4v_moe", "Glm4vMoeModel"),
]


def borrowing(model, methods, **attributes):
    """An object with a model's methods for positions, which need no weights."""
    stand_in = SimpleNamespace(**attributes)
    for name in ("get_rope_index", methods):
        setattr(stand_in, name, MethodType(getattr(model, name), stand_in))
    return stand_in


def tensor(example, key, dtype=None):
    return torch.tensor(example[key], dtype=dtype) if key in example else None


def token_types(name, ids):
    if name == "glm4v_moe":
        processor = SimpleNamespace(image_token_id=IMAGE, video_start_id=OUTER_START, video_end_id=OUTER_END)
        return transformers.Glm4vProcessor.create_mm_token_type_ids(processor, [ids])[0]
    return [{IMAGE: 1, VIDEO: 2, AUDIO: 3}.get(token, 0) for token in ids]


def stock_positions(name, model, example, rate=2):
    config = SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2, tokens_per_second=rate))
    positions, deltas = borrowing(
        getattr(transformers, model), "get_vision_position_ids", config=config
    ).get_rope_index(
        torch.tensor([example["input_ids"]]),
        torch.tensor([token_types(name, example["input_ids"])]),
        image_grid_thw=tensor(example, "image_grid_thw"),
        video_grid_thw=tensor(example, "video_grid_thw"),
        second_per_grid_ts=tensor(example, "second_per_grid_ts", torch.float32),
    )
    return positions[:, 0].numpy(), deltas.item()


def omni_positions(example, use_audio_in_video, rate=13):
    config = SimpleNamespace(
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        audio_token_id=AUDIO,
        vision_start_token_id=START,
        audio_start_token_id=OUTER_START,
        position_id_per_seconds=rate,
        audio_config=SimpleNamespace(n_window=50),
    )
    model = borrowing(omni.Qwen3OmniMoeThinkerModel, "get_llm_pos_ids_for_vision", config=config, spatial_merge_size=2)
    ids, frames = torch.tensor([example["input_ids"]]), tensor(example, "feature_attention_mask")
    positions, deltas = model.get_rope_index(
        ids,
        tensor(example, "image_grid_thw"),
        tensor(example, "video_grid_thw"),
        torch.ones_like(ids),
        use_audio_in_video,
        None if frames is None else frames.sum(1),
        tensor(example, "video_second_per_grid"),
    )
    return positions[:, 0].numpy(), deltas.item()


def assert_positions(name, batch, examples, expected):
    deltas = {}
    for (row, own), example, (positions, delta) in zip(segments(batch), examples, expected, strict=True):
        np.testing.assert_allclose(batch["position_ids"][row][:, own], positions, rtol=1e-6)
        assert batch["mm_token_type_ids"][row, own].tolist() == token_types(name, example["input_ids"])
        deltas[row] = delta
    np.testing.assert_allclose(batch["rope_deltas"][list(deltas), 0], list(deltas.values()), atol=1e-4)
    assert not batch["position_ids"].transpose(0, 2, 1)[batch["segment_ids"] == 0].any()


def visual(ids, **grids):
    """An example with patches for its grids, given as `image=[...]` and `video=[...]`."""
    example = {"input_ids": ids}
    for modality, own in grids.items():
        key = "pixel_values" if modality == "image" else "pixel_values_videos"
        example |= {f"{modality}_grid_thw": own, key: np.ones((np.prod(own, axis=1).sum(), 24))}
    return example


@pytest.mark.parametrize(("name", "model"), ORACLES)
@settings(max_examples=12)
@given(seed=st.integers(0, 10_000), rate=st.sampled_from([2, 4, 25]), stretch=st.floats(0.05, 3))
def test_positions_equal_the_stock_models_within_packed_rows(name, model, seed, rate, stretch):
    examples = draw(name, 8, seed)
    for example in examples:
        if "second_per_grid_ts" in example:
            example["second_per_grid_ts"] *= stretch
    batch = packed(tiny(name, **{"tokens_per_second": rate} if name == "qwen2_5vl" else {}), examples)
    assert_positions(name, batch, examples, [stock_positions(name, model, example, rate) for example in examples])


@settings(max_examples=20)
@given(seed=st.integers(0, 10_000))
def test_omni_positions_equal_the_stock_models_with_audio_in_video(seed):
    examples = draw("qwen3omni", 8, seed)
    batch = packed(tiny("qwen3omni"), examples)
    assert batch["position_ids"].dtype == np.float32
    assert_positions("qwen3omni", batch, examples, [omni_positions(example, True) for example in examples])


@settings(max_examples=12)
@given(seed=st.integers(0, 10_000), rate=st.sampled_from([13, 25]), stretch=st.floats(0.05, 3))
def test_omni_positions_equal_the_stock_models_with_silent_video(seed, rate, stretch):
    examples = draw("qwen2_5vl", 8, seed)
    for example in examples:
        if "second_per_grid_ts" in example:
            example["video_second_per_grid"] = example.pop("second_per_grid_ts") * stretch
    batch = packed(tiny("qwen3omni", use_audio_in_video=False, position_id_per_seconds=rate), examples)
    assert_positions("qwen3omni", batch, examples, [omni_positions(example, False, rate) for example in examples])


def test_a_packed_copy_gets_the_same_positions_and_a_fourth_row_counts_plainly():
    example = visual([20, 21, *[IMAGE] * 4, 22], image=[[1, 4, 4]])
    row = one_row(tiny("qwen2vl", length=15, text_positions=True), example, example)
    once = [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 2, 2, 2, 4], [0, 1, 2, 2, 3, 3, 4], [0, 1, 2, 3, 2, 3, 4]]
    assert row["position_ids"].tolist() == [[*axis, *axis, 0] for axis in once]
    assert row["image_index"].tolist() == [-1, -1, 0, 1, 2, 3, -1, -1, -1, 4, 5, 6, 7, -1, -1]


def test_positions_restart_in_each_document_of_a_row_that_came_packed():
    example = visual([20, *[IMAGE] * 2, 21] * 2, image=[[1, 2, 4]] * 2) | {"attention_mask": [1] * 4 + [2] * 4}
    assert one_row(tiny("qwen2vl", length=8), example)["position_ids"][2].tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(
    ("name", "seconds", "times"),
    [
        ("qwen2vl", {}, [0, 1, 2, 2, 3, 3, 4, 4, 5]),
        ("qwen2_5vl", {"second_per_grid_ts": [0.75]}, [0, 1, 2, 2, 3, 3, 5, 5, 6]),
        ("qwen2_5vl", {"second_per_grid_ts": [10]}, [0, 1, 2, 2, 22, 22, 42, 42, 43]),
        ("qwen3omni", {"video_second_per_grid": [0.5]}, [0, 1, 2, 2, 8.5, 8.5, 15, 15, 16]),
    ],
)
def test_a_videos_time_follows_the_real_gap_between_its_frames(name, seconds, times):
    example = visual([20, 21, *[VIDEO] * 6, 22], video=[[3, 2, 4]]) | seconds
    assert one_row(tiny(name, length=9), example)["position_ids"][0].tolist() == times


def test_each_video_has_its_own_number_of_slices():
    ids = [20, VIDEO, 21, VIDEO, VIDEO, 22, VIDEO, VIDEO, 23]
    row = one_row(tiny("qwen3vl", length=9), visual(ids, video=[[1, 2, 2], [2, 2, 4]]))
    assert row["position_ids"][0].tolist() == [0, 1, 2, 3, 3, 5, 6, 6, 8]
    assert row["video_grid_thw"].tolist() == [[1, 2, 2], [2, 2, 4], [0, 0, 0]]


@pytest.mark.parametrize(("modality", "prefix"), [("image", ""), ("video", "video_")])
def test_patch_positions_and_segments_equal_the_stock_encoders(modality, prefix):
    batch = packed(tiny("qwen2vl"), draw("qwen2vl", 24))
    rows = np.flatnonzero(batch[f"{modality}_mask"].any(axis=1))
    assert len(rows) > 2
    for row in rows:
        grids = torch.tensor(batch[f"{modality}_grid_thw"][row, batch[f"{modality}_mask"][row]])
        ids = batch[f"{prefix}patch_segment_ids"][row]
        positions = batch[f"{prefix}patch_positions"][row, ids > 0]
        np.testing.assert_array_equal(positions, vision_utils.get_vision_position_ids(grids, 2))
        np.testing.assert_array_equal(np.bincount(ids)[1:].cumsum(), vision_utils.get_vision_cu_seqlens(grids)[1:])


def test_omni_counts_audio_tokens_as_the_encoder_does_and_gives_each_clip_a_whole_slot():
    collator = tiny("qwen3omni", length=200, max_audio_frames=330)
    for frames in (1, 8, 9, 99, 100, 101, 217, 330):
        count = omni._get_feat_extract_output_lengths(frames)
        clips = {"input_features": np.ones((1, 4, 400)), "feature_attention_mask": [np.arange(400) < frames]}
        example = {"input_ids": [20] + [AUDIO] * count} | clips
        row = one_row(collator, example, example)
        assert row["feature_attention_mask"].sum(axis=1).tolist() == [frames, frames, 0]
        assert row["input_features"].sum() == 2 * 4 * frames
        assert row["audio_index"][row["audio_index"] >= 0].tolist() == [*range(count), *range(43, 43 + count)]


def with_sound(body):
    example = visual([START, OUTER_START, *body, OUTER_END, END, 20], video=[[2, 2, 2]])
    return example | {"video_second_per_grid": [0.25], "input_features": np.ones((1, 4, 48))}


def test_omni_refuses_a_layout_that_is_not_the_models():
    right = with_sound([VIDEO, *[AUDIO] * 4, VIDEO, *[AUDIO] * 2])
    assert one_row(tiny("qwen3omni"), right)["position_ids"][0, 2:10].tolist() == [2, 2, 3, 4, 5, 5.25, 6, 7]
    with pytest.raises(DataError, match="not in the order of their times"):
        tiny("qwen3omni").convert(with_sound([VIDEO, VIDEO, *[AUDIO] * 6]))
    with pytest.raises(DataError, match="position_id_per_seconds of 25"):
        tiny("qwen3omni", position_id_per_seconds=25).convert(right)
    with pytest.raises(DataError, match="use_audio_in_video is false"):
        tiny("qwen3omni", use_audio_in_video=False).convert(right)
    with pytest.raises(DataError, match="has no 'video_second_per_grid'"):
        tiny("qwen3omni").convert(right | {"video_second_per_grid": None})


def test_truncation_removes_a_video_with_its_sound():
    collator, video = tiny("qwen3omni", max_video_patches=4), with_sound([VIDEO, *[AUDIO] * 4, VIDEO, *[AUDIO] * 2])
    example = video | visual([*video["input_ids"], START, IMAGE, END, 21], image=[[1, 2, 2]])
    short = collator.truncate(collator.convert(example))
    assert short["input_ids"].tolist() == [20, START, IMAGE, END, 21]
    assert (len(short["input_features"]), len(short["video_grid_thw"]), len(short["image_grid_thw"])) == (0, 0, 1)


def test_truncation_removes_a_glm_video_with_its_timestamps_and_both_markers():
    image = [START, IMAGE, END]
    ids = [20, OUTER_START, *image, 30, *image, 31, OUTER_END, *image, 21]
    collator = tiny("glm4v_moe", max_video_patches=4)
    short = collator.truncate(collator.convert(visual(ids, video=[[2, 2, 2]], image=[[1, 2, 2]])))
    assert short["input_ids"].tolist() == [20, *image, 21]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (visual([20, IMAGE], image=[[1, 2, 4]]), "found 1 image placeholders .* expected 2"),
        (visual([IMAGE, 20, IMAGE], image=[[1, 2, 4]]), "expected a run of 2"),
        (visual([IMAGE, 20, IMAGE, IMAGE], image=[[1, 2, 4], [1, 2, 2]]), "grids are in the text's order"),
        (visual([IMAGE], image=[[1, 1, 4]]), "multiples of the spatial_merge_size"),
        (visual([IMAGE, IMAGE], image=[[2, 2, 2]]), "Give a clip as a video"),
        (visual([IMAGE], image=[[1, 2, 2]]) | {"pixel_values": np.ones((4, 1176))}, r"expected \[4, 24\]"),
        (visual([IMAGE], image=[[1, 2, 2]]) | {"image_grid_thw": None}, "has no 'image_grid_thw'"),
        (visual([VIDEO], video=[[1, 2, 2]]) | {"second_per_grid_ts": [1, 2]}, "for each of 1 video"),
    ],
)
def test_media_that_does_not_match_its_text_is_refused(example, message):
    with pytest.raises(DataError, match=message):
        tiny("qwen2_5vl").convert(example)
