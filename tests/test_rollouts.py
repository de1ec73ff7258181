import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oneshape
from oneshape import ConfigError, DataError, pack_rollouts

ROOT = Path(__file__).parent.parent
PROMPTS, GROUPS = [[1, 2, 3], [4, 5]], [[[6], [7, 8]], [[], [9, 10, 11]]]
SHAPE = {"length": 8, "batch_size": 2}


def read_back(packed):
    """For each completion: what its last token sees by the batch's own mask, the positions and the labels of that."""
    found = {}
    for batch in packed:
        numbers = batch["sequence_ids"] if "sequence_ids" in batch else batch["segment_ids"]
        for row, slot in np.argwhere(batch["example_mask"]):
            own = numbers[row] == slot + 1
            last, places = np.flatnonzero(own)[-1], np.arange(len(own))
            seen = (places <= last) & (last < batch["subtree_ends"][row]) if "subtree_ends" in batch else own
            labels = np.where(own, batch["labels"][row], -100)
            index = batch["completion_index"][row, slot]
            assert index not in found
            found[index] = [a[seen].tolist() for a in (batch["input_ids"][row], batch["position_ids"][row], labels)]
    return [found[index] for index in range(len(found))]


def loads(packed):
    return (packed.stacked.get("segment_ids", packed.stacked.get("sequence_ids")) > 0).sum(-1).ravel()


def assert_same(packed, other):
    assert packed.loss_tokens == other.loss_tokens
    assert {k: a.dtype for k, a in packed.stacked.items()} == {k: a.dtype for k, a in other.stacked.items()}
    np.testing.assert_equal(packed.stacked, other.stacked)


def padded(lists, width, left=False, pad=0):
    rows = [[pad] * (width - len(each)) + each if left else each + [pad] * (width - len(each)) for each in lists]
    return np.array(rows)


def tokens(low, high):
    return st.lists(st.integers(0, 3), min_size=low, max_size=high)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(tokens(1, 8), st.lists(tokens(0, 8), max_size=7)), max_size=9).filter(
        lambda groups: any(group for _, group in groups)
    ),
    st.integers(16, 40),
    st.integers(1, 4),
    st.integers(1, 9),
    st.booleans(),
)
def test_every_rollout_stands_once_with_its_values_in_batches_of_one_shape(groups, length, rows, slots, share):
    prompts, completions = zip(*groups, strict=True)
    pairs = [(prompt, completion) for prompt, group in groups for completion in group]
    scores = np.arange(len(pairs)) + 0.5
    old = [[100.0 * index + at for at in range(len(completion))] for index, (_, completion) in enumerate(pairs)]
    options = {"length": length, "batch_size": rows, "max_segments": slots}
    fields = {"example_fields": {"score": scores}, "token_fields": {"old": old}}
    packed = pack_rollouts(prompts, completions, share_prefixes=share, **options, **fields)

    assert read_back(packed) == [[p + c, list(range(len(p + c))), [-100] * len(p) + c] for p, c in pairs]
    assert packed.loss_tokens == sum(len(c) for _, c in pairs) == (packed.stacked["labels"] != -100).sum()
    assert not packed.stacked["old"][packed.stacked["labels"] == -100].any()
    assert np.array_equal(packed.stacked["row_mask"].ravel(), loads(packed) > 0)
    assert [[c.tolist() for c in g] for g in packed.per_token([b["labels"] for b in packed])] == list(completions)
    assert [c.tolist() for group in packed.per_token(packed.stacked["old"]) for c in group] == old
    assert np.array_equal(np.concatenate(packed.per_completion(packed.stacked["score"])), scores)

    fields = {"example_fields": {"score": [1]}, "token_fields": {"old": [[]]}}
    (other,) = pack_rollouts([[1]], [[]], share_prefixes=share, **options, **fields)
    for batch in packed:
        assert {k: (a.shape, a.dtype) for k, a in batch.items()} == {k: (a.shape, a.dtype) for k, a in other.items()}
        assert ("segment_ids" in batch) != share
    tight = oneshape.pack([[len(p + c), 1] for p, c in pairs], [length, slots])
    assert len(packed) <= -(-len(tight) // rows)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_tokens_are_spread_evenly_over_all_rows(share, seed):
    random = np.random.default_rng(seed)
    prompts = [random.integers(1, 99, random.integers(20, 200)) for _ in range(64)]
    groups = [[np.ones(int(min(random.lognormal(4.5, 0.7), 900)), int) for _ in range(8)] for _ in prompts]
    packed = pack_rollouts(prompts, groups, length=4096, batch_size=8, share_prefixes=share)
    used = loads(packed)
    assert len(packed) == -(-used.sum() // (8 * 4096))
    assert used.max() <= (1.1 if share else 1.01) * used.mean()
    if share:
        assert used.sum() <= 1.02 * sum(len(p) - 1 + sum(map(len, g)) + 8 for p, g in zip(prompts, groups, strict=True))


def test_a_group_is_parted_where_it_is_too_large_or_rows_would_stay_empty():
    prompt, group = [list(range(1, 21))], [[[7] * 9] * 8]
    assert loads(pack_rollouts(prompt, group, length=128, batch_size=1, share_prefixes=True)).tolist() == [99]
    assert loads(pack_rollouts(prompt, group, length=80, batch_size=1, share_prefixes=True)).tolist() == [59, 59]
    assert loads(pack_rollouts(prompt, group, length=128, batch_size=4, share_prefixes=True)).tolist() == [39] * 4


def test_equal_prompts_are_shared_wherever_they_stand():
    prompts = [[1, 2, 3], [4, 5], [1, 2, 3], [4, 5]]
    (batch,) = pack_rollouts(prompts, [[6], [7], [8], [9]], length=12, batch_size=1, share_prefixes=True)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 6, 3, 8, 4, 5, 7, 5, 9, 0]]


