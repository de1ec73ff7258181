"""Trees against their unshared sequences, which the same families fill with `share_prefixes` off."""

import json
from collections import Counter

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneshape import ConfigError, DataError, PackIterDataset, Pipeline
from oneshape.collators import get, readback
from oneshape.collators.trees import unshared
from oneshape.core.spec import spec_mismatch

I = -100  # noqa: E741
FIELDS = {"example_fields": ["score"], "token_fields": {"tag": "int32"}, "loss_weights": True}


def answered(prompt, *answers):
    return [{"input_ids": [*prompt, *each], "labels": [I] * len(prompt) + [*each]} for each in answers]


def random_tree(draw, first_id=1):
    """Each sequence goes on from a beginning of an earlier one, has a loss here and there, and ends with its own id."""
    sequences = []
    for number in range(draw.integers(1, 6)):
        before = sequences[draw.integers(number)]["input_ids"] if number else []
        head = before[: draw.integers(len(before) + 1)]
        ids = np.array([*head, *draw.integers(1, 3, draw.integers(1, 4)), 100 * first_id + number])
        trained = (np.arange(len(ids)) >= draw.integers(len(ids))) & (draw.random(len(ids)) < 0.8)
        trained[-1] = True
        sequences.append({"input_ids": ids.tolist(), "labels": np.where(trained, ids, I).tolist()})
    return sequences


def records(seed, count=30):
    draw = np.random.default_rng(seed)
    return [{"sequences": random_tree(draw, number + 1)} for number in range(count)]


def as_trained(sequence, length=None):
    return tuple(sequence["input_ids"][:length]), (I, *sequence["labels"][1:length])


def read_back(batches):
    """Each sequence as its last token sees it through the mask, with no help from the library."""
    found = []
    for batch in batches:
        for ids, labels, depths, numbers, ends in zip(
            *(batch[key] for key in ("input_ids", "labels", "position_ids", "sequence_ids", "subtree_ends")),
            strict=True,
        ):
            for number in range(1, numbers.max() + 1):
                own = np.flatnonzero(numbers == number)
                seen = [k for k in range(own[-1] + 1) if own[-1] < ends[k]]
                assert labels[own[0]] == I
                for depth, q in enumerate(seen):
                    assert depths[q] == depth
                    assert [k for k in range(q + 1) if q < ends[k]] == seen[: depth + 1]
                found.append((tuple(ids[seen].tolist()), tuple(np.where(numbers == number, labels, I)[seen].tolist())))
    return Counter(found)


def expected(examples):
    return Counter(as_trained(each) for example in examples for each in example["sequences"])


def assert_unshares_to(batch, plain):
    found = unshared(batch, plain["input_ids"].shape[1])
    assert found.keys() == plain.keys()
    for key in plain:
        np.testing.assert_array_equal(found[key], plain[key], key)


def test_the_layout():
    collator = get("causal_lm", length=9, share_prefixes=True)
    tree = collator.convert({"sequences": answered([5, 6], [1], [2, 3])})
    assert collator.size(tree) == {"tokens": 6, "segments": 2}
    batch = collator.fill([[collator.convert(tree), collator.convert({"input_ids": [8, 9]})], []])
    assert spec_mismatch(batch, collator.spec(2)) is None
    assert {key: array[0].tolist() for key, array in batch.items()} == {
        "input_ids": [5, 6, 1, 6, 2, 3, 8, 9, 0],
        "labels": [I, I, 1, I, 2, 3, I, 9, I],
        "position_ids": [0, 1, 2, 1, 2, 3, 0, 1, 0],
        "sequence_ids": [1, 1, 1, 2, 2, 2, 3, 3, 0],
        "subtree_ends": [6, 3, 3, 6, 6, 6, 8, 8, 9],
        "row_mask": True,
    }
    assert (batch["subtree_ends"][1] == 9).all()
    shown = [(name, ids.tolist(), loss.tolist()) for name, (ids, loss) in readback.sequences(collator, tree)]
    assert shown == [("1", [5, 6, 1], [0, 0, 1]), ("2", [5, 6, 2, 3], [0, 0, 1, 1])]


@given(st.integers(0, 2**32))
def test_random_trees_are_their_unshared_sequences(seed):
    draw = np.random.default_rng(seed)
    trees = [random_tree(draw) for _ in range(5)]
    for score, tree in enumerate(trees):
        for each in tree:
            count = len(each["input_ids"])
            each |= {"tag": draw.random(count) < 0.1, "score": score, "weight": draw.integers(1, 3)}
            each |= {"loss_weights": draw.integers(4, size=count)} if draw.random() < 0.5 else {}
    options = {"length": 200, "max_segments": 16, "pad_id": 7, **FIELDS}
    plain, sharing = get("causal_lm", **options), get("causal_lm", share_prefixes=True, **options)
    rows = [trees[:2], [], trees[2:]]
    converted = [[sharing.convert({"sequences": tree}) for tree in row] for row in rows]
    batch = sharing.fill(converted)
    apart = plain.fill([[plain.convert(each) for tree in row for each in tree] for row in rows])
    assert_unshares_to(batch, apart)
    assert sum(read_back([batch]).values()) == sum(map(len, trees))
    assert sum(sharing.loss_tokens(each) for row in converted for each in row) == (apart["labels"] != I).sum()


