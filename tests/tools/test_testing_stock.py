"""Glue that is silently wrong passes a comparison with itself, and fails against the stock forward pass."""

import pytest
import torch
from stock_models import HYBRID, build, data, pipeline

from oneshape import ConfigError, Pipeline
from oneshape.collators.base import to_tensors
from oneshape.sharding.models.qwen_vl import run_tower
from oneshape.sharding.xla import attention_mask, merge_media, packed_forward
from oneshape.testing import assert_packing_is_invisible

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}


def causal(model, batch, embeddings=None, mask=None):
    """The same causal mask for every model, and no media."""
    positions = batch["position_ids"].long()
    return model(
        **{"input_ids": batch["input_ids"]} if embeddings is None else {"inputs_embeds": embeddings},
        position_ids=positions.transpose(0, 1) if positions.ndim == 3 else positions,
        attention_mask=mask or attention_mask(batch["segment_ids"]),
        use_cache=False,
    )


def windows(model, batch):
    sliding = attention_mask(batch["segment_ids"], window=model.config.text_config.sliding_window)
    return {"full_attention": attention_mask(batch["segment_ids"]), "sliding_attention": sliding}


def causal_images(model, batch):
    features = model.get_image_features(batch["pixel_values"].flatten(0, 1)).pooler_output
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    merged = merge_media(embeddings, features.unflatten(0, (len(embeddings), -1)), batch["image_index"])
    return causal(model, batch, merged, windows(model, batch) if model.config.model_type == "gemma3" else None)


def without_empty_slots(model, batch):
    """The model's own method drops the slots of zeros, so a row's features begin too early."""
    features = torch.cat(model.get_image_features(batch["images"]).pooler_output)
    embeddings, slots = model.get_input_embeddings()(batch["input_ids"]), batch["image_mask"]
    padded = torch.nn.functional.pad(features, (0, 0, 0, 4 * slots.numel() - len(features)))
    return causal(model, batch, merge_media(embeddings, padded.unflatten(0, (len(slots), -1)), batch["image_index"]))


def without_deepstack(model, batch):
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    for key, prefix, index in (("pixel_values", "", "image_index"), ("pixel_values_videos", "video_", "video_index")):
        layout = batch[f"{prefix}patch_segment_ids"], batch[f"{prefix}patch_positions"]
        embeddings = merge_media(embeddings, run_tower(model.model.visual, batch[key], *layout)[0], batch[index])
    return causal(model, batch, embeddings)


def hybrid(model, batch):
    return causal(model, batch, mask={"full_attention": attention_mask(batch["segment_ids"]), "linear_attention": None})


@pytest.mark.parametrize(
    ("name", "glue"),
    [
        ("llava", causal),
        ("bert", causal),
        ("gemma3", causal_images),
        ("paligemma", causal_images),
        ("qwen3_vl", without_deepstack),
    ],
)
def test_glue_that_keeps_examples_apart_but_changes_them_fails(name, glue):
    model, pipe = build(name), pipeline(name)
    assert_packing_is_invisible(lambda batch: glue(model, to_tensors(batch)).logits, pipe)
    with pytest.raises(AssertionError, match="the model's own mask"):
        assert_packing_is_invisible(model, pipe, forward=glue)


@pytest.mark.parametrize(
    ("name", "options", "glue"),
    [
        ("smolvlm", {}, without_empty_slots),
        ("phi3", {"original_max_position_embeddings": 8, "rope_parameters": LONGROPE}, causal),
        (
            "llama4_text",
            {"floor_scale": 12, "no_rope_layers": [0, 0], "moe_layers": [], "intermediate_size_mlp": 8},
            causal,
        ),
        ("qwen3_5_text", HYBRID, hybrid),
    ],
)
def test_glue_that_lets_examples_change_each_other_fails(name, options, glue):
    model = build(name, **options)
    assert_packing_is_invisible(model, pipeline(name, count=1, batch_size=1), forward=glue)
    with pytest.raises(AssertionError, match="packed and alone, the outputs differ"):
        assert_packing_is_invisible(model, pipeline(name), forward=glue)


def test_dropout_is_switched_off_for_the_check_alone_and_a_wrapper_is_seen_through():
    import peft

    model = peft.get_peft_model(build("gpt2"), peft.LoraConfig(fan_in_fan_out=True, init_lora_weights=False)).train()
    model.lm_head.eval()
    assert_packing_is_invisible(
        model, pipeline("gpt2"), forward=lambda model, batch: packed_forward(model, batch).logits
    )
    assert_packing_is_invisible(model, pipeline("gpt2"))
    assert model.training and not model.lm_head.training


def test_a_step_without_media_is_refused():
    collator, examples = data("llava")
    pipe = Pipeline.from_source([one for one in examples if "images" not in one], collator, batch_size=2)
    with pytest.raises(ConfigError, match="holds no media"):
        assert_packing_is_invisible(build("llava"), pipe)
