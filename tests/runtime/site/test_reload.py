"""Tests of reloading and editing the site file while the site runs."""

import socket

import pytest
import urllib3

from runtime.common.errors import UserError
from runtime.pipeline import counter_pool
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import find_free_port, wait_until
from tests.support.sites import LEFT_ZONE, BlockCounter, RunningSite, write_site

ALARMS = {"full": {"watch": "a", "above": 5, "hold_s": 0}}


@pytest.fixture(scope="module")
def camera():
    with FakeHttpCamera(people=12, fps=5) as camera:
        yield camera


def get_pipelines(site):
    return dict(site.runner._cameras.pipelines)


def test_reload_restarts_only_changed_cameras_and_outputs(tmp_path, camera):
    source = {"source": camera.url}
    unchanged_settings = {"alarms": ALARMS, "outputs": {"jsonl": "a.jsonl"}}
    with RunningSite(write_site(tmp_path, cameras={"a": source, "b": source}, **unchanged_settings)) as site:
        site.wait_for_record(alarms=["full"])
        original, jsonl = get_pipelines(site), site.get_output("jsonl")
        cameras = {"a": source | {"zones": {"left": LEFT_ZONE}}, "b": source | {"rotate": 180}}
        write_site(tmp_path, cameras=cameras, alarms=ALARMS, outputs={"jsonl": "a.jsonl", "csv": "a.csv"})
        site.wait_for_next_record(camera="a", zones={"left": 10}, alarms=["full"])
        site.wait_for_next_record(camera="b", count=12)
        assert [name for name, pipeline in get_pipelines(site).items() if pipeline is original[name]] == ["a"]
        assert site.get_output("jsonl") is jsonl
        write_site(tmp_path, cameras={"a": source}, **unchanged_settings)
        site.wait_for_next_record(camera="a", zones={})
        start_index = site.get_record_count()
        wait_until(lambda: site.get_record_count() > start_index + 3)
    assert {record["camera"] for record in site.records[start_index:]} == {"a"}
    assert [event["state"] for event in site.get_events(kind="alarm")] == ["raised"]
    assert "a/left" in (tmp_path / "a.csv").read_text()


def test_invalid_site_file_is_reported_and_site_continues(tmp_path, camera, caplog):
    valid_settings = {"cameras": {"a": {"source": camera.url}}, "outputs": {"web": {"port": find_free_port()}}}
    with (
        RunningSite(path := write_site(tmp_path, **valid_settings)) as site,
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
    ):
        for invalidate_file, cause in (
            (lambda: path.write_text("cameras: ["), "not valid YAML"),
            (path.unlink, "cannot be read"),
            (lambda: write_site(tmp_path, **valid_settings, model="absent.onnx"), "no model file"),
            (
                lambda: write_site(
                    tmp_path, **valid_settings | {"outputs": {"web": {"port": occupied_socket.getsockname()[1]}}}
                ),
                "listen",
            ),
        ):
            invalidate_file()
            wait_until(lambda cause=cause: any(cause in event["reason"] for event in site.get_events(state="refused")))
            assert cause in urllib3.request("GET", site.url + "api/state").json()["problems"][0]
            site.wait_for_next_record(count=12)
        write_site(tmp_path, **valid_settings)
        wait_until(lambda: site.get_events(kind="site", state="accepted"))
    assert "the site runs on unchanged" in caplog.text


def test_each_model_is_loaded_once_and_closed_when_unused(tmp_path, camera, monkeypatch):
    loaded_counters = {}

    def load_fake_counter(key):
        assert key.model not in loaded_counters
        return loaded_counters.setdefault(key.model, BlockCounter(people_per_block=int(key.model.stem)))

    def write_model_site(model):
        camera_with_model = {"source": camera.url, "model": model}
        return write_site(
            tmp_path, cameras={"a": {"source": camera.url}, "b": camera_with_model, "c": camera_with_model}
        )

    monkeypatch.setattr(counter_pool, "load_counter", load_fake_counter)
    with RunningSite(write_model_site("2.onnx"), default_counter := BlockCounter()) as site:
        for name, count in (("a", 12), ("b", 24), ("c", 24)):
            site.wait_for_record(camera=name, count=count)
        write_model_site("3.onnx")
        site.wait_for_next_record(camera="b", count=36)
        wait_until(lambda: loaded_counters[tmp_path / "2.onnx"].closed)
    assert loaded_counters[tmp_path / "3.onnx"].closed and not default_counter.closed


def test_edit_that_fails_to_apply_is_not_saved(tmp_path, camera):
    with RunningSite(path := write_site(tmp_path, cameras={"a": {"source": camera.url}})) as site:
        site.wait_for_record(count=12)
        original = path.read_bytes()
        with pytest.raises(UserError, match="does not exist"):
            site.runner.edit(lambda saved_site: {("cameras", "b"): {"source": "absent.mp4"}})
        assert path.read_bytes() == original
        site.runner.edit(lambda saved_site: {("alarms",): ALARMS, ("state_dir",): "state"})
        wait_until(lambda: (state := tmp_path / "state/alarms.json").exists() and "full" in state.read_text())
