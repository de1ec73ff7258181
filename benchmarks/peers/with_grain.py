"""Grain: a shuffled ArrayRecord file of ids, joined and split into rows. From raw text it writes nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grain
import numpy as np
import orjson
from array_record.python.array_record_module import ArrayRecordWriter
from jax.sharding import Mesh

from peers.common import LENGTH, ROWS, TEXTS_A_CALL, Reader, Text, placed, plain_reader

PACKAGES = ("grain", "array-record")
NO_THREADS = grain.ReadOptions(0, 0)
"""The fastest setting for one core and data in memory."""


def batches(documents: grain.IterDataset) -> grain.IterDataset:
    examples = documents.map(lambda ids: {"input_ids": ids})
    rows = grain.experimental.ConcatThenSplitIterDataset(examples, length_struct={"input_ids": LENGTH})
    return rows.batch(ROWS, drop_remainder=True)


def prepare(text: Text, folder: Path) -> None:
    writer = ArrayRecordWriter(str(folder / "ids.array_record"), "group_size:1,uncompressed")
    for ids in text.documents():
        writer.write(ids.tobytes())
    writer.close()


class Encode(grain.experimental.FlatMapTransform):
    def __init__(self, text: Text) -> None:
        self.text = text

    def flat_map(self, lines: list[bytes]) -> list[np.ndarray]:
        return self.text.encode([orjson.loads(line)["text"] for line in lines])


def from_files(text: Text, folder: Path, mesh: Mesh) -> tuple[Iterable[Any], str]:
    """Grain cannot shuffle a JSON Lines file, so the lines are held in memory."""
    lines = grain.MapDataset.source(Path(text.path).read_bytes().splitlines()).shuffle(0).to_iter_dataset(NO_THREADS)
    documents = grain.experimental.FlatMapIterDataset(lines.batch(TEXTS_A_CALL, batch_fn=list), Encode(text))
    return placed(batches(documents), mesh), "input_ids"


def readers(text: Text, folder: Path, mesh: Mesh) -> dict[str, Reader]:
    options = {"index_storage_option": "in_memory"}
    source = grain.sources.ArrayRecordDataSource(str(folder / "ids.array_record"), reader_options=options)
    documents = grain.MapDataset.source(source).shuffle(0).map(lambda record: np.frombuffer(record, np.uint16))
    return {"Grain": plain_reader(lambda: batches(documents.to_iter_dataset(NO_THREADS)), mesh)}