def test_the_solver_finds_what_dealing_does_not():
    packed = pack_rollouts([[1]] * 5, [[2] * n for n in (2, 2, 1, 1, 1)], length=6, batch_size=2, batches=1)
    assert loads(packed).tolist() == [6, 6]


@pytest.mark.parametrize("share", [False, True])
def test_the_number_of_batches_can_be_fixed(share):
    packed = pack_rollouts(PROMPTS, GROUPS, **SHAPE, batches=3, share_prefixes=share)
    assert packed.stacked["input_ids"].shape == (3, 2, 8)
    assert len(read_back(packed)) == 4
    assert packed.stacked["row_mask"].sum() < 6
    with pytest.raises(DataError, match=r"need 2 batches .* but batches is 1"):
        pack_rollouts(PROMPTS, GROUPS, length=8, batch_size=1, max_segments=2, batches=1, share_prefixes=True)


@pytest.mark.parametrize("share", [False, True])
def test_a_step_with_no_rollouts_has_only_filler(share):
    assert len(pack_rollouts([], [], **SHAPE, share_prefixes=share)) == 0
    fields = {"example_fields": {"a": []}, "token_fields": {"b": []}}
    packed = pack_rollouts([], [], **SHAPE, batches=1, share_prefixes=share, **fields)
    assert (packed.loss_tokens, packed[0]["row_mask"].any(), packed[0]["b"].shape) == (0, False, (2, 8))


def as_torch(array):
    return pytest.importorskip("torch").as_tensor(array)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray, as_torch, np.ndarray.tolist])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("by", ["mask", "lengths"])
