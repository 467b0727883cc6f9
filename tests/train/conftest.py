import pytest

from tests.train.support import TINY_OVERRIDES, write_dataset
from train.fit import fit_model


@pytest.fixture(autouse=True)
def _use_small_frames(small_stress_frames, small_export_frames):
    """These tests export and calibrate many networks. `tests/calib` and `tests/export` cover the full-size frames."""


@pytest.fixture(scope="session")
def dot_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data") / "dots")


@pytest.fixture(scope="session")
def dot_checkpoint(dot_dataset, tmp_path_factory):
    """Return the path of a tiny `edge` checkpoint that is trained to count the dots.

    Each crop contains a whole image. With smaller crops, the bias on a whole image would differ between CPUs.
    """
    no_augmentation = ["camera={}", "hdsm.share=0", "data.zoom=[1, 1]", "data.aspect=1", "data.paste=0"]
    overrides = [*TINY_OVERRIDES, *no_augmentation, "data.crop_px=96", "steps=120", "optimiser.rate=2e-2"]
    return fit_model("edge", dot_dataset, tmp_path_factory.mktemp("run"), overrides)


@pytest.fixture(scope="session")
def paper_run_directory(dot_dataset, tmp_path_factory):
    """Return the directory of a tiny run of both of the paper's stages."""
    return fit_model("paper", dot_dataset, tmp_path_factory.mktemp("paper"), TINY_OVERRIDES).parent
