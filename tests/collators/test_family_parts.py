"""What holds for every family that is made of parts."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vision_rows import draw, fits, one_row, packed, tiny

from oneshape import Pipeline, collators
from oneshape.collators.parts import Composite, Pairs
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.spec import spec_mismatch
from oneshape.demo.samples import END, IMAGE, SAMPLES, START

# These are the families that are made of parts.
OF_PARTS = [name for name in SAMPLES if issubclass(collators.family(name), Composite | Pairs)]
FAMILIES = [name for name in OF_PARTS if name not in ("auto", "gemma3", "gemma4", "paligemma")]
SINGLE = [name for name in FAMILIES if name not in ("preference", "qwen2vl_dpo", "videoalign")]
PIXELS = ("images", "pixel_values", "pixel_values_videos")


def as_tensors(value):
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [torch.tensor(item) for item in value]
    return value if isinstance(value, list) and None in value else torch.tensor(value)


def as_lists(value):
    if isinstance(value, list):
        return [as_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("name", FAMILIES)
def test_lists_arrays_tensors_and_converted_examples_give_one_batch_and_are_not_changed(name):
    collator, examples = tiny(name), draw(name, 12)
    before = copy.deepcopy(examples)
    batch = packed(collator, examples)
    np.testing.assert_equal(examples, before)
    assert spec_mismatch(batch, collator.spec(len(batch["row_mask"]))) is None
    assert batch["row_mask"].sum() < len(examples)
    for form in (as_tensors, as_lists):
        others = [{key: form(value) for key, value in example.items()} for example in examples]
        np.testing.assert_equal(packed(collator, others), batch)
    converted = [collator.convert(example) for example in examples]
    np.testing.assert_equal(packed(collator, converted), batch)
    assert sum(map(collator.loss_tokens, converted)) == (batch.get("labels", np.array(-100)) != -100).sum()


@pytest.mark.parametrize("name", FAMILIES)
def test_strings_stay_on_the_example_and_out_of_the_batch(name):
    collator = tiny(name)
    notes = {"image_paths": ["a.png", Path("b.png")], "id": 7, "source": "web", "use_audio_in_video": True}
    converted = collator.convert(draw(name, 1)[0] | notes)
    assert {key: converted[key] for key in notes} == notes
    assert not notes.keys() & collator.fill([[converted]]).keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_axis_over_tokens_is_declared(name):
    for key, array in tiny(name, length=77).row_spec.items():
        assert array.sequence_axis == (array.shape.index(77) if 77 in array.shape else None), key


@pytest.mark.parametrize("name", FAMILIES)
def test_filler_is_nothing_in_the_upstream_layout(name):
    collator = tiny(name)
    upstream = collator.to_upstream(collator.fill([[], []]))
    assert upstream
    assert all(len(value) == 0 for value in upstream.values() if not isinstance(value, bool))


@pytest.mark.parametrize("name", SINGLE)
def test_a_pad_id_that_is_the_eos_hides_no_real_token(name):
    row = one_row(tiny(name, length=6, pad_id=20), {"input_ids": [30, 20, 31, 20]})
    assert row["segment_ids"].tolist() == [1, 1, 1, 1, 0, 0]
    assert row["labels"].tolist() == [-100, 20, 31, 20, -100, -100]


@pytest.mark.parametrize("name", SINGLE)
def test_text_alone_gets_no_dummy_media_and_does_not_hide_a_later_examples(name):
    collator, text = tiny(name), {"input_ids": [30, 31, 32]}
    visual = next(example for example in draw(name, 20) if "images" in example or "pixel_values" in example)
    key, mask = "images" if "images" in visual else "pixel_values", "image_index"
    batch = collator.batch_fn(3)([text, visual, text])
    assert (batch["segment_ids"][0] > 0).sum() == 3
    assert (batch[mask] >= 0).any(axis=1).tolist() == [False, True, False]
    assert not batch[key][[0, 2]].any()
    np.testing.assert_array_equal(batch[key][1, : len(visual[key])], visual[key])
    assert spec_mismatch(collator.batch_fn(3)([text]), collator.spec(3)) is None


@pytest.mark.parametrize("name", [name for name in SINGLE if name not in ("vita", "deepseekvl2")])
def test_the_upstream_layout_is_the_examples_padded_and_their_media_concatenated(name):
    collator, examples = tiny(name, pad_id=63), draw(name, 12)
    upstream = collator.to_upstream(packed(collator, examples))
    for key, pad in (("input_ids", 63), ("labels", -100)):
        rows = [torch.tensor(example[key]) for example in examples]
        np.testing.assert_array_equal(upstream[key], torch.nn.utils.rnn.pad_sequence(rows, True, pad), strict=True)
    assert upstream["attention_mask"].sum(axis=1).tolist() == [len(example["input_ids"]) for example in examples]
    for key in {key for example in examples for key in example} - {"input_ids", "labels", "input_features"}:
        np.testing.assert_array_equal(upstream[key], np.concatenate([e[key] for e in examples if key in e]))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=12)
@given(seed=st.integers(0, 1000), length=st.integers(4, 40))
def test_a_shortened_example_fits_and_its_placeholders_still_match_its_media(name, seed, length):
    tight = {key: 1 for key in ("max_images", "max_videos", "max_audios") if key in SAMPLES[name].options}
    collator = tiny(name, length=length, **(tight if seed % 2 else {}))
    for example in map(collator.convert, draw(name, 3, seed)):
        before = copy.deepcopy(example)
        short = collator.truncate(example)
        np.testing.assert_equal(example, before)
        if short is not None:
            assert fits(collator, [short])
            np.testing.assert_equal(collator.convert(short), short)
            assert collator.loss_tokens(short) or name == "videoalign"


def tiled(*parts):
    """An example of words and, for each tuple, an image of that many tiles. The last two words are the answer."""
    ids = [token for p in parts for token in ([START, *[IMAGE] * 4 * p[0], END] if isinstance(p, tuple) else [p])]
    count = ids.count(IMAGE) // 4
    tiles = np.arange(1, count + 1).reshape(-1, 1, 1, 1) * np.ones((3, 4, 4))
    return {"input_ids": ids, "labels": [-100] * (len(ids) - 2) + ids[-2:], "pixel_values": tiles}


def test_an_example_over_its_budget_is_rejected_and_never_loses_part_of_an_image():
    collator = tiny("internvl", length=5)
    example = {"input_ids": [20, 21, *[IMAGE] * 4, 22, 23], "labels": [-100] * 6 + [22, 23]}
    example["pixel_values"] = np.ones((1, 3, 4, 4))
    with pytest.raises(DataError, match="row 0 of the batch: found 8 tokens, but a row holds 5"):
        collator.batch_fn(1)([example])
    assert collator.truncate(collator.convert(example)) is None
    cut = example | {key: example[key][:5] for key in ("input_ids", "labels")}
    with pytest.raises(DataError, match=r"example 0 of the batch: found 3 image placeholders .* expected 4"):
        collator.batch_fn(1)([cut])


@pytest.mark.parametrize("options", [{"max_tiles": 2}, {"length": 14}])
def test_truncation_removes_the_last_image_with_all_its_tiles_and_its_markers(options):
    collator = tiny("internvl", **options)
    short = collator.truncate(collator.convert(tiled(20, (1,), 21, (2,), 22, 23)))
    np.testing.assert_equal(short, collator.convert(tiled(20, (1,), 21, 22, 23)))


def test_a_pipeline_packs_under_both_budgets_and_names_the_example_that_is_over_one():
    collator = tiny("internvl", max_tiles=2)
    examples = [tiled(20, (2,), 21, 22), tiled(20, (1,), 21, 22), tiled(20, (1,), 21, 22), tiled(20, 21, 22)]
    pipe = Pipeline.from_source(examples, collator, batch_size=3)
    assert len(pipe) == 1
    assert sorted(pipe[0]["tile_mask"].sum(axis=1)) == [0, 2, 2]
    examples.append(tiled(20, (1,), 21, (2,), 22, 23))
    with pytest.raises(DataError, match=r"example 4.* 3 tiles"):
        Pipeline.from_source(examples, collator, batch_size=3)
    assert Pipeline.from_source(examples, collator, batch_size=3, overflow="truncate")[0]["tile_mask"].sum() == 5


def test_truncation_prefers_the_tail_to_an_image_that_an_answer_is_about():
    collator = tiny("internvl", length=14)
    example = tiled(20, (1,), 21, 22, (1,), 23, 24)
    del example["labels"]
    short = collator.truncate(collator.convert(example))
    assert short["input_ids"].tolist() == [20, START, *[IMAGE] * 4, END, 21, 22]
    assert short["labels"].tolist() == [20, START, *[-100] * 4, END, 21, 22]
    assert len(short["pixel_values"]) == 1


def test_padding_that_a_mask_marks_is_removed_and_its_numbers_are_documents():
    example = {"input_ids": [[0, 20, 21, 22, 23, 24, 0]], "attention_mask": [[0, 1, 1, 2, 2, 2, 0]]}
    collator = tiny("internvl", length=8, max_segments=3)
    row = one_row(collator, {"input_ids": [30, 31]}, example)
    assert row["input_ids"].tolist() == [30, 31, 20, 21, 22, 23, 24, 0]
    assert row["labels"].tolist() == [-100, 31, -100, 21, -100, 23, 24, -100]
    assert row["segment_ids"].tolist() == [1, 1, 2, 2, 3, 3, 3, 0]
    assert row["position_ids"].tolist() == [0, 1, 0, 1, 0, 1, 2, 0]
    assert tiny("internvl", max_segments=1).truncate(collator.convert(example))["input_ids"].tolist() == [20, 21]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES[1:])
def test_pixels_can_take_half_the_bytes(name, dtype):
    small, full = (packed(tiny(name, pixel_dtype=kind), draw(name, 6)) for kind in (dtype, "float32"))
    for key, array in full.items():
        assert small[key].nbytes == array.nbytes // (2 if key in PIXELS else 1)
        np.testing.assert_allclose(small[key].astype(np.float32), array, rtol=2**-8, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "options", "example", "message"),
    [
        ("internvl", {}, [1, 2], "expected a mapping with 'input_ids'"),
        ("internvl", {}, {"input_ids": [20], "attention_mask": [0]}, "is 0 for every token"),
        ("internvl", {}, {"input_ids": [20], "attention_mask": [1, 1]}, "one value for each token"),
        ("internvl", {}, tiled(20, (1,), 21) | {"pixel_values": np.ones((1, 3, 4, 5))}, r"shape \[3, 4, 5\]"),
        ("internvl", {}, tiled(20, (1,), 21) | {"image_flags": [1, 1]}, "found 2 'image_flags' for 1 tiles"),
        ("internvl", {}, tiled(20, (1,), 21) | {"attention_mask": [1] * 4 + [2] * 4}, "lie in two documents"),
        ("internvl", {}, {"input_ids": [20], "audios": ["a.wav"]}, "found 'audios', for which this internvl"),
        ("qwen2vl", {}, {"input_ids": [20], "images": ["a.png"]}, "process them into 'pixel_values' first"),
        ("qwen2vl", {"max_patches": 0}, {"input_ids": [20, IMAGE]}, "found 1 placeholders .* set max_patches"),
        ("supervised", {}, tiled(20, (1,), 21), "found 'pixel_values', but max_tiles is 0"),
    ],
)
def test_a_wrong_example_says_what_to_do(name, options, example, message):
    with pytest.raises(DataError, match=message):
        tiny(name, **options).convert(example)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2vl", {"max_patches": 10}, "multiple of the 4 patches of a token, such as 12"),
        ("qwen2vl_dpo", {"max_video_patches": 10}, "max_video_patches: found 10"),
        ("supervised", {"max_images": 2}, "Set image_token_id"),
        ("internvl", {"label_dtype": "int32"}, "Set max_segments"),
        ("internvl", {"pixel_dtype": "bf16"}, "Did you mean 'bfloat16'"),
        ("preference", {"pair_fields": ["labels"]}, "'labels' is an array already"),
    ],
)
def test_a_wrong_option_says_what_to_do(name, options, message):
    with pytest.raises(ConfigError, match=message):
        collators.get(name, length=16, **options)


def test_the_benchmark_finds_no_packer_with_fewer_rows(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "multimodal.py"))["main"]
    rows = main(["--examples", "400"])
    assert rows.pop("oneshape") < min(rows.values())
    assert "Patch fill" in capsys.readouterr().out
