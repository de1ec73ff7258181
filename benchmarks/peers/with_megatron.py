"""Megatron Core: an `IndexedDataset`, read by a `GPTDataset` through torch's `DataLoader`."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from jax.sharding import Mesh
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from peers.common import EOS, LENGTH, ROWS, Reader, Text, plain_reader

PACKAGES = ("megatron-core", "torch")


def prepare(text: Text, folder: Path) -> None:
    """Megatron's script for this is not in its package, so this calls the builder that the script calls."""
    builder = IndexedDatasetBuilder(str(folder / "text.bin"), dtype=np.uint16)
    for ids in text.documents():
        builder.add_document(ids, [len(ids)])
    builder.finalize(str(folder / "text.idx"))


def readers(text: Text, folder: Path, mesh: Mesh) -> dict[str, Reader]:
    def reader(reset: bool) -> Reader:
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=LENGTH,
            blend=([str(folder / "text")], None),
            split="1,0,0",
            path_to_cache=str(folder / "indices"),
            # The dataset reads no more of a tokenizer than this.
            tokenizer=SimpleNamespace(eod=EOS, vocab_size=EOS + 1, unique_identifiers={}),
            reset_position_ids=reset,
            reset_attention_mask=False,
            eod_mask_loss=False,
            # By default each row gets a square mask, which fused attention kernels do not need.
            create_attention_mask=False,
        )
        dataset = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()[0]
        return plain_reader(lambda: torch.utils.data.DataLoader(dataset, ROWS, drop_last=True), mesh, "tokens")

    return {"Megatron": reader(False), "Megatron, `reset_position_ids`": reader(True)}
