"""What choosing examples on a store costs, and how well `decontaminate` finds copies of a benchmark.

python benchmarks/selection.py [--millions 10 100] [--benchmark FILE.jsonl --text FILE.jsonl]
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import textwrap
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import numpy as np
import pyarrow as pa
from prefixes import print_table
from pyarrow import parquet
from scale import HOST, OPTIONS, in_new_process

from oneshape.assemble import Assembler
from oneshape.config import load_config
from oneshape.prepare.workers import WORKER_ENVIRONMENT, local_workers

CHOOSER = """
import json, sys, time
from oneshape.assemble import Assembler
from oneshape.config import load_config
config, small = json.loads(sys.argv[1])
def peak():
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
def choose(config):
    return [table.members(selection) for _, table, selection in Assembler(load_config(config)).selections("train")]
# The same work on a small store leaves imports and the loading of kernels out of the figures.
choose(small)
before, start = peak(), time.process_time()
choose(config)
print(json.dumps({"seconds": time.process_time() - start, "bytes": peak() - before}))
"""
BOILERPLATE = (
    "Answer the following question step by step, and write the final result on a line of its own after the working.",
    "This work may be copied and shared in any medium, provided that this notice and its makers are named with it.",
)


def stores(count: int, folder: Path) -> dict[str, dict[str, Any]]:
    """A configuration for each way of choosing, over one store. One example in a hundred is excluded."""
    lengths = corpus.draw(corpus.lognormal(4, 0.7), count, 256)
    config = corpus.make_store(folder, lengths, max(2**20, count // 200), named=True) | OPTIONS
    parquet.write_table(pa.table({"record": np.arange(1, count, 100)}), folder / "bad.parquet")
    (path,) = config["sources"]
    sources = {
        "`take`": {"take": count // 2},
        "`exclude`": {"exclude": str(folder / "bad.parquet")},
        "`where` on the length": {"where": {"len(tokens)": {"min": 3}}},
    }
    ways = {name: config | {"sources": [{"path": path} | keys]} for name, keys in sources.items()}
    return ways | {
        "The holdout": config | {"validation": {"holdout": 0.01}},
        "`deduplicate`": config | {"deduplicate": True},
        "": config,
    }


def costs(millions: Sequence[float]) -> None:
    rows: dict[str, list[str]] = {}
    for count in (int(each * 1e6) for each in millions):
        with tempfile.TemporaryDirectory() as folder:
            small, large = stores(1000, Path(folder) / "small"), stores(count, Path(folder) / "large")
            plain = large.pop("")
            for name, config in large.items():
                found = in_new_process(CHOOSER, [config, small[name]])
                rows.setdefault(name, []).extend(
                    [f"{found['seconds'] / count * 1e9:.0f} ns", f"{found['bytes'] / count:.0f}"]
                )
            starts = [
                min(in_new_process(HOST, each)["first"] for _ in range(3))
                for each in (plain, large["`exclude`"] | {"deduplicate": True})
            ]
            print(f"{count:,} examples: a host starts in {starts[0]:.2f} s, and with two choices in {starts[1]:.2f} s.")
    print_table(
        ["For each example", *(f"{what}, {each:g} million" for each in millions for what in ("Time", "Bytes"))], rows
    )


def copies(clean: Callable[[], str]) -> dict[str, Callable[[dict[str, str]], str]]:
    """The ways in which a record is planted."""
    return {
        "The whole record": lambda record: "\n".join(record.values()),
        "The question alone": lambda record: record["question"],
        "In capitals": lambda record: record["question"].upper(),
        "With other spaces and line breaks": lambda record: "\n".join(
            textwrap.wrap(record["question"].replace(" ", "  "), 30)
        ),
        "Inside a document": lambda record: f"{clean()} {record['question']} {clean()}",
        "The answer inside a document": lambda record: f"{clean()}\n{record['answer']}\n{clean()}",
    }


def decontamination(benchmark: str | None, text: str | None, megabytes: float, folder: Path) -> None:
    """Half of the benchmark's records are held against the corpus. The others stand in it as clean documents."""
    draw, prose = random.Random(0), corpus.prose()
    if benchmark:
        records = [json.loads(line) for line in Path(benchmark).read_text().splitlines()]
    else:
        words = (each.split() for each in prose if len(each) > 1000)
        sizes = ((each, draw.randint(10, 60)) for each in itertools.islice(words, 2400))
        records = [
            {"question": " ".join(each[:size]), "answer": " ".join(each[size : 2 * size])} for each, size in sizes
        ]
    tested, others = records[::2], records[1::2]
    pages = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()] if text else []
    documents = {
        "Clean: documents": pages or [next(prose) for _ in range(1000)],
        "Clean: other records of the same kind": [" ".join(each.values()) for each in others],
        "Clean: with the benchmark's boilerplate": [f"{draw.choice(BOILERPLATE)} {next(prose)}" for _ in range(500)],
    }
    ways = copies(partial(draw.choice, documents["Clean: documents"]))
    documents |= {name: [way(each) for each in tested[at :: len(ways)]] for at, (name, way) in enumerate(ways.items())}
    lines = [{"instruction": BOILERPLATE[0], **each} for each in tested]
    lines[0]["question"] = f"{BOILERPLATE[1]} {lines[0]['question']}"
    (folder / "benchmark.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    with open(folder / "corpus.jsonl", "w") as file:
        filler = itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, prose)
        file.writelines(json.dumps({"text": each}) + "\n" for each in itertools.chain(*documents.values(), filler))

    def timed(name: str) -> tuple[np.ndarray, float]:
        keys = {"sources": [folder / "corpus.jsonl"], "tokenizer": "openai-community/gpt2", "cache": folder / name}
        config = load_config(OPTIONS | keys, decontaminate=folder / "benchmark.jsonl")
        assembler, times = Assembler(config, partial(local_workers, count=1)), [time.process_time()]
        table = assembler.table(config.sources_of("train")[0])
        times.append(time.process_time())
        mark = assembler.decontamination.of(table.store, table.needs, "corpus")[0]
        return table.choices.marks.mask(mark, len(table)), (times[1] - times[0]) / (time.process_time() - times[1])

    found, ratio = max(map(timed, ("first", "second")), key=lambda each: each[1])
    parts = np.split(found, np.cumsum([len(each) for each in documents.values()]))
    print_table(
        ["Documents", "Number", "Left out"],
        {name: [f"{len(own):,}", f"{own.mean():.1%}"] for name, own in zip(documents, parts, strict=False)},
    )
    print(f"On {megabytes:.0f} MB, the search runs at {ratio:.1f} times the rate of prepare.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="*", default=[10, 100], help="the numbers of examples")
    parser.add_argument("--benchmark", help="JSON Lines with `question` and `answer`, in place of made-up records")
    parser.add_argument("--text", help="JSON Lines with `text`, as the clean documents")
    parser.add_argument("--megabytes", type=float, default=160, help="the size to which prose fills the corpus up")
    given = parser.parse_args(argv)
    os.environ.update(WORKER_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        decontamination(given.benchmark, given.text, given.megabytes, Path(folder))
    if given.millions:
        costs(given.millions)


if __name__ == "__main__":
    main()
