"""Small data sets whose tokens name their example, and ways to read batches back."""

import json

import numpy as np

import oneshape


def numbered(lengths, first=0):
    """Examples in which every token is different: token t of example e is 1000 * (e + 1) + t."""
    return [{"input_ids": list(range(1000 * (e + 1), 1000 * (e + 1) + n))} for e, n in enumerate(lengths, first)]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def config_of(folder, records, length=8, batch_size=4, **keys):
    path = write_jsonl(folder / "data.jsonl", records)
    return {
        "sources": [path],
        "collator": {"length": length},
        "batch_size": batch_size,
        "cache": folder / "cache",
    } | keys


def from_list(examples, length=8, batch_size=4, **options):
    collator = oneshape.collators.get("causal_lm", length=length)
    return oneshape.Pipeline.from_source(examples, collator, batch_size=batch_size, **options)


def real_rows(batches):
    """Each row that is not filler, as a list of its segments, each a tuple of tokens."""
    return [
        [tuple(ids[segments == s].tolist()) for s in range(1, segments.max() + 1)]
        for batch in batches
        for ids, segments in zip(
            batch["input_ids"][batch["row_mask"]], batch["segment_ids"][batch["row_mask"]], strict=True
        )
    ]


def segments_of(batches):
    return [segment for row in real_rows(batches) for segment in row]


def tokens_of(batches):
    return sorted(token for segment in segments_of(batches) for token in segment)


def assert_same_batches(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected)
    for step, (one, other) in enumerate(zip(found, expected, strict=True)):
        assert one.keys() == other.keys()
        for key in one:
            np.testing.assert_array_equal(
                np.asarray(one[key]), other[key], err_msg=f"{key} at step {step}", strict=True
            )
