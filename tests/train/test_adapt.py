import copy
import json
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest

from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from runtime.common.errors import UserError
from runtime.common.images import read_image
from tests.support.intervals import create_calibration
from tests.train.support import delete_label_files, write_dataset
from train.adapt import adapt_model
from train.checkpoint import load_checkpoint, save_checkpoint
from train.data.datasets import open_dataset
from train.device import open_device_context
from train.engine import adaptation
from train.evaluation import intervals
from train.evaluation.evaluator import evaluate_model
from train.evaluation.metrics import CountMetrics
from train.grab import create_labelme_content
from train.recipe import load_recipe

FAST_OVERRIDES = [
    "steps=60",
    "data.crop_px=96",
    "data.batch=4",
    "optimiser.rate=5e-3",
    "run.precision=fp32",
    "camera={}",
    "freeze=[]",
]
COUNTS = (3, 5, 8, 2, 9, 6, 4, 7)


def write_low_contrast_dataset(directory, seed=0, counts=COUNTS):
    """Write a dataset whose dots have too little contrast for `dot_checkpoint`, and return `directory`."""
    for path in write_dataset(directory, counts, seed).glob("*.png"):
        cv2.imwrite(str(path), read_image(path) // 2 + 20)
    return directory


def convert_to_model_labels(directory):
    """Rewrite the label files in `directory` as the unreviewed LabelMe files that train.grab writes."""
    for path in directory.glob("*.json"):
        points = json.loads(path.read_text())["points"]
        path.write_text(json.dumps(create_labelme_content(path.with_suffix(".png"), (96, 80), points)))


def run_adaptation(checkpoint_path, directory, *overrides):
    """Return whether the original network was kept, and the adaptation's result."""
    recipe = load_recipe("adapt", [*FAST_OVERRIDES, *overrides])
    original = load_checkpoint(checkpoint_path)
    samples = open_dataset(directory).load_samples("all")
    with open_device_context(recipe.run) as context:
        network, result = adaptation.SiteAdapter(original, samples, recipe, context).adapt_network()
    return network is original.network, result


def adapt_calibrated_checkpoint(checkpoint_path, directory, monkeypatch, counts, is_model_labelled=False):
    """Adapt a checkpoint that has a licence and a calibration. Return the result and the output's calibration."""
    checkpoint = load_checkpoint(checkpoint_path)
    update = {"interval_calibration": create_calibration(), "licence": "non-commercial"}
    checkpoint.provenance = checkpoint.provenance.model_copy(update=update)
    original_path = directory / "original.safetensors"
    save_checkpoint(original_path, checkpoint)
    site_directory = write_low_contrast_dataset(directory / "site", counts=counts)
    if is_model_labelled:
        convert_to_model_labels(site_directory)
    provenances = []
    monkeypatch.setattr("train.adapt._write_model", lambda checkpoint, *_: provenances.append(checkpoint.provenance))
    result = adapt_model(site_directory, directory / "site.onnx", original_path, overrides=FAST_OVERRIDES)
    (provenance,) = provenances
    assert provenance.licence == "non-commercial"
    assert json.loads(json.dumps(asdict(result)))["interval_message"] in str(result)
    return result, provenance.interval_calibration


@pytest.fixture
def disable_drift_limit(monkeypatch):
    """Disable the limit, because a dot counter's predictions on real crowds, and their drift, are arbitrary."""
    monkeypatch.setattr(adaptation, "MAX_DENSE_DRIFT", np.inf)


def test_adaptation_reduces_error_and_writes_calibrated_model(dot_checkpoint, tmp_path, disable_drift_limit):
    site_directory, output = write_low_contrast_dataset(tmp_path / "site"), tmp_path / "site.onnx"
    result = adapt_model(site_directory, output, dot_checkpoint, overrides=FAST_OVERRIDES)
    assert result.kept_original_because is None and result.after.images == 2 and not result.model_labelled
    errors = np.abs(np.subtract(evaluate_model(site_directory, dot_checkpoint).counts, COUNTS))
    assert result.before.mae == pytest.approx(errors[2:4].mean(), abs=1e-3)
    test_directory = write_low_contrast_dataset(tmp_path / "later", seed=1)
    before, after = (evaluate_model(test_directory, model).metrics for model in (dot_checkpoint, output))
    assert after.mae < before.mae * 2 / 3
    info = ModelFile.load(output).info
    assert info.calibration.ranges and "train.adapt on 8 frames" in info.training and not info.scores


def test_interval_is_calibrated_on_held_out_frames(dot_checkpoint, tmp_path, monkeypatch, disable_drift_limit):
    fit_calibration, records = intervals.fit_interval_calibration, []

    def record_and_fit(new_records):
        records.extend(new_records)
        return fit_calibration(new_records)

    monkeypatch.setattr(intervals, "fit_interval_calibration", record_and_fit)
    result, calibration = adapt_calibrated_checkpoint(dot_checkpoint, tmp_path, monkeypatch, COUNTS * 2)
    assert result.kept_original_because is None
    assert (calibration.source, calibration.image_count, result.interval_frames) == ("site", 4, 4)
    assert np.mean([abs(record.count - record.true_count) for record in records]) == pytest.approx(result.after.mae)


@pytest.mark.parametrize(("counts", "is_model_labelled", "usable_count"), [(COUNTS, False, 2), (COUNTS * 2, True, 0)])
def test_tuned_weights_have_no_interval_without_enough_reviewed_frames(
    dot_checkpoint, tmp_path, monkeypatch, disable_drift_limit, counts, is_model_labelled, usable_count
):
    result, calibration = adapt_calibrated_checkpoint(dot_checkpoint, tmp_path, monkeypatch, counts, is_model_labelled)
    assert (result.kept_original_because, calibration, result.interval_frames) == (None, None, 0)
    assert result.interval_message.startswith("none, because") and f"got {usable_count}" in result.interval_message


@pytest.mark.parametrize("is_model_labelled", [False, True])
def test_original_weights_are_calibrated_on_all_reviewed_frames(
    dot_checkpoint, tmp_path, monkeypatch, is_model_labelled
):
    monkeypatch.setattr(adaptation.AdaptationResult, "is_significantly_worse", True)
    result, calibration = adapt_calibrated_checkpoint(dot_checkpoint, tmp_path, monkeypatch, COUNTS, is_model_labelled)
    assert result.kept_original_because
    assert (calibration.source, result.interval_frames) == (("test", 0) if is_model_labelled else ("site", 8))
    assert ("not calibrated for this site" in result.interval_message) == is_model_labelled


def test_count_only_labels_reduce_error(dot_checkpoint, tmp_path, disable_drift_limit):
    delete_label_files(write_low_contrast_dataset(tmp_path))
    (tmp_path / "counts.csv").write_text("".join(f"{index}.png;{count}\n" for index, count in enumerate(COUNTS)))
    _, result = run_adaptation(dot_checkpoint, tmp_path)
    assert result.after.mae < result.before.mae * 2 / 3


def test_original_weights_are_kept_when_already_accurate(dot_checkpoint, tmp_path):
    evaluation = evaluate_model(write_dataset(tmp_path, COUNTS), dot_checkpoint)
    delete_label_files(tmp_path)
    predictions = zip(evaluation.samples, evaluation.counts, strict=True)
    rows = (f"{sample.image_path.name},{count:.2f}\n" for sample, count in predictions)
    (tmp_path / "counts.csv").write_text("".join(rows))
    is_original, result = run_adaptation(dot_checkpoint, tmp_path, "steps=10")
    assert is_original and "original weights are kept" in str(result)


def test_original_weights_are_kept_when_dense_drift_exceeds_limit(dot_checkpoint, tmp_path):
    """The site's labels are all empty although its images have dots, and replay is disabled."""
    for path in write_dataset(tmp_path, COUNTS).glob("*.json"):
        path.write_text('{"points": []}')
    overrides = "data.sets.crowds.weight=0", "optimiser.rate=2e-2", "steps=30"
    is_original, result = run_adaptation(dot_checkpoint, tmp_path, *overrides)
    assert result.after.mae < result.before.mae / 2
    assert is_original and "changed dense counts" in str(result)


@pytest.mark.parametrize(
    ("mae_after", "standard_error", "expected"), [(3.2, 0.4, False), (3.2, 0.05, True), (2, 0, False)]
)
def test_only_significant_regression_is_rejected(mae_after, standard_error, expected):
    before, after = CountMetrics(5, 3, 3, 0), CountMetrics(5, mae_after, 3, 0)
    result = adaptation.AdaptationResult(before, after, standard_error, model_labelled=False)
    assert result.is_significantly_worse == expected


def test_model_labels_are_trained_on_and_reported_as_unreviewed(dot_checkpoint, tmp_path, disable_drift_limit):
    convert_to_model_labels(write_low_contrast_dataset(tmp_path))
    is_original, result = run_adaptation(dot_checkpoint, tmp_path)
    assert not is_original and result.model_labelled and "unreviewed model labels" in str(result)


def test_held_out_frames_have_reviewed_labels(tmp_path):
    samples = open_dataset(write_dataset(tmp_path, COUNTS)).load_samples("all")
    samples = [replace(sample, is_model_labelled=index < 4) for index, sample in enumerate(samples)]
    assert adaptation.select_held_out_indices(samples) == [6, 7]


def test_weights_are_interpolated_until_dense_drift_is_within_limit(dot_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation, "_DRIFT_CROWD_COUNT", 2)
    recipe, original = load_recipe("adapt", FAST_OVERRIDES), load_checkpoint(dot_checkpoint)
    samples = open_dataset(write_dataset(tmp_path)).load_samples("all")
    with open_device_context(recipe.run) as context:
        adapter = adaptation.SiteAdapter(original, samples, recipe, context)
    fractions = []
    for bias_shift in np.geomspace(0.02, 2, 7):
        tuned = copy.deepcopy(original.network).requires_grad_(False)
        tuned.head.bias -= bias_shift
        fraction, drift = adapter._limit_dense_drift(tuned)
        assert (original.network.head.bias - tuned.head.bias).item() == pytest.approx(fraction * bias_shift, abs=1e-5)
        assert abs(drift) <= adaptation.MAX_DENSE_DRIFT or fraction == adaptation.INTERPOLATION_FRACTIONS[-1]
        fractions.append(fraction)
    assert fractions == sorted(fractions, reverse=True) and fractions[0] == 1 and len(set(fractions)) > 2


def test_invalid_arguments_are_rejected_before_training(tmp_path):
    with pytest.raises(UserError, match="label at least 4"):
        adapt_model(write_dataset(tmp_path / "few", (1, 2)), tmp_path / "site.onnx")
    with pytest.raises(UserError, match=r"such as site\.onnx"):
        adapt_model(write_dataset(tmp_path / "site"), tmp_path / "site")
    with pytest.raises(UserError, match="cannot be trained"):
        adapt_model(tmp_path / "site", tmp_path / "site.onnx", SHIPPED_MODEL)
