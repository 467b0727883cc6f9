"""Tests of the interval formula, and of its propagation from a model file to the commands and a site's records."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from runtime import Counter, Result
from runtime.backends.engine_cache import EngineFile
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile, Provenance, combine_licences
from runtime.common.images import write_image
from runtime.common.interval import EMPTY_SHAPE, ErrorModel, ScaleModel, ScaleTerm, format_interval
from runtime.counting.visualization import draw_heat_map
from runtime.doctor import SystemChecker
from runtime.outputs.terminal import format_camera_summary
from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.state.snapshot import CameraStatus
from tests.support.commands import parse_json_lines, run_module
from tests.support.intervals import FACTOR_OF_TWO, create_calibration
from tests.support.sites import LEFT_ZONE, RIGHT_ZONE, SiteStateDriver

LICENCE = "For non-commercial use only"


def create_error_model(feature, weight=1.0, minimum=0.0, maximum=1.0):
    scale = ScaleModel(terms={feature: ScaleTerm(weight=weight, minimum=minimum, maximum=maximum)})
    return FACTOR_OF_TWO.model_copy(update={"scale": scale})


def create_result(count, **fields):
    density = np.full((8, 8), count / 64, np.float32)
    return Result(count, density, (8, 8), (64, 64), **{"interval_calibration": create_calibration()} | fields)


def observe_result(site, result, **frame_fields):
    pipeline = CameraPipeline("hall", site.state.site.cameras["hall"], Path(), lambda: None)
    checked_frame = CheckedFrame(np.zeros((64, 64, 3), np.uint8), 0, arrival_time_s=0, **frame_fields)
    return site.state.process_observation(pipeline.observe_outcome(checked_frame, result))


@pytest.fixture(scope="module")
def calibrated_model(tmp_path_factory):
    write_model = pytest.importorskip("calib.model_file").write_model
    path = tmp_path_factory.mktemp("model") / "calibrated.onnx"
    info = ModelFile.load().info.model_copy(update={"interval_calibration": create_calibration(), "licence": LICENCE})
    write_model(path, SHIPPED_MODEL.read_bytes(), info)
    return path


@given(st.floats(0, 1e5), st.floats(0, 10), st.floats(-1e3, 1e3), st.floats(-5, 5), st.floats(-5, 5))
def test_bounds_are_integers_that_enclose_the_count(count, crowding, weight, lower_quantile, upper_quantile):
    scale = create_error_model("crowding", weight).scale
    error_model = ErrorModel(scale=scale, lower_quantile=lower_quantile, upper_quantile=upper_quantile)
    low, high = create_calibration(error_model).predict_interval(count, EMPTY_SHAPE._replace(crowding=crowding))
    assert type(low) is type(high) is int and 0 <= low <= count <= high


@pytest.mark.parametrize(("count", "expected"), [(0, [0, 1]), (11, [5, 23]), (12, [6, 25]), (999, [499, 1999])])
def test_bounds_are_rounded_inward_and_are_inclusive(count, expected):
    assert create_calibration().predict_interval(count, EMPTY_SHAPE) == expected


def test_features_are_clipped_to_the_calibrated_range():
    calibration = create_calibration(create_error_model("crowding", math.log(2)))
    intervals = [calibration.predict_interval(99, EMPTY_SHAPE._replace(crowding=crowding)) for crowding in (0, 1, 50)]
    assert intervals == [[49, 199], [24, 399], [24, 399]]


def test_upper_scale_applies_only_to_the_upper_bound():
    error_model = FACTOR_OF_TWO.model_copy(update={"upper_scale": ScaleModel(intercept=math.log(2))})
    assert create_calibration(error_model).predict_interval(99, EMPTY_SHAPE) == [49, 399]


def test_density_shape_separates_faint_clear_and_merged_peaks():
    density = np.zeros((8, 24), np.float32)
    density[4, 3], density[4, 11], density[3:5, 18:20] = 0.25, 1, 0.75
    shape = Result(4.25, density, (24, 8), (192, 64)).density_shape
    assert (shape.faint_count, shape.merged_count) == (0.25, 3)


def test_disagreement_is_used_only_with_another_count():
    calibration = create_calibration(with_other_count=create_error_model("disagreement"))
    intervals = [calibration.predict_interval(99, EMPTY_SHAPE, other_count) for other_count in (None, 99, 49, 199)]
    assert intervals == [[49, 199], [49, 199], [24, 399], [24, 399]]
    assert create_calibration().predict_interval(99, EMPTY_SHAPE, 49) == [49, 199]


@pytest.mark.parametrize("feature", ["brightness", "disagreement"])
def test_unavailable_feature_is_rejected(feature):
    with pytest.raises(ValidationError, match=f"unknown features: {feature}"):
        create_calibration(create_error_model(feature))


def test_format_interval_groups_digits_and_collapses_equal_bounds():
    assert [format_interval([700, 1400]), format_interval([0, 0])] == ["likely 700 to 1,400", "likely 0"]


def test_older_metadata_has_no_interval_and_no_licence():
    provenance = Provenance.model_validate_json('{"training": "earlier", "scores": {}}')
    assert (provenance.interval_calibration, provenance.licence) == (None, None)
    assert create_result(12, interval_calibration=None).interval is None


def test_combined_licence_lists_each_licence_once():
    sources = [Provenance(licence=licence) for licence in ("A", None, "B\nA")]
    assert (combine_licences(sources), combine_licences([Provenance()])) == ("A\nB", None)


def test_count_command_prints_the_interval_of_the_python_api(calibrated_model, tmp_path, demo_frame):
    write_image(photo := tmp_path / "a.png", frame := demo_frame[100:300, 300:700])
    with Counter(calibrated_model) as counter:
        result = counter.count(frame)
    assert result.interval == create_calibration().predict_interval(result.count, EMPTY_SHAPE) and result.count > 3
    [record] = parse_json_lines(run_module("runtime.count", photo, "--model", calibrated_model, "--json"))
    assert record["interval"] == result.interval
    text = run_module("runtime.count", photo, "--model", calibrated_model).stdout
    assert text == f"{result.count:8.1f}  {photo}  ({format_interval(result.interval)})\n"


@pytest.mark.usefixtures("small_stress_frames")
def test_engine_retains_the_calibration_and_licence(calibrated_model, empty_cache_directory, demo_frame):
    from export.tensorrt.engine import BuildRequest, build_engine

    path = build_engine(BuildRequest(ModelFile.load(calibrated_model), "int8", cpu=True)).path
    assert EngineFile.open(path).info.model.licence == LICENCE
    with Counter(path) as counter:
        result = counter.count(demo_frame[100:300, 300:700])
    assert result.interval == create_calibration().predict_interval(result.count, EMPTY_SHAPE)


def test_doctor_shows_the_licence_and_calibration(calibrated_model):
    texts = {result.topic: result.text for result in SystemChecker(calibrated_model).run_checks()}
    assert texts["licence"] == f"calibrated.onnx: {LICENCE}"
    assert texts["interval"] == "calibrated.onnx: calibrated on 100 images (test)"


def test_heat_map_shows_the_interval_below_the_count():
    frame, result = np.full((400, 400, 3), 128, np.uint8), create_result(12)
    is_changed = draw_heat_map(frame, result) != draw_heat_map(frame, replace(result, interval_calibration=None))
    rows = np.flatnonzero(is_changed.any((1, 2)))
    assert 10 < rows.min() < rows.max() < 60


def test_only_the_camera_has_an_interval():
    site = SiteStateDriver(cameras={"hall": {"source": "0", "zones": {"left": LEFT_ZONE}}}, groups={"all": ["hall"]})
    record = observe_result(site, create_result(12))
    assert json.loads(record.json_line)["interval"] == [6, 25]
    assert {reading.kind: reading.interval for reading in record.readings} == {
        "camera": [6, 25],
        "zone": None,
        "group": None,
    }
    status = CameraStatus(record)
    assert format_camera_summary(status, brief=False).startswith("12.0 people (likely 6 to 25), frame 0")
    assert format_camera_summary(status, brief=True) == "12 (likely 6 to 25)"


def test_masks_apply_to_both_models_before_the_interval():
    other_density = np.full((8, 8), 24 / 64, np.float32)
    other_density[:, 4:] = 10  # the models disagree only inside the mask
    calibration = create_calibration(with_other_count=create_error_model("disagreement"))
    result = create_result(24, other_density=other_density, interval_calibration=calibration)
    assert result.interval == [3, 163]
    record = observe_result(
        SiteStateDriver(cameras={"hall": {"source": "0", "ignore": {"poster": RIGHT_ZONE}}}), result
    )
    assert (record.count, record.camera_reading.interval) == (12, [6, 25])


def test_lower_bound_and_stale_camera_have_no_interval():
    site = SiteStateDriver()
    record = observe_result(site, create_result(12), fault_reason="part of the view is covered")
    assert (record.status, record.count, record.camera_reading.interval) == ("incomplete", 12, None)
    assert json.loads(site.submit_count("hall", None, 1).json_line)["interval"] is None
