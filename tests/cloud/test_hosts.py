"""Hosts that share a cache at gs://."""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_support import documents, files_in, jsonl, load, small_shards, store_of, trained_on  # noqa: F401

from oneshape.core.errors import StoreError
from oneshape.fs import lease
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST, sealed
from oneshape.prepare import plans, stores
from oneshape.prepare.contents import Note

HOSTS = 32


def together(function, count=HOSTS):
    start = threading.Barrier(count)

    def host(_):
        start.wait()
        return function()

    with ThreadPoolExecutor(count) as hosts:
        return list(hosts.map(host, range(count)))


@pytest.fixture
def patient(monkeypatch):
    """A living holder's lease does not lapse on a busy machine."""
    monkeypatch.setattr(lease, "PATIENCE", 300)


@pytest.fixture
def folder(gcs):
    return folder_at(f"{gcs.new_bucket()}/store", "", gcs.options)


@pytest.fixture
def data(tmp_path, small_shards):  # noqa: F811
    (tmp_path / "data.jsonl").write_text(jsonl(documents(50)))
    return tmp_path / "data.jsonl"


def test_of_32_hosts_one_prepares_the_store_and_one_the_plan(gcs, data, tmp_path, monkeypatch, patient):
    local, url, calls = load(data, tmp_path), gcs.new_bucket(), []

    def counted(real):
        def slowly(*arguments, **keys):
            calls.append(real.__name__)
            # Real work outlasts the other hosts' retries.
            time.sleep(8 * lease.PAUSE)
            return real(*arguments, **keys)

        return slowly

    monkeypatch.setattr(stores, "write_shards", counted(stores.write_shards))
    monkeypatch.setattr(plans, "_write", counted(plans._write))
    # The hosts are threads, and at the usual pace their looks would leave the one that works no time.
    monkeypatch.setattr(lease, "PAUSE", 0.25)
    monkeypatch.setattr("gcs_emulator.SPEED", 4)
    gcs.write_interval = 0.25
    positions = together(lambda: load(data, url, storage_options=gcs.options).position(3))
    assert calls == ["write_shards", "_write"] and positions == [local.position(3)] * HOSTS
    assert {name: each for name, each in gcs.below(url).items() if name.startswith("stores/")} == files_in(tmp_path)


@pytest.mark.parametrize("died", ["holding", "taking over"])
def test_one_host_takes_over_from_a_dead_one(gcs, folder, monkeypatch, died):
    gcs.put(folder.file(lease.NAME), stale := sealed({"holder": "dead", "time": 0}))
    if died == "taking over":
        gcs.put(folder.file(f"{lease.NAME}.{lease.fingerprint(stale.hex())}.1"), stale)
    monkeypatch.setattr(lease, "PATIENCE", 3)
    writers, arrived, all_there = [], [], threading.Event()

    def hold_until_all_try(request):
        if request.kind == "write" and request.url.endswith(".1" if died == "holding" else ".2"):
            arrived.append(request)
            if len(arrived) == HOSTS:
                # The new holder's lease must not lapse on a busy machine.
                monkeypatch.setattr(lease, "PATIENCE", 300)
                all_there.set()
            all_there.wait(60)

    gcs.fault = hold_until_all_try
    together(lambda: folder.manifest({}, lambda: writers.append(1) or {}))
    assert all_there.is_set() and len(writers) == 1 and list(gcs.below(folder.path)) == [MANIFEST]


def test_a_holder_keeps_its_lease_by_renewing_it(gcs, folder):
    renewed = threading.Event()
    with folder.locked():
        first = gcs.get(folder.file(lease.NAME))
        gcs.fault = lambda request: renewed.set() if gcs.get(request.url) != first else None
        assert renewed.wait(60)
        gcs.reset()
    assert not folder.is_locked()


def test_a_holder_whose_claim_seemed_to_fail_knows_that_it_won(gcs, folder, patient):
    gcs.fault = lambda request: "lost" if request.kind == "write" and gcs.counts()["write"] == 1 else None
    with folder.locked():
        assert folder.is_locked() and gcs.counts()["write"] > 1
    assert not folder.is_locked()


