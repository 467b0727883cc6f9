"""The tables of the history, the migrations between its formats, and SQL expressions that read any format.

The column `place` holds a place's ID, which never changes. `runtime.storage.place_names` maps IDs to names.
"""

import sqlite3

from runtime.config.flow import FLOW_MEASURES

APPLICATION_ID = 0x4C324843

_CROSSING_COLUMNS = ("crossed_in", "crossed_out", "crossed_uncertainty", "uncounted_s")
_EVENT_TEXT_COLUMNS = ("message", "origin", "setting", "old_value", "new_value")

EXPORTED_COLUMNS = {
    "counts": (
        *("device", "place", "kind", "status", "mean", "peak", "per_m2", "coverage", "position_s", *FLOW_MEASURES),
        *("duration_s", "uncertainty", "crossed_in", "crossed_out", "crossed_uncertainty"),
    ),
    "events": (
        *("device", "alarm", "state", "place", "measure", "value", "kind", "reason", "doubts", "position_s"),
        *("doubt_codes", "limit", "uncertainty", *_EVENT_TEXT_COLUMNS),
    ),
}
"""The columns of each table that follow `time` in CSV."""

COLUMNS = EXPORTED_COLUMNS | {"counts": (*EXPORTED_COLUMNS["counts"], "peak_unix_s", "uncounted_s")}
"""The columns of each table, except `unix_s` and `run_s`, which both tables have."""

AUDIT_EVENT_CONDITION = "(kind IS 'audit' OR state IS 'acknowledged')"
"""The SQL condition that selects the audit trail from `events`."""

# Uncertainties in `counts` are values of `Uncertainty`: 1 is MAY_BE_LOW, 2 is MAY_BE_HIGH and 3 is UNKNOWN.
_UNCERTAINTY_TEMPLATE = """coalesce({uncertainty}, CASE
    WHEN kind = 'line' THEN {crossed_uncertainty}
    WHEN kind = 'occupancy' AND (status != 'ok' OR {missed_s} > 0) THEN 3
    WHEN status = 'ok' THEN 0 WHEN status = 'incomplete' THEN 1 ELSE 3 END)"""

# Formats 2 to 4 store only running totals. A row's crossings are its increase over the place's previous totals.
# - A recording's totals start at 0. It is identified by its start time, and by a position that increases.
# - A live total that decreases was either lost or restored from an older state file. Its row gets no crossings,
#   which is a lower bound in both cases. So does the first row, because the totals may be older than the history.
_DERIVE_CROSSINGS = """
    INSERT INTO temp.derived_crossings
    WITH neighbors AS (
        SELECT rowid AS id, status, "in", "out", coalesce(missed_s, 0) AS missed_s, position_s,
               lag("in") OVER run AS last_in, lag("out") OVER run AS last_out,
               lag(missed_s) OVER run AS last_missed_s,
               position_s > lag(position_s) OVER run
                   AND abs(unix_s - position_s - lag(unix_s - position_s) OVER run) < 0.5 AS is_same_recording
        FROM counts WHERE "in" IS NOT NULL WINDOW run AS (PARTITION BY place, position_s IS NULL ORDER BY rowid)
    ), baselines AS (
        SELECT *, position_s IS NULL OR coalesce(is_same_recording, 0) AS is_continued FROM neighbors
    ), differences AS (
        SELECT id, status,
               "in" - is_continued * coalesce(last_in, "in" + ("in" > 0)) AS inward,
               "out" - is_continued * coalesce(last_out, "out" + ("out" > 0)) AS outward,
               missed_s - is_continued * coalesce(last_missed_s, 0) AS missed_s
        FROM baselines
    )
    SELECT id, max(0, inward), max(0, outward), status != 'ok' OR inward < 0 OR outward < 0 OR missed_s != 0,
           max(0, missed_s)
    FROM differences"""
_DERIVE_CROSSINGS_STATEMENTS = (
    f"CREATE TEMP TABLE derived_crossings (id INTEGER PRIMARY KEY, {', '.join(_CROSSING_COLUMNS)})",
    _DERIVE_CROSSINGS,
)
_SELECT_DERIVED = "(SELECT {} FROM temp.derived_crossings WHERE id = counts.rowid)"

