"""Fixtures and collection hooks for the whole test suite."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from tests import simulated_gpu

if importlib.util.find_spec("hypothesis"):  # `pytest -m gpu` must run without hypothesis installed.
    from hypothesis import settings

    settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
    settings.load_profile("quick")
os.environ.setdefault("OMP_NUM_THREADS", "1")

# httpcore2 2.19 passes its connection timeout to epoll, which overflows above 2**31 milliseconds.
_MAX_HUB_TIMEOUT_S = 2_000_000
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > _MAX_HUB_TIMEOUT_S:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_HUB_TIMEOUT_S)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Start one worker more than there are cores, because many tests wait for servers, streams and timers."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, skip the files that lack that marker, because importing them needs torch and other extras."""
    if config.getoption("markexpr") != "gpu":
        return None
    paths = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(b"mark.gpu" in path.read_bytes() for path in paths) else True


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    os.environ["L2HCOUNT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["L2HCOUNT_STATE"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def empty_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("L2HCOUNT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_stress_frames(monkeypatch):
    """Calibrate and validate engines on small stress frames."""
    from tests.support.stress_frames import ENGINE_MODULES, patch_stress_frames

    patch_stress_frames(monkeypatch, ENGINE_MODULES)


@pytest.fixture
def small_export_frames(monkeypatch):
    """Equalise and verify exported graphs on small stress frames."""
    from tests.support.stress_frames import EXPORT_MODULES, patch_stress_frames

    patch_stress_frames(monkeypatch, EXPORT_MODULES)


@pytest.fixture(scope="session")
def data_root():
    if "L2HCOUNT_DATA" not in os.environ:
        pytest.skip("L2HCOUNT_DATA is not set")
    return Path(os.environ["L2HCOUNT_DATA"])


@pytest.fixture(scope="session")
def demo_frame():
    from itertools import islice

    from runtime.sources import read_frames

    return next(islice(read_frames("demo"), 70, None)).copy()


@pytest.fixture(scope="session")
def simulated_gpu_env(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    return simulated_gpu.build_driver(tmp_path_factory.mktemp("driver"))
