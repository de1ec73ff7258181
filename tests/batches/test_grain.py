import gc
import itertools
import json
import multiprocessing
import pickle
import tempfile
import time
from pathlib import Path

import grain
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import given
from hypothesis import strategies as st
from rows import assert_same_batches, config_of, from_list, numbered, real_rows, segments_of, tokens_of

import oneshape

EXAMPLES = numbered([3, 1, 2, 2, 7, 5, 4, 8] * 2)
COLLATOR = oneshape.collators.get("causal_lm", length=8)


def copied(batches):
    return [{key: np.array(array) for key, array in batch.items()} for batch in batches]


def assert_resumes_at_every_step(make_iterator, expected, through=lambda state: state):
    iterator = make_iterator()
    states, batches = [through(iterator.get_state())], []
    for batch in iterator:
        batches += copied([batch])
        states.append(through(iterator.get_state()))
    assert_same_batches(batches, expected)
    for step, state in enumerate(states):
        iterator = make_iterator()
        iterator.set_state(state)
        assert_same_batches(copied(iterator), batches[step:])


@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_data_loader_gives_the_same_batches_with_any_workers_and_resumes(tmp_path, worker_count):
    config = config_of(tmp_path, EXAMPLES, batch_size=3)
    expected = list(oneshape.Pipeline.from_config(config))
    assert len(expected) == 3
    assert_resumes_at_every_step(
        lambda: iter(oneshape.Pipeline.from_config(config).data_loader(worker_count)), expected
    )


def test_a_checkpoint_of_other_data_is_refused_but_not_one_of_a_shorter_run():
    iterator = iter(from_list(EXAMPLES).data_loader())
    next(iterator)
    longer = from_list(EXAMPLES, epochs=2, epoch_end="pad")
    resumed = iter(longer.data_loader())
    resumed.set_state(iterator.get_state())
    assert_same_batches(resumed, list(longer)[1:])
    # Epochs that run on would have rows where the shorter run had filler.
    for other in (from_list(EXAMPLES, seed=1), from_list(EXAMPLES, epochs=2)):
        with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
            iter(other.data_loader()).set_state(iterator.get_state())


class KeepFirstTwo(grain.transforms.Map):
    def map(self, rows):
        return [[{"input_ids": example["input_ids"][:2].tolist()} for example in row] for row in rows]


def test_the_parts_work_in_a_users_own_loader_with_a_transform_between(tmp_path):
    pipe = oneshape.Pipeline.from_config(config_of(tmp_path, EXAMPLES)).shard(1, 2)
    loader = grain.DataLoader(
        data_source=oneshape.StepSource(pipe),
        sampler=grain.samplers.SequentialSampler(len(pipe)),
        operations=[oneshape.ReadRows(pipe), KeepFirstTwo(), oneshape.Collate(pipe)],
    )
    assert real_rows(loader) == [[segment[:2] for segment in row] for row in real_rows(pipe)]


def test_the_dataset_is_a_map_dataset_like_any_other():
    pipe = from_list(EXAMPLES, batch_size=3)
    dataset = pickle.loads(pickle.dumps(pipe.dataset()))
    assert isinstance(dataset, grain.MapDataset)
    assert_same_batches(dataset[1:], list(pipe)[1:])
    assert_same_batches(dataset.repeat(2), 2 * list(pipe))
    assert_resumes_at_every_step(lambda: iter(dataset.to_iter_dataset(grain.ReadOptions(2, 2))), pipe)


def test_any_random_access_source_gives_the_same_batches(tmp_path):
    import datasets

    writer = ArrayRecordWriter(str(tmp_path / "a.array_record"), "group_size:1")
    for example in EXAMPLES:
        writer.write(json.dumps(example).encode())
    writer.close()
    records = grain.sources.ArrayRecordDataSource([str(tmp_path / "a.array_record")])
    for source in (records, datasets.Dataset.from_list(EXAMPLES), grain.MapDataset.source(records).map(json.loads)):
        assert_same_batches(from_list(source).data_loader(), from_list(EXAMPLES))
    assert_same_batches(from_list(range(16), decode=EXAMPLES.__getitem__), from_list(EXAMPLES))


def test_a_filtered_dataset_is_packed_without_what_it_filters():
    pipe = from_list(grain.MapDataset.source(EXAMPLES).filter(lambda example: len(example["input_ids"]) > 4))
    assert sorted(map(len, segments_of(pipe))) == [5, 5, 7, 7, 8, 8]
    assert pipe.report().sources[0].skipped == 10


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_examples_are_read_once_for_sizes_and_a_host_reads_only_its_own():
    source = Counting(EXAMPLES)
    pipe = from_list(source)
    assert source.reads == 16
    assert len(segments_of([pipe.shard(0, 4)[0]])) == source.reads - 16


