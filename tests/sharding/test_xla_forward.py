"""packed_forward against the stock forward pass on each example alone."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stock_models import (
    ENCODERS,
    HYBRIDS,
    MODELS,
    assert_same_training,
    build,
    data,
    loss_alone,
    pipeline,
    stock_inputs,
)
from vision_rows import draw, packed, tiny
from xla_process import in_xla_process

from oneshape import Pipeline, collators
from oneshape.collators.base import to_tensors
from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding.models import registry
from oneshape.sharding.models.static import dense_experts
from oneshape.sharding.xla import (
    image_block_mask,
    merge_media,
    model_inputs,
    packed_forward,
    packed_loss,
    prefix_mask,
    register_model,
)
from oneshape.testing import assert_packing_is_invisible

TOWERS = ("visual", "vision")


def batch_of(name, **options):
    (batch,) = pipeline(name, **options)
    return to_tensors(batch)


def loss_of(model, batch):
    return packed_loss(packed_forward(model, batch).logits, batch)


def test_every_registered_model_is_tested():
    assert set(registry.MODELS) <= set(MODELS)


@pytest.mark.parametrize(
    ("name", "attention"),
    [(name, None) for name in MODELS] + [(name, "eager") for name in ("bert", "qwen3_vl", "gemma3", "paligemma.2")],
)
def test_the_loss_and_gradients_are_those_of_each_example_alone(name, attention):
    model, batch, (_, examples) = build(name, attention), batch_of(name), data(name)
    assert not batch["row_mask"].all()
    assert name in (*HYBRIDS, "whisper") or batch["segment_ids"].max() > 1
    assert all((batch[key] >= 0).any() for key in ("image_index", "video_index") if key in batch)
    gradients = assert_same_training(model, loss_of(model, batch), loss_alone(model, examples))
    if "image_index" in batch:
        assert any(values.any() for key, values in gradients.items() if any(tower in key for tower in TOWERS))
    # A recurrent layer rounds otherwise when its row is padded.
    assert_packing_is_invisible(model, pipeline(name), atol=1e-3 if name in HYBRIDS else 1e-4)


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [(name, False) for name in MODELS if name not in (*ENCODERS[1:], *HYBRIDS, "idefics3", "mt5")]
    + [("smolvlm", True)],
)
def test_lora_with_checkpointing_trains_as_stock_and_every_layer_runs_its_hooks(name, reentrant):
    import peft
    from transformers.modeling_layers import GradientCheckpointingLayer

    stock, calls = build(name), []
    stock.activation_checkpointing_enable({"use_reentrant": reentrant})
    attention = r".*\.(q_proj|v_proj|qkv|query|value|q|v)"
    attention = r".*\.(language_model\..*\.q_proj|q_proj\.linear)" if name.startswith("gemma4") else attention
    task = None if name in ("bert", "whisper", "t5") else "CAUSAL_LM"
    config = peft.LoraConfig(r=2, target_modules=attention, init_lora_weights=False, task_type=task)
    model = peft.get_peft_model(stock, config).train()
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    batch, (_, examples) = batch_of(name, count=4), data(name, 4)
    gradients = assert_same_training(model, loss_of(model, batch), loss_alone(model, examples))
    assert all(values.any() for values in gradients.values())

    parts = [next(layer.children()) for layer in layers]
    parts = [part[0] if isinstance(part, torch.nn.ModuleList) else part for part in parts]
    for module in layers + parts:
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    loss = loss_of(model, batch)
    assert set(calls) == {*layers, *parts}
    calls.clear()
    loss.backward()
    assert set(calls) >= set(parts), "checkpointing runs each layer again"


def test_the_model_is_left_as_it_was_and_can_be_copied():
    model, batch, (_, examples) = build("qwen3_vl"), batch_of("qwen3_vl"), data("qwen3_vl")
    before, keys = loss_alone(model, examples), list(model.state_dict())
    with pytest.raises(DataError):
        packed_forward(model, batch | {"image_index": batch["image_index"].roll(1, -1)})
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert loss_alone(model, examples) == before and list(model.state_dict()) == keys
    for parameter in model.parameters():
        parameter.data.zero_()
    for other in copies:
        torch.testing.assert_close([loss_of(other, batch), loss_alone(other, examples)], [before] * 2)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "qwen3_vl_moe"])
def test_the_static_experts_train_as_the_stock_ones(name, monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    model, batch, (_, examples) = build(name), batch_of(name), data(name)
    expected = loss_alone(model, examples)
    monkeypatch.setitem(ExpertsInterface._global_mapping, "auto", dense_experts)
    assert_same_training(model, loss_of(model, batch), expected)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_the_load_balancing_loss_is_that_of_the_examples_padded(name):
    model, batch, (collator, examples) = build(name), batch_of(name), data(name)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one["input_ids"]) for one in examples], batch_first=True)
    assert_same_training(model, packed_forward(model, batch).aux_loss, model(ids, attention_mask=ids > 0).aux_loss)
    model.zero_grad()
    filler = packed_forward(model, collator.collate_fn(2)([])).aux_loss
    filler.backward()
    assert filler == 0 and not any(each.grad.any() for each in model.parameters() if each.grad is not None)
    with pytest.raises(ConfigError, match=r"load-balancing loss.*packed_forward"):
        model_inputs(batch, model)
    assert packed_forward(model, batch, output_router_logits=False).aux_loss is None


def test_spec_augment_draws_the_stock_masks():
    model = build("whisper", apply_spec_augment=True, mask_time_prob=0.3, mask_time_length=2).train()
    batch, outputs = batch_of("whisper"), []
    plain = {"input_features": batch["input_features"].clone(), "decoder_input_ids": batch["decoder_input_ids"]}
    for run in (
        lambda: packed_forward(model, batch),
        lambda: model(**plain),
        lambda: packed_forward(model.eval(), batch),
    ):
        np.random.seed(0)
        outputs.append(run().logits[batch["decoder_attention_mask"]])
    torch.testing.assert_close(outputs[0], outputs[1])
    assert not torch.allclose(outputs[0], outputs[2]) and batch["input_features"][batch["row_mask"]].all()


@pytest.mark.parametrize("name", ["paligemma", "bert"])
def test_token_types_reach_the_models_that_take_them_and_other_arrays_pass(name):
    model, (collator, examples) = build(name), data(name, 2)
    batch = to_tensors(packed(collator, examples, filler=0))
    late = (batch["position_ids"] >= 2).int()
    extra = {"token_type_ids": late, "word_index": late, "source_ids": late, "score": torch.ones(len(late), 4)}
    inputs = stock_inputs(model, examples[0])
    count = inputs["input_ids"].shape[1]
    expected = model(**inputs | {"token_type_ids": late[:1, :count].long()}).logits[0]
    torch.testing.assert_close(packed_forward(model, batch | extra).logits[0, :count], expected)
    assert not torch.allclose(packed_forward(model, batch).logits[0, :count], expected)


@pytest.mark.parametrize(
    ("family", "options"), [("qwen2vl_dpo", {}), ("videoalign", {}), ("qwen2vl", {"text_positions": True})]
)
def test_pairs_keep_their_axis_of_sides_and_a_fourth_row_of_positions_is_taken(family, options):
    model, pipe = build("qwen2_vl"), Pipeline.from_source(draw(family, 4), tiny(family, **options), batch_size=3)
    assert_packing_is_invisible(model, pipe)
    output = packed_forward(model, to_tensors(pipe[0]), output_hidden_states=True)
    assert output.logits.shape[:-1] == output.hidden_states[-1].shape[:-1] == pipe[0]["input_ids"].shape


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm", "gemma3", "whisper"])
def test_a_model_in_bfloat16_takes_float32_media(name):
    model, batch = build(name), batch_of(name)
    expected = loss_of(model, batch)
    torch.testing.assert_close(loss_of(model.bfloat16(), batch), expected, rtol=0.03, atol=0)


UNPACKED_ONLY = {
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "has conv layers"),
    "mamba": ({"state_size": 4}, "layers, which a mask does not stop"),
    "bloom": ({}, "takes no position_ids"),
    "moshi": ({"ffn_dim": 16}, "numbers the tokens"),
    "llama4_text": (
        {"floor_scale": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 8},
        "scales",
    ),
    "llama.both_ways": ({"is_causal": False}, "attends in both directions"),
}


@pytest.mark.parametrize("name", UNPACKED_ONLY)
def test_a_model_that_masks_cannot_serve_runs_on_unpacked_rows_alone(name):
    options, reason = UNPACKED_ONLY[name]
    model, (_, examples) = build(name, **options), data(name, 3)
    for call in (packed_forward, lambda model, batch: model_inputs(batch, model)):
        with pytest.raises(ConfigError, match=f"{type(model).__name__} .*{reason}.*several examples.*packing: none"):
            call(model, batch_of(name))
    batch = batch_of(name, count=3, packing="none", batch_size=4)
    assert_same_training(model, loss_of(model, batch), loss_alone(model, examples))
    with pytest.raises(ConfigError, match="padding before it"):
        packed_forward(model, batch | {"segment_ids": batch["segment_ids"].flip(-1)})


def test_what_would_be_wrong_is_refused_by_name():
    text, tiles, patches = batch_of("llama"), batch_of("llava"), batch_of("qwen2_vl")
    llama, llava, qwen = build("llama"), build("llava"), build("qwen2_5_vl")
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    phi = build("phi3", original_max_position_embeddings=8, rope_parameters={"rope_type": "longrope"} | factors)
    dynamic = build("llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    both = to_tensors(packed(tiny("supervised", max_tiles=1), []))
    without_media = to_tensors(packed(tiny("qwen2vl", max_patches=0, max_video_patches=0), []))
    for model, batch, message in [
        (llama, tiles, "LlamaForCausalLM would ignore the batch's images"),
        (
            llama,
            text | {"cloud_index": text["labels"], "cloud_mask": text["row_mask"]},
            "ignore the batch's cloud_index",
        ),
        (llama, text | {"attention_modes": text["labels"]}, "ignore the batch's attention_modes"),
        (llama, without_media, "M-RoPE positions, which LlamaForCausalLM"),
        (llava, patches, "LlavaForConditionalGeneration would ignore the batch's pixel_values_videos"),
        (qwen, patches, "not laid out for Qwen2_5_VL"),
        (qwen, batch_of("internvl"), "not laid out for Qwen2_5_VL"),
        (phi, text, "Phi3ForCausalLM has longrope .* length to 8 or less"),
        (build("fnet", head="MaskedLM"), text, "FNetForMaskedLM lets a token see the padding"),
        (build("llama", head="SequenceClassification"), text, "pools a whole row"),
        (dynamic, text, "has dynamic rotary positions"),
        (build("t5"), text, "T5For.* has an encoder and a decoder"),
        (build("qwen3_5"), batch_of("qwen3_vl"), "Qwen3_5For.* has linear_attention layers"),
    ]:
        for call in (packed_forward, lambda model, batch: model_inputs(batch, model)):
            with pytest.raises((ConfigError, DataError), match=message):
                call(model, batch)
    with pytest.raises(ConfigError, match=r"LlavaFor.* images .*packed_forward"):
        model_inputs(tiles, llava)
    for model, batch, message in [
        (llava, both, "only one of max_tiles and max_images"),
        (build("llava", image_token_id=9), tiles, "of which 0 are the model's token 9"),
        (build("llava", vision_feature_select_strategy="full"), tiles, "makes .*5 features.*image_seq_length"),
        (
            build("qwen2_vl"),
            patches | {"pixel_values": patches["pixel_values"][..., :12]},
            "12 values, but .* takes 24",
        ),
        (torch.nn.DataParallel(llama), text, "DataParallel"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            packed_forward(model, batch)
    with pytest.raises(ConfigError, match="labels, which is for packed_forward"):
        packed_forward(llama, text, labels=text["labels"])
    assert_packing_is_invisible(
        phi, Pipeline.from_source([{"input_ids": [5, 6, 7]}] * 2, collators.get("causal_lm", length=8), batch_size=1)
    )


def test_a_user_registers_a_model(monkeypatch):
    monkeypatch.delitem(registry.MODELS, "llava")
    model = build("llava")
    with pytest.raises(ConfigError, match=r"register_model\('llava', reads=\['images'\]\)"):
        packed_forward(model, batch_of("llava"))

    @register_model("llava", reads=["images"])
    def inputs(model, batch):
        text = model_inputs(
            {key: batch[key] for key in ("input_ids", "position_ids", "segment_ids")}, model.get_decoder()
        )
        features = torch.stack(model.get_image_features(batch["images"].flatten(0, 1)).pooler_output)
        embeddings = model.get_input_embeddings()(text.pop("input_ids"))
        rows = features.unflatten(0, (len(embeddings), -1))
        return text | {"inputs_embeds": merge_media(embeddings, rows, batch["image_index"])}

    assert_packing_is_invisible(model, pipeline("llava"))
    with pytest.raises(ConfigError, match="expected model types"):
        register_model(inputs)


@given(st.lists(st.tuples(st.integers(1, 2), st.booleans()), min_size=1, max_size=8), st.none() | st.integers(1, 3))
def test_the_block_masks_are_their_definitions(tokens, window):
    segments, marked = (list(values) for values in zip(*sorted(tokens, key=lambda token: token[0]), strict=True))
    ids, flags, places = torch.tensor([segments]), torch.tensor([marked]), range(len(tokens))
    images, prefixes = image_block_mask(ids, flags.int() - 1, window=window), prefix_mask(ids, flags, window=window)
    for i, j in ((i, j) for i in places for j in places):
        same, near = segments[i] == segments[j], i - j < (window or 99)
        assert images[0, 0, i, j] == (same and near and (j <= i or all(marked[i : j + 1])))
        assert prefixes[0, 0, i, j] == (same and ((j <= i and near) or (marked[i] and marked[j])))


ON_XLA = [
    "gemma4",
    "llama",
    "mixtral",
    "bert",
    "whisper",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "llava",
    "internvl",
    "smolvlm",
]
ON_XLA += ["gemma3", "paligemma.2"]


@in_xla_process()
def test_a_step_compiles_once_and_reads_nothing_back():
    import torch_xla
    from torch_xla.debug import metrics

    def on_device(batch):
        return {key: tensor.to(torch_xla.device()) for key, tensor in batch.items()}

    for name in ON_XLA:
        augment = {"apply_spec_augment": True, "mask_time_prob": 0.3, "mask_time_length": 2}
        model, (collator, examples) = build(name, **augment if name == "whisper" else {}).train(), data(name, 30)
        if name in ("qwen3_vl", "mixtral"):
            model.activation_checkpointing_enable()
        media = [
            [one for one in examples if key in one][:2] for key in ("images", "pixel_values", "pixel_values_videos")
        ]
        plain = [one for one in examples if len(one) == 2]
        batches = [collator.collate_fn(2)(rows) for rows in [*filter(None, media), plain[:2], plain[2:3], []]]
        np.random.seed(0)
        expected = [loss_of(model, batch).item() for batch in batches]

        model, losses = model.to(torch_xla.device()), []
        model.tie_weights()
        torch_xla.sync()
        metrics.clear_all()
        np.random.seed(0)
        for batch in map(on_device, batches):
            model.zero_grad()
            output = packed_forward(model, batch)
            losses.append(packed_loss(output.logits, batch))
            (losses[-1] + output.get("aux_loss", 0)).backward()
            torch_xla.sync()
        assert metrics.counter_value("UncachedCompile") == 1, name
        assert metrics.metric_data("TransferFromDeviceTime") is None and not metrics.executed_fallback_ops(), name
        assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-4) and expected[-1] == 0, name
        assert not any(each.grad.cpu().any() for each in model.parameters() if each.grad is not None), name

    # Placeholders that the model would not fill cannot raise here, and are not trained on either.
    model.config.image_token_id += 1
    assert loss_of(model, on_device(batches[0])).isnan()


@in_xla_process()
def test_checkpointing_on_xla_recomputes_the_same_dropout_and_keeps_the_routers_gradient():
    import torch_xla

    batch, gradients = {key: tensor.to("xla") for key, tensor in batch_of("mixtral").items()}, []
    for checkpointing in (False, True):
        model = build("mixtral", "eager", attention_dropout=0.5).to("xla").train()
        if checkpointing:
            model.activation_checkpointing_enable()
        torch_xla.sync()
        torch_xla.manual_seed(1)
        output = packed_forward(model, batch)
        (packed_loss(output.logits, batch) + output.aux_loss).backward()
        graph = torch_xla._XLAC._get_xla_tensors_hlo([each.grad for each in model.parameters()])
        assert ("opt-barrier" in graph) == checkpointing
        torch_xla.sync()
        gradients.append([each.grad.cpu() for each in model.parameters()])
    torch.testing.assert_close(*gradients)
