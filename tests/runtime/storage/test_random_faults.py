"""A seeded simulation of kills, restarts, renames, clock jumps and camera faults, checked against its known truth."""

import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from runtime.common.quality_flags import QualityFlag, Uncertainty
from runtime.config.outputs import HistoryConfig
from runtime.counting.predictor import Result
from runtime.flow.meter import FlowUpdate
from runtime.outputs.history_writer import HistoryWriter
from runtime.pipeline.observation import Observation, Timestamp
from runtime.report.history import build_history_report
from runtime.state.renames import Renames
from runtime.state.site_state import SiteState
from runtime.state.snapshot import PersistedState
from runtime.storage.database import open_history
from runtime.storage.durations import HOUR_S
from runtime.storage.rollups import query_rollups
from tests.runtime.report.support import START_UNIX_S, parse_summary
from tests.support.sites import create_site_config

STEP_COUNT = 240
INTERVAL_S = 5
YEAR_S = 365 * 86400
TOO_DARK = QualityFlag("too_dark", "too dark")
FAULTS = ("kill", "restart", "rename", "swap", "clock", "dark", "down")


class TrueValues(NamedTuple):
    unix_s: float
    count: int
    inward: int


class SimulatedSite:
    """Runs a site's state and history writer without threads. Each of two cameras has one line, `door`."""

    def __init__(self, path: Path, seed: int, faults) -> None:
        self.path = path
        self.names = ["east", "west"]
        self.truth = [[], []]
        self._random = random.Random(seed)
        self._faults = faults
        self._fault_ends = {}  # The step at which a fault ends, by its name and camera index.
        self._clock_offset_s = 0
        self._published_totals = [0, 0]
        self._start_process(PersistedState())

    def run(self) -> None:
        for step in range(STEP_COUNT):
            if self._faults and step and self._random.random() < 0.04:
                self._start_fault(self._random.choice(self._faults), step)
            for index in range(len(self.names)):
                values = TrueValues(START_UNIX_S + step, self._random.randint(1, 50), self._random.randint(0, 3))
                self.truth[index].append(values)
                if not self._is_active("stopped", None, step):
                    self._observe_camera(index, step, values)
        self._stop_process()

    def _create_site(self):
        lines = {"door": {"points": [[0.5, 0], [0.5, 1]]}}
        cameras = {name: {"source": str(index), "lines": lines} for index, name in enumerate(self.names)}
        return create_site_config(cameras=cameras, smoothing_s=0)

    def _start_process(self, persisted_state) -> None:
        self._writer = HistoryWriter(self.path, HistoryConfig(path=self.path, interval_s=INTERVAL_S))
        self._state = SiteState(self._create_site(), persisted_state, self._writer.enqueue_event)

    def _stop_process(self) -> None:
        self._writer.request_stop()
        self._writer.write_pending()

    def _is_active(self, fault, index, step) -> bool:
        return step < self._fault_ends.get((fault, index), 0)

    def _start_fault(self, fault, step) -> None:
        index, end_step = self._random.randrange(len(self.names)), step + self._random.randint(2, 14)
        if fault in ("kill", "restart"):
            if fault == "restart":
                self._stop_process()
            else:  # A kill loses the open rows, and possibly the rows that were queued last.
                for _ in range(min(len(self._writer.backlog), self._random.choice([0, 4]))):
                    self._writer.backlog.pop()
                self._writer.write_pending()
            self._start_process(self._state.create_snapshot().persisted_state)
            self._fault_ends["stopped", None] = end_step
        elif fault in ("rename", "swap"):
            old_names = list(self.names)
            if fault == "swap":
                self.names.reverse()
            else:
                self.names[index] = f"camera {step}"
            pairs = [(old, new) for old, new in zip(old_names, self.names, strict=True) if old != new]
            new_names = {old + suffix: new + suffix for old, new in pairs for suffix in ("", "/door")}
            self._state.apply_settings(self._create_site(), Renames(new_names))
            self._writer.enqueue_renames(new_names)
            self._writer.write_pending()
        elif fault == "clock":
            self._clock_offset_s = self._random.choice([YEAR_S, -YEAR_S, -22])
            self._fault_ends[fault, None] = end_step
        else:
            self._fault_ends[fault, index] = end_step

    def _observe_camera(self, index, step, values) -> None:
        offset_s = self._clock_offset_s if self._is_active("clock", None, step) else 0
        name, timestamp = self.names[index], Timestamp(step, values.unix_s + offset_s)
        observation = Observation(name, timestamp, reason="no frames")
        if not self._is_active("down", index, step):
            is_dark = self._is_active("dark", index, step)
            count, inward = (values.count // 2, values.inward // 2) if is_dark else values[1:]
            result, flow = Result(count, np.ones((1, 1)), (1, 1)), FlowUpdate({"door": (inward, 0)}, duration_s=1)
            observation = Observation(name, timestamp, result=result, flow=flow, quality_flags=(TOO_DARK,) * is_dark)
        record = self._state.process_observation(observation)
        total = record.lines["door"].flow.get("in", self._published_totals[index])
        assert total >= self._published_totals[index]
        self._published_totals[index] = total
        self._writer.enqueue_record(record)


def assert_consistent_with_truth(value, uncertainty, true_value):
    assert value <= true_value or uncertainty & Uncertainty.MAY_BE_HIGH
    assert value >= true_value or uncertainty & Uncertainty.MAY_BE_LOW


def check_time_range(site, since_s, until_s):
    """Check the report and the rollups of the time range, and return the uncertainties of the lines in the report."""
    summary, line_uncertainties = parse_summary(build_history_report(site.path, since_s, until_s)), []
    for name, truth in zip(site.names, site.truth, strict=True):
        true_inward = sum(values.inward for values in truth if since_s <= values.unix_s < until_s)
        line = summary["lines"][f"{name}/door"]
        line_uncertainties.append(uncertainty := Uncertainty[line["uncertainty"].upper()])
        assert_consistent_with_truth(line["in"] or 0, uncertainty, true_inward)
        with open_history(site.path) as database:
            rollups = query_rollups(database, f"{name}/door", since_s, until_s, HOUR_S)
        assert sum(rollup.crossed_in or 0 for rollup in rollups) == (line["in"] or 0)
        if len(rollups) == 1:
            assert_consistent_with_truth(rollups[0].crossed_in or 0, rollups[0].crossed_uncertainty, true_inward)
    return line_uncertainties


def list_row_starts_s(site):
    with open_history(site.path) as database:
        query = "SELECT DISTINCT unix_s FROM counts WHERE unix_s BETWEEN ? AND ? ORDER BY unix_s"
        return [row[0] for row in database.execute(query, (START_UNIX_S, START_UNIX_S + STEP_COUNT))]


@pytest.mark.parametrize("seed", [*range(7), 69])  # With 69, a clock jump moves a row over a gap.
def test_every_number_is_right_or_has_the_right_direction_of_error(tmp_path, seed):
    faults = FAULTS if seed % 2 else tuple(fault for fault in FAULTS if fault != "clock")
    site = SimulatedSite(tmp_path / "history.db", seed, faults)
    site.run()
    starts_s = list_row_starts_s(site)
    uncertainties = check_time_range(site, START_UNIX_S - 2 * YEAR_S, START_UNIX_S + 2 * YEAR_S)
    for first in random.Random(seed).sample(range(len(starts_s) - 3), 10):
        uncertainties += check_time_range(site, starts_s[first], starts_s[first + 3])
    assert Uncertainty.NONE in uncertainties
    if "clock" not in faults:
        assert set(uncertainties) <= {Uncertainty.NONE, Uncertainty.MAY_BE_LOW}
        with open_history(site.path) as database:
            for name, truth in zip(site.names, site.truth, strict=True):
                for rollup in query_rollups(database, name, START_UNIX_S, START_UNIX_S + STEP_COUNT, 1):
                    true_peak = max(values.count for values in truth if rollup.start_s <= values.unix_s < rollup.end_s)
                    assert_consistent_with_truth(rollup.peak or 0, rollup.uncertainty, true_peak)


def test_renames_alone_lose_nothing(tmp_path):
    site = SimulatedSite(tmp_path / "history.db", 0, ("rename", "swap"))
    site.run()
    lines = parse_summary(build_history_report(site.path))["lines"]
    assert {name: line["in"] for name, line in lines.items()} == {
        f"{name}/door": sum(values.inward for values in truth)
        for name, truth in zip(site.names, site.truth, strict=True)
    }
