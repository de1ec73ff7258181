"""litdata, as it is used for pre-training: `optimize` with a `TokensLoader`, then a shuffled `StreamingDataset`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import litdata
import numpy as np
from jax.sharding import Mesh

from peers.common import LENGTH, ROWS, Reader, Text, plain_reader

PACKAGES = ("litdata", "torch")


def documents(path: str, text: Text) -> Iterator[np.ndarray]:
    yield from text.documents()


def prepare(text: Text, folder: Path) -> None:
    # A forked worker does not import torch again, so imports stay out of the time, as they do for the others.
    options = {"num_workers": 1, "start_method": "fork", "verbose": False, "chunk_size": (LENGTH + 1) * 8012}
    litdata.optimize(
        partial(documents, text=text), [text.path], str(folder), item_loader=litdata.TokensLoader(), **options
    )


def readers(text: Text, folder: Path, mesh: Mesh) -> dict[str, Reader]:
    # The token after a row is its last label. The training step makes the inputs and the labels from the one array.
    blocks = litdata.TokensLoader(block_size=LENGTH + 1)
    dataset = litdata.StreamingDataset(str(folder), item_loader=blocks, shuffle=True)
    # Stacking with NumPy is faster than the default, which makes a tensor of each row.
    loader = litdata.StreamingDataLoader(dataset, batch_size=ROWS, drop_last=True, collate_fn=np.stack)
    return {"litdata": plain_reader(lambda: ({"input_ids": batch} for batch in loader), mesh)}
