"""Counts the attention tiles that long packed rows need, and those of a step's busiest device. It times nothing.

    python benchmarks/tiles.py [LENGTHS.csv] [--rows 8192 32768 131072] [--steps 40]

Where tokamax is installed, its own rule says which tiles run. Elsewhere the same rule is worked out here.
"""

import argparse
import importlib.util
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import corpus
import jax
import numpy as np

import oneshape
from oneshape.planning.balance import TILE, causal_tiles
from oneshape.sharding.jax import JaxLoader

ROWS, DEVICES, LONG_SHARE = 32, 8, 0.3
HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None


def tiles(segment_ids: np.ndarray) -> int:
    """Those of one row. Its ids are made to fall, as `oneshape maxtext` gives them."""
    ids, count = np.where(segment_ids, segment_ids.max() + 1 - segment_ids, 0), len(segment_ids) // TILE
    queries, keys = np.tril_indices(count)
    if not HAS_TOKAMAX:
        low, high = ids.reshape(count, TILE).min(1), ids.reshape(count, TILE).max(1)
        return int(((high[queries] >= low[keys]) & (high[keys] >= low[queries])).sum())
    from tokamax._src.ops.splash_attention import base, splash_attention_kernel

    sizes = {"q_blocks": count, "kv_blocks": count, "bq": TILE, "bkv": TILE}
    blocks = np.arange(count, dtype=np.int32)
    runs = splash_attention_kernel._segment_block_overlap(base.SegmentIds(ids, ids), blocks[:, None], blocks, **sizes)
    return int(np.tril(runs).sum())


def least(costs: np.ndarray) -> float:
    """A bound on the busiest device: the dearest rows share some devices, whose other places hold the cheapest."""
    falling, each = np.sort(costs)[::-1], ROWS // DEVICES
    bounds = [falling.sum() / DEVICES, falling[0] + falling[1 - each :].sum()]
    # Two of the DEVICES + 1 dearest are on one device.
    return max(*bounds, falling[DEVICES - 1 : DEVICES + 1].sum() + falling[2 - each :].sum())


def counted(lengths: np.ndarray, length: int, steps: int) -> list[float]:
    """The share of the causal tiles; the busiest device over the mean, without and with `balance`; and over `least`."""
    mesh = jax.sharding.Mesh(jax.devices()[:DEVICES], ("data",))
    with tempfile.TemporaryDirectory() as folder:
        config = corpus.make_store(Path(folder, "store"), lengths, 2**26)
        pipe = oneshape.Pipeline.from_config(config, collator={"length": length}, batch_size=ROWS)
        with JaxLoader(pipe, mesh, jax.sharding.PartitionSpec("data"), balance=True) as loader:
            batches = (np.asarray(batch["segment_ids"]) for batch in itertools.islice(loader, steps))
            dealt = np.array([[*map(tiles, ids)] for ids in batches])
        costs = np.array([[*map(tiles, pipe[step]["segment_ids"])] for step in range(steps)])
    plain, balanced = (each.reshape(steps, DEVICES, -1).sum(-1).max(-1).sum() for each in (costs, dealt))
    mean = costs.sum() / DEVICES
    return [costs.mean() / causal_tiles(length), plain / mean, balanced / mean, balanced / sum(map(least, costs))]


def with_long_documents(lengths: np.ndarray, length: int) -> np.ndarray:
    """The same tokens in all, of which some are in documents of a quarter of a row up to a whole one."""
    long = np.random.default_rng(0).integers(length // 4, length, int(LONG_SHARE * lengths.sum() / (0.625 * length)))
    return np.append(lengths[: int((1 - LONG_SHARE) * len(lengths))], long)


def main(argv: Sequence[str] | None = None) -> None:
    """Prints a table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lengths", nargs="?", help="a CSV file with the header length,count")
    parser.add_argument("--rows", type=int, nargs="+", default=[8192, 32768, 131072])
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    given = corpus.read_lengths(args.lengths) if args.lengths else corpus.made_up()["long"]
    print(f"By {'tokamax' if HAS_TOKAMAX else 'the rule of tokamax, which is not installed'}:\n")
    print("| Documents | Row | Tiles needed | Busiest device | With `balance` | That ÷ the least possible |")
    print("|---|--:|--:|--:|--:|--:|")
    for length in args.rows:
        count = (args.steps + 2) * ROWS * length / np.average(np.minimum(given[0], length), weights=given[1])
        alone = corpus.draw(given, int(count), length)
        for name, lengths in (("Web pages", alone), ("With long ones", with_long_documents(alone, length))):
            share, *ratios = counted(lengths, length, args.steps)
            print(f"| {name} | {length:,} | {share:.1%} | {' | '.join(f'{each:.3f}' for each in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
