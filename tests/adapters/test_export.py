"""`oneshape export`, read back with Grain and a decoder of protobuf's wire format that knows no schema."""

import json

import grain
import numpy as np
import pytest
import yaml
from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf import empty_pb2, unknown_fields
from ml_dtypes import bfloat16
from store_support import configuration, documents, jsonl

import oneshape
from oneshape import cli
from oneshape.adapters.export import export_rows
from oneshape.collators import Collator
from oneshape.core.spec import ArraySpec
from oneshape.fs.folder import Folder


def fields(raw):
    return [(f.field_number, f.data) for f in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(raw))]


def varints(raw):
    numbers, number, shift = [], 0, 0
    for byte in raw:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number - (number >> 63 << 64))
            number = shift = 0
    return numbers


def decode(record):
    """Example.features = 1; Features.feature = 1; an entry's key = 1, value = 2; float_list = 2, int64_list = 3."""
    features = {}
    for _, entry in fields(dict(fields(record))[1]):
        entry = dict(fields(entry))
        ((kind, values),) = fields(entry[2])
        packed = dict(fields(values))[1]
        features[entry[1].decode()] = {2: lambda raw: np.frombuffer(raw, "<f4").tolist(), 3: varints}[kind](packed)
    return features


def exported(folder, split="train"):
    source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.glob(f"{split}-*.array_record"))))
    with source:
        return [decode(source[index]) for index in range(len(source))]


def real_rows(batches):
    return [
        {key: array[row].ravel().tolist() for key, array in batch.items() if key != "row_mask"}
        for batch in batches
        for row in np.flatnonzero(batch["row_mask"])
    ]


def configure(folder, **keys):
    (folder / "data.jsonl").write_text(jsonl(documents(200)))
    (folder / "config.yaml").write_text(yaml.safe_dump(configuration(folder / "data.jsonl", folder, **keys)))
    return str(folder / "config.yaml")


@pytest.mark.parametrize("epochs", [2, None])
def test_the_files_hold_the_real_rows_of_the_run_in_order(tmp_path, capsys, epochs):
    config = configure(tmp_path, epochs=epochs, batch_size=5)
    assert cli.main(["export", config, str(tmp_path / "out")]) == 0
    pipe = oneshape.Pipeline.from_config(config, epochs=epochs or 1)
    rows = real_rows(pipe)
    assert len(rows) < 5 * len(pipe)
    assert exported(tmp_path / "out") == rows
    reader = ArrayRecordReader(str(tmp_path / "out/train-00007-of-00008.array_record"))
    assert "group_size:1," in reader.writer_options_string()
    reader.close()
    assert f"Wrote {len(rows)} rows" in capsys.readouterr().out
    description = json.loads((tmp_path / "out/train.json").read_text())
    assert len(description["files"]) == 8 and description["rows"] == len(rows)
    assert description["features"]["labels"] == {"shape": [64], "dtype": "int32"}


def test_splits_share_a_folder_but_nothing_is_replaced(tmp_path, capsys):
    config, out = configure(tmp_path, validation={"holdout": 0.2}), tmp_path / "out"
    assert cli.main(["export", config, str(out), "--split", "validation"]) == 0
    assert exported(out, "validation") == real_rows(oneshape.Pipeline.from_config(config, split="validation"))
    (out / "train-00000-of-00099.array_record").write_text("earlier")
    before = {path: path.read_bytes() for path in out.iterdir()}
    for split in ("train", "validation"):
        assert cli.main(["export", config, str(out), "--split", split]) == 1
        assert f"{out}/{split}-00000-of-" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before


class Pictures(Collator):
    row_spec = property(lambda self: {"pixels": ArraySpec((2, 3), bfloat16), "real": ArraySpec((), bool)})
    budget = property(lambda self: {"pictures": 1})

    def convert(self, example):
        return example

    def size(self, example):
        return {"pictures": 1}

    def write(self, row, examples):
        row["pixels"][:], row["real"][...] = examples[0]["pixels"], True


def test_floats_and_flags_are_flattened(tmp_path):
    pictures = [{"pixels": np.arange(6).reshape(2, 3) / 4 - n} for n in range(3)]
    pipe = oneshape.Pipeline.from_source(pictures, Pictures(), batch_size=2, shuffle=False)
    description = export_rows(pipe, len(pipe), Folder(str(tmp_path)), "train")
    assert exported(tmp_path) == [{"pixels": p["pixels"].ravel().tolist(), "real": [1]} for p in pictures]
    assert description["features"]["pixels"] == {"shape": [2, 3], "dtype": "bfloat16"}
