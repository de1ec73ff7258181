"""Tiny stock models with random weights, batches for each, and the stock forward pass on each example alone."""

import numpy as np
import torch
import transformers
from torch.nn import functional
from vision_rows import draw, tiny

from oneshape import Pipeline, collators
from oneshape.demo.samples import END, IMAGE, START, VIDEO

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4, "linear_value_head_dim": 4}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
MROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "patch_size": 2, "vision_use_head": False}
PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 16, "intermediate_size": 16}
QWEN3 = PATCHES | {"out_hidden_size": 32, "num_position_embeddings": 16}


def _qwen(vision, **text):
    ids = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    return _seeing(DECODER | {"rope_parameters": MROPE} | text, vision, **ids)


def _seeing(text, vision, **options):
    return {"text_config": text, "vision_config": vision, "image_token_id": IMAGE} | options


_LLAMA = DECODER | {"model_type": "llama"}
_SMOL = _seeing(_LLAMA, TOWER | {"patch_size": 1}, scale_factor=2, pad_token_id=0)
_CLIP = TOWER | {"model_type": "clip_vision_model", "patch_size": 2}
_GEMMA4 = (
    DECODER | WINDOWS | {"global_head_dim": 16, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4}
)
_POOLED = {key: value for key, value in TOWER.items() if key != "image_size"} | {
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_POOLED |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8}
_WHISPER = {"vocab_size": 64, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 10, "decoder_start_token_id": 1}
_WHISPER |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 2}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 8}
_T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
_T5 |= {"decoder_start_token_id": 0}

