"""The noise of each objective, against transformers' collator, T5's distribution and the text that went in."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from oneshape import ConfigError, DataError, collators

BOS, EOS, MASK, PRE, SUF, MID = 1, 2, 3, 4, 5, 6
SENTINELS = list(range(999, 899, -1))
MASKED = {"mask_id": MASK, "vocab_size": 100, "special_ids": [BOS, EOS]}
SPANS = {"eos_id": EOS, "span_corruption": {"sentinels": SENTINELS}}
FIM = {"bos_id": BOS, "eos_id": EOS, "fim": {"markers": [PRE, SUF, MID]}}


def filled(collator, ids, count, **more):
    """One row for each of so many seeds."""
    return collator.batch_fn(count)([{"input_ids": ids, "seed": seed, **more} for seed in range(count)])


def test_masking_has_the_statistics_of_transformers():
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    ids = tokenizer("the baker mends \N{SNOWMAN} jars in the market at dawn", "and sells them " * 8)["input_ids"]
    special = np.isin(ids, tokenizer.all_special_ids)
    assert special.sum() == 4
    options = {"mask_id": 103, "vocab_size": len(tokenizer), "special_ids": tokenizer.all_special_ids}
    ours = filled(collators.get("masked_lm", length=len(ids), **options), ids, 4000)
    theirs = DataCollatorForLanguageModeling(tokenizer, return_tensors="np", seed=1)([{"input_ids": ids}] * 4000)

    def tables(batch):
        chosen, inputs = batch["labels"] != -100, batch["input_ids"]
        assert not chosen[:, special].any() and (np.where(chosen, batch["labels"], inputs) == ids).all()
        replaced = (inputs != ids) & (inputs != 103)
        fates = [(~chosen).sum(), (inputs == 103).sum(), replaced.sum(), (chosen & (inputs == ids)).sum()]
        in_a_row = np.bincount(chosen.sum(1).clip(1, 11))[1:]
        neighbours = np.bincount((2 * chosen[:, 1:] + chosen[:, :-1]).ravel())
        return fates, chosen.sum(0)[~special], in_a_row, neighbours, np.bincount(inputs[replaced] // 3053)

    for one, other in zip(tables(ours), tables(theirs), strict=True):
        assert stats.chi2_contingency([one, other]).pvalue > 1e-3
    np.testing.assert_array_equal(ours["mlm_mask"], ours["labels"] != -100)


def test_masking_keeps_to_the_labels_and_the_weights():
    collator = collators.get("masked_lm", length=6, rate=1, loss_weights=True, token_fields=["tag"], **MASKED)
    more = {"labels": [-100, -100, 11, 12, 13], "loss_weights": [1, 1, 2, 0, 3], "tag": [5, 4, 3, 2, 1]}
    batch = filled(collator, [BOS, 10, 11, 12, 13], 1, **more)
    assert batch["labels"].tolist() == [[-100, -100, 11, -100, 13, -100]]
    assert batch["loss_weights"].tolist() == [[0, 0, 2, 0, 3, 0]] and batch["tag"].tolist() == [[5, 4, 3, 2, 1, 0]]


def test_a_rate_of_zero_needs_no_mask_token_and_no_seed():
    batch = collators.get("masked_lm", length=3, rate=0).batch_fn(1)([{"input_ids": [7, 8]}])
    assert batch["input_ids"].tolist() == [[7, 8, 0]] and not batch["mlm_mask"].any()


def uncorrupted(inputs, targets):
    """The text, and whether each of its tokens was hidden."""
    assert inputs[-1] == targets[-1] == EOS
    used = [token for token in inputs if token in SENTINELS]
    assert used == SENTINELS[: len(used)] == [token for token in targets if token in SENTINELS]
    tokens = []
    for token in inputs[:-1]:
        if token not in used:
            tokens.append((token, False))
            continue
        span = itertools.takewhile(lambda each: each not in used, targets[targets.index(token) + 1 : -1])
        tokens += [(each, True) for each in span]
    return tuple(zip(*tokens, strict=True)) or ((), ())


def corrupted(ids, count, length=600, **options):
    spans = {"span_corruption": {"sentinels": SENTINELS, **options}}
    batch = filled(collators.get("seq2seq", length=length, target_length=length, **SPANS | spans), ids, count)
    for inputs, segments, labels in zip(batch["input_ids"], batch["segment_ids"], batch["labels"], strict=True):
        yield inputs[segments > 0].tolist(), labels[labels != -100].tolist()


def test_568_tokens_fill_the_512_and_114_of_t5():
    assert {tuple(map(len, sides)) for sides in corrupted([*range(10, 578), EOS], 5)} == {(512, 114)}


def test_every_mask_with_the_counts_of_t5_is_as_likely():
    # T5 hides 4 of 8 tokens in 2 spans.
    masks = collections.Counter(
        uncorrupted(*sides)[1] for sides in corrupted([*range(10, 18), EOS], 2000, 16, density=0.5, mean_span=2)
    )
    every = itertools.product([False, True], repeat=8)
    assert masks.keys() == {m for m in every if sum(m) == 4 and sum(hidden for hidden, _ in itertools.groupby(m)) == 2}
    assert stats.chisquare(list(masks.values())).pvalue > 1e-3


@given(st.integers(0, 90), st.booleans(), st.floats(0, 1), st.floats(1, 20))
def test_corruption_loses_no_token_and_stays_within_its_room(count, closed, density, mean_span):
    text = list(range(10, 10 + max(count, not closed)))
    options = {"span_corruption": {"sentinels": SENTINELS, "density": density, "mean_span": mean_span}}
    objective = collators.get("seq2seq", length=99, target_length=200, **SPANS | options).needs.objective
    room = objective.room(np.arange(1, 100))
    assert all((np.diff(sizes) >= 0).all() for sizes in room.values())
    for inputs, targets in corrupted(text + [EOS] * closed, 3, 200, density=density, mean_span=mean_span):
        assert list(uncorrupted(inputs, targets)[0]) == text
        at = len(text) + closed - 1
        assert (len(inputs), len(targets)) == (room["tokens"][at] - closed, room["target_tokens"][at])


def test_fim_has_both_orders_at_their_rates_and_cuts_evenly():
    text, options = [10, 11, 12, 13], {"fim": {"markers": [PRE, SUF, MID], "rate": 0.6, "spm_rate": 0.25}}
    expected = collections.Counter({(BOS, *text, EOS, 0, 0, 0): 0.4})
    for cuts in itertools.product(range(5), repeat=2):
        prefix, middle, suffix = np.split(text, sorted(cuts))
        expected[BOS, PRE, *prefix, SUF, *suffix, MID, *middle, EOS] += 0.6 * 0.75 / 25
        expected[BOS, PRE, SUF, *suffix, MID, *prefix, *middle, EOS] += 0.6 * 0.25 / 25
    batch = filled(collators.get("causal_lm", length=9, **FIM | options), [BOS, *text, EOS], 4000)
    found = collections.Counter(map(tuple, batch["input_ids"].tolist()))
    assert found.keys() == expected.keys()
    assert stats.chisquare([found[key] for key in expected], [4000 * p for p in expected.values()]).pvalue > 1e-3
    np.testing.assert_array_equal(batch["labels"], np.where(batch["position_ids"] > 0, batch["input_ids"], -100))


def test_the_noise_of_a_seed_never_changes():
    """A resumed run must get the batches that it would have got."""
    ids = [BOS, *range(10, 22), EOS]
    found = [
        filled(collators.get(name, length=17, **options), ids, 4)["input_ids"][3].tolist()
        for name, options in [
            ("masked_lm", MASKED | {"rate": 0.5, "mask_share": 0.4, "replace_share": 0.4}),
            ("seq2seq", SPANS | {"target_length": 17, "span_corruption": {"sentinels": SENTINELS, "density": 0.5}}),
            ("causal_lm", FIM | {"fim": {"markers": [PRE, SUF, MID], "rate": 1, "spm_rate": 0}}),
        ]
    ]
    assert found == [
        [1, 83, 3, 29, 13, 14, 55, 16, 17, 18, 19, 20, 21, 2, 0, 0, 0],
        [1, 999, 15, 16, 17, 998, 19, 20, 21, 2, 0, 0, 0, 0, 0, 0, 0],
        [1, 4, 10, 11, 12, 5, 17, 18, 19, 20, 21, 6, 13, 14, 15, 16, 2],
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("masked_lm", {}, "needs mask_id"),
        ("masked_lm", MASKED | {"special_ids": None}, "needs special_ids"),
        ("masked_lm", MASKED | {"mask_id": 100}, "vocab_size: found 100"),
        ("masked_lm", MASKED | {"mask_share": 0.95}, "sum of at most 1"),
        ("masked_lm", MASKED | {"max_segments": 2, "example_fields": ["seed"]}, "'seed' has a name that is in use"),
        ("causal_lm", {"token_fields": ["mlm_mask"]}, "name that is in use"),
        ("causal_lm", FIM | {"fim": {}}, "three different markers"),
        ("causal_lm", FIM | {"fim": {"ratio": 1}}, "unknown key 'ratio'"),
        ("causal_lm", FIM | {"eos_id": None}, "Set eos_id"),
        ("causal_lm", FIM | {"wrap": True}, "wrap joins them"),
        ("causal_lm", FIM | {"loss_weights": True}, "fim lays the tokens out anew"),
        ("causal_lm", FIM | {"length": 3}, "no room"),
        ("seq2seq", SPANS | {"target_length": 8, "span_corruption": {}}, "needs sentinels"),
        ("seq2seq", SPANS | {"target_length": 8, "token_fields": ["tag"]}, "span_corruption lays the tokens out anew"),
    ],
)
def test_options_that_cannot_be_served_are_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        collators.get(name, **{"length": 8} | options)


@pytest.mark.parametrize(
    ("name", "options", "example", "message"),
    [
        ("masked_lm", MASKED, {}, "no 'seed'"),
        ("masked_lm", MASKED, {"seed": 0.5}, "'seed' is 0.5"),
        ("masked_lm", MASKED, {"seed": 0, "labels": [-100, 40, -100]}, "is 40, expected -100 or its own token, 11"),
        ("masked_lm", MASKED, {"seed": 0, "token_type_ids": [0, 1, 1]}, "Set token_fields"),
        ("seq2seq", {"target_length": 2}, {"labels": [5, 0], "decoder_attention_mask": [1, 0]}, "does not read"),
        ("causal_lm", FIM, {"seed": 0, "labels": [-100, -100, 12]}, "label -100 on the token 11, but fim"),
        ("seq2seq", {"target_length": 2}, {}, "no 'labels'"),
        ("seq2seq", {"target_length": 2}, {"labels": [-100]}, "found no target"),
        ("seq2seq", {"target_length": 2}, {"labels": [5] * 4}, "4 target_tokens, but a row holds 2"),
    ],
)
def test_examples_that_cannot_be_served_are_refused(name, options, example, message):
    with pytest.raises(DataError, match=message):
        collators.get(name, length=8, **options).batch_fn(1)([{"input_ids": [10, 11, 12], **example}])


def test_seq2seq_has_the_rows_of_seqios_own_illustration():
    examples = [{"input_ids": [7, 8, 5, 1], "labels": [3, 9, 1]}, {"input_ids": [8, 4, 9, 3, 1], "labels": [4, 1]}]
    collator = collators.get("seq2seq", length=10, target_length=7, layout="t5x")
    batch = collator.fill([list(map(collator.convert, examples))])
    assert {key: array[0].tolist() for key, array in batch.items()} == {
        "encoder_input_tokens": [7, 8, 5, 1, 8, 4, 9, 3, 1, 0],
        "encoder_segment_ids": [1, 1, 1, 1, 2, 2, 2, 2, 2, 0],
        "encoder_positions": [0, 1, 2, 3, 0, 1, 2, 3, 4, 0],
        "decoder_target_tokens": [3, 9, 1, 4, 1, 0, 0],
        "decoder_input_tokens": [0, 3, 9, 0, 4, 0, 0],
        "decoder_loss_weights": [1, 1, 1, 1, 1, 0, 0],
        "decoder_segment_ids": [1, 1, 1, 2, 2, 0, 0],
        "decoder_positions": [0, 1, 2, 0, 1, 0, 0],
        "row_mask": True,
    }


def test_seq2seq_has_token_fields_with_the_input_and_weights_with_the_target():
    options = {"token_fields": ["tag"], "loss_weights": True, "decoder_start_token_id": 9, "pad_id": 1}
    collator = collators.get("seq2seq", length=2, target_length=4, **options)
    example = {"input_ids": [5, 6, 7], "tag": [1, 2, 3], "labels": [3, -100, 4, 2, 8], "loss_weights": [1, 1, 2, 3, 4]}
    batch = collator.fill([[collator.truncate(collator.convert(example | {"weight": 2}))]])
    assert batch["tag"].tolist() == [[1, 2]] and batch["loss_weights"].tolist() == [[2, 0, 4, 6]]
    assert batch["decoder_input_ids"].tolist() == [[9, 3, 1, 4]] and batch["labels"].tolist() == [[3, -100, 4, 2]]
