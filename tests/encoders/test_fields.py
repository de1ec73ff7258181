"""Columns reach the batch beside their own tokens, whatever the family, the record's layout and the overflow rule."""

import csv
import datetime
import decimal
import json
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from encoders_support import BYTES, assistant, pipeline_of, user
from hypothesis import given
from hypothesis import strategies as st
from media_support import chat, image_bytes, noise, pipeline, write

import oneshape
from oneshape import ConfigError, DataError, collators, tools
from oneshape.collators import ArraySpec
from oneshape.collators.parts import Composite, Values

SEGMENTS = {"transformers": "segment_ids", "maxtext": "inputs_segmentation", "t5x": "decoder_segment_ids"}
IDS = {"transformers": "input_ids", "maxtext": "inputs", "t5x": "decoder_target_tokens"}


@dataclass(frozen=True, kw_only=True)
class Plain(Composite):
    @property
    def parts(self):
        return []


@dataclass(frozen=True, kw_only=True)
class Classes(Composite):
    max_segments: int = 4

    @property
    def parts(self):
        return [Values(key="label", count=self.max_segments, value=ArraySpec((), np.int32), mask="example_mask")]


@dataclass(frozen=True, kw_only=True)
class NamedClasses(Classes):
    def convert(self, example):
        label = example["label"]
        return super().convert({**example, "label": "ab".index(label) if isinstance(label, str) else label})


def traceable(lengths):
    """Token t of record r is 100 * (r + 1) + t, and every field follows from those numbers."""
    ids = [[100 * (r + 1) + t for t in range(length)] for r, length in enumerate(lengths)]
    return [
        {"input_ids": own, "number": r + 1, "pair": [r + 1, -r], "half": [i / 2 for i in own], "weight": r + 1}
        | {"signs": [[i, -i] for i in own], "loss_weights": [1 + i % 3 for i in own]}
        for r, own in enumerate(ids)
    ]


FIELDS = {
    "example_fields": {"number": "int64", "pair": {"dtype": "int16", "shape": [2]}},
    "token_fields": {"half": "float32", "signs": {"dtype": "int32", "shape": 2}},
    "loss_weights": True,
}


