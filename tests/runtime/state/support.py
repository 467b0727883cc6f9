"""A site of doors that tests drive with crossings, outages and restarts on a fake clock."""

import json
from datetime import datetime

import numpy as np
from pydantic import TypeAdapter

from runtime.counting.counter import Result
from runtime.flow.meter import FlowUpdate
from runtime.pipeline.observation import Observation, Timestamp
from runtime.site.alarm_state_file import parse_saved_state
from runtime.state.site_state import SiteState
from runtime.state.snapshot import PersistedState
from tests.support.sites import SiteStateDriver, create_site_config

NOON_UNIX_S = datetime.fromisoformat("2027-01-31T12:00+00:00").timestamp()
DOOR_CAMERAS = ("entrance", "exit", "side")
DOOR_LINE = {"points": [[0.5, 0], [0.5, 1]]}

_STATE_ADAPTER = TypeAdapter(PersistedState)
_RESULT = Result(3, np.ones((1, 1)), (1, 1))


class DoorSiteDriver(SiteStateDriver):
    """Has one line for each of `cameras`, an occupancy `hall` with `occupancy_settings`, and an alarm `full` on it."""

    def __init__(self, cameras=DOOR_CAMERAS[:2], above=20, **occupancy_settings):
        self.line_names = dict.fromkeys(cameras, "door")
        self.occupancy_settings = {"time_zone": "UTC", "initial_count": 0} | occupancy_settings
        self.clock_s = 0.0
        self.wall_offset_s = 0.0
        super().__init__(alarms={"full": {"watch": "hall", "above": above, "hold_s": 0}}, **self.build_door_settings())

    def build_door_settings(self):
        lines = [f"{camera}/{name}" for camera, name in self.line_names.items()]
        return {
            "cameras": {
                camera: {"source": f"{camera}.avi", "lines": {name: DOOR_LINE}}
                for camera, name in self.line_names.items()
            },
            "occupancy": {"hall": {"lines": lines} | self.occupancy_settings},
        }

    def submit_crossings(self, camera, crossings, quality_flags=(), **flow_fields):
        """Process a frame of `camera` with the (inward, outward) `crossings`, or a stale observation for None."""
        timestamp = Timestamp(self.clock_s, NOON_UNIX_S + self.clock_s + self.wall_offset_s)
        if crossings is None:
            return self.state.process_observation(Observation(camera, timestamp, reason="no frames"))
        flow = FlowUpdate({self.line_names[camera]: crossings}, duration_s=1, **flow_fields)
        observation = Observation(camera, timestamp, result=_RESULT, flow=flow, quality_flags=quality_flags)
        return self.state.process_observation(observation)

    def advance(self, duration_s=1, **crossings_by_camera):
        """Submit each camera's crossings, by default none, once a second, and return the occupancy's JSON fields."""
        for _ in range(duration_s):
            self.clock_s += 1
            for camera in self.line_names:
                record = self.submit_crossings(camera, crossings_by_camera.get(camera, (0, 0)))
        return json.loads(record.json_line)["occupancy"]["hall"]

    def restart(self, downtime_s=0):
        """Replace the state by one that is restored from its JSON, with the current `line_names`."""
        content = _STATE_ADAPTER.dump_json(self.state.create_snapshot().persisted_state)
        self.values |= self.build_door_settings()
        self.state = SiteState(create_site_config(**self.values), parse_saved_state(content), self.events.append)
        self.clock_s += downtime_s

    def get_alarm(self, name="full"):
        return self.state.create_snapshot().alarms[name]
