"""The same inputs give the same examples and rows for as long as the versions of reading, planning and mixing stay.

If a change is meant, raise that version, say so in the changelog, and run this file as a script. It adds the results of
a new version to `versions/results.json`, and never replaces those of one that is there.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml

import oneshape
from oneshape.planning.build import PLANNING
from oneshape.prepare.stores import READING
from oneshape.schedule import mixture

FOLDER = Path(__file__).with_name("versions")
RESULTS = FOLDER / "results.json"


def digest(*values):
    return hashlib.sha256(json.dumps(values, default=np.ndarray.tolist).encode()).hexdigest()[:16]


def reading(cache):
    """For each frozen source: its examples, where they come from, and the hashes that select them."""
    for name, keys in yaml.safe_load((FOLDER / "sources.yaml").read_text()).items():
        pipe = oneshape.Pipeline.from_config(FOLDER / "base.yaml", cache=cache, **keys)
        store = (table := pipe._schedule.sources[0].table).store
        yield name, digest(table.data, *map(store.all_numbers, ("key", "prompt", "record", *sorted_sizes(store))))


def sorted_sizes(store):
    return [name for name in store.names if name.startswith(("size.", "ends."))]


def planning(_):
    """The rows of two epochs, for each way of planning."""
    lengths = [1 + (n * n * 7919 + n) % 61 * (1 + 3 * (n % 17 == 0)) for n in range(400)]
    examples = [{"input_ids": np.arange(length) + 5} for length in lengths]
    noise = {"mask_id": 3, "vocab_size": 999, "special_ids": [5]}
    ways = {
        "whole": ({}, {"overflow": "split"}),
        "truncated": ({}, {"overflow": "truncate", "shuffle": False}),
        "segments": ({"max_segments": 3}, {"overflow": "drop"}),
        "concat": ({}, {"packing": "concat"}),
        "concat with segments": ({"max_segments": 3}, {"packing": "concat"}),
        "none": ({}, {"packing": "none", "overflow": "split"}),
        "masked_lm": (noise, {"overflow": "split"}),
    }
    for name, (options, keys) in ways.items():
        collator = oneshape.collators.get("masked_lm" if options is noise else "causal_lm", length=96, **options)
        schedule = oneshape.Pipeline.from_source(examples, collator, batch_size=1, seed=11, **keys)._schedule
        yield name, digest(schedule.parts(np.arange(2 * schedule.epoch_rows))[0].spans)


def mixing(_):
    for name, limits in (("stages", {}), ("limits", {1: 40, 3: 9})):
        dealt = mixture.Mixture(mixture.Stage(0, (1,) * 5))
        for stage in range(30):
            dealt.follow(mixture.Stage(23 * stage, (900, 70 + stage, stage % 3, 31, 5)), limits)
        yield name, digest(sorted(dealt.locate(np.arange(900)).items()))


KINDS = {f"reading {READING}": reading, f"planning {PLANNING}": planning, f"mixing {mixture.VERSION}": mixing}


@pytest.mark.parametrize("version", KINDS)
def test_the_results_are_those_of_the_version(version, tmp_path):
    assert dict(KINDS[version](tmp_path)) == json.loads(RESULTS.read_text())[version]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        now = {version: dict(results(folder)) for version, results in KINDS.items()}
    RESULTS.write_text(json.dumps(now | json.loads(RESULTS.read_text()), indent=1, sort_keys=True) + "\n")
