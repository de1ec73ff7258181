import os

import gcs_emulator
import pytest

# These come before anything imports gcsfs.
gcs_emulator.require_isolation()
os.environ.update(gcs_emulator.ENVIRONMENT)


@pytest.fixture(scope="session")
def emulator():
    with gcs_emulator.running() as server, pytest.MonkeyPatch.context() as patch:
        # A test that forgets `storage_options` still reaches nothing else.
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        gcs_emulator.hurry(patch.setattr)
        yield server


@pytest.fixture
def gcs(emulator):
    """The emulator, with no request in its log and no fault. Pass `gcs.options` as `storage_options`."""
    from oneshape.store.copies import recent

    emulator.reset()
    recent.clear()
    return emulator
