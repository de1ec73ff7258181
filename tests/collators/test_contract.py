"""What every registered family must do, whatever its arrays are."""

import copy
import functools
import json
import re

import grain
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from rows import assert_same_batches
from scipy import special
from xla_process import call_in_xla_process

import oneshape
from oneshape import tools
from oneshape.cli import main
from oneshape.collators.base import option_names, to_tensors
from oneshape.core.errors import ConfigError
from oneshape.core.spec import spec_mismatch
from oneshape.demo.family import SAMPLES, sample_pipeline
from oneshape.demo.mesh import data_mesh
from oneshape.sharding.jax import JaxLoader, packed_loss
from oneshape.testing import Compilations

NAMES = oneshape.collators.names()


@functools.cache
def pipeline(name):
    return sample_pipeline(name, batch_size=8, examples=40, epochs=2)


@pytest.fixture(scope="module")
def from_workers():
    """Every family's batches from Grain's worker processes. Starting those takes seconds, so it is done once."""
    together = grain.MapDataset.concatenate([pipeline(name).dataset().map(as_lists) for name in NAMES])
    batches = iter(list(together.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(grain.MultiprocessingOptions(2))))
    return {name: [next(batches) for _ in range(len(pipeline(name)))] for name in NAMES}


def as_lists(batch):
    return json.dumps({key: array.tolist() for key, array in batch.items()})


def torch_xla_compilations():
    import torch_xla

    from oneshape.sharding.xla import XlaLoader

    counts = {}
    # An alias would find its program compiled already.
    for name in SAMPLES:
        with Compilations() as compilations:
            for batch in XlaLoader(pipeline(name), torch_xla.device()):
                total = sum(array.float().tanh().sum() for array in batch.values()) + len(counts) + 2
                for _ in counts:
                    total = total.sin()
                torch_xla.sync()
        counts[name] = compilations.count
    return counts


@pytest.fixture(scope="module")
def in_torch_xla():
    return call_in_xla_process(torch_xla_compilations)


