from contextlib import closing
from pathlib import Path

import pytest

from export.jetson import bundle_contents
from tests.export.jetson.board import SUDO_PASSWORD, FakeBoard, patch_bundle_inputs


@pytest.fixture(scope="module")
def bundle_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch_bundle_inputs(patch, tmp_path_factory.mktemp("wheels"))
        yield bundle_contents.collect_bundle_files(6, None, None)


@pytest.fixture
def board(tmp_path, simulated_gpu_env, monkeypatch):
    monkeypatch.setenv("L2HCOUNT_SUDO_PASSWORD", SUDO_PASSWORD)
    with closing(FakeBoard(tmp_path, Path(simulated_gpu_env["LD_LIBRARY_PATH"]))) as board:
        board.power_on()
        yield board
