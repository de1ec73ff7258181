"""A user's family brings its own encoder."""

import functools
import importlib
import json
import sys

import numpy as np
import pytest

import oneshape
from oneshape.assemble import Assembler
from oneshape.config import load_config
from oneshape.prepare.workers import local_workers

MODULE = """
from dataclasses import replace

import oneshape
from oneshape.encoders import Draft, Encoder

CausalLM = oneshape.collators.family("causal_lm")


class Bases(Encoder):
    def encode_record(self, record, path):
        if set(record["dna"]) - set("ACGT "):
            raise oneshape.DataError("found another letter, expected A, C, G or T.")
        return [Draft({"input_ids": [1 + "ACGT".index(base) for base in read]}) for read in record["dna"].split()]


class Files(Encoder):
    takes_files = True

    def references(self, record):
        return [record["file"]]

    def encode_record(self, record, path):
        return Draft({}, self.files.read(record["file"], record, path).data)

    def decode(self, columns, stored):
        return {"input_ids": list(stored)}


class Halves(Encoder):
    def encode_record(self, record, path):
        return Draft({"input_ids": [0.5, 1.5]})


class Tokenized(Bases):
    requires = "tokenizer"


class Family(CausalLM):
    encoder = Bases

    @property
    def needs(self):
        return replace(super().needs, encoder=self.encoder)


class OfFiles(CausalLM):
    @property
    def needs(self):
        return replace(super().needs, encoder="genes:Files", cuttable=False, columnar=False)
"""


@pytest.fixture
def genes(tmp_path, monkeypatch):
    (tmp_path / "genes.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield importlib.import_module("genes")
    del sys.modules["genes"]


def config_of(records, family="Family"):
    with open("a.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    collator = {"name": f"genes:{family}", "length": 8, "pad_id": 0}
    return {"sources": ["a.jsonl"], "collator": collator, "batch_size": 1, "shuffle": False, "packing": "none"}


def rows(batches):
    return [batch["input_ids"][batch["segment_ids"] > 0].tolist() for batch in batches]


def test_a_record_gives_any_number_of_examples_in_the_processes_that_prepare(genes):
    config = config_of([{"dna": "ACG TT"}, {"dna": ""}, {"dna": "GA"}])
    assembler = Assembler(loaded := load_config(config), functools.partial(local_workers, count=2))
    store = assembler.table(loaded.sources[0]).store
    np.testing.assert_array_equal(store.all_numbers("record"), [1, 1, 3])
    assert len(set(store.all_numbers("key"))) == 3
    assert rows(oneshape.Pipeline.from_config(config)) == [[1, 2, 3], [4, 4], [3, 1]]


def test_files_are_stored_decoded_and_watched(genes, tmp_path):
    config = config_of([{"file": "a.bin"}], "OfFiles")
    for data in (b"\1\2\3", b"\4\5"):
        (tmp_path / "a.bin").write_bytes(data)
        assert rows(oneshape.Pipeline.from_config(config)) == [list(data)]


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("genes:Bases", r"a.jsonl.*1: found another letter"),
        ("genes:Halves", "input_ids: the encoder gives float64"),
        ("genes:Tokenized", "tokenizer: found none"),
        ("genes:Absent", "cannot import the encoder"),
        ("genes:Family", "expected a subclass"),
    ],
)
def test_mistakes_are_named(genes, encoder, message):
    genes.Family.encoder = encoder
    with pytest.raises(oneshape.OneshapeError, match=message):
        oneshape.Pipeline.from_config(config_of([{"dna": "AX"}]))
