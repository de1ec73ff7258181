"""The families of pairs: preference, qwen2vl_dpo and videoalign."""

import jax
import numpy as np
import pytest
import torch
import transformers
from test_family_mrope import stock_positions, visual
from trl.trainer.dpo_trainer import DataCollatorForPreference
from vision_rows import draw, inference, one_row, packed, segments, tiny

from oneshape import collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import DataError
from oneshape.demo.samples import END, IMAGE, REWARD, START, VIDEO
from oneshape.sharding import jax as on_jax
from oneshape.sharding import xla as on_torch


def pair(prompt, chosen, rejected, **fields):
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected} | fields


def sides(example):
    return [example[f"{side}_input_ids"].tolist() for side in ("chosen", "rejected")]


def both_frameworks(function, values, batch, **options):
    yield np.array(jax.jit(lambda *args: getattr(on_jax, function)(*args, **options))(values, batch))
    yield torch.stack(getattr(on_torch, function)(torch.tensor(values), to_tensors(batch), **options)).numpy()


def test_pairs_share_a_row_and_each_side_has_its_own_sum():
    collator = collators.get("preference", length=12, max_pairs=3)
    batch = packed(collator, [pair([1, 2], [3], [4, 5]), pair([6], [7], [8])])
    assert batch["input_ids"][0].tolist() == [1, 2, 3, 1, 2, 4, 5, 6, 7, 6, 8, 0]
    assert batch["labels"][0].tolist() == [-100, -100, 3, -100, -100, 4, 5, -100, 7, -100, 8, -100]
    assert batch["segment_ids"][0].tolist() == [1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 4, 0]
    assert batch["pair_mask"].tolist() == [[True, True, False], [False] * 3]
    for sums in both_frameworks("pair_sums", -1.0 * (batch["labels"] != -100), batch):
        assert sums.tolist() == [[[-1, -1, 0], [0, 0, 0]], [[-2, -1, 0], [0, 0, 0]]]


def test_a_pair_is_never_parted_and_its_slots_are_a_budget():
    collator = collators.get("preference", length=12, max_pairs=1)
    with pytest.raises(DataError, match="found 2 pairs, but a row holds 1"):
        one_row(collator, pair([1], [2], [3]), pair([1], [2], [3]))
    with pytest.raises(DataError, match="found 14 tokens, but a row holds 12"):
        one_row(collator, pair([1] * 6, [2], [3]))


@pytest.mark.parametrize("name", ["preference", "qwen2vl_dpo"])
@pytest.mark.parametrize("average", [False, True])
def test_log_probs_are_those_of_each_sequence(name, average):
    collator, examples = tiny(name), draw(name, 7)
    batch = packed(collator, examples)
    table = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    logits = np.where(batch["segment_ids"][..., None] > 0, table[batch["input_ids"]], np.nan)
    bigram = torch.tensor(table).log_softmax(-1).numpy()
    for found in both_frameworks("pair_log_probs", logits, batch, average=average):
        for own, side in zip(found, ("chosen", "rejected"), strict=True):
            steps = [zip(e[f"{side}_input_ids"], e[f"{side}_labels"][1:], strict=False) for e in examples]
            expected = [(np.mean if average else np.sum)([bigram[a, b] for a, b in s if b != -100]) for s in steps]
            np.testing.assert_allclose(own[batch["pair_mask"]], expected, rtol=1e-5)
            assert not own[~batch["pair_mask"]].any()


def test_the_upstream_layout_is_trls():
    examples = [
        pair([1, 2], [3], [4, 5], ref_chosen_logps=-1.0, ref_rejected_logps=-2.0),
        pair([6], [7, 8, 9, 3], [8], ref_chosen_logps=-3.0, ref_rejected_logps=-4.0),
        pair([5, 5, 5], [1], [2], ref_chosen_logps=-5.0, ref_rejected_logps=-6.0),
    ]
    stock = DataCollatorForPreference(pad_token_id=3)(examples)
    for name in ("preference", "qwen2vl_dpo"):
        collator = collators.get(name, length=16, pad_id=3, pair_fields=["ref_chosen_logps", "ref_rejected_logps"])
        upstream = collator.to_upstream(to_tensors(packed(collator, examples)))
        upstream.setdefault("completion_mask", upstream["labels"] != -100)
        for key, expected in stock.items():
            assert upstream[key].tolist() == expected.tolist(), key


