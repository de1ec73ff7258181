"""Whole runs under each objective: plans, seeds, counts, resuming and the tools."""

import collections
import json
import re
from pathlib import Path

import grain
import numpy as np
import pytest
from rows import assert_same_batches, write_jsonl

import oneshape
from oneshape import ConfigError, DataError, Pipeline, tools
from oneshape.collators.layouts import layout_of
from oneshape.sharding.jax import count_loss_tokens

CONFIGS = Path(__file__).parents[2] / "configs"
EOS, FIRST = 1, 100
SPANS = {"name": "seq2seq", "target_length": 12, "eos_id": EOS, "span_corruption": {"sentinels": [9, 8, 7]}}
FIM = {"name": "causal_lm", "eos_id": EOS, "fim": {"markers": [2, 3, 4]}}
COLLATORS = {
    "masked": {"name": "masked_lm", "mask_id": 2, "vocab_size": 9, "special_ids": [EOS], "rate": 0.4},
    "spans": SPANS,
    "spans, t5x": SPANS | {"layout": "t5x", "max_segments": 3},
    "fim": FIM,
    "fim, maxtext": FIM | {"layout": "maxtext", "max_segments": 3},
    "fim, t5x": FIM | {"layout": "t5x"},
}
LENGTHS = [0, 1, 2, 3, 5, 8, 13, 20, 21, 22, 23, 24, 25, 26, 27, 28, 47, 48, 90]
DOCUMENTS = [{"input_ids": [*range(FIRST * n, FIRST * n + size), EOS]} for n, size in enumerate(LENGTHS, 1)]
TOKENS = sorted(token for each in DOCUMENTS for token in each["input_ids"][:-1])
T5_SIZES = SPANS | {"length": 512, "target_length": 114, "span_corruption": {"sentinels": [*range(128, 228)]}}
each_objective = pytest.mark.parametrize("name", COLLATORS)


def collator_of(name, length=24):
    options = dict(COLLATORS[name])
    return oneshape.collators.get(options.pop("name"), length=length, **options)


def stored(folder, name, records=DOCUMENTS, length=24, **keys):
    config = {"sources": [write_jsonl(folder / "data.jsonl", records)], "cache": folder / "cache", "batch_size": 4}
    return Pipeline.from_config(config | {"collator": COLLATORS[name] | {"length": length}, "overflow": "split"} | keys)


def text_of(batches):
    """The ids of text that the model reads or is to write, each as often as it stands for a token of the data."""
    found = []
    for batch in batches:
        layout = layout_of(batch)
        if layout.masked:
            found.append(np.where(batch["mlm_mask"], batch["labels"], batch["input_ids"]))
        elif layout.encoder:
            found += [batch[layout.encoder[0]], batch[layout.targets]]
        else:
            found.append(batch.get("decoder_target_tokens", batch[layout.ids]))
    return sorted(token for array in found for token in array[array >= FIRST].tolist())


def assert_counts_are_right(pipe):
    assert [pipe.loss_tokens(step) for step in range(len(pipe))] == [int(count_loss_tokens(batch)) for batch in pipe]


@each_objective
@pytest.mark.parametrize("packing", ["whole", "none"])
def test_split_documents_keep_every_token_and_the_tools_agree(tmp_path, name, packing):
    pipe = stored(tmp_path, name, packing=packing)
    assert text_of(pipe) == TOKENS
    assert_counts_are_right(pipe)
    assert (verification := tools.verify(pipe, steps=4)), str(verification)
    assert "data.jsonl" in tools.inspect(pipe).to_html()
    for step, batch in enumerate(pipe):
        segments = [segment for row in tools.show(pipe, step).rows.values() for segment in row]
        marked = "".join(text for each in segments for texts in each.texts.values() for text, loss in texts if loss)
        counts = [int(count or 1) for count in re.findall(r"<\d+>(?:\(x(\d+)\))?", marked)]
        assert sum(counts) == sum(each.loss_tokens for each in segments) == pipe.loss_tokens(step)
        layout = layout_of(batch)
        real = batch[layout.encoder[2] if layout.encoder else layout.segments]
        assert sum(each.size["tokens"] for each in segments) == np.count_nonzero(real)


