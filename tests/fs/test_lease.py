"""The lease on filesystems other than Cloud Storage, which tests/cloud covers."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import store_s3
from fsspec.implementations.memory import MemoryFileSystem

from oneshape.fs import lease
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST

HOSTS = 8


def writers_among_hosts(folder):
    writers = []
    with ThreadPoolExecutor(HOSTS) as hosts:
        list(hosts.map(lambda _: folder.manifest({}, lambda: writers.append(1) or {}), range(HOSTS)))
    assert [name for name in folder.names() if name != ".lock"] == [MANIFEST]
    return len(writers)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "PAUSE", 0.02)
    monkeypatch.setattr(lease, "PATIENCE", 10**6)


def test_one_host_writes_on_a_local_disk(tmp_path):
    assert writers_among_hosts(folder_at(str(tmp_path), "", {})) == 1


def test_one_host_writes_on_s3_which_creates_a_file_only_once(monkeypatch):
    for name, value in store_s3.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with store_s3.running() as s3:
        folder, direct, in_turn = folder_at(s3.new_bucket(), "", s3.options), s3.direct, threading.Lock()

        def as_one_step(*request):
            # moto checks a condition and then writes, where S3 does both at once.
            with in_turn:
                return direct(*request)

        monkeypatch.setattr(s3, "direct", as_one_step)
        for number in range(2):
            folder.create_json("a", {"number": number})
        assert folder.read_json("a")["number"] == 0
        assert writers_among_hosts(folder / "store") == 1


@pytest.mark.parametrize("mode", ["ignored", "refused"])
def test_one_host_writes_where_there_are_no_create_only_writes(monkeypatch, mode):
    """All hosts find no lease and write one, and only then does any read it back."""
    folder, pipe_file, signed = folder_at(f"memory://{uuid.uuid4().hex}", "", {}), MemoryFileSystem.pipe_file, []
    all_hosts = threading.Barrier(HOSTS, timeout=60)

    def overwrite(fs, path, value, **keys):
        if keys.get("mode") == "create" and mode == "refused":
            raise OSError("Not Implemented")
        if not path.endswith(lease.NAME) or len(signed) == HOSTS:
            return pipe_file(fs, path, value)
        all_hosts.wait()
        pipe_file(fs, path, value)
        signed.append(value)
        all_hosts.wait()

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", overwrite)
    assert writers_among_hosts(folder) == 1 and len(set(signed)) == HOSTS