def test_packed_dpo_loss_equals_the_unpacked_one_with_real_weights(smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    texts = [
        ("2 + 2 =", " 4", " five, I think"),
        ("The sky is", " blue.", " loud"),
        ("Paris is in", " France", " Peru"),
    ]
    examples = [pair(*([*smollm.encode(text), *[smollm.eos_token_id][:i]] for i, text in enumerate(t))) for t in texts]
    collator = collators.get("preference", length=28, max_pairs=2, pad_id=smollm.pad_token_id)
    batch = to_tensors(packed(collator, examples, filler=0))
    assert batch["pair_mask"].tolist() == [[True, False], [True, True]]

    def alone(prompt, answer):
        ids = torch.tensor([prompt + answer])
        return -model(ids, labels=torch.tensor([[-100] * len(prompt) + answer])).loss * len(answer)

    def dpo_loss(chosen, rejected):
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected - 3.0)).mean()

    with inference():
        found = on_torch.pair_log_probs(model(**on_torch.model_inputs(batch, model)).logits, batch)
        expected = [
            torch.stack([alone(e["prompt_ids"], e[k]) for e in examples]) for k in ("chosen_ids", "rejected_ids")
        ]
    found = [side[batch["pair_mask"]] for side in found]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(dpo_loss(*found), dpo_loss(*expected), rtol=1e-4, atol=1e-5)


def test_without_labels_the_prompt_is_what_both_sides_start_with():
    example = {
        "chosen_input_ids": [1, 2, 3, 4],
        "rejected_input_ids": [0, 1, 2, 5],
        "rejected_attention_mask": [0, 1, 1, 1],
    }
    row = one_row(collators.get("preference", length=7), example)
    assert row["labels"].tolist() == [-100, -100, 3, 4, -100, -100, 5]


@pytest.mark.parametrize(
    ("chosen", "chosen_labels", "message"),
    [
        ([1, 9, 4], [-100, -100, 4], "have 2 and 2 tokens, and the sides agree on the first 1"),
        ([1, 9, 4], [-100, 9, 4], "have 1 and 2 tokens"),
        ([1, 2, 4], [-100] * 3, r"chosen_\*: found no token with a loss"),
        ([1, 2, 4], [-100, 4], r"chosen_\*: 'labels' has shape \[2\]"),
        (None, None, "has no 'chosen_input_ids'"),
    ],
)
def test_both_sides_need_an_answer_after_one_prompt(chosen, chosen_labels, message):
    example = {"rejected_input_ids": [1, 2, 3], "rejected_labels": [-100, -100, 3]}
    with pytest.raises(DataError, match=message):
        tiny("preference").convert(example | {"chosen_input_ids": chosen, "chosen_labels": chosen_labels})


@pytest.mark.parametrize(
    ("length", "expected"),
    [(10, [[1, 2, 3, 4, 5, 6], [1, 2, 3, 9]]), (8, [[1, 2, 3, 4], [1, 2, 3, 9]]), (6, None), (5, None)],
)
def test_truncation_cuts_the_longer_answer_and_drops_a_pair_that_it_makes_alike(length, expected):
    collator = collators.get("preference", length=length)
    short = collator.truncate(collator.convert(pair([1, 2], [3, 4, 5, 6, 7], [3, 9])))
    assert (short and sides(short)) == expected


def pictured(prompt, chosen, rejected):
    return visual(None, image=[[1, 2, 2]] * prompt.count(IMAGE)) | pair(prompt, chosen, rejected)


def test_dpo_holds_both_sides_and_one_copy_of_their_media_in_a_row():
    collator, examples = tiny("qwen2vl_dpo"), draw("qwen2vl_dpo", 10)
    batch = packed(collator, examples)
    patches = np.concatenate([example["pixel_values"] for example in examples if "pixel_values" in example])
    np.testing.assert_array_equal(batch["pixel_values"][batch["patch_segment_ids"] > 0], patches)
    np.testing.assert_array_equal(collator.to_upstream(batch)["pixel_values"], np.concatenate([patches, patches]))
    for index, side in enumerate(("chosen", "rejected")):
        for (row, own), example in zip(
            segments({"segment_ids": batch["segment_ids"][:, index]}), examples, strict=True
        ):
            alone = example | {"input_ids": example[f"{side}_input_ids"]}
            assert batch["input_ids"][row, index, own].tolist() == alone["input_ids"]
            positions, _ = stock_positions("qwen2vl", "Qwen2VLModel", alone)
            np.testing.assert_array_equal(batch["position_ids"][row, index][:, own], positions)
    chosen, rejected = (index[index >= 0] for index in batch["image_index"].transpose(1, 0, 2))
    np.testing.assert_array_equal(chosen, rejected)


def test_dpo_truncation_takes_the_same_image_from_both_prompts():
    collator, image = tiny("qwen2vl_dpo", length=7), [START, IMAGE, END]
    short = collator.truncate(collator.convert(pictured([20, *image, *image, 21], [30], [31, 32, 33])))
    assert sides(short) == [[20, *image, 21, 30], [20, *image, 21, 31, 32]]
    assert len(short["image_grid_thw"]) == 1


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (pair([20], [21], [22], audios=["a.wav"]), "found 'audios'"),
        (visual(None, image=[[1, 2, 2]]) | pair([20], [21, IMAGE], [22, IMAGE]), "media where the sides differ"),
        (pictured([IMAGE], [21], [22]) | {"rejected_pixel_values": np.zeros((4, 24))}, "differ in 'pixel_values'"),
    ],
)
def test_dpo_refuses_media_that_it_would_lose(example, message):
    with pytest.raises(DataError, match=message):
        tiny("qwen2vl_dpo").convert(example)


