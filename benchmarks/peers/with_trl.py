"""datasets and TRL: a batched `map`, `pack_dataset` and the collator of `SFTTrainer`.

The trainer's own preparation is slower, since it tokenizes one example at a time and builds the labels in Python.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
from jax.sharding import Mesh
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from peers.common import EOS, LENGTH, ROWS, Reader, Text, plain_reader

PACKAGES = ("datasets", "trl")
ARRAYS = ("input_ids", "labels", "position_ids", "seq_idx")
"""The collator's arrays that have a row for each row of the batch."""

datasets.disable_progress_bars()


def prepare(text: Text, folder: Path) -> None:
    table = datasets.Dataset.from_json(text.path, cache_dir=str(folder))
    table = table.map(lambda batch: {"input_ids": text.encode(batch["text"])}, batched=True, remove_columns="text")
    # Unlike the default strategy, this one loses no token of a long document.
    pack_dataset(table, LENGTH, "bfd_split", {"cache_file_name": str(folder / "packed.arrow")})


def readers(text: Text, folder: Path, mesh: Mesh) -> dict[str, Reader]:
    # Tensors are read several times as fast as lists, which are the default.
    rows = datasets.Dataset.from_file(str(folder / "packed.arrow")).with_format("torch", dtype=torch.int64)
    collator = DataCollatorForLanguageModeling(EOS, pad_to_multiple_of=LENGTH)

    def epoch() -> Iterator[dict[str, Any]]:
        for batch in torch.utils.data.DataLoader(rows, ROWS, shuffle=True, drop_last=True, collate_fn=collator):
            yield {key: batch[key] for key in ARRAYS}

    return {"datasets and TRL": plain_reader(epoch, mesh)}