def assert_traceable(batches, layout="transformers"):
    seen = []
    for batch in batches:
        ids, segments = batch[IDS[layout]], batch[SEGMENTS[layout]]
        real = segments > 0
        np.testing.assert_array_equal(batch["half"], np.where(real, ids / 2, 0))
        np.testing.assert_array_equal(batch["signs"], np.stack([ids, -ids], -1) * real[..., None])
        row, _ = np.nonzero(real)
        np.testing.assert_array_equal(batch["number"][row, segments[real] - 1], ids[real] // 100)
        np.testing.assert_array_equal(batch["pair"][row, segments[real] - 1, 1], 1 - ids[real] // 100)
        slots = np.arange(batch["example_mask"].shape[1])
        np.testing.assert_array_equal(batch["example_mask"], slots < segments.max(1, keepdims=True))
        assert not batch["number"][~batch["example_mask"]].any()
        targets, trained = {
            "transformers": lambda b: (b.get("labels", ids), b.get("labels", segments - 100) != -100),  # noqa: B023
            "maxtext": lambda b: (b["targets"], b["targets_segmentation"] > 0),
            "t5x": lambda b: (b["decoder_target_tokens"], b["decoder_loss_weights"] > 0),
        }[layout](batch)
        np.testing.assert_array_equal(batch["loss_weights"], trained * (targets // 100) * (1 + targets % 3))
        assert batch["loss_weights"].dtype == np.float32 and batch["number"].dtype == np.int64
        seen += ids[real].tolist()
    return sorted(seen)


@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=12),
    layout=st.sampled_from(list(IDS)),
    rules=st.sampled_from([("whole", "split"), ("whole", "truncate"), ("concat", "split")]),
    route=st.sampled_from(["store", "source", "stream"]),
)
def test_fields_follow_their_tokens_through_every_cut(tmp_path_factory, lengths, layout, rules, route):
    records, (packing, overflow) = traceable(lengths), rules
    options = {"length": 8, "max_segments": 3, "layout": layout, **FIELDS}
    keys = {"batch_size": 2, "overflow": overflow}
    if route == "stream":
        batches = oneshape.PackIterDataset(
            grain.MapDataset.source(records), collators.get("causal_lm", **options), **keys
        )
    elif route == "source":
        batches = oneshape.Pipeline.from_source(records, collators.get("causal_lm", **options), packing=packing, **keys)
    else:
        folder = tmp_path_factory.mktemp("fields")
        batches = pipeline_of(folder, records, tokenizer=None, collator=options, packing=packing, shuffle=True, **keys)
    kept = [i for record in records for i in record["input_ids"][: 8 if overflow == "truncate" else None]]
    assert assert_traceable(batches, layout) == kept


@pytest.mark.parametrize(
    "family",
    [
        {"name": "llama"},
        {"name": "llama", "truncation_side": "left"},
        {"name": "test_fields:Plain", "max_segments": 3},
        {"name": "qwen2vl", "max_segments": 3, "max_patches": 0},
        {"name": "internvl", "max_segments": 3, "image_size": 2},
        {"name": "vita", "max_segments": 3, "max_images": 0},
        {"name": "unidisc", "max_segments": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("padded", [False, True])
def test_every_family_of_tokens_carries_fields_through_padding_and_truncation(tmp_path, family, padded):
    records = [record | {"modality": [0] * len(record["input_ids"])} for record in traceable([3, 12, 2, 8, 4])]
    pads = {"input_ids": 0, "half": 7, "signs": [7, 7], "loss_weights": 7, "modality": 0}
    for record in records if padded else ():
        record |= {key: [pad, *record[key]] for key, pad in pads.items()}
        record["attention_mask"] = [0] + [1] * (len(record["input_ids"]) - 1)
    for record in records if family["name"] != "unidisc" else ():
        del record["modality"]
    pipe = pipeline_of(tmp_path, records, tokenizer=None, collator=family | {"length": 8} | FIELDS, overflow="truncate")
    assert len(assert_traceable(pipe)) == 3 + 8 + 2 + 8 + 4
    assert tools.verify(pipe)


def test_an_example_of_several_documents_gives_its_value_to_each():
    collator = Plain(length=8, max_segments=4, example_fields=["score"])
    examples = [{"input_ids": [1, 2, 3], "segment_ids": [1, 2, 2], "score": 5}, {"input_ids": [4], "score": 6}]
    batch = collator.fill([[collator.convert(example) for example in examples]])
    assert batch["segment_ids"].tolist() == [[1, 2, 2, 3, 0, 0, 0, 0]]
    assert batch["score"].tolist() == [[5, 5, 6, 0]]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "uint32", "int64", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("name", ["causal_lm", "qwen2vl"])
def test_a_store_keeps_every_dtype_exactly(tmp_path, dtype, name):
    value = {"bool": True, "int8": -128, "uint16": 65535, "uint32": 2**32 - 1, "int64": -(2**62) - 1}.get(dtype, -0.375)
    value += 2**-40 if dtype == "float64" else 0
    fields = {"example_fields": {"one": dtype}, "token_fields": {"each": dtype}}
    record = {"text": "a", "one": value, "each": [0, value]}
    (batch,) = pipeline_of(tmp_path, [record], collator={"name": name, "length": 4, "max_segments": 1, **fields})
    assert batch["one"].dtype.name == batch["each"].dtype.name == dtype
    assert batch["one"].tolist() == [[value]] and batch["each"].tolist() == [[0, value, 0, 0]]


@pytest.mark.parametrize("name", ["causal_lm", "llama", "test_fields:Plain", "qwen2vl"])
@pytest.mark.parametrize(
    "record",
    [{"text": "hi"}, {"prompt": "q", "completion": "a"}, {"messages": [user("q"), assistant("a")]}],
    ids=["text", "completion", "chat"],
)
def test_a_field_reaches_the_batch_from_raw_text_and_changes_nothing_else(tmp_path, name, record):
    options = {"name": name, "length": 64} | ({} if name == "llama" else {"max_segments": 2})
    (plain,) = pipeline_of(tmp_path, [record], collator=options)
    count = int((plain["segment_ids"] > 0).sum())
    fields = {"example_fields": ["target"], "token_fields": ["rank"]}
    (batch,) = pipeline_of(tmp_path, [record | {"target": 0.5, "rank": list(range(count))}], collator=options | fields)
    np.testing.assert_equal({key: batch[key] for key in plain}, plain)
    assert batch["target"][0, 0] == 0.5 and batch["rank"][batch["segment_ids"] > 0].tolist() == list(range(count))


def test_csv_and_parquet_give_the_fields_that_json_does(tmp_path):
    records = [{"text": "ab", "ok": True, "Class Id": 3, "gain": [0.5, 1, 2]}]
    options = {"length": 4, "max_segments": 1, "example_fields": {"ok": "bool", "class_id": "int32"}}
    options["token_fields"] = ["gain"]
    expected = list(pipeline_of(tmp_path, records, collator=options))
    assert expected[0]["class_id"].tolist() == [[3]]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "data.parquet")
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([records[0], records[0].values()])
    for name in ("data.csv", "data.parquet"):
        np.testing.assert_equal(list(pipeline_of(tmp_path, [], collator=options, sources=[tmp_path / name])), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"gain": [1, 1]}, "score: found no such column"),
        ({"score": None, "gain": [1, 1]}, "score: found null"),
        ({"score": "high", "gain": [1, 1]}, "'score' is 'high', expected numbers"),
        ({"score": 0.5, "gain": [1, 1]}, "'score' holds 0.5, expected values of type int32"),
        ({"score": [1, 2], "gain": [1, 1]}, r"'score' has shape \[2\], expected one number"),
        ({"score": 1, "gain": [1, None]}, r"'gain' is \[1, None\], expected numbers"),
        ({"score": 1, "gain": [1, 1e39]}, "'gain' holds 1e\\+39, expected a finite number"),
        ({"score": 1, "gain": [1]}, r"'gain' has shape \[1\], expected \[2\]"),
        ({"score": 1, "gain": [1, 1], "weight": -1}, "'weight' holds -1, expected a weight of 0 or more"),
    ],
)
@pytest.mark.parametrize("name", ["causal_lm", "qwen2vl"])
def test_a_missing_or_wrong_value_names_its_record(tmp_path, cells, message, name):
    options = {"name": name, "length": 8, "max_segments": 2, "example_fields": {"score": "int32"}}
    options |= {"token_fields": ["gain"], "loss_weights": True}
    records = [{"text": "a", "score": 1, "gain": [1, 1]}, {"text": "b", **cells}]
    with pytest.raises(DataError, match=rf"data.jsonl.*2: .*{message}"):
        pipeline_of(tmp_path, records, collator=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_fields": ["a"]}, "Set max_segments"),
        ({"token_fields": ["labels"]}, "'labels' has a name that is in use"),
        ({"token_fields": ["a"], "example_fields": ["a"], "max_segments": 2}, "'a' has a name that is in use"),
        ({"token_fields": ["loss_weights"]}, "Set loss_weights: true"),
        ({"token_fields": {"a": "float"}}, "token_fields.a: found the dtype 'float'. Did you mean"),
        ({"token_fields": {"a": {"type": "int32"}}}, "unknown key 'type'"),
        ({"example_fields": ["a"], "wrap": True, "bos_id": 1, "eos_id": 2}, "a wrapped row is one segment"),
    ],
)
def test_a_wrong_field_option_says_what_to_do(options, message):
    with pytest.raises(ConfigError, match=message):
        collators.get("causal_lm", length=8, **options)


