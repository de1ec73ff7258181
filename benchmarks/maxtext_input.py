"""oneshape beside MaxText's Grain pipeline: one epoch of one ArrayRecord file, from the file to arrays on the device.

make bench-maxtext [CORPUS=documents.jsonl]

Both use the Qwen3 tokenizer in MaxText's wheel and 32 rows a batch. MaxText runs with no worker process.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import corpus
import jax
import numpy as np
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter
from maxtext.configs import pyconfig
from maxtext.input_pipeline import data_processing_utils, input_pipeline_interface
from maxtext.input_pipeline.protos import example_pb2
from maxtext.utils import maxtext_utils
from maxtext.utils.globals import MAXTEXT_ASSETS_ROOT

import oneshape
from oneshape.sharding.jax import JaxLoader

ROWS = 32
TOKENIZER = f"{MAXTEXT_ASSETS_ROOT}/tokenizers/qwen3-tokenizer"
PEERS = {
    "MaxText's defaults": {},
    "MaxText, `use_truncation=false`": {"use_truncation": False},
    "The same, with `best_fit`": {"use_truncation": False, "grain_packing_type": "best_fit"},
    "The same, with `concat_then_split`": {"use_truncation": False, "grain_packing_type": "concat_then_split"},
}


def processor_time() -> float:
    """With that of finished children, since a large file is prepared in several processes."""
    return sum(os.times()[:4])


def write_records(path: Path, texts: list[str]) -> None:
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for text in texts:
        example = example_pb2.Example()
        example.features.feature["text"].bytes_list.value.append(text.encode())
        writer.write(example.SerializeToString())
    writer.close()


def maxtext_settings(path: Path, length: int, **more: Any) -> Any:
    data = {"dataset_type": "grain", "grain_train_files": str(path), "grain_worker_count": 0}
    data |= {"tokenizer_type": "huggingface", "tokenizer_path": TOKENIZER, "add_bos": False}
    machine = {"hardware": "cpu", "skip_jax_distributed_system": True, "jax_cache_dir": "", "log_config": False}
    machine["base_output_directory"] = str(path.parent)
    return pyconfig.initialize([""], **data, **machine, max_target_length=length, per_device_batch_size=ROWS, **more)


def measure(name: str, batches: Iterable[dict[str, jax.Array]], total: int, prepare: float = 0) -> None:
    """Prints a row of the table. The last batch is left out of the fill, as it is short for both."""
    start = processor_time()
    segments = [batch["inputs_segmentation"] for batch in batches]
    spent = processor_time() - start
    # MaxText makes up its last batch with rows whose segment is the pad token's id, which no real segment reaches.
    real = np.array([np.count_nonzero((array > 0) & (array <= array.shape[1])) for array in map(np.asarray, segments)])
    fill, lost = real[:-1].mean() / segments[0].size, 1 - real.sum() / total
    first, later = (1000 * seconds / len(real) for seconds in (prepare + spent, spent))
    print(f"| {name} | {fill:.2%} | {lost:.2%} | {first:.0f} ms | {later:.{0 if later >= 10 else 1}f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", help="JSON Lines with a column `text`; by default, generated prose")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--documents", type=int, default=6000, help="the most that are read")
    arguments = parser.parse_args()
    flags.FLAGS.mark_as_parsed()
    if arguments.corpus:
        with open(arguments.corpus, "rb") as file:
            texts = [json.loads(line)["text"] for line in itertools.islice(file, arguments.documents)]
    else:
        texts = list(itertools.islice(corpus.prose(), arguments.documents))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.array_record")
        write_records(path, texts)
        settings = maxtext_settings(path, arguments.length)
        mesh = maxtext_utils.get_mesh_from_config(settings)
        tokenizer, _ = data_processing_utils.get_tokenizer_and_pad_id(settings)
        total = sum(len(tokenizer.encode(text)) for text in texts)
        print(f"{len(texts):,} documents, {total:,} tokens, rows of {arguments.length:,}\n")
        print("| Pipeline | Fill | Tokens lost | A batch in the first epoch | In later epochs |\n|---|--:|--:|--:|--:|")
        for name, more in PEERS.items():
            settings = maxtext_settings(path, arguments.length, **more)
            measure(name, input_pipeline_interface.create_data_iterator(settings, mesh)[0], total)

        config = {"sources": [str(path)], "tokenizer": tokenizer.tokenizer, "batch_size": ROWS}
        config["collator"] = {"length": arguments.length, "layout": "maxtext"}
        write_records(few := Path(folder, "few.array_record"), texts[:200])
        for packing in ("whole", "concat"):
            # Numba compiles its kernels on first use.
            oneshape.Pipeline.from_config(config, sources=[str(few)], packing=packing, cache=f"{folder}/warm")[0]
            start = processor_time()
            pipe = oneshape.Pipeline.from_config(config, packing=packing, cache=f"{folder}/{packing}")
            prepare = processor_time() - start
            loader = JaxLoader(pipe, mesh, jax.sharding.PartitionSpec("data"))
            measure(f"oneshape, `packing: {packing}`", loader, total, prepare)


if __name__ == "__main__":
    main()
