"""How planning, start-up and a host's memory grow with the number of examples, and start-up with that of sources.

python benchmarks/scale.py [--millions 1 10 100] [--sources 200 2000]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import corpus
import numpy as np

import oneshape

LENGTH = 256
OPTIONS = {"collator": {"length": LENGTH}, "batch_size": 32, "epochs": None}

# A new process, as on a host that has just started. Importing is part of the time.
HOST = """
import json, sys, time
start = time.perf_counter()
import oneshape
dataset = oneshape.Pipeline.from_config(json.loads(sys.argv[1])).dataset()
dataset[0]
first = time.perf_counter() - start
seconds = {0: [], 10**9: []}
for step in range(1, 500):
    for origin, taken in seconds.items():
        start = time.perf_counter()
        dataset[origin + step]
        taken.append(time.perf_counter() - start)
private = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon"))
print(json.dumps({"first": first, "private": private * 1024, "near": seconds[0], "far": seconds[10**9]}))
"""

PLANNER = """
import json, sys, time
import oneshape
config = json.loads(sys.argv[1])
# Imports and the loading of kernels are left out of the time.
import oneshape.assemble
oneshape.pack(range(1, 9), 9)
start = time.process_time()
oneshape.Pipeline.from_config(config)
seconds = time.process_time() - start
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"seconds": seconds, "peak": peak * 1024}))
"""


def in_new_process(program: str, config: Any) -> dict[str, Any]:
    return json.loads(subprocess.check_output([sys.executable, "-c", program, json.dumps(config)]))


def measure(millions: float, folder: Path) -> list[float]:
    # Short examples keep the largest store at 4 GB; neither the plan nor a host's start depends on their tokens.
    lengths = corpus.draw(corpus.lognormal(16, 0.7), int(millions * 1e6), LENGTH)
    shard_tokens = max(2**20, int(lengths.sum(dtype="int64")) // 1024)
    config = corpus.make_store(folder, lengths, shard_tokens) | OPTIONS
    planning = in_new_process(PLANNER, config)
    host = min((in_new_process(HOST, config) for _ in range(3)), key=lambda found: found["first"])
    near, far = (statistics.median(host[key]) * 1e6 for key in ("near", "far"))
    return [planning["seconds"], planning["peak"] / 1e6, host["first"], host["private"] / 1e6, near, far]


def measure_mixture(count: int, folder: Path) -> list[float]:
    """Seconds to start on prepared sources of 20 to 60 examples, with weights alone and with `max_passes` too."""
    random, sources = np.random.default_rng(0), []
    for number in range(count):
        path, lengths = folder / f"{number}.jsonl", random.integers(2, LENGTH, random.integers(20, 60))
        path.write_text("".join(json.dumps({"input_ids": [1] * length}) + "\n" for length in lengths))
        sources.append({"path": str(path), "weight": random.uniform(0.01, 1)})
    seconds = []
    for keys in ({}, {"max_passes": 1000}):
        config = OPTIONS | {"sources": [source | keys for source in sources], "cache": str(folder / "cache")}
        start = functools.partial(oneshape.Pipeline.from_config, config)
        # The first start prepares the stores.
        seconds.append(min(timeit.repeat(start, timer=time.process_time, repeat=3, number=1)))
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10, 100], help="the numbers of examples")
    parser.add_argument("--sources", type=int, nargs="+", default=[200, 2000], help="the sizes of the mixtures")
    names = ["examples", "plan s", "plan peak MB", "first batch s", "private MB", "step 0+ us", "step 1e9+ us"]
    given, results = parser.parse_args(argv), []
    print("".join(f"{name:>15}" for name in names))
    for millions in given.millions:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(millions, Path(folder) / "corpus"))
        print(f"{millions * 1e6:15,.0f}" + "".join(f"{value:15.2f}" for value in results[-1]), flush=True)
    print(f"{'last / first':>15}" + "".join(f"{b / a:15.2f}" for a, b in zip(results[0], results[-1], strict=True)))
    print(f"\n{'sources':>15}{'start s':>15}{'max_passes s':>15}")
    for count in given.sources:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{count:15,}" + "".join(f"{value:15.2f}" for value in measure_mixture(count, Path(folder))))


if __name__ == "__main__":
    main()