def weights_by_letter(batch, letters):
    return [set(batch["loss_weights"][batch["labels"] == BYTES.ids(letter)[0]].tolist()) for letter in letters]


WEIGHTED_CHAT = [user("1"), assistant("X", weight=0.25), user("2"), assistant("Y", weight=0), user("3"), assistant("Z")]


@pytest.mark.parametrize("name", ["causal_lm", "llama", "qwen2vl"])
def test_the_weights_of_messages_and_of_the_example_multiply(tmp_path, name):
    records = [{"messages": WEIGHTED_CHAT, "weight": 2}]
    (batch,) = pipeline_of(tmp_path, records, collator={"name": name, "length": 128, "loss_weights": True})
    assert weights_by_letter(batch, "XYZ") == [{0.5}, set(), {2}]
    np.testing.assert_array_equal(batch["loss_weights"] > 0, batch["labels"] != -100)
    assert (batch["loss_weights"] == 0.5).sum() == (batch["loss_weights"] == 2).sum()


def test_a_weight_of_zero_is_no_loss_token(tmp_path):
    records = [{"input_ids": [5, 6, 7, 8], "loss_weights": [1, 1, 0, 3]}, {"input_ids": [1, 2], "weight": 0}]
    pipe = pipeline_of(tmp_path, [*records, {"input_ids": [3, 4]}], collator={"length": 8, "loss_weights": True})
    assert pipe[0]["labels"].tolist() == [[-100, 6, -100, 8, -100, -100, -100, 4]]
    assert pipe[0]["loss_weights"].tolist() == [[0, 1, 0, 3, 0, 0, 0, 1]]
    assert pipe.loss_tokens(0) == 3


