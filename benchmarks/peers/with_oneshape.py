"""oneshape: a store, read through `pipe.dataset()` on the host and through `JaxLoader` onto the devices."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

import oneshape
from oneshape.sharding.jax import JaxLoader
from peers.common import BY_ROWS, LENGTH, ROWS, Reader, Text

PACKAGES = ("tokenizers", "fastokens", "jax")


def pipeline(text: Text, folder: Path, packing: str) -> oneshape.Pipeline:
    source = {"path": text.path} | ({"engine": "reference"} if text.engine == "tokenizers" else {})
    config = {"sources": [source], "tokenizer": text.tokenizer, "cache": folder, "packing": packing}
    return oneshape.Pipeline.from_config(config, collator={"length": LENGTH}, batch_size=ROWS)


def prepare(text: Text, folder: Path) -> None:
    pipeline(text, folder, "concat")


def from_files(text: Text, folder: Path, mesh: Mesh) -> tuple[Iterable[Any], str]:
    return JaxLoader(pipeline(text, folder, "concat"), mesh, BY_ROWS), "input_ids"


def readers(text: Text, folder: Path, mesh: Mesh) -> dict[str, Reader]:
    def reader(pipe: oneshape.Pipeline) -> Reader:
        dataset = pipe.dataset()
        return Reader(lambda: map(dataset.__getitem__, range(len(pipe))), partial(JaxLoader, pipe, mesh, BY_ROWS))

    return {f"oneshape, `packing: {each}`": reader(pipeline(text, folder, each)) for each in ("concat", "whole")}