@pytest.mark.parametrize("packing", ["whole", "concat", "none"])
def test_given_sizes_are_upper_bounds_and_are_checked(packing):
    source = Counting(EXAMPLES)
    pipe = from_list(source, sizes=[len(e["input_ids"]) + 5 for e in EXAMPLES], packing=packing, overflow="split")
    assert source.reads == 0
    assert tokens_of(pipe) == tokens_of(from_list(EXAMPLES))
    assert [pipe.loss_tokens(step) for step in range(len(pipe))] == [(b["labels"] != -100).sum() for b in pipe]
    with pytest.raises(oneshape.DataError, match="example 1: found 3 tokens, but the plan allows for 2"):
        list(from_list(numbered([2, 3]), sizes=[2, 2], packing=packing))


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "no example"), (iter(EXAMPLES), "PackIterDataset"), (grain.MapDataset.source(EXAMPLES).repeat(), "no end")],
)
def test_a_source_that_cannot_be_planned_is_refused(source, message):
    with pytest.raises(oneshape.OneshapeError, match=message):
        from_list(source)


def stream_of(examples):
    return grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))


@given(
    st.lists(st.integers(1, 14), max_size=14),
    st.sampled_from(["split", "truncate", "drop"]),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_a_packed_stream_keeps_every_token_and_resumes_at_every_step(lengths, overflow, batch_size, window_rows):
    whole = [example["input_ids"] for example in numbered(lengths)]
    options = {"batch_size": batch_size, "overflow": overflow, "window_rows": window_rows}
    packed = oneshape.PackIterDataset(stream_of(numbered(lengths)), COLLATOR, **options)
    iterator = iter(packed)
    batches = list(iterator)
    kept = {"split": whole, "truncate": [ids[:8] for ids in whole], "drop": [ids for ids in whole if len(ids) <= 8]}
    assert tokens_of(batches) == [token for ids in kept[overflow] for token in ids]
    assert (iterator.counts["examples"], iterator.counts["lost_tokens"]) == (
        len(whole),
        sum(lengths) - len(tokens_of(batches)),
    )
    assert all(batch["row_mask"].all() for batch in batches[:-1])
    assert_resumes_at_every_step(packed.__iter__, batches, lambda state: json.loads(json.dumps(state)))


def test_a_packed_stream_resumes_behind_a_window_shuffle_and_before_prefetch():
    def make():
        shuffled = grain.experimental.WindowShuffleIterDataset(stream_of(EXAMPLES), window_size=4, seed=0)
        packed = oneshape.PackIterDataset(shuffled, COLLATOR, batch_size=2, window_rows=3)
        return iter(grain.experimental.ThreadPrefetchIterDataset(packed, prefetch_buffer_size=2))

    assert tokens_of(make()) == tokens_of(from_list(EXAMPLES))
    assert_resumes_at_every_step(make, list(make()))


def test_an_endless_stream_is_packed_tightly():
    lengths = np.random.default_rng(0).integers(10, 200, 3000)
    collator = oneshape.collators.get("causal_lm", length=512)
    packed = oneshape.PackIterDataset(grain.MapDataset.source(numbered(lengths)).repeat(), collator, batch_size=64)
    assert np.mean([batch["segment_ids"] > 0 for batch in itertools.islice(packed, 16)]) > 0.99


def test_a_stream_names_a_bad_example_and_does_not_lose_those_before_it():
    iterator = iter(oneshape.PackIterDataset(stream_of(numbered([1, 2, 9, 1])), COLLATOR, batch_size=2))
    for _ in range(2):
        with pytest.raises(oneshape.DataError, match="example 2: found 9 tokens"):
            next(iterator)
    other = iter(oneshape.PackIterDataset(stream_of(EXAMPLES), COLLATOR, batch_size=2, window_rows=3))
    with pytest.raises(oneshape.PositionError, match="window_rows"):
        other.set_state(iterator.get_state())


def test_the_operation_packs_in_an_existing_loader(caplog):
    loader = grain.DataLoader(
        data_source=[*EXAMPLES, *numbered([9], first=50)],
        sampler=grain.samplers.IndexSampler(17, shuffle=True, seed=0, num_epochs=1),
        operations=[oneshape.PackOperation(COLLATOR, batch_size=3, overflow="drop", window_rows=4)],
    )
    batches = list(loader)
    assert tokens_of(batches) == tokens_of(from_list(EXAMPLES))
    assert {batch["input_ids"].shape for batch in batches} == {(3, 8)}
    assert "'dropped': 1" in caplog.text


class EditInPlace(grain.transforms.Map):
    def map(self, rows):
        rows[0].clear()
        for row in rows:
            for example in row:
                example["input_ids"] += 1
        return rows


def test_a_transform_may_edit_in_place_without_touching_the_source(tmp_path):
    arrays = [{"input_ids": np.array(example["input_ids"], np.int32)} for example in EXAMPLES]
    for pipe in (from_list(arrays), oneshape.Pipeline.from_config(config_of(tmp_path, EXAMPLES))):
        operations = [oneshape.ReadRows(pipe), EditInPlace(), oneshape.Collate(pipe)]
        sampler = grain.samplers.SequentialSampler(1)
        loader = grain.DataLoader(data_source=oneshape.StepSource(pipe), sampler=sampler, operations=operations)
        assert tokens_of(loader) == [token + 1 for token in tokens_of([pipe.select([1, 2, 3])[0]])]
    assert [example["input_ids"].tolist() for example in arrays] == [example["input_ids"] for example in EXAMPLES]


def test_loose_bounds_lose_nothing_and_count_the_loss_right():
    filtered = grain.MapDataset.source(numbered([3, 9, 2, 1])).filter(lambda example: len(example["input_ids"]) > 1)
    pipe = from_list(filtered, sizes=[10] * 4, overflow="drop")
    assert sorted(map(len, segments_of(pipe))) == [2, 3]
    assert pipe.report().sources[0].lost == {"tokens": 9}
    wrapping = oneshape.collators.get("causal_lm", length=6, wrap=True, bos_id=1, eos_id=2)
    pipe = oneshape.Pipeline.from_source(numbered([3]), wrapping, batch_size=2, sizes=[8])
    assert pipe.loss_tokens(0) == (pipe[0]["labels"] != -100).sum() == 4


def test_workers_share_out_a_packed_stream():
    packed = oneshape.PackIterDataset(grain.MapDataset.source(EXAMPLES).shuffle(0), COLLATOR, batch_size=2)
    # Text keeps the batches out of shared memory.
    rows = packed.map(lambda batch: json.dumps(tokens_of([batch]))).mp_prefetch(grain.MultiprocessingOptions(2))
    assert sorted(token for text in rows for token in json.loads(text)) == tokens_of(from_list(EXAMPLES))


def test_a_loader_that_is_left_early_leaves_no_worker_or_shared_memory():
    before = set(multiprocessing.active_children())
    iterator = iter(from_list(EXAMPLES, batch_size=1).data_loader(2))
    assert type(next(iterator)["input_ids"]) is np.ndarray
    workers = set(multiprocessing.active_children()) - before
    del iterator
    gc.collect()
    for worker in workers:
        worker.join(60)
    assert workers
    assert not any(worker.is_alive() for worker in workers)


def test_a_large_batch_can_be_changed_and_holds_its_file_only_while_its_large_arrays_live():
    def mapped():
        return Path("/proc/self/maps").read_text().count("oneshape-batches-")

    pipe = oneshape.Pipeline.from_source(EXAMPLES, oneshape.collators.get("causal_lm", length=2**21), batch_size=1)
    (batch,) = pipe.data_loader(1)
    np.testing.assert_equal(batch, pipe[0])
    batch["input_ids"] += 1
    assert mapped() == 1 and (batch["input_ids"] == pipe[0]["input_ids"] + 1).all()
    mask = batch["row_mask"]
    del batch
    gc.collect()
    assert mapped() == 0 and mask.all()


def test_a_killed_worker_is_an_error_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # Such a batch is far larger than a pipe's buffer, so a worker that ran ahead would be in the middle of writing it.
    collator = oneshape.collators.get("causal_lm", length=2048)
    pipe = oneshape.Pipeline.from_source(EXAMPLES, collator, batch_size=8, epochs=None)
    before, iterator = set(multiprocessing.active_children()), iter(pipe.data_loader(1))
    next(iterator)
    time.sleep(1)
    (worker,) = set(multiprocessing.active_children()) - before
    worker.kill()
    with pytest.raises(RuntimeError, match="terminated unexpectedly"):
        list(itertools.islice(iterator, 100))
    assert list(tmp_path.glob("oneshape-*"))
    del iterator
    gc.collect()
    assert not list(tmp_path.glob("oneshape-*"))
