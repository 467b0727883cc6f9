"""Fixtures for the tests of the pipeline."""

from contextlib import closing

import pytest

from runtime.pipeline.camera_threads import CameraThread


@pytest.fixture
def thread():
    with closing(CameraThread("camera")) as camera_thread:
        yield camera_thread
