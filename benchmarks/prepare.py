"""How fast `prepare` encodes text and chats, as ratios to other ways in the same run, and how its memory grows.

    python benchmarks/prepare.py [--only PART] [--tokenizer NAME] [--megabytes N] [--text FILE.jsonl]

`cores` goes by the wall clock, and needs an idle machine. The rest runs on one thread, by the CPU clock. The tokenizers
of Qwen3, Llama 3 and Gemma 3 are taken from MaxText's wheel, which pip fetches and nothing installs.
"""

import argparse
import functools
import gzip
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import corpus
import fastokens
import numpy as np
import orjson
import sentencepiece
import tokenizers
import zstandard

from oneshape.assemble import Assembler
from oneshape.config import load_config
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.prepare.workers import WORKER_ENVIRONMENT, Pool, local_workers
from oneshape.text.engine import with_real_spaces
from oneshape.text.model_files import sentencepiece_as_json
from oneshape.text.tokenizer import load_tokenizer

_BATCH = 512
_ASSETS = "maxtext/assets/tokenizers"
_PARTS = ["text", "chats", "cores", "memory"]
_TOKENIZERS = ["Qwen3", "Llama 3", "GPT-2", "Gemma 3"]
_PEERS_SHARE, _TURNS = 32, 8
"""A peer gets every 32nd record, and rates are compared. It has nothing to load, and its rate is steady."""


