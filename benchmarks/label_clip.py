"""Label a sparse video with a person detector, and write a labelled directory that train.evaluate can score.

The labels come from a model (DETR ResNet-50, which needs `pip install transformers`). Each head point is placed near
the top of its box, so the counts are more reliable than the positions.
"""

import json
from pathlib import Path

import cv2

from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.images import write_image

DETECTOR_MODEL_ID = "facebook/detr-resnet-50"
MIN_SCORE = 0.9


def main() -> None:
    parser = CommandParser("benchmarks.label_clip", __doc__, "runtime/sources/demo.mp4 -o data/demo/test")
    parser.add_argument("video")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--first", type=int, default=0, help="the index of the first frame to label")
    parser.add_argument(
        "--every", type=parse_positive_int, default=5, help="the interval between labelled frames, in frames"
    )
    args = parser.parse_args()

    from PIL import Image
    from transformers import pipeline

    detector = pipeline("object-detection", DETECTOR_MODEL_ID, model_kwargs={"use_kernels": False})
    video = cv2.VideoCapture(args.video)
    for index in range(args.first, int(video.get(cv2.CAP_PROP_FRAME_COUNT)), args.every):
        video.set(cv2.CAP_PROP_POS_FRAMES, index)
        frame = video.read()[1]
        detections = detector(Image.fromarray(frame[..., ::-1]), threshold=MIN_SCORE)
        boxes = [detection["box"] for detection in detections if detection["label"] == "person"]
        points = [[(box["xmin"] + box["xmax"]) / 2, 0.93 * box["ymin"] + 0.07 * box["ymax"]] for box in boxes]
        write_image(args.output / f"{index:04}.png", frame)
        (args.output / f"{index:04}.json").write_text(json.dumps({"points": points}))


if __name__ == "__main__":
    run_command(main)
