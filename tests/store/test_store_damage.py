"""A file that is not as it was written is named, never trained on, and made again by the message's way out."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from store_support import (
    SHARD_BYTES,
    blob_store,
    documents,
    files_in,
    jsonl,
    load,
    payloads_of,
    prepare_both,
    small_shards,  # noqa: F401
    store_of,
    trained_on,
    write_inputs,
)

from oneshape.core.errors import StoreError
from oneshape.fs.folder import Folder
from oneshape.prepare import stores
from oneshape.store import array_file
from oneshape.store.sharded_array import ShardedArray

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A cache, and a second one of other data with the same sizes, whose files are sound but do not belong."""
    folder = tmp_path_factory.mktemp("damage")
    write_inputs(folder)
    (folder / "other.jsonl").write_text(jsonl([9999, *ids[1:]] for ids in documents(90)[::-1]))
    (folder / "other-blobs.jsonl").write_text((folder / "blobs.jsonl").read_text().replace("..", ",,"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores, "SMALLEST_SHARD", SHARD_BYTES)
        pipe, blobs = prepare_both(folder, folder / "cache")
        other = (
            store_of(load(folder / "other.jsonl", folder / "other")),
            blob_store(folder / "other-blobs.jsonl", folder / "other"),
        )
    places = {
        "tokens": (Path(store_of(pipe).folder.path), Path(other[0].folder.path)),
        "blobs": (Path(blobs.folder.path), Path(other[1].folder.path)),
    }
    places["plan"] = tuple(next((store / "plans").iterdir()) for store in places["tokens"])
    return folder, places


def harm(path, how, stranger):
    data = bytearray(path.read_bytes())
    if how == "missing":
        path.unlink()
    elif how == "swapped":
        assert stranger.read_bytes() != data
        shutil.copy(stranger, path)
    else:
        data[130] ^= how == "altered"
        path.write_bytes(data[: -1 if how == "truncated" else None])


def train(folder, cache):
    pipe, blobs = prepare_both(folder, cache)
    return trained_on(pipe), payloads_of(blobs)


def follow_the_way_out(error):
    Path(re.search(r"Delete (\S+) and prepare again", str(error))[1]).unlink()


@pytest.mark.parametrize("how", ["truncated", "altered", "swapped", "missing"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("tokens", "000001.column.input_ids.npy"),
        ("tokens", "000001.ends.input_ids.npy"),
        ("tokens", "manifest.json"),
        ("blobs", "000001.array_record"),
        ("blobs", "000001.payload_ends.npy"),
        ("plan", "items.npy"),
        ("plan", "manifest.json"),
    ],
)
def test_training_stops_at_a_damaged_file(sound, tmp_path, kind, name, how):
    folder, places = sound
    shutil.copytree(folder / "cache", tmp_path, dirs_exist_ok=True)
    own, other = places[kind]
    path = tmp_path / own.relative_to(folder / "cache") / name
    harm(path, how, own / name.replace("1", "0") if "payload_ends" in name else other / name)
    if (name, how) != ("manifest.json", "missing"):
        with pytest.raises(StoreError, match=re.escape(f"{path} is damaged")) as caught:
            train(folder, tmp_path)
        follow_the_way_out(caught.value)
    assert train(folder, tmp_path) == train(folder, folder / "cache")
    assert files_in(tmp_path) == files_in(folder / "cache")


def test_verifying_finds_a_change_to_the_last_byte_of_any_array_or_record_file(sound, tmp_path):
    folder, _ = sound
    shutil.copytree(folder / "cache", tmp_path, dirs_exist_ok=True)
    paths = [path for path in tmp_path.glob("**/*") if path.suffix in (".npy", ".array_record")]
    assert len(paths) > 30
    for path in paths:
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(StoreError, match=re.escape(f"{path} is damaged")):
            pipe, blobs = prepare_both(folder, tmp_path)
            for part in (store_of(pipe), blobs, *pipe._schedule.sources[0].planned.plan.arrays.values()):
                part.verify()
        path.write_bytes(data)


def test_whole_shards_that_changed_places_are_not_kept(sound, tmp_path):
    folder, places = sound
    shutil.copytree(folder / "cache", tmp_path, dirs_exist_ok=True)
    own = places["tokens"][0]
    store = tmp_path / own.relative_to(folder / "cache")
    for path in own.glob("00000[01].*"):
        shutil.copy(path, store / f"00000{1 - int(path.name[5])}{path.name[6:]}")
    (store / "000002.json").write_text("{")
    (store / "manifest.json").unlink()
    prepare_both(folder, tmp_path)
    assert files_in(tmp_path) == files_in(folder / "cache")


@given(st.sampled_from([2**16, 2**31, 2**62]), st.integers(1, 5000), st.data())
def test_a_change_to_any_bit_of_an_array_is_found(tmp_path_factory, limit, length, data):
    folder = Folder(str(tmp_path_factory.mktemp("array")))
    values = np.random.default_rng(length).integers(0, limit, length)
    info = array_file.write_array(folder, "a.npy", values)
    np.testing.assert_array_equal(ShardedArray(folder, ["a.npy"], [info]), values)
    np.testing.assert_array_equal(np.load(folder.file("a.npy")), values)
    raw = bytearray(Path(folder.file("a.npy")).read_bytes())
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    Path(folder.file("a.npy")).write_bytes(raw)
    with pytest.raises(StoreError, match=r"a\.npy is damaged: a block fails its checksum"):
        ShardedArray(folder, ["a.npy"], [info]).read(0)
