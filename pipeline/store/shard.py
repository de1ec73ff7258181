"""Encodes some chunks of input into one shard of a store. This is the work that `prepare` spreads over processes."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oneshape.collators import Collator
from oneshape.collators.errors import DataError, StoreError
from oneshape.collators.families.causal_lm import CausalLM
from oneshape.collators.inputs import IGNORE
from oneshape.encoders.base import Encoded, Encoder
from oneshape.prepare import contents
from oneshape.readers.chunk import Chunk, Record
from oneshape.store.array_file import ArrayInfo, ArrayWriter
from oneshape.store.digest import Digest
from oneshape.store.folder import Folder, fingerprint
from oneshape.store.payloads import ENDS, PayloadFile, PayloadWriter
from oneshape.store.remote_column import open_column

_BATCH = 512
LISTED_SKIPS = 1000
"""A shard keeps the reasons for this many skipped records, and the places of all."""


class Task(NamedTuple):
    """The input of one shard: chunks, each with the number and the path of its file, and what those files were."""

    shard: int
    chunks: list[tuple[int, str, Chunk]]
    signatures: dict[str, contents.Signature]


@dataclass(frozen=True)
class ShardJob:
    """What is the same for all shards of a store."""

    folder: Folder
    encoder: Encoder
    collator: Collator
    skip_errors: bool
    storage_options: dict[str, Any] = field(repr=False)

    def __call__(self, task: Task) -> dict[str, Any]:
        """Writes a shard unless it is there. Returns its description, or `error` for the record that stopped it."""
        place = fingerprint([self.folder.name, task.shard, [[file, chunk.size] for file, _, chunk in task.chunks]])
        if (finished := _finished_shard(self.folder, task.shard, place)) is not None:
            return finished
        with ExitStack() as cleanup:
            shard = _ShardWriter(self.folder, task.shard, cleanup)
            last = 0
            for file, path, chunk in task.chunks:
                last = 0
                for records in _batches(chunk, getattr(self.encoder, "records_at_once", _BATCH)):
                    last = records[-1].number
                    good = []
                    for number, result in self._encode(records, path):
                        if isinstance(result, Encoded):
                            good.append((number, result))
                        elif self.skip_errors:
                            shard.skip(file, number, str(result))
                        else:
                            return {"error": [file, number, str(result)]}
                    shard.add(file, good)
            description = shard.finish() | {"end": [task.chunks[-1][0], last]}
        # This file tells a later run to keep the shard, which it must not if the input changed under this one.
        if contents.signatures(list(task.signatures), self.storage_options) == task.signatures:
            self.folder.write_json(shard_file(task.shard, "json"), {"place": place, "shard": description})
        return description

    def _encode(self, records: list[Record], path: str) -> Iterator[tuple[int, Encoded | DataError]]:
        results = iter(self.encoder.encode([value for _, value in records if isinstance(value, dict)], path))
        for number, value in records:
            if value is not None:
                result = value if isinstance(value, DataError) else next(results)
                try:
                    yield number, self._measured(result) if isinstance(result, Encoded) else result
                except DataError as error:
                    yield number, error

    def _measured(self, example: Encoded) -> Encoded:
        if example.sizes is not None:
            return example
        if isinstance(self.collator, CausalLM):
            # Lengths say the rest, so one store serves every row length and layout.
            if "input_ids" not in example.columns or example.payload is not None:
                raise DataError(
                    f"found a record of the kind {example.kind}, which causal_lm cannot take. Use its family."
                )
            if "labels" not in example.columns:
                return example
            return example._replace(
                sizes={"loss_tokens": int(np.count_nonzero(example.columns["labels"][1:] != IGNORE))}
            )
        converted = self.collator.convert(self.encoder.restore(example.columns, example.payload))
        return example._replace(
            sizes=self.collator.size(converted) | {"loss_tokens": self.collator.loss_tokens(converted)}
        )


def shard_file(shard: int, suffix: str) -> str:
    """The name of one of a shard's files."""
    return f"{shard:06d}.{suffix}"


