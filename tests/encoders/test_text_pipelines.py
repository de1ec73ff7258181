"""From files to batches."""

import pathlib

import numpy as np
import pytest
from encoders_support import BYTES, assistant, pipeline_of, runs, user

import oneshape
from oneshape import ConfigError, DataError

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


def chat(question, answer):
    return {"messages": [user(question), assistant(answer)]}


def answers(pipe):
    rows = [row for batch in pipe for row in batch["labels"]]
    return sorted(pipe.tokenizer.decode(run) for row in rows for run in runs(row, row != -100))


def test_the_end_of_turn_is_trained_although_it_is_the_pad_token(tmp_path, smollm):
    pipe = pipeline_of(tmp_path, [chat("a", "b")], tokenizer={"name": smollm})
    assert pipe.collator.pad_id == smollm.eos_token_id == pipe[0]["input_ids"][0, -1]
    assert answers(pipe) == ["b<|im_end|>"]


def test_plain_text_splits_and_loses_nothing(tmp_path):
    pipe = pipeline_of(tmp_path, [{"text": "abcdefghi"}], collator={"length": 4})
    pieces = [BYTES.decode(batch["input_ids"][batch["segment_ids"] > 0]) for batch in pipe]
    assert sorted(pieces) == ["abcd", "efgh", "i<eos>"]


def test_wrap_mode_encloses_each_row(tmp_path):
    pipe = pipeline_of(
        tmp_path, [{"text": "Abc"}, {"text": "de"}], tokenizer="text8", collator={"length": 5, "wrap": True}
    )
    rows = [pipe.tokenizer.decode(batch["input_ids"][0]) for batch in pipe]
    assert rows == ["[BOS]abc[EOS]", "[BOS][EOS]de[EOS]", "[BOS][EOS][EOS][PAD][PAD]"]


LONG = [chat("q", "fits"), chat("q", "cut" * 30), chat("q" * 90, "lost")]


def test_a_chat_that_is_too_long_is_an_error_with_the_count_and_the_ways_out(tmp_path):
    with pytest.raises(DataError, match=r"2 of 3 examples do not fit.*truncate or drop"):
        pipeline_of(tmp_path, LONG)
    with pytest.raises(ConfigError, match="would part answers from their prompts"):
        pipeline_of(tmp_path, LONG, overflow="split")


def test_truncation_that_leaves_nothing_to_learn_is_a_drop(tmp_path):
    pipe = pipeline_of(tmp_path, LONG, overflow="truncate")
    assert answers(pipe) == [("cut" * 30)[:44], "fits<eos>"]
    (source,) = pipe.report().sources
    assert (source.truncated, source.dropped) == (1, 1)
    with pytest.raises(DataError):
        pipeline_of(tmp_path, LONG[2:], overflow="truncate")


def test_a_bad_chat_names_its_line_or_is_skipped(tmp_path):
    records = [chat("q", "a"), {"messages": [user("q")]}]
    with pytest.raises(DataError, match=r"data\.jsonl\D+2: found no answer"):
        pipeline_of(tmp_path, records)
    assert answers(pipeline_of(tmp_path, records, on_error="skip")) == ["a<eos>"]


def test_another_template_is_never_served_from_the_old_store(tmp_path):
    assert answers(pipeline_of(tmp_path, [chat("q", "a")])) == ["a<eos>"]
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    pipe = pipeline_of(tmp_path, [chat("q", "a")], tokenizer={"name": "bytes", "chat_template": template})
    assert answers(pipe) == ["a<end>"]