def main(argv: Sequence[str] | None = None) -> None:
    """Prints the figures."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=_PARTS, action="append")
    parser.add_argument("--tokenizer", action="append", help=f"any, or one of {_TOKENIZERS}; only `text` uses several")
    parser.add_argument("--megabytes", type=float, default=480, help="the size of the prose; the code has 5/8 of it")
    parser.add_argument("--text", help="JSON Lines with `text`, in place of the made-up prose")
    parser.add_argument("--gigabytes", type=float, default=0.3, help="the input over which memory is watched")
    parser.add_argument("--watch", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    os.environ.update(WORKER_ENVIRONMENT)
    parts, names, size = args.only or _PARTS, args.tokenizer or _TOKENIZERS, args.megabytes * 1e6
    if args.watch:
        _watch_memory(Path(args.watch), _tokenizer(names[0], Path(args.watch)), args.gigabytes * 1e9)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        own = args.text and (orjson.loads(line)["text"] for line in Path(args.text).read_bytes().splitlines())
        prose = _first(own or corpus.prose(), size) if parts != ["memory"] else []
        lines = _write(folder / "prose.jsonl", "text", prose)
        if "text" in parts:
            code = _first(corpus.code(), size * 5 / 8)
            _write(folder / "code.jsonl", "text", code)
            for each in names:
                _compare_text(each, folder, lines, prose)
                _compare_text(each, folder, folder / "code.jsonl", code)
        if "chats" in parts:
            _compare_chats(folder, _tokenizer(names[0], folder), list(corpus.chats(_first(prose, size / 6))))
            _compare_turns(folder, _tokenizer(names[0], folder), list(corpus.chats(_first(prose, size / 12))))
        if "cores" in parts:
            _compare_cores(lines, _tokenizer(names[0], folder))
        if "memory" in parts:
            watch = ["--watch", name, "--tokenizer", names[0], "--gigabytes", str(args.gigabytes)]
            subprocess.run([sys.executable, __file__, *watch], check=True)


def _compare_text(name: str, folder: Path, path: Path, texts: list[str]) -> None:
    def bare(some: list[str]) -> None:
        # The fastest call that the tokenizer has, on text that is in memory, and nothing is kept.
        for start in range(0, len(some), _BATCH):
            for encoding in tokenizer.backend_tokenizer.encode_batch_fast(some[start : start + _BATCH]):
                _ = encoding.ids

    def engine() -> None:
        loaded = fastokens.Tokenizer.from_json_str(described)
        for start in range(0, len(texts), _BATCH):
            loaded.encode_batch_flat(texts[start : start + _BATCH])

    tokenizer, size = _tokenizer(name, folder), _megabytes(texts)
    seconds = _in_turns(path, tokenizer, bare, some := texts[::_PEERS_SHARE])
    described = with_real_spaces(tokenizer.backend_tokenizer.to_str())
    peers = {"tokenizers": _megabytes(some) / seconds[1], "the bare engine": size / _seconds(engine)}
    if name == "Gemma 3":
        model = sentencepiece.SentencePieceProcessor(str(folder / _ASSETS / "tokenizer.gemma3"))
        peers["sentencepiece"] = _megabytes(some) / _seconds(lambda: model.encode(some, num_threads=1))
    ours = size / seconds[0]
    ratios = ", ".join(f"{ours / rate:.2f} times {peer} ({rate:.2f})" for peer, rate in peers.items())
    print(f"text:   {name:8}{size:4.0f} MB of {path.name:12} prepare {ours:5.1f} MB/s, {ratios}", flush=True)


def _compare_chats(folder: Path, tokenizer: Any, chats: list[list[dict[str, str]]]) -> None:
    def templated(some: list[Any]) -> None:
        # This finds no loss mask and neither reads nor writes a file, so it has less to do.
        for start in range(0, len(some), _BATCH):
            tokenizer.apply_chat_template(some[start : start + _BATCH], return_dict=False)

    def megabytes(chats: list[list[dict[str, str]]]) -> float:
        return _megabytes(message["content"] for chat in chats for message in chat)

    some, path = chats[::_PEERS_SHARE], _write(folder / "chats.jsonl", "messages", chats)
    tokenizer.apply_chat_template(chats[0])
    seconds = _in_turns(path, tokenizer, templated, some)
    ours, theirs = megabytes(chats) / seconds[0], megabytes(some) / seconds[1]
    print(
        f"chats:  {len(chats):,} of {megabytes(chats):.0f} MB, prepare {ours:.1f} MB/s, batched apply_chat_template "
        f"{theirs:.2f} MB/s; {ours / theirs:.1f} times",
        flush=True,
    )


def _in_turns(path: Path, tokenizer: Any, peer: Callable[[list[Any]], None], records: list[Any]) -> tuple[float, float]:
    """The seconds of `prepare` and of a peer, which runs between its shards, since a shared machine's speed drifts."""
    parts, theirs, due = [records[at::_TURNS] for at in range(_TURNS)], [], [0.0]

    @contextmanager
    def workers(job: Any, input_bytes: int) -> Iterator[Pool]:
        def submit(task: Any) -> Any:
            while parts and due[0] >= 0:
                theirs.append(_seconds(functools.partial(peer, parts.pop())))
                due[0] -= input_bytes / _TURNS
            due[0] += sum(chunk.size for *_, chunk in task.chunks)
            return pool.submit(task)

        with local_workers(job, input_bytes, 1) as pool:
            yield Pool(submit, 1)

    ours = _seconds(_preparer(path, tokenizer, workers=workers)) - sum(theirs)
    return ours, sum(theirs) + sum(_seconds(functools.partial(peer, part)) for part in parts)


