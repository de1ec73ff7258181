"""Levanter: a `TreeCache` under its default block shuffle, read bare and through its `DataLoader`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import haliax
import jax
import numpy as np
from jax.sharding import Mesh
from levanter.data._preprocessor import BatchProcessor
from levanter.data.loader import DataLoader
from levanter.data.sharded_datasource import UrlDataSource
from levanter.data.text.datasets import DEFAULT_LM_DATA_SHUFFLE, CausalLmDataset, TokenSeqDataset
from levanter.store.cache import CacheOptions, TreeCache, build_or_load_cache
from levanter.utils.thread_utils import blocking_wait

from peers.common import EOS, LENGTH, ROWS, TEXTS_A_CALL, Reader, Text, plain_reader

PACKAGES = ("marin-levanter", "jax")
FETCHED_ROWS = 32 * ROWS
"""As many as its DataLoader asks for at once."""


class Encode(BatchProcessor):
    """Stands in for its `BatchTokenizer`, which is slower, cannot use fastokens, and gives other ids."""

    output_exemplar: ClassVar = {"input_ids": np.zeros(0, np.int32)}
    metadata: ClassVar = {}
    num_cpus = 1

    def __init__(self, text: Text) -> None:
        self.text = text

    def __call__(self, batch: Sequence[dict[str, str]]) -> list[dict[str, np.ndarray]]:
        return [{"input_ids": ids.astype(np.int32)} for ids in self.text.encode([each["text"] for each in batch])]


def prepare(text: Text, folder: Path) -> TreeCache:
    return build_or_load_cache(str(folder), UrlDataSource([text.path]), Encode(text), CacheOptions(TEXTS_A_CALL))


def readers(text: Text, folder: Path, mesh: Mesh) -> dict[str, Reader]:
    rows = TokenSeqDataset(prepare(text, folder), LENGTH)
    shuffle = vars(DEFAULT_LM_DATA_SHUFFLE) | {"key": jax.random.PRNGKey(0)}
    shuffled, count = rows.block_shuffle(**shuffle), blocking_wait(rows.async_len()) // ROWS * ROWS

    def bare() -> Iterator[dict[str, np.ndarray]]:
        for first in range(0, count, FETCHED_ROWS):
            found = blocking_wait(shuffled.get_batch(range(first, min(first + FETCHED_ROWS, count))))
            for start in range(0, len(found), ROWS):
                yield {"input_ids": np.stack([row["input_ids"] for row in found[start : start + ROWS]])}

    examples = CausalLmDataset(rows, haliax.Axis("position", LENGTH), eos_id=EOS).block_shuffle(**shuffle)
    loader = DataLoader(examples, ROWS, mesh=mesh, axis_resources={"batch": "data"})

    def loaded() -> Iterator[dict[str, Any]]:
        for batch in loader:
            yield {"tokens": batch.tokens, "loss_weight": batch.loss_weight, "segment_ids": batch.attn_mask.segment_ids}

    return {
        "Levanter's cache alone": plain_reader(bare, mesh),
        "Levanter's `DataLoader`": Reader(None, loaded, "tokens"),
    }