def test_pairs_are_packed_with_their_numbers(tmp_path):
    records = [
        {"prompt": "pp", "chosen": "", "rejected": "b", "Ref Logps": -1.5},
        {"prompt": "q", "chosen": "", "rejected": "", "ref_logps": "0"},
    ]
    collator = {"name": "preference", "length": 12, "max_pairs": 3, "pair_fields": ["ref_logps"]}
    (batch,) = pipeline_of(tmp_path, records, collator=collator)
    segments, trained = batch["segment_ids"][0], batch["labels"][0] != -100
    assert (segments > 0).sum() == 11
    assert np.bincount(segments[trained])[1:].tolist() == [1, 2, 1, 1]
    assert batch["pair_mask"].tolist() == [[True, True, False]]
    assert batch["ref_logps"].tolist() == [[-1.5, 0, 0]]
    with pytest.raises(DataError, match="ref_logps: found null"):
        pipeline_of(tmp_path, [records[1] | {"ref_logps": None}], collator=collator)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat("q", "a"), "<bos>user:\nq\nassistant:\n"),
        ({"instruction": "q"}, "<bos>user:\nq\nassistant:\n"),
        ({"prompt": "Once", "completion": " more"}, "Once"),
        ({"text": "Once"}, "Once"),
    ],
)
def test_generation_prompts_end_in_the_last_column(tmp_path, record, expected):
    (batch,) = pipeline_of(tmp_path, [record], {"generation_prompt": True}, collator={"name": "llama", "length": 24})
    assert BYTES.decode(batch["input_ids"][0]).replace("<pad>", " ").lstrip() == expected
    assert batch["attention_mask"][0, -1] and (batch["labels"] == -100).all()


@pytest.mark.parametrize(
    ("record", "prompt", "target"),
    [
        ({"prompt": "ab", "completion": "cd"}, "ab<eos>", "cd<eos>"),
        ({"input_ids": [97, 98], "labels": [99, 100, 257]}, "ab", "cd<eos>"),
        (chat("q", "cd"), "<bos>user:\nq\nassistant:\n", "cd<eos>"),
    ],
)
def test_seq2seq_has_a_target_of_its_own(tmp_path, record, prompt, target):
    (batch,) = pipeline_of(tmp_path, [record], collator={"name": "llama", "length": 24, "target_length": 3})
    assert BYTES.decode(batch["input_ids"][batch["attention_mask"]]) == prompt
    assert BYTES.decode(batch["labels"][0]) == target


@pytest.mark.parametrize("name", ["preference", "llama"])
def test_the_shipped_configurations_run(tmp_path, smollm, name):
    pipe = oneshape.Pipeline.from_config(CONFIGS / f"{name}.yaml", cache=str(tmp_path), tokenizer={"name": smollm})
    texts = [smollm.decode(row) for batch in pipe for row in batch["input_ids"][batch["row_mask"]]]
    assert texts and all("<|im_start|>assistant\n" in text for text in texts)
    assert all(text.endswith("assistant\n") for text in texts) == (name == "llama")


def test_packed_chats_have_the_loss_of_the_same_chats_one_by_one(tmp_path, smollm):
    import torch
    from transformers import AutoModelForCausalLM

    pipe = oneshape.Pipeline.from_config(CONFIGS / "chat.yaml", cache=str(tmp_path))
    assert any(text.startswith("<tool_call>") for text in answers(pipe))
    chats = [chat("Name a colour.", "Blue."), chat("What is 2 + 2?", "It is 4.")]
    (batch,) = pipeline_of(tmp_path, chats, tokenizer={"name": smollm}, collator={"length": 96})
    model = AutoModelForCausalLM.from_pretrained(smollm.name_or_path, dtype=torch.float32)
    packed = {key: torch.from_numpy(batch[key]).long() for key in ("input_ids", "labels", "position_ids")}
    total, count = 0.0, 0
    with torch.no_grad():
        for record in chats:
            whole = smollm.apply_chat_template(record["messages"], return_tensors="pt")["input_ids"][:, :-1]
            labels = whole.clone()
            prompt = smollm.apply_chat_template(record["messages"][:1], add_generation_prompt=True)["input_ids"]
            labels[:, : len(prompt)] = -100
            tokens = int((labels != -100).sum())
            total, count = total + tokens * model(whole, labels=labels).loss.item(), count + tokens
        assert model(**packed, use_cache=False).loss.item() == pytest.approx(total / count, rel=1e-4)
    assert pipe.tokenizer.name_or_path == smollm.name_or_path and (batch["labels"] != -100).sum() == count