@given(st.integers(0, 2**32))
def test_random_pairs_are_their_unshared_sides(seed):
    draw, pairs = np.random.default_rng(seed), []
    for score in range(3):
        prompt, *answers = (draw.integers(1, 3, draw.integers(1, 5)).tolist() for _ in range(3))
        pair = {"score": score, "weight": score + 1}
        for side, each in zip(("chosen_", "rejected_"), answered(prompt, *answers), strict=True):
            count = len(each["input_ids"])
            each |= {"tag": draw.random(count) < 0.1, "attention_mask": [1] * count}
            pair |= {side + key: value for key, value in each.items()}
        pairs.append(pair)
    options = {"length": 50, "max_pairs": 3, **FIELDS}
    plain, sharing = get("preference", **options), get("preference", share_prefixes=True, **options)
    batch, apart = (each.fill([[*map(each.convert, pairs)], []]) for each in (sharing, plain))
    assert spec_mismatch(batch, sharing.spec(2)) is None
    assert_unshares_to(batch, apart)
    assert sum(sharing.size(sharing.convert(pair))["tokens"] for pair in pairs) == (batch["sequence_ids"] > 0).sum()
    for key, array in plain.to_upstream(apart).items():
        np.testing.assert_array_equal(sharing.to_upstream(batch)[key], array)


def test_a_pair_is_truncated_to_what_fits_with_one_prompt():
    collator = get("preference", length=9, share_prefixes=True)
    pair = {"prompt_ids": [1, 2, 3, 4], "chosen_ids": [5] * 9, "rejected_ids": [6] * 9}
    found = read_back(Pipeline.from_source([pair], collator, batch_size=1, overflow="truncate"))
    assert found == Counter(map(as_trained, answered([1, 2, 3, 4], [5, 5], [6, 6])))


@pytest.mark.parametrize("limits", [{"length": 200}, {"length": 17}, {"length": 40, "max_segments": 2}])
@pytest.mark.parametrize("way", ["list", "bounds", "stream"])
def test_a_tree_that_fits_no_row_is_divided_and_loses_nothing(limits, way):
    examples, collator = records(0), get("causal_lm", share_prefixes=True, **limits)
    if way == "stream":
        batches = list(PackIterDataset(grain.MapDataset.source(examples), collator, batch_size=2, window_rows=4))
    else:
        bounds = {"tokens": [sum(len(s["input_ids"]) for s in each["sequences"]) for each in examples]}
        bounds |= {"segments": [len(each["sequences"]) for each in examples]} if "max_segments" in limits else {}
        pipe = Pipeline.from_source(examples, collator, batch_size=2, sizes=bounds if way == "bounds" else None)
        batches, (source,) = list(pipe), pipe.report().sources
        assert [pipe.loss_tokens(step) for step in range(len(pipe))] == [(b["labels"] != I).sum() for b in batches]
        assert (source.examples, source.split > 0, source.dropped) == (30, limits["length"] < 200, 0)
    assert read_back(batches) == expected(examples)


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_an_overflow_rule_costs_only_the_sequences_that_fit_no_row(overflow):
    examples = records(1)
    pipe = Pipeline.from_source(
        examples, get("causal_lm", length=6, share_prefixes=True), batch_size=2, overflow=overflow
    )
    sequences = [each for example in examples for each in example["sequences"]]
    heads = [as_trained(each, 6) for each in sequences if overflow == "truncate" or len(each["input_ids"]) <= 6]
    kept = [head for head in heads if set(head[1]) != {I}]
    assert read_back(pipe) == Counter(kept)
    assert pipe.report().sources[0].dropped == len(sequences) - len(kept) > 0
    assert sum(map(pipe.loss_tokens, range(len(pipe)))) == sum((batch["labels"] != I).sum() for batch in pipe)


