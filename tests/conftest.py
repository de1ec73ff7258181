import importlib.util
import os
import platform
import sys
import uuid

# Both runtimes read these when they start, so they are set before any test imports one.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_XLA_WHEEL = sys.platform == "linux" and platform.machine() == "x86_64" and sys.version_info < (3, 14)


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not HAS_XLA_WHEEL and not importlib.util.find_spec("torch_xla"):
        pytest.skip("torch_xla has no wheel for this platform")


@pytest.fixture(scope="session", autouse=True)
def disk_caches(tmp_path_factory):
    """Keeps what is fetched from buckets out of the home folder, also in wider fixtures and in subprocesses."""
    os.environ["ONESHAPE_DISK_CACHE_DIR"] = str(folder := tmp_path_factory.mktemp("disk-caches"))
    return folder


@pytest.fixture(autouse=True)
def disk_cache_folder(disk_caches):
    """Each test starts with an empty disk cache."""
    os.environ["ONESHAPE_DISK_CACHE_DIR"] = str(folder := disk_caches / uuid.uuid4().hex)
    yield folder / f"oneshape-{os.geteuid()}"
    os.environ["ONESHAPE_DISK_CACHE_DIR"] = str(disk_caches)


@pytest.fixture(scope="session")
def gpt2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