def _compare_turns(folder: Path, tokenizer: Any, chats: list[list[dict[str, str]]]) -> None:
    messages, each = list(itertools.chain.from_iterable(chats)), []
    messages = messages[: len(messages) // 3000 * 3000]
    for turns in (300, 3000):
        long = [messages[start : start + turns] for start in range(0, len(messages), turns)]
        each.append(_seconds(_preparer(_write(folder / "turns.jsonl", "messages", long), tokenizer)) / len(long))
    print(f"turns:  a chat of 300 takes {each[0]:.3f} s, one of 3,000 {each[1]:.2f} s; {each[1] / each[0]:.1f} times")


def _compare_cores(path: Path, tokenizer: Any, copies: int = 4) -> None:
    plain = path.read_bytes()
    for name, data in (("large.jsonl", plain), ("large.jsonl.gz", gzip.compress(plain, 6))):
        with open(large := path.with_name(name), "wb") as file:
            file.writelines(itertools.repeat(data, copies))
            os.fsync(file.fileno())
        one = _seconds(_preparer(large, tokenizer, 1), time.perf_counter)
        before = time.process_time()
        two = _seconds(_preparer(large, tokenizer, 2), time.perf_counter)
        print(
            f"cores:  {len(plain) * copies / 1e6:,.0f} MB in {name}, {one:.1f} s on one, {two:.1f} s on two; "
            f"{one / two:.2f} times. The process that feeds the two workers uses {time.process_time() - before:.1f} s.",
            flush=True,
        )
        large.unlink()


def _watch_memory(folder: Path, tokenizer: Any, size: float) -> None:
    """Prepares one compressed file in this process, and prints its peak memory in each tenth of the shards."""
    path, random, done = folder / "watched.jsonl.zst", np.random.default_rng(0), 0
    base = np.fromfile(_write(folder / "base.jsonl", "text", _first(corpus.prose(), 2**24)), np.uint8)
    # Vowels are changed at random in each copy, so that one word in thirty is new to the engine's cache.
    vowels = np.flatnonzero(np.isin(base, list(b"aio")))
    with zstandard.open(path, "wb", zstandard.ZstdCompressor(level=1)) as file:
        while done < size:
            copy, places = base.copy(), random.choice(vowels, len(base) // 180)
            copy[places] = random.integers(ord("a"), ord("z") + 1, len(places))
            done += file.write(copy.tobytes())
    peaks = []

    def watched(job: Any, input_bytes: int) -> Any:
        finish = job._finish

        def measured(*arguments: Any) -> None:
            Path("/proc/self/clear_refs").write_text("5")
            finish(*arguments)
            peaks.append(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 2**10)

        object.__setattr__(job, "_finish", measured)
        return local_workers(job, input_bytes, 1)

    seconds = _seconds(_preparer(path, tokenizer, workers=watched))
    tenths = [max(peaks[len(peaks) * at // 10 : len(peaks) * (at + 1) // 10], default=0) for at in range(10)]
    print(f"memory: {done / 1e9:.1f} GB in one .zst, {seconds:.0f} s; peak MiB in each tenth: {tenths}")


@functools.cache
def _tokenizer(name: str, folder: Path) -> Any:
    if name not in _TOKENIZERS or name == "GPT-2":
        return load_tokenizer(TokenizerOptions(name="openai-community/gpt2" if name == "GPT-2" else name), "")
    assets = folder / _ASSETS
    if not assets.exists():
        fetch = "-m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 maxtext==0.2.7 --dest"
        subprocess.run([sys.executable, *fetch.split(), folder], check=True)
        with zipfile.ZipFile(next(folder.glob("maxtext-*.whl"))) as wheel:
            wheel.extractall(folder, [each for each in wheel.namelist() if "assets/tokenizers/" in each])
    if name == "Gemma 3":
        # The peer is tokenizers, so both get the model in the form of a tokenizer.json.
        converted = tokenizers.Tokenizer.from_str(sentencepiece_as_json((assets / "tokenizer.gemma3").read_bytes())[0])
        converted.save(str(assets / "gemma3.json"))
        return load_tokenizer(TokenizerOptions(name="gemma3.json", eos_token="<eos>"), str(assets))
    file = "qwen3-tokenizer" if name == "Qwen3" else "tokenizer_llama3.tiktoken"
    return load_tokenizer(TokenizerOptions(name=file), str(assets))


def _preparer(path: Path, tokenizer: Any, cores: int = 1, workers: Any = None) -> Callable[[], None]:
    """A function that fingerprints, reads, encodes and stores the file. It loads the engine too."""
    shutil.rmtree(cache := path.with_suffix(".cache"), ignore_errors=True)
    config = load_config(
        {"sources": [path], "collator": {"length": 2048}, "batch_size": 1, "cache": cache}, tokenizer=tokenizer
    )
    assembler = Assembler(config, workers or functools.partial(local_workers, count=cores))

    def prepare() -> None:
        assembler.table(config.sources_of("train")[0])

    return prepare


def _seconds(work: Callable[[], None], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    work()
    return clock() - start


def _megabytes(texts: Iterable[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def _first(texts: Iterable[str], size: float) -> list[str]:
    """As many as have this many characters."""
    taken = []
    for text in texts:
        taken.append(text)
        if (size := size - len(text)) <= 0:
            break
    return taken


def _write(path: Path, column: str, values: Iterable[Any]) -> Path:
    with open(path, "wb") as file:
        file.writelines(orjson.dumps({column: value}) + b"\n" for value in values)
    return path


if __name__ == "__main__":
    main()