@pytest.mark.parametrize("left", [False, True])
def test_padded_arrays_give_what_lists_do(array, grouped, by, left):
    flat = [completion for group in GROUPS for completion in group]
    old = [[-0.5 * token for token in completion] for completion in flat]
    fields = {"example_fields": {"advantages": [1, -1, 2, -2]}, "token_fields": {"old": old}}
    expected = pack_rollouts(PROMPTS, GROUPS, **SHAPE, **fields, share_prefixes=True)

    def shaped(values):
        return array(values.reshape(2, 2, *values.shape[1:]) if grouped else values)

    prompts, completions = np.repeat(padded(PROMPTS, 4, left), 1 if grouped else 2, axis=0), padded(flat, 4)
    marks = [(ids != 0) if by == "mask" else (ids != 0).sum(-1) for ids in (prompts, completions)]
    packed = pack_rollouts(
        array(prompts),
        shaped(completions),
        **{f"prompt_{by}": array(marks[0]), f"completion_{by}": shaped(marks[1])},
        example_fields={"advantages": shaped(np.array([1, -1, 2, -2]))},
        token_fields={"old": shaped(padded(old, 4, pad=np.nan))},
        share_prefixes=True,
        **SHAPE,
    )
    assert_same(packed, expected)
    back = packed.per_token([array(batch["old"]) for batch in packed])
    assert np.array_equal(back, shaped(padded(old, 4)))
    assert np.array_equal(packed.per_completion(packed.stacked["advantages"]), shaped(np.array([1, -1, 2, -2])))


def test_values_may_be_bfloat16_or_have_axes_of_their_own():
    fields = {"example_fields": {"a": jnp.array([1.5, 2], jnp.bfloat16), "b": [[1, 2], [3, 4]]}}
    top = [np.ones((1, 3)), np.full((2, 3), 2)]
    packed = pack_rollouts(PROMPTS, [jnp.array([6]), np.array([7, 8])], **SHAPE, **fields, token_fields={"top": top})
    assert packed.per_completion(jnp.asarray(packed.stacked["a"], jnp.bfloat16)).tolist() == [1.5, 2]
    assert packed.per_completion(packed.stacked["b"]).tolist() == [[1, 2], [3, 4]]
    np.testing.assert_equal(packed.per_token(packed.stacked["top"]), top)


@pytest.mark.parametrize("scores", [[1, 2], [[1], [2]]])
def test_groups_of_one_take_values_in_either_form(scores):
    (batch,) = pack_rollouts(PROMPTS, [[[6]], [[7]]], length=8, batch_size=1, example_fields={"a": scores})
    assert batch["a"][batch["example_mask"]].tolist() == [1, 2]


def test_a_tools_output_is_seen_but_not_learned():
    old = {"old": [[-1, np.nan, -3]]}
    packed = pack_rollouts([[1]], [[2, 3, 4]], **SHAPE, loss_mask=[[1, 0, 1]], token_fields=old)
    assert read_back(packed) == [[[1, 2, 3, 4], [0, 1, 2, 3], [-100, 2, -100, 4]]]
    assert (packed.loss_tokens, packed.per_token(packed.stacked["old"])[0].tolist()) == (2, [-1, 0, -3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"completions": [[[6], [7]], [[8], [9] * 7]]}, r"completion 1 of prompt 1: found 2 tokens .* length to 9"),
        ({"completions": [[6] * 6, [7]]}, "completion 0: found 3 tokens of prompt and 6 of completion"),
        ({"prompts": [[1], []]}, "completion 0 of prompt 1: found an empty prompt"),
        ({"completions": [[6], [7], [8], [9]]}, "found 2 prompts and 4 completions"),
        ({"completions": [[6], [7, -100]]}, "completions: found -100 in completion 1"),
        ({"prompts": [[1], [2**31]]}, "prompts: found 2147483648 in prompt 1"),
        ({"prompts": ["a", "b"]}, "'prompts' is 'a'"),
        ({"prompts": [1, 2]}, "prompts: found 1 for prompt 0"),
        ({"completions": [[0.5], [1.0]]}, "expected a flat list of token ids"),
        ({"example_fields": {"a": [1, 2, np.nan, 4]}}, "a: found nan in completion 0 of prompt 1"),
        ({"example_fields": {"a": [1, 2, 2**24 + 1, 4]}}, "a: found 16777217"),
        ({"example_fields": {"a": [1, 2, 3]}}, "a: found 3 items, expected one for each of 4 completions"),
        ({"example_fields": {"a": [[1], [2, 3, 4]]}}, "a: found 1 items for prompt 0, expected 2"),
        ({"example_fields": {"a": [1, 2]}}, "a: found"),
        ({"token_fields": {"a": [[1], [1], [], [1] * 3]}}, "a: found 1 values for completion 1 of prompt 0"),
        ({"completion_mask": [[1], [1, 1], [], [1, 0, 1]]}, "a 0 between the tokens of completion 1 of prompt 1"),
        ({"completion_mask": [[1], [1, 2], [], [1, 1, 1]]}, "found 2 in completion 1 of prompt 0, expected 0 or 1"),
        ({"completion_lengths": [1, 3, 0, 3]}, "completion_lengths: found 3 in completion 1 of prompt 0"),
        ({"prompt_lengths": [2, 2]}, "on neither side"),
        ({"prompts": [[0, 1, 0], [4, 5]], "prompt_lengths": [2, 2]}, "on both sides"),
        ({"prompts": np.array([[1, 2, 3], [9, 9, 4]]), "pad_id": 9}, "prompt 1: found padding"),
    ],
)
def test_bad_input_is_an_error_that_names_the_rollout(changes, message):
    with pytest.raises(DataError, match=message):
        pack_rollouts(**{"prompts": PROMPTS, "completions": GROUPS, **SHAPE, **changes})


