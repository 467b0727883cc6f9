import json
import re
import shlex
from pathlib import Path

import cv2
import pytest

from runtime.site.settings import load_site
from tests import test_structure
from tests.released import list_released_files, read_released_file
from tests.support.cameras import write_demo_clip
from tests.train.support import TINY_RUN_OVERRIDES, write_dataset

RECORD_KEYS = (
    "time device camera frame status reason count smoothed per_m2 latency_ms zones zones_smoothed zones_per_m2 unzoned "
    "groups alarms events position_s"
)


@pytest.fixture(scope="module")
def released_pages():
    return {name: read_released_file(name).decode() for name in ["README.md", *list_released_files("docs", ".md")]}


@pytest.fixture
def sample_media(working_directory, demo_frame):
    Path("holiday").mkdir()
    for name in ("photo.jpg", "holiday/beach.jpg"):
        cv2.imwrite(name, demo_frame[130:354, 220:444])
    return write_demo_clip(working_directory / "concert.mp4", "320x240", fps=2, seconds=2)


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


def test_commands_accept_documented_arguments(released_pages):
    text = "\n".join(block for page in released_pages.values() for block in extract_code_blocks(page, "sh"))
    commands = re.findall(r"python -m ((?:runtime|calib|export|train)\.[\w.]+)([^\n|>&;]*)", text)
    assert len(commands) > 30
    for module, arguments in commands:
        with pytest.MonkeyPatch.context() as monkeypatch:
            words = shlex.split(arguments, comments=True)
            test_structure.test_documented_command_accepts_arguments(monkeypatch, module, words)


def test_documented_python_programs_print_counts(released_pages, sample_media, capfd):
    Path("site.yaml").write_text("cameras:\n  hall: {source: concert.mp4}\n")
    programs = [block for page in released_pages.values() for block in extract_code_blocks(page, "python")]
    expected = [r"[\d.]+\n", r"(hall [\d.]+\n){4}", r".+\n[\d.]+ \(\d+, \d+\) \(\d+, \d+\)\n", r"([\d.]+\n){4}"]
    for program, output in zip(programs, expected, strict=True):
        exec(program.replace('"demo"', '"concert.mp4"'), {})  # a shorter clip
        assert re.fullmatch(output, capfd.readouterr().out), program


def test_documented_site_file_and_outputs_are_valid(released_pages, working_directory, run_command):
    site = extract_code_blocks(released_pages["docs/site-file.md"], "yaml")[0]
    Path("shown.yaml").write_text(site)
    run_command("runtime.stream --config shown.yaml --check")
    outputs = "".join(extract_code_blocks(released_pages["docs/outputs.md"], "yaml"))
    Path("shown.yaml").write_text(site.removesuffix("  web:\n") + re.sub(r"(?m)^(?=.)", "  ", outputs))
    loaded = load_site(Path("shown.yaml")).outputs
    assert all((loaded.jsonl, loaded.csv, loaded.history, loaded.web, loaded.metrics, loaded.webhook))


def test_counting_commands_produce_documented_output(sample_media, run_command):
    printed = run_command("runtime.count photo.jpg holiday/ --heatmap maps --json --model edge.onnx")
    assert [(line["source"], line["count"] >= 0) for line in map(json.loads, printed.splitlines())] == [
        ("photo.jpg", True),
        ("holiday/beach.jpg", True),
    ]
    assert sorted(path.name for path in Path("maps").iterdir()) == ["beach.heat.jpg", "photo.heat.jpg"]
    printed = run_command("runtime.stream --camera concert.mp4 --video heat.mp4 --json --model edge.onnx")
    records = [json.loads(line) for line in printed.splitlines()]
    assert all(record.keys() >= set(RECORD_KEYS.split()) for record in records)
    assert [(r["frame"], r["status"], r["position_s"]) for r in records] == [(n, "ok", n / 2) for n in range(4)]
    assert cv2.VideoCapture("heat.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 4
    run_command("runtime.history history.db --since 2027-01-01 -o january.csv")
    assert Path("january.csv").read_text(encoding="utf-8-sig").startswith("time,device,place,kind,status,mean,peak,")


def test_documented_commands_accept_stored_checkpoint_and_model(sample_media, run_command):
    write_dataset(Path("data"))
    run_command("calib.collect concert.mp4 --model edge.onnx -o site.onnx --frames 2")
    run_command("train.grab --camera concert.mp4 -o frames --frames 2 --model site.onnx")
    assert len(list(Path("frames").glob("*.json"))) == 2
    run_command(f"train.fit --config edge --data data -o runs/b init=edge.safetensors {' '.join(TINY_RUN_OVERRIDES)}")
    assert "MAE" in run_command("train.evaluate --data data --model runs/b/model.safetensors")