def test_videoalign_keeps_every_pairs_tokens_video_and_ratings():
    collator, examples = tiny("videoalign"), draw("videoalign", 9)
    batch = packed(collator, examples)
    upstream, real = collator.to_upstream(batch), batch["pair_mask"]
    assert upstream["input_ids_A"].shape == upstream["input_ids_B"].shape
    np.testing.assert_array_equal(upstream["chosen_label"], [example["chosen_label"] for example in examples])
    np.testing.assert_array_equal(batch["label_mask"], real[..., None] & (batch["chosen_label"] != 22))
    assert (batch["chosen_label"][~real] == 22).all()
    for index, side in enumerate("AB"):
        alone = [{key[:-2]: value for key, value in e.items() if key.endswith(f"_{side}")} for e in examples]
        videos = np.concatenate([example["pixel_values_videos"] for example in alone])
        np.testing.assert_array_equal(upstream[f"pixel_values_{side}"], videos)
        places = segments({"segment_ids": batch["segment_ids"][:, index]})
        for (row, own), example, rewards in zip(places, alone, batch["reward_positions"][:, index][real], strict=True):
            positions, _ = stock_positions("qwen2vl", "Qwen2VLModel", example)
            np.testing.assert_array_equal(batch["position_ids"][row, index][:, own], positions)
            assert batch["input_ids"][row, index, rewards].tolist() == [REWARD, REWARD + 1]
            assert own[rewards].all()


def rated(tail, **fields):
    a, b = visual([VIDEO, *tail], video=[[1, 2, 2]]), visual([VIDEO, VIDEO, *tail], video=[[2, 2, 2]])
    return {"A_data": a, "B_data": b, "chosen_label": [1, 22]} | fields


def test_videoalign_tells_a_missing_score_from_zero_and_finds_the_last_token_by_length():
    collator = tiny("videoalign", reward_token_ids=[], pad_id=20, max_pairs=2)
    row = one_row(collator, rated([20, 21, 20], A_scores=[0.0, None]), rated([20], B_scores=[2, 3]))
    assert row["score_mask"].tolist() == [[[True, False], [False, False]], [[False, False], [True, True]]]
    assert row["scores"].tolist() == [[[0, 0], [0, 0]], [[0, 0], [2, 3]]]
    assert row["reward_positions"].tolist() == [[[3], [5]], [[4], [7]]]


def test_videoalign_takes_the_video_processors_output_under_upstreams_names():
    frames = torch.randint(255, (4, 3, 56, 84), dtype=torch.uint8)
    video = transformers.Qwen2VLVideoProcessor(do_resize=False)(videos=[frames], return_tensors="pt")
    side = {"input_ids": torch.tensor([[20, *[151656] * 12, 21]]), "image_grid_thw": video["video_grid_thw"]}
    side["pixel_values"] = video["pixel_values_videos"]
    example = {f"{key}_{name}": value for key, value in side.items() for name in "AB"} | {"chosen_label": [1, 0, -1]}
    collator = collators.get("videoalign", length=16)
    upstream = collator.to_upstream(collator.collate_fn(1)([example]))
    torch.testing.assert_close(
        {key: upstream[key] for key in example if key != "chosen_label"},
        {key: example[key] for key in example if key != "chosen_label"},
    )


@pytest.mark.parametrize(("length", "rewards", "kept"), [(4, 2, [3, 4]), (3, 2, None), (5, 0, None)])
def test_videoalign_never_cuts_a_reward_token(length, rewards, kept):
    collator = tiny("videoalign", length=length, reward_token_ids=[REWARD, REWARD + 1][:rewards])
    short = collator.truncate(collator.convert(rated([REWARD, REWARD + 1, 20, 21])))
    assert (short and [len(short["input_ids_A"]), len(short["input_ids_B"])]) == kept


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (rated([REWARD]), f"reward token {REWARD + 1} 0 times"),
        (rated([REWARD, REWARD + 1], chosen_label=[1, 2]), r"expected 1 \(A is better\)"),
        (rated([REWARD, REWARD + 1], A_scores=[1.0]), "for 2 aspects"),
    ],
)
def test_videoalign_refuses_wrong_ratings(example, message):
    with pytest.raises(DataError, match=message):
        tiny("videoalign").convert(example)


def test_a_pairs_masks_say_where_its_answers_begin_even_if_those_begin_alike():
    pair = {"chosen_input_ids": [1, 2, 3], "rejected_input_ids": [1, 2, 4]}
    pair |= {"chosen_completion_mask": [0, 1, 1], "rejected_completion_mask": [0, 1, 1]}
    batch = collators.get("preference", length=6).batch_fn(1)([pair])
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 2, 4]]