@pytest.mark.parametrize("name", ["labels", "segment_ids", "shifted_labels", "pair_mask", "example_mask"])
def test_a_field_cannot_take_a_name_that_the_losses_read(name):
    with pytest.raises(ConfigError, match="in use already"):
        pack_rollouts(PROMPTS, GROUPS, **SHAPE, share_prefixes=True, example_fields={name: [1, 2, 3, 4]})


def test_values_of_another_shape_are_not_read_back():
    packed = pack_rollouts(PROMPTS, GROUPS, **SHAPE, batches=2)
    for wrong in (packed[0]["labels"], packed.stacked["labels"][..., 1:], [packed[0]["labels"]]):
        with pytest.raises(DataError, match=r"expected 2 that begin with \(2, 8\)"):
            packed.per_token(wrong)


def test_the_grpo_example_learns_and_compiles_once(capsys):
    runpy.run_path(str(ROOT / "examples/grpo_flax.py"))["main"](["--steps", "40"])
    *steps, last = capsys.readouterr().out.splitlines()
    rewards = [float(line.split()[3]) for line in steps]
    assert rewards[0] < 0.2 < 0.6 < rewards[-1]
    assert last == "compilations: 1"


@pytest.mark.parametrize("share", [False, True])
def test_log_probabilities_are_those_of_each_rollout_alone(share):
    from flax import nnx

    from oneshape.sharding.jax import example_log_probs, spread_examples, token_log_probs

    model = runpy.run_path(str(ROOT / "examples/grpo_flax.py"))["Transformer"](nnx.Rngs(0))
    prompts, groups = [[1, 2, 3], [4]], [[[6], [7, 8], []], [[5, 5], [9, 10, 1]]]
    packed = pack_rollouts(prompts, groups, **SHAPE, share_prefixes=share, example_fields={"a": range(5)})

    @nnx.jit
    def outputs(model, batch):
        logits = model(batch)
        return token_log_probs(logits, batch), example_log_probs(logits, batch), spread_examples(batch["a"], batch)

    each, sums, spread = zip(*(outputs(model, batch) for batch in packed), strict=True)
    each, spread = ([c for group in packed.per_token(values) for c in group] for values in (each, spread))
    pairs = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
    ids = padded([p + c for p, c in pairs], 8)
    plain = {"input_ids": ids, "position_ids": np.indices(ids.shape)[1], "segment_ids": np.ones_like(ids)}
    alone = np.asarray(nnx.jit(lambda model: nnx.log_softmax(model(plain)))(model))
    for index, (prompt, completion) in enumerate(pairs):
        expected = [alone[index, len(prompt) - 1 + at, token] for at, token in enumerate(completion)]
        assert each[index] == pytest.approx(expected, abs=1e-5)
        assert np.concatenate(packed.per_completion(sums))[index] == pytest.approx(sum(expected), abs=1e-5)
        assert spread[index].tolist() == [index] * len(completion)
