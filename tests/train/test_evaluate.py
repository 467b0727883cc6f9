import csv
import json
import math

import cv2
import numpy as np
import pytest

from runtime.backends.model_file import DEMO_CLIP, SHIPPED_CHECKPOINT
from runtime.common.errors import UserError
from runtime.common.images import read_image, write_image
from runtime.counting.counter import Counter
from tests.support.commands import parse_json_lines, run_module
from train.evaluation.evaluator import evaluate_model

TRUE_COUNTS = {"a.png": 0, "b.png": 3, "c.png": 40}


@pytest.fixture(scope="module")
def frame_directory(tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("frame_directory"), cv2.VideoCapture(str(DEMO_CLIP)).read()[1]
    for index, name in enumerate(TRUE_COUNTS):
        cv2.imwrite(str(directory / name), frame[130:331, 200 + 150 * index : 451 + 150 * index])
    (directory / "counts.csv").write_text("".join(f"{name},{count}\n" for name, count in TRUE_COUNTS.items()))
    return directory


def test_command_scores_model_file_without_torch(frame_directory, tmp_path):
    arguments = ("--data", frame_directory, "--json", "--csv", tmp_path / "rows.csv")
    (record,) = parse_json_lines(run_module("train.evaluate", *arguments, blocked_modules=("torch",)))
    with Counter(precision="fp32") as counter:
        errors = [
            counter.count(read_image(frame_directory / name)).count - count for name, count in TRUE_COUNTS.items()
        ]
    assert record["images"] == 3 and record["split"] == "all" and "long side at most" in record["resize"]
    assert record["mae"] == pytest.approx(sum(map(abs, errors)) / 3, abs=1e-3)
    assert record["rmse"] == pytest.approx(math.sqrt(sum(error**2 for error in errors) / 3), abs=1e-3)
    assert record["bias"] == pytest.approx(sum(errors) / 3, abs=1e-3)
    assert record["by_crowd_size"]["11-100"]["bias"] == pytest.approx(errors[2], abs=1e-3)
    assert record["worst"][0]["image"] == str(frame_directory / "c.png")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert {row["image"]: float(row["labelled"]) for row in rows} == {
        str(frame_directory / name): count for name, count in TRUE_COUNTS.items()
    }
    assert [float(row["error"]) for row in rows] == pytest.approx(errors, abs=1e-2)


def test_selected_body_boxes_are_drawn_with_their_head_points(tmp_path):
    write_image(tmp_path / "data" / "a.png", np.zeros((300, 200, 3), np.uint8))
    boxes = {"person": [[80, 100], [120, 260]], "bag": [[150, 200], [190, 240]]}
    shapes = [{"label": label, "shape_type": "rectangle", "points": points} for label, points in boxes.items()]
    (tmp_path / "data" / "a.json").write_text(json.dumps({"shapes": shapes}))
    arguments = ("--data", tmp_path / "data", "--label", "person", "--draw-labels", tmp_path / "drawn")
    assert "read as whole bodies" in run_module("train.evaluate", *arguments).stderr
    green = read_image(tmp_path / "drawn" / "a.png.labels.jpg")[..., 1]
    assert green[110, 100] > 150 and green[200, 80] > 100
    assert green[180, 100] < 20 and green[200:241, 150:191].max() < 20


@pytest.mark.parametrize(("option", "name"), [("csv", "counts.csv"), ("draw_labels", ".")])
def test_output_inside_dataset_is_rejected(frame_directory, option, name):
    with pytest.raises(UserError, match="inside the data set"):
        evaluate_model(frame_directory, **{option: frame_directory / name})


@pytest.mark.parametrize("options", [{}, {"max_side": 120}, {"resize": "mpcount", "images": 1}])
def test_checkpoint_and_model_file_have_equal_counts(frame_directory, options):
    checkpoint, model = (
        evaluate_model(frame_directory, SHIPPED_CHECKPOINT, **options),
        evaluate_model(frame_directory, **options),
    )
    assert checkpoint.resize == model.resize
    assert checkpoint.counts == pytest.approx(model.counts, rel=1e-3, abs=1e-3)


def test_split_and_resize_rule_are_reported_and_applied(frame_directory):
    capped, native = (evaluate_model(frame_directory, images=2, resize="native", max_side=side) for side in (100, None))
    assert "split all (2 of its 3 images), at native size, long side at most 100 px" in str(capped)
    assert capped.counts != native.counts


def test_report_contains_scatter_plot_and_worst_images(frame_directory, tmp_path):
    evaluate_model(frame_directory, report=tmp_path)
    assert read_image(tmp_path / "scatter.png").std() > 0
    for name in ("worst-1.jpg", "worst-1-labels.jpg"):
        assert read_image(tmp_path / name).shape == read_image(frame_directory / "c.png").shape


def test_robustness_table_is_included_in_output(frame_directory):
    result = evaluate_model(frame_directory, images=1, robustness=True)
    assert "fog" in result.to_dict()["robustness"].lower() and result.robustness in str(result)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"split": "test"}, "no labelled test split"),
        ({"split": "val"}, "raise --validation-share"),
        ({"model": SHIPPED_CHECKPOINT, "precision": "int8"}, "export it"),
    ],
)
def test_invalid_options_are_rejected(frame_directory, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        evaluate_model(frame_directory, **options)