@each_objective
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_a_store_a_list_and_grains_transforms_give_the_same_batches(tmp_path, name, overflow):
    pipe = stored(tmp_path, name, overflow=overflow)
    listed = Pipeline.from_source(DOCUMENTS, collator_of(name), batch_size=4, overflow=overflow)
    assert_same_batches(listed, pipe)
    read, collate, steps = oneshape.ReadRows(pipe), oneshape.Collate(pipe), oneshape.StepSource(pipe)
    assert_same_batches((collate.map(read.map(steps[step])) for step in range(len(pipe))), pipe)
    assert_counts_are_right(listed)
    assert_counts_are_right(pipe)
    assert tools.verify(pipe, steps=2) and tools.verify(listed, steps=2)


@each_objective
def test_loose_bounds_and_streams_lose_no_token(name):
    bounds = [size + 30 for size in LENGTHS]
    pipe = Pipeline.from_source(DOCUMENTS, collator_of(name), batch_size=4, overflow="split", sizes=bounds)
    assert text_of(pipe) == TOKENS
    assert_counts_are_right(pipe)
    source = grain.MapDataset.source(DOCUMENTS)
    assert text_of(oneshape.PackIterDataset(source, collator_of(name), batch_size=4, overflow="split")) == TOKENS
    cut = oneshape.PackIterDataset(source, collator_of(name), batch_size=4, overflow="truncate")
    assert text_of(cut) == text_of(
        Pipeline.from_source(DOCUMENTS, collator_of(name), batch_size=4, overflow="truncate")
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_each_epoch_seed_example_and_piece_has_noise_of_its_own(streamed):
    same, collator, masks = [{"input_ids": [5] * 188}] * 2, collator_of("masked", 64), []
    for seed in (0, 1):
        options = {"batch_size": 4, "overflow": "split", "seed": seed}
        if streamed:
            batches = oneshape.PackIterDataset(grain.MapDataset.source(same).repeat(2), collator, **options)
        else:
            batches = Pipeline.from_source(same, collator, epochs=2, shuffle=False, **options)
        masks += [row.tobytes() for batch in batches for row in batch["mlm_mask"][batch["row_mask"]]]
    assert len(set(masks)) == len(masks) == 24


def test_the_seeds_of_a_run_never_change():
    options = {"batch_size": 3, "overflow": "split", "epochs": 2, "seed": 7, "shuffle": False}
    pipe = Pipeline.from_source([{"input_ids": [5] * 51}], collator_of("masked", 26), **options)
    seeds = [example["seed"] for row in pipe.examples(1) for example in row]
    assert seeds == [204281984818735640, 5807093307338949563, 2249618121231753584]


def test_inspect_suggests_budgets_that_fill_both_sides(tmp_path):
    pipe = Pipeline.from_config(CONFIGS / "span_corruption.yaml", cache=tmp_path, tokenizer="bytes", collator=T5_SIZES)
    suggested = [one for one in tools.inspect(pipe).alternatives if one.suggested]
    assert [(one.budget, one.limit) for one in suggested] == [("tokens", 512), ("target_tokens", 114)]


@each_objective
def test_a_new_length_in_mid_epoch_loses_and_repeats_no_token(tmp_path, name):
    seen, position = [], None
    for length, steps in ((24, 1), (11, 2), (17, None)):
        pipe = stored(tmp_path, name, length=length, allow_changes=["length"])
        pipe = pipe.resume(position) if position else pipe
        assert (verification := tools.verify(pipe, steps=2)), str(verification)
        assert_counts_are_right(pipe)
        seen += list(pipe)[:steps]
        position = json.loads(json.dumps(pipe.position(steps or 0)))
    assert text_of(seen) == TOKENS


@pytest.mark.parametrize("name", ["masked", "spans", "fim"])
def test_skips_and_budgets_of_tokens_leave_the_noise_as_it_is(tmp_path, name):
    plain = list(stored(tmp_path, name, epochs=2))
    assert_same_batches(stored(tmp_path, name, epochs=2, skip=[{"step": 1, "batches": 2}]), plain[:1] + plain[3:])
    tokens = sum(np.count_nonzero(batch["segment_ids"]) for batch in plain)
    budgeted = stored(tmp_path, name, epochs=None, max_tokens=tokens * 0.75)
    assert_same_batches(budgeted, plain[: len(budgeted)])
    assert abs(len(budgeted) - 0.75 * len(plain)) <= 1.5


@pytest.mark.parametrize(("name", "error"), [("masked", 0.04), ("spans", 0), ("fim", 0.01)])
def test_the_report_counts_the_tokens_that_rows_hold(tmp_path, name, error):
    pipe = stored(tmp_path, name, epochs=20)
    used, keys = pipe.report().sources[0].used, {"tokens": "segment_ids", "target_tokens": "decoder_segment_ids"}
    assert used == pytest.approx({n: sum(np.count_nonzero(b[keys[n]]) for b in pipe) / 20 for n in used}, rel=error)


@pytest.mark.parametrize("name", ["masked", "spans", "fim"])
def test_a_mixture_gives_each_piece_its_examples_field(tmp_path, name):
    records = [each | {"number": number} for number, each in enumerate(DOCUMENTS, 1)]
    sources = [write_jsonl(tmp_path / f"{half}.jsonl", records[half::2]) for half in (0, 1)]
    collator = COLLATORS[name] | {"length": 24, "max_segments": 4, "example_fields": {"number": "int32"}}
    pipe = stored(tmp_path, name, sources=sources, collator=collator)
    assert text_of(pipe) == TOKENS
    for batch in pipe:
        rows, places = np.nonzero(batch["input_ids"] >= FIRST)
        numbers = batch["number"][rows, batch["segment_ids"][rows, places] - 1]
        np.testing.assert_array_equal(numbers, batch["input_ids"][rows, places] // FIRST)


@pytest.mark.parametrize("name", ["masked", "spans", "fim"])
def test_a_sources_own_take_and_packing_hold(tmp_path, name):
    source = {"path": write_jsonl(tmp_path / "all.jsonl", DOCUMENTS), "take": 9, "packing": "none"}
    pipe = stored(tmp_path, name, sources=[source])
    assert text_of(pipe) == text_of(stored(tmp_path, name, sources=[source], collator={"length": 24})) != TOKENS
    assert max(batch["segment_ids"].max() for batch in pipe) == 1 and tools.verify(pipe, steps=2)
    with pytest.raises(ConfigError, match=r"concat leaves (masked_lm|fim|span_corruption) no room"):
        stored(tmp_path, name, sources=[source | {"packing": "concat"}])


def test_what_an_objective_cannot_serve_is_refused(tmp_path):
    with pytest.raises(DataError, match="found 22 tokens, but a row holds 21 before fim"):
        stored(tmp_path, "fim", overflow="error")
    with pytest.raises(ConfigError, match=r"fim takes plain documents.*completion records"):
        stored(tmp_path, "fim", [{"prompt": "a", "completion": "b"}], tokenizer="bytes", overflow="drop")
    with pytest.raises(DataError, match=r"data\.jsonl.*2: labels\[1\] is 7"):
        list(stored(tmp_path, "masked", [{"input_ids": [5]}, {"input_ids": [5, 6], "labels": [-100, 7]}]))
    with pytest.raises(ConfigError, match=r"markers: found '<x>'.*259 tokens"):
        stored(tmp_path, "fim", tokenizer="bytes", collator={"length": 8, "fim": {"markers": [1, 2, "<x>"]}})


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ("masked_lm", r"\[CLS\].*⟦\[MASK\]"),
        ("seq2seq", r"How many are there\?</s>\n +target: ⟦There are \d+ \w+\.</s>⟧"),
        ("span_corruption", r"<extra_id_1>.*\n +target: ⟦<extra_id_0>"),
        ("fim", "\N{REPLACEMENT CHARACTER}"),
    ],
)
def test_each_configuration_runs_from_raw_text(tmp_path, config, shown):
    pipe = Pipeline.from_config(CONFIGS / f"{config}.yaml", cache=tmp_path)
    assert re.search(shown, tools.show(pipe, 0).text(full=True))
    assert tools.verify(pipe, steps=2)


