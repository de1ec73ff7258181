import bisect
import hashlib
import runpy
from pathlib import Path

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse

from oneshape.planning.solver import pack_histogram
from oneshape.planning.solver.bounds import slot_bound, threshold_bound
from oneshape.planning.solver.greedy import best_fit
from oneshape.planning.solver.programme import on_grid, solve
from oneshape.planning.solver.vector import first_fits

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "packing.py"))


def checked(sizes, counts, budget):
    """The patterns, once they are seen to hold every example once within the budgets."""
    sizes, counts, budget = np.array(sizes).reshape(len(counts), len(budget)), np.array(counts), np.array(budget)
    patterns = pack_histogram(sizes, counts, budget)
    assert all(array.dtype == np.int64 for array in patterns[:4])
    assert (patterns.repeats > 0).all() and (patterns.copies > 0).all() and (np.diff(patterns.offsets) > 0).all()
    owner = np.repeat(np.arange(len(patterns.repeats)), np.diff(patterns.offsets))
    covered, loads = np.zeros_like(counts), np.zeros((len(patterns.repeats), len(budget)), np.int64)
    np.add.at(covered, patterns.classes, patterns.copies * patterns.repeats[owner])
    np.add.at(loads, owner, sizes[patterns.classes] * patterns.copies[:, None])
    np.testing.assert_array_equal(covered, counts)
    assert (loads <= budget).all()
    assert patterns.lower_bound <= rows(patterns)
    return patterns


def packed(examples, *budget):
    return checked(*np.unique(examples, axis=0 if len(budget) > 1 else None, return_counts=True), budget)


def rows(patterns):
    return int(patterns.repeats.sum())


def assert_tight(patterns):
    assert rows(patterns) <= patterns.lower_bound + 1 + patterns.lower_bound // 1000


def with_segments(lengths):
    return np.column_stack([lengths, np.ones_like(lengths)])


def distributions(length, count):
    return {name: np.clip(x, 1, length).astype(np.int64) for name, x in BENCHMARK["generated"](length, count)}


