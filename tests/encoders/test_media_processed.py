import io
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from media_support import assert_same_batches, examples, processor, write
from tile_processors import tiled, upstream_tokenizer

import oneshape
from oneshape.demo.family import SAMPLES

CONFIGS = Path(__file__).parents[2] / "configs"
FAMILIES = sorted(SAMPLES.keys() - {"causal_lm", "llama", "preference"})


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else np.asarray(value).tolist()


def from_files(folder, family, sources, **keys):
    config = {"sources": sources, "collator": {"name": family, **SAMPLES[family].options}, "cache": str(folder)}
    return oneshape.Pipeline.from_config(config | {"batch_size": 2} | keys)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_of_processed_examples_gives_the_batches_of_from_source(tmp_path, family):
    rng = np.random.default_rng(0)
    made = [SAMPLES[family].example(rng) for _ in range(2 if family == "open_sora_plan" else 7)]
    pipe = from_files(tmp_path, family, [str(write(tmp_path, plain(made)))])
    assert_same_batches(pipe, oneshape.Pipeline.from_source(made, pipe.collator, batch_size=2))


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_arrays_may_be_npy_files_in_parquet_beside_it_or_in_a_tar(tmp_path):
    image = np.arange(3 * 4 * 8, dtype=np.float32).reshape(3, 4, 8)
    plan = [{"type": "text", "enable_cfg": 0}, {"type": "vae_image", "loss": 1}]
    records = [{"sequence_plan": plan, "text_ids_list": [[5, 6]], "image_tensor_list": [npy(image)]}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "data.parquet")
    beside = write(tmp_path, [records[0] | {"image_tensor_list": ["a.npy"]}], {"a.npy": npy(image)})
    for path in (tmp_path / "data.parquet", beside):
        np.testing.assert_array_equal(
            from_files(tmp_path, "bagel", [str(path)])[0]["vae_images"][0, 0, :, :4, :8], image
        )
    (tmp_path / "a.npy").write_bytes(npy(-image))
    assert from_files(tmp_path, "bagel", [str(beside)])[0]["vae_images"].min() == -image.max()

    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        for name, values in {"0.codes.npy": [1, 3, 100, 2], "0.modality.npy": [0, 0, 1, 0]}.items():
            info = tarfile.TarInfo(name)
            info.size = len(npy(values))
            archive.addfile(info, io.BytesIO(npy(values)))
    source = {"path": str(tmp_path / "data.tar"), "columns": {"input_ids": "codes"}}
    assert from_files(tmp_path, "unidisc", [source])[0]["input_ids"][0, :4].tolist() == [1, 3, 100, 2]


def test_a_malformed_example_is_named(tmp_path):
    path = write(tmp_path, [{"input_ids": [1], "modality": [0]}, {"input_ids": [1], "modality": [7]}])
    with pytest.raises(oneshape.DataError, match="line 2: 'modality' holds"):
        from_files(tmp_path, "unidisc", [str(path)])


def test_unidisc_sources_are_mixed_by_weight_and_a_zero_weight_gives_nothing(tmp_path):
    sources = []
    for token, weight in {10: 3, 11: 1, 12: 0}.items():
        records = [{"input_ids": [token] * 32, "modality": [0] * 32}] * 8
        sources.append({"path": str(write(tmp_path, records, name=f"{token}.jsonl")), "weight": weight})
    pipe = from_files(tmp_path, "unidisc", sources, mix={"epoch_rows": 16})
    assert Counter(int(example["input_ids"][0]) for example in examples(pipe)) == {10: 24, 11: 8}


def test_the_path_of_text_imports_nothing_of_media_but_its_keys():
    code = "import sys, oneshape.assemble; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    media = [name for name in loaded if name in ("av", "PIL") or name.startswith("oneshape.media.")]
    assert media == []


def test_text_alone_needs_only_a_tokenizer(tmp_path):
    path = write(tmp_path, [{"text": "abc"}, {"input_ids": [20, 21]}])
    pipe = from_files(tmp_path, "qwen2vl", [str(path)], tokenizer="bytes", shuffle=False, packing="none")
    assert [len(example["input_ids"]) for example in examples(pipe)] == [4, 2]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_configuration_gives_batches(tmp_path, family, monkeypatch):
    monkeypatch.syspath_prepend(CONFIGS / "data")
    path = CONFIGS / f"{family}.yaml"
    config = yaml.safe_load(path.read_text())
    named, swapped = config.get("processor"), {}
    if family in ("vita", "deepseekvl2", "bagel"):
        swapped["tokenizer"] = upstream_tokenizer()
    elif family in ("auto", "gemma3", "gemma4", "paligemma"):
        swapped["processor"] = tiled(family.replace("auto", "llava_onevision"))
    elif named and family not in ("supervised", "whisper"):
        swapped["processor"] = (named if isinstance(named, dict) else {}) | {"name": processor(family)}
    assert ("No test has loaded this model" in path.read_text()) == bool(swapped)
    pipe = oneshape.Pipeline.from_config(path, cache=str(tmp_path), **swapped)
    batch = pipe[0]
    assert pipe.collator.name == family and batch["row_mask"].any()
    assert {key: array.shape for key, array in batch.items()} == {key: spec.shape for key, spec in pipe.spec.items()}
