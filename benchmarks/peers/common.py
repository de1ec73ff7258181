"""What every pipeline is given: the shape of a batch, the text, the tokenizer and the devices."""

import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import fastokens
import jax
import numpy as np
import orjson
import tokenizers

ROWS, LENGTH = 32, 2048
EOS = 50256
"""GPT-2's last id, which ends each document."""
TEXTS_A_CALL = 256
BY_ROWS = jax.sharding.PartitionSpec("data")


@dataclass(frozen=True)
class Text:
    """A JSON Lines file, the folder of its tokenizer, and the library that runs it: `tokenizers` or `fastokens`."""

    path: str
    tokenizer: str
    engine: str

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The uint16 ids of each text and an EOS, by the fastest call that the library has."""
        loaded = load_engine(self.tokenizer, self.engine)
        if self.engine == "tokenizers":
            return [np.array([*each.ids, EOS], np.uint16) for each in loaded.encode_batch_fast(texts)]
        flat, bounds = loaded.encode_batch_flat(texts)
        ends = np.frombuffer(bounds, np.int64)
        ids = np.insert(np.frombuffer(flat, np.uint32).astype(np.uint16), ends[1:], EOS)
        return [ids[start:stop] for start, stop in itertools.pairwise((ends + np.arange(len(ends))).tolist())]

    def documents(self) -> Iterator[np.ndarray]:
        """The ids of each line."""
        with open(self.path, "rb") as file:
            while lines := list(itertools.islice(file, TEXTS_A_CALL)):
                yield from self.encode([orjson.loads(line)["text"] for line in lines])


@functools.cache
def load_engine(folder: str, engine: str) -> Any:
    library = {"tokenizers": tokenizers, "fastokens": fastokens}[engine]
    return library.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))


class Reader(NamedTuple):
    """Ways to start an epoch of shuffled batches. A batch is a dict of arrays with the ids under `key`."""

    on_host: Callable[[], Iterable[Any]] | None
    on_devices: Callable[[], Iterable[Any]]
    key: str = "input_ids"


def placed(batches: Iterable[dict[str, Any]], mesh: jax.sharding.Mesh) -> Iterator[dict[str, jax.Array]]:
    """For a pipeline with no loader for JAX: one `device_put` of each batch, split by rows."""
    sharding = jax.sharding.NamedSharding(mesh, BY_ROWS)
    for batch in batches:
        yield jax.device_put({key: np.asarray(array) for key, array in batch.items()}, sharding)


def plain_reader(on_host: Callable[[], Iterable[Any]], mesh: jax.sharding.Mesh, key: str = "input_ids") -> Reader:
    return Reader(on_host, lambda: placed(on_host(), mesh), key)


def versions(packages: Iterable[str]) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
