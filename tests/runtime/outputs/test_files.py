"""Tests of the JSON Lines, CSV and history outputs, and of the backlog."""

import csv
import io
import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime, timezone

import pytest

from runtime.common.errors import UserError
from runtime.config.outputs import HistoryConfig
from runtime.outputs.background_writer import stop_writers
from runtime.outputs.base import Output
from runtime.outputs.history_writer import HistoryWriter
from runtime.outputs.text_files import CsvOutput, JsonLinesOutput
from runtime.storage.csv_export import export_csv
from tests.support.cameras import FakeHttpCamera, render_block_scene, write_video
from tests.support.processes import wait_until
from tests.support.sites import LEFT_ZONE, RunningSite, SiteStateDriver, StreamProcess, build_environment, write_site

FORMAT_1_HISTORY_SQL = """
CREATE TABLE counts (unix_s REAL, device TEXT, place TEXT, kind TEXT, status TEXT, mean REAL, peak REAL, per_m2 REAL,
                     run_s REAL);
CREATE TABLE events (unix_s REAL, device TEXT, alarm TEXT, state TEXT, place TEXT, measure TEXT, value REAL,
                     run_s REAL);
INSERT INTO counts VALUES (1e9, 'board', 'hall', 'camera', 'ok', 7.5, 9, NULL, 10);
INSERT INTO events VALUES (1e9, 'board', 'full', 'raised', 'hall', 'count', 8, 10);
PRAGMA application_id = 0x4C324843; PRAGMA user_version = 1; PRAGMA journal_mode = WAL;
"""
FORMULA_NAME = '=1+1, "é"'


def write_records(output, records):
    """Start `output`, enqueue `records`, and wait until it has stopped."""
    output.start()
    for record in records:
        output.enqueue_record(record)
    stop_writers([output], lambda: False)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def read_history_rows(path, **options):
    """Return the rows that `export_csv` writes for the history at `path`, as dictionaries."""
    target = io.StringIO()
    export_csv(path, target, **options)
    return parse_csv(target.getvalue())


def create_history_writer(path, **settings):
    return HistoryWriter(path, HistoryConfig(path=path, **settings))


def test_file_outputs_store_every_record_and_no_images(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(count, count) for count in (2, 4, 12)])
    outputs = {"jsonl": "out/{date}.jsonl", "csv": "out/counts.csv", "history": {"path": "out/history.db"}}
    cameras = {FORMULA_NAME: {"source": "clip.avi", "zones": {"left": LEFT_ZONE}}}
    alarms = {"full": {"watch": FORMULA_NAME, "above": 5, "hold_s": 0}}
    records = RunningSite(write_site(tmp_path, cameras=cameras, alarms=alarms, outputs=outputs)).run_to_completion()
    jsonl_path = tmp_path / "out" / f"{records[0]['time'][:10]}.jsonl"
    assert {path.name for path in jsonl_path.parent.iterdir()} == {jsonl_path.name, "counts.csv", "history.db"}
    assert [json.loads(line) for line in jsonl_path.read_text().splitlines()] == records
    csv_rows = parse_csv((tmp_path / "out/counts.csv").read_text())
    assert [float(row["count"]) for row in csv_rows] == [2, 2, 4, 4, 12, 10]
    assert (csv_rows[0]["device"], csv_rows[1]["place"]) == ("board", f"'{FORMULA_NAME}/left")
    camera_row, _ = read_history_rows(tmp_path / "out/history.db")
    assert (camera_row["device"], camera_row["place"], camera_row["mean"], camera_row["peak"]) == (
        "board",
        f"'{FORMULA_NAME}",
        "6.0",
        "12.0",
    )
    assert [(row["alarm"], row["state"]) for row in read_history_rows(tmp_path / "out/history.db", events=True)] == [
        ("full", "raised")
    ]


def test_restart_appends_after_partial_line(tmp_path):
    record = SiteStateDriver().submit_count("hall", 3, 0)
    for _ in range(2):
        write_records(CsvOutput(tmp_path / "a.csv"), [record])
    assert [row["count"] for row in parse_csv((tmp_path / "a.csv").read_text())] == ["3", "3"]
    (tmp_path / "a.jsonl").write_text('{"time": "20')
    write_records(JsonLinesOutput(tmp_path / "a.jsonl"), [record])
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[1])["count"] == 3


