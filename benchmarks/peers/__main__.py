"""oneshape beside other pipelines on one core: reading, the whole way from a text file to the devices, and packing.

make bench-peers [ARGS="--only litdata --only oneshape"]

That runs `python -m peers` with no network, since several peers call cloud services by default.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import corpus
import huggingface_hub
import numpy as np
import orjson
import psutil

from peers.common import EOS, Text

NAMES = {
    "oneshape": "oneshape",
    "litdata": "litdata",
    "megatron": "Megatron",
    "levanter": "Levanter",
    "grain": "Grain",
    "trl": "datasets and TRL",
}
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "4",
    "TOKENIZERS_PARALLELISM": "false",
    **dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), "1"),
    # No telemetry, version check or search for a cloud.
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "LITDATA_DISABLE_VERSION_CHECK"), "1"),
    **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "TPU_SKIP_MDS_QUERY"), "true"),
    "WANDB_MODE": "disabled",
}


def cut(texts: Iterable[str], size: int) -> Iterator[str]:
    return (piece for text in texts for start in range(0, len(text), size) if (piece := text[start:][:size].strip()))


def write_text(root: Path, name: str, texts: Iterable[str], megabytes: float) -> None:
    """Writes NAME.jsonl, and how often it has each id to NAME.npy."""
    with open(path := root / f"{name}.jsonl", "wb") as file:
        for text in texts:
            file.write(orjson.dumps({"text": text}) + b"\n")
            if file.tell() > megabytes * 1e6:
                break
    documents = list(Text(str(path), str(root / "tokenizer"), "fastokens").documents())
    counts = np.bincount(np.concatenate(documents), minlength=EOS + 1)
    np.save(path.with_suffix(".npy"), counts)
    tokens = counts.sum()
    print(f"{name}: {megabytes:g} MB, {tokens / 1e6:.1f} million tokens, {tokens // len(documents)} a document")


def run(python: str, module: str, name: str, root: Path) -> dict[str, Any]:
    """What the module wrote to NAME.json. The peers print much, so their output is shown only after a failure."""
    # Levanter asks the cloud's metadata server for a bucket unless it has this prefix.
    folders = ("MARIN_PREFIX", "DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER", "LITDATA_CACHE_DIR")
    environment = os.environ | ENVIRONMENT | {key: str(root / key.lower()) for key in folders}
    command = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), python, "-m", f"peers.{module}"]
    start = time.perf_counter()
    done = subprocess.run([*command, name, root], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nThe trial of {name} failed.")
    shutil.rmtree(root / name, ignore_errors=True)
    found = json.loads((root / f"{name}.json").read_text())
    print(f"{name} took {time.perf_counter() - start:.0f} s, with {found['versions']}", flush=True)
    return found


def best(rounds: Sequence[Any]) -> Any:
    """Of results with one structure, the greatest of each value."""
    if isinstance(rounds[0], dict):
        return {key: best([each[key] for each in rounds]) for key in rounds[0]}
    return [best(each) for each in zip(*rounds, strict=True)] if isinstance(rounds[0], list) else max(rounds)


def figure(value: float) -> str:
    return f"{value:.{0 if value >= 20 else 1 if value >= 2 else 2}f}"


def print_rates(title: str, heads: dict[str, str], rows: dict[str, dict[str, float]]) -> None:
    """`heads` has the heading for each key of a row. The last line compares oneshape's first row with the others."""
    print(f"\n{title}, in millions of tokens a second:\n")
    print(f"| Pipeline | {' | '.join(heads.values())} |\n|---|{'--:|' * len(heads)}")
    for label, rates in rows.items():
        print(f"| {label} | {' | '.join(figure(rates[key] / 1e6) if key in rates else '' for key in heads)} |")
    ours = [rates for label, rates in rows.items() if label.startswith("oneshape")]
    peers = [rates for label, rates in rows.items() if not label.startswith("oneshape")]
    if ours and peers:
        ratios = (ours[0][key] / max(rates.get(key, 0) for rates in peers) for key in heads)
        print(f"| First row ÷ fastest peer | {' | '.join(map(figure, ratios))} |")


def compare_pipelines(pythons: dict[str, str], megabytes: float, rounds: int, root: Path) -> None:
    (root / "tokenizer").mkdir()
    for file in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(huggingface_hub.hf_hub_download("openai-community/gpt2", file), root / "tokenizer")
    write_text(root, "warm", corpus.prose(1), 1)
    write_text(root, "small", corpus.prose(2), max(1, megabytes / 20))
    write_text(root, "long", corpus.prose(3), megabytes)
    write_text(root, "short", cut(corpus.prose(4), 1000), megabytes / 2)
    results = best([{NAMES[name]: run(pythons[name], "trial", name, root) for name in pythons} for _ in range(rounds)])
    print_rates(
        "Reading",
        {"short": "Short documents", "long": "Long documents", "devices": "Long, onto the devices"},
        {label: rates for found in results.values() for label, rates in found["reading"].items()},
    )
    print_rates(
        "From a text file to the devices",
        {"tokenizers": "With tokenizers", "fastokens": "With fastokens"},
        {name: found["from files"] for name, found in results.items()},
    )


def compare_packers(rounds: int, root: Path) -> None:
    results = best([run(sys.executable, "packers", "packers", root)["packing"] for _ in range(rounds)])
    print("\nPacking, in millions of tokens a second:\n")
    print("| Packer | Short examples | Fill | Long examples | Fill |\n|---|--:|--:|--:|--:|")
    for label, found in results.items():
        print(f"| {label} | {' | '.join(f'{figure(rate / 1e6)} | {fill:.2%}' for rate, fill in found)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=[*NAMES, "packers"], action="append")
    parser.add_argument("--megabytes", type=float, default=160, help="the long text; `tokenizers` gets a twentieth")
    parser.add_argument("--rounds", type=int, default=1, help="runs everything this often, and keeps each best rate")
    parser.add_argument("--levanter-python", required=True, help="the Python that has Levanter")
    arguments = parser.parse_args()
    if any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo"):
        sys.exit("Found a network, and several peers call cloud services by default. Run `make bench-peers`.")
    chosen = arguments.only or [*NAMES, "packers"]
    pythons = dict.fromkeys(NAMES, sys.executable) | {"levanter": arguments.levanter_python}
    with tempfile.TemporaryDirectory() as folder:
        if pythons := {name: python for name, python in pythons.items() if name in chosen}:
            compare_pipelines(pythons, arguments.megabytes, arguments.rounds, Path(folder))
        if "packers" in chosen:
            compare_packers(arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