@pytest.mark.parametrize("name", NAMES)
class TestEveryFamily:
    def test_batches_match_the_spec_and_filler_is_padding(self, name):
        pipe = pipeline(name)
        assert [spec_mismatch(batch, pipe.spec) for batch in pipe] == [None] * len(pipe)
        for key, array in pipe[-1].items():
            np.testing.assert_array_equal(array[-1], pipe.spec[key].empty()[-1], err_msg=key)

    def test_inputs_are_unchanged(self, name):
        collator, random = pipeline(name).collator, np.random.default_rng(1)
        examples = [SAMPLES[collator.name].example(random) for _ in range(20)]
        before = copy.deepcopy(examples)
        for batch in oneshape.Pipeline.from_source(examples, collator, batch_size=4):
            for array in batch.values():
                array[...] = 1
        np.testing.assert_equal(examples, before)

    def test_workers_give_the_same_batches(self, name, from_workers):
        assert from_workers[name] == list(map(as_lists, pipeline(name)))

    def test_shards_make_up_the_global_batch(self, name):
        pipe = pipeline(name)
        shards = zip(*(pipe.shard(index, 4) for index in range(4)), strict=True)
        joined = ({key: np.concatenate([part[key] for part in parts]) for key in pipe.spec} for parts in shards)
        assert_same_batches(joined, pipe)

    def test_resume_is_exact(self, name):
        pipe, fresh = pipeline(name), pipeline.__wrapped__(name)
        batches = list(pipe)
        for step in range(len(pipe) + 1):
            assert_same_batches(fresh.resume(json.loads(json.dumps(pipe.position(step)))), batches[step:])

    def test_the_plan_knows_the_loss_tokens(self, name):
        pipe = pipeline(name)
        for step, batch in enumerate(pipe):
            # unidisc has no labels, and trains on every token.
            trained = batch["segment_ids"] if name == "unidisc" else batch.get("labels", -100) != -100
            assert pipe.loss_tokens(step) == np.count_nonzero(trained)

    @pytest.mark.xla
    def test_both_frameworks_give_the_loss_of_its_labels(self, name):
        import torch

        from oneshape.sharding import xla

        batch = pipeline(name)[0]
        if "labels" not in batch:
            with pytest.raises(oneshape.OneshapeError, match="expected labels"):
                xla.packed_loss(torch.zeros(8, 1, 1), to_tensors(batch))
            return
        # A few classes stand in for the vocabulary.
        labels = batch["labels"] = np.where(batch["labels"] == -100, -100, batch["labels"] % 5)
        logits = np.random.default_rng(0).normal(size=(*labels.shape, 5)).astype(np.float32)
        scores = special.log_softmax(logits, -1)
        scores = scores if name in ("whisper", "bagel", "masked_lm", "seq2seq") else np.roll(scores, 1, -2)
        losses = -np.take_along_axis(scores, np.maximum(labels, 0)[..., None], -1)[..., 0]
        expected = pytest.approx(np.average(losses, weights=batch.get("ce_weights", labels != -100)), rel=1e-5)
        assert float(jax.jit(packed_loss)(logits, batch)) == expected
        assert float(xla.packed_loss(torch.from_numpy(logits), to_tensors(batch))) == expected

    def test_it_compiles_once_in_jax_on_eight_devices(self, name):
        mesh = data_mesh()
        assert mesh.size == 8
        step = jax.jit(lambda batch: [array.max() for array in batch.values()])
        with Compilations() as compilations:
            for batch in JaxLoader(pipeline(name), mesh, PartitionSpec("data")):
                jax.block_until_ready(step(batch))
        assert compilations.count == 1

    @pytest.mark.xla
    def test_it_compiles_once_in_torch_xla(self, name, in_torch_xla):
        assert in_torch_xla[pipeline(name).collator.name] == 1

    def test_the_tools_take_it(self, name):
        pipe = pipeline(name)
        verification = tools.verify(pipe, steps=3)
        assert verification, str(verification)
        segments = [segment for row in tools.show(pipe, 0).rows.values() for segment in row]
        assert len(segments) == sum(map(len, pipe.examples(0)))
        marked = (text for s in segments for texts in s.texts.values() for text, loss in texts if loss)
        assert sum(len(re.findall(r"<\d+>", text)) for text in marked) == pipe.loss_tokens(0)
        inspection = tools.inspect(pipe)
        assert json.loads(json.dumps(inspection.to_json()))["batch_bytes"] == sum(a.nbytes for a in pipe[0].values())
        has_media = any(spec.dtype.kind == "f" for spec in pipe.spec.values())
        assert ("data:image/png" in inspection.to_html()) == has_media

    def test_its_demo_compiles_once(self, name, capsys):
        assert main(["demo", "--collator", name]) == 0
        assert capsys.readouterr().out.endswith("compilations: 1\n")


@pytest.mark.parametrize("name", ["causal_lm", "llama", "preference", "qwen2vl"])
@pytest.mark.parametrize("length", [2**32, 10**20])
def test_a_row_that_no_host_could_fill_is_refused(name, length):
    with pytest.raises(ConfigError, match=r"one row would take [\d,]+ GiB.*Lower length"):
        oneshape.collators.get(name, length=length)


@pytest.mark.parametrize("name", sorted(set(SAMPLES) - {"open_sora_plan"}))
def test_every_family_gives_each_example_its_field_and_changes_no_other_array(name):
    random, options = np.random.default_rng(0), SAMPLES[name].options
    examples = [SAMPLES[name].example(random) | {"number": number} for number in range(1, 9)]
    if "max_segments" in option_names(type(oneshape.collators.get(name, **options))):
        options = {"max_segments": 4} | options
    collators = [
        oneshape.collators.get(name, **options | more) for more in ({}, {"example_fields": {"number": "int32"}})
    ]
    plain, pipe = (oneshape.Pipeline.from_source(examples, each, batch_size=9) for each in collators)
    np.testing.assert_equal({key: pipe[0][key] for key in plain[0]}, plain[0])
    for values, mask, row in zip(pipe[0]["number"], pipe[0]["example_mask"], pipe.examples(0), strict=True):
        assert list(dict.fromkeys(values[mask])) == [example["number"] for example in row]
    assert set(pipe[0]["number"].ravel()) == set(range(9))
