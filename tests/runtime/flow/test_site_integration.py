"""End-to-end tests of lines, occupancy and zone measures, from the site file to each output."""

import csv
import io
import json
import sqlite3
from contextlib import closing
from datetime import datetime
from functools import partial
from urllib.request import urlopen

import cv2
import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.config.flow import FLOW_MEASURES
from runtime.counting.counter import PendingResult, Result
from runtime.flow.meter import FRAME_RATE_TOO_LOW, FlowUpdate
from runtime.flow.zones import ZoneFlow
from runtime.outputs.video import render_preview
from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.observation import Observation, Timestamp
from runtime.site.settings import check_paths
from runtime.state.occupancy import DOOR_NOT_COUNTED, STARTED_AFTER_RESET
from runtime.state.site_state import SiteState
from runtime.storage import schema
from runtime.storage.csv_export import export_csv
from tests.runtime.outputs.test_mqtt import get_json_payloads, subscribe_to_all_topics
from tests.support.cameras import write_video
from tests.support.processes import create_mqtt_broker, wait_until
from tests.support.sites import LEFT_ZONE, BlockCounter, RunningSite, SiteStateDriver, create_site_config, write_site
from tests.support.synthetic_scenes import generate_texture, render_density, render_pedestrians

DOOR_LINES = {"door": {"points": [[0.5, 0], [0.5, 1]]}}
GROUND = {"picture": [[0, 0], [1, 0], [1, 1], [0, 1]], "metres": [[0, 0], [8, 0], [8, 5], [0, 5]]}
TWO_DOOR_CAMERAS = {name: {"source": "0", "lines": DOOR_LINES} for name in ("east", "west")}
HALL_OCCUPANCY = {"hall": {"lines": ["east/door", "west/door"], "time_zone": "Europe/Paris"}}
NOON_UNIX_S = datetime.fromisoformat("2027-01-31T12:00+01:00").timestamp()


class RedMarkerCounter(BlockCounter):
    """A fake counter that detects the red head markers drawn by `write_crossing_clip`."""

    def submit(self, frame, sizer=None, source_wh=None, recount=None):
        red_mask = (frame[..., 2].astype(int) - frame[..., 0] > 100).astype(np.uint8)
        heads = cv2.connectedComponentsWithStats(red_mask)[3][1:]
        return PendingResult(lambda: render_density(heads), frame.shape[1::-1], 8)


class FineRedMarkerCounter(RedMarkerCounter):
    """A `RedMarkerCounter` with a stride of 4 pixels, like the paper's network."""

    def submit(self, frame, *args):
        return PendingResult(
            partial(np.kron, super().submit(frame).collect_density(), np.full((2, 2), 0.25, "f")), (256, 160), 4
        )


