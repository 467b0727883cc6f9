import json

import cv2

from runtime.backends.model_file import DEMO_CLIP
from tests.support.commands import run_module
from train.data.datasets import open_dataset
from train.grab import grab_frames


def test_grab_labels_frames_without_torch_and_preserves_existing_files(tmp_path, caplog):
    source, output = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    frame = cv2.VideoCapture(str(DEMO_CLIP)).read()[1][100:380, 200:770]
    cv2.imwrite(str(source / "a.png"), cv2.rotate(frame, cv2.ROTATE_90_COUNTERCLOCKWISE))
    process = run_module("train.grab", "--camera", source, "-o", output, "--rotate=90", blocked_modules=("torch",))
    assert process.returncode == 0, process.stderr
    label_path = output / "frame-001.json"
    content = json.loads(label_path.read_text())
    assert (content["imagePath"], content["imageHeight"]) == ("frame-001.jpg", 280) and content["shapes"]

    label_path.write_text(json.dumps(content | {"shapes": content["shapes"][1:]}))
    assert grab_frames(str(source), output, rotate=90) == [output / "frame-002.jpg"]
    corrected, unreviewed = open_dataset(output).load_samples("all")
    assert corrected.count == unreviewed.count - 1
    assert not corrected.is_model_labelled and unreviewed.is_model_labelled
    assert "1 of 2 images have unreviewed model labels" in caplog.text

    (output / "counts.csv").write_text("frame-002,31\n")
    assert [sample.count for sample in open_dataset(output).load_samples("all")] == [corrected.count, 31]