def test_a_holder_that_lost_its_lease_leaves_the_successors(gcs, folder, monkeypatch):
    monkeypatch.setattr(lease, "PAUSE", 1000)
    with folder.locked():
        gcs.put(folder.file(lease.NAME), sealed({"holder": "successor"}))
    assert folder.is_locked()


def test_hosts_do_not_queue_up_to_write_one_note(gcs, folder):
    notes = [Note(folder, "key") for _ in range(4)]
    for number, note in enumerate(notes):
        note.write({"by": number})
    assert Note(folder, "key").value["by"] == 0


@pytest.mark.parametrize("part", [0, 40])
def test_a_manifest_that_a_zonal_bucket_shows_in_part_is_waited_for(gcs, folder, patient, part):
    whole, path = sealed({"recipe": {}, "by": "another"}), folder.file(MANIFEST)
    gcs.put(folder.file(lease.NAME), b"", storageClass="RAPID")
    gcs.put(path, whole[:part], composite=True, storageClass="RAPID")

    def finish(request):
        if gcs.requests.count(request) == 3 and request.url.endswith(lease.NAME):
            gcs.put(path, whole, composite=True, storageClass="RAPID", timeFinalized="2026-01-01T00:00:00Z")

    gcs.fault = finish
    assert folder.manifest({}, lambda: {"by": "this host"})["by"] == "another"


def test_a_part_of_a_manifest_is_written_anew_in_a_zonal_bucket_and_is_damage_elsewhere(gcs, folder):
    gcs.put(folder.file(MANIFEST), b'{"checksum":')
    with pytest.raises(StoreError, match=r"manifest\.json is damaged: it is not JSON"):
        folder.manifest({}, dict)
    gcs.put(folder.file(MANIFEST), b'{"checksum":', storageClass="RAPID")
    folder.manifest({}, lambda: {"by": "this host"})
    assert folder.read_json(MANIFEST)["by"] == "this host"


@pytest.mark.parametrize("fault", [429, 503, "lost"])
def test_preparing_and_training_outlast_a_fault_in_every_request(gcs, data, tmp_path, fault):
    url, tries = gcs.new_bucket(), collections.Counter()
    gcs.put(f"{url}/data.jsonl", data.read_bytes())

    def first_try(request):
        tries[request] += 1
        return fault if tries[request] == 1 else None

    gcs.fault = first_try
    assert trained_on(load(f"{url}/data.jsonl", f"{url}/cache", storage_options=gcs.options)) == sorted(documents(50))
    written = [count for request, count in tries.items() if request.kind == "write" and request.url.endswith(".npy")]
    assert len(written) > 10 and set(written) == {2}


@pytest.mark.parametrize("status", [429, 503])
def test_a_lasting_fault_ends_in_an_error_after_thirty_tries(gcs, folder, monkeypatch, caplog, status):
    monkeypatch.setattr("gcs_emulator.SPEED", 1000)
    gcs.fault = lambda request: status
    with pytest.raises(StoreError, match=rf"cannot read {folder.file(MANIFEST)}: .*{status}"):
        folder.manifest({}, dict)
    assert gcs.counts() == {"read": 30} and not caplog.records


def test_a_host_that_may_only_read_trains_and_is_told_why_it_cannot_prepare(gcs, data):
    url = gcs.new_bucket()
    load(data, url, storage_options=gcs.options)
    gcs.reset()
    gcs.fault = lambda request: 403 if request.kind in ("write", "delete") else None
    assert trained_on(load(data, url, storage_options=gcs.options, collator={"length": 99})) == sorted(documents(50))
    gcs.requests.clear()
    with pytest.raises(StoreError, match=r"cannot write to gs://.*\(403\).*roles/storage\.objectUser"):
        load(data, f"{url}/other", storage_options=gcs.options)
    assert sum(request.kind == "write" and "/stores/" in request.url for request in gcs.requests) == 1


def test_a_missing_bucket_is_named(gcs, data):
    with pytest.raises(StoreError, match=r"cannot write to gs://absent/.*no such bucket"):
        load(data, "gs://absent", storage_options=gcs.options)
