"""Tests of storing an interval calibration, and of which derived files inherit it and the licence."""

from dataclasses import replace

import pytest

from export.to_onnx import export_model
from runtime import Counter, UserError
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from tests.support.commands import run_module
from tests.support.intervals import create_calibration
from tests.train.support import TINY_OVERRIDES, have_equal_weights, write_dataset
from train.average import average_checkpoints
from train.calibrate_interval import calibrate_interval
from train.checkpoint import load_checkpoint, save_checkpoint
from train.data.datasets import open_dataset
from train.fit import fit_model

LICENCE = "For non-commercial use only"


@pytest.fixture(scope="module")
def calibrated_checkpoint(dot_checkpoint, tmp_path_factory):
    path, checkpoint = tmp_path_factory.mktemp("calibrated") / "model.safetensors", load_checkpoint(dot_checkpoint)
    update = {"interval_calibration": create_calibration(), "licence": LICENCE}
    save_checkpoint(path, replace(checkpoint, provenance=checkpoint.provenance.model_copy(update=update)))
    return path


@pytest.fixture(scope="module")
def exported_model(calibrated_checkpoint):
    export_model(calibrated_checkpoint, path := calibrated_checkpoint.with_suffix(".onnx"))
    return path


def test_export_preserves_calibration_and_licence(exported_model):
    info = ModelFile.load(exported_model).info
    assert (info.interval_calibration, info.licence) == (create_calibration(), LICENCE)


def test_command_recalibrates_a_model_file_without_torch(exported_model, tmp_path):
    directories = [write_dataset(tmp_path / name, seed=seed) for seed, name in enumerate(("hall", "gate"), 1)]
    output = tmp_path / "calibrated.onnx"
    arguments = ("--data", *directories, "--model", exported_model, "-o", output)
    completed = run_module("train.calibrate_interval", *arguments, blocked_modules=("torch",))
    assert completed.returncode == 0, completed.stderr
    samples = [sample for directory in directories for sample in open_dataset(directory).load_samples("all")]
    with Counter(output) as counter:
        intervals = [counter.count(sample.load_image()).interval for sample in samples]
    assert sum(low <= sample.count <= high for sample, (low, high) in zip(samples, intervals, strict=True)) >= 17
    calibration = counter.info.interval_calibration
    assert (calibration.source, calibration.image_count, counter.info.licence) == ("hall, gate", 20, LICENCE)


def test_checkpoint_is_calibrated_without_changing_its_weights(dot_checkpoint, tmp_path):
    output = tmp_path / "calibrated.safetensors"
    calibration = calibrate_interval([write_dataset(tmp_path / "hall", seed=1)], dot_checkpoint, output, max_images=5)
    assert load_checkpoint(output).provenance.interval_calibration == calibration and calibration.image_count == 5
    assert have_equal_weights(dot_checkpoint, output)


def test_changed_weights_do_not_inherit_the_calibration(calibrated_checkpoint, dot_dataset, tmp_path):
    tuned = fit_model("edge", dot_dataset, tmp_path / "run", [*TINY_OVERRIDES, f"init={calibrated_checkpoint}"])
    average_checkpoints([calibrated_checkpoint, tuned], mean := tmp_path / "mean.safetensors")
    assert [load_checkpoint(path).provenance.interval_calibration for path in (tuned, mean)] == [None, None]
    assert load_checkpoint(mean).provenance.licence == LICENCE


def test_invalid_arguments_raise_without_writing_files(tmp_path):
    directory, output = write_dataset(tmp_path / "hall", (1, 2)), tmp_path / "calibrated.onnx"
    for arguments, expected_message in (
        (([directory], SHIPPED_MODEL.with_suffix(".cpu.engine"), output), "not an existing .onnx or .safetensors"),
        (([directory], None, output.with_suffix(".safetensors")), "same format"),
        (([directory, directory], None, output), "same set name"),
        (([directory], None, output), "at least 4"),
    ):
        with pytest.raises(UserError, match=expected_message):
            calibrate_interval(*arguments)
    assert list(tmp_path.iterdir()) == [directory]