def multimodal(count):
    """Tokens, patches, images and segments."""
    rng = np.random.default_rng(count)
    images = rng.choice(4, count, p=[0.4, 0.4, 0.1, 0.1])
    patches = images * 4 * rng.integers(16, 400, count)
    tokens = np.minimum(1 + rng.lognormal(5.3, 1, count).astype(np.int64) + patches // 4, 4096)
    return np.column_stack([tokens, patches, images, np.ones_like(tokens)])


def plain_best_fit(lengths, length):
    rooms = []
    for size in sorted(lengths, reverse=True):
        place = bisect.bisect_left(rooms, size)
        bisect.insort(rooms, (rooms.pop(place) if place < len(rooms) else length) - size)
    return len(rooms)


def plain_first_fit(examples, budget):
    rooms = np.tile(budget, (len(examples), 1))
    for example in examples:
        rooms[(rooms >= example).all(axis=1).argmax()] -= example
    return int((rooms != budget).any(axis=1).sum())


def optimum(examples, budget):
    """The fewest rows, by trying every subset."""
    subsets = np.arange(1 << len(examples))
    members = subsets[:, None] >> np.arange(len(examples)) & 1
    feasible = subsets[(members @ examples <= budget).all(axis=1)]
    covered, count = np.array([0]), 0
    while covered[-1] != subsets[-1]:
        covered, count = np.unique(covered[:, None] | feasible), count + 1
    return count


def arc_flow(sizes, counts, length):
    """The optimum of the linear relaxation, by HiGHS: rows are paths from 0 to `length`, and examples are arcs."""
    starts, kinds = np.nonzero(np.arange(length)[:, None] + np.append(sizes, 1) <= length)
    ends, arcs = starts + np.append(sizes, 1)[kinds], np.arange(len(starts))

    def incidence(nodes):
        return sparse.csr_array((np.ones(len(arcs)), (nodes, arcs)), shape=(length + 1, len(arcs)))

    flow = (incidence(ends) - incidence(starts))[1:length]
    cover = incidence(kinds)[: len(sizes)]
    return optimize.linprog(starts == 0, A_ub=-cover, b_ub=-counts, A_eq=flow, b_eq=np.zeros(length - 1)).fun


@st.composite
def problems(draw, most_examples, most_budget):
    budget = draw(st.lists(st.integers(1, most_budget), min_size=1, max_size=3))
    example = st.tuples(*(st.integers(0, limit) for limit in budget)).filter(any)
    examples = np.array(draw(st.lists(example, min_size=1, max_size=most_examples)))
    if draw(st.booleans()):
        return with_segments(examples[:, 0] + (examples[:, 0] == 0)), [budget[0], draw(st.integers(1, 5))]
    return examples, budget


def test_no_examples_need_no_rows():
    patterns = pack_histogram(np.zeros((0, 2), np.int64), np.zeros(0, np.int64), np.array([8, 2]))
    assert (rows(patterns), patterns.offsets.tolist(), patterns.lower_bound) == (0, [0], 0)


@settings(max_examples=200)
@given(problems(8, 30))
def test_the_optimum_lies_between_bound_and_rows(problem):
    examples, budget = problem
    patterns = packed(examples, *budget)
    assert patterns.lower_bound <= optimum(examples, budget) <= rows(patterns) <= optimum(examples, budget) + 1


@given(problems(6, 2**62), st.data())
def test_huge_counts_and_budgets_are_covered_exactly(problem, data):
    sizes = np.unique(problem[0], axis=0)
    checked(sizes, [data.draw(st.integers(1, 10**10)) for _ in sizes], problem[1])


@settings(max_examples=200)
@given(
    st.lists(st.integers(1, 997), min_size=1, max_size=8), st.integers(0, 4), st.sampled_from(["split", "up", "down"])
)
def test_every_bound_is_true_on_a_coarse_grid(lengths, limit, rounding):
    sizes, counts = np.unique(lengths, return_counts=True)
    best = optimum(with_segments(np.array(lengths)), [997, limit or 8])
    grid = on_grid(sizes, counts, 997, limit, 1, rounding)
    assert solve(grid, counts, limit, enough=0.0, gap=0.0, work=10**7)[1] <= best
    assert max(threshold_bound(sizes, counts, 997), slot_bound(sizes, counts, 997, limit or 8)) <= best


@settings(max_examples=100)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=200))
def test_never_worse_than_best_fit_decreasing(lengths):
    expected = plain_best_fit(lengths, 100)
    assert rows(best_fit(*np.unique(lengths, return_counts=True), 100, 100)) == expected
    assert rows(packed(lengths, 100)) <= expected


@pytest.mark.parametrize("name", distributions(150, 3))
def test_bound_and_rows_agree_with_highs(name):
    sizes, counts = np.unique(distributions(150, 50_000)[name], return_counts=True)
    relaxed = arc_flow(sizes, counts, 150)
    patterns = checked(sizes, counts, [150])
    assert patterns.lower_bound <= np.ceil(relaxed - 1e-6)
    assert rows(patterns) <= 1.001 * relaxed + 1


@pytest.mark.parametrize(("length", "count"), [(512, 100), (2048, 3000), (131072, 3000), (8192, 200_000)])
def test_distributions_pack_close_to_the_bound(length, count):
    for lengths in distributions(length, count).values():
        assert_tight(packed(lengths, length))


