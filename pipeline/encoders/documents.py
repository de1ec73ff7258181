"""Plain documents, a batch at a time. Going record by record would take several times as long as the fast tokenizer."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import xxhash

from oneshape.core.examples import Ragged, starts_of
from oneshape.store.shard import Encoded


def document_keys(texts: Sequence[str]) -> np.ndarray | None:
    """The `content_key` of each, or None if one is no valid text."""
    try:
        return np.array([xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in texts], np.int64)
    except UnicodeEncodeError:
        return None


def encoded_documents(keys: np.ndarray, ids: Ragged, notes: dict[str, int]) -> Encoded:
    """What a store takes for documents with these keys and framed ids."""
    data = ids.values.tobytes()
    # These are the bytes that `example_hash` feeds for such a draft.
    hashes = [
        xxhash.xxh3_64_intdigest(b"columnsinput_ids<i4(%d,)%bpayload" % ((stop - start) // 4, data[start:stop]))
        for start, stop in pairwise((4 * starts_of(ids.lengths)).tolist())
    ]
    return Encoded(keys, hashes, {"input_ids": ids}, {}, [None] * len(keys), {"text"}, notes)