def test_a_wrapped_row_weights_its_eos_by_one():
    options = {"length": 7, "wrap": True, "bos_id": 1, "eos_id": 2, "loss_weights": True, "token_fields": ["gain"]}
    examples = [{"input_ids": [5, 6], "weight": 3, "gain": [7, 8]}, {"input_ids": [9], "gain": [4]}]
    (batch,) = oneshape.Pipeline.from_source(
        examples, collators.get("causal_lm", **options), batch_size=2, shuffle=False
    )
    assert batch["input_ids"][0].tolist() == [1, 5, 6, 9, 2, 0, 0]
    assert batch["loss_weights"].tolist() == [[0, 3, 3, 1, 1, 0, 0], [0] * 7]
    assert batch["gain"][0].tolist() == [0, 7, 8, 4, 0, 0, 0]


def test_in_seq2seq_the_weights_go_with_the_target_and_token_fields_with_the_prompt(tmp_path):
    record = {
        "input_ids": [5, 6, 7, 8],
        "labels": [-100, -100, 7, 8],
        "loss_weights": [9, 9, 2, 3],
        "gain": [1, 2, 3, 4],
    }
    options = {"name": "llama", "length": 3, "target_length": 3, "loss_weights": True, "token_fields": ["gain"]}
    (batch,) = pipeline_of(tmp_path, [record], collator=options)
    assert batch["labels"].tolist() == [[-100, 7, 8]] and batch["loss_weights"].tolist() == [[0, 2, 3]]
    assert batch["gain"].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("family", [{"name": "preference"}, {"name": "qwen2vl_dpo", "max_patches": 0}], ids=str)
@pytest.mark.parametrize("overflow", ["error", "truncate"])
def test_a_pair_has_one_value_and_each_side_its_token_fields(tmp_path, family, overflow):
    records = []
    for r, length in enumerate([2, 3, 9 if overflow == "truncate" else 4], 1):
        sides = {"chosen": [r, *range(20, 20 + length)], "rejected": [r, 40]}
        records.append({"margin": r, "weight": r - 1})
        for side, ids in sides.items():
            records[-1] |= {f"{side}_input_ids": ids, f"{side}_half": [i / 2 for i in ids]}
    options = {
        "length": 8,
        "max_pairs": 2,
        "example_fields": ["margin"],
        "token_fields": ["half"],
        "loss_weights": True,
    }
    pipe = pipeline_of(tmp_path, records, tokenizer=None, collator=family | options, overflow=overflow, batch_size=3)
    (batch,) = pipe
    np.testing.assert_array_equal(batch["half"], batch["input_ids"] / 2)
    np.testing.assert_array_equal(batch["example_mask"], batch["pair_mask"])
    assert sorted(batch["margin"][batch["pair_mask"]]) == [1, 2, 3]
    for row, ids in enumerate(batch["input_ids"]):
        prompts = np.atleast_2d(np.where(ids < 10, ids, 0))
        owner = [[next(filter(None, side[: at + 1][::-1]), 0) for at in range(8)] for side in prompts]
        expected = (np.reshape(owner, ids.shape) - 1) * (batch["labels"][row] != -100)
        np.testing.assert_array_equal(batch["loss_weights"][row], expected)
        assert list(dict.fromkeys(filter(None, prompts[0]))) == batch["margin"][row][batch["pair_mask"][row]].tolist()


