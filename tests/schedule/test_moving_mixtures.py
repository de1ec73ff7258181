"""Temperatures, ramps, parts of a pass, and weights that the training loop sets."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from steered import Lab, in_order, name_of, on_hosts, saved

from oneshape import ConfigError, PositionError
from oneshape.sharding.jax import JaxLoader
from oneshape.sharding.xla import XlaLoader

EVEN = {name: {"weight": 1} for name in "ab"}


@pytest.fixture
def lab(tmp_path):
    """Each example fills a row."""
    return Lab(tmp_path, a=[8] * 81, b=[8] * 9, c=[8] * 9)


def rows(pipe, steps):
    return Counter(name_of(token) for step in steps for token in pipe[step]["input_ids"][:, 0] if token)


def test_a_temperature_flattens_sizes_or_weights(lab):
    assert rows(lab("ab", mix={"temperature": 2}, epochs=None), range(100)) == {"a": 300, "b": 100}
    pipe = lab({"a": {"weight": 1}, "b": {"weight": 16}}, mix={"temperature": 2}, epochs=None)
    assert rows(pipe, range(100)) == {"a": 80, "b": 320}
    with pytest.raises(PositionError, match=r"allow_changes: \[weights\]"):
        lab({"a": {"weight": 1}, "b": {"weight": 16}}, epochs=None).resume(saved(pipe, 5))


@pytest.mark.parametrize(("key", "unit"), [("start_row", 1), ("start_tokens", 8)])
def test_a_ramp_moves_the_shares_in_a_straight_line(lab, key, unit):
    schedule = [{key: 40 * unit, "ramp": 800 * unit, "weights": {"b": 5}, "only": True}]
    pipe = lab({"a": {"weight": 2}, "b": {"weight": 0}}, mix={"schedule": schedule}, max_tokens=8000)
    counts = [rows(pipe, range(first, first + 50))["b"] for first in (10, 60, 110, 160)]
    assert counts == pytest.approx([25, 75, 125, 175], abs=1)
    assert rows(pipe, range(10)) == {"a": 40} and rows(pipe, range(210, 250)) == {"b": 160}
    assert [stage.first_step for stage in pipe.report().stages] == [0, 10, 210]
    np.testing.assert_equal(pipe.resume(saved(pipe, 77))[3], pipe[80])


@pytest.mark.parametrize(
    ("sources", "later", "message"), [("ab", 200, "a weight for every source"), (EVEN, 50, "the end of the ramp")]
)
def test_a_ramp_needs_weights_and_room(lab, sources, later, message):
    stages = [{"start_row": 10, "ramp": 90, "weights": {"a": 1, "b": 3}}, {"start_row": later, "weights": {"a": 2}}]
    with pytest.raises(ConfigError, match=message):
        lab(sources, mix={"schedule": stages})


@pytest.mark.parametrize(("passes", "expected"), [(0.5, 5), (2.5, 23), (2.0, 18), (0.01, 1)])
def test_max_passes_may_be_a_fraction(lab, passes, expected):
    pipe = lab(EVEN | {"b": {"weight": 1, "max_passes": passes}}, epochs=2)
    assert rows(pipe, range(len(pipe)))["b"] == expected


def jax_loader(pipe):
    return JaxLoader(pipe, jax.make_mesh((2,), ("data",)), jax.P("data"))


@pytest.mark.parametrize("make", [jax_loader, lambda pipe: XlaLoader(pipe, "cpu")], ids=["jax", "torch"])
def test_a_loader_takes_new_weights_at_the_stated_step_and_its_position_carries_them(lab, make):
    def names(batch):
        return "".join(sorted(map(name_of, np.asarray(batch["input_ids"])[:, 0].tolist())))

    loader, seen, states = make(lab(EVEN, epochs=None)), [], []
    for batch in loader:
        if loader.step == 2:
            assert loader.set_weights({"b": np.float32(3)}) == 2
            assert loader.set_weights({"a": 1}, only=True, step=5) == 5
            with pytest.raises(ConfigError, match="next batch is that of 2"):
                loader.set_weights({"a": 1}, step=1)
        assert loader.loss_tokens == 28
        seen.append(names(batch))
        states.append(json.loads(json.dumps(loader.state_dict())))
        if loader.step == 7:
            break
    assert seen == ["aabb"] * 2 + ["abbb"] * 3 + ["aaaa"] * 2
    for step, state in enumerate(states[1:], 2):
        (other := make(lab(EVEN, epochs=None))).load_state_dict(state)
        assert [names(batch) for _, batch in zip(range(step, 7), other, strict=False)] == seen[step:]


def test_set_weights_hold_through_other_changes_and_give_way_to_the_configuration(lab):
    keys = {"epochs": None, "mix": {"schedule": [{"start_row": 80, "weights": {"a": 3}}]}}
    pipe = lab(EVEN, **keys).with_weights({"a": 0}, step=2)
    assert rows(pipe, range(2, 20)) == {"b": 72} and rows(pipe, range(20, 30)) == {"a": 30, "b": 10}
    longer = lab(EVEN, 16, allow_changes=["length"], **keys).resume(saved(pipe, 5))
    assert rows(longer, range(10)) == {"b": 40}
    np.testing.assert_equal(lab(EVEN, 16, **keys).resume(saved(longer, 3))[20], longer[23])
    other = EVEN | {"b": {"weight": 3}}
    with pytest.raises(PositionError, match=r"allow_changes: \[weights\]"):
        lab(other, **keys).resume(saved(pipe, 5))
    assert rows(lab(other, allow_changes=["weights"], **keys).resume(saved(pipe, 5)), range(10)) == {"a": 10, "b": 30}
    assert rows(lab("a", epochs=None, allow_changes=["sources", "weights"]).resume(saved(pipe, 5)), [0]) == {"a": 4}


def test_the_position_does_not_grow_with_the_calls(lab):
    pipe = whole = lab(EVEN, epochs=None)
    for call in range(60):
        pipe = whole.resume(saved(pipe.with_weights({"a": 1 + call / 7}), 1))
    assert len(json.dumps(pipe.position(0))) < 2500


@settings(max_examples=40)
@given(st.data())
def test_batches_and_positions_do_not_depend_on_when_weights_are_set_or_where_the_run_is_resumed(data):
    weights = st.lists(st.sampled_from([0, 0.05, 1, 2.5]), min_size=3, max_size=3).filter(any)
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(
            Path(folder), **{name: data.draw(st.lists(st.integers(2, 12), min_size=3, max_size=20)) for name in "abc"}
        )
        sources = {name: {"weight": weight} for name, weight in zip("abc", data.draw(weights), strict=True)}
        sources = data.draw(st.sampled_from([sources, {name: {} for name in "abc"}]))
        key, unit = data.draw(st.sampled_from([("start_row", 1), ("start_tokens", 7)]))
        stage = {
            key: unit * data.draw(st.integers(1, 70)),
            "weights": dict(zip("abc", data.draw(weights), strict=True)),
        }
        skip = [{"step": data.draw(st.integers(0, 20)), "batches": 2}]
        fresh = lab(sources, epochs=None, mix={"schedule": [stage]}, skip=skip)
        calls = {
            step: dict(zip("abc", data.draw(weights), strict=True))
            for step in data.draw(st.sets(st.integers(0, 12), max_size=5))
        }
        ahead = fresh
        for step in sorted(calls):
            ahead = ahead.with_weights(calls[step], step=step)
        pipe, read = fresh, []
        for step in range(16):
            pipe = pipe.with_weights(calls[step]) if step in calls else pipe
            read += in_order(on_hosts(pipe, data.draw(st.sampled_from([1, 4])), [0]))
            pipe = fresh.resume(saved(pipe, 1))
        assert read == in_order(map(ahead.__getitem__, range(16))) and pipe.position(0) == ahead.position(16)
        cut = data.draw(st.integers(0, 15))
        np.testing.assert_equal(fresh.resume(saved(ahead, cut))[15 - cut], ahead[15])
