import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.modeling_whisper import shift_tokens_right
from xla_process import in_xla_process

from oneshape import Pipeline, collators
from oneshape.core.errors import ConfigError, DataError
from oneshape.demo.samples import SAMPLES
from oneshape.sharding.xla import packed_loss, whisper_inputs

X, SOT, EOT, EN, TASK, PREVIOUS = -100, 1, 2, 3, 4, 5
SMALL = {"num_mel_bins": 2, "max_source_positions": 2, "decoder_start_token_id": SOT}


def whisper(**options):
    return collators.get("whisper", **SMALL | {"length": 5, "pad_id": EOT} | options)


def clip(labels=(SOT, 7, EOT), frames=4, **fields):
    return {"input_features": np.ones((2, frames), np.float32), "labels": list(labels)} | fields


def row(example, **options):
    return {key: array[0].tolist() for key, array in whisper(**options).batch_fn(1)([example]).items()}


def loss(model, batch):
    return packed_loss(model(**whisper_inputs(batch, model)).logits, batch)


def tiny(attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "d_model": 8, "num_mel_bins": 8, "max_source_positions": 20}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    ids = {"decoder_start_token_id": SOT, "pad_token_id": EOT, "bos_token_id": EOT, "eos_token_id": EOT}
    return WhisperForConditionalGeneration(WhisperConfig(**sizes, **ids, attn_implementation=attention))


def one_by_one(model, examples):
    total = count = 0
    for example in examples:
        labels = torch.tensor([example["labels"][1:]])
        features = torch.from_numpy(np.asarray(example["input_features"]))[None]
        total, count = total + model(features, labels=labels).loss * labels.numel(), count + labels.numel()
    return total / count


@pytest.mark.parametrize("start", [[], [SOT], [SOT, SOT]])
def test_the_start_token_appears_once(start):
    found = row(clip([*start, EN, TASK, 7, EOT]))
    assert found["decoder_input_ids"] == [SOT, EN, TASK, 7, EOT]
    assert found["labels"] == [EN, TASK, 7, EOT, X]
    assert found["decoder_attention_mask"] == [1, 1, 1, 1, 0]


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(2, 9), min_size=1, max_size=5)), min_size=1, max_size=3))
def test_decoder_inputs_are_the_models_own_shift_whatever_the_other_rows_hold(transcripts):
    batch = whisper().collate_fn(len(transcripts))([clip([SOT] * start + ids) for start, ids in transcripts])
    real = batch["decoder_attention_mask"]
    assert [labels[mask].tolist() for labels, mask in zip(batch["labels"], real, strict=True)] == [
        ids for _, ids in transcripts
    ]
    assert batch["decoder_input_ids"][real].tolist() == shift_tokens_right(batch["labels"], EOT, SOT)[real].tolist()


def test_a_prompt_is_read_but_not_learnt():
    example = clip([PREVIOUS, 8, SOT, 7, EOT, X, X])
    found = row(example)
    assert (found["decoder_input_ids"][:4], found["labels"]) == ([PREVIOUS, 8, SOT, 7], [X, X, 7, EOT, X])
    converted = whisper().convert(example)
    assert whisper().loss_tokens(converted) == 2
    assert whisper(length=1).truncate(converted) is whisper(length=2).truncate(converted) is None


def test_a_masked_label_reaches_the_decoder_as_padding():
    found = row(clip([SOT, X, 7, EOT]), pad_id=9)
    assert (found["decoder_input_ids"], found["labels"]) == ([SOT, 9, 7, 9, 9], [X, 7, EOT, X, X])


def test_448_final_labels_pass_and_449_do_not():
    examples = [clip([SOT, *[7] * count]) for count in (448, 449)]
    assert (whisper(length=448).batch_fn(1)(examples[:1])["labels"] == 7).all()
    with pytest.raises(DataError, match="example 1: found 449 tokens, but a row holds 448"):
        Pipeline.from_source(examples, whisper(length=448), batch_size=1)
    with pytest.raises(ConfigError, match="448 positions"):
        whisper(length=449)