def test_a_pair_of_chats_has_the_weights_of_its_answers(tmp_path):
    record = {"prompt": [user("1")], "chosen": [assistant("X", weight=3)], "rejected": [assistant("Y")]}
    (batch,) = pipeline_of(tmp_path, [record], collator={"name": "preference", "length": 96, "loss_weights": True})
    assert weights_by_letter(batch, "XY") == [{3}, {1}]


def test_chats_with_images_have_fields_weights_and_kept_columns(tmp_path):
    record = chat("<image>what", "red", "and", "square", images=["a.png"], score=4, tags=["x", "y"])
    record["messages"][1]["weight"] = 0.5
    path = write(tmp_path, [record], {"a.png": image_bytes(noise(28, 28))})
    options = {"max_segments": 2, "example_fields": ["score"], "loss_weights": True}
    pipe = pipeline(path, collator=options, source={"keep_columns": ["tags", "images"]})
    (batch,), decode = pipe, pipe.tokenizer.decode
    assert batch["score"].tolist() == [[4, 0]]
    assert decode(batch["labels"][batch["loss_weights"] == 0.5]) == "red<|im_end|>"
    assert decode(batch["labels"][batch["loss_weights"] == 1]) == "square<|im_end|>"
    ((example,),) = pipe.examples(0)
    assert (example["tags"], example["images"]) == (["x", "y"], ["a.png"])


def test_a_null_in_a_pair_field_is_refused_beside_media_too(tmp_path):
    record = {"prompt": "<image>what", "chosen": "red", "rejected": "a", "images": ["a.png"], "margin": None}
    path = write(tmp_path, [record], {"a.png": image_bytes(noise(28, 28))})
    with pytest.raises(DataError, match="margin: found null"):
        pipeline(path, "qwen2vl_dpo", collator={"pair_fields": ["margin"]})


@pytest.mark.parametrize(
    "record",
    [{"text": "a", "weight": 0.5}, {"input_ids": [1, 2], "loss_weights": [1, 2]}, {"messages": WEIGHTED_CHAT}],
    ids=["weight", "loss_weights", "message"],
)
def test_weights_without_the_option_are_refused(tmp_path, record):
    with pytest.raises(DataError, match="loss_weights: true"):
        pipeline_of(tmp_path, [record, {"text": "b", "weight": 1}], collator={"length": 128})
    assert "loss_weights" in pipeline_of(tmp_path, [record], collator={"length": 128, "loss_weights": True}).spec