def test_fim_finds_a_tokenizers_own_markers_which_change_nothing_without_it(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(["<fim_prefix>", "<fim_middle>", "<fim_suffix>"], special_tokens=True)
    keys = {"records": [{"text": "one two three four"}], "tokenizer": tokenizer, "epochs": 20, "epoch_end": "pad"}
    pipe = stored(tmp_path, "fim", collator={"length": 8, "fim": {"rate": 1}}, **keys)
    texts = collections.Counter(tokenizer.decode(batch["input_ids"][0]) for batch in pipe)
    for text in texts:
        parts = re.fullmatch(r"<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)<\|endoftext\|>", text)
        assert parts[1] + parts[3] + parts[2] == "one two three four"
    plain = stored(tmp_path, "fim", collator={"length": 8}, **keys)
    assert len(texts) > 5 and "fim" not in json.dumps(plain.position(0)["options"])


def framed_pieces(route, folder, documents, collator, **keys):
    options = {"batch_size": 4, **keys}
    if route == "store":
        return stored(folder, "masked", documents, collator=collator, **options)
    made = oneshape.collators.get("masked_lm", **{key: collator[key] for key in collator if key != "name"})
    if route == "stream":
        return oneshape.PackIterDataset(grain.MapDataset.source(documents), made, **options)
    sizes = [len(each["input_ids"]) + 9 for each in documents] if route == "bounds" else None
    return Pipeline.from_source(documents, made, sizes=sizes, **options)


@pytest.mark.parametrize("overflow", ["split", "truncate"])
@pytest.mark.parametrize("route", ["store", "list", "bounds", "stream"])
def test_every_piece_for_bert_has_its_cls_and_sep(tmp_path, route, overflow):
    cls, bodies = 2, [list(range(FIRST * n, FIRST * n + size)) for n, size in enumerate([0, 1, 5, 6, 7, 12, 13, 30], 1)]
    documents = [{"input_ids": [cls, *body, EOS], "tag": [-1, *body, -2]} for body in bodies]
    collator = {"name": "masked_lm", "length": 8, "rate": 0, "special_ids": [EOS, cls], "token_fields": ["tag"]}
    found = [
        (ids[segments == number].tolist(), tags[segments == number].tolist())
        for batch in framed_pieces(route, tmp_path, documents, collator, overflow=overflow)
        for ids, tags, segments in zip(batch["input_ids"], batch["tag"], batch["segment_ids"], strict=True)
        for number in range(1, segments.max() + 1)
    ]
    pieces = [body[at : at + 6] for body in bodies for at in range(0, len(body) or 1 if overflow == "split" else 1, 6)]
    assert sorted(found) == sorted(([cls, *piece, EOS], [-1, *piece, -2]) for piece in pieces)


def test_bert_is_refused_pieces_that_it_cannot_frame(tmp_path):
    with pytest.raises(ConfigError, match="Set special_ids"):
        list(stored(tmp_path, "masked", collator={"name": "masked_lm", "length": 8, "rate": 0}))


def test_a_labelled_text_is_split_only_if_that_is_asked_for(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 40, "label": 1}])
    collator = {"length": 32, "max_segments": 2, "example_fields": ["label"]}
    config = {"sources": [path], "tokenizer": "bytes", "collator": collator, "batch_size": 2, "cache": tmp_path / "c"}
    for packing in ("whole", "none", "concat"):
        with pytest.raises(oneshape.OneshapeError, match="overflow"):
            Pipeline.from_config(config, packing=packing)
    assert Pipeline.from_config(config, overflow="split")[0]["example_mask"].sum() == 2
