"""Synthetic histories for benchmarks, with two rush hours a day, quiet weekends and occasional outages."""

import itertools
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.storage.database import open_for_writing
from runtime.storage.durations import DAY_S, HOUR_S, QUARTER_HOUR_S
from runtime.storage.rollup_arrays import ROLLUP_DTYPE
from runtime.storage.rollup_table import add_to_stored_rollups
from runtime.storage.schema import MIGRATIONS

ROW_INTERVAL_S = 10

_OUTAGE_INTERVAL_S = 223 * HOUR_S
_OUTAGE_DURATION_S = 5400
_FORMAT_2_START_S = 1_767_225_600  # 2026-01-01T00:00:00Z
_ALARM_DURATION_S = 12 * HOUR_S
_MAX_PEOPLE = 80
_MAX_CROSSINGS_PER_S = 0.5


def list_places(place_count: int) -> dict[str, str]:
    """Return the kinds of `place_count` places by name: the cameras `hall-N`, each with the line `hall-N/door`."""
    return {
        f"hall-{index // 2}{'/door' * (index % 2)}": "line" if index % 2 else "camera" for index in range(place_count)
    }


def write_site_history(path: Path, place_count: int, days: int, raw_days: int, end_s: float) -> None:
    """Write the history of a site that has run for `days` days until `end_s`, with `keep_days` equal to `raw_days`.

    The rollups of the expired days are generated directly, because their count rows would take an hour to insert.
    """
    end_s = end_s // QUARTER_HOUR_S * QUARTER_HOUR_S
    start_s, expiry_s = end_s - days * DAY_S, end_s - raw_days * DAY_S
    places, rng = list_places(place_count), np.random.default_rng(0)
    with open_for_writing(path) as database:
        for place, kind in places.items():
            add_to_stored_rollups(database, place, kind, _generate_rollups(kind, start_s, expiry_s, rng), run_s=0)
        for day_s in np.arange(expiry_s, end_s, DAY_S):
            _insert_day_rows(database, places, day_s, start_s, rng)
        database.executemany(
            """INSERT INTO events (unix_s, run_s, device, kind, alarm, state, place, measure, value, "limit")
               VALUES (?, ?, 'board', 'alarm', ?, ?, ?, 'count', 70, 60)""",
            [
                (unix_s, unix_s - start_s, f"{place} full", "cleared" if index % 2 else "raised", place)
                for index, unix_s in enumerate(np.arange(expiry_s + 100, end_s, _ALARM_DURATION_S).tolist())
                for place, kind in places.items()
                if kind == "camera"
            ],
        )


def write_format_2_history(path: Path, days: int) -> None:
    """Write `days` days of one camera's rows in a format that every release reads. Times and counts rarely repeat."""
    rng = np.random.default_rng(0)
    with closing(sqlite3.connect(path)) as database, database:
        for statement in (*MIGRATIONS[0], *MIGRATIONS[1], "PRAGMA user_version = 2"):
            database.execute(statement)
        for day in range(days):
            run_s = np.arange(day * DAY_S, (day + 1) * DAY_S, ROW_INTERVAL_S, dtype=float)
            times_s = _FORMAT_2_START_S + run_s + rng.uniform(0, 0.1, len(run_s))
            means = _MAX_PEOPLE * _compute_activity(times_s) * rng.uniform(0.8, 1.2, len(run_s))
            database.executemany(
                """INSERT INTO counts (unix_s, run_s, mean, peak, device, place, kind, status, coverage)
                   VALUES (?, ?, ?, ?, 'board', 'hall-0', 'camera', 'ok', 1)""",
                np.column_stack([times_s, run_s, means.round(3), (1.1 * means).round(3)]).tolist(),
            )


def _list_times_s(since_s: float, until_s: float, step_s: int) -> NDArray[np.float64]:
    times_s = np.arange(since_s, until_s, step_s, dtype=float)
    return times_s[times_s % _OUTAGE_INTERVAL_S >= _OUTAGE_DURATION_S]


def _compute_activity(times_s: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the site's activity at `times_s`, from 0 to 1."""
    hours, is_weekend = times_s % DAY_S / HOUR_S, (times_s // DAY_S + 3) % 7 >= 5
    rush = np.exp(-((hours - 7.5) ** 2)) + 0.8 * np.exp(-((hours - 16.5) ** 2) / 2)
    return 0.25 * np.exp(-((hours - 12.5) ** 2) / 30) + 0.7 * np.where(is_weekend, 0.1, 1) * rush


def _generate_rollups(kind: str, since_s: float, until_s: float, rng: np.random.Generator) -> NDArray[np.void]:
    times_s = _list_times_s(since_s, until_s, QUARTER_HOUR_S)
    activity, rollups = _compute_activity(times_s), np.zeros(len(times_s), ROLLUP_DTYPE)
    rollups["unix_s"] = times_s
    rollups["recorded_s"] = rollups["complete_s"] = QUARTER_HOUR_S
    rollups["peak"] = rollups["peak_s"] = rollups["peak_per_m2"] = np.nan
    if kind == "line":
        rollups["crossing_complete_s"], rollups["has_crossings"] = QUARTER_HOUR_S, True
        rollups["inward"], rollups["outward"] = rng.poisson([activity * _MAX_CROSSINGS_PER_S * QUARTER_HOUR_S] * 2)
    else:
        means = _MAX_PEOPLE * activity * rng.uniform(0.9, 1.1, len(times_s))
        rollups["counted_s"], rollups["count_integral"] = QUARTER_HOUR_S, means * QUARTER_HOUR_S
        rollups["peak"], rollups["peak_s"] = 1.3 * means, times_s + 60
    return rollups


def _insert_day_rows(
    database: sqlite3.Connection, places: dict[str, str], day_s: float, start_s: float, rng: np.random.Generator
) -> None:
    """Insert the count rows of the 24 hours from `day_s`, with the places interleaved as a site writes them."""
    times_s = _list_times_s(day_s, day_s + DAY_S, ROW_INTERVAL_S)
    activity, nulls, rows_by_place = _compute_activity(times_s), [None] * len(times_s), []
    for place, kind in places.items():
        if kind == "line":
            crossings = rng.poisson([activity * _MAX_CROSSINGS_PER_S * ROW_INTERVAL_S] * 2).tolist()
            values = [nulls, nulls, *crossings, [0] * len(times_s)]
        else:
            means = _MAX_PEOPLE * activity * rng.uniform(0.8, 1.2, len(times_s))
            values = [means.round(3).tolist(), (1.1 * means).round(3).tolist(), nulls, nulls, nulls]
        rows_by_place.append(
            zip(times_s.tolist(), itertools.repeat(place), itertools.repeat(kind), *values, strict=False)
        )
    database.executemany(
        f"""INSERT INTO counts (unix_s, place, kind, mean, peak, crossed_in, crossed_out, crossed_uncertainty,
                                run_s, duration_s, device, status, coverage, uncertainty)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?1 - {start_s}, {ROW_INTERVAL_S}, 'board', 'ok', 1, 0)""",
        itertools.chain.from_iterable(zip(*rows_by_place, strict=True)),
    )