@pytest.mark.parametrize("long", [{"duration": 31}, {"num_samples": torch.tensor(496_000)}, {"frames": 3100}])
def test_a_clip_over_30_seconds_is_never_trimmed(long):
    collator = whisper(max_source_positions=1500)
    examples = [clip(frames=3000, duration=30.0, file="short.wav"), clip(**{"frames": 3000} | long)]
    with pytest.raises(DataError, match="example 1: found 496000 samples, but a row holds 480000"):
        Pipeline.from_source(examples, collator, batch_size=2)
    for overflow in ("drop", "truncate"):
        pipe = Pipeline.from_source(examples, collator, batch_size=2, overflow=overflow)
        assert [example["file"] for examples in pipe.examples(0) for example in examples] == ["short.wav"]
        assert pipe.report().sources[0].dropped == 1


def test_a_cut_transcript_does_not_teach_the_model_to_stop():
    (batch,) = Pipeline.from_source([clip([SOT, 6, 7, 8, EOT])], whisper(length=2), batch_size=1, overflow="truncate")
    assert batch["labels"].tolist() == [[6, 7]]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (clip(frames=3), "pad the waveform"),
        (clip(input_features=np.ones((3, 4))), "num_mel_bins"),
        (clip(input_features=np.full((2, 4), np.nan)), r"input_features\[0, 0\] is NaN"),
        (clip([SOT]), "no token after the start token"),
        (clip([]), "no token after the start token"),
        (clip([SOT, 7, SOT, 8]), r"at \[0, 2\], expected it once"),
        (clip(duration=float("nan")), "'duration' is nan"),
    ],
)
def test_malformed_examples_are_explained(example, message):
    with pytest.raises(DataError, match=message):
        row(example)


def test_english_only_labels_are_not_given_the_multilingual_start_token():
    with pytest.raises(DataError, match="set decoder_start_token_id to 50257"):
        collators.get("whisper", num_mel_bins=2, max_source_positions=2).convert(clip([50257, 50362, 7, 50256]))


@torch.no_grad()
def test_real_model_has_the_loss_of_its_clips_one_by_one():
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny", language="en", task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    examples = []
    for seconds, text in ((1, "Hello."), (2, "A low and steady tone.")):
        features = processor.feature_extractor(np.sin(np.arange(16000 * seconds) / 9 / seconds), sampling_rate=16000)
        examples.append(
            {"input_features": features["input_features"][0], "labels": processor.tokenizer(text).input_ids}
        )
    batch = collators.get("whisper", length=16, pad_id=processor.tokenizer.pad_token_id).collate_fn(2)(examples)
    assert (batch["decoder_input_ids"] == model.config.decoder_start_token_id).sum(1).tolist() == [1, 1]
    torch.testing.assert_close(loss(model, batch), one_by_one(model, examples), atol=1e-4, rtol=0)


@torch.no_grad()
def test_eager_attention_gets_a_mask_that_it_can_add():
    sample, model = SAMPLES["whisper"], tiny("eager").eval()
    examples = [sample.example(np.random.default_rng(seed)) for seed in range(2)]
    batch = collators.get("whisper", **sample.options).collate_fn(3)(examples)
    torch.testing.assert_close(loss(model, batch), one_by_one(model, examples), atol=1e-6, rtol=0)


@in_xla_process()
def test_training_compiles_once_on_torch_xla():
    import torch_xla
    from torch_xla.debug import metrics

    device, sample, rng = torch_xla.device(), SAMPLES["whisper"], np.random.default_rng(0)
    collate = collators.get("whisper", **sample.options).collate_fn(2)
    model = tiny().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch_xla.sync()
    metrics.clear_all()
    losses = []
    for rows in (2, 1, 0):
        batch = collate([sample.example(rng) for _ in range(rows)])
        losses.append(loss(model, {key: tensor.to(device) for key, tensor in batch.items()}))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    assert metrics.counter_value("UncachedCompile") == 1
    assert [value.item() > 0 for value in losses[:2]] == [True, True] and losses[2].item() == 0