def _finished_shard(folder: Folder, shard: int, place: str) -> dict[str, Any] | None:
    """The description of a shard that an earlier run made for the same place, if all its files are sound."""
    try:
        note = folder.read_json(shard_file(shard, "json"))
        if note is None or note.get("place") != place:
            return None
        description = note["shard"]
        for name, info in description["arrays"].items():
            open_column(folder, [shard_file(shard, f"{name}.npy")], [ArrayInfo(*info)]).verify()
        if description["payload"]:
            PayloadFile(*description["payload"]).verify(folder)
    except StoreError:
        return None
    return description


def _batches(records: Iterable[Record], most: int) -> Iterator[list[Record]]:
    """Batches that are large enough for the tokenizer's threads, and small in memory even if records are huge."""
    batch, weight = [], 0
    for record in records:
        batch.append(record)
        if isinstance(record.value, dict):
            weight += sum(len(value) for value in record.value.values() if isinstance(value, str | bytes | list))
        if len(batch) == most or weight > 2**20:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


class _ShardWriter:
    """A shard has one value an example in `file`, `record`, `key` and each `size.NAME`; `column.NAME` has the arrays of
    all examples end to end, and `ends.NAME` a 0 and then where each ends.
    """

    def __init__(self, folder: Folder, shard: int, cleanup: ExitStack) -> None:
        self._folder, self._shard, self._cleanup = folder, shard, cleanup
        self._arrays: dict[str, ArrayWriter] = {}
        self._payloads: PayloadWriter | None = None
        self._digest = Digest()
        self._kinds: set[str] = set()
        self._reasons: list[str] = []

    def skip(self, file: int, number: int, reason: str) -> None:
        self._array("skipped").append(np.array([file, number]))
        if len(self._reasons) < LISTED_SKIPS:
            self._reasons.append(reason)

    def add(self, file: int, numbered: list[tuple[int, Encoded]]) -> None:
        examples, before = [example for _, example in numbered], self._digest.examples
        self._array("file").append(np.full(len(examples), file))
        self._array("record").append(np.array([number for number, _ in numbered], np.int64))
        self._array("key").append(np.array([example.key for example in examples], np.int64))
        for name in self._names("size.", (example.sizes or () for example in examples)):
            sizes = [(example.sizes or {}).get(name, 0) for example in examples]
            self._array(f"size.{name}", zeros=before).append(np.array(sizes, np.int64))
        for name in self._names("column.", (example.columns for example in examples)):
            arrays = [example.columns.get(name, np.empty(0, np.int32)) for example in examples]
            values = self._array(f"column.{name}", dtype=np.int32)
            ends = values.length + np.cumsum([len(array) for array in arrays], dtype=np.int64)
            self._array(f"ends.{name}", zeros=before + 1).append(ends)
            values.append(np.concatenate([np.empty(0, np.int32), *arrays]))
        for example in examples:
            self._add_payload(example.payload)
            self._kinds.add(example.kind)
            self._digest = self._digest.add({"columns": example.columns, "payload": example.payload})

    def finish(self) -> dict[str, Any]:
        if self._payloads:
            self._array(ENDS).append(np.array(self._payloads.ends))
        return {
            "examples": self._digest.examples,
            "digest": str(self._digest.value),
            "kinds": sorted(self._kinds),
            "reasons": self._reasons,
            "arrays": {name: list(writer.finish()) for name, writer in self._arrays.items()},
            "payload": list(self._payloads.finish()) if self._payloads else None,
        }

    def _add_payload(self, payload: bytes | None) -> None:
        if payload is not None and self._payloads is None:
            self._payloads = PayloadWriter(self._folder, shard_file(self._shard, "array_record"), self._cleanup)
            for _ in range(self._digest.examples):
                self._payloads.append(b"")
        if self._payloads is not None:
            self._payloads.append(payload or b"")

    def _names(self, prefix: str, of_examples: Iterable[Iterable[str]]) -> set[str]:
        known = {name.removeprefix(prefix) for name in self._arrays if name.startswith(prefix)}
        return known.union(itertools.chain.from_iterable(of_examples))

    def _array(self, name: str, *, dtype: type = np.int64, zeros: int = 0) -> ArrayWriter:
        """The writer of an array. One that first appears late starts with `zeros` for the examples before."""
        if name not in self._arrays:
            writer = self._arrays[name] = ArrayWriter(self._folder, shard_file(self._shard, f"{name}.npy"), dtype)
            self._cleanup.callback(writer.discard)
            writer.append(np.zeros(zeros, dtype))
        return self._arrays[name]