# The family of each model's batches, and its configuration. A name is a model type, but for what follows a dot.
MODELS = {
    "llama": ("causal_lm", DECODER),
    "mixtral": ("causal_lm", DECODER | EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": ("causal_lm", DECODER | WINDOWS | EXPERTS | {"num_local_experts": 4}),
    "bert": ("causal_lm", TEXT | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}),
    "albert": ("causal_lm", TEXT | {"embedding_size": 8}),
    "distilbert": ("causal_lm", TEXT | {"hidden_dim": 8}),
    "electra": ("causal_lm", TEXT),
    "modernbert": ("causal_lm", TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "roberta": ("causal_lm", TEXT | {"pad_token_id": 20}),
    "xlm-roberta": ("causal_lm", TEXT),
    "camembert": ("causal_lm", TEXT),
    "whisper": ("whisper", _WHISPER),
    "t5": ("seq2seq", _T5),
    "mt5": ("seq2seq", _T5),
    "qwen2_vl": ("qwen2vl", _qwen(PATCHES | {"embed_dim": 16, "hidden_size": 32})),
    "qwen2_5_vl": (
        "qwen2_5vl",
        _qwen(
            PATCHES | {"out_hidden_size": 32, "tokens_per_second": 2, "window_size": 8, "fullatt_block_indexes": [1]}
        ),
    ),
    "qwen3_vl": ("qwen3vl", _qwen(QWEN3 | {"deepstack_visual_indexes": [0, 1]})),
    "qwen3_vl_moe": ("qwen3vl", _qwen(QWEN3 | {"deepstack_visual_indexes": [0]}, num_experts=4, **EXPERTS)),
    "qwen3_5": ("qwen3vl", _qwen(QWEN3, **HYBRID)),
    "qwen3_5_moe": ("qwen3vl", _qwen(QWEN3, num_experts=4, shared_expert_intermediate_size=8, **HYBRID, **EXPERTS)),
    "llava": ("supervised", _seeing(_LLAMA, _CLIP, vision_feature_layer=-1)),
    "internvl": ("internvl", _seeing(DECODER | {"model_type": "qwen2"}, TOWER | {"patch_size": 1})),
    "smolvlm": ("supervised", _SMOL),
    "idefics3": ("supervised", _SMOL),
    "gemma3": ("gemma3", _seeing(DECODER | WINDOWS, SIGLIP, mm_tokens_per_image=4)),
    "gemma4": ("gemma4", _seeing(_GEMMA4 | {"use_bidirectional_attention": "vision"}, _POOLED, video_token_id=VIDEO)),
    "gemma4.causal": ("gemma4", _seeing(_GEMMA4, _POOLED | {"standardize": True}, video_token_id=VIDEO)),
    "paligemma": ("paligemma", _seeing(DECODER | {"model_type": "gemma"}, SIGLIP, projection_dim=32)),
    "paligemma.2": (
        "supervised",
        _seeing(
            DECODER | WINDOWS | {"model_type": "gemma2", "attn_logit_softcapping": None}, SIGLIP, projection_dim=32
        ),
    ),
}
ENCODERS = ["bert", "albert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta", "camembert"]
HYBRIDS = ["qwen3_5", "qwen3_5_moe"]


def build(name, attention=None, head=None, **options):
    """A model of MODELS, or a text model of any other type, with weights that make a wrong mask or position show."""
    family, settings = MODELS.get(name, ("causal_lm", DECODER))
    copied = {key: dict(value) if isinstance(value, dict) else value for key, value in (settings | options).items()}
    config = transformers.AutoConfig.for_model(name.split(".")[0], **copied)
    heads = {"causal_lm": "MaskedLM" if name in ENCODERS else "CausalLM", "whisper": "SpeechSeq2Seq"}
    heads["seq2seq"] = "Seq2SeqLM"
    auto = getattr(transformers, f"AutoModelFor{head or heads.get(family, 'ImageTextToText')}")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data = 0.3 * torch.randn(parameter.shape)
    return model.eval()


def data(name, count=7):
    """A collator for the model, and examples."""
    family, rng = MODELS.get(name, ["causal_lm"])[0], np.random.default_rng(0)
    if family not in ("causal_lm", "whisper", "seq2seq"):
        return tiny(family), draw(family, count, seed=1)
    texts = [rng.integers(16, 32, rng.integers(3, 12)).tolist() for _ in range(count)]
    if family == "causal_lm":
        return collators.get(family, length=32), [{"input_ids": ids, "labels": ids} for ids in texts]
    if family == "seq2seq":
        examples = [{"input_ids": ids, "labels": other[:6]} for ids, other in zip(texts, texts[::-1], strict=True)]
        return collators.get(family, length=32, target_length=20), examples
    collator = collators.get(family, length=12, num_mel_bins=4, max_source_positions=10, decoder_start_token_id=1)
    return collator, [{"input_features": rng.standard_normal((4, 20), np.float32), "labels": ids} for ids in texts]


def pipeline(name, count=7, **options):
    """One batch of all the examples, with rows of filler after them."""
    collator, examples = data(name, count)
    unpacked = name in (*HYBRIDS, "whisper")
    defaults = {"batch_size": count + 1 if unpacked else count - 1, "packing": "none" if name in HYBRIDS else None}
    return Pipeline.from_source(examples, collator, shuffle=False, **defaults | options)


def stock_inputs(model, example):
    """An example as the model's processor would give it, with its labels."""
    kind, inputs = model.config.model_type, {key: torch.tensor(value) for key, value in example.items()}
    inputs |= {key: inputs[key][None] for key in ("input_ids", "labels", "input_features") if key in inputs}
    if "images" in inputs:
        inputs["pixel_values"] = inputs.pop("images")
    if "pixel_values" in inputs and kind in ("smolvlm", "idefics3"):
        inputs["pixel_values"] = inputs["pixel_values"][None]
    if kind.startswith(("qwen", "gemma4")) and hasattr(model.config, "vision_config"):
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE) + 2 * (inputs["input_ids"] == VIDEO)
    if kind in ("gemma3", "paligemma"):
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE if kind == "gemma3" else inputs["labels"] >= 0).long()
    return inputs


def loss_alone(model, examples):
    """transformers' own loss on each example, as a mean over all loss tokens. It has no load-balancing loss."""
    total = count = 0
    for example in examples:
        inputs = stock_inputs(model, example)
        if model.config.model_type in ENCODERS:
            # An encoder's loss does not shift. Any targets serve for a comparison, so it gets those of packed_loss.
            inputs["labels"] = functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
        shifts = model.config.model_type not in (*ENCODERS, "whisper", "t5", "mt5")
        tokens = (inputs["labels"][:, int(shifts) :] >= 0).sum()
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False
        total, count = total + model(**inputs).loss * tokens, count + tokens
    return total / count


def assert_same_training(model, loss, expected):
    """Gives the gradients, by name."""
    torch.testing.assert_close(loss, expected)
    gradients = []
    for value in (loss, expected):
        model.zero_grad()
        value.backward()
        trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
        gradients.append({name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trained})
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=1e-3)
    return gradients[0]
