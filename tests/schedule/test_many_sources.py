"""A mixture of many sources costs in proportion to their number."""

import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import numbered, write_jsonl

import oneshape
from oneshape.schedule.mixture import Mixture, Stage
from oneshape.tables.stored import StoredTable


def configuration(folder, count):
    path = write_jsonl(folder / "data.jsonl", numbered([8] * 30))
    sources = [{"path": path, "name": str(number), "weight": 1 + 1 / (number + 1)} for number in range(count)]
    return {"sources": sources, "collator": {"length": 8}, "batch_size": 4, "cache": folder / "cache"}


def calls_in(function):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def test_ten_times_the_sources_take_ten_times_the_calls_to_start_and_resume(tmp_path):
    def start(config):
        pipe = oneshape.Pipeline.from_config(config)
        pipe.resume(pipe.position(3))[0]

    few, many = (configuration(tmp_path, count) for count in (25, 250))
    start(few)
    assert calls_in(lambda: start(many)) < 10.5 * calls_in(lambda: start(few))


def test_a_step_reads_only_the_sources_that_give_it_a_row(tmp_path, monkeypatch):
    pipe, reads, read = oneshape.Pipeline.from_config(configuration(tmp_path, 50)), [], StoredTable.read
    monkeypatch.setattr(StoredTable, "read", lambda *arguments: reads.append(1) or read(*arguments))
    in_order = [pipe[step] for step in range(20)]
    assert len(reads) <= 20 * pipe.batch_size
    # Steps that are read backwards are planned one by one.
    np.testing.assert_equal(in_order, [pipe[step] for step in reversed(range(20))][::-1])


def shares(rows, parts):
    """The definition: the first half of the sources gets its share of the rows to the nearest, and so on within."""
    if len(parts) == 1:
        return [rows]
    half, whole = len(parts) // 2, sum(parts)
    taken = (rows * sum(parts[:half]) + whole // 2) // whole
    return shares(taken, parts[:half]) + shares(rows - taken, parts[half:])


sizes = st.sampled_from([3, 2**10, 2**27, 2**45, 2**70]).flatmap(lambda most: st.integers(1, most))


@given(st.lists(st.tuples(sizes, st.none() | sizes), min_size=1, max_size=9), sizes)
def test_shares_and_limits_are_exact_at_any_magnitude(sources, rows):
    parts, limits = (1, *(part for part, _ in sources)), {at: n for at, (_, n) in enumerate(sources, 1) if n}
    mixture = Mixture(Stage(0, parts))
    assert mixture.consumed(rows) == shares(rows, parts)
    mixture.follow(Stage(0, parts), limits)
    given, whole = mixture.consumed(rows), sum(parts)
    assert sum(given) == rows and all(given[at] <= most for at, most in limits.items())
    # The sources that are not dry share what is left by their quotas.
    for at in sorted(limits, key=lambda at: Fraction(limits[at], parts[at])):
        if rows * parts[at] >= limits[at] * whole:
            rows, whole = rows - limits[at], whole - parts[at]
    for at, count in enumerate(given):
        assert abs(count - min(Fraction(rows * parts[at], whole), limits.get(at, math.inf))) <= 2


@given(st.lists(st.tuples(st.integers(1, 40), st.none() | st.integers(0, 12)), min_size=2, max_size=9))
def test_limits_change_no_row_before_one_is_near_and_every_row_comes_once(sources):
    parts, limits = tuple(part for part, _ in sources), {at: n for at, (_, n) in enumerate(sources) if n is not None}
    free, limited = Mixture(Stage(0, parts)), Mixture(Stage(0, parts))
    limited.follow(Stage(0, parts), limits)
    end = 2000 if limited.end is None else limited.end
    found, given = limited.locate(np.arange(end)), limited.consumed(end)
    assert {at: rows[rows >= 0].tolist() for at, rows in found.items()} == {
        at: list(range(count)) for at, count in enumerate(given) if count
    }
    dry = [int(np.flatnonzero(found[at] >= 0)[-1]) + 1 for at, most in limits.items() if given[at] == most > 0]
    assert set(dry) == {row for row in limited.dry_rows() if row <= end}
    near = min([end, *(most * sum(parts) // parts[at] - 2 * sum(parts) for at, most in limits.items())])
    assert all(limited.consumed(row) == free.consumed(row) for row in range(0, near, 7))


def test_ten_times_the_sources_with_max_passes_take_about_ten_times_the_calls(tmp_path):
    def start(count):
        config = configuration(tmp_path, count)
        config["sources"] = [source | {"max_passes": 2} for source in config["sources"]]
        pipe = oneshape.Pipeline.from_config(config, epochs=None)
        assert len(pipe) == 15 * count and pipe.resume(pipe.position(len(pipe) - 2))[0] and pipe.report()

    start(70)
    assert calls_in(lambda: start(700)) < 13 * calls_in(lambda: start(70))


@pytest.mark.parametrize("keep_cache", [True, False])
def test_replacing_every_source_of_a_position_with_no_first_keys_takes_linear_time(tmp_path, keep_cache):
    def calls(count):
        def make(first, examples):
            paths = (
                write_jsonl(tmp_path / f"{n}.jsonl", numbered([8] * examples, 4 * n))
                for n in range(first, first + count)
            )
            config = {
                "sources": list(paths),
                "collator": {"length": 8},
                "batch_size": count,
                "allow_changes": ["sources"],
            }
            return oneshape.Pipeline.from_config(config, cache=tmp_path / f"cache{count}-{keep_cache or first}")

        position, later = make(0, 2).position(1), make(count, 3)
        position["sources"] = [source | {"first_key": None} for source in position["sources"]]
        return calls_in(lambda: later.resume(position))

    assert calls(20) < 4.4 * calls(5)