def write_crossing_clip(directory, fps=7, duration_s=3):
    """Write a clip in which two people cross inward and one outward at 1.5 m/s, and return its camera settings.

    The last crossing is still pending when the clip ends.
    """
    frames = []
    for time_s in np.arange(0, duration_s, 1 / fps):
        heads = [(60 + 48 * time_s, 25), (200 - 48 * time_s, 70), (48 * time_s - 4, 115)]
        frames.append(render_pedestrians(heads)[0] // 2 + generate_texture((160, 256), 9)[..., None] // 2)
        for head in heads:
            cv2.circle(frames[-1], np.rint(head).astype(int).tolist(), 4, (0, 0, 255), -1)
    write_video(directory / "clip.avi", frames, fps)
    return {"source": "clip.avi", "lines": DOOR_LINES}


def submit_crossings(driver, camera, time_s, inward=0, outward=0, **flow):
    """Submit a frame with the given crossings at `time_s` seconds after noon, and return its JSON record."""
    flow = FlowUpdate({"door": (inward, outward)}, **{"duration_s": 1} | flow)
    observation = Observation(
        camera, Timestamp(time_s, NOON_UNIX_S + time_s), result=Result(3, np.ones((1, 1)), (1, 1)), flow=flow
    )
    return json.loads(driver.state.process_observation(observation).json_line)


def submit_stale(driver, camera, time_s):
    """Submit a stale observation at `time_s` seconds after noon, and return its JSON record."""
    observation = Observation(camera, Timestamp(time_s, NOON_UNIX_S + time_s), reason="dark")
    return json.loads(driver.state.process_observation(observation).json_line)


def select_fields(fields, *keys):
    return tuple(fields[key] for key in keys)


def filter_csv_rows(text, place):
    return [row for row in csv.DictReader(io.StringIO(text)) if row["place"] == place]


@pytest.mark.parametrize("counter", [RedMarkerCounter, FineRedMarkerCounter])
def test_flow_from_recording_appears_in_records_csv_history_and_preview(tmp_path, counter):
    camera = write_crossing_clip(tmp_path) | {"flow": True, "ground": GROUND, "zones": {"left": LEFT_ZONE}}
    outputs = {"csv": "counts.csv", "history": {"path": "history.db"}}
    alarms = {"fast": {"watch": "gate/left", "measure": "speed_m_s", "above": 1.2, "hold_s": 0.5}}
    path = write_site(
        tmp_path, cameras={"gate": camera}, occupancy={"hall": {"lines": ["gate/door"]}}, alarms=alarms, outputs=outputs
    )
    for _ in range(2):
        site = RunningSite(path, counter())
        first, *_, last = site.run_to_completion()
        assert [select_fields(record["lines"]["door"], "in", "out", "complete") for record in (first, last)] == [
            (0, 0, True),
            (2, 1, True),
        ]
    assert select_fields(last["occupancy"]["hall"], "in", "out") == (2, 1)
    assert last["flow"]["speed_m_s"] == pytest.approx(1.5, rel=0.1)
    assert (last["zones_flow"]["left"]["direction_deg"], last["alarms"]) == (pytest.approx(270, abs=10), ["fast"])
    export_csv(tmp_path / "history.db", history := io.StringIO())
    for text in ((tmp_path / "counts.csv").read_text(), history.getvalue()):
        assert select_fields(filter_csv_rows(text, "gate/door")[-1], "kind", "status", "in", "out") == (
            "line",
            "ok",
            "2",
            "1",
        )
        assert float(filter_csv_rows(text, "gate")[-1]["speed_m_s"]) == pytest.approx(1.5, rel=0.1)
    preview_frame = site.runner.latest.snapshot.cameras["gate"].preview_frame
    assert (preview_frame.lines[0].totals_label, render_preview(preview_frame)[60, 128, 1] > 200) == (
        "2 in, 1 out",
        True,
    )


def test_low_frame_rate_is_flagged_and_suppresses_flow(tmp_path, caplog):
    camera = write_crossing_clip(tmp_path, fps=1) | {"flow": True, "ground": GROUND}
    records = RunningSite(write_site(tmp_path, cameras={"gate": camera}), RedMarkerCounter()).run_to_completion()
    for record in records:
        assert select_fields(record["lines"]["door"], "in", "complete", "doubts") == (
            None,
            False,
            [FRAME_RATE_TOO_LOW.message],
        )
        assert [key for key, value in record["flow"].items() if value is not None] == ["peak_per_m2"]
        assert select_fields(record, "status", "flow_doubt") == ("ok", FRAME_RATE_TOO_LOW.message)
    assert FRAME_RATE_TOO_LOW.message in caplog.text


def test_live_site_publishes_totals_and_restores_them_after_restart(tmp_path):
    jinja2 = pytest.importorskip("jinja2")
    topic = "l2hcount/board/places/gate%2Fdoor"
    with create_mqtt_broker(tmp_path) as server, subscribe_to_all_topics(server.port) as messages:
        mqtt = {"host": "127.0.0.1", "port": server.port, "interval_s": 0.1, "home_assistant": True}
        cameras = {"gate": write_crossing_clip(tmp_path) | {"loop": True, "flow": True}}
        path = write_site(tmp_path, cameras=cameras, outputs={"mqtt": mqtt, "metrics": {"port": 0}}, state_dir=".")
        with RunningSite(path, RedMarkerCounter()) as site:
            state = wait_until(lambda: [entry for entry in get_json_payloads(messages, topic) if entry["in"]])[0]
            metric = 'l2hcount_people_in_total{device="board",kind="line",place="gate/door"}'
            wait_until(lambda: metric in urlopen(f"{site.url}metrics").read().decode())
        entities = [json.loads(text) for name, text in messages if name.startswith("homeassistant") and text]
    sensor = next(entity for entity in entities if entity["name"] == "gate/door in")
    assert jinja2.Template(sensor["value_template"]).render(value_json=state) == str(state["in"])
    assert (sensor["state_class"], sensor["state_topic"]) == ("total_increasing", topic)
    assert "gate waiting time" in [entity["name"] for entity in entities]

    line_before_restart = [record["lines"]["door"] for record in site.records if record["lines"]["door"]["in"]][-1]
    with RunningSite(write_site(tmp_path, cameras=cameras, state_dir="."), RedMarkerCounter()) as site:
        line_after_restart = site.wait_for_record(status="ok")["lines"]["door"]
    assert select_fields(line_after_restart, "in", "out", "since", "complete") == (
        *select_fields(line_before_restart, "in", "out", "since"),
        False,
    )
    assert line_after_restart["missed_s"] > line_before_restart["missed_s"]


def test_flow_meter_is_not_created_without_lines_or_flow(monkeypatch):
    monkeypatch.setattr("runtime.pipeline.camera_pipeline.CameraFlowMeter", None)
    record = SiteStateDriver(
        cameras={"hall": {"source": "0", "zones": {"left": LEFT_ZONE}, "ground": GROUND}}
    ).submit_count("hall", 4, 0)
    assert select_fields(json.loads(record.json_line), "count", "lines", "flow", "zones_flow") == (4, {}, {}, {})


def test_settings_change_and_reconnection_preserve_pending_crossing(tmp_path):
    settings = create_site_config(cameras={"gate": {"source": "0", "lines": DOOR_LINES}}).cameras["gate"]
    pipeline = CameraPipeline("gate", settings, tmp_path, lambda: None)
    pipeline.counter, flows = None, []
    for index in range(16):
        if index == 13:
            pipeline.apply_settings(settings.model_copy(update={"flow": True}), None)
        frame, density = render_pedestrians([(55 + 40 * index / 7, 80)])
        checked_frame = CheckedFrame(frame, 0, time_s=index / 7, connection_index=index // 15)
        flows.append(pipeline.observe_outcome(checked_frame, Result(1, density, (32, 20), (256, 160))).flow)
    assert [flow.is_incomplete for flow in flows] == [False] * 15 + [True]
    assert flows[-1].crossings == {"door": (1, 0)}


def test_totals_persist_through_outage_and_report_missed_time():
    driver = SiteStateDriver(cameras=TWO_DOOR_CAMERAS)
    lines = [submit_crossings(driver, "east", time_s, 2, 0.5)["lines"]["door"] for time_s in range(12)]
    assert (lines[5]["in_per_min"], *select_fields(lines[-1], "in_per_min", "out_per_min", "complete")) == (
        None,
        120,
        30,
        True,
    )
    keys = ("in", "in_per_min", "missed_s", "status", "complete")
    assert select_fields(submit_stale(driver, "east", 16)["lines"]["door"], *keys) == (24, None, 5, "stale", False)
    submit_crossings(driver, "east", 20, is_incomplete=True, duration_s=0)
    assert select_fields(submit_crossings(driver, "east", 21, 1)["lines"]["door"], *keys) == (25, None, 9, "ok", False)


def test_moved_line_retains_totals_and_new_line_starts_at_zero():
    driver = SiteStateDriver(cameras=TWO_DOOR_CAMERAS)
    submit_crossings(driver, "east", 0, 5)
    moved_line = {"points": [[0.4, 0], [0.4, 1]]}
    driver.update_settings(cameras={"east": {"source": "0", "lines": {"door": moved_line, "other": moved_line}}})
    assert [line["in"] for line in submit_crossings(driver, "east", 1, 1)["lines"].values()] == [6, 0]


def test_occupancy_sums_lines_raises_alarm_and_resets_daily():
    driver = SiteStateDriver(
        cameras=TWO_DOOR_CAMERAS, occupancy=HALL_OCCUPANCY, alarms={"full": {"watch": "hall", "above": 9, "hold_s": 0}}
    )
    keys = ("count", "status", "complete", "doubts")
    assert select_fields(submit_crossings(driver, "east", 0, 0, 2)["occupancy"]["hall"], "count", "status") == (
        0,
        "incomplete",
    )
    submit_crossings(driver, "east", 1, 12)
    record = submit_crossings(driver, "west", 1, 1, 3)
    assert (*select_fields(record["occupancy"]["hall"], *keys), record["alarms"]) == (
        10,
        "ok",
        True,
        [STARTED_AFTER_RESET.message],
        ["full"],
    )
    submit_stale(driver, "west", 5)
    record = submit_crossings(driver, "east", 5, 0, 6)
    assert (*select_fields(record["occupancy"]["hall"], "count", "status"), record["alarms"]) == (
        4,
        "incomplete",
        ["full"],
    )
    submit_crossings(driver, "west", 9, is_incomplete=True)
    record = submit_crossings(driver, "west", 10)
    assert select_fields(record["occupancy"]["hall"], "missed_s", "complete") == (8, False)
    assert record["alarms"] == ["full"]
    assert submit_crossings(driver, "west", 16 * 3600 - 1)["occupancy"]["hall"]["count"] == 4
    record_after_reset = submit_crossings(driver, "west", 16 * 3600, 1)
    assert select_fields(record_after_reset["occupancy"]["hall"], *keys, "since") == (
        1,
        "ok",
        True,
        [],
        "2027-02-01T03:00:00.000+00:00",
    )
    assert record_after_reset["lines"]["door"]["in"] == 2


@pytest.mark.parametrize(("downtime_s", "expected_count", "missed_s"), [(60, 7, 60), (17 * 3600, 0, 3600)])
def test_occupancy_is_restored_after_restart_unless_reset_time_passed(downtime_s, expected_count, missed_s):
    driver = SiteStateDriver(cameras=TWO_DOOR_CAMERAS, occupancy=HALL_OCCUPANCY)
    submit_crossings(driver, "east", 0, 7)
    driver.state = SiteState(driver.state.site, driver.state.create_snapshot().persisted_state, driver.events.append)
    hall = submit_crossings(driver, "east", downtime_s)["occupancy"]["hall"]
    assert (hall["count"], hall["missed_s"], DOOR_NOT_COUNTED.message in hall["doubts"]) == (
        expected_count,
        missed_s,
        True,
    )


@pytest.mark.parametrize("measure", [key for key, entry in FLOW_MEASURES.items() if entry.can_alarm])
def test_each_flow_measure_can_raise_alarm(measure):
    place = "east/door" if FLOW_MEASURES[measure].scope == "line" else "east"
    camera = TWO_DOOR_CAMERAS["east"] | {"flow": True, "ground": GROUND}
    driver = SiteStateDriver(cameras={"east": camera}, alarms={"it": {"watch": place, "measure": measure, "above": 2}})
    records = [
        submit_crossings(driver, "east", time_s, 1, 1, is_incomplete=True, zones={"east": ZoneFlow(*[3] * 8)})
        for time_s in range(20)
    ]
    assert (records[4]["alarms"], records[-1]["alarms"]) == ([], ["it"])


def test_alarm_is_not_cleared_while_flow_is_unavailable():
    alarms = {"queue": {"watch": "east", "measure": "wait_s", "above": 60, "hold_s": 0}}
    driver = SiteStateDriver(cameras={"east": {"source": "0", "flow": True}}, alarms=alarms)
    submit_crossings(driver, "east", 0, zones={"east": ZoneFlow(wait_s=100)})
    for time_s in range(1, 5):
        submit_crossings(driver, "east", time_s, quality_flag=FRAME_RATE_TOO_LOW, zones={"east": ZoneFlow()})
    assert [(event.state, event.reason) for event in driver.events] == [
        ("raised", None),
        ("unknown", FRAME_RATE_TOO_LOW.message),
    ]


def test_csv_and_history_without_flow_columns_are_migrated_without_loss(tmp_path):
    legacy_csv = (
        "time,device,camera,frame,place,kind,status,count,smoothed,per_m2\r\nthen,board,gate,0,gate,camera,ok,1,1,\r\n"
    )
    (tmp_path / "counts.csv").write_text(legacy_csv, newline="")
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection, connection:
        for statement in (*schema.MIGRATIONS[0], "PRAGMA user_version = 1"):
            connection.execute(statement)
        connection.execute("INSERT INTO counts VALUES (0, 'board', 'old', 'camera', 'ok', 7, 8, NULL, 1)")
    outputs = {"csv": "counts.csv", "history": {"path": "history.db"}}
    RunningSite(
        write_site(tmp_path, cameras={"gate": write_crossing_clip(tmp_path)}, outputs=outputs), RedMarkerCounter()
    ).run_to_completion()
    export_csv(tmp_path / "history.db", history := io.StringIO())
    assert select_fields(filter_csv_rows(history.getvalue(), "old")[0], "mean", "peak", "in") == ("7.0", "8.0", "")
    for text in (history.getvalue(), (tmp_path / "counts.csv").read_text()):
        assert filter_csv_rows(text, "gate/door")[-1]["in"] == "2"
    assert [path.read_bytes() for path in tmp_path.glob("counts.csv.outgrown-*")] == [legacy_csv.encode()]


@pytest.mark.parametrize(
    ("camera", "site_settings", "expected_message"),
    [
        ({"lines": {"door": {"points": [[0.5, 0.5], [0.5, 0.5]]}}}, {}, "two consecutive points coincide"),
        ({"lines": {"door": {"points": [[300, 0], [300, 500]]}}}, {}, "divide pixels"),
        ({"lines": [DOOR_LINES]}, {}, "expected named entries"),
        ({"zones": {"door": LEFT_ZONE}}, {}, "'a/door' names two"),
        ({"fixed": False}, {}, "require a stationary camera"),
        ({"usual_direction_deg": 90}, {}, "add flow: true"),
        ({"source": "."}, {}, "still images have no timestamps"),
        ({}, {"occupancy": {"hall": {"lines": ["door"]}}}, "did you mean 'a/door'"),
        ({"lines": {}}, {"occupancy": {"hall": {"lines": ["door"]}}}, "no camera has lines"),
        ({}, {"occupancy": {"hall": {"lines": ["a/door", "a/door"]}}}, "listed twice"),
        ({}, {"occupancy": {"hall": {"lines": ["a/door"], "reset_at": 4}}}, "time of day"),
        ({}, {"occupancy": {"hall": {"lines": ["a/door"], "time_zone": "Paris"}}}, "Europe/Paris"),
        ({}, {"alarms": {"x": {"watch": "a/door", "above": 1}}}, "in_per_min"),
        ({}, {"alarms": {"x": {"watch": "a", "measure": "in", "above": 1}}}, "watch a line"),
        ({"flow": True}, {"alarms": {"x": {"watch": "a", "measure": "jammed", "above": 1}}}, "ground points"),
    ],
)
def test_invalid_flow_setting_is_rejected_with_remedy(tmp_path, camera, site_settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        check_paths(
            create_site_config(cameras={"a": {"source": "0", "lines": DOOR_LINES} | camera}, **site_settings),
            tmp_path / "site.yaml",
        )