def test_a_hundred_million_examples_of_all_sizes():
    sizes = np.arange(1, 131073)
    assert_tight(checked(sizes, 1 + 10**12 // (sizes + 10_000) ** 2 * 2, [131072]))


def test_a_frequent_size_just_over_a_quarter_of_the_row():
    lengths = np.append(distributions(8192, 20_000)["lognormal, three a row"], np.full(30_000, 2049))
    assert_tight(packed(lengths, 8192))


def test_a_step_has_the_mix_of_lengths_of_a_random_draw():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 200_000).clip(1, 4096).astype(np.int64)
    patterns = packed(lengths, 4096)
    held = np.repeat(np.add.reduceat(patterns.copies, patterns.offsets[:-1]), patterns.repeats)
    in_arrival_order = np.bincount(np.cumsum(lengths) // 4096)
    assert held.std() < 1.5 * in_arrival_order.std()
    assert held.max() < 3 * held.mean()


def test_budgets_that_cannot_bind_change_nothing():
    lengths = distributions(2048, 5000)["lognormal, three a row"]
    alone = packed(lengths, 2048)
    reached = np.add.reduceat(alone.copies, alone.offsets[:-1]).max()
    for other, limit in [(lengths * 0 + 1, 2048), (lengths * 0 + 1, reached), (lengths * 2, 4096), (lengths * 0, 0)]:
        np.testing.assert_equal(tuple(packed(np.column_stack([lengths, other]), 2048, limit)), tuple(alone))
    assert rows(packed(np.column_stack([np.arange(5000) % 7, lengths]), 10**6, 2048)) == rows(alone)


@pytest.mark.parametrize("limit", [2, 3, 6, 8, 16])
def test_a_binding_segment_limit_packs_close_to_the_bound(limit):
    for name in ("lognormal", "heavy tail"):
        assert_tight(packed(with_segments(distributions(1024, 10_000)[name]), 1024, limit))


@pytest.mark.parametrize("budget", [(4096, 6400, 8, 16), (4096, 4800, 4, 6), (16384, 24000, 32, 32)])
def test_vectors_need_no_more_rows_than_first_fit(budget):
    examples = multimodal(600)
    count = rows(packed(examples, *budget))

    sizes, counts = np.unique(examples, axis=0, return_counts=True)
    order = np.argsort((sizes * (1 / np.array(budget))).sum(axis=1), kind="stable")[::-1]
    decreasing = plain_first_fit(np.repeat(sizes[order], counts[order], axis=0), budget)
    assert count <= decreasing == rows(next(first_fits(sizes, counts, np.array(budget))))

    # Grain needs at least one element in a feature, so it gets the examples that have an image.
    examples = examples[examples[:, 2] > 0]
    source = grain.MapDataset.source(
        [{d: np.ones(n, np.int8) for d, n in zip("tpis", x, strict=True)} for x in examples]
    )
    for bins in (8, len(examples)):
        theirs = grain.experimental.FirstFitPackIterDataset(
            source.to_iter_dataset(grain.ReadOptions(0, 0)),
            length_struct=dict(zip("tpis", budget, strict=True)),
            num_packing_bins=bins,
        )
        assert rows(packed(examples, *budget)) <= sum(1 for _ in theirs)


def test_vectors_pack_close_to_the_bound():
    patterns = packed(multimodal(30_000), 4096, 6400, 8, 16)
    assert rows(patterns) <= 1.005 * patterns.lower_bound


def scattered(count, low, high, multiplier):
    """Uneven sizes from arithmetic alone, so that the pins do not hang on NumPy's random streams."""
    noise = np.arange(count) ** 2 * multiplier % 1_000_003
    return low + (noise % (high - low + 1)) * (500 + noise % 501) // 1000


PINNED = {
    "sampled": (scattered(50_000, 1, 900, 7919), [4096], "e2c42ee482d2084e"),
    "exact programme": (scattered(50_000, 30, 70, 7919), [128], "d527bc4a36a634d9"),
    "programme on a grid": (scattered(20_000, 30_000, 80_000, 7919), [131072], "2d1ffc16efa6c470"),
    "segment limit": (with_segments(scattered(20_000, 1, 32, 7919) ** 2), [1024, 5], "d97f2f8cf2b3d30c"),
    "vectors": (
        np.column_stack([scattered(3000, 0, 400, m) + 1 for m in (7919, 104729, 611953)]),
        [900] * 3,
        "8515c38c1937a728",
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_plans_never_change(name):
    """Users' checkpoints count rows of these plans. A change here needs a new version of the plan's format."""
    examples, budget, expected = PINNED[name]
    patterns = packed(examples, *budget)
    numbers = np.concatenate([*patterns[:4], [patterns.lower_bound]]).astype("<i8")
    assert hashlib.sha256(numbers.tobytes()).hexdigest()[:16] == expected


def test_the_benchmark_reads_length_files(tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("length,count\n3,4\n5,4\n20,1\n")
    BENCHMARK["main"]([str(tmp_path / "mine.csv"), "--rows", "8"])
    assert capsys.readouterr().out.splitlines()[2].startswith("| mine | 8 | 5 | 5 | 5 |")
