"""Tests that run the Grafana dashboards' queries against a real Prometheus, which scrapes 40 simulated sites."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import urllib3
import yaml

import configs
from runtime.common.quality_flags import QualityFlag
from runtime.common.types import ModelIdentity
from runtime.pipeline.observation import Timestamp
from runtime.state.snapshot import OutputStatus, SnapshotProvider
from runtime.web.metrics import CONTENT_TYPE, SiteMetricsCollector
from tests.runtime.flow.test_site_integration import DOOR_LINES, submit_crossings
from tests.support.processes import ServerProcess, find_free_port, require_program, wait_until
from tests.support.sites import SiteStateDriver

MONITORING_DIRECTORY = Path(configs.__file__).parent / "monitoring"
DASHBOARDS = {
    path.stem: json.loads(path.read_text()) for path in MONITORING_DIRECTORY.glob("grafana/dashboards/*.json")
}
SITE_COUNT = 40
INTERVAL = "500ms"
# The indices of the sites that differ from the others.
NEVER_REACHED, CAMERA_DOWN, TOO_DARK, ACKNOWLEDGED, BECOMES_UNREACHABLE = 0, 1, 2, 38, 39
ALARM_LIMIT = 365


class SimulatedSite:
    """A site with `10 * index` people on its platform, whose metrics come from the real state and collector."""

    def __init__(self, index):
        self.driver = SiteStateDriver(
            device=f"station-{index}",
            cameras={"platform": {"source": "0"}, "gate": {"source": "1", "lines": DOOR_LINES}},
            groups={"entrances": ["gate/door"]},
            alarms={"full": {"watch": "platform", "above": ALARM_LIMIT, "hold_s": 0}},
        )
        flags = [QualityFlag("too_dark", "the frame is too dark")] if index == TOO_DARK else []
        self.driver.submit_count("platform", None if index == CAMERA_DOWN else 10 * index, 0, flags)
        submit_crossings(self.driver, "gate", 0, inward=1000)
        self.driver.state.update_output_statuses({"history": OutputStatus()}, Timestamp.now())
        if index == ACKNOWLEDGED:
            self.driver.state.acknowledge_alarm("full", "page")
        self.is_reachable = index != NEVER_REACHED
        self.provider = SnapshotProvider(self.driver.state.create_snapshot())
        self.provider.heartbeat_s = math.inf
        self.collector = SiteMetricsCollector(self.provider, lambda: {"platform": ModelIdentity("edge.onnx", "e" * 64)})

    def add_crossings(self, inward, outward):
        submit_crossings(self.driver, "gate", 0.2, inward, outward)
        self.provider.snapshot = self.driver.state.create_snapshot()


class PrometheusClient:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        return urllib3.request("GET", f"{self.url}/-/ready", retries=False).status == 200

    def run_query(self, expression, device="station-37"):
        """Return the labels and value of each sample of a panel's `expression`, with Grafana's variables filled in."""
        substitutions = {"$device": device, "$__range:1m": "1m:1s", "$__range": "1m", "$__rate_interval": "1m"}
        for variable, value in substitutions.items():
            expression = expression.replace(variable, value)
        response = urllib3.request("GET", f"{self.url}/api/v1/query", fields={"query": expression}).json()
        assert response["status"] == "success", (expression, response)
        return [(sample["metric"], float(sample["value"][1])) for sample in response["data"]["result"]]

    def query_column(self, panel_title, column, *key_labels):
        """Return the values in `column` of a table of the fleet dashboard, by the values of `key_labels`."""
        panel = find_panel(panel_title)
        new_names = panel["transformations"][-1]["options"]["renameByName"]
        expressions = {
            new_names.get("Value") or new_names[f"Value #{target['refId']}"]: target["expr"]
            for target in panel["targets"]
        }
        return {
            tuple(labels[key] for key in key_labels): value for labels, value in self.run_query(expressions[column])
        }

    def query_stat(self, panel_title):
        return [value for _, value in self.run_query(find_panel(panel_title, "stat")["targets"][0]["expr"])]


def find_panel(title, panel_type="table"):
    return next(
        panel for panel in DASHBOARDS["fleet"]["panels"] if (panel["title"], panel["type"]) == (title, panel_type)
    )


@pytest.fixture
def sites():
    return [SimulatedSite(index) for index in range(SITE_COUNT)]


@pytest.fixture
def metrics_port(sites):
    """Serve the metrics of each site at /INDEX."""

    class MetricsHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            site = sites[int(self.path[1:])]
            body = site.collector.render_text()
            self.send_response_only(200 if site.is_reachable else 502)
            self.send_header("Content-Type", CONTENT_TYPE)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), MetricsHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def prometheus(metrics_port, tmp_path):
    """Run Prometheus with the example configuration and rules, at a tenth of their intervals."""
    config = yaml.safe_load((MONITORING_DIRECTORY / "prometheus.yaml").read_text())
    targets = [
        {"targets": [f"127.0.0.1:{metrics_port}"], "labels": {"__metrics_path__": f"/{index}", "instance": f"b{index}"}}
        for index in range(SITE_COUNT)
    ]
    config["scrape_configs"][0] |= {"scrape_interval": INTERVAL, "static_configs": targets}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    rules = (MONITORING_DIRECTORY / "rules.yaml").read_text()
    (tmp_path / "rules.yaml").write_text(rules.replace("interval: 5s", f"interval: {INTERVAL}"))
    port = find_free_port()
    command = [
        require_program("prometheus"),
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
        f"--scrape.discovery-reload-interval={INTERVAL}",
    ]
    with ServerProcess(command, port):
        client = PrometheusClient(port)
        wait_until(client.is_ready)
        yield client


def test_dashboards_show_state_people_footfall_and_alarms_of_every_site(sites, prometheus):
    wait_until(lambda: prometheus.query_stat("Sites") == [SITE_COUNT] and prometheus.query_stat("Unreachable") == [1])
    sites[BECOMES_UNREACHABLE].is_reachable = False
    for site in sites:
        site.add_crossings(inward=3, outward=1)
    reachable_devices = [f"station-{index}" for index in range(1, SITE_COUNT - 1)]

    expected_states = {(device,): 2 for device in reachable_devices} | {
        ("station-1",): 1,
        ("station-39",): 0,
        ("b0",): 0,
    }
    wait_until(lambda: prometheus.query_column("Sites", "State", "device") == expected_states)
    assert [prometheus.query_stat(title) for title in ("Unreachable", "Degraded", "Alarms raised")] == [[2], [1], [3]]
    expected_alarms = {("station-37",): 1, ("station-38",): 2, ("station-39",): 1}
    assert prometheus.query_column("Raised alarms", "State", "device") == expected_alarms

    people = prometheus.query_column("People now", "People", "device", "place")
    certainties = prometheus.query_column("People now", "Certainty", "device", "place")
    rows = [
        (people.get((f"station-{index}", "platform")), certainties.get((f"station-{index}", "platform")))
        for index in (CAMERA_DOWN, TOO_DARK, 3, BECOMES_UNREACHABLE)
    ]
    assert rows == [(None, 4), (20, 1), (30, 0), (None, None)]

    def has_expected_footfall():
        inward = prometheus.query_column("Footfall in this range", "In", "device", "place")
        return all(
            inward.get((device, place)) == 3 for device in reachable_devices for place in ("gate/door", "entrances")
        )

    wait_until(has_expected_footfall)
    assert set(prometheus.query_column("Releases and models", "Cameras", "model", "digest")) == {
        ("edge.onnx", "e" * 12)
    }
    for dashboard in DASHBOARDS.values():
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                assert prometheus.run_query(target["expr"]) or prometheus.run_query(target["expr"], "station-2"), target


def test_dashboards_refer_to_provisioned_data_source_and_to_each_other():
    data_sources = yaml.safe_load((MONITORING_DIRECTORY / "grafana/datasources/l2hcount.yaml").read_text())
    panels = [panel for dashboard in DASHBOARDS.values() for panel in dashboard["panels"]]
    assert {panel["datasource"]["uid"] for panel in panels} == {data_sources["datasources"][0]["uid"]}
    linked_uids = set(re.findall(r'"/d/([\w-]+)', json.dumps(DASHBOARDS)))
    assert linked_uids == {dashboard["uid"] for dashboard in DASHBOARDS.values()}