@pytest.mark.parametrize("sizes", [None, [20, 20]])
def test_documents_split_beside_trees_but_no_answer_is_parted_from_its_prompt(sizes):
    tree, document = {"sequences": answered([1, 2], [3, 4], [5, 6], [7])}, {"input_ids": list(range(10, 22))}
    options = {"batch_size": 1, "overflow": "split", "sizes": sizes}
    pipe = Pipeline.from_source([tree, document], get("causal_lm", length=5, share_prefixes=True), **options)
    pieces = [{"input_ids": ids, "labels": ids} for at in (0, 5, 10) for ids in [document["input_ids"][at : at + 5]]]
    assert read_back(pipe) == expected([tree, {"sequences": pieces}])
    with pytest.raises(DataError, match="example 0: found 4 tokens, but a row holds 3"):
        Pipeline.from_source([tree, document], get("causal_lm", length=3, share_prefixes=True), **options)
    with pytest.raises(ConfigError, match="concat"):
        Pipeline.from_source([tree, document], pipe.collator, packing="concat", **options)


@pytest.mark.parametrize("lengths", [(17, 200, 20), (200, 17, 17), (18, 25, 17)])
@pytest.mark.parametrize("overflow", ["error", "split"])
def test_every_sequence_is_trained_once_across_changes_of_length(lengths, overflow):
    examples, position, batches = records(2), None, []
    for stage, length in enumerate(lengths, 1):
        collator = get("causal_lm", length=length, share_prefixes=True)
        pipe = Pipeline.from_source(examples, collator, batch_size=1, overflow=overflow, allow_changes=["length"])
        pipe = pipe.resume(position) if position else pipe
        steps = len(pipe) if stage == len(lengths) else len(pipe) // 2
        batches += [pipe[step] for step in range(steps)]
        position = json.loads(json.dumps(pipe.position(steps)))
    assert read_back(batches) == expected(examples)


@pytest.mark.parametrize("share", [False, True])
def test_answers_stay_together_and_only_the_right_one_has_labels(share):
    collator = get("causal_lm", length=30, max_segments=8, max_answers=3, share_prefixes=share)
    listed = [answered([1, 2], [3], [4], [5]), answered([6, 7], [8], [9]), answered([1, 2], [10], [11])]
    examples = [{"sequences": each, "right_answer": right} for each, right in zip(listed, (1, None, -1), strict=True)]
    converted = [collator.convert(collator.convert(each)) for each in [*examples, {"input_ids": [12, 13]}]]
    batch = collator.fill([converted, []])
    assert spec_mismatch(batch, collator.spec(2)) is None
    assert batch["labels"][batch["labels"] != I].tolist() == [4, 8, 9, 13]
    assert [*map(collator.loss_tokens, converted)] == [1, 2, 0, 1]
    assert batch["answer_labels"][batch["answer_labels"] != I].tolist() == [3, 4, 5, 8, 9, 10, 11, 13]
    assert batch["answer_mask"][0].sum(-1).tolist() == [3, 0, 0, 2, 0, 2, 0, 1]
    assert batch["right_answer"].tolist() == [[1] + [-1] * 7, [-1] * 8]
    narrow = get("causal_lm", length=5, max_segments=8, max_answers=3, share_prefixes=share)
    with pytest.raises(DataError, match=r"example 0: found . tokens, but a row holds 5"):
        Pipeline.from_source(examples, narrow, batch_size=1)


@pytest.mark.parametrize(
    "options",
    [
        {"share_prefixes": True, "wrap": True, "bos_id": 1, "eos_id": 2},
        {"share_prefixes": True, "fim": {"markers": [3, 4, 5]}, "eos_id": 2},
        {"share_prefixes": True, "layout": "maxtext"},
        {"max_answers": 2, "max_segments": 2, "layout": "t5x"},
        {"share_prefixes": True, "token_fields": ["sequence_ids"]},
    ],
)
def test_options_that_cannot_work(options):
    with pytest.raises(ConfigError, match=r"share_prefixes|max_answers|in use already"):
        get("causal_lm", length=16, **options)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"sequences": []}, "one or more examples"),
        ({"sequences": [{"input_ids": [1]}], "input_ids": [1]}, "beside 'sequences'"),
        ({"sequences": [{"input_ids": [1], "score": 1}, {"score": 1}]}, r"sequences\[1\]: .* no 'input_ids'"),
        ({"sequences": [{"input_ids": [1], "score": s} for s in (1, 2)]}, "differ in 'score'"),
        ({"sequences": [{"input_ids": [1], "prompt_mask": [1]}], "score": 1}, "found 'prompt_mask'"),
        ({"sequences": answered([1], [2], [3]), "score": 1, "right_answer": 2}, "from -1 to 1"),
        ({"sequences": answered([1], [2], [3], [4]), "score": 1}, "max_answers is 2"),
    ],
)
def test_bad_records(example, message):
    collator = get("causal_lm", length=16, max_segments=4, max_answers=2, example_fields=["score"])
    with pytest.raises(DataError, match=message):
        Pipeline.from_source([example], collator, batch_size=1)