def test_unrelated_or_newer_files_are_rejected(tmp_path):
    (tmp_path / "unrelated.csv").write_text("name,phone\n" * 20)
    with pytest.raises(UserError, match="other columns"):
        CsvOutput(tmp_path / "unrelated.csv")
    with pytest.raises(UserError, match="not a file of records"):
        JsonLinesOutput(tmp_path / "unrelated.csv")
    with pytest.raises(UserError, match="not a history"):
        create_history_writer(tmp_path / "unrelated.csv")
    write_records(create_history_writer(tmp_path / "h.db"), [])
    with closing(sqlite3.connect(tmp_path / "h.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="upgrade"):
        create_history_writer(tmp_path / "h.db")


def test_stale_camera_stores_null_mean(tmp_path):
    write_records(create_history_writer(tmp_path / "h.db"), [SiteStateDriver().submit_count("hall", None, 0)])
    assert [(row["status"], row["mean"]) for row in read_history_rows(tmp_path / "h.db")] == [("stale", "")]


def test_history_row_is_time_weighted_and_marks_lower_bounds(tmp_path):
    cameras = {name: {"source": "0", "area_m2": 5} for name in "ab"}
    driver = SiteStateDriver(cameras=cameras, groups={"all": ["a", "b"]}, smoothing_s=5)
    b_counts = [10] * 10 + [10] * 2 + [None] * 8 + [None] * 10
    records = [
        driver.submit_count(camera, count, second)
        for second, b_count in enumerate(b_counts)
        for camera, count in (("a", 20 if second else 120), ("b", b_count))
    ]
    write_records(create_history_writer(tmp_path / "h.db"), records)
    columns = ("status", "mean", "peak", "per_m2", "coverage")
    assert [tuple(map(row.get, columns)) for row in read_history_rows(tmp_path / "h.db") if row["place"] == "all"] == [
        ("ok", "40.0", "130.0", "4.0", "1.0"),
        ("incomplete", "22.0", "30.0", "2.2", "0.2"),
        ("incomplete", "20.0", "20.0", "2.0", "0.0"),
    ]


@pytest.mark.parametrize("failure", ["moved", "deleted", "corrupt"])
def test_history_is_recreated_after_move_deletion_or_corruption(tmp_path, failure):
    path, driver = tmp_path / "h.db", SiteStateDriver()
    writer = create_history_writer(path, interval_s=1)
    writer.start()
    for second in range(3):
        writer.enqueue_record(driver.submit_count("hall", second, second))
    wait_until(lambda: not writer.backlog)
    if failure == "moved":
        assert len(read_history_rows(path.rename(tmp_path / "earlier.db"))) == 2
    elif failure == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:4096] + b"x" * 3 * 4096)
    writer.enqueue_record(driver.submit_count("hall", 3, 3))
    stop_writers([writer], lambda: False)
    assert [row["mean"] for row in read_history_rows(path)] == ["2.0", "3.0"]


def test_format_1_files_are_read_and_appended_to(tmp_path):
    path, header = tmp_path / "h.db", "time,device,camera,frame,place,kind,status,count,smoothed,per_m2\r\n"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(FORMAT_1_HISTORY_SQL)
    original_rows = read_history_rows(path), read_history_rows(path, events=True)
    assert (original_rows[0][0]["mean"], original_rows[1][0]["kind"]) == ("7.5", "alarm")
    (tmp_path / "a.csv").write_text(header)
    for output in (create_history_writer(path), CsvOutput(tmp_path / "a.csv")):
        write_records(output, [SiteStateDriver().submit_count("hall", 3, 0)])
    assert (read_history_rows(path)[:-1], read_history_rows(path, events=True)) == original_rows and read_history_rows(
        path
    )[-1]["mean"] == "3.0"
    assert [list(row) for row in parse_csv((tmp_path / "a.csv").read_text())] == [header.strip().split(",")]


