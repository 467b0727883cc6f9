import csv
import hashlib
import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from runtime import Counter
from runtime.site.settings import load_site
from tests.released import list_released_files, read_released_file
from tests.released.store import STORED_DIRECTORY, convert_to_json_values, create_test_image, serve_camera_and_webhook

TINY_COUNT = json.loads((STORED_DIRECTORY / "counts.json").read_text())["edge"]
DEMO_COUNT = 6.59  # what that release counted in `demo_frame`


def drop_added_keys(old, new):
    """Return `new` without the keys that `old` does not have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: drop_added_keys(old[key], new[key]) for key in old if key in new}
    return new


def parse_csv_rows(text):
    return list(csv.DictReader(text.splitlines()))


def assert_starts_with_stored_rows(stored_name, text):
    old_rows = parse_csv_rows((STORED_DIRECTORY / stored_name).read_text())
    for old, new in zip(old_rows, parse_csv_rows(text)[: len(old_rows)], strict=True):
        old_time, new_time = (datetime.fromisoformat(row.pop("time")) for row in (old, new))
        assert abs(new_time - old_time) <= timedelta(milliseconds=1)  # that release cut times off where this rounds
        assert drop_added_keys(old, new) == old


def test_site_file_loads_to_same_values():
    old = json.loads((STORED_DIRECTORY / "site.json").read_text())
    assert drop_added_keys(old, convert_to_json_values(load_site(STORED_DIRECTORY / "site.yaml"))) == old


def test_history_export_is_complete_and_read_only(working_directory, run_command):
    for options, name in (("", "history-counts.csv"), ("--events", "history-events.csv")):
        exported = run_command(f"runtime.history history.db {options}")
        assert_starts_with_stored_rows(name, exported)
        assert len(parse_csv_rows(exported)) == len(parse_csv_rows((STORED_DIRECTORY / name).read_text()))
    assert Path("history.db").read_bytes() == (STORED_DIRECTORY / "history.db").read_bytes()


@pytest.mark.parametrize("state_dir", ["named", "default"])
def test_site_resumes_history_csv_and_alarm_state(
    working_directory, run_command, monkeypatch, empty_cache_directory, state_dir
):
    [undelivered] = json.loads(Path("alarms.json").read_text())["undelivered"]["webhook"]
    site = Path("running.yaml")
    if state_dir == "default":
        site.write_text(site.read_text().replace("state_dir: .\n", ""))
        (empty_cache_directory / "sites").mkdir(parents=True)
        name = hashlib.sha256(bytes(site.absolute())).hexdigest()[:16]
        Path("alarms.json").rename(empty_cache_directory / "sites" / f"{name}.json")
    with serve_camera_and_webhook(webhook_status=200) as (variables, events):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        printed = run_command("runtime.stream --config running.yaml --max-frames 2 --json")
    records = [json.loads(line) for line in printed.splitlines()]
    assert all(record["alarms"] == ["Busy"] for record in records) and records[-1]["status"] == "ok"
    assert [drop_added_keys(undelivered, event) for event in events if event["state"] in ("raised", "cleared")] == [
        undelivered
    ]
    history = run_command("runtime.history history.db")
    assert_starts_with_stored_rows("history-counts.csv", history)
    assert len(parse_csv_rows(history)) > len(parse_csv_rows((STORED_DIRECTORY / "history-counts.csv").read_text()))
    assert_starts_with_stored_rows("history-events.csv", run_command("runtime.history history.db --events"))
    counts = Path("counts.csv").read_text(encoding="utf-8-sig")
    assert counts.startswith((STORED_DIRECTORY / "counts.csv").read_text(encoding="utf-8-sig"))
    assert len({len(row) for row in csv.reader(counts.splitlines())}) == 1
    assert parse_csv_rows(counts)[-1]["time"] == records[-1]["time"]


def test_model_file_gives_same_count():
    with Counter(STORED_DIRECTORY / "edge.onnx", "fp32") as counter:
        assert counter.count(create_test_image(), counter.sizer((128, 96))).count == pytest.approx(TINY_COUNT, rel=1e-4)


def test_exported_checkpoint_gives_same_count(working_directory, run_command):
    run_command("export.to_onnx edge.safetensors -o again.onnx")
    with Counter("again.onnx", "fp32") as counter:
        assert counter.count(create_test_image(), counter.sizer((128, 96))).count == pytest.approx(TINY_COUNT, rel=1e-4)


@pytest.mark.parametrize("name", ["paper.safetensors", "runtime/models/edge.safetensors"])
def test_checkpoint_loads_every_weight(working_directory, name):
    from safetensors.torch import load_file

    from train.checkpoint import load_checkpoint

    path = Path(Path(name).name)
    if "/" in name:
        path.write_bytes(read_released_file(name))
    loaded, stored = load_checkpoint(path).network.state_dict(), load_file(path)
    assert loaded.keys() == stored.keys() and all(loaded[key].equal(stored[key]) for key in stored)


def test_shipped_model_keeps_int8_ranges_and_count(working_directory, demo_frame):
    from runtime.backends.model_file import ModelFile

    Path("shipped.onnx").write_bytes(read_released_file("runtime/models/edge.onnx"))
    assert ModelFile.load("shipped.onnx").info.calibration.ranges
    with Counter("shipped.onnx", "fp32") as counter:
        assert counter.count(demo_frame, counter.sizer((768, 576))).count == pytest.approx(DEMO_COUNT, rel=0.02)


def test_shipped_site_files_recipes_and_tables_load(working_directory):
    from train.engine.experiments import load_table
    from train.recipe import load_recipe

    names = [name for name in list_released_files("configs", ".yaml") if "monitoring" not in name]
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(read_released_file(name))
    for name in names:
        if "site" in name:
            assert load_site(Path(name)).cameras
        elif "tables" in name:
            table = load_table(name)
            for row in table.rows.values():  # from the copies, since `paper_mixed` no longer ships
                assert load_recipe(f"configs/{row.recipe or table.recipe}.yaml", row.overrides)
        else:
            assert load_recipe(name).method
