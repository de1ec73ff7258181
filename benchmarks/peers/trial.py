"""Times one pipeline in a process of its own, checks what it delivered, and writes the rates to FOLDER/NAME.json.

python -m peers.trial NAME FOLDER
"""

import gc
import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from peers.common import EOS, ROWS, Text, load_engine, versions

MAY_DROP = 3 * ROWS * 2049
"""A peer leaves out a last batch that is not full, and litdata the last part of a row in each chunk."""
REPEAT_SECONDS, MOST_PASSES = 1.5, 7


class Epoch(NamedTuple):
    tokens: int
    batches: int
    seconds: float


def cpu_seconds() -> float:
    """Of all threads of this process and of its children, running or ended."""
    running = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    return time.process_time() + sum(os.times()[2:4]) + running


def checked_epoch(start: Callable[[], tuple[Iterable[Any], str]], text: Text, may_drop: int) -> Epoch:
    """Raises unless each id came as often as the text has it, but for `may_drop` tokens. The check's time is left out.

    Padding is 0 or EOS, so neither counts. The text has no id 0.
    """
    expected = np.load(Path(text.path).with_suffix(".npy"))
    found, count, checking, begun = np.zeros_like(expected), 0, 0.0, cpu_seconds()
    batches, key = start()
    for batch in batches:
        jax.block_until_ready(batch)
        paused = time.thread_time()
        found += np.bincount(np.asarray(batch[key]).ravel(), minlength=len(found))
        count += 1
        checking += time.thread_time() - paused
    seconds, missing = cpu_seconds() - begun - checking, (expected - found)[1:EOS]
    if missing.min() < 0 or missing.sum() > may_drop:
        extra, lost = -missing.clip(max=0).sum(), missing.clip(min=0).sum()
        raise SystemExit(f"{text.path}: the batches have {extra:,} tokens too many, and lack {lost:,}.")
    return Epoch(int(found[1:EOS].sum()), count, seconds)


def best_rate(start: Callable[[], Iterable[Any]], key: str, text: Text, may_drop: int, on_devices: bool) -> float:
    """Tokens a second in the fastest of a few epochs. A slow reader gets only the epoch that is checked."""
    first = checked_epoch(lambda: (start(), key), text, may_drop)
    seconds = [first.seconds]
    while sum(seconds) < REPEAT_SECONDS and len(seconds) < MOST_PASSES:
        begun = time.process_time()
        count = sum(1 for _ in (map(jax.block_until_ready, start()) if on_devices else start()))
        seconds.append(time.process_time() - begun)
        if count != first.batches:
            raise SystemExit(f"{text.path}: an epoch has {count} batches, and the first had {first.batches}.")
    return first.tokens / min(seconds)


def from_files(side: ModuleType, text: Text, folder: Path, mesh: jax.sharding.Mesh) -> tuple[Iterable[Any], str]:
    """A first epoch on the devices, through the pipeline's first reader."""
    if hasattr(side, "from_files"):
        return side.from_files(text, folder, mesh)
    side.prepare(text, folder)
    reader = next(iter(side.readers(text, folder, mesh).values()))
    return reader.on_devices(), reader.key


def main(name: str, root: Path) -> None:
    side = importlib.import_module(f"peers.with_{name}")
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    results: dict[str, Any] = {"from files": {}, "reading": {}, "versions": versions(side.PACKAGES)}
    may_drop = 0 if name == "oneshape" else MAY_DROP

    def case(file: str, engine: str = "fastokens") -> tuple[Text, Path]:
        (folder := root / name / file).mkdir(parents=True, exist_ok=True)
        return Text(str(root / f"{file}.jsonl"), str(root / "tokenizer"), engine), folder

    # Runs on the text `warm` are not counted: they leave late imports and compilations out of the others.
    for file, engine in (("warm", "fastokens"), ("small", "tokenizers"), ("long", "fastokens")):
        text, folder = case(file, engine)
        # fastokens remembers words, so each run loads it again.
        load_engine.cache_clear()
        gc.collect()
        epoch = checked_epoch(partial(from_files, side, text, folder, mesh), text, may_drop)
        results["from files"][engine] = epoch.tokens / epoch.seconds
    for file in ("warm", "short", "long"):
        text, folder = case(file)
        if not any(folder.iterdir()):
            side.prepare(text, folder)
        for label, reader in side.readers(text, folder, mesh).items():
            rates = {} if file == "warm" else results["reading"].setdefault(label, {})
            if reader.on_host:
                rates[file] = best_rate(reader.on_host, reader.key, text, may_drop, on_devices=False)
            if file != "short":
                rates["devices"] = best_rate(reader.on_devices, reader.key, text, may_drop, on_devices=True)
    (root / f"{name}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
