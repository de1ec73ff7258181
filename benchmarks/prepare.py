"""How fast `prepare` encodes text and chats, as ratios to other ways in the same run, and how its memory grows.

    python benchmarks/prepare.py [--tokenizer NAME] [--megabytes N] [--text FILE.jsonl] [--chats FILE.jsonl]

`cores` takes 40 times the input on all cores, by the wall clock. The rest runs on one thread, by the CPU clock.
"""

import argparse
import inspect
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_BATCH = 512
_PARTS = ["text", "cores", "chats", "memory"]


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Prints the figures and returns the ratios."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a chat template")
    parser.add_argument("--megabytes", type=float, default=4, help="the size of each input")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each way; the fastest counts")
    parser.add_argument("--text", help="JSON Lines with `text`; by default, Python's standard library")
    parser.add_argument("--chats", help="JSON Lines with `messages`; by default, made from the text")
    parser.add_argument("--only", choices=_PARTS, action="append")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if args.peak_of:
        print(_peak_memory(pathlib.Path(args.peak_of), args.tokenizer))
        return {}
    size, ratios = args.megabytes * 2**20, {}
    documents = _records(args.text) if args.text else list(_library_documents(size))
    chats = _records(args.chats) if args.chats else list(_chats(documents))
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        text = _write(folder / "text.jsonl", documents, size)
        for part in args.only or _PARTS:
            if part == "text":
                ratios[part] = _compare_text(text, args.tokenizer, args.repeats)
            elif part == "cores":
                larger = _write(folder / "larger.jsonl", documents, 40 * size)
                ratios[part] = _compare_text(larger, args.tokenizer, 2, cores=len(os.sched_getaffinity(0)))
            elif part == "chats":
                ratios[part] = _compare_chats(_write(folder / "chats.jsonl", chats, size), args.tokenizer, args.repeats)
            else:
                larger = _write(folder / "larger.jsonl", documents, 10 * size)
                ratios[part] = _compare_memory(text, larger, args.tokenizer)
    return ratios


def _compare_text(path: pathlib.Path, name: str, repeats: int, cores: int = 1) -> float:
    prepare, tokenizer = _preparer(path, name, cores)
    texts = [record["text"] for record in _records(path)]

    def bare() -> None:
        # The fastest call that the tokenizer has, on text that is in memory, and nothing is kept.
        for start in range(0, len(texts), _BATCH):
            for encoding in tokenizer.backend_tokenizer.encode_batch_fast(texts[start : start + _BATCH]):
                _ = encoding.ids

    os.environ["TOKENIZERS_PARALLELISM"] = str(cores > 1).lower()
    ours, theirs = _fastest([prepare, bare], repeats, time.perf_counter if cores > 1 else time.process_time)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    times = f"prepare {ours:.2f} s, the bare tokenizer {theirs:.2f} s"
    print(f"text:   on {cores} core(s), {times}; prepare has {theirs / ours:.2f} of its rate")
    return theirs / ours


def _compare_chats(path: pathlib.Path, name: str, repeats: int) -> float:
    import datasets

    datasets.disable_progress_bars()
    prepare, tokenizer = _preparer(path, name)
    table = datasets.Dataset.from_list(_records(path))

    def mapped(batched: bool) -> None:
        # This finds no loss mask and neither reads nor writes a file, so it has less to do.
        table.map(
            lambda rows: {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)},
            batched=batched,
            remove_columns=table.column_names,
            new_fingerprint="benchmark",
        )

    ours, single, batched = _fastest([prepare, lambda: mapped(False), lambda: mapped(True)], repeats)
    print(
        f"chats:  prepare {ours:.2f} s, datasets.map {single:.2f} s, batched {batched:.2f} s; "
        f"prepare is {single / ours:.2f} and {batched / ours:.2f} times as fast"
    )
    return min(single, batched) / ours


def _compare_memory(small: pathlib.Path, large: pathlib.Path, name: str) -> float:
    command = [sys.executable, __file__, "--tokenizer", name, "--peak-of"]
    peaks = [
        int(subprocess.run([*command, path], check=True, stdout=subprocess.PIPE).stdout) for path in (small, large)
    ]
    print(f"memory: peak {peaks[0]} MiB, and {peaks[1]} MiB at ten times the input; {peaks[1] / peaks[0]:.2f} times")
    return peaks[1] / peaks[0]


def _peak_memory(path: pathlib.Path, name: str) -> int:
    """The MiB that this process holds at most while it prepares the file."""
    import resource

    prepare, _ = _preparer(path, name)
    status = pathlib.Path("/proc/self/status")
    if status.exists():
        # The peak so far is that of the imports, and would hide a smaller one.
        pathlib.Path("/proc/self/clear_refs").write_text("5")
    prepare()
    if status.exists():
        # Linux lets `ru_maxrss` inherit the parent's peak.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) // 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20


def _preparer(path: pathlib.Path, name: str, cores: int = 1) -> tuple[Callable[[], None], Any]:
    """A function that reads, encodes and stores the file anew; and the tokenizer."""
    from oneshape.assemble import Assembler
    from oneshape.config import load_config
    from oneshape.prepare.workers import local_workers

    cache = path.with_suffix(".cache")
    keys = {"sources": [str(path)], "tokenizer": name, "collator": {"length": 2048}, "batch_size": 1, "cache": cache}
    config = load_config(keys)
    assembler = Assembler(config, lambda job, size: local_workers(job, size, cores))

    def prepare() -> None:
        assembler.table(config.sources_of("train")[0])
        shutil.rmtree(cache)

    return prepare, assembler.tokenizer


def _fastest(
    ways: Sequence[Callable[[], None]], repeats: int, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """The least time of each way. They take turns, so that all meet the same load."""
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(repeats):
        for way, taken in zip(ways, times, strict=True):
            start = clock()
            way()
            taken.append(clock() - start)
    return [min(taken) for taken in times]


def _library_documents(size: float) -> Iterator[dict[str, Any]]:
    for path in sorted(pathlib.Path(inspect.getfile(argparse)).parent.glob("*.py")):
        text = path.read_text(encoding="utf-8", errors="replace")
        yield from ({"text": text[start : start + 2500]} for start in range(0, len(text), 2500))
        if (size := size - len(text)) < 0:
            return


def _chats(documents: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each document as two questions and two answers."""
    for document in documents:
        text = document["text"]
        bounds = [len(text) * tenths // 10 for tenths in (0, 1, 5, 6, 10)]
        turns = zip(itertools.cycle(("user", "assistant")), itertools.pairwise(bounds), strict=False)
        yield {"messages": [{"role": role, "content": text[start:stop].strip()} for role, (start, stop) in turns]}


def _records(path: str | pathlib.Path) -> list[dict[str, Any]]:
    with open(path, "rb") as file:
        return [json.loads(line) for line in file if line.strip()]


def _write(path: pathlib.Path, records: Sequence[dict[str, Any]], size: float) -> pathlib.Path:
    """Writes the records, over and over, until the file has this many bytes."""
    with open(path, "wb") as file:
        for record in itertools.cycle(records):
            file.write(json.dumps(record).encode() + b"\n")
            if file.tell() >= size:
                break
    return path


if __name__ == "__main__":
    main()