@pytest.mark.parametrize("name", ["causal_lm", "llama", "test_fields:Plain"])
def test_kept_columns_come_with_every_piece_and_change_no_batch_or_position(tmp_path, name):
    when = datetime.datetime(2020, 1, 2, 3, 4)
    rows = [
        {"text": "x" * n, "id": f"é{n}" * n, "meta": {"n": [n, None]}, "when": when, "price": decimal.Decimal("1.5")}
        for n in range(1, 12)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data.parquet")
    keys = {
        "collator": {"name": name, "length": 6},
        "batch_size": 2,
        "overflow": None if name == "causal_lm" else "truncate",
    }
    source = {"path": tmp_path / "data.parquet"}
    plain = pipeline_of(tmp_path, [], sources=[source], **keys)
    pipe = pipeline_of(
        tmp_path, [], sources=[source | {"keep_columns": ["text", "id", "meta", "when", "price"]}], **keys
    )
    np.testing.assert_equal(list(pipe.resume(plain.position(1))), list(plain)[1:])
    found = [
        each for step in range(len(pipe)) for row in pickle.loads(pickle.dumps(pipe)).examples(step) for each in row
    ]
    assert {len(each["text"]) for each in found} == set(range(1, 12))
    assert all({key: each[key] for key in rows[0]} == rows[len(each["text"]) - 1] for each in found)


def test_a_kept_column_that_is_missing_or_clashes_is_named(tmp_path, caplog):
    pipe = pipeline_of(tmp_path, [{"text": "a"}], {"keep_columns": ["anser"]})
    assert pipe.examples(0)[0][0]["anser"] is None and "no column 'anser'" in caplog.text
    with pytest.raises(ConfigError, match="'labels' of its own"):
        pipeline_of(tmp_path, [{"text": "a"}], {"keep_columns": ["labels"]})


@pytest.mark.parametrize(("name", "labels"), [("Classes", [1, 0]), ("NamedClasses", ["b", "a"])])
def test_a_users_family_reads_a_label_beside_raw_text(tmp_path, name, labels):
    records = [{"text": text, "label": label} for text, label in zip(["good", "bad"], labels, strict=True)]
    (batch,) = pipeline_of(tmp_path, records, collator={"name": f"test_fields:{name}", "length": 16})
    assert batch["label"].tolist() == [[1, 0, 0, 0]] and batch["example_mask"].sum() == 2


@pytest.mark.parametrize(
    ("family", "record"),
    [
        ({"name": "llama"}, {"text": "abc"}),
        ({"name": "preference"}, {"prompt": "q", "chosen": "a", "rejected": "b"}),
        ({"name": "test_fields:Classes"}, {"text": "abc", "label": 1}),
        ({"name": "test_fields:Classes"}, {"input_ids": [1, 2], "label": 1}),
    ],
    ids=str,
)
def test_one_store_serves_every_row_length_and_no_example_is_converted_again(tmp_path, monkeypatch, family, record):
    pipes = [pipeline_of(tmp_path, [record] * 5, collator=family | {"length": length}) for length in (8, 32)]
    assert len(list((tmp_path / "cache" / "stores").iterdir())) == 1
    for pipe in pipes:
        one_by_one = [pipe.collator.fill(pipe.examples(step)) for step in range(len(pipe))]
        with monkeypatch.context() as patch:
            patch.setattr(type(pipe.collator), "convert", None)
            np.testing.assert_equal(list(pipe), one_by_one)


def test_source_ids_give_each_rows_place_in_the_configuration(tmp_path):
    sources = []
    for number in range(3):
        path = tmp_path / f"{number}.jsonl"
        path.write_text("".join(json.dumps({"input_ids": [number + 1] * 3 + [9 + n]}) + "\n" for n in range(9)))
        sources.append({"path": path, "name": str(number), "weight": min(number, 1)})
    # The first source is drawn last, so its place in the run is not its place in the configuration.
    keys = {"sources": sources, "mix": {"schedule": [{"start_row": 6, "weights": {"0": 1}}]}, "batch_size": 4}
    plain = pipeline_of(tmp_path, [], collator={"length": 4}, **keys)
    pipe = pipeline_of(tmp_path, [], collator={"length": 4}, source_ids=True, **keys)
    assert pipe.spec["source_ids"] == ArraySpec((4,), np.int32) and pipe.position(2) == plain.position(2)
    batches = list(pipe)
    for batch in batches:
        np.testing.assert_array_equal(batch["source_ids"], batch["input_ids"][:, 0] * batch["row_mask"] - 1)
    assert {int(each) for batch in batches for each in batch["source_ids"]} == {-1, 0, 1, 2}
    steps = grain.MapDataset.source(oneshape.StepSource(pipe)).map(oneshape.ReadRows(pipe))
    np.testing.assert_equal(list(steps.map(oneshape.Collate(pipe))), batches)
    np.testing.assert_equal(list(pipe.data_loader()), batches)
    assert tools.verify(pipe)
    with pytest.raises(ConfigError, match="must keep that key"):
        oneshape.Collate(pipe).map([[{"input_ids": each["input_ids"]} for each in row] for row in steps[0]])


def test_the_kept_columns_of_a_frozen_store_read_back(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "format-1-fields", tmp_path / "run")
    pipe = oneshape.Pipeline.from_config(folder / "fields.yaml", overflow="split")
    found = {
        (each["note"], int(each["big"])) for step in range(len(pipe)) for row in pipe.examples(step) for each in row
    }
    assert found == {(f"record {n}", 2**40 + n) for n in range(1, 9)}
