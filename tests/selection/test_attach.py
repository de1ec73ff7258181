"""A scoring pass and the training that follows it, against a table of logits that the tests look up themselves."""

from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from rows import write_jsonl
from scipy.special import log_softmax, softmax

from oneshape import ConfigError, DataError, Pipeline, PositionError, ResultWriter, tools
from oneshape.collators.base import to_tensors
from oneshape.sharding import jax as on_jax
from oneshape.sharding import xla

TEACHER, STUDENT = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
"""A model's logits are its row for the token before."""
TOP = {"token_fields": {"ids": {"dtype": "int32", "shape": 4}, "top": {"dtype": "bfloat16", "shape": 4}}}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pipeline(source=None, top=None, split="train", **collator):
    config = {
        "sources": [{"path": "a.jsonl", **(source or {})}],
        "batch_size": 2,
        "collator": {"length": 32} | collator,
    }
    return Pipeline.from_config(config | (top or {}), split)


def examples(pipe):
    return [each for step in range(len(pipe)) for row in pipe.examples(step) for each in row]


def documents(count=20, longest=20, labelled=True):
    draw, records = np.random.default_rng(1), []
    for number in range(count):
        ids = draw.integers(1, 40, draw.integers(4, longest)).tolist()
        labels = {"labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]} if labelled and number % 2 else {}
        records.append({"input_ids": ids, "id": number} | labels)
    write_jsonl(Path("a.jsonl"), records)
    return records


def teach(pipe, hosts=1):
    for shard in (pipe.shard(index, hosts) for index in range(hosts)):
        with ResultWriter(shard, "teacher") as results:
            for step, batch in enumerate(shard):
                ids, top = jax.jit(on_jax.top_logits, static_argnums=2)(TEACHER[batch["input_ids"]], batch, 4)
                results.write(step, token_fields={"ids": ids, "top": top.astype("bfloat16")})


def test_columns_by_id_are_fields_and_conditions_and_make_no_new_store_of_tokens():
    documents()
    kept = {"keep_columns": ["id"]}
    plain = pipeline(kept)
    Path("scores.csv").write_text(
        "id,score,topic\n" + "".join(f"{n},{n / 2},{n % 2}\n" for n in (99, *range(18, -1, -1)))
    )
    source = kept | {"attach": "scores.csv", "where": {"score": {"min": 3}, "topic": {"not": 1}}}
    pipe = pipeline(source, example_fields=["score"], max_segments=4)
    assert pipe._schedule.sources[0].table.folder == plain._schedule.sources[0].table.folder
    assert {each["id"]: each["score"] for each in examples(pipe)} == {n: n / 2 for n in range(6, 19, 2)}
    assert sorted(score for batch in pipe for score in batch["score"][batch["example_mask"]]) == [3, 4, 5, 6, 7, 8, 9]
    assert pipe.report().sources[0].left_out == {"where": 13} and pipe.report().sources[0].unmatched == {
        "scores.csv": 1
    }
    assert tools.verify(pipe)
    with pytest.raises(DataError, match=r"a\.jsonl, line 20: found no value in scores\.csv"):
        pipeline(kept | {"attach": "scores.csv"}, example_fields=["score"], max_segments=4)
    with pytest.raises(ConfigError, match="has the columns score, topic"):
        pipeline(kept | {"attach": "scores.csv"})
    Path("scores.csv").write_text(Path("scores.csv").read_text().replace("9.0", "9.5"))
    with pytest.raises(PositionError, match=r"(?s)attach was.*\[sources\]"):
        pipeline(source, example_fields=["score"], max_segments=4).resume(pipe.position(1))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"record": 1, "value": [1, 2, 3]}], "values for 3 tokens, expected one for each of its 4 tokens or of the 2"),
        ([{"record": 1, "value": [1, 2]}, {"record": 1, "value": [1, 3]}], "line 1: found two entries"),
        ([{"record": 1, "value": [1, 1e60]}], r"b\.jsonl, line 1: 'value' holds 1e\+60"),
        ([{"record": 2, "value": [1, 2]}], "none of its 1 entries"),
    ],
)
def test_values_that_do_not_fit_their_example_are_an_error(entries, message):
    write_jsonl(Path("a.jsonl"), [{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}])
    write_jsonl(Path("b.jsonl"), entries)
    with pytest.raises(DataError, match=message):
        pipeline({"attach": "b.jsonl"}, token_fields=["value"])


@pytest.mark.parametrize("packing", ["whole", "concat"])
def test_a_teachers_values_stand_at_their_tokens_however_the_rows_are_cut(packing):
    documents()
    teach(pipeline(), hosts=2)
    pipe = pipeline({"attach": "teacher"}, {"overflow": "split", "packing": packing, "epochs": 2}, length=7, **TOP)
    for batch in pipe:
        trained, before = batch["labels"] != -100, np.roll(batch["input_ids"], 1, axis=1)
        np.testing.assert_array_equal(batch["ids"][trained], np.argsort(-TEACHER[before[trained]])[:, :4])
        expected = -np.sort(-TEACHER[before[trained]])[:, :4]
        np.testing.assert_allclose(batch["top"][trained].astype(np.float32), expected - expected[:, :1], rtol=0.01)
    (top,) = Path(".oneshape/stores").glob("*/*.column.top.npy")
    assert np.load(top).nbytes == 2 * 4 * sum(map(pipeline().loss_tokens, range(len(pipeline()))))