_INVALIDATE_HOUR = "REPLACE INTO hours (place, unix_s) VALUES ({0}.place, CAST({0}.unix_s / 3600 AS INTEGER) * 3600);"
_INVALIDATE_OLD = _INVALIDATE_HOUR.format("OLD")
_INVALIDATE_NEW = _INVALIDATE_HOUR.format("NEW")
_CREATE_HOUR_INVALIDATION = (
    "CREATE INDEX blank_hours ON hours (place, unix_s) WHERE counted IS NULL",
    f"CREATE TRIGGER row_added AFTER INSERT ON counts BEGIN {_INVALIDATE_NEW} END",
    f"CREATE TRIGGER row_changed AFTER UPDATE ON counts BEGIN {_INVALIDATE_OLD} {_INVALIDATE_NEW} END",
    f"CREATE TRIGGER row_removed AFTER DELETE ON counts BEGIN {_INVALIDATE_OLD} END",
)

# Migration n converts format n to format n + 1. A new file runs all of them.
# run_s is the site's cumulative running time over all starts. Retention uses it, and never the date.
MIGRATIONS = (
    (
        """CREATE TABLE counts (unix_s REAL, device TEXT, place TEXT, kind TEXT, status TEXT,
           mean REAL, peak REAL, per_m2 REAL, run_s REAL)""",
        "CREATE INDEX counts_by_place ON counts (place, unix_s)",
        """CREATE TABLE events (unix_s REAL, device TEXT, alarm TEXT, state TEXT, place TEXT, measure TEXT,
           value REAL, run_s REAL)""",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    (
        "ALTER TABLE counts ADD COLUMN coverage REAL",
        "ALTER TABLE counts ADD COLUMN position_s REAL",
        "ALTER TABLE events ADD COLUMN kind TEXT DEFAULT 'alarm'",
        "ALTER TABLE events ADD COLUMN reason TEXT",
        "ALTER TABLE events ADD COLUMN doubts TEXT",
        "ALTER TABLE events ADD COLUMN position_s REAL",
        *(f'ALTER TABLE counts ADD COLUMN "{name}" INTEGER' for name in ("in", "out")),
        *(
            f"ALTER TABLE counts ADD COLUMN {name} REAL"
            for names in (
                ("in_per_min", "out_per_min", "missed_s", "speed_m_s", "speed_widths_s", "direction_deg", "wait_s"),
                ("against", "peak_per_m2", "jammed", "pressure"),
            )
            for name in names
        ),
    ),
    (
        """CREATE TABLE hours (place TEXT, unix_s INTEGER, peak_s REAL, peak REAL, total REAL, counted INTEGER,
           complete INTEGER, PRIMARY KEY (place, unix_s)) WITHOUT ROWID""",
        *_CREATE_HOUR_INVALIDATION,
    ),
    ("ALTER TABLE events ADD COLUMN doubt_codes TEXT",),
    (
        *(f"DROP TRIGGER {name}" for name in ("row_added", "row_changed", "row_removed")),
        "DROP TABLE hours",
        *(f"ALTER TABLE counts ADD COLUMN {name} REAL" for name in ("duration_s", "peak_unix_s", "uncounted_s")),
        *(
            f"ALTER TABLE counts ADD COLUMN {name} INTEGER"
            for name in ("uncertainty", "crossed_in", "crossed_out", "crossed_uncertainty")
        ),
        'ALTER TABLE events ADD COLUMN "limit" REAL',
        "ALTER TABLE events ADD COLUMN uncertainty TEXT",
        *_DERIVE_CROSSINGS_STATEMENTS,
        f"""UPDATE counts SET ({", ".join(_CROSSING_COLUMNS)}) = {_SELECT_DERIVED.format(", ".join(_CROSSING_COLUMNS))}
            WHERE rowid IN (SELECT id FROM temp.derived_crossings)""",
        "DROP TABLE temp.derived_crossings",
        "CREATE TABLE place_names (place TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE)",
        "CREATE TABLE applied_renames (id TEXT PRIMARY KEY)",
        """CREATE TABLE hours (place TEXT, unix_s INTEGER, start_s REAL, end_s REAL, peak_s REAL, peak REAL,
           total REAL, counted INTEGER, crossed_in INTEGER, crossed_out INTEGER, uncertainty INTEGER,
           crossed_uncertainty INTEGER, PRIMARY KEY (place, unix_s)) WITHOUT ROWID""",
        "INSERT INTO hours (place, unix_s) SELECT DISTINCT place, CAST(unix_s / 3600 AS INTEGER) * 3600 FROM counts",
        *_CREATE_HOUR_INVALIDATION,
    ),
    (
        *(f"DROP TRIGGER {name}" for name in ("row_added", "row_changed", "row_removed")),
        "DROP TABLE hours",
        *(f"ALTER TABLE events ADD COLUMN {name} TEXT" for name in _EVENT_TEXT_COLUMNS),
        "CREATE TABLE rollups (place TEXT, unix_s INTEGER, kind TEXT, run_s REAL, quarter_hours BLOB)",
        "CREATE UNIQUE INDEX rollups_by_place ON rollups (place, unix_s)",
        "CREATE TABLE pending_rollups (place TEXT PRIMARY KEY, first_rowid INTEGER, since_s REAL, until_s REAL)",
        "INSERT INTO pending_rollups SELECT DISTINCT place, 0, -9e999, 9e999 FROM counts",  # 9e999 is infinity.
        """CREATE TRIGGER row_added AFTER INSERT ON counts BEGIN
               INSERT INTO pending_rollups
               VALUES (NEW.place, NEW.rowid, NEW.unix_s, NEW.unix_s + coalesce(NEW.duration_s, 0)) ON CONFLICT (place)
               DO UPDATE SET first_rowid = min(first_rowid, NEW.rowid),
                             since_s = min(since_s, excluded.since_s), until_s = max(until_s, excluded.until_s);
           END""",
    ),
)
FORMAT_VERSION = len(MIGRATIONS)


def read_format_version(database: sqlite3.Connection) -> int:
    """Return the format of the history, which is 0 for an empty file."""
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def migrate_schema(database: sqlite3.Connection) -> None:
    """Convert the history to `FORMAT_VERSION`. Call this in a write transaction, which makes the change atomic."""
    for version in range(read_format_version(database), FORMAT_VERSION):
        for statement in (*MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
            database.execute(statement)


def has_table(database: sqlite3.Connection, name: str) -> bool:
    """Return whether `database` has a permanent or temporary table called `name`."""
    return bool(database.execute(f"PRAGMA table_info({name})").fetchall())


def get_column_expressions(database: sqlite3.Connection, table: str) -> dict[str, str]:
    """Return an SQL expression for each of `COLUMNS[table]`, which gives the value that a migration would store.

    The crossings of an older format are derived once per connection, in a temporary table.
    """
    existing_columns = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
    expressions = {name: f'"{name}"' if name in existing_columns else "NULL" for name in COLUMNS[table]}
    if table == "events":
        return expressions if "kind" in existing_columns else expressions | {"kind": "'alarm'"}
    if "in" in existing_columns and "crossed_in" not in existing_columns:
        if not has_table(database, "derived_crossings"):
            for statement in _DERIVE_CROSSINGS_STATEMENTS:
                database.execute(statement)
        expressions |= {name: _SELECT_DERIVED.format(name) for name in _CROSSING_COLUMNS}
    # A line's row has no crossings if it was never counted.
    expressions["crossed_uncertainty"] = (
        f"coalesce({expressions['crossed_uncertainty']}, CASE WHEN kind IN ('line', 'occupancy') THEN 1 END)"
    )
    return expressions | {
        "uncertainty": _UNCERTAINTY_TEMPLATE.format_map(expressions),
        "peak_unix_s": f"coalesce({expressions['peak_unix_s']}, unix_s)",
    }