def test_history_retention_uses_running_time(tmp_path, monkeypatch):
    path, driver = tmp_path / "h.db", SiteStateDriver()
    write_records(create_history_writer(path, keep_days=1), [driver.submit_count("hall", 1, 0)])
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 1e9)
    write_records(create_history_writer(path, keep_days=1), [driver.submit_count("hall", 2, 0)])
    assert [row["mean"] for row in read_history_rows(path)] == ["1.0", "2.0"]
    assert [row["mean"] for row in read_history_rows(path, since=datetime(2050, 1, 1, tzinfo=timezone.utc))] == ["2.0"]
    for count in (3, 4):  # Each run lasts 14 hours.
        writer = create_history_writer(path, keep_days=1)
        writer._start_s -= 14 * 3600
        write_records(writer, [driver.submit_count("hall", count, 0)])
    assert [row["mean"] for row in read_history_rows(path)] == ["3.0", "4.0"]


def test_full_disk_loses_no_records_and_sigkill_leaves_valid_history(tmp_path):
    outputs = {"jsonl": "a.jsonl", "history": {"path": "h.db", "interval_s": 0.2}}
    with FakeHttpCamera(fps=10) as camera:
        path = write_site(tmp_path, cameras={"a": {"source": camera.url}}, outputs=outputs)
        with StreamProcess("--config", path) as stream:
            wait_until(lambda: (tmp_path / "a.jsonl").exists() and (tmp_path / "a.jsonl").stat().st_size)
            original_limit = resource.prlimit(stream.process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(
                stream.process.pid,
                resource.RLIMIT_FSIZE,
                ((tmp_path / "a.jsonl").stat().st_size + 99, original_limit[1]),
            )
            wait_until(lambda: "".join(stream.log).count("is failing") >= 2)
            record_while_full = stream.wait_for_next_record(status="ok")
            resource.prlimit(stream.process.pid, resource.RLIMIT_FSIZE, original_limit)
            wait_until(lambda: "".join(stream.log).count("works again") >= 2)
            wait_until(lambda: read_history_rows(tmp_path / "h.db")[-1]["time"] > record_while_full["time"])
            stream.stop_with_signal(signal.SIGKILL)
    saved_records = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert (
        record_while_full in saved_records
        and saved_records[: len(stream.records)] == stream.records[: len(saved_records)]
    )
    command = [sys.executable, "-m", "runtime.history", tmp_path / "h.db", "-o", tmp_path / "h.csv"]
    subprocess.run(command, env=build_environment(), check=True)
    times = [row["time"] for row in parse_csv((tmp_path / "h.csv").read_text("utf-8-sig"))]
    assert times == sorted(set(times)) and times[0] < record_while_full["time"] < times[-1]
    assert "already exists" in subprocess.run(command, env=build_environment(), capture_output=True, text=True).stderr


class BlockingOutput(Output):
    """Blocks in `write_batch` until the write end of `pipe` is closed."""

    capacity = 4

    def __init__(self):
        super().__init__("blocking")
        self.pipe, self.written = os.pipe(), []

    def convert_record(self, record):
        return [record.frame]

    def write_batch(self, batch):
        if batch:
            os.read(self.pipe[0], 1)
        self.written += batch


def test_blocked_output_drops_items_without_blocking_live_camera(tmp_path, caplog):
    with FakeHttpCamera(fps=50) as camera:
        site = RunningSite(write_site(tmp_path, cameras={"a": {"source": camera.url}}))
        site.runner.outputs.append(blocked_output := BlockingOutput())
        with site:
            site.wait_for_record(frame=12)
    os.close(blocked_output.pipe[1])
    assert blocked_output.dropped_count > 0 and not site.completed
    assert "were not written" in caplog.text


def test_recording_waits_for_slow_output(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(1, seed) for seed in range(12)])
    site = RunningSite(write_site(tmp_path, cameras={"a": {"source": "clip.avi"}}))
    site.runner.outputs.append(slow_output := BlockingOutput())
    os.close(slow_output.pipe[1])
    site.run_to_completion()
    assert slow_output.written == list(range(12))