@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_a_teacher_may_have_seen_documents_in_pieces(overflow):
    documents(longest=70, labelled=False)
    teach(pipeline(top={"overflow": overflow}))
    for batch in pipeline({"attach": "teacher"}, {"overflow": overflow, "seed": 5}, **TOP):
        trained, before = batch["labels"] != -100, np.roll(batch["input_ids"], 1, axis=1)
        np.testing.assert_array_equal(batch["ids"][trained][:, 0], TEACHER[before[trained]].argmax(-1))


@pytest.mark.parametrize("temperature", [1.0, 2.0])
@pytest.mark.parametrize("layout", ["transformers", "maxtext"])
def test_the_distillation_loss_is_that_of_each_token_alone(temperature, layout):
    records = documents(6)
    batch = pipeline(top={"batch_size": 8}, layout=layout)[0]
    inputs, expected = batch.get("input_ids", batch.get("inputs")), []
    for record in records:
        for token, label in zip(record["input_ids"], record.get("labels", record["input_ids"])[1:], strict=False):
            best = np.argsort(-TEACHER[token])[:4]
            p, q = softmax(TEACHER[token, best] / temperature), log_softmax(STUDENT[token] / temperature)[best]
            expected += [temperature**2 * (p * (np.log(p) - q)).sum()] * (label != -100)

    def loss(module, teacher, student, batch):
        return module.distillation_loss(student, batch, *module.top_logits(teacher, batch, 4), temperature=temperature)

    arrays = TEACHER[inputs], STUDENT[inputs]
    assert jax.jit(loss, static_argnums=0)(on_jax, *arrays, batch) == pytest.approx(np.mean(expected), rel=1e-5)
    assert loss(xla, *map(torch.tensor, arrays), to_tensors(batch)).item() == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.parametrize("share", [False, True])
def test_reference_log_probabilities_reach_their_pairs_in_both_splits(share):
    draw = np.random.default_rng(0)
    keys = ("prompt_ids", "chosen_ids", "rejected_ids")
    pairs = [{key: draw.integers(1, 40, draw.integers(2, 9)).tolist() for key in keys} for _ in range(30)]
    write_jsonl(Path("a.jsonl"), pairs)
    top = {"validation": {"holdout": 0.2}, "overflow": "truncate"}
    options = {"name": "preference", "length": 24, "max_pairs": 3, "share_prefixes": share}
    for split in ("train", "validation"):
        with ResultWriter(pipe := pipeline(None, top, split, **options), "reference") as results:
            for step, batch in enumerate(pipe):
                logits = TEACHER[batch["input_ids"]]
                chosen, rejected = on_jax.pair_log_probs(logits, batch)
                results.write(step, {"won": chosen, "lost": rejected}, {"each": on_jax.token_log_probs(logits, batch)})
    fields = {"pair_fields": ["won", "lost"], "token_fields": ["each"]}
    for split in ("train", "validation"):
        for batch in pipeline({"attach": "reference"}, top | {"seed": 3}, split, **options, **fields):
            logits = TEACHER[batch["input_ids"]]
            np.testing.assert_allclose([batch["won"], batch["lost"]], on_jax.pair_log_probs(logits, batch), rtol=1e-5)
            np.testing.assert_allclose(batch["each"], on_jax.token_log_probs(logits, batch), rtol=1e-5)


@pytest.mark.parametrize("share", [False, True])
def test_each_example_of_a_record_gets_its_own_values(share):
    write_jsonl(Path("a.jsonl"), [{"prompt": f"Say {n}: ", "completions": ["a", "bb", "ccc"]} for n in range(5)])
    options = {"length": 16, "max_segments": 4, "share_prefixes": share}
    with ResultWriter(pipe := pipeline(top={"tokenizer": "bytes"}, **options), "copies") as results:
        for step, batch in enumerate(pipe):
            results.write(step, token_fields={"copy": batch["labels"]})
    options["length"] = 40
    for batch in pipeline({"attach": "copies"}, {"tokenizer": "bytes"}, token_fields={"copy": "int32"}, **options):
        np.testing.assert_array_equal(batch["copy"], batch["labels"].clip(0))


def test_a_pass_that_fails_leaves_no_file():
    documents()
    with pytest.raises(DataError, match="expected 2 rows"), ResultWriter(pipeline(), "scores") as results:
        results.write(0, {"score": np.zeros((2, 9))})
        results.write(1, {"score": np.zeros(2)})
    assert list(Path("scores").iterdir()) == []
